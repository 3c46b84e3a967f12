/* The state machines share this code. Each has an enum, a table that the enum indexes, and one
 * function that sets its state. */
#pragma once

#include "base/loop.h"

struct vbl_state {
    const char *name;
    unsigned next; /* These states may follow, written as VBL_TO(A) | VBL_TO(B). */
};

#define VBL_TO(state) (1U << (state))

/* Sets a state variable, and logs that for whatever the format names. A checked build also holds
 * the transition to the table. */
#define VBL_TRANSITION(loop, table, variable, to, format, ...)                                     \
    do {                                                                                           \
        VBL_CHECK(vbl_check_transition(table, variable, to));                                      \
        vbl_log(loop, VBL_LOG_DEBUG, format ": %s -> %s", __VA_ARGS__, (table)[variable].name,     \
                (table)[to].name);                                                                 \
        (variable) = (to);                                                                         \
    } while (0)
