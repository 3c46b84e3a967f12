#include "rig.h"

#include <dirent.h>
#include <linux/tcp.h>
#include <sys/time.h>

unsigned mode;
volatile sig_atomic_t signals;

struct pair pair_fresh(void)
{
    int ends[2];
    CHECK(connect_ends(ends));
    return (struct pair){ends[0], ends[1]};
}

static uint64_t received_on_tcp(int fd)
{
    struct tcp_info info;
    EQUAL(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}), 0);
    return info.tcpi_bytes_received;
}

bool is_fast(int from, int to)
{
    uint64_t before = received_on_tcp(to);
    put(from, 0, 100);
    get(to, 0, 100);
    return received_on_tcp(to) - before < 10;
}

void promote(struct pair pair)
{
    for (int64_t end = now_ms() + 5000; !is_fast(pair.a, pair.b) + !is_fast(pair.b, pair.a);) {
        if (!(mode & (PROMOTED | LATE)))
            return;
        CHECK(now_ms() < end);
    }
    CHECK(mode != PLAIN);
}

struct pair pair_open(void)
{
    struct pair pair = pair_fresh();
    promote(pair);
    return pair;
}

void put(int fd, size_t at, size_t size)
{
    uint8_t *bytes = malloc(size);
    stream_fill(bytes, at, size);
    EQUAL(write(fd, bytes, size), size);
    free(bytes);
}

void get(int fd, size_t at, size_t size)
{
    uint8_t *bytes = malloc(size);
    for (size_t done = 0; done < size;) {
        ssize_t got = read(fd, bytes + done, size - done);
        if (got < 0 && errno == EAGAIN)
            await(fd, POLLIN);
        else if (got <= 0)
            fail("a read at %zu gives %zd: %s", at + done, got, strerror(errno));
        done += got > 0 ? (size_t)got : 0;
    }
    CHECK(stream_matches(bytes, at, size));
    free(bytes);
}

void put_unread(struct pair pair, size_t size)
{
    uint64_t before = received_on_tcp(pair.b);
    put(pair.a, 0, size);
    CHECK(!(mode & PROMOTED) || received_on_tcp(pair.b) - before <= size / 10);
}

void get_end(int fd)
{
    await(fd, POLLIN);
    EQUAL(read(fd, &(char){0}, 1), 0);
}

short await(int fd, short events)
{
    struct pollfd one = {fd, events, 0};
    EQUAL(TEMP_FAILURE_RETRY(poll(&one, 1, 10000)), 1);
    return one.revents;
}

short events_now(int fd, short events)
{
    struct pollfd one = {fd, events, 0};
    CHECK(poll(&one, 1, 0) >= 0);
    return one.revents;
}

void set_nonblocking(int fd)
{
    EQUAL(fcntl(fd, F_SETFL, O_NONBLOCK), 0);
}

size_t fill(int fd)
{
    static uint8_t bytes[64 * KIB];
    size_t done = 0;
    do {
        for (ssize_t sent = 0; sent >= 0; done += sent > 0 ? (size_t)sent : 0) {
            stream_fill(bytes, done, sizeof bytes);
            sent = send(fd, bytes, sizeof bytes, MSG_DONTWAIT);
        }
        EQUAL(errno, EAGAIN);
    } while (poll(&(struct pollfd){fd, POLLOUT, 0}, 1, 200));
    return done;
}

int status_of(pid_t pid)
{
    int status;
    EQUAL(TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)), pid);
    return status;
}

pthread_t start(void *(*function)(void *), intptr_t argument)
{
    pthread_t thread;
    sigset_t alarm, old;
    sigemptyset(&alarm);
    sigaddset(&alarm, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &alarm, &old);
    EQUAL(pthread_create(&thread, NULL, function, (void *)argument), 0);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    return thread;
}

intptr_t join(pthread_t thread)
{
    void *result;
    EQUAL(pthread_join(thread, &result), 0);
    return (intptr_t)result;
}

static void count(int number)
{
    (void)number;
    signals++;
}

void count_signal(int number, int flags)
{
    EQUAL(sigaction(number, &(struct sigaction){.sa_handler = count, .sa_flags = flags}, NULL), 0);
}

/* It raises SIGUSR1, as SIGALRM is the harness's. */
void alarm_in(int us, bool repeats)
{
    static timer_t timer;
    static bool made;
    struct timespec time = {0, us * 1000L};
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1};
    made = made || !timer_create(CLOCK_MONOTONIC, &event, &timer);
    EQUAL(timer_settime(timer, 0, &(struct itimerspec){repeats ? time : (struct timespec){0}, time},
                        NULL),
          0);
}

static struct msghdr one_descriptor(char control[CMSG_SPACE(sizeof(int))])
{
    static char byte;
    static struct iovec part = {&byte, 1};
    return (struct msghdr){.msg_iov = &part,
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = CMSG_SPACE(sizeof(int))};
}

void pass(int channel, int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = "";
    struct msghdr message = one_descriptor(control);
    *(struct cmsghdr *)control = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA((struct cmsghdr *)control), &fd, sizeof fd);
    EQUAL(sendmsg(channel, &message, 0), 1);
}

int take(int channel)
{
    int fd;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)];
    struct msghdr message = one_descriptor(control);
    EQUAL(recvmsg(channel, &message, 0), 1);
    EQUAL(message.msg_flags, 0);
    memcpy(&fd, CMSG_DATA((struct cmsghdr *)control), sizeof fd);
    return fd;
}

size_t mappings_of_lanes(void)
{
    char line[512];
    size_t count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:verbline") != NULL;
    fclose(maps);
    return count;
}

size_t open_descriptors(void)
{
    size_t count = 0;
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}
