#include "http.h"

#include <errno.h>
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
    int fd; /* or -1 */
    uint64_t since;
    char *response;
    size_t got, size, sent;
    char request[REQUEST_MAX + 1];
};

struct http {
    int door, stop;
    pthread_t thread;
    http_page *page;
    void *context;
    struct client clients[MOST_CLIENTS];
};

/* ---- Clients ---- */

static void drop(struct client *client)
{
    if (client->fd >= 0)
        close(client->fd);
    free(client->response);
    client->fd = -1;
    client->response = NULL;
    client->since = client->got = client->size = client->sent = 0;
}

static void respond(struct client *client, const char *status, const char *body)
{
    int size = asprintf(&client->response,
                        "HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
                        "Content-Length: %zu\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n%s",
                        status, strlen(body), strncmp(client->request, "HEAD ", 5) ? body : "");
    client->size = (size_t)size;
    if (size < 0) {
        client->response = NULL;
        drop(client);
    }
}

static void answer(struct http *http, struct client *client)
{
    const char *request = client->request;
    if (strncmp(request, "GET ", 4) != 0 && strncmp(request, "HEAD ", 5) != 0) {
        respond(client, "405 Method Not Allowed", "use GET\n");
        return;
    }
    const char *path = strchr(request, ' ') + 1;
    if (strcspn(path, " ?\r\n") != 8 || strncmp(path, "/metrics", 8) != 0) {
        respond(client, "404 Not Found", "the counters are at /metrics\n");
        return;
    }
    char *page = http->page(http->context);
    respond(client, page ? "200 OK" : "503 Service Unavailable",
            page ? page : "the counters cannot be had just now\n");
    free(page);
}

static bool is_sending(const struct client *client)
{
    return client->sent < client->size;
}

/* After the response it reads on until the client closes: closing over unread bytes would reset the
 * connection, and could take the response with it. */
static void serve(struct http *http, struct client *client)
{
    bool sending = is_sending(client);
    ssize_t size = sending
                       ? send(client->fd, client->response + client->sent,
                              client->size - client->sent, MSG_NOSIGNAL)
                       : read(client->fd, client->request + client->got, REQUEST_MAX - client->got);
    if (size <= 0) {
        if (!size || errno != EAGAIN)
            drop(client);
    } else if (sending) {
        client->got = 0;
        client->sent += (size_t)size;
        if (!is_sending(client))
            shutdown(client->fd, SHUT_WR);
    } else if (!client->response) {
        client->got += (size_t)size;
        client->request[client->got] = 0;
        if (strstr(client->request, "\n\r\n") || strstr(client->request, "\n\n"))
            answer(http, client);
        else if (client->got == REQUEST_MAX)
            respond(client, "431 Request Header Fields Too Large", "the request is too long\n");
    }
}

/* False if the door is better left alone for a while. */
static bool admit(struct http *http)
{
    int fd = accept4(http->door, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0)
        return errno == EAGAIN || errno == ECONNABORTED;
    struct client *oldest = http->clients;
    for (struct client *each = oldest; each < http->clients + MOST_CLIENTS; each++)
        if (each->since < oldest->since)
            oldest = each;
    drop(oldest);
    oldest->fd = fd;
    oldest->since = now_ns();
    return true;
}

static void *run(void *argument)
{
    struct http *http = argument;
    for (bool admits = true;;) {
        struct pollfd fds[MOST_CLIENTS + 2], *door = &fds[MOST_CLIENTS], *stop = door + 1;
        bool idle = admits;
        for (size_t i = 0; i < MOST_CLIENTS; i++) {
            struct client *client = &http->clients[i];
            if (now_ns() - client->since > PATIENCE_NS)
                drop(client);
            fds[i] = (struct pollfd){client->fd, is_sending(client) ? POLLOUT : POLLIN, 0};
            idle &= client->fd < 0;
        }
        *door = (struct pollfd){admits ? http->door : -1, POLLIN, 0};
        *stop = (struct pollfd){http->stop, POLLIN, 0};
        if (poll(fds, MOST_CLIENTS + 2, idle ? -1 : TICK_MS) < 0 && errno != EINTR) {
            fail("--metrics has stopped: %s", strerror(errno));
            return NULL;
        }
        if (stop->revents)
            return NULL;
        for (size_t i = 0; i < MOST_CLIENTS; i++)
            if (fds[i].revents)
                serve(http, &http->clients[i]);
        admits = !door->revents || admit(http);
    }
}

/* ---- The door ---- */

/* Splits HOST:PORT in place. The host is NULL for every address. */
static bool split(char *text, char **host, char **port)
{
    text += strspn(text, " \t");
    text += strncasecmp(text, "http://", 7) ? 0 : 7;
    char *colon = strrchr(text, ':');
    if (!colon)
        return false;
    *port = colon + 1;
    char *rest = *port + strspn(*port, "0123456789");
    size_t length = strcspn(rest, " \t\r\n");
    if (rest == *port || strtol(*port, NULL, 10) > UINT16_MAX || (length > 1 && length != 8) ||
        strncmp(rest, "/metrics", length) != 0 || rest[length + strspn(rest + length, " \t\r\n")])
        return false;
    *rest = *colon = 0;
    bool bracketed = *text == '[' && colon[-1] == ']';
    if (bracketed)
        colon[-1] = 0;
    *host = *text && strcmp(text, "*") != 0 ? text + bracketed : NULL;
    return bracketed || !strchr(text, ':');
}

/* Fails with -1 and errno. */
static int listen_at(const struct addrinfo *at)
{
    int fd = socket(at->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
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
    if (code && host && !strcasecmp(host, "localhost"))
        code = getaddrinfo("127.0.0.1", port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &all);
    if (code)
        return gai_strerror(code);
    for (const struct addrinfo *at = all; at && http->door < 0; at = at->ai_next)
        if ((http->door = listen_at(at)) < 0 && (code = errno) == EADDRINUSE)
            break;
    freeaddrinfo(all);
    return http->door < 0 ? strerror(code) : NULL;
}

static int open_door(struct http *http, const char *address)
{
    char text[320], *host, *port;
    if (snprintf(text, sizeof text, "%s", address) >= (int)sizeof text ||
        !split(text, &host, &port))
        return misuse("--metrics takes HOST:PORT, such as localhost:9471, not '%s'", address);
    const char *why_not = listen_on_host(http, host ? host : "::", port);
    if (why_not && !host)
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
    for (size_t i = 0; i < MOST_CLIENTS; i++)
        drop(&http->clients[i]);
    if (http->door >= 0)
        close(http->door);
    if (http->stop >= 0)
        close(http->stop);
    free(http);
}

int http_start(struct http **made, const char *address, http_page *page, void *context)
{
    struct http *http = calloc(1, sizeof *http);
    if (!http)
        return fail("out of memory");
    http->page = page;
    http->context = context;
    http->door = -1;
    for (size_t i = 0; i < MOST_CLIENTS; i++)
        http->clients[i].fd = -1;
    http->stop = eventfd(0, EFD_CLOEXEC);
    int status = http->stop < 0 ? fail("cannot serve metrics: %s", strerror(errno))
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
