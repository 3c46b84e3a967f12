/* The Unix socket carries wake-ups and the descriptors of shared memory. */
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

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

ssize_t vbl_shm_receive(struct vbl_shm *shm, void *bytes, size_t size, int *memory)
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
    ssize_t got = vbl_shm_receive(shm, wake_ups, sizeof wake_ups, &memory);
    if (got == 0 || (got < 0 && errno != EAGAIN))
        vbl_path_fail_errno(&shm->path, ECONNRESET);
    if (memory != -ENOENT)
        vbl_shm_map(shm, memory);
    if (memory >= 0)
        close(memory);
    return got > 0;
}

/* Memory that can shrink, or huge pages that can run out, would let the peer cause a SIGBUS. */
size_t vbl_shm_safe_size(int memory)
{
    struct stat file;
    struct statfs system;
    int seals = memory < 0 ? -1 : fcntl(memory, F_GET_SEALS);
    bool safe = seals >= 0 && (seals & F_SEAL_SHRINK) && !fstat(memory, &file) &&
                !fstatfs(memory, &system) && system.f_type == TMPFS_MAGIC;
    return safe ? (size_t)file.st_size : 0;
}
