/* This file implements vbl_loop_post. Posted functions run while the batch is empty, so one that
 * closes a timer or a connection leaves no stale event for the program to see. */
#include <stdlib.h>

#include "base/mail.h"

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
