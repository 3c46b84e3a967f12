/* What belongs to the whole process: its signals, clock, limits and threads. */
#ifndef CLI_PROCESS_H
#define CLI_PROCESS_H

#include <pthread.h>
#include <verbline/verbline.h>

/* Makes SIGINT, SIGTERM and SIGHUP wake the loop. Before it closes, pass NULL to ignore them. */
void catch_signals(vbl_loop *loop);

/* The signal that has told the command to stop, or 0. */
int caught_signal(void);

/* From now on SIGHUP only wakes that loop. The second returns whether one has come since. */
void catch_hang_ups(void);
bool take_hang_up(void);

uint64_t now_ns(void);

/* Raises the soft limit, which is usually 1024, to the hard one. */
void take_all_descriptors(void);

/* As pthread_create, for a thread that leaves signals to the main one. */
int start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

#endif
