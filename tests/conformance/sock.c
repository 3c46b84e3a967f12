/* The blocking layer. */
#include "rig.h"

#include <signal.h>
#include <sys/wait.h>

static vbl_sock *dial_sock(const struct vbl_options *options)
{
    vbl_sock *sock;
    struct vbl_options full = for_target(options);
    full.paths = target.path; /* so that it cannot start on TCP */
    OK(vbl_sock_dial(&sock, server.address, &full));
    EQUAL(info_of(vbl_sock_conn(sock)).path, target.path);
    return sock;
}

static void receive(vbl_sock *sock, size_t seed, size_t size)
{
    struct vbl_event message;
    EQUAL(vbl_sock_recv(sock, &message.data, &message.size, -1), 1);
    check_bytes(&message, seed, size);
}

static void stop(pid_t peer)
{
    EQUAL(kill(peer, SIGSTOP), 0);
    EQUAL(waitpid(peer, NULL, WUNTRACED), peer);
}

TEST(sock_sends_receives_and_ends)
{
    const void *data;
    size_t size;
    spawn_echo_server(NULL);
    vbl_sock *sock = dial_sock(NULL);
    for (size = 0; size < SCALED(20 * MIB, 2 * MIB); size = size * 10 + 1) {
        OK(vbl_sock_send(sock, bytes(size, size), size, -1));
        receive(sock, size, size);
    }
    OK(vbl_shutdown(vbl_sock_conn(sock)));
    FAILS(vbl_sock_send(sock, "x", 1, -1), EPIPE);
    EQUAL(vbl_sock_recv(sock, &data, &size, -1), 0);
    EQUAL(vbl_sock_recv(sock, &data, &size, -1), 0);
    EQUAL(vbl_sock_close(sock), 0);
}

TEST(sock_keeps_replies_that_come_while_it_sends)
{
    spawn_echo_server(NULL);
    vbl_sock *sock = dial_sock(OPTIONS(.send_queue = 20000));
    for (size_t i = 0; i < 100; i++)
        OK(vbl_sock_send(sock, bytes(i, 9000), 9000, -1));
    for (size_t i = 0; i < 100; i++)
        receive(sock, i, 9000);
    EQUAL(vbl_sock_close(sock), 0);
}

TEST(sock_can_send_what_it_was_lent)
{
    const void *data;
    size_t size;
    spawn_echo_server(NULL);
    vbl_sock *sock = dial_sock(OPTIONS(.send_queue = 1));
    OK(vbl_sock_send(sock, bytes(1, 200000), 200000, -1));
    for (int i = 0; i < 5; i++) {
        EQUAL(vbl_sock_recv(sock, &data, &size, -1), 1);
        OK(vbl_sock_send(sock, data, size, -1));
    }
    receive(sock, 1, 200000);
    EQUAL(vbl_sock_close(sock), 0);
}

TEST(sock_survives_timeouts)
{
    const void *data;
    size_t size, sent = 0;
    pid_t peer = spawn_echo_server(OPTIONS(.window = 64 * KIB));
    vbl_sock *sock = dial_sock(OPTIONS(.send_queue = 128 * KIB));
    int64_t began = now_ms();
    FAILS(vbl_sock_recv(sock, &data, &size, 50), ETIMEDOUT);
    CHECK(now_ms() - began >= 50);
    FAILS(vbl_sock_recv(sock, &data, &size, 0), ETIMEDOUT);

    stop(peer);
    int result;
    while ((result = vbl_sock_send(sock, bytes(sent, 50000), 50000, 30)) == 0)
        AT_MOST(++sent, 3);
    EQUAL(result, -ETIMEDOUT);
    EQUAL(kill(peer, SIGCONT), 0);
    OK(vbl_sock_send(sock, bytes(99, 10), 10, -1));
    for (size_t i = 0; i < sent; i++)
        receive(sock, i, 50000);
    receive(sock, 99, 10);
    EQUAL(vbl_sock_close(sock), 0);
}

TEST(sock_close_reports_unknown_delivery)
{
    pid_t peer = spawn_echo_server(NULL);
    vbl_sock *sock = dial_sock(OPTIONS(.linger_ms = 100));
    stop(peer);
    OK(vbl_sock_send(sock, "x", 1, -1));
    FAILS(vbl_sock_close(sock), ETIMEDOUT);
}

TEST(sock_reports_a_lost_peer)
{
    const void *data;
    size_t size;
    pid_t peer = spawn_echo_server(NULL);
    vbl_sock *sock = dial_sock(NULL);
    EQUAL(kill(peer, SIGKILL), 0);
    FAILS(vbl_sock_recv(sock, &data, &size, -1), ECONNRESET);
    FAILS(vbl_sock_close(sock), ECONNRESET);
}

static void read_and_stay_away(void)
{
    vbl_sock *sock = dial_sock(NULL);
    receive(sock, 1, 100);
    pause();
}

TEST(sock_acknowledges_what_it_has_read)
{
    spawn_client(read_and_stay_away, OPTIONS(.linger_ms = SCALED(300, 1000)));
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    SEND(&server, 1, 100);
    OK(vbl_shutdown(server.conn));
    UNTIL(!vbl_queued(server.conn));
    vbl_close(server.conn);
    CLOSED(&server, 0);
}

TEST(sock_dial_returns_the_dials_error)
{
    vbl_sock *sock;
    listen_at(dead_address(), NULL);
    FAILS(vbl_sock_dial(&sock, server.address, OPTIONS(.timeout_ms = 100)), ETIMEDOUT);
    vbl_listener_close(server.listener);
    FAILS(vbl_sock_dial(&sock, server.address, NULL), ECONNREFUSED);
    FAILS(vbl_sock_dial(&sock, "nonsense", NULL), EINVAL);
}

static void send_and_vanish(void)
{
    vbl_sock *sock = dial_sock(NULL);
    OK(vbl_sock_send(sock, bytes(1, 6 * MIB), 6 * MIB, -1));
    pause(); /* its loop never runs again */
}

TEST(sock_send_returns_once_the_message_has_left)
{
    spawn_client(send_and_vanish, NULL);
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    RECEIVE(&server, 1, 6 * MIB);
}
