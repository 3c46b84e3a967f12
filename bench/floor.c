/* What this machine gives a transport with no protocol at all: a bare ring, or a bare socket.
 *
 *   floor shm|tcp latency|stream SIZE COUNT
 *
 * Two processes on CPUs 0 and 1 move COUNT messages from one's buffer to the other's. It prints
 * messages per second; for latency, each way counts as one. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LINE 64
#define SMALL_SLOTS 4096
#define SMALL_BATCH 32 /* small messages for each move of an index */
#define PIECE 65536    /* a longer message goes in pieces, so that both cores copy at once */
#define PIECE_SLOTS 32

struct ring {
    _Alignas(128) _Atomic size_t written;
    _Alignas(128) _Atomic size_t read;
    _Alignas(4096) char bytes[PIECE * PIECE_SLOTS];
};

struct end {
    bool child;
    int fd;
    struct ring *out, *in;
    size_t written, read, room, filled; /* in slots; the last two as the peer was last seen */
    size_t size, piece, slots, batch;
    char *buffer;
};

static void check(bool good, const char *doing)
{
    if (!good) {
        perror(doing);
        exit(1);
    }
}

static inline void copy(char *to, const char *from, size_t size)
{
    if (size == LINE)
        memcpy(to, from, LINE);
    else
        memcpy(to, from, size);
}

static inline void ring_send(struct end *end)
{
    for (size_t at = 0; at < end->size; at += end->piece) {
        while (end->written == end->room)
            end->room = atomic_load_explicit(&end->out->read, memory_order_acquire) + end->slots;
        copy(end->out->bytes + (end->written & (end->slots - 1)) * end->piece, end->buffer + at,
             end->piece);
        if (!(++end->written & (end->batch - 1)))
            atomic_store_explicit(&end->out->written, end->written, memory_order_release);
    }
}

static inline void ring_receive(struct end *end)
{
    for (size_t at = 0; at < end->size; at += end->piece) {
        while (end->read == end->filled)
            end->filled = atomic_load_explicit(&end->in->written, memory_order_acquire);
        copy(end->buffer + at, end->in->bytes + (end->read & (end->slots - 1)) * end->piece,
             end->piece);
        if (!(++end->read & (end->batch - 1)))
            atomic_store_explicit(&end->in->read, end->read, memory_order_release);
    }
}

static inline void put(struct end *end)
{
    if (end->out)
        ring_send(end);
    else
        check(send(end->fd, end->buffer, end->size, 0) == (ssize_t)end->size, "send");
}

static inline void get(struct end *end)
{
    if (end->in) {
        ring_receive(end);
        return;
    }
    for (size_t at = 0; at < end->size;) {
        ssize_t got = recv(end->fd, end->buffer + at, end->size - at, MSG_DONTWAIT);
        check(got > 0 || (got < 0 && errno == EAGAIN), "receive");
        at += got > 0 ? (size_t)got : 0;
    }
}

static void connect_sockets(int fds[2])
{
    struct sockaddr_in at = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof at;
    int door = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    check(!bind(door, (struct sockaddr *)&at, size) && !listen(door, 1) &&
              !getsockname(door, (struct sockaddr *)&at, &size),
          "listen");
    fds[0] = socket(AF_INET, SOCK_STREAM, 0);
    check(!connect(fds[0], (struct sockaddr *)&at, size), "connect");
    fds[1] = accept(door, NULL, NULL);
    for (int i = 0; i < 2; i++)
        check(!setsockopt(fds[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "set TCP_NODELAY");
}

static void split(struct end *end, bool shared)
{
    struct ring *rings = NULL;
    int fds[2] = {-1, -1};
    if (shared)
        rings = mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    else
        connect_sockets(fds);
    pid_t pid = fork();
    check(rings != MAP_FAILED && pid >= 0, "start");
    end->child = !pid;
    end->fd = fds[end->child];
    end->out = shared ? &rings[end->child] : NULL;
    end->in = shared ? &rings[!end->child] : NULL;
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(!end->child, &cpus);
    check(!sched_setaffinity(0, sizeof cpus, &cpus), "choose a CPU");
    end->buffer = aligned_alloc(4096, (end->size + 4095) / 4096 * 4096);
    check(end->buffer, "allocate");
    memset(end->buffer, 1, end->size);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* The child is the one that times a stream, so the rate counts what has arrived. */
static double run(struct end *shared_end, bool stream, size_t count)
{
    struct end end = *shared_end;
    double start = now();
    for (size_t i = 0; i < count; i++) {
        if (!end.child)
            put(&end);
        if (end.child || !stream)
            get(&end);
        if (end.child && !stream)
            put(&end);
    }
    *shared_end = end;
    return (double)(stream ? count : 2 * count) / (now() - start);
}

int main(int argc, char **argv)
{
    struct end end = {.size = argc == 5 ? strtoul(argv[3], NULL, 10) : 0};
    if (!end.size || (end.size & (end.size - 1))) {
        fprintf(stderr, "usage: floor shm|tcp latency|stream SIZE COUNT (SIZE is a power of 2)\n");
        return 2;
    }
    bool stream = strcmp(argv[2], "stream") == 0;
    end.piece = end.size < PIECE ? end.size : PIECE;
    end.slots = end.size <= LINE ? SMALL_SLOTS : PIECE_SLOTS;
    end.batch = stream && end.size <= LINE ? SMALL_BATCH : 1;
    size_t batches = strtoul(argv[4], NULL, 10) / end.batch + 1;
    split(&end, strcmp(argv[1], "shm") == 0);
    run(&end, stream, (batches / 10 + 1) * end.batch);
    double rate = run(&end, stream, batches * end.batch);
    if (end.child)
        printf("%.1f\n", rate);
    int status = 0;
    return !end.child && (wait(&status) < 0 || status);
}
