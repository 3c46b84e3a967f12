#include "base/mail.h"

#include <sys/eventfd.h>

#define MOST_UNOPENED 1024

static struct vbl_list loops = {&loops, &loops};

static void forget(void)
{
    vbl_list_init(&loops);
}

/* Over `loops` and every loop's mailbox. */
static struct vbl_global post = {PTHREAD_MUTEX_INITIALIZER, forget, NULL};

__attribute__((constructor)) static void prepare_for_forks(void)
{
    vbl_global_register(&post);
}

void vbl_mailbox_open(struct vbl_loop *loop)
{
    pthread_mutex_lock(&post.lock);
    vbl_list_add(&loops, &loop->mail.node);
    pthread_mutex_unlock(&post.lock);
}

void vbl_mailbox_close(struct vbl_loop *loop)
{
    pthread_mutex_lock(&post.lock);
    vbl_list_remove(&loop->mail.node);
    pthread_mutex_unlock(&post.lock);
    vbl_mailbox_collect(loop);
}

void vbl_mailbox_collect(struct vbl_loop *loop)
{
    for (;;) {
        pthread_mutex_lock(&post.lock);
        struct vbl_mail *mail = VBL_POP(struct vbl_mail, &loop->mail.items, node);
        loop->mail.count -= mail != NULL;
        pthread_mutex_unlock(&post.lock);
        if (!mail)
            return;
        mail->deliver(mail, loop);
    }
}

bool vbl_mail_send(uint64_t loop_id, struct vbl_mail *mail, bool refusable)
{
    bool sent = false;
    pthread_mutex_lock(&post.lock);
    VBL_EACH (loop, struct vbl_loop, &loops, mail.node) {
        if (loop->id != loop_id || (refusable && loop->mail.count >= MOST_UNOPENED))
            continue;
        vbl_list_add(&loop->mail.items, &mail->node);
        loop->mail.count++;
        eventfd_write(loop->wake.fd, 1);
        sent = true;
        break;
    }
    pthread_mutex_unlock(&post.lock);
    return sent;
}
