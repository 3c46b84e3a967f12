/* A loop's helper thread drives it while its owner stays away from vbl_wait. The two take turns by
 * one lock, which every public call holds. */
#pragma once

#include "base/loop.h"

struct vbl_helper {
    struct vbl_loop *loop;
    pthread_t thread;
    int wake_fd;
    pthread_mutex_t lock;
    _Atomic pthread_t holder; /* It is 0 while the lock is free. */
    atomic_uint waits;        /* It changes at the start and at the end of each vbl_wait. */
    atomic_bool wanted;       /* The owner is waiting for the lock. */
    atomic_bool stops;
    bool in_wait;
    bool sleeps; /* It will not look at the loop again unless that has news, or it is woken. */
    /* It stays out while this points to a size above 0, as an acknowledgement could free the room
     * that vbl_reserve has lent. It may be NULL. */
    const size_t *reserved;
    size_t copied;
    uint8_t copies[4096]; /* The short messages of the last batch lie here. */
};

/* Fails as a public call does. */
int vbl_helper_start(struct vbl_loop *loop);
/* Ends the thread, if there is one. */
void vbl_helper_stop(struct vbl_loop *loop);

/* The helper thread takes the lock with these. */
void vbl_helper_take(struct vbl_helper *helper);
void vbl_helper_give(struct vbl_helper *helper);

/* Returns the helper if it has taken the lock, which the caller did not hold. */
struct vbl_helper *vbl_helper_lock(const struct vbl_loop *loop);
void vbl_helper_unlock(struct vbl_helper *helper);
/* This is for a wait that was left by pthread_cancel or by longjmp. It takes the helper. */
void vbl_helper_unlock_if_held(void *context);

static inline void vbl_leave(struct vbl_helper **helper)
{
    if (VBL_UNLIKELY(*helper))
        vbl_helper_unlock(*helper);
}

/* Starts a public call. It keeps the helper thread out until the end of the block. */
#define VBL_ENTER(of)                                                                              \
    __attribute__((cleanup(vbl_leave), unused)) struct vbl_helper *entered =                       \
        VBL_UNLIKELY((of)->helper) ? vbl_helper_lock(of) : NULL

/* The owner holds the lock, and is about to wait. */
void vbl_helper_on_wait(struct vbl_helper *helper);
