#include "base/job.h"

#include <sys/eventfd.h>

#include "base/thread.h"

/* Each job gets a thread, so that one dead peer does not delay the others. Further jobs queue. */
#define MAX_THREADS 64

static struct vbl_list queue = {&queue, &queue};
static int threads;

static void reset_in_child(void)
{
    vbl_list_init(&queue);
    threads = 0;
}

VBL_GLOBAL(workers, reset_in_child);

/* The caller holds the loop's lock. */
static void finish_all(struct vbl_loop *loop)
{
    for (struct vbl_job *job; (job = VBL_POP(struct vbl_job, &loop->finished, node));) {
        loop->jobs--;
        job->done(job);
    }
}

static void finish_abandoned_and_unlock(struct vbl_loop *loop)
{
    finish_all(loop);
    bool last = !loop->jobs;
    pthread_mutex_unlock(&loop->lock);
    if (last)
        vbl_loop_free(loop);
}

static void return_to_loop(struct vbl_job *job)
{
    struct vbl_loop *loop = job->loop;
    pthread_mutex_lock(&loop->lock);
    vbl_list_add(&loop->finished, &job->node);
    if (loop->abandoned) {
        finish_abandoned_and_unlock(loop);
        return;
    }
    eventfd_write(loop->wake.fd, 1);
    pthread_mutex_unlock(&loop->lock);
}

static void *run_jobs(void *unused)
{
    pthread_mutex_lock(&workers.lock);
    for (struct vbl_job *job; (job = VBL_POP(struct vbl_job, &queue, node));) {
        pthread_mutex_unlock(&workers.lock);
        job->work(job);
        return_to_loop(job);
        pthread_mutex_lock(&workers.lock);
    }
    threads--;
    pthread_mutex_unlock(&workers.lock);
    return unused;
}

int vbl_job_start(struct vbl_loop *loop, struct vbl_job *job)
{
    pthread_mutex_lock(&workers.lock);
    int failure = threads < MAX_THREADS ? vbl_spawn(run_jobs, NULL) : EAGAIN;
    threads += !failure;
    bool has_thread = threads > 0;
    if (has_thread) {
        job->loop = loop;
        loop->jobs++;
        vbl_list_add(&queue, &job->node);
    }
    pthread_mutex_unlock(&workers.lock);
    errno = failure;
    return has_thread ? 0 : -failure;
}

void vbl_jobs_collect(struct vbl_loop *loop)
{
    pthread_mutex_lock(&loop->lock);
    finish_all(loop);
    pthread_mutex_unlock(&loop->lock);
}

static void nothing(struct vbl_job *job)
{
    (void)job;
}

void vbl_jobs_abandon(struct vbl_loop *loop)
{
    pthread_mutex_lock(&loop->lock);
    loop->abandoned = true;
    finish_all(loop);
    loop->last_job = (struct vbl_job){.work = nothing, .done = nothing};
    if (loop->verbs && loop->verbs->slow)
        vbl_job_start(loop, &loop->last_job);
    finish_abandoned_and_unlock(loop);
}
