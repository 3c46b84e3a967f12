#include "base/system.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "base/units.h"

uint64_t vbl_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000 * VBL_MS + (uint64_t)time.tv_nsec;
}

int vbl_close_failed(int fd, int code)
{
    if (fd >= 0)
        close(fd);
    return code;
}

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
    return vbl_close_failed(fd, vbl_error_errno(error, "make %s", what));
}

bool vbl_pid_space_read(struct vbl_pid_space *space)
{
    struct stat status;
    if (stat("/proc/self/ns/pid", &status))
        return false;
    space->inode = status.st_ino;
    return vbl_read_file("/proc/sys/kernel/random/boot_id", space->boot, sizeof space->boot) ==
           sizeof space->boot;
}

bool vbl_process_has_ended(pid_t pid)
{
    int fd = (int)syscall(SYS_pidfd_open, pid, 0);
    if (fd < 0)
        return errno == ESRCH;
    bool ended = poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0;
    close(fd);
    return ended;
}

/* Memory that can shrink, or huge pages that can run out, would let the peer cause a SIGBUS. */
size_t vbl_memfd_safe_size(int memory)
{
    struct stat file;
    struct statfs system;
    int seals = memory < 0 ? -1 : fcntl(memory, F_GET_SEALS);
    bool safe = seals >= 0 && (seals & F_SEAL_SHRINK) && !fstat(memory, &file) &&
                !fstatfs(memory, &system) && system.f_type == TMPFS_MAGIC;
    return safe ? (size_t)file.st_size : 0;
}

int vbl_random(void *to, size_t size, struct vbl_error *error)
{
    return getrandom(to, size, 0) < 0 ? vbl_error_errno(error, "get random bytes") : 0;
}
