/* These are sd_listen_fds and sd_notify, without the six libraries that libsystemd would bring. */
#include "base/service.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>
#include <verbline/verbline.h>

#include "base/system.h"

#define FIRST_FD 3
#define MAX_FDS 1024

static long number_of(const char *variable)
{
    const char *text = secure_getenv(variable);
    return text ? strtol(text, NULL, 10) : 0;
}

static bool listens_at(int fd, const union vbl_ip *ip)
{
    union vbl_ip bound = {0};
    int listens = 0;
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
    if (!listens || getsockname(fd, &bound.any, &(socklen_t){sizeof bound}) ||
        bound.any.sa_family == AF_UNIX || vbl_ip_port(&bound) != vbl_ip_port(ip))
        return false;
    return vbl_ip_same_host(&bound, ip) || (vbl_ip_is_wildcard(&bound) && vbl_ip_is_wildcard(ip));
}

int vbl_service_socket(const union vbl_ip *ip)
{
    long count = VBL_MIN(number_of("LISTEN_FDS"), MAX_FDS);
    for (int fd = FIRST_FD; fd - FIRST_FD < count && number_of("LISTEN_PID") == getpid(); fd++)
        if (listens_at(fd, ip) && !fcntl(fd, F_SETFL, O_NONBLOCK))
            return fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return -1;
}

int vbl_notify(const char *state)
{
    const char *name = secure_getenv("NOTIFY_SOCKET");
    struct sockaddr_un to = {.sun_family = AF_UNIX};
    if (!name || !*name)
        return 0;
    size_t length = VBL_MIN(strlen(name), sizeof to.sun_path);
    memcpy(to.sun_path, name, length);
    *to.sun_path = (char)(*name == '@' ? 0 : *name);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool sent = fd >= 0 &&
                !connect(fd, (struct sockaddr *)&to,
                         (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) &&
                send(fd, state, strlen(state), MSG_NOSIGNAL) >= 0;
    return vbl_close_failed(fd, sent ? 0 : vbl_error_errno(vbl_thread_error(), "tell systemd"));
}
