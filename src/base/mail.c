#include "base/mail.h"

#include <sys/eventfd.h>

#define MAX_UNDELIVERED 1024

static struct vbl_list loops = {&loops, &loops};

static void reset_in_child(void)
{
    vbl_list_init(&loops);
}

/* This lock guards `loops` and every loop's mailbox. */
VBL_GLOBAL(mailboxes, reset_in_child);

void vbl_mailbox_open(struct vbl_loop *loop)
{
    pthread_mutex_lock(&mailboxes.lock);
    vbl_list_add(&loops, &loop->mail.node);
    pthread_mutex_unlock(&mailboxes.lock);
}

void vbl_mailbox_close(struct vbl_loop *loop)
{
    pthread_mutex_lock(&mailboxes.lock);
    vbl_list_remove(&loop->mail.node);
    pthread_mutex_unlock(&mailboxes.lock);
    vbl_mailbox_collect(loop);
}

void vbl_mailbox_collect(struct vbl_loop *loop)
{
    for (;;) {
        pthread_mutex_lock(&mailboxes.lock);
        struct vbl_mail *mail = VBL_POP(struct vbl_mail, &loop->mail.items, node);
        loop->mail.count -= mail != NULL;
        pthread_mutex_unlock(&mailboxes.lock);
        if (!mail)
            return;
        mail->deliver(mail, loop);
    }
}

bool vbl_mail_send(uint64_t loop_id, struct vbl_mail *mail, bool refusable)
{
    bool sent = false;
    pthread_mutex_lock(&mailboxes.lock);
    VBL_EACH (loop, struct vbl_loop, &loops, mail.node) {
        if (loop->id != loop_id || (refusable && loop->mail.count >= MAX_UNDELIVERED))
            continue;
        vbl_list_add(&loop->mail.items, &mail->node);
        loop->mail.count++;
        eventfd_write(loop->wake.fd, 1);
        sent = true;
        break;
    }
    pthread_mutex_unlock(&mailboxes.lock);
    return sent;
}
