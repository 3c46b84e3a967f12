/* Moving one file's bytes, with a window of requests whose replies are taken in order.
 *
 * Holes are kept. 9P cannot ask where they are, so get reads them as zeros, which takes as long as
 * reading data. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "remote.h"

#define WINDOW 16
#define WINDOW_BYTES ((size_t)4 << 20) /* more would only leave the processor's cache */
#define BLOCK 4096
#define SPARSE_READ ((size_t)128 << 10) /* what follows a hole in it is read again */

struct window {
    struct piece {
        int tag;
        uint64_t offset;
        size_t size;
        char *bytes;
    } pieces[WINDOW];
    size_t first, end, most;
};

static struct window window_of(const struct remote *remote)
{
    size_t depth = MIN((size_t)remote->depth - 1, WINDOW);
    return (struct window){.most = MAX(MIN(depth, WINDOW_BYTES / remote->chunk), 1)};
}

static struct piece *piece_at(struct window *window, size_t index)
{
    return &window->pieces[index % window->most];
}

static void drain(struct remote *remote, struct window *window)
{
    struct vbl_9p_message reply;
    for (; window->first < window->end && !remote->lost; window->first++)
        remote_receive(remote, piece_at(window, window->first)->tag, &reply);
}

static void count(struct remote *remote, size_t bytes, const char *path)
{
    uint64_t now = now_ns();
    remote->bytes += bytes;
    if (!remote->shows_progress || now - remote->shown < PROGRESS_MS * 1000000ULL)
        return;
    remote->shown = now;
    const char *name = escaped(path);
    size_t length = strlen(name), skip = length - MIN(length, 32);
    while ((name[skip] & 0xc0) == 0x80)
        skip++;
    progress("%llu files, %.0f MiB, %.0f MiB/s: %s", (unsigned long long)remote->files,
             (double)remote->bytes / MIB,
             (double)remote->bytes / MIB / ((double)(now - remote->began) / 1e9), name + skip);
}

/* How many bytes at the start, up to the end of a block of the file, are a hole or are none. */
static size_t span(const char *data, size_t size, uint64_t offset, bool hole)
{
    static const char zeros[BLOCK];
    size_t done = 0;
    for (size_t step; done < size; done += step) {
        step = MIN(size - done, BLOCK - (offset + done) % BLOCK);
        if ((memcmp(data + done, zeros, step) == 0) != hole)
            break;
    }
    return done;
}

/* ---- From the server ---- */

static int write_all(const struct remote *remote, int fd, const char *data, size_t size)
{
    while (size && !remote_is_over(remote)) {
        ssize_t done = write(fd, data, size);
        if (done < 0 && errno == EAGAIN)
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else if (done < 0 && errno != EINTR)
            return -errno;
        data += MAX(done, 0);
        size -= (size_t)MAX(done, 0);
    }
    return remote_is_over(remote) ? -EINTR : 0;
}

/* Writes at extent->size, which moves on. */
static int append(const struct remote *remote, int fd, struct extent *extent, const char *data,
                  size_t size)
{
    int code = remote_is_over(remote) ? -EINTR : 0;
    for (size_t step; size && !code; data += step, size -= step, extent->size += step) {
        if (extent->sparse && (step = span(data, size, extent->size, true)))
            continue;
        if (extent->written < extent->size && lseek(fd, (off_t)extent->size, SEEK_SET) < 0)
            return -errno;
        step = extent->sparse ? span(data, size, extent->size, false) : size;
        code = write_all(remote, fd, data, step);
        extent->written = extent->size + step;
    }
    return code;
}

int download(struct remote *remote, uint32_t fid, int fd, struct extent *extent, const char *path)
{
    uint64_t size = extent->size;
    extent->size = 0;
    struct window window = window_of(remote);
    const char *doing = "read";
    int code = 0;
    for (uint64_t asked = 0; !code;) {
        /* Past the size that it claims, a file may be a stream, whose reads must not overlap. */
        while (window.end == window.first ||
               (window.end - window.first < window.most && asked < size)) {
            int tag = vbl_9p_send(
                remote->client,
                REQUEST(READ, .fid = fid, .offset = asked, .count = (uint32_t)remote->chunk),
                VBL_MORE);
            *piece_at(&window, window.end++) = (struct piece){.tag = tag, .offset = asked};
            asked += remote->chunk;
        }
        struct vbl_9p_message reply;
        const struct piece *piece = piece_at(&window, window.first++);
        if ((code = remote_receive(remote, piece->tag, &reply)) || !reply.count)
            break;
        if ((code = append(remote, fd, extent, reply.data, reply.count)))
            doing = "write what was read from";
        count(remote, reply.count, path);
        if (reply.count < remote->chunk) {
            asked = piece->offset + reply.count;
            drain(remote, &window);
        }
    }
    if (code)
        remote_fail(remote, code, doing, path);
    drain(remote, &window);
    return code;
}

/* ---- To the server ---- */

static void send_piece(struct remote *remote, uint32_t fid, struct piece *piece, size_t done,
                       int flags)
{
    piece->tag =
        vbl_9p_send(remote->client,
                    REQUEST(WRITE, .fid = fid, .offset = piece->offset + done,
                            .count = (uint32_t)(piece->size - done), .data = piece->bytes + done),
                    flags);
}

static int finish_piece(struct remote *remote, uint32_t fid, struct piece *piece)
{
    for (size_t done = 0;;) {
        struct vbl_9p_message reply;
        int code = remote_receive(remote, piece->tag, &reply);
        if (code || !reply.count)
            return code ? code : -EIO;
        if ((done += reply.count) == piece->size)
            return 0;
        send_piece(remote, fid, piece, done, 0);
    }
}

/* Reads the next run of data from extent->size on, which moves past it. Returns 0 at the end of the
 * file. The piece may be empty, since a file system need not say where its holes are. */
static ssize_t read_sparse(int fd, struct extent *extent, struct piece *piece)
{
    off_t at = lseek(fd, (off_t)extent->size, SEEK_DATA);
    if (at < 0 && errno == ENXIO)
        at = lseek(fd, 0, SEEK_END);
    piece->offset = extent->size = MAX((uint64_t)MAX(at, 0), extent->size);
    ssize_t got = pread(fd, piece->bytes, MIN(piece->size, SPARSE_READ), (off_t)piece->offset);
    size_t size = (size_t)MAX(got, 0), hole = span(piece->bytes, size, piece->offset, true);
    piece->bytes += hole;
    piece->offset += hole;
    piece->size = span(piece->bytes, size - hole, piece->offset, false);
    extent->size = piece->offset + piece->size;
    return got;
}

static ssize_t read_dense(int fd, struct extent *extent, struct piece *piece)
{
    ssize_t got = read(fd, piece->bytes, piece->size);
    piece->offset = extent->size;
    extent->size += piece->size = (size_t)MAX(got, 0);
    return got;
}

int upload(struct remote *remote, int fd, uint32_t fid, struct extent *extent, const char *path)
{
    /* Kept to the end of the process, as an interrupted write may never give it back. */
    static char *buffers;
    struct window window = window_of(remote);
    if (!buffers && !(buffers = malloc(window.most * remote->chunk)))
        return remote_fail(remote, -ENOMEM, "read", path);
    const char *doing = "write";
    int code = 0;
    extent->size = 0;
    for (bool more = true; !code && (more || window.first < window.end);) {
        if (!more || window.end - window.first == window.most) {
            struct piece *piece = piece_at(&window, window.first++);
            code = finish_piece(remote, fid, piece);
            count(remote, piece->size, path);
            continue;
        }
        struct piece *piece = piece_at(&window, window.end);
        char *bytes = buffers + window.end % window.most * remote->chunk;
        *piece = (struct piece){.size = remote->chunk, .bytes = bytes};
        ssize_t got = remote_is_over(remote) ? 0
                      : extent->sparse       ? read_sparse(fd, extent, piece)
                                             : read_dense(fd, extent, piece);
        if (got < 0 || remote_is_over(remote)) {
            code = got < 0 ? -errno : -EINTR;
            doing = "read the file for";
        } else if ((more = got > 0) && piece->size) {
            send_piece(remote, fid, piece, 0, VBL_BORROW);
            extent->written = extent->size;
            window.end++;
        }
    }
    if (code)
        remote_fail(remote, code, doing, path);
    drain(remote, &window);
    return code;
}
