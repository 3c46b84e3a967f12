/* Children of a process that has connections. */
#include "rig.h"

#include <fcntl.h>
#include <sys/wait.h>

#define MOST_DESCRIPTORS 1024

static pid_t spawn(void (*run)(void))
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        run();
        _exit(0);
    }
    return child;
}

static void exit_in_full(void)
{
    vbl_loop_close(client.loop);
    vbl_loop_close(server.loop);
    exit(0);
}

static void exec_true(void)
{
    execl("/bin/true", "true", NULL);
    fail("cannot run /bin/true");
}

static void forget_the_rig(void)
{
    client = (struct end){.name = "child's client"};
    server = (struct end){.name = "child's server"};
}

static void dial_the_parent(void)
{
    const char *address = strdupa(server.address);
    forget_the_rig();
    dial_to(address, OPTIONS(.timeout_ms = 60000));
    await_connected(target.path);
    exchange(100000);
    hang_up();
    finish_both();
}

static void drop_then_dial(void)
{
    vbl_drop_inherited();
    dial_the_parent();
}

/* A lookup needs the library's helper threads, which a child does not inherit. */
static void talk_to_itself(void)
{
    forget_the_rig();
    connect_with(NULL, NULL);
    vbl_drop_inherited();
    exchange(100000);
    hang_up();
    listen_at("tcp://127.0.0.1:0", NULL);
    dial_to(text("tcp://localhost:%d", listener_info().port), NULL);
    accept_request();
    await_connected(VBL_TCP);
    finish_both();
}

/* Echoes are under way for the whole of the child's life. Resuming would hide any damage. */
static void fork_mid_transfer(void (*run)(void))
{
    const size_t size = 40000;
    server.handler = echo;
    listen_with(OPTIONS(.timeout_ms = 60000));
    dial_with(OPTIONS(.resume_ms = VBL_OFF));
    await_connected(target.path);
    unsigned epoch = info_of(client.conn).epoch;
    size_t sent = 0, received = 0;
    for (int round = 0; round < SCALED(3, 1); round++) {
        while (sent < received + 8)
            SEND(&client, sent++, size);
        pump(0);
        int status = -1;
        for (pid_t child = spawn(run); waitpid(child, &status, WNOHANG) == 0;) {
            RECEIVE(&client, received++, size);
            SEND(&client, sent++, size);
        }
        EQUAL(status, 0);
        while (received < sent)
            RECEIVE(&client, received++, size);
    }
    exchange(SCALED(2 * MIB, 300 * KIB));
    EQUAL(info_of(client.conn).epoch, epoch);
    hang_up();
    dial_with(NULL);
    await_connected(target.path);
    exchange(1000);
}

TEST(fork_child_exits)
{
    fork_mid_transfer(exit_in_full);
}

TEST(fork_child_execs)
{
    fork_mid_transfer(exec_true);
}

TEST(fork_child_dials_the_parent)
{
    fork_mid_transfer(dial_the_parent);
}

TEST(fork_child_drops_what_it_inherited_and_dials)
{
    fork_mid_transfer(drop_then_dial);
}

TEST(fork_child_has_connections_of_its_own)
{
    fork_mid_transfer(talk_to_itself);
}

static int to_child[2], to_parent[2], descriptors_before;

static void wait_for_the_parent(void)
{
    char byte;
    CHECK(write(to_parent[1], "", 1) == 1 && read(to_child[0], &byte, 1) == 1);
}

static void open_pipes(void)
{
    CHECK(pipe(to_child) == 0 && pipe(to_parent) == 0);
}

static void release(pid_t child)
{
    EQUAL(write(to_child[1], "", 1), 1);
    await_exit(child);
}

/* The child's copies keep the sockets open, and in the parent's epoll set unless taken out. */
TEST(fork_child_does_not_keep_an_ended_connection_alive)
{
    open_pipes();
    connect_with(NULL, NULL);
    pid_t child = spawn(wait_for_the_parent);
    exchange(100000);
    vbl_abort(client.conn);
    CLOSED(&client, -ECANCELED);
    CLOSED(&server, -ECONNRESET);
    vbl_close(server.conn);
    dial_with(NULL);
    establish();
    hang_up();
    UNTIL(!readable(vbl_loop_fd(client.loop), 0) && !readable(vbl_loop_fd(server.loop), 0));
    release(child);
}

static void drop_and_wait(void)
{
    vbl_drop_inherited();
    EQUAL(open_descriptors(), descriptors_before);
    /* These take numbers that were the library's. */
    int mine[2];
    EQUAL(pipe(mine), 0);
    vbl_drop_inherited();
    vbl_loop_close(client.loop);
    EQUAL(open_descriptors(), descriptors_before + 2);
    wait_for_the_parent();
}

TEST(fork_child_can_drop_every_descriptor_and_port)
{
    vbl_watch *watch;
    const char *address = strdupa(dead_address());
    open_pipes();
    /* librdmacm keeps each device open from its first use on. */
    connect_with(NULL, NULL);
    hang_up();
    finish_both();
    UNTIL(!has_other_threads());
    descriptors_before = open_descriptors();

    listen_at(address, NULL);
    dial_with(NULL);
    establish();
    OK(vbl_watch_open(client.loop, to_parent[1], 0, NULL, &watch));
    pid_t child = spawn(drop_and_wait);
    UNTIL(readable(to_parent[0], 0));
    exchange(100000);
    hang_up();

    finish_both();
    start(&server, NULL);
    struct vbl_options options = for_target(NULL);
    UNTIL(vbl_listen(server.loop, address, &options, &server.listener) == 0);
    dial_to(address, NULL);
    establish();
    release(child);
}

TEST(fork_drop_does_nothing_in_the_parent)
{
    connect_with(NULL, NULL);
    vbl_drop_inherited();
    exchange(100000);
    hang_up();
}

static void check_close_on_exec(const bool *known)
{
    char name[256] = {0};
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        if (!known[fd] && fcntl(fd, F_GETFD) == 0 &&
            readlink(text("/proc/self/fd/%d", fd), name, sizeof name - 1) > 0)
            fail("descriptor %d (%s) would survive an exec", fd, name);
}

TEST(fork_every_descriptor_is_close_on_exec)
{
    bool known[MOST_DESCRIPTORS];
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        known[fd] = fcntl(fd, F_GETFD) >= 0;
    server.handler = echo;
    listen_with(NULL);
    dial_with(NULL);
    /* Some last only for a step of the handshake. */
    UNTIL((check_close_on_exec(known), client.first));
    await_connected(target.path);
    exchange(100000);
    check_close_on_exec(known);
}

static vbl_sock *parents_sock;

static void use_the_parents_sock(void)
{
    const void *data;
    size_t size;
    FAILS(vbl_sock_send(parents_sock, "child", 5, -1), ECHILD);
    FAILS(vbl_sock_recv(parents_sock, &data, &size, -1), ECHILD);
    FAILS(vbl_sock_close(parents_sock), ECHILD);
}

TEST_ON(ON_TCP | ON_SHM, fork_leaves_a_blocking_client_to_the_parent)
{
    const void *data;
    size_t size;
    struct vbl_options options = for_target(NULL);
    spawn_echo_server(NULL);
    OK(vbl_sock_dial(&parents_sock, server.address, &options));
    await_exit(spawn(use_the_parents_sock));
    OK(vbl_sock_send(parents_sock, "parent", 6, -1));
    EQUAL(vbl_sock_recv(parents_sock, &data, &size, -1), 1);
    EQUAL(size, 6);
    OK(vbl_sock_close(parents_sock));
}
