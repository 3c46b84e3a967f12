/* Reading and making key files. */
#include <fcntl.h>
#include <unistd.h>

#include "base/random.h"
#include "conn/settings.h"

int vbl_key_read(const char *file, struct vbl_key *key)
{
    uint8_t text[4096];
    size_t size = 0;
    int fd = open(file, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : 1;
    while (got > 0 && size < sizeof text && (got = read(fd, text + size, sizeof text - size)) > 0)
        size += (size_t)got;
    int code = got < 0 ? vbl_error_errno(vbl_thread_error(), "read the key file %s", file) : 0;
    if (fd >= 0)
        close(fd);

    struct vbl_error error = {.text = "is too long"};
    if (!code && (size == sizeof text || vbl_key_parse((struct vbl_span){text, size}, key, &error)))
        code = VBL_FAIL(-EINVAL, "the key file %s %s (make one with verbline keygen)", file,
                        error.text);
    explicit_bzero(text, size);
    return code;
}

int vbl_keygen(const char *file)
{
    uint8_t key[VBL_KEY_LEAST];
    char text[2 * sizeof key + 1];
    int code = vbl_random(key, sizeof key, vbl_thread_error());
    if (code)
        return code;
    for (size_t i = 0; i < sizeof key; i++)
        vbl_print(&text[2 * i], 3, "%02x", key[i]);
    text[sizeof text - 1] = '\n';

    int fd = open(file, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0)
        errno = ENOSPC; /* what a short write means */
    if (fd < 0 || write(fd, text, sizeof text) != sizeof text || fsync(fd))
        code = vbl_error_errno(vbl_thread_error(), "write a new key to %s", file);
    if (fd >= 0) {
        close(fd);
        if (code)
            unlink(file);
    }
    explicit_bzero(key, sizeof key);
    explicit_bzero(text, sizeof text);
    return code;
}
