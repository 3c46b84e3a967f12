/* No wake-up is lost, and none is spurious. */
#include "rig.h"

#include <sys/epoll.h>
#include <sys/resource.h>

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

static long sleeps(void)
{
    struct rusage usage;
    EQUAL(getrusage(RUSAGE_THREAD, &usage), 0);
    return usage.ru_nvcsw;
}

/* Only keep-alives wake it. A guest is charged up to 3 ms for each wake-up while its host is busy,
 * so there the CPU time can only show that the loop does not spin. */
static void check_idle(bool embedded)
{
    const int ms = SCALED(500, 1500);
    int64_t cpu = begin_cpu_count(), slept = sleeps();
    if (embedded)
        run_for(ms);
    else
        EQUAL(turn(&client, ms), 0);
    AT_MOST(sleeps() - slept, 20);
    int64_t thousandths_of_a_core = (cpu_us() - cpu) / ms;
    AT_MOST(thousandths_of_a_core, SCALED(9, 100));
}

TEST(wakeups_leave_an_idle_loop_asleep)
{
    connect_with(NULL, NULL);
    exchange(100000);
    run_for(300);
    check_idle(false);
    check_idle(true);
    exchange(100);
}
