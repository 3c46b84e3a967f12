/* Preloaded, it holds up each short send for 30 ms, as a bad link would. */
#include <sys/socket.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the header's are reserved */
ssize_t send(int fd, const void *data, size_t size, int flags)
{
    usleep(30000);
    return sendto(fd, data, size, flags, NULL, 0);
}
