/* The state machines share this code. Each has an enum, a table that the enum indexes, and one
 * function that sets its state. */
#pragma once

#include "base/loop.h"

struct vbl_state {
    const char *name;
    unsigned next; /* These states may follow, written as VBL_TO(A) | VBL_TO(B). */
};

#define VBL_TO(state) (1U << (state))

/* Logs a transition of the object that the format names. A checked build also validates it. */
void vbl_transition(struct vbl_loop *loop, const struct vbl_state *table, unsigned from,
                    unsigned to, const char *format, ...) VBL_PRINTF(5);
