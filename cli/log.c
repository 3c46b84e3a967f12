#include "log.h"

#include <inttypes.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "process.h"
#include "writer.h"

#define MOST_QUEUED ((size_t)256 << 10)
#define LINE_PATIENCE_NS 100000000
#define EXIT_PATIENCE_NS 1000000000

static struct {
    char texts[MOST_QUEUED]; /* each with its NUL; the room comes back when all are written */
    size_t size;
    uint64_t refused; /* since it was full */
    uint64_t lost;    /* the writer's own: lines that it has yet to report as dropped */
    atomic_bool writing;
} queue;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t written = PTHREAD_COND_INITIALIZER;

static bool has_room(void)
{
    return poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) > 0;
}

static bool put(const char *text)
{
    return write_all(STDERR_FILENO, text, strlen(text)) == 0;
}

static void report_loss(void)
{
    char note[96];
    snprintf(note, sizeof note,
             "verbline: dropped %" PRIu64 " lines that standard error did not take\n", queue.lost);
    if (put(note))
        queue.lost = 0;
}

/* A write for each line, so that processes can share the file. */
static void *write_queue(void *unused)
{
    pthread_mutex_lock(&lock);
    for (size_t at = 0; at < queue.size || queue.refused;) {
        const char *text = at < queue.size ? queue.texts + at : NULL;
        if (text) {
            at += strlen(text) + 1;
        } else {
            queue.lost += queue.refused;
            queue.refused = queue.size = at = 0;
        }
        pthread_mutex_unlock(&lock);
        if (queue.lost)
            report_loss();
        if (text && !put(text))
            queue.lost++;
        pthread_mutex_lock(&lock);
    }
    queue.size = 0;
    queue.writing = false;
    pthread_cond_broadcast(&written);
    pthread_mutex_unlock(&lock);
    return unused;
}

static void await_writer(uint64_t patience_ns)
{
    uint64_t end = now_ns() + patience_ns;
    struct timespec deadline = {(time_t)(end / 1000000000), (long)(end % 1000000000)};
    pthread_mutex_lock(&lock);
    while (queue.writing && !pthread_cond_clockwait(&written, &lock, CLOCK_MONOTONIC, &deadline))
        ;
    pthread_mutex_unlock(&lock);
}

/* While standard error has room, the line is out before the caller goes on. So it keeps its place
 * among the results and the library's lines, and a crash does not lose it. */
static void start_writer(void)
{
    bool room = has_room();
    pthread_t thread;
    if (start_thread(&thread, write_queue, NULL) == 0) {
        pthread_detach(thread);
    } else if (room) {
        write_queue(NULL);
    } else {
        queue.writing = false; /* the next line tries again */
    }
    if (room)
        await_writer(LINE_PATIENCE_NS);
}

void log_write(const char *text)
{
    size_t size = strlen(text) + 1;
    pthread_mutex_lock(&lock);
    if (!queue.refused && size <= MOST_QUEUED - queue.size) {
        memcpy(queue.texts + queue.size, text, size);
        queue.size += size;
    } else {
        queue.refused++;
    }
    bool idle = !atomic_exchange(&queue.writing, true);
    pthread_mutex_unlock(&lock);
    if (idle)
        start_writer();
}

/* If there is room, it is only the writer that is slow, and that is worth a longer wait. */
void log_finish(void)
{
    for (int round = 0; round < 10 && queue.writing && (!round || has_room()); round++)
        await_writer(EXIT_PATIENCE_NS);
}
