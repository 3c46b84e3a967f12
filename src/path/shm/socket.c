/* The dialler finds its peer by an abstract Unix socket, and passes the rings in a sealed memfd.
 * The socket then carries wake-ups and the descriptors of regions.
 *
 * An idle connection has no timer, because the socket's hang-up tells of a peer that has gone. */
#include <fcntl.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/system.h"
#include "path/drivers.h"
#include "path/shm/shm.h"

bool vbl_shm_send_fd(struct vbl_shm *shm, int memory)
{
    _Alignas(struct cmsghdr) char control[CMSG_LEN(sizeof memory)];
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    message.msg_iov = &(struct iovec){&(uint8_t){VBL_SHM_LAYOUT}, 1};
    message.msg_iovlen = 1;
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof memory), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &memory, sizeof memory);
    return sendmsg(shm->io.fd, &message, MSG_NOSIGNAL) == 1;
}

/* Works like recv. *memory is a descriptor, -ENOENT if none came, or -EMFILE if one was lost. */
static ssize_t receive(struct vbl_shm *shm, void *bytes, size_t size, int *memory)
{
    _Alignas(struct cmsghdr) char control[CMSG_LEN(sizeof *memory)] = {0};
    struct msghdr message = {.msg_control = control, .msg_controllen = sizeof control};
    message.msg_iov = &(struct iovec){bytes, size};
    message.msg_iovlen = 1;
    ssize_t got = recvmsg(shm->io.fd, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    struct cmsghdr *header = got > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    *memory = got > 0 && (message.msg_flags & MSG_CTRUNC) ? -EMFILE : -ENOENT;
    if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof *memory))
        memcpy(memory, CMSG_DATA(header), sizeof *memory);
    return got;
}

bool vbl_shm_read_socket(struct vbl_shm *shm)
{
    char wake_ups[256];
    int memory;
    ssize_t got = receive(shm, wake_ups, sizeof wake_ups, &memory);
    shm->hung_up |= got == 0 || (got < 0 && errno == ECONNRESET);
    if (got == 0 || (got < 0 && errno != EAGAIN))
        vbl_path_fail_errno(&shm->path, ECONNRESET);
    if (memory != -ENOENT)
        vbl_shm_map(shm, memory);
    vbl_close_fd(&memory);
    return got > 0;
}

/* Returns a socket for the name, or an error. *number is the errno of bind or connect. */
static int open_socket(const char *name, bool binds, int *number, struct vbl_error *error)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return vbl_error_errno(error, "open a Unix socket");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char *text = address.sun_path + 1;
    vbl_print(text, sizeof address.sun_path - 1, "verbline/%s", name);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(text));
    *number = (binds ? bind : connect)(fd, (struct sockaddr *)&address, size) ? errno : 0;
    return fd;
}

static void check_user(struct vbl_shm *shm, const struct vbl_endpoint *end)
{
    struct ucred peer = {.uid = (uid_t)-1};
    socklen_t size = sizeof peer;
    getsockopt(shm->io.fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    bool mapped = vbl_user_is_mapped(peer.uid);
    shm->path.same_user = mapped && peer.uid == geteuid();
    shm->peer_pid = peer.pid;
    if (shm->path.same_user || (end->named && end->keyed) || vbl_users_have(end->users, peer.uid))
        return;
    char who[64] = "unknown in this user namespace";
    if (mapped)
        vbl_print(who, sizeof who, "%u", peer.uid);
    vbl_path_fail(&shm->path, -EPERM,
                  "the peer runs as another user, whose id is %s (%shave each end allow the other "
                  "with --users or VERBLINE_USERS)",
                  who, end->named ? "give both ends a key, or " : "");
}

void vbl_shm_receive_rings(struct vbl_shm *shm)
{
    uint8_t layout;
    int memory;
    ssize_t got = receive(shm, &layout, 1, &memory);
    if (got < 0 && errno == EAGAIN)
        return;
    if (got <= 0)
        vbl_path_fail_errno(&shm->path, ECONNRESET);
    else if (memory == -EMFILE)
        vbl_path_fail_errno(&shm->path, EMFILE);
    else if (layout != VBL_SHM_LAYOUT || vbl_memfd_safe_size(memory) != VBL_SHM_BYTES)
        vbl_path_fail(&shm->path, -EPROTO, "the peer did not send verbline's shared memory");
    else
        vbl_shm_start(shm, memory, false);
    vbl_close_fd(&memory);
}

int vbl_shm_dial(struct vbl_loop *loop, const struct vbl_endpoint *to, struct vbl_path **path,
                 struct vbl_error *error)
{
    int number = 0, fd = open_socket(to->name, false, &number, error);
    if (fd < 0)
        return fd;
    struct vbl_shm *shm = vbl_shm_wrap(loop, fd, to->name, error);
    if (!shm)
        return vbl_close_failed(fd, error->code);
    *path = &shm->path;
    vbl_path_set_stage(*path, VBL_STAGE_CONNECT);
    if (number == EAGAIN)
        vbl_path_fail(*path, -EBUSY, "the backlog of shm://%s is full (try again)", to->name);
    else if (number == ECONNREFUSED && !to->named)
        vbl_path_fail(*path, -ENODEV,
                      "the peer is on another host or in another network namespace");
    else if (number)
        vbl_path_fail_errno(*path, number);
    else
        check_user(shm, to);
    struct vbl_error *failure = &shm->path.error;
    int memory = failure->code ? -1 : vbl_memfd_open("shared memory", VBL_SHM_BYTES, failure);
    if (memory >= 0 && vbl_shm_send_fd(shm, memory))
        vbl_shm_start(shm, memory, true);
    else if (memory >= 0)
        vbl_path_fail_errno(*path, errno);
    vbl_close_fd(&memory);
    return 0;
}

static int adopt(struct vbl_loop *loop, int fd, struct vbl_span bytes,
                 const struct vbl_endpoint *at, struct vbl_path **path, struct vbl_error *error)
{
    (void)bytes;
    struct vbl_shm *shm = vbl_shm_wrap(loop, fd, at->name, error);
    if (!shm)
        return error->code;
    *path = &shm->path;
    check_user(shm, at);
    if (!shm->path.error.code)
        vbl_shm_receive_rings(shm);
    return 0;
}

int vbl_shm_listen(struct vbl_loop *loop, const struct vbl_endpoint *at,
                   struct vbl_listen_socket **listening, struct vbl_error *error)
{
    int number = 0, fd = open_socket(at->name, true, &number, error);
    if (fd < 0)
        return fd;
    if (number)
        return vbl_close_failed(fd, vbl_error_errno(error, "listen on shm://%s", at->name));
    return vbl_socket_listen(loop, fd, at, adopt, listening, error);
}
