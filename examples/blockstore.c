/* A replicated block store on the peer table. It serves while a majority of its nodes is up, and
 * a write that it has acknowledged is on a majority of the disks.
 *
 *     nodes='127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003'
 *     for i in 0 1 2; do mkdir -p disk$i; blockstore disk$i $i $nodes & done
 *     echo hello | blockstore_client put 127.0.0.1:7001 42
 *     blockstore_client get 127.0.0.1:7003 42
 *
 * Any node leads a client's request through two rounds. It ASKs a majority for their copies of the
 * block, and then has a majority STORE the newest copy (a get) or a newer one (a put). Any two
 * majorities share a node, so every request sees each one that was acknowledged before it. */
#include "blockstore.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <verbline/verbline.h>

enum { MAX_NODES = 9, MAX_REQUESTS = 256, REPEAT_MS = 100 };

static struct request {
    vbl_conn *client; /* NULL while the slot is free */
    bool put;
    unsigned answered; /* a bit for each node */
    struct message round;
} requests[MAX_REQUESTS];

static vbl_peer *peers[MAX_NODES]; /* each one's user pointer is its place here */
static int self, node_count, folder;
static uint64_t last_round;

static _Noreturn void die(const char *what, const char *why)
{
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void check(int result)
{
    if (result < 0)
        die("blockstore", vbl_last_error());
}

/* ---- The disk: a file for each block ---- */

static void load(const char *name, struct copy *copy)
{
    *copy = (struct copy){0};
    int fd = open(name, O_RDONLY);
    if (fd < 0 && errno == ENOENT)
        return;
    if (fd < 0 || read(fd, copy, sizeof *copy) != sizeof *copy)
        die(name, "cannot be read");
    close(fd);
}

/* A crash leaves the old copy or the new one, never a mixture. */
static void save(const char *name, const struct copy *copy)
{
    int fd = open("new", O_WRONLY | O_CREAT, 0600);
    if (fd < 0 || write(fd, copy, sizeof *copy) != sizeof *copy || fsync(fd) < 0 || close(fd) < 0 ||
        rename("new", name) < 0 || fsync(folder) < 0)
        die(name, "cannot be written");
}

/* Does an ASK or a STORE here. Doing one twice does no harm. */
static struct message answer(const struct message *round)
{
    char name[16];
    struct message reply = {.kind = ANSWER, .block = round->block, .round = round->round};
    snprintf(name, sizeof name, "%u", round->block);
    load(name, &reply.copy);
    if (round->kind == STORE && round->copy.version > reply.copy.version) {
        reply.copy = round->copy;
        save(name, &reply.copy);
    }
    return reply;
}

/* ---- Leading a request ---- */

static vbl_timer *timer;
static bool repeating;

/* A send that fails, or is lost with its connection, is made good by the timer. */
static void send_round(const struct request *request)
{
    for (int node = 0; node < node_count; node++)
        if (!(request->answered & 1U << node))
            vbl_peer_send(peers[node], &request->round, sizeof request->round, 0);
    if (!repeating)
        vbl_timer_set(timer, REPEAT_MS, 0);
    repeating = true;
}

static void take_version(struct request *request, const struct copy *copy)
{
    if (copy->version <= request->round.copy.version)
        return;
    request->round.copy.version = copy->version;
    if (!request->put)
        request->round.copy = *copy;
}

static void begin_round(struct request *request, enum kind kind)
{
    struct message *round = &request->round;
    struct message own = answer(round);
    take_version(request, &own.copy);
    round->kind = kind;
    round->round = ++last_round;
    if (kind == STORE) {
        /* No two puts share a version: it ends in our number, is above our own copy's, and is on
         * our disk before any other node sees it. */
        if (request->put)
            round->copy.version = (round->copy.version / MAX_NODES + 1) * MAX_NODES + self;
        answer(round);
    }
    request->answered = 1U << self;
    send_round(request);
}

static void count_answer(struct request *request, int node, const struct copy *copy)
{
    if (request->round.kind == ASK)
        take_version(request, copy);
    request->answered |= 1U << node;
    if (__builtin_popcount(request->answered) <= node_count / 2)
        return;
    if (request->round.kind == ASK) {
        begin_round(request, STORE);
        return;
    }
    if (vbl_send(request->client, &request->round, sizeof request->round, 0) < 0)
        vbl_abort(request->client);
    request->client = NULL;
}

/* ---- Events ---- */

static void hear_client(vbl_conn *client, const struct message *message)
{
    struct request *request = requests;
    while (request < requests + MAX_REQUESTS && request->client)
        request++;
    if (request == requests + MAX_REQUESTS || (message->kind != PUT && message->kind != GET)) {
        vbl_abort(client);
        return;
    }
    *request = (struct request){client, message->kind == PUT, .round.block = message->block};
    if (request->put)
        memcpy(request->round.copy.data, message->copy.data, BLOCK_SIZE);
    begin_round(request, ASK);
}

static void hear_node(vbl_conn *conn, int node, const struct message *message)
{
    if (message->kind != ANSWER) {
        /* On the connection that asked: a node that has restarted counts its rounds afresh. */
        struct message reply = answer(message);
        vbl_send(conn, &reply, sizeof reply, 0);
        return;
    }
    for (struct request *request = requests; request < requests + MAX_REQUESTS; request++)
        if (request->client && request->round.round == message->round)
            count_answer(request, node, &message->copy);
}

/* A node must not stop serving because nobody reads its log. */
static void report(int node, const char *state, const char *why)
{
    if (poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) > 0)
        fprintf(stderr, "node %d is %s%s\n", node, state, why);
}

static void handle(const struct vbl_event *event)
{
    struct message message;
    int node = event->user ? (int)((vbl_peer **)event->user - peers) : -1;
    switch (event->type) {
    case VBL_REQUEST: /* not in the table, so a client */
        vbl_accept(event->conn, NULL, 0);
        break;
    case VBL_MESSAGE:
        if (event->size != sizeof message) {
            vbl_abort(event->conn);
            break;
        }
        memcpy(&message, event->data, sizeof message);
        if (node < 0)
            hear_client(event->conn, &message);
        else
            hear_node(event->conn, node, &message);
        break;
    case VBL_CLOSED:
        for (int i = 0; i < MAX_REQUESTS; i++)
            if (requests[i].client == event->conn)
                requests[i].client = NULL;
        vbl_close(event->conn);
        break;
    case VBL_TIMER:
        repeating = false;
        for (int i = 0; i < MAX_REQUESTS; i++)
            if (requests[i].client)
                send_round(&requests[i]);
        break;
    case VBL_PEER_UP:
        report(node, "up", "");
        break;
    case VBL_PEER_DOWN:
        report(node, "down: ", event->data);
        break;
    default:
        break;
    }
}

static void join(vbl_loop *loop, const char *const *addresses)
{
    char id[] = {(char)('0' + self), 0};
    struct vbl_options connection = VBL_INIT(connection, .node = id);
    struct vbl_peers_options options = VBL_INIT(options, .connection = &connection);
    vbl_peers *table;
    check(vbl_peers_open(loop, &options, &table));
    for (int node = 0; node < node_count; node++) {
        if (node == self)
            continue;
        check(vbl_peer_add(table, (char[]){(char)('0' + node), 0}, &peers[node], &peers[node]));
        check(vbl_peer_set_addresses(peers[node], &addresses[node], 1));
        vbl_peer_dial(peers[node]);
    }
    check(vbl_peers_listen(table, addresses[self], NULL));
    fprintf(stderr, "listening on %s\n", addresses[self]);
}

int main(int argc, char **argv)
{
    node_count = argc - 3;
    self = argc > 2 && strlen(argv[2]) == 1 ? argv[2][0] - '0' : -1;
    if (node_count < 2 || node_count > MAX_NODES || self < 0 || self >= node_count)
        die("usage", "blockstore FOLDER OWN_NUMBER ADDRESS_0 ADDRESS_1... (2 to 9 nodes)");
    /* The sync: a process that was killed may have left a rename that is not on the disk yet. */
    if (chdir(argv[1]) < 0 || (folder = open(".", O_RDONLY)) < 0 || fsync(folder) < 0)
        die(argv[1], strerror(errno));
    signal(SIGPIPE, SIG_IGN); /* the log's reader may go away */

    vbl_loop *loop;
    check(vbl_loop_open(&loop, NULL));
    check(vbl_timer_open(loop, NULL, &timer));
    join(loop, (const char *const *)argv + 3);
    for (;;) {
        struct vbl_event events[64];
        int count = vbl_wait(loop, events, 64, -1);
        check(count);
        for (int i = 0; i < count; i++)
            handle(&events[i]);
    }
}
