/* Ending loses nothing and leaves nothing behind. */
#include "rig.h"

#include <sys/prctl.h>
#include <sys/wait.h>

enum { LAST_SIZE = 70000 };

static void send_then_exit(bool blocking)
{
    struct vbl_options full = for_target(OPTIONS(.paths = target.path)), *options = &full;
    if (blocking) {
        vbl_sock *sock;
        OK(vbl_sock_dial(&sock, server.address, options));
        OK(vbl_sock_send(sock, bytes(1, LAST_SIZE), LAST_SIZE, -1));
        OK(vbl_sock_close(sock));
    } else {
        dial_with(options);
        SEND(&client, 1, LAST_SIZE);
        vbl_close(client.conn);
        vbl_loop_close(client.loop);
    }
    _exit(0);
}

static int senders(void)
{
    return SCALED(300, 12);
}

static void run_senders(void)
{
    for (int i = 0, status = -1; i < senders(); i++) {
        if (fork() == 0)
            send_then_exit(i % 2);
        CHECK(wait(&status) > 0 && status == 0);
    }
}

static bool accept_all(struct end *end, struct vbl_event *event)
{
    return (event->type == VBL_REQUEST || event->type == VBL_CONNECTED) && echo(end, event);
}

TEST(teardown_send_then_exit_loses_nothing)
{
    pid_t child = spawn_client(run_senders, NULL);
    server.handler = accept_all;
    for (int received = 0, closed = 0; closed < senders();) {
        UNTIL(server.first);
        if (server.first->event.type == VBL_MESSAGE) {
            RECEIVE(&server, 1, LAST_SIZE);
            EQUAL(info_of(server.taken->event.conn).path, target.path);
            received++;
        } else {
            CLOSED(&server, 0);
            vbl_close(server.taken->event.conn);
            CHECK(++closed <= received);
        }
    }
    await_exit(child);
}

struct holdings {
    int descriptors;
    int64_t heap, mapped;
    uint64_t pinned;
};

static bool holds_nothing(struct end *end)
{
    turn(end, 0);
    return totals_of(end).connections + totals_of(end).queue_pairs == 0;
}

static struct holdings at_rest(void)
{
    UNTIL(holds_nothing(&client) && holds_nothing(&server) && !has_other_threads());
    QUIET(&client);
    UNTIL(kernel_queue_pairs() == 0);
    return (struct holdings){open_descriptors(), heap_bytes(), mapped_bytes(),
                             totals_of(&client).pinned_bytes + totals_of(&server).pinned_bytes};
}

void check_nothing_stays_after(void (*cycle)(int number), int count)
{
    /* In a long run, the kernel might make a huge page of a few that a thread's stack has used. */
    if (!is_simulated())
        CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
    listen_with(NULL);
    for (int i = 0; i <= count / 20; i++) /* caches fill */
        cycle(i);
    struct holdings before = at_rest();
    for (int i = 1; i <= count; i++) {
        note("cycle %d", i);
        cycle(i);
    }
    struct holdings after = at_rest();
    EQUAL(after.descriptors, before.descriptors);
    AT_MOST(after.pinned, before.pinned);
    /* The allocator caches small blocks, and a pool's pages become resident with use. */
    AT_MOST(after.heap - before.heap, 24 * KIB);
    AT_MOST(after.mapped - before.mapped, 256 * KIB);
}

static void close_in_order(int number)
{
    dial_with(NULL);
    establish();
    exchange(100);
    /* XRC has an initiator and a target each way. */
    if (number == 0 && target.path == VBL_RDMA)
        UNTIL(kernel_queue_pairs() == (target.bit == ON_XRC ? 4 : 2));
    hang_up();
}

TEST(teardown_cycles_leave_nothing_behind)
{
    check_nothing_stays_after(close_in_order, target.path == VBL_RDMA ? 1000 : 10000);
}

static void abort_with_data_in_flight(int number)
{
    struct end *quitter = number % 2 ? &server : &client, *other = number % 2 ? &client : &server;
    dial_with(NULL);
    establish();
    exchange(100);
    SEND(other, 1, 10000);
    vbl_abort(quitter->conn);
    CLOSED(quitter, -ECANCELED);
    CLOSED(other, -ECONNRESET);
    vbl_close(other->conn);
}

TEST(memory_stays_flat_over_reconnects)
{
    check_nothing_stays_after(abort_with_data_in_flight, SCALED(2000, 100));
}
