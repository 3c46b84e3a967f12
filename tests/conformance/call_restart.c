/* Draining, restarting and changing keys. */
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "call.h"

static struct service services[3];

#define RESTARTABLE SERVING(.connection = OPTIONS(.restartable = true))

TEST(call_waits_for_its_server_and_dials_again)
{
    char address[VBL_ADDRESS_MAX];
    snprintf(address, sizeof address, "%s", dead_address());
    vbl_client *caller = open_client(address, NULL);
    for (int round = 0; round < 2; round++) {
        struct vbl_outcome outcome;
        FAILS(vbl_client_call(caller, TEXT_BODY("early"), 50, &outcome), ETIMEDOUT);
        CHECK(!outcome.may_have_run);
        start_call(caller, TEXT_BODY("waits"), LONG_MS, 0);
        serve(&services[0], address, NULL);
        check_body(next_outcome(caller).body, "waits", 5);
        start_call(caller, TEXT_BODY("hold"), LONG_MS, 0);
        CALL_UNTIL(caller, services[0].held_count);
        vbl_server_close(services[0].server);
        outcome = next_outcome(caller);
        CHECK(outcome.status == -ECONNRESET && outcome.may_have_run);
        EQUAL(services[0].served, 2);
        vbl_reply(services[0].held[0], 0, VBL_BODY(NULL, 0));
    }
    vbl_client_close(caller);
}

TEST(call_drain_finishes_calls_and_takes_no_new_one)
{
    struct vbl_outcome outcome;
    serve(&services[0], NULL, NULL);
    vbl_client *caller = connect_client(services[0].address, NULL);
    start_call(caller, TEXT_BODY("hold"), LONG_MS, 0);
    CALL_UNTIL(caller, services[0].held_count);
    vbl_server_drain(services[0].server);
    CALL_UNTIL(caller, !vbl_client_conn(caller));
    FAILS(vbl_client_call(caller, TEXT_BODY("new"), 100, &outcome), ETIMEDOUT);
    CHECK(!outcome.may_have_run);
    FAILS(vbl_server_wait(services[0].server, 0), EAGAIN);
    vbl_reply(services[0].held[0], 0, TEXT_BODY("done"));
    check_body(next_outcome(caller).body, "done", 4);
    OK(vbl_server_wait(services[0].server, -1));
    EQUAL(services[0].served, 1);
    vbl_server_close(services[0].server);
    vbl_client_close(caller);
}

TEST_ON(ON_TCP, call_drain_gives_up_in_time)
{
    serve(&services[0], NULL, SERVING(.drain_ms = 100));
    vbl_client *caller = connect_client(services[0].address, NULL);
    start_call(caller, TEXT_BODY("hold"), LONG_MS, 0);
    CALL_UNTIL(caller, services[0].held_count);
    vbl_server_drain(services[0].server);
    OK(vbl_server_wait(services[0].server, 20000));
    vbl_server_close(services[0].server);
    vbl_reply(services[0].held[0], 0, VBL_BODY(NULL, 0));
    EQUAL(next_outcome(caller).status, -ECONNRESET);
    vbl_client_close(caller);
}

TEST_ON(ON_TCP | ON_BEST_SHM, call_from_a_client_that_slept_through_a_restart_is_served)
{
    serve(&services[0], NULL, RESTARTABLE);
    vbl_client *caller = connect_client(services[0].address, NULL);
    check_echo(caller, TEXT_BODY("before"));
    serve(&services[1], services[0].address, RESTARTABLE);
    OK(vbl_server_wait(services[0].server, 20000));
    vbl_server_close(services[0].server);
    check_echo(caller, TEXT_BODY("after"));
    EQUAL(services[1].served, 1);
    vbl_client_close(caller);
    vbl_server_close(services[1].server);
}

/* By some of these times the helper has acknowledged the "go away", though the client has only just
 * listened. */
TEST_ON(ON_TCP, call_held_for_more_survives_a_drain_while_its_client_is_away)
{
    for (useconds_t pause = 8000; pause <= 16000; pause += 2000) {
        serve(&services[0], NULL, RESTARTABLE);
        vbl_client *caller = connect_client(services[0].address, NULL);
        check_echo(caller, TEXT_BODY("before"));
        serve(&services[1], services[0].address, RESTARTABLE);
        usleep(pause);
        OK(vbl_client_start(caller, TEXT_BODY("held"), LONG_MS, NULL, VBL_MORE, NULL));
        OK(vbl_server_wait(services[0].server, 40000));
        vbl_server_close(services[0].server);
        struct vbl_outcome outcome = next_outcome(caller);
        EQUAL(outcome.status, 0);
        check_body(outcome.body, "held", 4);
        vbl_client_close(caller);
        vbl_server_close(services[1].server);
    }
}

/* Each new path comes to the newest server, which passes it on. */
TEST_ON(ON_TCP, call_resumes_with_the_predecessor_that_has_it)
{
    vbl_client *callers[2];
    vbl_conn *conns[2];
    serve(&services[0], NULL, RESTARTABLE);
    for (int i = 0; i < 2; i++) {
        callers[i] = connect_client(services[0].address, NULL);
        conns[i] = vbl_client_conn(callers[i]);
        start_call(callers[i], TEXT_BODY("hold"), LONG_MS, 0);
        CALL_UNTIL(callers[i], services[i].held_count);
        serve(&services[i + 1], services[0].address, RESTARTABLE);
    }
    for (int i = 0; i < 2; i++) {
        OK(vbl_drop_path(conns[i]));
        CALL_UNTIL(callers[i], info_of(conns[i]).epoch == 2);
        vbl_reply(services[i].held[0], 0, TEXT_BODY("found"));
        check_body(next_outcome(callers[i]).body, "found", 5);
        OK(vbl_server_wait(services[i].server, 20000));
        vbl_server_close(services[i].server);
        check_echo(callers[i], TEXT_BODY("newest"));
        vbl_client_close(callers[i]);
    }
    EQUAL(services[2].served, 2);
    vbl_server_close(services[2].server);
}

TEST_ON(ON_TCP | ON_SHM, restart_needs_the_option_at_both_listeners)
{
    vbl_listener *listener;
    vbl_loop *loop;
    OK(vbl_loop_open(&loop, NULL));
    for (int first = 0; first < 2; first++) {
        serve(&services[0], NULL, SERVING(.connection = OPTIONS(.restartable = first)));
        FAILS(vbl_listen(loop, services[0].address, OPTIONS(.restartable = !first), &listener),
              EADDRINUSE);
        vbl_client *caller = connect_client(services[0].address, NULL);
        check_echo(caller, TEXT_BODY("still here"));
        vbl_client_close(caller);
        vbl_server_close(services[0].server);
    }
    vbl_loop_close(loop);
}

/* It has taken the socket by the time that it finds no RDMA device for the address. */
TEST_ON(ON_BEST_SHM, restart_that_fails_leaves_the_predecessor_serving)
{
    vbl_listener *listener;
    serve(&services[0], NULL, RESTARTABLE);
    start(&server, NULL);
    struct vbl_options hopeless = for_target(OPTIONS(.restartable = true, .paths = VBL_RDMA));
    if (!vbl_listen(server.loop, services[0].address, &hopeless, &listener))
        skip("this address has an RDMA device");
    MENTIONS(vbl_last_error(), "no other path");
    vbl_client *caller = connect_client(services[0].address, NULL);
    check_echo(caller, TEXT_BODY("still here"));
    FAILS(vbl_server_wait(services[0].server, 0), EAGAIN);
    serve(&services[1], services[0].address, RESTARTABLE);
    vbl_client_close(caller);
    OK(vbl_server_wait(services[0].server, 20000));
    vbl_server_close(services[0].server);
    vbl_server_close(services[1].server);
}

/* The predecessor gets no turn until its successor has given up. */
TEST_ON(ON_TCP | ON_SHM, restart_that_times_out_leaves_the_predecessor_serving)
{
    vbl_listener *listener;
    listen_with(OPTIONS(.restartable = true));
    start(&client, NULL);
    FAILS(vbl_listen(client.loop, server.address, OPTIONS(.restartable = true, .timeout_ms = 20),
                     &listener),
          EADDRINUSE);
    run_for(20);
    dial_with(NULL);
    establish();
    exchange(100);
}

/* Takes the socket, as a successor would, and hangs up. */
static int take_socket(int channel)
{
    union {
        struct cmsghdr head;
        char bytes[CMSG_SPACE(sizeof(int))];
    } control;
    char bequest[64];
    struct msghdr message = {.msg_iov = &(struct iovec){bequest, sizeof bequest},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    int fd;
    CHECK(recvmsg(channel, &message, 0) > 0 && message.msg_controllen);
    memcpy(&fd, CMSG_DATA(&control.head), sizeof fd);
    close(channel);
    return fd;
}

/* The predecessor has a descriptor for the channel, but none for a copy of its socket. */
TEST_ON(ON_BEST_SHM, restart_that_fails_lets_the_predecessor_wait_for_its_port)
{
    if (is_simulated())
        skip("it needs a limit on descriptors");
    start(&server, NULL);
    run_for(1); /* The rig opens its descriptors. */
    int only_free = dup(1);
    listen_with(OPTIONS(.restartable = true));
    struct sockaddr_un name = {AF_UNIX, ""};
    int size =
        snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "verbline-open/%s", server.address);
    int channel = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    EQUAL(connect(channel, (struct sockaddr *)&name,
                  (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)size)),
          0);
    close(only_free);
    limit_descriptors(0, (size_t)only_free + 1);
    UNTIL(poll(&(struct pollfd){channel, POLLIN, 0}, 1, 0) == 1);
    limit_descriptors(0, 0);
    int taken = take_socket(channel);
    run_for(50);
    close(taken);
    run_for(1000);
    dial_with(NULL);
    establish();
    exchange(100);
}

/* ---- Under load ---- */

struct load {
    pthread_t thread;
    const char *address;
    struct vbl_client_options options;
    int redials_every;
    atomic_int calls;
    atomic_bool stop, is_slow;
};

/* It keeps four calls in flight, and every one must succeed. */
static void *make_calls(void *context)
{
    struct load *load = context;
    while (!load->stop) {
        vbl_client *caller = open_client(load->address, &load->options);
        for (int started = 0, open = 0; open || (!load->stop && started != load->redials_every);) {
            for (; open < 4 && !load->stop && started != load->redials_every; open++, started++) {
                size_t size = started % 16 ? 64 : 80 * KIB;
                start_call(caller, VBL_BODY(bytes(size, size), size), LONG_MS, (intptr_t)size);
            }
            if (!open--)
                break;
            struct vbl_outcome outcome = next_outcome(caller);
            size_t size = (size_t)outcome.user;
            if (outcome.status)
                fail("a call has failed: %s", (const char *)outcome.body.data);
            check_body(outcome.body, bytes(size, size), size);
            load->calls++;
            if (load->is_slow)
                usleep(50000);
        }
        vbl_client_close(caller);
    }
    return NULL;
}

static void start_load(struct load *load)
{
    bytes(0, 256 * KIB); /* so that no thread makes more */
    EQUAL(pthread_create(&load->thread, NULL, make_calls, load), 0);
}

static void await_calls(const struct load *load, const struct service *service, int count)
{
    int enough = load->calls + count;
    for (int64_t deadline = patience(); load->calls < enough || !service->served;) {
        vbl_server_wait(service->server, 2);
        CHECK(now_ms() < deadline);
    }
}

static int stop_load(struct load *load)
{
    load->stop = true;
    pthread_join(load->thread, NULL);
    return load->calls;
}

TEST(call_restart_under_load_fails_none_and_repeats_none)
{
    struct load loads[] = {
        {.address = services[0].address, .options = *CALLING(), .redials_every = -1},
        {.address = services[0].address, .options = *CALLING(), .redials_every = 8}};
    serve(&services[0], NULL, RESTARTABLE);
    start_load(&loads[0]);
    start_load(&loads[1]);
    for (int i = 0; i < 3; i++) {
        await_calls(&loads[0], &services[i], 20);
        await_calls(&loads[1], &services[i], 10);
        if (i == 2)
            break;
        serve(&services[i + 1], services[0].address, RESTARTABLE);
        /* A client that was just connecting can hold a drain up until its timeout. The simulation
         * has no memory for so long a time at full speed. */
        loads[0].is_slow = loads[1].is_slow = vbl_server_wait(services[i].server, 50) != 0;
        OK(vbl_server_wait(services[i].server, -1));
        loads[0].is_slow = loads[1].is_slow = false;
        vbl_server_close(services[i].server);
    }
    int calls = stop_load(&loads[0]) + stop_load(&loads[1]);
    EQUAL(services[0].served + services[1].served + services[2].served, calls);
    vbl_server_close(services[2].server);
}

/* A dial may be reading the file. */
static void set_key(const char *file, char digit)
{
    char digits[64];
    int fd = creat("next", 0600);
    EQUAL(write(fd, memset(digits, digit, sizeof digits), sizeof digits), sizeof digits);
    CHECK(!close(fd) && !rename("next", file));
}

static int dial_with_key(char digit)
{
    vbl_client *caller =
        open_client(services[0].address, CALLING(.connection = OPTIONS(.key_file = key_of(digit))));
    int code = vbl_client_call(caller, TEXT_BODY("x"), LONG_MS, NULL);
    vbl_client_close(caller);
    return code;
}

TEST_ON((ON_TCP | ON_BEST_SHM) & UNKEYED, call_key_change_under_load_fails_none)
{
    char folder[] = "/tmp/keys-XXXXXX";
    vbl_keyring *keyring;
    CHECK(mkdtemp(folder) && !chdir(folder));
    set_key("first", '1'), set_key("second", '1'), set_key("client", '1');
    OK(vbl_keyring_open(&keyring, "first"));
    OK(vbl_keyring_add(keyring, "second"));
    serve(&services[0], NULL, SERVING(.connection = OPTIONS(.keyring = keyring)));
    struct load load = {.address = services[0].address,
                        .options = *CALLING(.connection = OPTIONS(.key_file = "client")),
                        .redials_every = 8};
    vbl_client *old = connect_client(services[0].address, &load.options);
    start_load(&load);
    EQUAL(dial_with_key('2'), -EKEYREJECTED);

    set_key("second", '2');
    OK(vbl_keyring_reload(keyring));
    CHECK(!dial_with_key('1') && !dial_with_key('2'));
    set_key("client", '2');
    await_calls(&load, &services[0], 30);

    set_key("first", '3'), set_key("second", 'x');
    FAILS(vbl_keyring_reload(keyring), EINVAL);
    MENTIONS(vbl_last_error(), "the old keys stay");
    CHECK(!dial_with_key('1') && !dial_with_key('2'));
    EQUAL(dial_with_key('3'), -EKEYREJECTED);

    set_key("first", '2'), set_key("second", '2');
    OK(vbl_keyring_reload(keyring));
    EQUAL(dial_with_key('1'), -EKEYREJECTED);
    await_calls(&load, &services[0], 30);
    stop_load(&load);

    /* One that was made with the key that has gone goes on, and resumes. */
    vbl_conn *conn = vbl_client_conn(old);
    if (target.path == VBL_TCP) {
        OK(vbl_drop_path(conn));
        CALL_UNTIL(old, info_of(conn).epoch == 2);
    }
    check_echo(old, TEXT_BODY("old"));
    CHECK(vbl_client_conn(old) == conn);
    vbl_client_close(old);
    vbl_server_close(services[0].server);
    for (int i = 2; i < VBL_KEYS_MAX; i++)
        OK(vbl_keyring_add(keyring, "first"));
    FAILS(vbl_keyring_add(keyring, "first"), ENOSPC);
    vbl_keyring_close(keyring);
    CHECK(!unlink("first") && !unlink("second") && !unlink("client") && !rmdir(folder));
}
