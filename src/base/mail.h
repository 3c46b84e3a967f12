/* Handing things to another thread's loop, which is named by its id and may be gone. */
#pragma once

#include "base/loop.h"

struct vbl_parcel {
    struct vbl_list node;
    void (*open)(struct vbl_parcel *parcel, struct vbl_loop *loop); /* raises no event */
};

void vbl_mailbox_open(struct vbl_loop *loop);
/* Takes no more, and opens what has come. */
void vbl_mailbox_close(struct vbl_loop *loop);
void vbl_mailbox_collect(struct vbl_loop *loop);

/* Returns whether the parcel is the other loop's now. One that a peer can cause is `refusable`:
 * it is not delivered to a loop that has fallen far behind. */
bool vbl_mail(uint64_t loop_id, struct vbl_parcel *parcel, bool refusable);
