#include "run/preload/parcel.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "run/letter.h"

#define PREFIX "verbline-run/1/parcel/"

static int wrap(int socket, int file)
{
    int pair[2];
    struct stat parcel;
    if (!file || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair))
        return -1;
    fstat(pair[0], &parcel);
    struct letter_address name =
        letter_address(PREFIX "%jx%jx", (uintmax_t)parcel.st_ino, (uintmax_t)vbl_clock());
    /* Closing one end while it has input gives the other an ECONNRESET, and the letter is empty. */
    bool failed = bind(pair[0], (struct sockaddr *)&name.name, name.size) ||
                  letter_send(pair[1], &(struct letter){.fds = {socket, file}}) ||
                  send(pair[0], "", 1, MSG_DONTWAIT) != 1;
    close(pair[1]);
    return failed ? vbl_close_failed(pair[0], -1) : pair[0];
}

int parcel_make(struct sock *sock)
{
    int file = unread_share(sock);
    if (!unread_size(sock))
        return -1;
    int parcel = wrap(sock->fd, file);
    if (parcel < 0)
        sock_reset(sock);
    return parcel;
}

static void replace(int fd, int with)
{
    dup3(with, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
}

static bool unwrap(int fd, struct letter *letter)
{
    struct sockaddr_un name = {0};
    if (getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}) ||
        name.sun_family != AF_UNIX || memcmp(name.sun_path, "\0" PREFIX, sizeof PREFIX) != 0)
        return false;
    /* It only peeks, because other processes may have the same parcel. */
    int code = letter_receive(fd, letter, MSG_PEEK);
    if (code == -ECONNRESET)
        code = letter_receive(fd, letter, MSG_PEEK);
    if (code || letter->fds[0] < 0)
        return false;
    replace(fd, letter->fds[0]);
    close(letter->fds[0]);
    return true;
}

void parcel_open(int fd)
{
    struct letter letter = {0};
    enter();
    bool is_parcel = unwrap(fd, &letter);
    struct sock *sock = is_parcel ? sock_open(fd) : NULL;
    if (sock) {
        sock_demote(sock, WHY_PASSED);
        sock->nonblocking = fcntl(fd, F_GETFL) & O_NONBLOCK;
        if (!unread_adopt(sock, letter.fds[1]))
            sock_reset(sock);
        if (fd <= STDERR_FILENO)
            stdio_may_use(sock);
        sock_unlock(sock);
    } else if (is_parcel) {
        (void)connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
        close(letter.fds[1]);
    }
    leave();
}

void parcels_open_all(void)
{
    _Alignas(struct dirent64) char entries[2048];
    enter();
    int folder = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (ssize_t size; folder >= 0 && (size = getdents64(folder, entries, sizeof entries)) > 0;) {
        for (ssize_t at = 0; at < size; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            const char *name = ((struct dirent64 *)(entries + at))->d_name;
            if (*name != '.')
                parcel_open((int)strtol(name, NULL, 10));
        }
    }
    vbl_close_failed(folder, 0);
    leave();
}

/* Makes each of the sock's descriptors refer to `with`. */
static void replace_all(const struct sock *sock, int with)
{
    for (int fd = 0; fd < table_end; fd++)
        if (table_get(fd, TABLE_SOCKET) == sock)
            replace(fd, with);
}

static void swap_in(struct sock *sock)
{
    sock_demote(sock, WHY_EXEC);
    int parcel = sock->swapped.by ? -1 : parcel_make(sock);
    if (parcel < 0)
        return;
    if (own_adopt(&sock->swapped.socket, fcntl(sock->fd, F_DUPFD_CLOEXEC, 0), &sock->lock)) {
        sock->swapped.by = &guard;
        replace_all(sock, parcel);
    } else {
        sock_reset(sock);
    }
    close(parcel);
}

bool parcels_swap_in(void)
{
    bool any = false;
    for (int fd = 0; fd < table_end; fd++) {
        struct sock *sock = sock_lock(fd);
        if (!sock)
            continue;
        if (sock->is_spawned || !(fcntl(fd, F_GETFD) & FD_CLOEXEC))
            swap_in(sock);
        any |= sock->swapped.by != NULL;
        sock_unlock(sock);
    }
    return any;
}

static void swap_back(struct sock *sock)
{
    if (sock->swapped.by != &guard)
        return;
    replace_all(sock, sock->swapped.socket.fd);
    own_close(&sock->swapped.socket);
    sock->swapped.by = NULL;
}

void parcels_swap_back(void)
{
    sock_each(swap_back);
}
