#include "run/ends.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/system.h"
#include "base/util.h"

bool ends_read(int socket, struct ends *ends)
{
    union vbl_ip local, remote;
    if (getpeername(socket, &remote.any, &(socklen_t){sizeof remote}) ||
        getsockname(socket, &local.any, &(socklen_t){sizeof local}))
        return false;
    *ends = (struct ends){vbl_ip_from(&local.any), vbl_ip_from(&remote.any)};
    return true;
}

static void copy_host(uint32_t to[4], const union vbl_ip *ip)
{
    if (ip->any.sa_family == AF_INET)
        to[0] = ip->v4.sin_addr.s_addr;
    else
        memcpy(to, &ip->v6.sin6_addr, sizeof ip->v6.sin6_addr);
}

/* Also gives the device that all sockets' inodes are on. */
static int64_t find(const struct ends *ends, dev_t *device)
{
    const union vbl_ip *local = &ends->local;
    struct {
        struct nlmsghdr head;
        struct inet_diag_req_v2 body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0},
                 {.sdiag_family = (uint8_t)local->any.sa_family,
                  .sdiag_protocol = IPPROTO_TCP,
                  .id = {.idiag_sport = htons(vbl_ip_port(local)),
                         .idiag_dport = htons(vbl_ip_port(&ends->remote)),
                         .idiag_if = local->any.sa_family == AF_INET6 ? local->v6.sin6_scope_id : 0,
                         .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
    copy_host(request.body.id.idiag_src, local);
    copy_host(request.body.id.idiag_dst, &ends->remote);
    struct {
        struct nlmsghdr head;
        struct inet_diag_msg body;
    } reply;
    struct sockaddr_nl from = {0};
    struct stat file;
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0)
        return -1;
    /* Where no connection has the ends, the kernel answers with a listener. */
    bool found = !fstat(fd, &file) && send(fd, &request, sizeof request, 0) > 0 &&
                 recvfrom(fd, &reply, sizeof reply, MSG_DONTWAIT, (struct sockaddr *)&from,
                          &(socklen_t){sizeof from}) == sizeof reply &&
                 !from.nl_pid && reply.head.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                 reply.body.idiag_state != TCP_LISTEN;
    close(fd);
    if (!found)
        return -1;
    *device = file.st_dev;
    return reply.body.idiag_inode;
}

int64_t ends_find(const struct ends *ends)
{
    return find(ends, &(dev_t){0});
}

int proof_make(int socket, int subject)
{
    struct stat file;
    int proof = epoll_create1(EPOLL_CLOEXEC);
    if (proof < 0 || fstat(subject, &file) ||
        epoll_ctl(proof, EPOLL_CTL_ADD, socket, &(struct epoll_event){.data.u64 = file.st_ino}))
        return vbl_close_failed(proof, -1);
    return proof;
}

static bool has_field(const char *text, const char *name, uint64_t value)
{
    const char *field = strstr(text, name);
    return field && strtoull(field + strlen(name), NULL, 16) == value;
}

bool proof_holds(int proof, const struct ends *ends, int subject)
{
    static const char epoll[] = "anon_inode:[eventpoll]";
    char name[64], text[512];
    (void)snprintf(name, sizeof name, "/proc/thread-self/fd/%d", proof);
    if (readlink(name, text, sizeof text) != sizeof epoll - 1 ||
        memcmp(text, epoll, sizeof epoll - 1) != 0)
        return false;
    (void)snprintf(name, sizeof name, "/proc/thread-self/fdinfo/%d", proof);
    ssize_t size = vbl_read_file(name, text, sizeof text - 1);
    text[VBL_MAX(size, 0)] = 0;
    const char *entry = strstr(text, "\ntfd:");
    struct stat file;
    dev_t device = 0;
    int64_t inode = find(ends, &device);
    return entry && inode > 0 && !fstat(subject, &file) &&
           has_field(entry, " data:", file.st_ino) && has_field(entry, " ino:", (uint64_t)inode) &&
           has_field(entry, " sdev:", minor(device));
}
