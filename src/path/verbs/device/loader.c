#include "path/verbs/device/loader.h"

#include <dlfcn.h>
#include <stdatomic.h>

struct library {
    const char *file, *packages;
    void *_Atomic handle;
};

static struct library ibverbs = {"libibverbs.so.1", "libibverbs1 and ibverbs-providers", NULL};
static struct library rdmacm = {"librdmacm.so.1", "librdmacm1", NULL};

/* A failure is not remembered, as the package may yet be installed. A library is never closed,
 * because its providers stay registered with it. */
static void *load(struct library *library)
{
    if (!library->handle)
        library->handle = dlopen(library->file, RTLD_NOW | RTLD_LOCAL);
    return library->handle;
}

int vbl_missing_library(struct vbl_error *error)
{
    const struct library *missing = load(&ibverbs) ? &rdmacm : &ibverbs;
    const char *why = missing == &ibverbs || !load(&rdmacm) ? dlerror() : NULL;
    return vbl_error_set(error, -ENODEV,
                         "no RDMA device can be used without %s (install %s, or your system's "
                         "rdma-core): %.120s",
                         missing->file, missing->packages, why ? why : "it failed to load");
}

/* It asks for the version, because many names also have an older one with other structs. */
__attribute__((cold)) static void *find(struct library *library, const char *name,
                                        const char *version)
{
    int before = errno;
    void *handle = load(library), *function = handle ? dlvsym(handle, name, version) : NULL;
    errno = function ? before : handle ? ENOSYS : ELIBACC;
    return function;
}

/* From the types of a result and its parameters, these make the lists that a function needs. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define LISTS0(R) R, (void), ()
#define LISTS1(R, A) R, (A a), (a)
#define LISTS2(R, A, B) R, (A a, B b), (a, b)
#define LISTS3(R, A, B, C) R, (A a, B b, C c), (a, b, c)
#define LISTS4(R, A, B, C, D) R, (A a, B b, C c, D d), (a, b, c, d)
#define LISTS5(R, A, B, C, D, E) R, (A a, B b, C c, D d, E e), (a, b, c, d, e)
#define LISTS6(R, A, B, C, D, E, F) R, (A a, B b, C c, D d, E e, F f), (a, b, c, d, e, f)
#define PICK(R, A, B, C, D, E, F, picked, ...) picked
#define LISTS(...)                                                                                 \
    PICK(__VA_ARGS__, LISTS6, LISTS5, LISTS4, LISTS3, LISTS2, LISTS1, LISTS0, )(__VA_ARGS__)

#define DEFINE(library, name, version, missing, result, parameters, arguments)                     \
    result(name) parameters                                                                        \
    {                                                                                              \
        static __typeof__(name) *_Atomic found;                                                    \
        __typeof__(name) *function = found;                                                        \
        if (!function)                                                                             \
            found = function = (__typeof__(name) *)find(&library, #name, version);                 \
        return function ? function arguments : (result)(missing);                                  \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

#define EXPANDED(...) DEFINE(__VA_ARGS__)
#define IBVERBS(name, version, missing, ...)                                                       \
    EXPANDED(ibverbs, name, "IBVERBS_" #version, missing, LISTS(__VA_ARGS__))
#define RDMACM(name, version, missing, ...)                                                        \
    EXPANDED(rdmacm, name, "RDMACM_" #version, missing, LISTS(__VA_ARGS__))

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
VBL_IBVERBS_CALLS(IBVERBS)
VBL_RDMACM_CALLS(RDMACM)
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
