#include "rig.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* Forks. The side that listens passes its address to the other. */
static pid_t fork_and_listen(bool child_listens, const struct vbl_options *options)
{
    int fds[2];
    CHECK(!client.loop && !server.loop && pipe(fds) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    if ((child == 0) == child_listens) {
        listen_with(options);
        EQUAL(write(fds[1], server.address, sizeof server.address), sizeof server.address);
        close(fds[1]);
    } else {
        close(fds[1]);
        EQUAL(read(fds[0], server.address, sizeof server.address), sizeof server.address);
    }
    close(fds[0]);
    return child;
}

pid_t spawn_echo_server(const struct vbl_options *options)
{
    pid_t child = fork_and_listen(true, options);
    if (child == 0)
        for (server.handler = echo;;)
            CHECK(turn(&server, -1) > 0);
    return child;
}

pid_t spawn_client(void (*run)(void), const struct vbl_options *listening)
{
    pid_t child = fork_and_listen(false, listening);
    if (child == 0) {
        run();
        _exit(0);
    }
    return child;
}

void await_exit(pid_t child)
{
    int status = -1;
    UNTIL(waitpid(child, &status, WNOHANG) != 0);
    EQUAL(status, 0);
}

void isolate(void)
{
    if (unshare(CLONE_NEWNET) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0)
        skip("this user cannot make a network namespace");
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    EQUAL(ioctl(fd, SIOCSIFFLAGS, &request), 0);
    close(fd);
}

const char *file_with(const void *data, size_t size)
{
    static char names[64][32];
    static size_t count;
    int fd = memfd_create("file", MFD_CLOEXEC);
    if (fd < 0 || count == COUNT(names) || write(fd, data, size) != (ssize_t)size)
        abort(); /* no test may be running yet */
    snprintf(names[count], sizeof names[0], "/proc/self/fd/%d", fd);
    return names[count++];
}

const char *key_of(char digit)
{
    char digits[64];
    return file_with(memset(digits, digit, sizeof digits), sizeof digits);
}

static struct sockaddr_in plain_address(const char *ip, int port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    if (inet_pton(AF_INET, ip, &address.sin_addr) != 1)
        skip("it needs an IPv4 address");
    return address;
}

/* A port that the kernel gives to nobody who asks for any, held against the other test processes by
 * a socket that does not listen. */
const char *dead_address(void)
{
    static int port;
    if (target.bit == ON_SHM)
        return fresh_address();
    if (!port) {
        int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        struct sockaddr_in address = {.sin_family = AF_INET};
        for (port = 20000 + getpid() % 10000;; port++) {
            address.sin_port = htons((uint16_t)port);
            if (bind(fd, (struct sockaddr *)&address, sizeof address) == 0)
                break;
            EQUAL(errno, EADDRINUSE);
        }
        /* The test itself may listen there later. */
        EQUAL(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    }
    return address_of(host, port);
}

int plain_listen_at(const char *ip, int port)
{
    struct sockaddr_in address = plain_address(ip, port);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    EQUAL(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    EQUAL(listen(fd, 16), 0);
    return fd;
}

int plain_listen(int *port)
{
    struct sockaddr_in address = {0};
    int fd = plain_listen_at(host, 0);
    EQUAL(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    *port = ntohs(address.sin_port);
    return fd;
}

int plain_accept(int listener)
{
    UNTIL(readable(listener, 0));
    int fd = accept(listener, NULL, NULL);
    CHECK(fd >= 0);
    return fd;
}

int plain_dial(int port)
{
    struct sockaddr_in address = plain_address(host, port);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    EQUAL(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

/* Stops early if the other side hangs up, as it may on seeing rubbish. */
void plain_send(int fd, const void *data, size_t size)
{
    for (int64_t deadline = patience(); size > 0;) {
        ssize_t sent = send(fd, data, size, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0 && errno != EAGAIN)
            return;
        if (sent < 0) {
            pump_before(deadline, "room in a plain socket");
            continue;
        }
        data = (const char *)data + sent;
        size -= (size_t)sent;
    }
}

bool readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

void plain_reset(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    close(fd);
}

bool hung_up(int fd)
{
    char buffer[4096];
    ssize_t got;
    while ((got = recv(fd, buffer, sizeof buffer, MSG_DONTWAIT)) > 0)
        continue;
    return got == 0 || errno != EAGAIN;
}
