/* A loop's helper thread drives it while its owner stays away from vbl_wait. The two take turns by
 * one lock, which every public call holds. */
#pragma once

#include "base/loop.h"

/* Fails as a public call does. */
int vbl_helper_start(struct vbl_loop *loop);
/* Ends the thread, if there is one. The caller does not hold the lock. */
void vbl_helper_stop(struct vbl_loop *loop);

/* Returns the helper if it has taken the lock, which the caller did not hold. */
struct vbl_helper *vbl_helper_lock(const struct vbl_loop *loop);
void vbl_helper_unlock(struct vbl_helper *helper);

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
/* While the count of these is above 0, the helper stays out. The next wait resets it. */
void vbl_helper_hold(struct vbl_helper *helper, int count);
