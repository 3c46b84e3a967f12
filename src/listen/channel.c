#include "listen/channel.h"

#include <sys/un.h>
#include <unistd.h>

#include "base/allow.h"
#include "base/system.h"

union control {
    struct cmsghdr head;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static int open_named(const union vbl_ip *ip, const char *name, bool is_closed, bool binds)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char *text = address.sun_path + 1, port[16];
    /* All wildcards are one address to a successor. */
    vbl_print(port, sizeof port, ":%u", ip->any.sa_family ? vbl_ip_port(ip) : 0);
    vbl_print(text, sizeof address.sun_path - 1, "verbline-%s/%s", is_closed ? "closed" : "open",
              !ip->any.sa_family       ? name
              : vbl_ip_is_wildcard(ip) ? port
                                       : vbl_ip_text(ip).text);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(text));
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || (binds ? bind : connect)(fd, (struct sockaddr *)&address, size) ||
        (binds && listen(fd, 4)))
        return vbl_close_failed(fd, -1);
    return fd;
}

static int if_trusted(int fd)
{
    struct ucred peer = {.uid = (uid_t)-1};
    if (fd >= 0)
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    bool trusted = fd >= 0 && (!peer.uid || peer.uid == geteuid()) && vbl_user_is_mapped(peer.uid);
    return trusted ? fd : vbl_close_failed(fd, -1);
}

int vbl_channel_listen(const union vbl_ip *ip, const char *name, bool is_closed)
{
    return open_named(ip, name, is_closed, true);
}

int vbl_channel_connect(const union vbl_ip *ip, const char *name, bool is_closed)
{
    return if_trusted(open_named(ip, name, is_closed, false));
}

int vbl_channel_accept(int listening)
{
    return if_trusted(accept4(listening, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

bool vbl_channel_send(int channel, const void *data, size_t size, int fd)
{
    union control control = {.bytes = {0}};
    control.head = (struct cmsghdr){CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(&control.head), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)data, size},
                             .msg_iovlen = 1,
                             .msg_control = fd < 0 ? NULL : &control,
                             .msg_controllen = fd < 0 ? 0 : sizeof control};
    return sendmsg(channel, &message, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)size;
}

ssize_t vbl_channel_receive(int channel, void *data, size_t size, int *fd)
{
    union control control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){data, size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof *fd)};
    ssize_t got = recvmsg(channel, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *fd = -1;
    if (got >= 0 && message.msg_controllen && control.head.cmsg_type == SCM_RIGHTS &&
        control.head.cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(&control.head), sizeof *fd);
    return got;
}
