#include "writer.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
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

/* The reader sees what it would if we exited. A socket that is our input too needs a shutdown for
 * that; any other may have more writers to come. A file system may report a lost write only now. */
static int end_output(void)
{
    struct stat in, out;
    if (fstat(STDIN_FILENO, &in) == 0 && fstat(STDOUT_FILENO, &out) == 0 && S_ISSOCK(out.st_mode) &&
        in.st_dev == out.st_dev && in.st_ino == out.st_ino)
        shutdown(STDOUT_FILENO, SHUT_WR);
    /* dup2 keeps the number taken but hides the error, which the close of a copy gets too. */
    int copy = dup(STDOUT_FILENO);
    if (copy < 0 || close(copy) < 0)
        return errno;
    int null = open("/dev/null", O_RDONLY);
    if (null < 0)
        return close(STDOUT_FILENO) < 0 ? errno : 0;
    dup2(null, STDOUT_FILENO);
    close(null);
    return 0;
}

static void *work(void *context)
{
    struct writer *writer = context;
    for (;;) {
        if (sem_wait(&writer->work) < 0)
            continue;
        writer->error = writer->ended ? end_output()
                                      : write_all(STDOUT_FILENO, writer->buffer, writer->pending);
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

void writer_end(struct writer *writer)
{
    writer->ended = true;
    writer_start(writer, 1);
}

bool writer_busy(struct writer *writer)
{
    return writer->pending != 0;
}
