/* Stray clients and storms must not wedge a listener. */
#include "rig.h"

#include <sys/socket.h>

TEST_ON(ON_TCP_PORT | ON_OOB, handshake_strangers_are_dropped)
{
    static const char http[] = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n";
    char hello[4096];
    int port, spy = plain_listen(&port);
    dial_to(address_of(host, port), NULL);
    int overheard = plain_accept(spy);
    UNTIL(readable(overheard, 0));
    size_t hello_size = (size_t)recv(overheard, hello, sizeof hello, 0);
    vbl_abort(client.conn);
    CLOSED(&client, -ECANCELED);

    connect_with(NULL, OPTIONS(.timeout_ms = hurry(SCALED(1000, 3000))));
    end_hurry();
    int strangers[40];
    for (size_t i = 0; i < COUNT(strangers); i++) {
        int fd = strangers[i] = plain_dial(listener_info().port);
        if (i % 4 == 1)
            plain_send(fd, hello, (hello_size - 1) * i / COUNT(strangers));
        else if (i % 4 == 2)
            plain_send(fd, http, strlen(http));
        else if (i % 4 == 3)
            plain_send(fd, bytes(i, i * i * 50), i * i * 50);
        exchange(100);
    }
    hang_up();
    hurry(SCALED(1000, 3000));
    dial_with(NULL);
    establish();
    end_hurry();
    for (size_t i = 0; i < COUNT(strangers); i++)
        UNTIL(hung_up(strangers[i]));
    exchange(100);
    QUIET(&server);
    EQUAL(totals_of(&server).handshake_errors, COUNT(strangers));
}

TEST_ON(ON_TCP_PORT | ON_OOB, handshake_silent_crowd_cannot_lock_others_out)
{
    int strangers[60];
    listen_with(OPTIONS(.max_pending = 8, .timeout_ms = 600000));
    QUIET(&server);
    int before = open_descriptors();
    for (size_t i = 0; i < COUNT(strangers); i++)
        strangers[i] = plain_dial(listener_info().port);
    for (size_t i = 0; i < COUNT(strangers) - 8; i++)
        UNTIL(hung_up(strangers[i]));
    UNTIL(open_descriptors() - before <= (int)COUNT(strangers) + 8);
    dial_with(NULL);
    establish();
    exchange(100);
}

static int served, ended;

static bool ping_once(struct end *end, struct vbl_event *event)
{
    (void)end;
    served += event->type == VBL_MESSAGE;
    ended += event->type == VBL_CLOSED;
    if (event->type == VBL_MESSAGE || event->type == VBL_CLOSED)
        vbl_close(event->conn);
    return true;
}

/* Some are turned away or stay on TCP, but each gets an answer, and the listener recovers. */
TEST(handshake_storm_under_a_low_descriptor_limit)
{
    const int count = SCALED(1000, 100), at_once = SCALED(100, 50);
    limit_descriptors(spawn_echo_server(NULL), 40);
    limit_descriptors(0, 0);
    client.handler = ping_once;
    for (int i = 0; i < count; i++) {
        UNTIL(i - ended < at_once);
        dial_with(OPTIONS(.timeout_ms = 600000));
        SEND(&client, 1, 10);
    }
    UNTIL(ended == count);
    CHECK(served > 0);
    client.handler = NULL;
    QUIET(&client);
    /* The listener frees what they held a moment after they have closed. */
    for (int64_t deadline = patience();; run_for(20)) {
        CHECK(now_ms() < deadline);
        dial_with(NULL);
        UNTIL(client.first);
        if (client.first->event.type != VBL_CLOSED)
            break;
        CLOSED(&client, -EBUSY);
    }
    await_connected(target.path);
    exchange(100);
}

TEST_ON(ON_TCP, handshake_listener_without_descriptors_does_not_spin)
{
    listen_with(NULL);
    int stranger = plain_dial(listener_info().port), free_fd = dup(0);
    close(free_fd);
    limit_descriptors(0, (size_t)free_fd);
    int64_t before = begin_cpu_count();
    run_for(500);
    AT_MOST(cpu_us() - before, 25000);
    limit_descriptors(0, 0);
    close(stranger);
    dial_with(NULL);
    establish();
}
