/* What --report and -v say.
 *
 * A process writes its line when it exits or sets a system call filter, and before an exec if it
 * has had connections. One that a signal kills writes none. The bytes are those that went through
 * libc's calls. why_not counts the connections that were never promoted, by their last reason. */
#pragma once

#include "run/ends.h"

/* Why a connection is on TCP. From WHY_EXEC on, it stays there for good. */
enum why {
    WHY_SHORT,
    WHY_NO_PEER,
    WHY_FORK,
    WHY_RESOURCES,
    WHY_UNPROVED,
    WHY_PEER_LEFT,
    WHY_PEEK,
    WHY_RANDOM,
    WHY_NO_RELAY,
    WHY_NO_RDMA,
    WHY_EXEC,
    WHY_OTHER_HOST,
    WHY_PASSED,
    WHY_STDIO,
    WHY_OPTION,
    WHY_CALL,
    WHY_EPOLL,
    WHY_BYPASSED,
    WHY_IO_URING,
    WHY_SECCOMP,
    WHY_DAMAGED,
    WHY_COUNT
};

/* What one connection has done in this process. */
struct tally {
    bool used, promoted;
    enum why why;
    uint64_t bytes_fast, bytes_tcp;
};

/* `given` is the file's name, or empty for no report. */
void report_open(const char *given);
/* Closes the file until it is needed. */
void report_release(void);
/* Adds a connection's tally to the process's, and clears it. */
void report_add(int socket, struct tally *tally);
/* Appends the line, and starts anew. */
void report_write(bool even_if_empty);
void report_forget(void);

const char *report_sentence(enum why why);

/* With -v, these print a line. `socket` is -1 for the whole process. */
void report_say(int socket, const char *what);
void report_say_why(int socket, enum why why);
