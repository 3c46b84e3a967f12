/* ps, top and log read other processes' tables (common/ps.h), and trust nothing in them.
 *
 *   tables.c   finds and reads the tables
 *   sockets.c  adds what the kernel has queued
 *   waiting.c  compares two samples, and both ends
 *   show.c     prints
 *   ps.c       has the commands
 *
 * A busy loop writes its rows about once a millisecond, and a process lists at most 131,072
 * connections. Under `verbline run`, a socket is listed from its first try for promotion, and
 * its age counts from then. A fork unlists it until it tries again. Bytes in its shared memory
 * are counted only if both ends may be inspected. */
#ifndef CLI_PS_H
#define CLI_PS_H

#include <stdbool.h>
#include <sys/types.h>

#include "common/ps.h"

enum waiting { FOR_NOTHING, FOR_PEER_READER, FOR_OUR_READER, FOR_NETWORK, FOR_NEW_PATH };

struct kernel_queues {
    uint64_t unsent, unread, peer_unread;
    bool window_is_shut;
};

struct entry {
    int pid;
    char program[16];
    ino_t network; /* its namespace */
    struct vbl_ps_row row;
    struct kernel_queues kernel;

    const struct entry *peer; /* the other end, if that is listed too */
    uint64_t queued, unread;
    enum waiting waiting;
    bool stalled; /* nothing that it waits for has moved between the samples */
    double send_rate, receive_rate;
};

struct sample {
    struct entry *entries; /* in the order of entry_compare */
    size_t count, room;
    bool is_cut_short;
    uint64_t at;
};

/* Calls `visit` with a descriptor for each table of the process, and returns how many there were,
 * or a negative errno. `mode` is O_RDONLY or O_RDWR. */
int tables_each(int pid, int mode, void (*visit)(void *context, int pid, int fd), void *context);
/* Returns an exit status. */
int sample_take(struct sample *sample);
/* By process, and then the oldest first. */
int entry_compare(const void *one, const void *other);

/* These two return false without memory. The second finds the peers, and what is queued. */
bool sockets_add(struct sample *sample);
bool waiting_pair(struct sample *sample);
void waiting_judge(struct sample *now, const struct sample *before);

/* Prints at most `lines` lines of `width` characters. With `rates`, the stalled and the busiest
 * come first. */
void show_entries(const struct entry **entries, size_t count, bool rates, size_t lines, int width);

#endif
