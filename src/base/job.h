/* Worker threads run blocking calls: look-ups of names, routes and ports, iWARP's rdma_connect,
 * and a queue pair's transition to RTR when that must find its peer. */
#pragma once

#include "base/loop.h"

int vbl_job_start(struct vbl_loop *loop, struct vbl_job *job);

/* Calls `done` for the jobs that have finished. */
void vbl_jobs_collect(struct vbl_loop *loop);

/* Gives up the loop for good. A blocked call cannot be cancelled, so whichever thread finishes last
 * frees the loop. */
void vbl_jobs_abandon(struct vbl_loop *loop);
