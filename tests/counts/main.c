/* counts WORKLOAD: two loops on one thread exchange 64-byte messages, with default settings.
 * It prints what the card saw during measure(); `suite` has callgrind count the rest.
 *
 * Counted is all that vbl_send and vbl_wait do at both ends: the replay log, acknowledgements,
 * credit, posting receives again, and the memcpy that they call. The card's own functions, the
 * clock's and the kernel are not counted. Every byte is checked.
 *
 * In `stream` each message is its own SEND, and a wait finds 16. `batched` sends each 16 with
 * VBL_MORE, and in `ping-pong` a wait finds one. Each wait reads the coarse clock once. There is no
 * allocation, lock or atomic instruction. The only system call goes by the clock and not by the
 * message: a busy loop asks epoll about its other descriptors, at most every 50 µs on average. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

#include "provider.h"

#define ADDRESS "rdma://192.0.2.1:7471"
#define SIZE 64
#define BURST 16         /* messages that a stream's receiver finds in each wait */
#define SENDERS_RUN 1024 /* messages between the waits of a stream's sender */
#define WARM_UP 65536
#define MESSAGES 65536
#define EVENTS 64

struct end {
    vbl_loop *loop;
    vbl_conn *conn;
    bool connected;
    uint64_t sent, received;
};

static struct end client, server;

void give_up(const char *why)
{
    (void)fprintf(stderr, "%s\n", why);
    exit(1);
}

static int must(int code)
{
    if (code < 0)
        give_up(vbl_last_error());
    return code;
}

static void fill(uint64_t message[SIZE / 8], uint64_t number)
{
    for (uint64_t i = 0; i < SIZE / 8; i++)
        message[i] = (number * SIZE + i) * 0x9e3779b97f4a7c15U;
}

static void send_one(struct end *end, int flags)
{
    uint64_t message[SIZE / 8];
    fill(message, end->sent++);
    must(vbl_send(end->conn, message, SIZE, flags));
}

/* One wait, which must bring just so many messages. */
static void receive(struct end *end, int count)
{
    struct vbl_event events[EVENTS];
    if (must(vbl_wait(end->loop, events, EVENTS, 0)) != count)
        give_up("a wait did not bring the messages that had been sent");
    for (int i = 0; i < count; i++) {
        uint64_t message[SIZE / 8];
        fill(message, end->received++);
        if (events[i].type != VBL_MESSAGE || events[i].size != SIZE ||
            memcmp(events[i].data, message, SIZE) != 0)
            give_up("a message differs from what was sent");
    }
}

/* ---- Workloads ---- */

/* Half a round trip takes a microsecond. */
static void ping_pong(int messages)
{
    for (int i = 0; i < messages; i++) {
        send_one(i % 2 ? &server : &client, 0);
        clock_ns += 1000;
        receive(i % 2 ? &client : &server, 1);
    }
}

/* Ten million messages a second. */
static void flow(int messages, int flags)
{
    for (int i = 1; i <= messages; i++) {
        send_one(&client, i % BURST ? flags : 0);
        clock_ns += 100;
        if (i % BURST == 0)
            receive(&server, BURST);
        if (i % SENDERS_RUN == 0)
            receive(&client, 0);
    }
}

static void stream(int messages)
{
    flow(messages, 0);
}

static void batched(int messages)
{
    flow(messages, VBL_MORE);
}

/* ---- Setting up ---- */

static void take_events(struct end *end)
{
    struct vbl_event events[EVENTS];
    int count = must(vbl_wait(end->loop, events, EVENTS, 0));
    for (int i = 0; i < count; i++) {
        if (events[i].type == VBL_REQUEST)
            must(vbl_accept(end->conn = events[i].conn, NULL, 0));
        end->connected |= events[i].type == VBL_CONNECTED;
        end->received += events[i].type == VBL_MESSAGE;
    }
}

static void settle(void)
{
    for (int i = 0; i < 20; i++) {
        take_events(&client);
        take_events(&server);
    }
}

static void connect_ends(void)
{
    vbl_listener *listener;
    must(vbl_loop_open(&server.loop, NULL));
    must(vbl_loop_open(&client.loop, NULL));
    must(vbl_listen(server.loop, ADDRESS, NULL, &listener));
    must(vbl_dial(client.loop, ADDRESS, NULL, &client.conn));
    settle();
    if (!client.connected || !server.connected)
        give_up("the ends did not connect");
}

/* A sender gets all the credit that there is by running out of it once. */
static void earn_credit(void)
{
    for (int i = 0; i < SENDERS_RUN; i++)
        send_one(&client, 0);
    settle();
}

static void check_path(const struct end *end)
{
    struct vbl_conn_info info = VBL_INIT(info);
    must(vbl_conn_info(end->conn, &info));
    if (info.path != VBL_RDMA || info.epoch != 1 || strcmp(info.device, "null0") != 0)
        give_up("the path is not the card");
}

/* Callgrind finds it by its name. */
__attribute__((noinline, used)) void measure(void (*workload)(int))
{
    workload(MESSAGES);
    __asm__ volatile(""); /* no tail call */
}

int main(int argc, char **argv)
{
    const char *name = argc == 2 ? argv[1] : "";
    void (*workload)(int) = !strcmp(name, "ping-pong") ? ping_pong
                            : !strcmp(name, "stream")  ? stream
                            : !strcmp(name, "batched") ? batched
                                                       : NULL;
    if (!workload)
        give_up("usage: counts ping-pong|stream|batched");
    clearenv();
    connect_ends();
    if (workload != ping_pong)
        earn_credit();
    workload(WARM_UP);

    uint64_t began = clock_ns;
    tally = (struct tally){0};
    measure(workload);
    printf("%d %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 "\n", MESSAGES,
           (clock_ns - began) / 1000, tally.doorbells, tally.send_completions, tally.clock_reads,
           tally.epoll_calls);
    check_path(&client);
    check_path(&server);
    return 0;
}
