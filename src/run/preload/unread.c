/* When a link ends, its unread bytes stay with the descriptor. They are private memory until a fork
 * or a parcel makes them a file, in which all who hold the socket share one position. */
#include <sys/mman.h>
#include <sys/stat.h>

#include "run/preload/sock.h"

/* An honest peer has no more on the way than a ring and TCP's buffers hold. */
#define MAX_UNREAD (256 * VBL_MIB)
#define FIRST_ROOM (64 * VBL_KIB)
/* This position says that the rest has gone to another file. */
#define MOVED UINT64_MAX

static size_t mapped(size_t room)
{
    return sizeof(struct unread_bytes) + room;
}

bool unread_grow(struct unread *unread)
{
    size_t room = VBL_MAX(2 * unread->room, FIRST_ROOM);
    if (room > MAX_UNREAD)
        return false;
    void *bytes =
        unread->bytes
            ? mremap(unread->bytes, mapped(unread->room), mapped(room), MREMAP_MAYMOVE)
            : mmap(NULL, mapped(room), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return false;
    unread->bytes = bytes;
    unread->room = room;
    return true;
}

ino_t unread_inode(int fd)
{
    struct stat file;
    return fstat(fd, &file) ? 0 : file.st_ino;
}

static void set_linger(const struct sock *sock, struct linger linger)
{
    setsockopt(sock->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof linger);
}

size_t unread_size(struct sock *sock)
{
    struct unread *unread = &sock->unread;
    if (!unread->bytes)
        return 0;
    uint64_t position = unread->bytes->position;
    /* libc may have closed the descriptor by itself, and its number may now be a file's. */
    bool is_ours = sock->swapped.by || unread_inode(sock->fd) == unread->socket;
    if (position < unread->size && is_ours)
        return unread->size - position;
    if (position == MOVED && is_ours)
        sock->error = ECONNRESET;
    else if (is_ours && unread->bytes->resets)
        set_linger(sock, unread->bytes->linger);
    unread_drop(sock);
    return 0;
}

/* TCP answers the last close with a reset if input is unread. Another process may yet read it, and
 * then puts the option back. */
void unread_abandon(struct sock *sock)
{
    bool in_lane = sock_reads_lane(sock) && lane_next(&sock->link.in) > 0;
    if (!in_lane && !unread_size(sock))
        return;
    struct unread_bytes *bytes = sock->unread.bytes;
    if (bytes && !bytes->resets) {
        getsockopt(sock->fd, SOL_SOCKET, SO_LINGER, &bytes->linger,
                   &(socklen_t){sizeof bytes->linger});
        bytes->resets = true;
    }
    set_linger(sock, (struct linger){.l_onoff = 1});
    unread_size(sock);
}

void unread_take(struct sock *sock, struct vbl_gather *to, int flags)
{
    struct unread *unread = &sock->unread;
    while (to->left && unread_size(sock)) {
        uint64_t position = unread->bytes->position;
        size_t size = VBL_MIN(to->left, unread->size - position);
        if (position >= unread->size ||
            (!(flags & MSG_PEEK) &&
             !atomic_compare_exchange_strong(&unread->bytes->position, &position, position + size)))
            continue;
        if (flags & MSG_TRUNC)
            vbl_gather_skip(to, size);
        else
            vbl_gather_fill(to, unread->bytes->data + position, size);
        unread_size(sock);
        break;
    }
}

static struct unread_bytes *map_shared(int file, size_t size)
{
    void *bytes = mmap(NULL, mapped(size), PROT_READ | PROT_WRITE,
                       MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0), VBL_MAX(file, -1), 0);
    return bytes == MAP_FAILED ? NULL : bytes;
}

int unread_share(struct sock *sock)
{
    struct unread *unread = &sock->unread;
    if (!unread_size(sock) || unread->file.fd)
        return unread->file.fd;
    int file = vbl_memfd_open("unread", mapped(unread->size), &(struct vbl_error){0});
    if (file < 0 && unread->is_shared)
        return 0;
    struct unread_bytes *bytes = map_shared(file, unread->size);
    if (!bytes) {
        sock_reset(sock);
        return vbl_close_failed(file, 0);
    }
    uint64_t position = atomic_exchange(&unread->bytes->position, MOVED);
    bytes->position = position;
    bytes->resets = unread->bytes->resets;
    bytes->linger = unread->bytes->linger;
    if (position < unread->size)
        memcpy(bytes->data + position, unread->bytes->data + position, unread->size - position);
    munmap(unread->bytes, mapped(unread->room));
    unread->bytes = bytes;
    unread->room = unread->size;
    unread->is_shared = true;
    own_adopt(&unread->file, file, &sock->lock);
    return unread->file.fd;
}

bool unread_adopt(struct sock *sock, int file)
{
    size_t size = vbl_memfd_safe_size(file) - mapped(0);
    struct unread_bytes *bytes = size <= MAX_UNREAD ? map_shared(file, size) : NULL;
    sock->unread = (struct unread){bytes, size, size, true, .socket = unread_inode(sock->fd)};
    own_adopt(&sock->unread.file, file, &sock->lock);
    sock_settle(sock);
    return bytes;
}

void unread_drop(struct sock *sock)
{
    struct unread *unread = &sock->unread;
    if (unread->bytes)
        munmap(unread->bytes, mapped(unread->room));
    own_close(&unread->file);
    *unread = (struct unread){0};
    sock_settle(sock);
}

void sock_reset(struct sock *sock)
{
    /* The reset comes first, or the peer could take the end of the lane for an orderly one. */
    (void)connect(sock->fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    (void)shutdown(sock->fd, SHUT_RDWR); /* Reads now end as they do after a reset. */
    int error;
    (void)getsockopt(sock->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    sock->error = ECONNRESET;
    sock->barred = false;
    sock_note_why(sock, WHY_DAMAGED);
    meet_cancel(sock);
    link_drop(sock);
    unread_drop(sock);
}
