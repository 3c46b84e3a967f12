/* Reading and making key files. */
#include <fcntl.h>
#include <unistd.h>

#include "base/system.h"
#include "options/settings.h"

int vbl_key_read(const char *file, struct vbl_key *key, struct vbl_error *error)
{
    uint8_t text[4096];
    struct vbl_error fault = {.text = "is too long: it must have less than 4 KiB"};
    int fd = open(file, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : vbl_read_all(fd, text, sizeof text);
    int code = 0;
    if (size < 0)
        code = vbl_error_errno(error, "read the key file %s", file);
    else if (size == sizeof text ||
             vbl_key_parse((struct vbl_span){text, (size_t)size}, key, &fault))
        code = vbl_error_set(error, -EINVAL, "the key file %s %s (make one with verbline keygen)",
                             file, fault.text);
    if (fd >= 0)
        close(fd);
    explicit_bzero(text, sizeof text);
    return code;
}

int vbl_keygen(const char *file)
{
    uint8_t key[VBL_KEY_MIN];
    char text[2 * sizeof key + 1];
    int code = vbl_check_file_size("a key file", sizeof text, vbl_thread_error());
    if (code || (code = vbl_random(key, sizeof key, vbl_thread_error())))
        return code;
    for (size_t i = 0; i < sizeof key; i++)
        vbl_print(&text[2 * i], 3, "%02x", key[i]);
    text[sizeof text - 1] = '\n';

    int fd = open(file, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0)
        errno = ENOSPC; /* This is what a short write means. */
    if (fd < 0 || write(fd, text, sizeof text) != sizeof text || fsync(fd))
        code = vbl_error_errno(vbl_thread_error(), "write a new key to %s", file);
    if (fd >= 0)
        close(fd);
    if (fd >= 0 && code)
        unlink(file);
    explicit_bzero(key, sizeof key);
    explicit_bzero(text, sizeof text);
    return code;
}
