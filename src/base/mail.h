/* Mail hands an object to another thread's loop, which is named by its id and may be gone. */
#pragma once

#include "base/loop.h"

struct vbl_mail {
    struct vbl_list node;
    void (*deliver)(struct vbl_mail *mail, struct vbl_loop *loop); /* It emits no event. */
};

void vbl_mailbox_open(struct vbl_loop *loop);
/* Stops accepting mail, and delivers what has arrived. */
void vbl_mailbox_close(struct vbl_loop *loop);
void vbl_mailbox_collect(struct vbl_loop *loop);

/* Returns whether the other loop now owns the mail. Mail that a peer can cause is `refusable`: it
 * is not sent to a loop that has fallen far behind. */
bool vbl_mail_send(uint64_t loop_id, struct vbl_mail *mail, bool refusable);
