#include "base/process.h"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/file.h"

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
