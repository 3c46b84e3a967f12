/* storm SEED has two processes stream both ways at once, each with a reading and a writing thread,
 * among signals and forks, until one is killed or both have finished. Results then depend on
 * timing, so it checks what TCP always keeps: each byte is right, each wait ends, and all that was
 * written arrives unless there is a reset. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "stream.h"

#define MOST (1 << 20)

static struct {
    _Atomic size_t sent[2], got[2];
    _Atomic bool may_be_reset;
} * shared;

static uint64_t seed;
static int fd, end;
static size_t total[2];
static unsigned scale; /* No call moves more than two to this power. */
static _Atomic int running;

struct worker {
    uint64_t random;
    int epoll;
    uint32_t trigger;
    uint8_t bytes[MOST];
};

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    printf("end %d: %s (%s), having sent %zu and got %zu of %zu\n", end, what, strerror(errno),
           shared->sent[end], shared->got[end], shared->sent[!end]);
    exit(1);
}

static size_t below(struct worker *worker, size_t limit)
{
    return next_random(&worker->random) % limit;
}

static struct worker *new_worker(int number, uint32_t events)
{
    static const uint32_t triggers[] = {0, EPOLLET, EPOLLONESHOT};
    static struct worker workers[2];
    struct worker *worker = &workers[number];
    worker->random = seed * 4 + (uint64_t)(2 * end + number);
    worker->epoll = epoll_create1(0);
    worker->trigger = triggers[below(worker, 3)];
    epoll_ctl(worker->epoll, EPOLL_CTL_ADD, fd,
              &(struct epoll_event){.events = events | worker->trigger});
    return worker;
}

/* It follows an EAGAIN. A wait that never ends is found by the alarm. */
static void await(struct worker *worker, short events)
{
    fd_set set;
    FD_ZERO(&set);
    FD_SET(fd, &set);
    struct epoll_event event = {.events = (uint32_t)events | worker->trigger};
    size_t way = below(worker, 4);
    if (way >= 2 && worker->trigger == EPOLLONESHOT)
        epoll_ctl(worker->epoll, EPOLL_CTL_MOD, fd, &event);
    int count = way == 0   ? poll(&(struct pollfd){fd, events, 0}, 1, -1)
                : way == 1 ? select(fd + 1, events == POLLIN ? &set : NULL,
                                    events == POLLOUT ? &set : NULL, NULL, NULL)
                           : epoll_wait(worker->epoll, &event, 1, -1);
    require(count == 1 || (count < 0 && errno == EINTR), "a wait fails");
}

static size_t some_size(struct worker *worker)
{
    /* A one-shot watch keeps its socket on TCP until it is set again. */
    if (worker->trigger == EPOLLONESHOT && !below(worker, 8))
        epoll_ctl(worker->epoll, EPOLL_CTL_MOD, fd, &(struct epoll_event){.events = EPOLLONESHOT});
    if (!below(worker, 40))
        usleep(below(worker, 200) ? (unsigned)below(worker, 300) : 15000);
    return 1 + below(worker, (size_t)1 << below(worker, scale + 1));
}

static bool is_reset(void)
{
    return (errno == ECONNRESET || errno == EPIPE) && shared->may_be_reset;
}

static void *write_all(void *unused)
{
    struct worker *worker = new_worker(0, EPOLLOUT);
    for (size_t at = 0; at < total[end];) {
        size_t size = some_size(worker);
        size = size < total[end] - at ? size : total[end] - at;
        stream_fill(worker->bytes, at, size);
        ssize_t sent = send(fd, worker->bytes, size, below(worker, 2) ? MSG_DONTWAIT : 0);
        if (sent < 0 && is_reset())
            break;
        require(sent > 0 || errno == EAGAIN || errno == EINTR, "a write fails");
        if (sent > 0)
            shared->sent[end] = at += (size_t)sent;
        else if (errno == EAGAIN)
            await(worker, POLLOUT);
    }
    shutdown(fd, SHUT_WR);
    running--;
    return unused;
}

static void *read_all(void *unused)
{
    static const int kinds[] = {0,          0, MSG_DONTWAIT, MSG_DONTWAIT, MSG_DONTWAIT | MSG_PEEK,
                                MSG_WAITALL};
    struct worker *worker = new_worker(1, EPOLLIN);
    for (ssize_t got = -1; got;) {
        int flags = kinds[below(worker, sizeof kinds / sizeof *kinds)];
        got = recv(fd, worker->bytes, some_size(worker), flags);
        if (got < 0 && is_reset())
            break;
        require(got >= 0 || errno == EAGAIN || errno == EINTR, "a read fails");
        require(got <= 0 || stream_matches(worker->bytes, shared->got[end], (size_t)got),
                "a byte is wrong");
        require(got || shared->may_be_reset || shared->got[end] >= shared->sent[!end],
                "the end comes early");
        if (got > 0 && !(flags & MSG_PEEK))
            shared->got[end] += (size_t)got;
        else if (got < 0 && errno == EAGAIN)
            await(worker, POLLIN);
    }
    running--;
    return unused;
}

static void ignore(int number)
{
    (void)number;
}

static void run_end(bool signals, bool forks)
{
    pthread_t threads[2];
    alarm(30);
    signal(SIGPIPE, SIG_IGN);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = end ? SA_RESTART : 0},
              NULL);
    running = 2;
    pthread_create(&threads[0], NULL, write_all, NULL);
    pthread_create(&threads[1], NULL, read_all, NULL);
    /* They stop after a while, because signals would hide a wait that never ends. */
    for (uint64_t random = seed + (uint64_t)end, left = 3000; running && left--;) {
        usleep(next_random(&random) % 500);
        if (signals)
            pthread_kill(threads[next_random(&random) % 2], SIGUSR1);
        pid_t child = forks && next_random(&random) % 20 == 0 ? fork() : -1;
        if (!child)
            _exit(0);
        if (child > 0)
            waitpid(child, NULL, 0);
    }
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    exit(0);
}

int main(int argc, char **argv)
{
    int ends[2] = {-1, -1}, status[2];
    pid_t pids[2] = {0, 0};
    uint64_t random = seed = argc > 1 ? strtoul(argv[1], NULL, 10) : 0;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    scale = 4 + next_random(&random) % 17;
    bool kills = next_random(&random) % 3 == 0, signals = next_random(&random) % 2,
         forks = next_random(&random) % 2;
    for (int i = 0; i < 2; i++)
        total[i] = ((size_t)(scale < 16 ? 500 : 40) << scale);
    /* If the killed end has nothing to read, its death is no reset. */
    total[1] = kills && next_random(&random) % 2 ? 0 : total[1];
    require(connect_ends(ends), "it cannot connect");
    for (end = 0; end < 2; end++) {
        if ((pids[end] = fork()))
            continue;
        fd = ends[end];
        close(ends[!end]);
        run_end(signals, forks);
    }
    close(ends[0]);
    close(ends[1]);
    end = 1;
    for (size_t at = next_random(&random) % total[0]; kills && shared->sent[0] < at;) {
        usleep(100);
        require(waitpid(pids[1], NULL, WNOHANG) != pids[1] || shared->sent[0] >= at,
                "it has ended");
    }
    shared->may_be_reset = kills && total[1];
    if (kills)
        kill(pids[0], SIGKILL);
    for (int i = 0; i < 2; i++)
        require(waitpid(pids[i], &status[i], 0) < 0 || !status[i] ||
                    (kills && status[i] == SIGKILL),
                status[i] == SIGALRM ? "a wait never ends" : "an end has failed");
    require(shared->may_be_reset ||
                (shared->got[1] >= shared->sent[0] &&
                 (kills || (shared->got[0] == total[1] && shared->got[1] == total[0]))),
            "bytes are missing");
    return 0;
}
