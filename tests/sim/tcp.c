/* As much of Linux's TCP as a program can notice: windows, retransmission with back-off, probes of
 * a shut window, keepalive and resets. A segment names its bytes, which stay in the sender's ring.
 */
#include "rdma.h"
#include "socket.h"

#define FIRST_RETRY (200 * MS)
#define MAX_RETRIES 15
#define MAX_SYN_RETRIES 6

enum segment_type { SYN, DATA, PROBE, RESET };

struct segment {
    struct timer timer;
    enum segment_type type;
    struct socket *from;
    uint64_t start, end, ack, window_end;
};

static void arrive(struct timer *timer);

static void emit(struct socket *socket, enum segment_type type, uint64_t start, uint64_t end)
{
    uint64_t at = net_send(socket->route, TCP_TRAFFIC, end - start, &socket->last_arrival);
    socket->told_window_end = socket->read + socket_buffer;
    if (at == NEVER)
        return;
    struct segment *segment = run_bytes(sizeof *segment);
    *segment =
        (struct segment){{0}, type, socket, start, end, socket->received, socket->told_window_end};
    timer_set(&segment->timer, at, arrive);
}

static void die(struct socket *socket, int number)
{
    if (socket->state == HALF_OPEN)
        socket->listener = NULL;
    if (socket->state == DEAD)
        return;
    socket->state = DEAD;
    socket->error = number;
    timer_stop(&socket->retry);
    timer_stop(&socket->keepalive);
    file_changed(&socket->file);
}

void tcp_abort(struct socket *socket)
{
    if (socket->state != DEAD)
        emit(socket, RESET, 0, 0);
    die(socket, ECONNRESET);
}

static bool has_unacked(const struct socket *socket)
{
    return socket->acked < socket->written + socket->shut;
}

static void retry(struct timer *timer);

static void arm_retry(struct socket *socket)
{
    uint64_t first = socket->state == CONNECTING ? SECOND : FIRST_RETRY;
    uint64_t longest = (uint64_t)socket->options.longest_retry_ms * MS;
    timer_set(&socket->retry, now + LEAST(first << LEAST(socket->backoff, 16), longest), retry);
}

static void emit_range(struct socket *socket, uint64_t start, uint64_t end)
{
    socket->sent_at = now;
    while (start < end) {
        uint64_t step = one_in(4) ? spread(1, end - start) : LEAST(end - start, 64 * KIB);
        emit(socket, DATA, start, start + step);
        start += step;
    }
}

static void retry(struct timer *timer)
{
    struct socket *socket = OWNER(timer, struct socket, retry);
    unsigned most = socket->state == CONNECTING ? MAX_SYN_RETRIES : MAX_RETRIES;
    if (socket->state == DEAD)
        return;
    if (socket->retransmits >= most || socket->probes >= most) {
        die(socket, ETIMEDOUT);
        return;
    }
    if (socket->state == CONNECTING) {
        socket->retransmits++;
        emit(socket, SYN, 0, 0);
    } else if (socket->sent > socket->acked) {
        COUNT("tcp: retransmission");
        socket->retransmits++;
        emit_range(socket, socket->acked, socket->sent);
    } else {
        COUNT("tcp: probe of a shut window");
        socket->probes++;
        emit(socket, PROBE, 0, 0);
    }
    socket->backoff++;
    arm_retry(socket);
}

void tcp_transmit(struct socket *socket)
{
    uint64_t end = LEAST(socket->written + socket->shut, socket->window_end);
    if (end > socket->sent) {
        if (socket->sent == socket->acked) {
            socket->backoff = 0;
            timer_stop(&socket->retry);
        }
        emit_range(socket, socket->sent, end);
        socket->sent = end;
    }
    if (has_unacked(socket) && !socket->retry.slot)
        arm_retry(socket);
}

void tcp_open_window(struct socket *socket)
{
    if (socket->state == OPEN &&
        socket->read + socket_buffer - socket->told_window_end >= socket_buffer / 2)
        emit(socket, DATA, 0, 0);
}

/* Like Linux's, it is silent while anything waits to be sent or acknowledged. */
static void keep_alive(struct timer *timer)
{
    struct socket *socket = OWNER(timer, struct socket, keepalive);
    const struct socket_options *options = &socket->options;
    uint64_t idle = (uint64_t)options->keep_idle * SECOND;
    if (socket->state != OPEN || socket->closed || !options->keepalive)
        return;
    if (has_unacked(socket)) {
        timer_set(timer, now + idle, keep_alive);
    } else if (now < socket->heard_at + idle) {
        timer_set(timer, socket->heard_at + idle, keep_alive);
    } else if (socket->probes >= (unsigned)options->keep_count) {
        tcp_abort(socket);
        socket->error = ETIMEDOUT;
    } else {
        socket->probes++;
        emit(socket, PROBE, 0, 0);
        timer_set(timer, now + (uint64_t)options->keep_interval * SECOND, keep_alive);
    }
}

void tcp_watch_idle(struct socket *socket)
{
    if (socket->state == OPEN && socket->options.keepalive)
        timer_set(&socket->keepalive, now + (uint64_t)socket->options.keep_idle * SECOND,
                  keep_alive);
}

void tcp_connect(struct socket *socket)
{
    socket->state = CONNECTING;
    emit(socket, SYN, 0, 0);
    arm_retry(socket);
}

static struct socket *find_listener(int host, const union address *address)
{
    struct socket *each = listening_sockets;
    while (each && (each->state != LISTENING || each->host != host || each->family == AF_UNIX ||
                    !address_covers(&each->local, address)))
        each = each->next_listening;
    return each;
}

bool tcp_listens(int host, const union address *address)
{
    return find_listener(host, address) != NULL;
}

static void hear_syn(struct socket *caller)
{
    if (!caller->peer && card_takes_syn(caller->route, &caller->remote))
        return;
    if (!caller->peer) {
        struct socket *listener = find_listener(caller->route.to, &caller->remote);
        socket_spawn(listener ? listener : caller, caller)->state = listener ? HALF_OPEN : DEAD;
        caller->peer->listener = listener;
    }
    emit(caller->peer, caller->peer->state == DEAD ? RESET : PROBE, 0, 0);
}

static void establish(struct socket *socket)
{
    socket->state = OPEN;
    socket->retransmits = socket->backoff = 0;
    timer_stop(&socket->retry);
    tcp_watch_idle(socket);
    file_changed(socket->listener ? &socket->listener->file : &socket->file);
}

static void hear_ack(struct socket *socket, const struct segment *segment)
{
    socket->heard_at = now;
    socket->probes = 0;
    socket->window_end = MOST(socket->window_end, segment->window_end);
    if (segment->ack > socket->acked) {
        socket->acked = segment->ack;
        socket->retransmits = socket->backoff = 0;
        timer_stop(&socket->retry);
        if (socket->wants_room && socket->written <= socket->acked + socket_buffer / 2) {
            socket->wants_room = false;
            file_changed(&socket->file);
        }
    }
    tcp_transmit(socket);
}

static void reset(struct socket *socket)
{
    COUNT("fault: TCP reset");
    /* Either both ends are told, or the other finds out when it next speaks. */
    if (one_in(4))
        die(socket, ECONNRESET);
    else
        tcp_abort(socket);
}

static void hear_bytes(struct socket *socket, const struct segment *segment)
{
    if (segment->start > socket->received || segment->end <= socket->received)
        return;
    uint64_t written = socket->peer->written;
    if (socket->closed && socket->received < written) {
        tcp_abort(socket);
        return;
    }
    socket->received = LEAST(segment->end, socket->reset_at);
    socket->ended = socket->received > written;
    file_changed(&socket->file);
    if (socket->received >= socket->reset_at)
        reset(socket);
}

static void arrive(struct timer *timer)
{
    const struct segment *segment = (struct segment *)timer;
    struct socket *socket = segment->from->peer;
    if (segment->type == SYN) {
        hear_syn(segment->from);
    } else if (segment->type == RESET) {
        die(socket, socket->state == CONNECTING ? ECONNREFUSED
                    : socket->ended             ? EPIPE
                                                : ECONNRESET);
    } else if (socket->state == DEAD) {
        emit(socket, RESET, 0, 0);
    } else {
        if (socket->state != OPEN)
            establish(socket);
        hear_ack(socket, segment);
        hear_bytes(socket, segment);
        if (socket->state == OPEN && (segment->type == PROBE || segment->end))
            emit(socket, DATA, 0, 0);
    }
}

void tcp_forget(const struct process *process)
{
    for (struct socket *each = sockets; each; each = each->next) {
        const struct file *file = each->listener ? &each->listener->file : &each->file;
        if (file->process == process && each->family != AF_UNIX && each->state != LISTENING)
            die(each, 0);
    }
}

bool tcp_reset_one(void)
{
    struct socket *chosen = NULL;
    uint64_t seen = 0;
    for (struct socket *each = sockets; each; each = each->next)
        if (each->state == OPEN && each->family != AF_UNIX && !each->closed && one_in(++seen))
            chosen = each;
    if (chosen && one_in(3))
        reset(chosen);
    else if (chosen)
        chosen->reset_at = chosen->received + spread(1, 4 * KIB) - 1;
    return chosen != NULL;
}
