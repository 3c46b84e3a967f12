/* Each end sends a message now and then, so that there is traffic for as long as there are faults.
 * A pair whose connection fails while it is being made starts again. */
#include <stdio.h>
#include <verbline/verbline.h>

#include "cluster.h"

#define FIRST_PORT 7000
#define MESSAGES 6
#define LONGEST (20 * KIB)
#define DEPTH 5 /* of receives: with the usual, the pools of 64 processes take a gigabyte */
#define TICK_MS 250

struct end {
    int us, them;
    bool dialled, connected_in_calm, eof;
    vbl_conn *conn;
    int sent, got;
    struct end *peer;
};

struct rank {
    int number;
    vbl_loop *loop;
    struct end *ends[RANKS]; /* the latest with each peer, while it is open */
};

static bool dials(int from, int to)
{
    return from != to && (from < to) == (from + to) % 2;
}

/* Returns its size. */
static size_t message(int from, int to, int number, const uint8_t **bytes)
{
    static uint8_t noise[MIB + LONGEST];
    static uint64_t word;
    for (size_t i = word ? sizeof noise : 0; i < sizeof noise; i++) {
        word = word * 6364136223846793005 + 1442695040888963407;
        noise[i] = (uint8_t)(word >> 56);
    }
    uint64_t mixed = (uint64_t)((from * RANKS + to) * MESSAGES + number + 1) * 0x9e3779b97f4a7c15;
    *bytes = noise + (mixed >> 44);
    return (mixed >> 16) % (number % 3 == 1 ? LONGEST : 200);
}

static struct vbl_conn_info info_of(const struct end *end)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(end->conn, &info);
    return info;
}

static struct end *new_end(struct rank *rank, int them)
{
    struct end *end = NEW(struct end);
    end->us = rank->number;
    end->them = them;
    return rank->ends[them] = end;
}

static void dial(struct rank *rank, int to)
{
    char address[VBL_ADDRESS_MAX];
    snprintf(address, sizeof address, "%s198.51.100.%d:%d", cluster.scheme, to / PER_HOST + 1,
             FIRST_PORT + to);
    struct end *end = new_end(rank, to);
    struct vbl_options options = VBL_INIT(options, .user = end, .data = &end,
                                          .data_size = sizeof(void *), .rdma_recv_depth = DEPTH);
    end->dialled = true;
    REQUIRE(!vbl_dial(rank->loop, address, &options, &end->conn), "%s", vbl_last_error());
}

static void take_request(struct rank *rank, const struct vbl_event *event)
{
    struct end *dialler;
    memcpy(&dialler, event->data, sizeof(void *));
    REQUIRE(dialler->them == rank->number, "a dial reaches another process");
    struct end *end = dialler->peer = new_end(rank, dialler->us);
    end->peer = dialler;
    end->conn = event->conn;
    vbl_set_user(end->conn, end);
    vbl_accept(end->conn, NULL, 0);
}

static void send_next(struct end *end)
{
    const uint8_t *bytes;
    size_t size = message(end->us, end->them, end->sent, &bytes);
    if (end->sent < MESSAGES && !vbl_send(end->conn, bytes, size, 0) && ++end->sent == MESSAGES)
        vbl_shutdown(end->conn);
    if (end->eof && end->sent == MESSAGES)
        vbl_close(end->conn);
}

static void take_message(struct end *end, const struct vbl_event *event)
{
    const uint8_t *bytes;
    size_t size = message(end->them, end->us, end->got, &bytes);
    REQUIRE(end->got < MESSAGES && event->size == size && !memcmp(event->data, bytes, size),
            "message %d from rank %d to rank %d is wrong", end->got, end->them, end->us);
    cluster.complete[end->them][end->us] |= ++end->got == MESSAGES;
}

static void take_closed(struct rank *rank, struct end *end, int status)
{
    const char *error = info_of(end).error;
    bool held_to_it =
        end->connected_in_calm && end->peer->connected_in_calm && !cluster.ranks[end->them]->killed;
    REQUIRE(!status || faults.struck, "rank %d fails with rank %d: %s", end->us, end->them, error);
    REQUIRE(!status || !held_to_it, "rank %d loses rank %d for no good reason: %s", end->us,
            end->them, error);
    REQUIRE(status || end->got == MESSAGES, "an orderly end leaves messages missing");
    vbl_close(end->conn);
    end->conn = NULL;
    if (rank->ends[end->them] == end)
        rank->ends[end->them] = NULL;
}

static void handle(struct rank *rank, const struct vbl_event *event)
{
    struct end *end = event->user;
    if (event->type == VBL_REQUEST) {
        take_request(rank, event);
    } else if (event->type == VBL_CONNECTED || event->type == VBL_PATH) {
        REQUIRE(!strcmp(info_of(end).manager, cluster.manager), "a connection has another path");
        end->connected_in_calm |= !faults.struck;
        ++*(event->type == VBL_PATH ? &cluster.moves : &cluster.connected);
    } else if (event->type == VBL_MESSAGE) {
        take_message(end, event);
    } else if (event->type == VBL_EOF) {
        end->eof = true;
    } else if (event->type == VBL_CLOSED) {
        take_closed(rank, end, event->status);
    }
}

/* Returns whether there is more to do. */
static bool act(struct rank *rank, bool first)
{
    bool more = false;
    for (int us = rank->number, them = 0; them < RANKS; them++) {
        bool owed = us != them && !cluster.ranks[them]->killed &&
                    !(cluster.complete[us][them] && cluster.complete[them][us]);
        if (owed && !rank->ends[them] && dials(us, them)) {
            cluster.redials += !first;
            dial(rank, them);
        }
        if (rank->ends[them] && cluster.talking && one_in(6))
            send_next(rank->ends[them]);
        more |= owed || rank->ends[them];
    }
    return more;
}

static void log_line(void *context, enum vbl_log_level level, const char *line)
{
    (void)context, (void)level;
    TRACE("log: %s", line);
}

void *run_rank(void *place)
{
    struct rank rank = {.number = (int)((struct process **)place - cluster.ranks)};
    struct vbl_loop_options options =
        VBL_INIT(options, .spin_us = VBL_OFF, .log = tracing ? log_line : NULL);
    char address[VBL_ADDRESS_MAX];
    struct vbl_options listening = VBL_INIT(listening, .rdma_recv_depth = DEPTH);
    vbl_listener *listener;
    vbl_timer *timer;
    snprintf(address, sizeof address, "%s0.0.0.0:%d", cluster.scheme, FIRST_PORT + rank.number);
    REQUIRE(!vbl_loop_open(&rank.loop, &options) &&
                !vbl_listen(rank.loop, address, &listening, &listener) &&
                !vbl_timer_open(rank.loop, NULL, &timer),
            "%s", vbl_last_error());
    for (cluster.listening++; cluster.listening < RANKS;)
        await(now + MS);
    vbl_timer_set(timer, 1 + (int)below(TICK_MS), TICK_MS);
    for (bool more = act(&rank, true); more;) {
        struct vbl_event event;
        if (vbl_wait(rank.loop, &event, 1, -1) == 1 && event.type == VBL_TIMER)
            more = act(&rank, false);
        else
            handle(&rank, &event);
    }
    vbl_loop_close(rank.loop);
    return NULL;
}
