/* Preloaded, it fails each close of standard output's file, as NFS does after a lost write. */
#include <errno.h>
#include <stdbool.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the header's are reserved */
int close(int fd)
{
    struct stat file, output;
    bool fails = !fstat(fd, &file) && !fstat(STDOUT_FILENO, &output) &&
                 file.st_dev == output.st_dev && file.st_ino == output.st_ino;
    int result = (int)syscall(SYS_close, fd);
    if (!fails)
        return result;
    errno = EDQUOT;
    return -1;
}
