#include "proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

struct flow {
    char buffer[64 * KIB];
    size_t size, done;
    bool ended;
};

static struct passage {
    bool open;
    size_t number;
    int fds[2]; /* by the way that they are read for */
    struct flow flows[2];
} passages[8];

struct proxy proxy;

static void watch(int fd)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
    EQUAL(epoll_ctl(bystander.fd, EPOLL_CTL_ADD, fd, &event), 0);
    EQUAL(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
}

static void reset(struct passage *passage)
{
    for (int way = UP; way <= DOWN && passage->open; way++)
        plain_reset(passage->fds[way]);
    passage->open = false;
}

void cut(void)
{
    for (size_t i = 0; i < COUNT(passages); i++)
        if (!proxy.only_newest || passages[i].number == proxy.connections - 1)
            reset(&passages[i]);
    proxy.resets++;
    paths_may_fail |= !proxy.only_newest;
}

static void admit(void)
{
    struct passage *passage = passages;
    while (passage->open)
        CHECK(++passage < passages + COUNT(passages));
    memset(passage, 0, sizeof *passage);
    passage->open = true;
    passage->number = proxy.connections++;
    watch(passage->fds[UP] = accept(proxy.listener, NULL, NULL));
    watch(passage->fds[DOWN] = plain_dial(proxy.target_port));
}

static void record(struct tape *tape, const struct flow *flow)
{
    char *longer = realloc(tape->bytes, tape->size + flow->size);
    CHECK(longer);
    memcpy(longer + tape->size, flow->buffer, flow->size);
    *tape = (struct tape){longer, tape->size + flow->size};
}

/* These two return as recv and send do. */

static ssize_t take(struct passage *passage, enum way way)
{
    struct flow *flow = &passage->flows[way];
    ssize_t got = recv(passage->fds[way], flow->buffer, sizeof flow->buffer, MSG_DONTWAIT);
    flow->ended = got == 0;
    if (flow->ended)
        shutdown(passage->fds[!way], SHUT_WR);
    if (got <= 0)
        return got;
    flow->size = (size_t)got;
    flow->done = 0;
    if (proxy.records && passage->number < COUNT(proxy.tape))
        record(&proxy.tape[passage->number][way], flow);
    size_t *flip = &proxy.until_flip[way];
    if (*flip && *flip <= flow->size)
        flow->buffer[*flip - 1] ^= 0x10;
    *flip = *flip > flow->size ? *flip - flow->size : 0;
    return got;
}

static ssize_t give(struct passage *passage, enum way way)
{
    struct flow *flow = &passage->flows[way];
    size_t size = flow->size - flow->done;
    if (proxy.until_reset && size > proxy.until_reset)
        size = proxy.until_reset;
    ssize_t sent =
        send(passage->fds[!way], flow->buffer + flow->done, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent <= 0)
        return sent;
    flow->done += (size_t)sent;
    if (proxy.until_reset && !(proxy.until_reset -= (size_t)sent)) {
        cut();
        proxy.until_reset = proxy.gap ? proxy.gap() : 0;
    }
    return sent;
}

/* Returns whether anything moved. */
static bool step(struct passage *passage, enum way way)
{
    const struct flow *flow = &passage->flows[way];
    if (!passage->open || flow->ended)
        return false;
    ssize_t result = flow->done < flow->size ? give(passage, way) : take(passage, way);
    if (result < 0 && errno != EAGAIN)
        reset(passage);
    if (passage->open && flow->ended && passage->flows[!way].ended) {
        close(passage->fds[UP]);
        close(passage->fds[DOWN]);
        passage->open = false;
    }
    return result > 0;
}

static void run(void)
{
    struct epoll_event events[2 * COUNT(passages) + 1];
    epoll_wait(bystander.fd, events, (int)COUNT(events), 0);
    while (!proxy.deaf && readable(proxy.listener, 0))
        admit();
    for (struct passage *passage = passages; passage < passages + COUNT(passages); passage++)
        for (bool moved = true; moved;) {
            moved = step(passage, UP);
            moved |= step(passage, DOWN);
        }
}

const char *start_proxy(void)
{
    if (bystander.fd < 0) {
        bystander = (struct bystander){epoll_create1(0), run};
        watch(proxy.listener = plain_listen(&proxy.port));
    }
    proxy.target_port = (int)strtol(strrchr(server.address, ':') + 1, NULL, 10);
    return address_of(host, proxy.port);
}

void connect_through_proxy(const struct vbl_options *dialling, const struct vbl_options *listening)
{
    listen_with(listening);
    dial_to(start_proxy(), dialling);
    establish();
}

void cut_and_resume(void)
{
    int moves[] = {client.moves, server.moves};
    cut();
    UNTIL(client.moves > moves[0] && server.moves > moves[1]);
}

void stop_proxy_for(int ms)
{
    close(proxy.listener);
    cut();
    proxy.deaf = true;
    run_for(ms);
    watch(proxy.listener = plain_listen_at(host, proxy.port));
    proxy.deaf = false;
}
