/* A client that outlasts PATIENCE_NS is dropped. A request over REQUEST_MAX gets status 431, or
 * 414 if its URL has about 32 KiB or more. If the loops do not answer in time, the status is
 * 503. */
#include "http.h"

#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "process.h"
#include "report.h"

#define MOST_CLIENTS 16 /* the next takes the oldest's place */
#define REQUEST_MAX 8192
#define PATIENCE_NS 10000000000ULL /* for a request and its response */
#define TICK_MS 1000

struct client {
    int fd;
    uint64_t since; /* 0 if the place is free */
};

struct http {
    int door, stop;
    int shares_port;
    pthread_t thread;
    struct MHD_Daemon *daemon;
    http_page *page;
    struct client clients[MOST_CLIENTS];
};

/* ---- Requests ---- */

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned status, const char *body)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(body), (char *)body, MHD_RESPMEM_MUST_COPY);
    if (!response)
        return MHD_NO;
    bool queued = MHD_add_response_header(response, "Content-Type",
                                          "text/plain; version=0.0.4; charset=utf-8") &&
                  MHD_add_response_header(response, "Allow", "GET, HEAD") &&
                  MHD_add_response_header(response, "Connection", "close") &&
                  MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return queued ? MHD_YES : MHD_NO;
}

static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *body,
                              size_t *body_size, void **state)
{
    const struct http *http = context;
    (void)version, (void)body, (void)body_size, (void)state;
    if (MHD_get_connection_info(connection, MHD_CONNECTION_INFO_REQUEST_HEADER_SIZE)->header_size >
        REQUEST_MAX)
        return respond(connection, 431, "the request is too long\n");
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        return respond(connection, 405, "use GET\n");
    if (strcmp(path, "/metrics") != 0)
        return respond(connection, 404, "the counters are at /metrics\n");
    char *page = http->page();
    enum MHD_Result result = respond(connection, page ? 200 : 503,
                                     page ? page : "the counters cannot be had just now\n");
    free(page);
    return result;
}

/* ---- Clients ---- */

/* libmicrohttpd owns the socket, and closes it when it sees the end. */
static void drop(struct client *client)
{
    if (client->since)
        shutdown(client->fd, SHUT_RDWR);
    client->since = 0;
}

/* At its own limit libmicrohttpd turns new clients away, so idle ones could keep a scraper out. */
static void track(void *context, struct MHD_Connection *connection, void **state,
                  enum MHD_ConnectionNotificationCode news)
{
    struct http *http = context;
    (void)state;
    int fd = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    struct client *oldest = http->clients;
    for (struct client *each = oldest; each < http->clients + MOST_CLIENTS; each++) {
        if (each->fd == fd)
            each->since = 0;
        if (each->since < oldest->since)
            oldest = each;
    }
    if (news == MHD_CONNECTION_NOTIFY_STARTED) {
        drop(oldest);
        *oldest = (struct client){fd, now_ns()};
    }
}

/* False if the door is better left alone for a while. */
static bool admit(struct http *http)
{
    struct sockaddr_storage from;
    socklen_t size = sizeof from;
    int fd = accept4(http->door, (struct sockaddr *)&from, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno == EAGAIN || errno == ECONNABORTED;
    MHD_add_connection(http->daemon, fd, (struct sockaddr *)&from, size);
    return true;
}

/* libmicrohttpd's own thread would spin when descriptors run out, and its time-out would never end
 * a client that sends a byte now and then. */
static void *run(void *argument)
{
    struct http *http = argument;
    int work = MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
    for (bool admits = true;;) {
        int timeout_ms = admits ? -1 : TICK_MS;
        for (struct client *each = http->clients; each < http->clients + MOST_CLIENTS; each++) {
            if (now_ns() - each->since > PATIENCE_NS)
                drop(each);
            if (each->since)
                timeout_ms = TICK_MS;
        }
        /* The daemon has no timers, so it names a time only if it has work left. */
        if (MHD_get_timeout(http->daemon, &(MHD_UNSIGNED_LONG_LONG){0}))
            timeout_ms = 0;
        struct pollfd fds[] = {
            {http->stop, POLLIN, 0}, {admits ? http->door : -1, POLLIN, 0}, {work, POLLIN, 0}};
        if (poll(fds, 3, timeout_ms) < 0 && errno != EINTR) {
            fail("--metrics has stopped: %s", strerror(errno));
            return NULL;
        }
        if (fds[0].revents)
            return NULL;
        admits = !fds[1].revents || admit(http);
        MHD_run(http->daemon);
    }
}

/* ---- The door ---- */

/* Takes HOST:PORT, or the URL that say_where prints. */
static bool parse(const char *address, struct vbl_address_info *parts)
{
    char text[320];
    address += strspn(address, " \t");
    address += strncasecmp(address, "http://", 7) ? 0 : 7;
    if (snprintf(text, sizeof text, "%s", address) >= (int)sizeof text)
        return false;
    /* An address may end in a slash and spaces. */
    char *path = strstr(text, "/metrics");
    if (path)
        memset(path + 1, ' ', strlen("metrics"));
    return vbl_parse_address(text, VBL_OFF, parts) == 0 && !parts->path;
}

/* Fails with -1 and errno. */
static int listen_at(const struct http *http, const struct addrinfo *at)
{
    int fd = socket(at->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &http->shares_port, sizeof(int));
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(fd, at->ai_addr, at->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

/* Returns why not, or NULL. */
static const char *listen_on_host(struct http *http, const char *host, const char *port)
{
    struct addrinfo *all;
    int code = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &all);
    /* A minimal system has no /etc/hosts. */
    if (code && !strcasecmp(host, "localhost"))
        code = getaddrinfo("127.0.0.1", port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &all);
    if (code)
        return gai_strerror(code);
    for (const struct addrinfo *at = all; at && http->door < 0; at = at->ai_next)
        if ((http->door = listen_at(http, at)) < 0 && (code = errno) == EADDRINUSE)
            break;
    freeaddrinfo(all);
    return http->door < 0 ? strerror(code) : NULL;
}

static int open_door(struct http *http, const char *address)
{
    struct vbl_address_info parts = VBL_INIT(parts);
    if (!parse(address, &parts))
        return misuse("--metrics takes HOST:PORT, such as localhost:9471, not '%s'", address);
    char port[16];
    snprintf(port, sizeof port, "%d", parts.port);
    const char *why_not = listen_on_host(http, *parts.host ? parts.host : "::", port);
    if (why_not && !*parts.host)
        why_not = listen_on_host(http, "0.0.0.0", port);
    return why_not ? fail("cannot serve metrics on %s: %s", address, why_not) : STATUS_OK;
}

static void say_where(int door)
{
    struct sockaddr_storage at = {0};
    socklen_t size = sizeof at;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    getsockname(door, (struct sockaddr *)&at, &size);
    getnameinfo((struct sockaddr *)&at, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    bool v6 = at.ss_family == AF_INET6;
    say("metrics on http://%s%s%s:%s/metrics", v6 ? "[" : "", host, v6 ? "]" : "", port);
}

static void http_free(struct http *http)
{
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    if (http->door >= 0)
        close(http->door);
    if (http->stop >= 0)
        close(http->stop);
    free(http);
}

int http_start(struct http **made, const char *address, bool shares_port, http_page *page)
{
    struct http *http = calloc(1, sizeof *http);
    if (!http)
        return fail("out of memory");
    http->page = page;
    http->shares_port = shares_port;
    http->door = -1;
    http->daemon =
        MHD_start_daemon(MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET, 0, NULL, NULL, answer, http,
                         MHD_OPTION_NOTIFY_CONNECTION, track, http, MHD_OPTION_END);
    http->stop = eventfd(0, EFD_CLOEXEC);
    int status = !http->daemon || http->stop < 0 ? fail("cannot serve metrics: %s", strerror(errno))
                                                 : open_door(http, address);
    int error = status == STATUS_OK ? start_thread(&http->thread, run, http) : 0;
    if (status != STATUS_OK || error) {
        http_free(http);
        return error ? fail("cannot start a thread: %s", strerror(error)) : status;
    }
    say_where(http->door);
    *made = http;
    return STATUS_OK;
}

void http_stop(struct http *http)
{
    eventfd_write(http->stop, 1);
    pthread_join(http->thread, NULL);
    http_free(http);
}
