#include "writer.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

int write_all(int fd, const char *data, size_t size)
{
    while (size) {
        ssize_t written = write(fd, data, size);
        if (written >= 0) {
            data += written;
            size -= (size_t)written;
        } else if (errno == EAGAIN) { /* someone else made it non-blocking */
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return errno;
        }
    }
    return 0;
}

static void *work(void *context)
{
    struct writer *writer = context;
    for (;;) {
        if (sem_wait(&writer->work) < 0)
            continue;
        writer->error = write_all(STDOUT_FILENO, writer->buffer, writer->pending);
        writer->pending = 0;
        vbl_wake(writer->loop);
    }
    return NULL;
}

int writer_open(struct writer *writer, vbl_loop *loop)
{
    *writer = (struct writer){.loop = loop, .buffer = malloc(WRITER_ROOM)};
    if (!writer->buffer)
        return ENOMEM;
    sem_init(&writer->work, 0, 0);
    int error = pthread_create(&writer->thread, NULL, work, writer);
    if (error)
        free(writer->buffer);
    return error;
}

void writer_close(struct writer *writer)
{
    pthread_cancel(writer->thread);
    pthread_join(writer->thread, NULL);
    sem_destroy(&writer->work);
    free(writer->buffer);
}

void writer_start(struct writer *writer, size_t size)
{
    writer->pending = size;
    sem_post(&writer->work);
}

bool writer_busy(struct writer *writer)
{
    return writer->pending != 0;
}
