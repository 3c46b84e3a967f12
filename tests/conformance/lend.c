/* Messages that are lent where they lie. */
#include "rig.h"

#include <signal.h>

#define ON_MAPPED ((ON_SHM | ON_BEST_SHM) & UNKEYED)

enum { SIZE = 100000 };

static char *memory;
static vbl_region *region;

static void allocate(struct end *end, size_t size)
{
    OK(vbl_region_alloc(end->loop, size, 0, (void **)&memory, &region));
    memcpy(memory, bytes(1, size), size);
}

static void connect_to_lend(size_t size)
{
    connect_with(OPTIONS(.lend = true), OPTIONS(.lend = true));
    allocate(&client, size);
}

TEST_ON(ON_MAPPED, lend_shows_the_senders_own_memory)
{
    connect_to_lend(8 * MIB);
    for (size_t size = 16 * KIB; size < 8 * MIB; size *= 20) {
        uint64_t before = counters_of(client.conn).lent_bytes;
        OK(vbl_send(client.conn, memory + 1, size, VBL_BORROW));
        const struct vbl_event *event = receive_and_leave(&server);
        CHECK(event->size == size && !memcmp(event->data, memory + 1, size));
        memory[1]++;
        CHECK(*(const char *)event->data == memory[1]);
        QUIET(&client);
        FAILS(vbl_region_close(region), EBUSY);
        server.stopped = false;
        CHECK(EXPECT(&client, VBL_SENT)->data == memory + 1);
        EQUAL(counters_of(client.conn).lent_bytes - before, size);
    }
    OK(vbl_region_close(region));
    hang_up();
}

TEST(lend_needs_both_ends_and_a_shared_region)
{
    for (int way = 0; way < 5; way++) {
        note("way %d", way);
        connect_with(OPTIONS(.lend = way != 1), OPTIONS(.lend = way != 2));
        allocate(&client, SIZE);
        size_t size = way == 3 ? 16 * KIB - 1 : SIZE;
        OK(vbl_send(client.conn, way == 4 ? bytes(1, size) : memory, size, VBL_BORROW));
        RECEIVE(&server, 1, size);
        EXPECT(&client, VBL_SENT);
        bool lends = !way && target.path == VBL_SHM && !suite_encrypts;
        EQUAL(counters_of(client.conn).lent_bytes, lends ? size : 0);
        OK(vbl_region_close(region));
    }
}

static int sent;

static bool count_sent(struct end *end, struct vbl_event *event)
{
    (void)end;
    sent += event->type == VBL_SENT && !event->status;
    return event->type == VBL_SENT || event->type == VBL_WRITABLE;
}

/* There are more regions than the peer maps at a time. */
TEST_ON(ON_MAPPED, lend_keeps_the_order_of_messages)
{
    enum { REGIONS = 100, LENT = 20000 };
    connect_with(OPTIONS(.lend = true), OPTIONS(.lend = true));
    client.handler = count_sent;
    for (int paused = 0; paused < 2; paused++) {
        if (paused)
            OK(vbl_pause(server.conn, NULL));
        for (size_t i = 0; i < REGIONS; i++) {
            allocate(&client, LENT);
            memcpy(memory, bytes(i, LENT), LENT);
            OK(vbl_send(client.conn, memory, LENT, VBL_BORROW));
            SEND(&client, i, i);
        }
        run_for(20);
        vbl_unpause(server.conn);
        for (size_t i = 0; i < REGIONS; i++) {
            RECEIVE(&server, i, LENT);
            RECEIVE(&server, i, i);
        }
        UNTIL(sent == (paused + 1) * REGIONS);
    }
    CHECK(counters_of(client.conn).lent_bytes >= 2 * (size_t)64 * LENT);
}

TEST_ON(ON_MAPPED, lend_lasts_while_the_message_is_put_back)
{
    connect_to_lend(SIZE);
    OK(vbl_send(client.conn, memory, SIZE, VBL_BORROW));
    OK(vbl_pause(server.conn, receive_and_leave(&server)));
    server.stopped = false;
    QUIET(&client);
    vbl_unpause(server.conn);
    RECEIVE(&server, 1, SIZE);
    EQUAL(EXPECT(&client, VBL_SENT)->status, 0);
}

TEST_ON(ON_MAPPED, lend_outlasts_an_abort_at_either_end)
{
    for (int at_server = 0; at_server < 2; at_server++) {
        connect_to_lend(SIZE);
        OK(vbl_send(client.conn, memory, SIZE, VBL_BORROW));
        const struct vbl_event *event = receive_and_leave(&server);
        vbl_abort(at_server ? server.conn : client.conn);
        run_for(700);
        QUIET(&client);
        check_bytes(event, 1, SIZE);
        server.stopped = false;
        CHECK(EXPECT(&client, VBL_SENT)->data == memory);
        CLOSED(&client, at_server ? -ECONNRESET : -ECANCELED);
        EXPECT(&server, VBL_CLOSED);
        OK(vbl_region_close(region));
    }
}

TEST_ON(ON_MAPPED, lend_is_copied_for_a_paused_reader_when_the_sender_closes)
{
    connect_to_lend(SIZE);
    OK(vbl_pause(server.conn, NULL));
    OK(vbl_send(client.conn, memory, SIZE, VBL_BORROW));
    vbl_close(client.conn);
    EQUAL(EXPECT(&client, VBL_SENT)->status, 0);
    EQUAL(counters_of(client.conn).lent_bytes, SIZE);
    memset(memory, 0, SIZE);
    CLOSED(&client, 0);
    vbl_unpause(server.conn);
    RECEIVE(&server, 1, SIZE);
    CLOSED(&server, 0);
}

static void take(void)
{
    dial_with(OPTIONS(.lend = true));
    await_connected(VBL_SHM);
    while (!vbl_wait(client.loop, client.events, 1, -1) || client.events->type != VBL_MESSAGE)
        ;
}

static void take_and_stay_away(void)
{
    take();
    pause();
}

static void accept_and_lend(void)
{
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    allocate(&server, SIZE);
    OK(vbl_send(server.conn, memory, SIZE, VBL_BORROW));
    UNTIL(counters_of(server.conn).lent_bytes);
}

TEST_ON(ON_SHM &UNKEYED, lend_ends_when_the_receiver_dies)
{
    pid_t peer = spawn_client(take_and_stay_away, OPTIONS(.lend = true));
    accept_and_lend();
    QUIET(&server);
    EQUAL(kill(peer, SIGKILL), 0);
    CHECK(EXPECT(&server, VBL_SENT)->data == memory);
    CLOSED(&server, -ECONNRESET);
}

static int lifeline[2];

static void take_fork_and_die(void)
{
    close(lifeline[1]);
    take();
    if (!fork())
        _exit(read(lifeline[0], &(char){0}, 1) != 0);
    _exit(0);
}

TEST_ON(ON_SHM &UNKEYED, lend_is_not_held_by_the_child_of_a_dead_receiver)
{
    EQUAL(pipe(lifeline), 0);
    pid_t peer = spawn_client(take_fork_and_die, OPTIONS(.lend = true));
    accept_and_lend();
    await_exit(peer);
    vbl_abort(server.conn);
    CHECK(EXPECT(&server, VBL_SENT)->data == memory);
    EXPECT(&server, VBL_CLOSED);
    close(lifeline[1]);
}

TEST_ON(ON_MAPPED, lend_does_not_hold_up_the_loops_close)
{
    connect_to_lend(SIZE);
    OK(vbl_send(client.conn, memory, SIZE, VBL_BORROW));
    const struct vbl_event *event = receive_and_leave(&server);
    finish(&client);
    check_bytes(event, 1, SIZE);
}
