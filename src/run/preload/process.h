/* The start and the end of a process, and what it does in between to all its sockets. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Any way to fork calls family_before_fork, and then this in both processes. */
void process_after_fork(bool in_child);

/* Ends the links, and writes the report. Calls may still come afterwards. */
void process_end(void);

/* The first returns whether the new program must have this library, to open parcels. */
bool process_before_exec(void);
void process_after_failed_exec(void);

/* Before the program sets a system call filter. It writes the report. */
void process_before_filter(void);

/* After a call has failed: if it lacked a descriptor, closes ours and returns whether to retry. */
bool process_gives_back(void);

/* relay_start.c: with --networks, tells the host's relay that this process runs. */
void relay_greet(bool may_start);
