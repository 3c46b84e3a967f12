/* What lets a listener say no, with the reason, when the process runs out of descriptors. */
#pragma once

#include "base/loop.h"

/* Whether the next descriptor would be one of the last few. Those are left to the program, and to
 * connections that have to resume. */
bool vbl_descriptors_are_short(void);

/* The program may use those up too. So a loop that listens holds spares, and lets go of them to
 * hear a newcomer out. */
void vbl_spares_take(struct vbl_loop *loop);
void vbl_spares_release(struct vbl_loop *loop);
