/* Worker threads run blocking calls: look-ups of names, routes and ports, iWARP's rdma_connect,
 * and a queue pair's transition to RTR when that must find its peer. */
#pragma once

#include "base/loop.h"

/* Starts a thread with all signals blocked, because they belong to the program. Returns an errno.
 */
int vbl_thread_start(pthread_t *thread, void *(*run)(void *context), void *context);
/* Starts a detached one. If that fails, it calls `instead`, which may be NULL, with the signals
 * blocked too. */
int vbl_spawn(void *(*run)(void *unused), void (*instead)(void));

int vbl_job_start(struct vbl_loop *loop, struct vbl_job *job);

/* Calls `done` for the jobs that have finished. */
void vbl_jobs_collect(struct vbl_loop *loop);

/* Gives up the loop for good. A blocked call cannot be cancelled, so whichever thread finishes last
 * frees the loop. */
void vbl_jobs_abandon(struct vbl_loop *loop);
