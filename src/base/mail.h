/* Handing things to another thread's loop, which is named by its id and may be gone. */
#pragma once

#include "base/loop.h"

struct vbl_mail {
    struct vbl_list node;
    void (*deliver)(struct vbl_mail *mail, struct vbl_loop *loop); /* raises no event */
};

void vbl_mailbox_open(struct vbl_loop *loop);
/* Takes no more, and opens what has come. */
void vbl_mailbox_close(struct vbl_loop *loop);
void vbl_mailbox_collect(struct vbl_loop *loop);

/* Returns whether the parcel is the other loop's now. One that a peer can cause is `refusable`:
 * it is not delivered to a loop that has fallen far behind. */
bool vbl_mail_send(uint64_t loop_id, struct vbl_mail *mail, bool refusable);
