#include "base/mail.h"

#include <stdlib.h>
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

/* vbl_loop_post sends this mail. Posted functions run while the batch is empty, so one that closes
 * a timer or a connection leaves no stale event for the program to see. */
struct post {
    struct vbl_mail mail;
    void (*function)(void *context);
    void *context;
};

void vbl_posts_run(struct vbl_task *task)
{
    struct vbl_loop *loop = CONTAINER_OF(task, struct vbl_loop, posts.task);
    loop->posts.running = true;
    for (struct post *post; (post = VBL_POP(struct post, &loop->posts.due, mail.node));) {
        post->function(post->context);
        free(post);
    }
    loop->posts.running = false;
}

static void deliver(struct vbl_mail *mail, struct vbl_loop *loop)
{
    vbl_list_append(&loop->posts.due, &mail->node);
    loop->posts.task.run = vbl_posts_run;
    vbl_defer(loop, &loop->posts.task);
}

int vbl_loop_post(vbl_loop *loop, void (*function)(void *context), void *context)
{
    if (!function)
        return vbl_fail_const(-EINVAL, "vbl_loop_post needs a function");
    if (loop->fork_depth != vbl_fork_depth)
        return vbl_fail_const(-ECHILD,
                              "the loop belongs to the parent process (open it after the fork)");
    struct post *post = malloc(sizeof *post);
    if (!post)
        return VBL_NO_MEMORY();
    *post = (struct post){.mail.deliver = deliver, .function = function, .context = context};
    if (vbl_mail_send(loop->id, &post->mail, false))
        return 0;
    free(post);
    return vbl_fail_const(-ESHUTDOWN, "the loop is closing");
}
