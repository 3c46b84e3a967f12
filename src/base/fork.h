/* This module keeps a forked child from disturbing its parent. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* This is one higher in each child than in its parent. */
extern unsigned vbl_fork_depth;

/* `lock` guards some process-wide state, and a forked child calls `forget` to reset that state. */
struct vbl_global {
    pthread_mutex_t lock;
    void (*forget)(void);
    struct vbl_global *next;
};

/* Call it before main, from a constructor. */
void vbl_global_register(struct vbl_global *global);

/* Defines a static vbl_global, and the constructor that registers it. */
#define VBL_GLOBAL(name, forget)                                                                   \
    static struct vbl_global name;                                                                 \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        vbl_global_register(&(name));                                                              \
    }                                                                                              \
    static struct vbl_global name = {PTHREAD_MUTEX_INITIALIZER, forget, NULL}

/* These track the library's descriptors for vbl_drop_inherited. Disown one before closing it. */
void vbl_own(int fd);
void vbl_disown(int fd);
bool vbl_owns(int fd);
