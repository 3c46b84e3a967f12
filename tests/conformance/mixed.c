/* Random operations in both directions at once, with every byte checked. SEED=N replays one. */
#include "rig.h"

struct talker {
    struct end *end;
    struct vbl_options options;
    size_t salt, count; /* of the messages that it sends */
    size_t sent, borrowed;
    bool blocked, shut, paused, at_eof;
    struct talker *peer;
    size_t received, offset; /* messages, and bytes into the next one of a stream */
    bool announced;
    char *buffer; /* given to vbl_receive_into */
    size_t skip;
};

static uint64_t state;
static size_t largest;

static size_t below(size_t limit)
{
    return next_random(&state) % limit;
}

/* Mostly small, often about one RDMA buffer, now and then large. */
static size_t size_of(const struct talker *sender, size_t index)
{
    uint64_t hash = sender->salt + index;
    uint64_t kind = next_random(&hash) % 16, value = next_random(&hash);
    return kind < 1 ? 0 : kind < 9 ? value % 200 : kind < 15 ? value % 10000 : value % largest;
}

static const char *content(const struct talker *sender, size_t index)
{
    return bytes(sender->salt + index, size_of(sender, index));
}

/* Borrowed parts lie in a block of their own, which is spoilt as soon as it comes back. */
static int send_parts(struct talker *self, const char *data, size_t size, int flags)
{
    size_t *block = malloc(sizeof *block + size);
    CHECK(block);
    *block = size;
    const char *copy = memcpy(block + 1, data, size);
    struct vbl_part parts[4];
    size_t count = 1 + below(COUNT(parts)), always = below(count), at = 0;
    for (size_t i = 0; i < count; at += parts[i++].size)
        parts[i] = (struct vbl_part){copy + at, i == count - 1 ? size - at : below(size - at + 1),
                                     i == always || below(2) ? VBL_BORROW : 0};
    int result = vbl_sendv(self->end->conn, parts, count, block, flags);
    if (result == 0)
        self->borrowed++;
    else
        free(block);
    return result; /* NOLINT(clang-analyzer-unix.Malloc): VBL_SENT frees it */
}

static int send_in_place(vbl_conn *conn, const char *data, size_t size, int flags)
{
    void *room;
    int result = vbl_reserve(conn, size + below(100), &room);
    if (result < 0)
        return result;
    memcpy(room, data, size);
    return vbl_commit(conn, size, flags);
}

static void send_one(struct talker *self)
{
    const char *data = content(self, self->sent);
    size_t size = size_of(self, self->sent), way = below(3);
    int flags = below(2) ? VBL_MORE : 0;
    int result = way == 0   ? vbl_send(self->end->conn, data, size, flags)
                 : way == 1 ? send_parts(self, data, size, flags)
                            : send_in_place(self->end->conn, data, size, flags);
    self->blocked = result == -EAGAIN;
    if (!self->blocked) {
        OK(result);
        self->sent++;
    }
}

static void skip_finished(struct talker *self)
{
    while (self->received < self->peer->count &&
           self->offset == size_of(self->peer, self->received)) {
        self->received++;
        self->offset = 0;
    }
}

static void read_some(struct talker *self)
{
    static char buffer[40000];
    ssize_t got = vbl_read(self->end->conn, buffer, 1 + below(below(4) ? sizeof buffer : 50));
    CHECK(got > 0);
    for (size_t at = 0, size; at < (size_t)got; at += size, self->offset += size) {
        skip_finished(self);
        CHECK(self->received < self->peer->count);
        size = size_of(self->peer, self->received) - self->offset;
        size = size < (size_t)got - at ? size : (size_t)got - at;
        CHECK(memcmp(buffer + at, content(self->peer, self->received) + self->offset, size) == 0);
    }
}

static void take_large(struct talker *self, const struct vbl_event *event)
{
    EQUAL(event->size, size_of(self->peer, self->received));
    CHECK(memcmp(event->data, content(self->peer, self->received), VBL_HEAD_SIZE) == 0);
    CHECK(!self->announced);
    self->announced = true;
    if (below(4) == 0)
        return;
    self->skip = below(VBL_HEAD_SIZE + 1);
    self->buffer = malloc(event->size - self->skip);
    OK(vbl_receive_into(event->conn, self->buffer, self->skip));
}

static void take_message(struct talker *self, const struct vbl_event *event)
{
    size_t size = size_of(self->peer, self->received);
    CHECK(self->received < self->peer->count && !self->paused);
    EQUAL(self->announced, self->options.large && size >= self->options.large);
    EQUAL(event->size, size - self->skip);
    CHECK(!self->buffer || event->data == self->buffer);
    const char *wanted = content(self->peer, self->received++) + self->skip;
    CHECK(size == 0 || memcmp(event->data, wanted, event->size) == 0);
    free(self->buffer);
    self->buffer = NULL;
    self->skip = 0;
    self->announced = false;
}

static bool handle(struct end *end, struct vbl_event *event)
{
    struct talker *self = event->user;
    switch (event->type) {
    case VBL_MESSAGE:
        if (below(20) == 0) {
            OK(vbl_pause(end->conn, event));
            self->paused = true;
        } else {
            take_message(self, event);
        }
        return true;
    case VBL_LARGE:
        take_large(self, event);
        return true;
    case VBL_READABLE:
        read_some(self);
        return true;
    case VBL_WRITABLE:
        CHECK(self->blocked);
        self->blocked = false;
        return true;
    case VBL_SENT: {
        size_t *block = (size_t *)event->data;
        CHECK(event->status == 0 && self->borrowed-- > 0);
        explicit_bzero(block + 1, *block);
        free(block);
        return true;
    }
    case VBL_EOF:
        if (self->options.stream)
            skip_finished(self);
        CHECK(self->received == self->peer->count && !self->at_eof);
        return self->at_eof = true;
    case VBL_CLOSED:
        fail("the %s got %s", end->name, describe(event));
    default:
        return false;
    }
}

/* Returns whether it has more to do without hearing from its loop. */
static bool act(struct talker *self)
{
    for (size_t burst = below(12); burst && !self->blocked && self->sent < self->count; burst--)
        send_one(self);
    if (self->sent == self->count && !self->shut) {
        OK(vbl_shutdown(self->end->conn));
        self->shut = true;
    }
    if (self->paused && below(4) == 0) {
        vbl_unpause(self->end->conn);
        self->paused = false;
    }
    self->end->stopped = below(5) == 0;
    return self->paused || self->end->stopped || (!self->shut && !self->blocked);
}

static void choose(struct talker *self, struct end *end, struct talker *peer)
{
    static const size_t limits[] = {0, 4 * KIB, 5001, 70000};
    static const int depths[] = {0, 2, 3, 16};
    *self = (struct talker){end, *OPTIONS(.user = self), .peer = peer};
    self->salt = below(1000000);
    self->count = below(SCALED(1500, 200));
    self->options.stream = below(4) == 0;
    self->options.large = below(2) ? 300 + below(20000) : 0;
    self->options.window = limits[below(COUNT(limits))];
    self->options.send_queue = limits[below(COUNT(limits))];
    self->options.rdma_send_depth = depths[below(COUNT(depths))];
    self->options.rdma_recv_depth = depths[below(COUNT(depths))];
    end->batch = 1 + (int)below(below(2) ? 64 : 3);
}

static void play(uint64_t seed)
{
    static struct talker a, b;
    note("SEED=%d", (int)seed);
    state = seed;
    largest = SCALED(400000, 100000);
    choose(&a, &client, &b);
    choose(&b, &server, &a);
    connect_with(&a.options, &b.options);
    client.handler = server.handler = handle;
    for (int64_t deadline = patience(); !a.at_eof || !b.at_eof || a.borrowed || b.borrowed;) {
        if (now_ms() > deadline)
            fail("stuck: sent %zu and %zu, received %zu and %zu, of %zu and %zu", a.sent, b.sent,
                 b.received, a.received, a.count, b.count);
        int busy = act(&a) + act(&b);
        pump(busy ? 0 : 100);
    }
    client.handler = server.handler = NULL;
    client.stopped = server.stopped = false;
    EQUAL(info_of(client.conn).path, target.path);
    hang_up();
    vbl_listener_close(server.listener);
}

TEST(mixed_operations_keep_every_byte)
{
    const char *chosen = getenv("SEED");
    if (chosen)
        play(strtoull(chosen, NULL, 10));
    for (int seed = 1; !chosen && seed <= SCALED(40, 12); seed++)
        play((uint64_t)seed);
}
