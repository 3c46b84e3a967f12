/* Listeners, and answering requests. */
#include "rig.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

static const char *own_ipv6(void)
{
    if (target.path == VBL_RDMA && !in_lab)
        skip("the device's IPv6 address is unknown");
    if (access("/proc/net/if_inet6", F_OK) != 0)
        skip("this machine has no IPv6");
    return in_lab ? "[2001:db8::1]" : "[::1]";
}

static void reach_at(const char *ip)
{
    dial_to(address_of(ip, listener_info().port), NULL);
    establish();
    exchange(20000);
    hang_up();
}

TEST(listener_reports_what_it_bound)
{
    listen_with(NULL);
    struct vbl_listener_info info = listener_info();
    CHECK(info.paths & target.path);
    EQUAL(info.why_not_shm[0] == 0, (info.paths & VBL_SHM) != 0);
    EQUAL(info.why_not_rdma[0] == 0, (info.paths & VBL_RDMA) != 0);
    EQUAL(info.rdma_port != 0, (info.paths & VBL_RDMA) != 0);
    EQUAL(info.port == 0, target.bit == ON_SHM);
    if (target.scheme[0])
        EQUAL(info.paths, target.path);
    if (info.port)
        SAME_TEXT(info.address, address_of(host, info.port));
}

TEST_ON(ON_IP, listen_on_ipv6)
{
    listen_at(address_of(own_ipv6(), 0), NULL);
    MENTIONS(server.address, own_ipv6());
    reach_at(own_ipv6());
}

TEST_ON(ON_IP, listen_on_every_ipv4_address)
{
    listen_at(address_of("0.0.0.0", 0), NULL);
    reach_at(host);
    dial_to(address_of(own_ipv6(), listener_info().port), NULL);
    CLOSED(&client, -ECONNREFUSED);
}

TEST_ON(ON_IP, listen_on_every_address)
{
    static const char *const wildcards[] = {"[::]", "*", ""};
    for (size_t i = 0; i < COUNT(wildcards); i++) {
        note("\"%s\"", wildcards[i]);
        listen_at(address_of(wildcards[i], 0), NULL);
        reach_at(host);
        reach_at(own_ipv6());
    }
}

TEST_ON(ON_TCP | ON_BEST_SHM, listen_and_dial_by_name)
{
    listen_at(address_of("localhost", 0), NULL);
    reach_at("localhost");
}

TEST(address_is_taken_until_the_listener_closes)
{
    vbl_listener *second;
    listen_at(dead_address(), NULL);
    dial_with(NULL);
    establish();
    FAILS(vbl_listen(server.loop, server.address, NULL, &second), EADDRINUSE);
    hang_up();
    vbl_listener_close(server.listener);
    struct vbl_options options = for_target(NULL);
    UNTIL(vbl_listen(server.loop, server.address, &options, &server.listener) == 0);
    dial_with(NULL);
    establish();
}

TEST(closed_listener_leaves_its_requests_alive)
{
    listen_with(NULL);
    dial_with(NULL);
    server.conn = EXPECT(&server, VBL_REQUEST)->conn;
    vbl_listener_close(server.listener);
    OK(vbl_accept(server.conn, NULL, 0));
    await_connected(target.path);
    exchange(100);
    dial_with(NULL);
    CLOSED(&client, -ECONNREFUSED);
}

TEST(closed_listener_leaves_its_connections_alive)
{
    connect_with(NULL, NULL);
    vbl_listener_close(server.listener);
    exchange(100000);
    hang_up();
}

TEST_ON(ON_TCP_PORT, backlog_reaches_the_kernel)
{
    listen_with(OPTIONS(.backlog = 37));
    int found = 0;
    for (int fd = 3; fd < 100; fd++) {
        struct tcp_info info;
        socklen_t size = sizeof info;
        if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
            info.tcpi_state == TCP_LISTEN)
            found += info.tcpi_sacked == 37; /* where a listening socket reports its backlog */
    }
    EQUAL(found, 1);
}

/* Around what RDMA-CM's own private data holds. */
static const size_t data_sizes[] = {0, 1, 56, 57, 197, 256, VBL_DATA_MAX};

TEST(request_and_accept_carry_data)
{
    listen_with(NULL);
    for (size_t i = 0; i < COUNT(data_sizes); i++) {
        size_t size = data_sizes[i];
        char data[VBL_DATA_MAX];
        note("%zu bytes", size);
        dial_with(OPTIONS(.data = memcpy(data, bytes(1, size), size), .data_size = size));
        memset(data, 0, size);
        struct vbl_event *request = EXPECT(&server, VBL_REQUEST);
        check_bytes(request, 1, size);
        server.conn = request->conn;
        OK(vbl_accept(server.conn, memcpy(data, bytes(2, size), size), size));
        memset(data, 0, size);
        check_bytes(EXPECT(&client, VBL_CONNECTED), 2, size);
        EXPECT(&server, VBL_CONNECTED);
        await_path(client.conn, target.path);
        hang_up();
    }
}

TEST(reject_carries_data)
{
    listen_with(NULL);
    for (size_t i = 0; i < COUNT(data_sizes); i++) {
        note("%zu bytes", data_sizes[i]);
        dial_with(NULL);
        OK(vbl_reject(EXPECT(&server, VBL_REQUEST)->conn, bytes(3, data_sizes[i]), data_sizes[i]));
        CLOSED(&client, -EACCES);
        check_bytes(&client.taken->event, 3, data_sizes[i]);
        MENTIONS(info_of(client.conn).error, "reject");
        vbl_close(client.conn);
        CLOSED(&server, -ECANCELED);
    }
    turn(&server, 0);
    EQUAL(totals_of(&server).connections, 0);
}

TEST(too_much_answer_data_leaves_the_request_open)
{
    listen_with(NULL);
    dial_with(NULL);
    server.conn = EXPECT(&server, VBL_REQUEST)->conn;
    CHECK(vbl_accept(server.conn, bytes(0, VBL_DATA_MAX + 1), VBL_DATA_MAX + 1) < 0);
    CHECK(vbl_reject(server.conn, bytes(0, VBL_DATA_MAX + 1), VBL_DATA_MAX + 1) < 0);
    OK(vbl_accept(server.conn, NULL, 0));
    await_connected(target.path);
    CHECK(vbl_accept(server.conn, NULL, 0) < 0);
    CHECK(vbl_reject(client.conn, NULL, 0) < 0);
    exchange(10);
}

TEST(request_shows_who_dialled)
{
    listen_with(OPTIONS(.user = &server));
    dial_with(OPTIONS(.node = "caller"));
    struct vbl_event *request = EXPECT(&server, VBL_REQUEST);
    struct vbl_conn_info info = info_of(request->conn);
    CHECK(request->user == &server);
    SAME_TEXT(info.peer_node, "caller");
    CHECK(info.local[0] && info.remote[0]);
    if (target.bit & ON_IP) {
        MENTIONS(info.local, text("%s:%d", host, listener_info().port));
        MENTIONS(info.remote, host);
        CHECK(strcmp(info.local, info.remote) != 0);
    }
    EQUAL(info.device[0] != 0, (target.bit & ON_NAMED_RDMA) != 0);
}

TEST(request_may_be_answered_later)
{
    listen_with(NULL);
    dial_with(NULL);
    server.conn = EXPECT(&server, VBL_REQUEST)->conn;
    FAILS(vbl_send(server.conn, "x", 1, 0), ENOTCONN);
    run_for(300);
    QUIET(&client);
    OK(vbl_accept(server.conn, NULL, 0));
    SEND(&server, 1, 50000);
    await_connected(target.path);
    RECEIVE(&client, 1, 50000);
}

TEST(unanswered_request_times_out)
{
    listen_with(OPTIONS(.timeout_ms = hurry(SCALED(500, 2000))));
    dial_with(OPTIONS(.timeout_ms = 60000));
    server.conn = EXPECT(&server, VBL_REQUEST)->conn;
    end_hurry();
    CLOSED(&server, -ETIMEDOUT);
    CHECK(vbl_accept(server.conn, NULL, 0) < 0);
    CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
}

TEST(closing_a_request_turns_the_dialler_away)
{
    listen_with(NULL);
    dial_with(OPTIONS(.timeout_ms = 60000));
    vbl_close(EXPECT(&server, VBL_REQUEST)->conn);
    CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
    EXPECT(&server, VBL_CLOSED);
}

TEST(unanswered_requests_are_capped)
{
    vbl_conn *requests[2];
    listen_with(OPTIONS(.max_pending = 2, .timeout_ms = 60000));
    for (int i = 0; i < 2; i++) {
        dial_with(OPTIONS(.timeout_ms = 60000));
        requests[i] = EXPECT(&server, VBL_REQUEST)->conn;
    }
    dial_with(NULL);
    CLOSED(&client, -EBUSY);
    QUIET(&server);
    CHECK(totals_of(&server).handshake_errors > 0);

    for (int i = 0; i < 2; i++) {
        OK(vbl_reject(requests[i], NULL, 0));
        CLOSED(&client, -EACCES);
        CLOSED(&server, -ECANCELED);
    }
    dial_with(NULL);
    establish();
}
