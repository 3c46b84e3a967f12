/* What the state machines share. Each has an enum, a table that the enum indexes, and one function
 * that sets its state. */
#pragma once

#include "base/loop.h"

struct vbl_state {
    const char *name;
    unsigned next; /* The states that may follow, as VBL_TO(A) | VBL_TO(B). */
};

#define VBL_TO(state) (1U << (state))

/* Logs the transition of whatever the format names. A checked build also holds it to the table. */
void vbl_transition(struct vbl_loop *loop, const struct vbl_state *table, unsigned from,
                    unsigned to, const char *format, ...) VBL_PRINTF(5);
