/* No wake-up is lost, and none is spurious. */
#include "rig.h"

#include <sys/epoll.h>

static void ping_pong_in_epoll(unsigned trigger)
{
    spawn_echo_server(NULL);
    dial_with(NULL);
    await_connected(target.path);
    int poller = epoll_create1(0);
    struct epoll_event ready = {.events = EPOLLIN | trigger};
    EQUAL(epoll_ctl(poller, EPOLL_CTL_ADD, vbl_loop_fd(client.loop), &ready), 0);
    for (size_t i = 0; i < SCALED(3000U, 100U); i++) {
        size_t size = i % 4 ? 64 : 300000;
        note("round %zu", i);
        OK(vbl_send(client.conn, bytes(i, size), size, i % 3 ? 0 : VBL_MORE));
        while (!client.first) {
            EQUAL(TEMP_FAILURE_RETRY(epoll_wait(poller, &ready, 1, 20000)), 1);
            while (turn(&client, 0) > 0 && trigger == EPOLLET)
                continue;
        }
        RECEIVE(&client, i, size);
    }
}

TEST(wakeups_reach_level_triggered_epoll)
{
    ping_pong_in_epoll(0);
}

TEST(wakeups_reach_edge_triggered_epoll)
{
    ping_pong_in_epoll(EPOLLET);
}

/* Without the spin, every round trip races both ends' going to sleep. */
TEST(wakeups_reach_a_sleeping_wait)
{
    setenv("VERBLINE_SPIN_US", "0", 1);
    spawn_echo_server(NULL);
    dial_with(NULL);
    await_connected(target.path);
    exchange(10);
    finish(&client);

    vbl_sock *sock;
    struct vbl_options options = for_target(OPTIONS(.paths = target.path));
    OK(vbl_sock_dial(&sock, server.address, &options));
    for (size_t i = 0; i < SCALED(10000U, 500U); i++) {
        struct vbl_event reply;
        OK(vbl_sock_send(sock, bytes(i, 64), 64, 20000));
        EQUAL(vbl_sock_recv(sock, &reply.data, &reply.size, 20000), 1);
        check_bytes(&reply, i, 64);
    }
    OK(vbl_sock_close(sock));
}

/* In thousandths of a core. */
static int64_t idle_share(bool embedded)
{
    const int ms = SCALED(500, 1500);
    int64_t before = begin_cpu_count();
    if (embedded)
        run_for(ms);
    else
        EQUAL(turn(&client, ms), 0);
    return (cpu_us() - before) / ms;
}

TEST(wakeups_leave_an_idle_loop_asleep)
{
    connect_with(NULL, NULL);
    exchange(100000);
    run_for(300);
    AT_MOST(idle_share(false), 9);
    AT_MOST(idle_share(true), 9);
    exchange(100);
}
