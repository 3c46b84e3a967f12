#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/units.h"

ssize_t vbl_read_all(int fd, void *to, size_t size)
{
    size_t done = 0;
    ssize_t got = 0;
    while (done < size && (got = TEMP_FAILURE_RETRY(read(fd, (char *)to + done, size - done))) > 0)
        done += (size_t)got;
    return got < 0 ? -1 : (ssize_t)done;
}

ssize_t vbl_read_file(const char *name, void *to, size_t size)
{
    int fd = open(name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -1;
    ssize_t got = vbl_read_all(fd, to, size);
    close(fd);
    return got;
}

int vbl_check_file_size(const char *what, size_t size, struct vbl_error *error)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) || size <= limit.rlim_cur)
        return 0;
    return vbl_error_set(error, -EFBIG,
                         "%s takes %s, and the limit on a file's size is %s (raise it with "
                         "ulimit -f)",
                         what, vbl_size_text(size).text, vbl_size_text(limit.rlim_cur).text);
}

int vbl_memfd_open(const char *what, size_t size, struct vbl_error *error)
{
    if (vbl_check_file_size(what, size, error))
        return error->code;
    int fd = memfd_create("verbline", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && !ftruncate(fd, (off_t)size) &&
        !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        return fd;
    int code = vbl_error_errno(error, "make %s", what);
    if (fd >= 0)
        close(fd);
    return code;
}
