/* lockstep SEED STEPS makes random socket calls one after another, and prints each with its result.
 * On loopback those results follow from the calls, so the output must be the same under run.
 * Among the calls are forks, execs, threads, signals and kills. */
#include <errno.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "stream.h"

#define MOST_UNREAD 30000 /* Past its first window, what TCP shows depends on its timing. */

/* It is shared with children. */
static struct state {
    uint64_t random;
    size_t sent[2], got[2];
    bool shut[2];
} * state;

static int fds[2], epoll, channel[2];
static uint32_t watched[2];
static bool edge_owed[2], in_child;
static uint8_t buffer[MOST_UNREAD];
static const char *self;

static size_t below(size_t limit)
{
    return next_random(&state->random) % limit;
}

static size_t some_size(void)
{
    return 1 + below((size_t)1 << below(14));
}

static size_t unread(int end)
{
    return state->sent[!end] - state->got[end];
}

static long show(const char *what, int end, long result)
{
    printf("%s %d: %ld %s\n", what, end, result, result < 0 ? strerrorname_np(errno) : "");
    return result;
}

/* TCP may wait for an acknowledgement before it sends, and a busy kernel delivers late. */
static bool is_on_its_way(int end)
{
    struct tcp_info ours = {0}, theirs = {0};
    getsockopt(fds[end], IPPROTO_TCP, TCP_INFO, &ours, &(socklen_t){sizeof ours});
    getsockopt(fds[!end], IPPROTO_TCP, TCP_INFO, &theirs, &(socklen_t){sizeof theirs});
    return ours.tcpi_notsent_bytes ||
           theirs.tcpi_bytes_received < ours.tcpi_bytes_sent - ours.tcpi_bytes_retrans;
}

static void note_sent(int end, long sent)
{
    state->sent[end] += sent > 0 ? (size_t)sent : 0;
    edge_owed[!end] |= sent > 0;
    while (is_on_its_way(end))
        usleep(100);
}

static void note_got(int end, long got, int flags)
{
    if (got > 0 && !(flags & MSG_TRUNC) && !stream_matches(buffer, state->got[end], (size_t)got))
        puts("WRONG BYTES");
    state->got[end] += got > 0 && !(flags & MSG_PEEK) ? (size_t)got : 0;
}

static void do_write(int end)
{
    size_t size = some_size(), cut = below(size);
    if (unread(!end) + size > MOST_UNREAD)
        return;
    stream_fill(buffer, state->sent[end], size);
    struct iovec parts[] = {{buffer, cut}, {buffer + cut, size - cut}};
    note_sent(end, below(2) ? show("write", end, write(fds[end], buffer, size))
                            : show("writev", end, writev(fds[end], parts, 2)));
}

static void do_read(int end)
{
    static const int kinds[] = {0, 0, 0, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
    size_t size = some_size(), cut = below(size);
    int flags = kinds[below(sizeof kinds / sizeof *kinds)];
    flags |= unread(end) < (flags == MSG_WAITALL ? size : 1) || below(2) ? MSG_DONTWAIT : 0;
    struct iovec parts[] = {{buffer, cut}, {buffer + cut, size - cut}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    note_got(end,
             below(2) ? show("recv", end, recv(fds[end], buffer, size, flags))
                      : show("recvmsg", end, recvmsg(fds[end], &message, flags)),
             flags);
}

static void do_ask(int end)
{
    int size = 0;
    struct pollfd one = {fds[end], (short)(POLLIN | POLLRDHUP | (below(2) ? POLLOUT : 0)), 0};
    fd_set in;
    FD_ZERO(&in);
    FD_SET(fds[end], &in);
    if (below(3) == 0)
        show("FIONREAD", end, ioctl(fds[end], FIONREAD, &size) ? -1 : size);
    else if (below(2))
        show("poll", end, poll(&one, 1, unread(end) ? -1 : 0) < 0 ? -1 : one.revents);
    else
        show("select", end, select(fds[end] + 1, &in, NULL, NULL, &(struct timeval){0}));
}

static void do_watch(int end)
{
    static const uint32_t kinds[] = {EPOLLIN,  EPOLLIN | EPOLLOUT, EPOLLIN | EPOLLRDHUP,
                                     EPOLLOUT, EPOLLIN | EPOLLET,  EPOLLIN | EPOLLONESHOT};
    static const int ops[] = {EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL};
    int op = ops[below(4)];
    struct epoll_event event = {kinds[below(sizeof kinds / sizeof *kinds)], {.fd = end}};
    if (!show("epoll_ctl", end, epoll_ctl(epoll, op, fds[end], &event))) {
        watched[end] = op == EPOLL_CTL_DEL ? 0 : event.events;
        edge_owed[end] = true;
    }
}

/* An edge that nothing has caused is allowed, and so is not shown. */
static void do_wait(int unused)
{
    struct epoll_event events[4];
    uint32_t ready[2] = {0, 0};
    (void)unused;
    for (int count = epoll_wait(epoll, events, 4, 0); count-- > 0;)
        ready[events[count].data.fd] += events[count].events;
    for (int end = 0; end < 2; end++) {
        if (!(watched[end] & EPOLLET) || edge_owed[end])
            show("epoll_wait", end, ready[end]);
        edge_owed[end] = false;
    }
}

static void *read_in_thread(void *end)
{
    return (void *)recv(fds[(intptr_t)end], buffer + MOST_UNREAD / 2, MOST_UNREAD / 2, 0);
}

static void do_wake_thread(int end)
{
    pthread_t thread;
    void *got;
    if (unread(end) || state->shut[!end])
        return;
    pthread_create(&thread, NULL, read_in_thread, (void *)(intptr_t)end);
    usleep((unsigned)below(400));
    do_write(!end);
    pthread_join(thread, &got);
    memmove(buffer, buffer + MOST_UNREAD / 2, MOST_UNREAD / 2);
    note_got(end, show("thread", end, (long)got), 0);
}

static void do_interrupt(int end)
{
    if (unread(end) || state->shut[!end])
        return;
    struct timeval time = {0, 50 + (long)below(300)};
    setitimer(ITIMER_REAL, &(struct itimerval){time, time}, NULL);
    long got = read(fds[end], buffer, 1);
    setitimer(ITIMER_REAL, &(struct itimerval){{0}, {0}}, NULL);
    show("interrupted", end, got);
}

static void replace(int end, int fd)
{
    epoll_ctl(epoll, EPOLL_CTL_DEL, fds[end], NULL);
    watched[end] = 0;
    close(fds[end]);
    fds[end] = fd;
}

static void do_dup(int end)
{
    replace(end, dup(fds[end]));
}

static void do_pass(int end)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = "";
    struct cmsghdr *head = (struct cmsghdr *)control;
    struct msghdr message = {NULL, 0, &(struct iovec){buffer, 1}, 1, control, sizeof control, 0};
    *head = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(head), &fds[end], sizeof(int));
    show("pass", end, sendmsg(channel[0], &message, 0));
    replace(end, -1);
    show("take", end, recvmsg(channel[1], &message, 0));
    memcpy(&fds[end], CMSG_DATA(head), sizeof(int));
}

static void reap(pid_t pid, int end)
{
    int status = 0;
    show("child", end, waitpid(pid, &status, 0) < 0 ? -1 : status);
}

static void step(void);

static void do_fork(int end)
{
    pid_t pid = fork();
    if (pid) {
        reap(pid, end);
        return;
    }
    in_child = true;
    for (size_t steps = below(20); steps--;)
        step();
    if (!below(8))
        raise(SIGKILL);
    _exit(0);
}

static void do_exec(int end)
{
    char numbers[3][24];
    size_t size = below(unread(end) + 1);
    sprintf(numbers[0], "%d", fds[end]);
    sprintf(numbers[1], "%zu", state->got[end]);
    sprintf(numbers[2], "%zu", size);
    pid_t pid = fork();
    if (!pid)
        _exit(execl(self, self, numbers[0], numbers[1], numbers[2], NULL));
    state->got[end] += size;
    reap(pid, end);
}

static void do_shutdown(int end)
{
    /* After both, a close resets or not as the last acknowledgement comes late or early. */
    if (state->shut[!end])
        return;
    if (!state->shut[end])
        show("shutdown", end, shutdown(fds[end], SHUT_WR));
    state->shut[end] = edge_owed[!end] = true;
}

static void start_anew(void)
{
    if (!connect_ends(fds))
        exit(1);
    for (int end = 0; end < 2; end++)
        setsockopt(fds[end], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    *state = (struct state){.random = state->random};
}

/* What the other end then reads shows whether the close was orderly. */
static void do_close(int end)
{
    replace(end, -1);
    for (long got = 1; got > 0;)
        note_got(!end, got = show("last read", !end, read(fds[!end], buffer, sizeof buffer)), 0);
    replace(!end, -1);
    start_anew();
}

static void step(void)
{
    static const struct {
        void (*run)(int end);
        size_t weight;
        bool in_child_too;
    } steps[] = {{do_write, 300, true},    {do_read, 330, true},  {do_ask, 120, true},
                 {do_watch, 60, false},    {do_wait, 100, false}, {do_wake_thread, 40, false},
                 {do_interrupt, 10, true}, {do_dup, 10, false},   {do_fork, 10, false},
                 {do_pass, 2, false},      {do_exec, 2, false},   {do_shutdown, 3, false},
                 {do_close, 13, false}};
    size_t i = 0;
    for (size_t lot = below(1000); lot >= steps[i].weight; i++)
        lot -= steps[i].weight;
    if (!in_child || steps[i].in_child_too)
        steps[i].run((int)below(2));
}

static void ignore(int number)
{
    (void)number;
}

int main(int argc, char **argv)
{
    size_t numbers[3] = {0};
    for (int i = 1; i < argc && i <= 3; i++)
        numbers[i - 1] = strtoul(argv[i], NULL, 10);
    if (argc == 4)
        return numbers[2] &&
               ((size_t)recv((int)numbers[0], buffer, numbers[2], MSG_WAITALL) != numbers[2] ||
                !stream_matches(buffer, numbers[1], numbers[2]));
    self = argv[0];
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGPIPE, SIG_IGN);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    state->random = numbers[0];
    epoll = epoll_create1(EPOLL_CLOEXEC);
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel);
    start_anew();
    while (numbers[1]--)
        step();
    return 0;
}
