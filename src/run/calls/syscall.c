/* syscall(), which libuv and others use, and the ways in which a program leaves libc's calls. */
#include "run/calls/calls.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>

/* Any socket may now be read unseen. */
static void before_uring(void)
{
    if (inside() || in_vfork_child())
        return;
    meet_never(WHY_IO_URING);
    for (int fd = 0; fd < table_end; fd++)
        read_unseen(fd, WHY_IO_URING);
}

EXPORT int prctl(int option, ...)
{
    va_list values;
    unsigned long a[4];
    va_start(values, option);
    for (size_t i = 0; i < VBL_COUNT(a); i++)
        a[i] = va_arg(values, unsigned long);
    va_end(values);
    if (option == PR_SET_SECCOMP)
        process_before_filter();
    return REAL(prctl)(option, a[0], a[1], a[2], a[3]);
}

/* liburing makes its own system calls. It may have been loaded where RTLD_NEXT does not look. */
static int start_uring(const char *name, const void *caller, long a, long b, long c, long d, long e)
{
    Dl_info info;
    void *function = dlsym(RTLD_NEXT, name);
    void *file =
        function || !dladdr(caller, &info) ? NULL : dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (file) {
        function = dlsym(file, name);
        dlclose(file);
    }
    before_uring();
    return function ? ((int (*)(long, long, long, long, long))function)(a, b, c, d, e) : -ENOSYS;
}

#define URING(name)                                                                                \
    EXPORT int name(long a, long b, long c, long d, long e)                                        \
    {                                                                                              \
        return start_uring(#name, __builtin_return_address(0), a, b, c, d, e);                     \
    }

URING(io_uring_setup)
URING(io_uring_queue_init)
URING(io_uring_queue_init_params)
URING(io_uring_queue_init_mem)

static long raw(long number, const long a[6])
{
    return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

static long raw_fork(long number, const long a[6], uint64_t flags, bool has_stack)
{
    if ((flags & CLONE_VM) || has_stack) {
        for (int fd = 0; !(flags & CLONE_THREAD) && fd < table_end; fd++)
            read_unseen(fd, WHY_EXEC);
        return raw(number, a);
    }
    family_before_fork();
    long pid = raw(number, a);
    process_after_fork(!pid);
    return pid;
}

/* The arguments are all integers and pointers, which every 64-bit ABI passes alike. */
static long route(long number, const long a[6])
{
    long (*function)(long, long, long, long, long, long) = NULL;
    bool returns_int = true;
#define TO(name, is_int)                                                                           \
    case SYS_##name:                                                                               \
        function = (__typeof__(function))(void (*)(void))(name);                                   \
        returns_int = is_int;                                                                      \
        break
    switch (number) {
        TO(read, false);
        TO(write, false);
        TO(readv, false);
        TO(writev, false);
        TO(recvfrom, false);
        TO(sendto, false);
        TO(recvmsg, false);
        TO(sendmsg, false);
        TO(sendfile, false);
        TO(splice, false);
        TO(recvmmsg, true);
        TO(sendmmsg, true);
        TO(socket, true);
        TO(listen, true);
        TO(accept, true);
        TO(accept4, true);
        TO(connect, true);
        TO(shutdown, true);
        TO(setsockopt, true);
        TO(getsockopt, true);
        TO(close, true);
        TO(close_range, true);
        TO(dup, true);
        TO(dup3, true);
        TO(ppoll, true);
        TO(epoll_create1, true);
        TO(epoll_ctl, true);
        TO(epoll_pwait, true);
        TO(epoll_pwait2, true);
        TO(execve, true);
        TO(execveat, true);
#ifdef SYS_poll
        TO(poll, true);
        TO(select, true);
        TO(dup2, true);
        TO(epoll_create, true);
        TO(epoll_wait, true);
#endif
    default:
        return raw(number, a);
    }
    /* Unlike libc's functions, syscall() is no cancellation point. */
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    long result = function(a[0], a[1], a[2], a[3], a[4], a[5]);
    pthread_setcancelstate(state, NULL);
    return returns_int ? (int)result : result;
}

EXPORT long syscall(long sysno, ...)
{
    va_list values;
    long a[6];
    va_start(values, sysno);
    for (size_t i = 0; i < VBL_COUNT(a); i++)
        a[i] = va_arg(values, long);
    va_end(values);
    if (inside())
        return raw(sysno, a);
    bool is_known = table_entry((int)a[0]);
    const struct clone_args *child = (void *)a[0];
    const sigset_t *const *mask = (void *)a[5];
    switch (sysno) {
    case SYS_ioctl:
        return is_known ? ioctl((int)a[0], (unsigned long)a[1], a[2]) : raw(sysno, a);
    case SYS_fcntl:
        return is_known ? fcntl((int)a[0], (int)a[1], a[2]) : raw(sysno, a);
    case SYS_preadv2:
        return is_known ? preadv2((int)a[0], (void *)a[1], (int)a[2], a[3], (int)a[5])
                        : raw(sysno, a);
    case SYS_pwritev2:
        return is_known ? pwritev2((int)a[0], (void *)a[1], (int)a[2], a[3], (int)a[5])
                        : raw(sysno, a);
    case SYS_pselect6:
        return pselect((int)a[0], (void *)a[1], (void *)a[2], (void *)a[3], (void *)a[4],
                       mask ? *mask : NULL);
#ifdef SYS_fork
    case SYS_fork:
        return raw_fork(sysno, a, 0, false);
#endif
    case SYS_clone:
        return raw_fork(sysno, a, (uint64_t)a[0], a[1]);
    case SYS_clone3:
        return child && (size_t)a[1] >= CLONE_ARGS_SIZE_VER0
                   ? raw_fork(sysno, a, child->flags, child->stack)
                   : raw(sysno, a);
    case SYS_exit_group:
        process_end();
        break;
    case SYS_io_uring_setup:
        before_uring();
        break;
    case SYS_seccomp:
        if (a[0] == SECCOMP_SET_MODE_STRICT || (a[0] == SECCOMP_SET_MODE_FILTER && a[2]))
            process_before_filter();
        break;
    default:
        break;
    }
    return route(sysno, a);
}
