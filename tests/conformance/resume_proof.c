/* A connection uses its whole window to resume, unless it has proof that the peer has gone. */
#include "proxy.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/socket.h>

#define PATIENT OPTIONS(.resume_ms = 600000)

TEST_ON(ON_TCP, resume_outlasts_a_proxy_that_is_away)
{
    isolate();
    connect_through_proxy(NULL, NULL);
    for (int ms = 100; ms <= 2500; ms *= 25) {
        SEND(&client, 1, 100);
        SEND(&server, 2, 100);
        stop_proxy_for(ms);
        RECEIVE(&server, 1, 100);
        RECEIVE(&client, 2, 100);
        exchange(100);
    }
    CHECK(client.losses == 2 && server.losses == 2);
    hang_up();
}

TEST_ON(ON_TCP, resume_waits_for_a_dialler_that_is_idle)
{
    connect_through_proxy(NULL, NULL);
    client.stopped = true;
    cut();
    UNTIL(server.losses == 1);
    run_for(2500);
    QUIET(&server);
    client.stopped = false;
    exchange(100);
    hang_up();
}

/* The socket of a connection that has no proxy. */
static int socket_of(const struct end *end)
{
    int port = (int)strtol(strrchr(info_of(end->conn).remote, ':') + 1, NULL, 10);
    for (int fd = 0; fd < 100; fd++) {
        uint8_t address[128] = {0};
        if (!getpeername(fd, (struct sockaddr *)address, &(socklen_t){sizeof address}) &&
            (address[2] << 8 | address[3]) == port)
            return fd;
    }
    fail("the %s has no socket", end->name);
}

/* A send takes the reset's error, after which a read sees what it would after a FIN. */
TEST_ON(ON_TCP, resume_takes_no_reset_for_a_fin)
{
    paths_may_fail = true;
    connect_with(NULL, NULL);
    for (int i = 0; i < 2; i++) {
        struct end *cut_off = i ? &server : &client, *other = i ? &client : &server;
        int fd = socket_of(other);
        EQUAL(connect(socket_of(cut_off), &(struct sockaddr){AF_UNSPEC, {0}},
                      sizeof(struct sockaddr)),
              0);
        CHECK(readable(fd, 20000));
        SEND(other, 1, 100);
        RECEIVE(cut_off, 1, 100);
        exchange(100);
    }
    hang_up();
}

/* It has a pid namespace of its own, so that it seems to be on another host. */
static pid_t spawn_far_server(const struct vbl_options *options)
{
    int ours = open("/proc/self/ns/pid", O_RDONLY | O_CLOEXEC);
    if (unshare(CLONE_NEWPID))
        skip("this user cannot make a pid namespace");
    pid_t child = spawn_echo_server(options);
    EQUAL(setns(ours, CLONE_NEWPID), 0);
    close(ours);
    return child;
}

/* With nothing unread, for which its kernel would send a reset. */
static void kill_when_idle(pid_t child)
{
    await_connected(VBL_TCP);
    exchange(100);
    QUIET(&client);
    UNTIL(strstr(state_of(child), "sleeping"));
    EQUAL(kill(child, SIGKILL), 0);
}

TEST_ON(ON_TCP, fin_on_a_direct_path_is_proof)
{
    pid_t child = spawn_far_server(PATIENT);
    dial_with(PATIENT);
    kill_when_idle(child);
    CLOSED(&client, -ECONNRESET);
}

TEST_ON(ON_TCP, fin_from_a_proxy_is_no_proof)
{
    pid_t child = spawn_far_server(NULL);
    dial_to(start_proxy(), OPTIONS(.resume_ms = 500));
    paths_may_fail = true;
    kill_when_idle(child);
    proxy.deaf = true;
    CLOSED(&client, -ECONNRESET);
    MENTIONS(info_of(client.conn).error, "no other path was found within 500 ms");
}

TEST_ON(ON_TCP, process_that_has_ended_is_proof)
{
    pid_t child = spawn_echo_server(PATIENT);
    dial_to(start_proxy(), PATIENT);
    paths_may_fail = true;
    kill_when_idle(child);
    proxy.deaf = true;
    CLOSED(&client, -ECONNRESET);
    MENTIONS(info_of(client.conn).error, "its process has ended");
}

TEST_ON(ONCE, listener_with_another_key_is_proof)
{
    connect_through_proxy(OPTIONS(.resume_ms = 600000, .key_file = key_of('1')),
                          OPTIONS(.resume_ms = 600000, .key_file = key_of('1')));
    cut();
    finish(&server);
    listen_with(OPTIONS(.key_file = key_of('2')));
    start_proxy();
    CLOSED(&client, -ECONNRESET);
    MENTIONS(info_of(client.conn).error, "restarted with another key");
}

static bool accept_all(struct end *end, struct vbl_event *event)
{
    (void)end;
    if (event->type == VBL_REQUEST)
        OK(vbl_accept(event->conn, NULL, 0));
    return true;
}

TEST_ON(ONCE, resuming_connections_have_a_limit)
{
    listen_with(OPTIONS(.resume_ms = 600000, .max_pending = 1));
    server.handler = accept_all;
    for (int i = 1; i <= 256; i++) {
        dial_to(start_proxy(), PATIENT);
        EXPECT(&client, VBL_CONNECTED);
        OK(vbl_send(client.conn, "x", 1, 0));
        UNTIL(!vbl_queued(client.conn));
        cut();
        finish(&client);
        UNTIL(server.losses == i);
    }
    dial_with(NULL);
    CLOSED(&client, -EBUSY);
    MENTIONS(info_of(client.conn).error, "too many connections are resuming");
}

/* ---- Names ---- */

static void resolve_to(const char *first, const char *second)
{
    static char file[] = "/tmp/hosts-XXXXXX";
    static int fd = -1;
    if (fd < 0) {
        isolate();
        if (unshare(CLONE_NEWNS) || mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL))
            skip("this user cannot make a mount namespace");
        fd = mkstemp(file);
        int mounted = mount(file, "/etc/hosts", "none", MS_BIND, NULL);
        unlink(file);
        EQUAL(mounted, 0);
    }
    /* Always of one length, so that the file is never seen empty. */
    const char *lines = text("%15s server.test\n%15s server.test\n", first, second);
    EQUAL(pwrite(fd, lines, strlen(lines), 0), strlen(lines));
}

static void connect_by_name(void)
{
    listen_with(NULL);
    start_proxy();
    dial_to(address_of("server.test", proxy.port), NULL);
    establish();
}

TEST_ON(ONCE, resume_follows_a_name_that_changes_meanwhile)
{
    resolve_to(host, host);
    connect_by_name();
    listen_at(address_of("127.0.0.2", proxy.port), NULL);
    proxy.deaf = true;
    cut();
    UNTIL(client.losses == 1 && !has_other_threads());
    resolve_to("127.0.0.2", "127.0.0.2");
    exchange(100);
    MENTIONS(info_of(client.conn).remote, "127.0.0.2");
}

TEST_ON(ONCE, resume_forgets_stale_addresses_but_its_own)
{
    resolve_to(host, "127.0.0.2");
    connect_by_name();
    resolve_to("127.0.0.3", "127.0.0.3");
    cut_and_resume();
    UNTIL(!has_other_threads());
    QUIET(&client);
    int stale = plain_listen_at("127.0.0.2", proxy.port);
    cut_and_resume();
    exchange(100);
    CHECK(!readable(stale, 0));
}
