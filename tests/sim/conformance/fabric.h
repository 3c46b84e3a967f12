/* What the tests in cards.c may ask of the simulated fabric, and do to it. system.c has these. */
#ifndef SIM_FABRIC_H
#define SIM_FABRIC_H

#include <stdbool.h>
#include <stddef.h>

const char *card_name(void);
/* The least of this process's queue pairs' inline sizes, and the most of their send depths. */
unsigned card_inline_size(void);
unsigned card_send_depth(void);
/* How many queue pairs have been connected to themselves. */
int card_loopbacks(void);
int card_vectors_used(void);
void card_refuse_next_send(void);
void card_remove(void);
void card_insert(const char *name);

/* These count this process's bytes: pinned in all, and then those of its registrations. */
size_t memory_pinned(void);
size_t memory_registered(void);
size_t memory_relaxed(void);
size_t memory_misplaced(void); /* not bound to its card's NUMA node */

void process_get_ipc_lock(void);
void process_set_memory_policy(void);
void process_use_old_kernel(void);
/* As another library in it would. */
void process_pin_something(void);
bool process_is_fork_safe(void);

#endif
