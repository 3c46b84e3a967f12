/* Calls that block run on helper threads. */
#pragma once

#include "base/loop.h"

int vbl_job_start(struct vbl_loop *loop, struct vbl_job *job);

/* Calls `done` for the jobs that have finished. */
void vbl_jobs_collect(struct vbl_loop *loop);

/* The caller leaves the loop for good. A blocked call cannot be cut short, so whoever finishes
 * last frees the loop. */
void vbl_jobs_abandon(struct vbl_loop *loop);
