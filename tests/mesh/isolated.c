/* isolated COMMAND...: runs it in a new network that has only loopback. mpirun listens on every
 * address, whatever it is told. The status is 77 if this user cannot make one. */
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

static int map_to_itself(const char *file, unsigned id)
{
    FILE *map = fopen(file, "w");
    if (!map)
        return -1;
    fprintf(map, "%u %u 1\n", id, id);
    return fclose(map);
}

int main(int argc, char **argv)
{
    uid_t user = geteuid();
    if (argc < 2)
        return 2;
    if (unshare(CLONE_NEWNET) != 0 && (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0 ||
                                       map_to_itself("/proc/self/uid_map", user) != 0))
        return 77;
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    if (ioctl(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), SIOCSIFFLAGS, &request) == 0)
        execvp(argv[1], argv + 1);
    perror(argv[1]);
    return 1;
}
