#include "run/preload/libc.h"

#include <dlfcn.h>

/* The linker marks the bounds of the section. */
extern struct libc_function first[] __asm__("__start_libc_functions");
extern struct libc_function end[] __asm__("__stop_libc_functions");

void *libc_find(struct libc_function *function)
{
    return function->address = dlsym(RTLD_NEXT, function->name);
}

void libc_find_all(void)
{
    for (struct libc_function *function = first; function != end; function++)
        libc_find(function);
    dlerror(); /* A name that this libc lacks is not the program's error. */
}
