/* What is XRC's own: queue pairs that connections and processes share. */
#include "rig.h"

#include <signal.h>
#include <sys/wait.h>

#define NO_RESUME OPTIONS(.resume_ms = VBL_OFF)

static char addresses[2][VBL_ADDRESS_MAX];

static pid_t spawn_server(int number)
{
    pid_t child = spawn_echo_server(NULL);
    memcpy(addresses[number], server.address, sizeof server.address);
    return child;
}

static vbl_conn *connect_to(int number)
{
    dial_to(addresses[number], NULL);
    await_connected(VBL_RDMA);
    exchange(20000);
    return client.conn;
}

/* Only the simulation counts those of other processes, and targets, which are the kernel's. */
static void await_queue_pairs(int count)
{
    if (is_simulated())
        UNTIL(kernel_queue_pairs() == count);
}

/* Together they have more to send than the initiator's queue holds. */
TEST_ON(ON_XRC, xrc_dials_queue_behind_one_physical_connect)
{
    vbl_conn *conns[20];
    listen_with(NULL);
    server.handler = echo;
    for (size_t i = 0; i < COUNT(conns); i++) {
        dial_with(OPTIONS(.user = &conns[i]));
        conns[i] = client.conn;
    }
    for (size_t i = 0; i < COUNT(conns); i++)
        await_path(EXPECT(&client, VBL_CONNECTED)->conn, VBL_RDMA);
    await_queue_pairs(4);
    for (size_t i = 0; i < COUNT(conns); i++)
        OK(vbl_send(conns[i], bytes(i, MIB), MIB, 0));
    for (size_t i = 0; i < COUNT(conns); i++) {
        struct vbl_event *reply = EXPECT(&client, VBL_MESSAGE);
        check_bytes(reply, (size_t)((vbl_conn **)reply->user - conns), MIB);
    }
    for (size_t i = 0; i < COUNT(conns); i++) {
        await_queue_pairs(4);
        client.conn = conns[i];
        hang_up();
    }
    await_queue_pairs(0);
}

TEST_ON(ON_XRC, xrc_target_outlives_the_connection_that_made_it)
{
    spawn_server(0);
    spawn_server(1);
    vbl_conn *first = connect_to(0), *second = connect_to(1);
    await_queue_pairs(6);
    client.conn = first;
    hang_up();
    await_queue_pairs(4);
    client.conn = second;
    exchange(MIB);
    EQUAL(info_of(second).epoch, 1);
}

TEST_ON(ON_XRC, xrc_killed_process_costs_the_others_no_data)
{
    paths_may_fail = true;
    pid_t victim = spawn_server(0);
    spawn_server(1);
    vbl_conn *doomed = connect_to(0), *other = connect_to(1);
    EQUAL(kill(victim, SIGKILL), 0);
    EQUAL(waitpid(victim, NULL, 0), victim);
    for (size_t i = 0; i < 20; i++)
        OK(vbl_send(i == 1 ? doomed : other, bytes(i, 9000), 9000, 0));
    for (size_t i = 0, closed = 0; i < 20 || !closed;) {
        UNTIL(client.first);
        if (client.first->event.conn == doomed) {
            CLOSED(&client, -ECONNRESET);
            closed++;
        } else {
            RECEIVE(&client, i, 9000);
            i += i ? 1 : 2;
        }
    }
    EQUAL(info_of(other).epoch, 2); /* it did share the initiator that failed */
}

/* Either end may be the one that has resuming off, and the dials may come at once or in turn. */
TEST_ON(ON_XRC, xrc_killed_process_ends_no_other_connection_that_cannot_resume)
{
    char resuming[VBL_ADDRESS_MAX];
    paths_may_fail = true;
    spawn_echo_server(NULL);
    memcpy(resuming, server.address, sizeof resuming);
    spawn_echo_server(NO_RESUME);
    memcpy(addresses[1], server.address, sizeof server.address);
    pid_t victim = spawn_server(0);
    vbl_conn *conns[4];
    dial_to(addresses[1], NULL);
    conns[0] = client.conn;
    dial_to(addresses[0], NULL);
    vbl_conn *doomed = client.conn;
    EXPECT(&client, VBL_CONNECTED);
    EXPECT(&client, VBL_CONNECTED);
    conns[1] = connect_to(1);
    for (size_t i = 2; i < COUNT(conns); i++) {
        dial_to(i == 2 ? resuming : addresses[1], NO_RESUME);
        await_connected(VBL_RDMA);
        conns[i] = client.conn;
    }
    EQUAL(kill(victim, SIGKILL), 0);
    EQUAL(waitpid(victim, NULL, 0), victim);
    OK(vbl_send(doomed, "x", 1, 0));
    CHECK(EXPECT(&client, VBL_CLOSED)->conn == doomed);
    for (size_t i = 0; i < COUNT(conns); i++) {
        client.conn = conns[i];
        exchange(20000);
    }
}

/* The rig would see the other connection lose its path. */
TEST_ON(ON_XRC, xrc_loop_that_closes_under_traffic_disturbs_nobody)
{
    spawn_server(0);
    vbl_conn *other = connect_to(0);
    connect_with(NULL, NULL);
    SEND(&client, 1, 3000);
    finish(&server);
    CLOSED(&client, -ECONNRESET);
    client.conn = other;
    exchange(MIB);
}

TEST_ON(ON_XRC, xrc_dial_does_not_wait_behind_a_stopped_process)
{
    pid_t stopped = spawn_server(0);
    spawn_server(1);
    EQUAL(kill(stopped, SIGSTOP), 0);
    EQUAL(waitpid(stopped, NULL, WUNTRACED), stopped);
    dial_to(addresses[0], OPTIONS(.timeout_ms = 60000));
    vbl_conn *waiting = client.conn;
    run_for(50);
    dial_to(addresses[1], NULL);
    UNTIL(strstr(info_of(client.conn).stage, "shared") || client.first);
    await_connected(VBL_RDMA);
    EQUAL(kill(stopped, SIGCONT), 0);
    client.conn = waiting;
    await_connected(VBL_RDMA);
    exchange(100000);
}

TEST_ON(ON_XRC, xrc_other_user_has_a_domain_of_their_own)
{
    spawn_server(0);
    if (setuid(65534) != 0)
        skip("only root can change user");
    spawn_server(1);
    vbl_conn *first = connect_to(0);
    connect_to(1);
    connect_to(1);
    await_queue_pairs(8);
    client.conn = first;
    exchange(100000);
    EQUAL(info_of(first).epoch, 1);
}

TEST_ON(ON_XRC, xrc_and_rc_tell_each_other_apart)
{
    static const char *const schemes[] = {"rdma://", "rdma-xrc://"};
    for (int i = 0; i < 2; i++) {
        listen_at(text("%s%s:0", schemes[i], host), NULL);
        dial_to(text("%s%s:%d", schemes[!i], host, listener_info().port), NULL);
        CLOSED(&client, -EPROTO);
        MENTIONS(info_of(client.conn).error, text("it takes %s", schemes[i]));
    }
    QUIET(&server);
}

TEST_ON(ON_XRC, xrc_is_never_chosen_unasked)
{
    const struct vbl_options *no_shm = OPTIONS(.paths = VBL_RDMA | VBL_TCP);
    listen_at(text("%s:0", host), no_shm);
    server.handler = echo;
    dial_with(no_shm);
    UNTIL(info_of(client.conn).path == VBL_RDMA);
    SAME_TEXT(info_of(client.conn).manager, "rdma-cm");
}

TEST_ON(ON_RDMA &UNKEYED, xrc_is_refused_by_a_device_without_it)
{
    if (!in_lab || is_simulated())
        skip("it needs the lab's devices");
    listen_with(NULL);
    for (int i = 0; i < 2; i++) {
        const char *address = text("rdma-xrc://%s:0", i ? host : "0.0.0.0");
        FAILS(vbl_listen(server.loop, address, NULL, &client.listener), ENOTSUP);
        MENTIONS(vbl_last_error(), "does not support XRC (use rdma://");
    }
    dial_to(text("rdma-xrc://%s:%d", host, listener_info().port), NULL);
    CLOSED(&client, -ENOTSUP);
    MENTIONS(info_of(client.conn).error,
             text("%s does not support XRC", info_of(client.conn).device));
    QUIET(&server);
    EQUAL(kernel_queue_pairs(), 0);
}
