/* Sharing a port: TCP sockets that the program has accepted itself. */
#include <fcntl.h>

#include "listen/listener.h"

int vbl_sniff(const void *data, size_t size)
{
    static const char magic[] = "verbline";
    const uint8_t *bytes = data;
    if (!size)
        return vbl_fail_const(-EAGAIN, "it takes more bytes to tell");
    bool packet = bytes[0] == VBL_PACKET_HELLO || bytes[0] == VBL_PACKET_JOIN;
    if (bytes[0] == VBL_TLS_HANDSHAKE && size >= 2)
        return vbl_is_tls(bytes);
    size_t start = packet ? 4 : 0, seen = VBL_MIN(size - VBL_MIN(size, start), sizeof magic - 1);
    if (bytes[0] != VBL_TLS_HANDSHAKE && seen && memcmp(bytes + start, magic, seen) != 0)
        return 0;
    return seen == sizeof magic - 1 ? 1 : vbl_fail_const(-EAGAIN, "it takes more bytes to tell");
}

int vbl_adopt(vbl_listener *listener, int fd, const void *data, size_t size)
{
    VBL_ENTER(listener->loop);
    struct vbl_acceptor *acceptor = vbl_acceptor_of(listener, VBL_TCP);
    int protocol = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}))
        return vbl_error_errno(vbl_thread_error(), "adopt descriptor %d", fd);
    int listens = 0;
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
    if (protocol != IPPROTO_TCP || listens || !acceptor->socket || size > VBL_BLOCK_SIZE ||
        (size && !data))
        return VBL_FAIL(
            -EINVAL,
            "it takes a TCP socket, at most 64 KiB read from it, and a listener that takes TCP");
    if (!vbl_acceptor_find_room(acceptor))
        return vbl_fail_const(-EBUSY, VBL_TOO_MANY_PENDING);
    struct vbl_endpoint at = vbl_settings_endpoint(&listener->settings);
    struct vbl_path *path;
    int code = acceptor->transport->adopt(listener->loop, fd, (struct vbl_span){data, size}, &at,
                                          &path, vbl_thread_error());
    if (code)
        return code;
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    vbl_pending_add_path(acceptor, path, false);
    return 0;
}
