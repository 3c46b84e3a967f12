/* verbline inside a program that has its own epoll loop. A timerfd stands for the program's other
 * work: each tick sends a message, and the echoes are printed.
 *
 *     verbline listen :7471 --echo &
 *     epoll_client localhost:7471
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>
#include <verbline/verbline.h>

enum { TICKS = 3, RUNNING = -1 };

static int fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    return 1;
}

/* Sends made before the connection is up are queued, so a tick need not wait for it. */
static int on_tick(int timer, vbl_conn *conn)
{
    static int ticks;
    uint64_t expirations;
    if (read(timer, &expirations, sizeof expirations) < 0 || ticks == TICKS)
        return RUNNING;
    char message[16];
    int size = snprintf(message, sizeof message, "tick %d", ++ticks);
    return vbl_send(conn, message, (size_t)size, 0) < 0 ? fail(vbl_last_error()) : RUNNING;
}

/* The descriptor stays readable while the loop has work, so one wait that does not block will do.
 */
static int on_verbline(vbl_loop *loop)
{
    static int echoes;
    struct vbl_event events[16];
    int count = vbl_wait(loop, events, 16, 0);
    for (const struct vbl_event *event = events; event < events + count; event++) {
        if (event->type == VBL_MESSAGE) {
            printf("%.*s\n", (int)event->size, (const char *)event->data);
            if (++echoes == TICKS)
                vbl_close(event->conn);
        } else if (event->type == VBL_CLOSED) {
            struct vbl_conn_info info = VBL_INIT(info);
            vbl_conn_info(event->conn, &info);
            if (event->status < 0)
                return fail(info.error);
            return echoes < TICKS ? fail("the server hung up") : 0;
        }
    }
    return RUNNING;
}

static int add(int epoll, int fd)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
}

static int run(vbl_loop *loop, vbl_conn *conn)
{
    int epoll = epoll_create1(EPOLL_CLOEXEC);
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    struct itimerspec period = {.it_value.tv_nsec = 50000000, .it_interval.tv_nsec = 50000000};
    if (timerfd_settime(timer, 0, &period, NULL) < 0 || add(epoll, timer) < 0 ||
        add(epoll, vbl_loop_fd(loop)) < 0)
        return fail(strerror(errno));

    int status = RUNNING;
    while (status == RUNNING) {
        struct epoll_event ready;
        if (epoll_wait(epoll, &ready, 1, -1) == 1)
            status = ready.data.fd == timer ? on_tick(timer, conn) : on_verbline(loop);
    }
    return status;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return fail("usage: epoll_client ADDRESS");
    vbl_loop *loop;
    vbl_conn *conn;
    if (vbl_loop_open(&loop, NULL) < 0)
        return fail(vbl_last_error());
    int status =
        vbl_dial(loop, argv[1], NULL, &conn) < 0 ? fail(vbl_last_error()) : run(loop, conn);
    vbl_loop_close(loop);
    return status;
}
