/* These let a listener refuse a client, with a reason, when the process is out of descriptors. */
#pragma once

#include "base/loop.h"

/* Returns whether the next descriptor would be one of the last few. Those are reserved for the
 * program and for connections that have to resume. */
bool vbl_descriptors_are_short(void);

/* The program may use those up too. So a loop that listens holds spare descriptors, and releases
 * them to accept a client and read its request. */
void vbl_spares_take(struct vbl_loop *loop);
void vbl_spares_release(struct vbl_loop *loop);
