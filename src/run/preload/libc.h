/* This library has libc's names, and reaches libc's own functions through REAL. */
#pragma once

#include <stdbool.h>

#include "base/util.h"

#define EXPORT __attribute__((visibility("default")))
/* Exports the function `target` under a second name. */
#define ALIAS(name, target) __asm__(".globl " #name "\n.set " #name ", " #target)

struct libc_function {
    void *address;
    const char *name;
};

void *libc_find(struct libc_function *function);
/* Finds them all, because dlsym must not run in a signal handler. */
void libc_find_all(void);

#define REAL(function)                                                                             \
    ({                                                                                             \
        static struct libc_function real                                                           \
            __attribute__((section("libc_functions"), aligned(16))) = {NULL, #function};           \
        (__typeof__(&(function)))(real.address ? real.address : libc_find(&real));                 \
    })
