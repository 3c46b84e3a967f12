/* Writes to standard output from a thread of its own. A write may block for ever, and O_NONBLOCK
 * is no way out: it would change the descriptor for every process that shares it. */
#ifndef CLI_WRITER_H
#define CLI_WRITER_H

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <verbline/verbline.h>

#define WRITER_ROOM ((size_t)1 << 20)

struct writer {
    char *buffer; /* WRITER_ROOM bytes; the caller's while the writer is not busy */
    int error;    /* a write's errno; likewise */
    bool ended;   /* by writer_end */
    atomic_size_t pending;
    vbl_loop *loop;
    sem_t work;
    pthread_t thread;
};

/* Returns 0 or an errno. */
int writer_open(struct writer *writer, vbl_loop *loop);

/* Gives up on a write that is under way. */
void writer_close(struct writer *writer);

/* Writes the start of the buffer, then wakes the loop. */
void writer_start(struct writer *writer, size_t size);
/* Likewise ends standard output, so that its reader need not wait for us to exit. */
void writer_end(struct writer *writer);
bool writer_busy(struct writer *writer);

/* Blocks for as long as it takes. Returns 0 or an errno. */
int write_all(int fd, const char *data, size_t size);

#endif
