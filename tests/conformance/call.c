/* Calls: their outcomes, their bodies, and the limits on them. */
#include "call.h"

static struct service service;
static vbl_client *caller;

static void connect_both(const struct vbl_client_options *calling,
                         const struct vbl_server_options *serving)
{
    serve(&service, NULL, serving);
    caller = connect_client(service.address, calling);
}

static void close_both(void)
{
    vbl_client_close(caller);
    vbl_server_close(service.server);
}

static void hold(int count, int timeout_ms)
{
    int before = service.held_count;
    for (int i = 0; i < count; i++)
        start_call(caller, TEXT_BODY("hold"), timeout_ms, before + i);
    CALL_UNTIL(caller, service.held_count == before + count);
}

static void expect_failure(intptr_t user, int status, bool may_have_run, const char *words)
{
    struct vbl_outcome outcome = next_outcome(caller);
    EQUAL((intptr_t)outcome.user, user);
    EQUAL(outcome.status, status);
    EQUAL(outcome.answered, false);
    EQUAL(outcome.may_have_run, may_have_run);
    MENTIONS(outcome.body.data, words);
}

static struct vbl_body filled(size_t seed, size_t size, int flags)
{
    struct vbl_body body;
    void *memory;
    OK(vbl_body_alloc(&body, size, flags, &memory));
    memcpy(memory, bytes(seed, size), size);
    return body;
}

TEST(call_carries_every_size)
{
    static const size_t sizes[] = {0,     1,     256,   257,   1024,  1025,   65519,
                                   65520, 65521, 65535, 65536, 65537, MIB + 1};
    connect_both(NULL, NULL);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        note("%zu bytes", sizes[i]);
        struct vbl_body body = filled(i, sizes[i], 0);
        check_echo(caller, body);
        vbl_body_free(&body);
        check_echo(caller, VBL_BODY(bytes(i + 1, sizes[i]), sizes[i]));
    }
    close_both();
}

TEST(call_may_send_the_last_reply_and_keep_it)
{
    struct vbl_outcome outcome;
    connect_both(NULL, NULL);
    for (size_t size = 100; size < MIB; size *= 30) {
        OK(vbl_client_call(caller, VBL_BODY(bytes(1, size), size), LONG_MS, &outcome));
        OK(vbl_client_call(caller, outcome.body, LONG_MS, &outcome));
        OK(vbl_body_keep(&outcome.body));
        check_echo(caller, VBL_BODY(bytes(2, size), size));
        check_echo(caller, VBL_BODY(bytes(3, size), size));
        check_body(outcome.body, bytes(1, size), size);
        vbl_body_free(&outcome.body);
    }
    close_both();
}

/* They are queued, as there is no connection yet. */
TEST_ON(ON_TCP, call_copies_a_small_body_that_has_a_buffer)
{
    static const size_t sizes[] = {3, 65535};
    serve(&service, NULL, NULL);
    caller = open_client(service.address, NULL);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct vbl_body body = filled(i, sizes[i], 0);
        start_call(caller, body, LONG_MS, 0);
        memset((void *)body.data, 0, body.size);
        vbl_body_free(&body);
    }
    for (size_t i = 0; i < COUNT(sizes); i++)
        check_body(next_outcome(caller).body, bytes(i, sizes[i]), sizes[i]);
    hold(1, LONG_MS);
    struct vbl_body body = filled(1, 65535, 0);
    vbl_reply(service.held[0], 0, body);
    memset((void *)body.data, 0, body.size);
    vbl_body_free(&body);
    check_body(next_outcome(caller).body, bytes(1, 65535), 65535);
    close_both();
}

TEST_ON(ON_TCP, call_behind_a_cancelled_one_is_sent)
{
    connect_both(NULL, SERVING(.max_bytes = 100));
    hold(1, LONG_MS);
    uint64_t id = start_call(caller, VBL_BODY(bytes(1, 100), 100), LONG_MS, 1);
    start_call(caller, TEXT_BODY("fits"), -1, 2);
    OK(vbl_client_cancel(caller, id));
    expect_failure(1, -ECANCELED, false, "cancelled");
    check_body(next_outcome(caller).body, "fits", 4);
    close_both();
    vbl_reply(service.held[0], 0, VBL_BODY(NULL, 0));
}

TEST(call_is_answered_in_any_order_from_any_thread)
{
    connect_both(NULL, SERVING(.threads = 2));
    hold(3, LONG_MS);
    check_echo(caller, TEXT_BODY("passes"));
    for (int i = 3; i--;) {
        vbl_reply(service.held[i], i == 1 ? -ENOENT : 0, TEXT_BODY(text("reply %d", i)));
        struct vbl_outcome outcome = next_outcome(caller);
        CHECK((intptr_t)outcome.user == i && outcome.answered);
        EQUAL(outcome.status, i == 1 ? -ENOENT : 0);
        check_body(outcome.body, text("reply %d", i), 7);
    }
    close_both();
}

TEST(call_says_whether_it_may_have_run)
{
    connect_both(NULL, SERVING(.max_requests = 2));
    hold(1, LONG_MS);
    int64_t began = now_ms();
    start_call(caller, TEXT_BODY("hold"), 100, 1);
    start_call(caller, TEXT_BODY("late"), 200, 2);
    uint64_t unsent = start_call(caller, TEXT_BODY("cancelled"), LONG_MS, 3);
    OK(vbl_client_cancel(caller, unsent));
    FAILS(vbl_client_cancel(caller, unsent), ENOENT);
    expect_failure(3, -ECANCELED, false, "cancelled");
    expect_failure(1, -ETIMEDOUT, true, "may have run");
    expect_failure(2, -ETIMEDOUT, false, "busy");
    CHECK(now_ms() - began >= 200);
    CALL_UNTIL(caller, service.held_count == 2 && vbl_request_abandoned(service.held[1]));
    CHECK(!vbl_request_abandoned(service.held[0]));

    /* A late reply is no second outcome, and gives the credit back. */
    vbl_reply(service.held[1], 0, VBL_BODY(bytes(1, MIB), MIB));
    check_echo(caller, TEXT_BODY("next"));
    EQUAL(service.served, 3);
    vbl_server_close(service.server);
    expect_failure(0, -ECONNRESET, true, "");
    vbl_client_close(caller);
    vbl_reply(service.held[0], 0, TEXT_BODY("after its server"));
}

TEST(call_request_outlives_its_client_and_counts_as_one)
{
    connect_both(NULL, SERVING(.max_clients = 1));
    hold(1, LONG_MS);
    vbl_client_close(caller);
    caller = open_client(service.address, NULL);
    CALL_UNTIL(caller, vbl_request_abandoned(service.held[0]));
    for (int64_t deadline = patience(); !strstr(vbl_last_error(), "all the clients");) {
        FAILS(vbl_client_call(caller, TEXT_BODY("refused"), 100, NULL), ETIMEDOUT);
        CHECK(now_ms() < deadline);
    }
    check_body(service.held[0]->body, "hold", 4);
    vbl_reply(service.held[0], 0, service.held[0]->body);
    check_echo(caller, TEXT_BODY("taken"));
    EQUAL(service.served, 2);
    close_both();
}

TEST(call_limits_push_back_on_the_client)
{
    static char body[100000] = "hold";
    connect_both(CALLING(.max_calls = 5, .max_queued = 2 * sizeof body),
                 SERVING(.max_bytes = 2 * sizeof body));
    for (int i = 0; i < 4; i++) {
        start_call(caller, VBL_BODY(body, sizeof body), LONG_MS, i);
        CALL_UNTIL(caller, service.held_count >= (i < 2 ? i + 1 : 2));
    }
    FAILS(vbl_client_start(caller, TEXT_BODY("x"), -1, NULL, 0, NULL), EAGAIN);
    start_call(caller, VBL_BODY(NULL, 0), LONG_MS, 4);
    FAILS(vbl_client_start(caller, VBL_BODY(NULL, 0), -1, NULL, 0, NULL), EAGAIN);
    idle(caller, 50);
    EQUAL(service.served, 2);
    for (int i = 0, outcomes = 0; i < 4; i++) {
        for (int64_t deadline = patience(); service.held_count <= i || (i == 3 && outcomes < 4);) {
            outcomes += vbl_client_wait(caller, &(struct vbl_outcome){0}, 1, 1);
            CHECK(now_ms() < deadline);
        }
        vbl_reply(service.held[i], 0, VBL_BODY(NULL, 0));
    }
    EQUAL((intptr_t)next_outcome(caller).user, 3);
    close_both();
}

/* The client does not read meanwhile, so the large ones wait at the server. */
TEST(call_small_reply_overtakes_large_ones)
{
    enum { LARGE = 24 };
    connect_both(CALLING(.connection = OPTIONS(.window = 256 * KIB)),
                 SERVING(.connection = OPTIONS(.send_queue = 256 * KIB)));
    hold(LARGE + 1, LONG_MS);
    struct vbl_body body = filled(1, 256 * KIB, 0);
    for (int i = 0; i < LARGE; i++)
        vbl_reply(service.held[i], 0, body);
    vbl_reply(service.held[LARGE], 0, TEXT_BODY("small"));
    vbl_body_free(&body);
    for (int i = 0; i <= LARGE; i++) {
        struct vbl_outcome outcome = next_outcome(caller);
        if ((intptr_t)outcome.user == LARGE)
            AT_MOST(i, 4);
        else
            check_body(outcome.body, bytes(1, 256 * KIB), 256 * KIB);
    }
    close_both();
}

static void reply_with_a_megabyte(void *context, vbl_request *request)
{
    ((struct service *)context)->served++;
    vbl_reply(request, 0, VBL_BODY(bytes(1, MIB), MIB));
}

TEST_ON(ON_TCP | ON_SHM, call_server_stops_reading_a_client_that_does_not)
{
    bytes(1, MIB);
    connect_both(CALLING(.connection = OPTIONS(.window = MIB)),
                 SERVING(.handler = reply_with_a_megabyte, .max_bytes = 2 * MIB));
    for (int i = 0; i < 40; i++)
        start_call(caller, VBL_BODY(NULL, 0), LONG_MS, i);
    FAILS(vbl_server_wait(service.server, 200), EAGAIN);
    AT_MOST(service.served, 20);
    for (int i = 0; i < 40; i++)
        check_body(next_outcome(caller).body, bytes(1, MIB), MIB);
    close_both();
}

TEST_ON(ON_TCP | ON_SHM, call_too_long_fails_alone)
{
    connect_both(NULL, SERVING(.connection = OPTIONS(.max_message = 100000)));
    hold(1, LONG_MS);
    start_call(caller, VBL_BODY(bytes(1, 100001), 100001), LONG_MS, 1);
    expect_failure(1, -EMSGSIZE, false, "max_message");
    check_echo(caller, VBL_BODY(bytes(1, 100000), 100000));
    vbl_reply(service.held[0], 0, VBL_BODY(bytes(1, 100001), 100001));
    EQUAL(next_outcome(caller).status, -EMSGSIZE);
    check_echo(caller, VBL_BODY(bytes(2, 100000), 100000));
    close_both();
}

TEST_ON((ON_RDMA | ON_OOB) & UNKEYED, call_large_bodies_go_from_card_to_card)
{
    const char *card = is_simulated() ? getenv("CARD") : NULL;
    if (card && (strstr(card, "iwarp") || !strcmp(card, "cxgb4") || !strcmp(card, "erdma")))
        skip("an iWARP card reads no message in place");
    connect_both(NULL, NULL);
    struct vbl_body body = filled(1, 4 * MIB + KIB, 0);
    check_echo(caller, body);
    vbl_body_free(&body);
    CHECK(counters_of(vbl_client_conn(caller)).direct_bytes >= 4 * MIB);
    close_both();
}

TEST_ON((ON_SHM | ON_BEST_SHM) & UNKEYED, call_large_bodies_are_lent)
{
    struct vbl_outcome outcome;
    connect_both(CALLING(.connection = OPTIONS(.lend = true)),
                 SERVING(.connection = OPTIONS(.lend = true)));
    struct vbl_body body = filled(1, MIB, VBL_LENDABLE);
    OK(vbl_client_call(caller, body, LONG_MS, &outcome));
    check_body(outcome.body, body.data, MIB);
    EQUAL(counters_of(vbl_client_conn(caller)).lent_bytes, MIB);
    CHECK(!outcome.body.buffer); /* It lies in the server's memory. */

    /* A lent reply that waits behind a blocking call is copied. */
    start_call(caller, body, LONG_MS, 1);
    vbl_body_free(&body);
    body = filled(2, MIB, VBL_LENDABLE);
    check_echo(caller, body);
    check_echo(caller, body);
    check_body(next_outcome(caller).body, bytes(1, MIB), MIB);
    vbl_body_free(&body);
    close_both();
}

TEST_ON(ON_TCP | ON_RDMA, call_runs_once_across_a_lost_path)
{
    connect_both(NULL, NULL);
    hold(1, LONG_MS);
    start_call(caller, VBL_BODY(bytes(1, MIB), MIB), LONG_MS, 1);
    OK(vbl_drop_path(vbl_client_conn(caller)));
    check_body(next_outcome(caller).body, bytes(1, MIB), MIB);
    vbl_reply(service.held[0], 0, TEXT_BODY("kept"));
    check_body(next_outcome(caller).body, "kept", 4);
    EQUAL(service.served, 2);
    CHECK(info_of(vbl_client_conn(caller)).epoch > 1);
    close_both();
}

TEST(call_descriptor_shows_every_outcome)
{
    struct vbl_outcome outcome;
    serve(&service, NULL, NULL);
    caller = open_client(service.address, NULL);
    int fd = vbl_client_fd(caller);
    for (int round = 0; round < 3; round++) {
        EQUAL(vbl_client_wait(caller, &outcome, 1, 0), 0);
        uint64_t id =
            start_call(caller, TEXT_BODY(round ? "hold" : "echo"), round == 1 ? 50 : -1, 0);
        if (round == 2)
            OK(vbl_client_cancel(caller, id));
        do
            CHECK(readable(fd, LONG_MS));
        while (!vbl_client_wait(caller, &outcome, 1, 0));
        EQUAL(outcome.status, ((int[]){0, -ETIMEDOUT, -ECANCELED})[round]);
    }
    close_both();
    while (service.held_count)
        vbl_reply(service.held[--service.held_count], 0, VBL_BODY(NULL, 0));
}

TEST_ON(ONCE, call_refuses_bad_options)
{
    FAILS(vbl_client_open(&caller, "tcp+raw://127.0.0.1:1", NULL), EINVAL);
    FAILS(vbl_client_open(&caller, "nonsense", NULL), EINVAL);
    FAILS(vbl_client_open(&caller, NULL, NULL), EINVAL);
    FAILS(vbl_client_open(&caller, "127.0.0.1:1", CALLING(.max_calls = -2)), EINVAL);
    FAILS(vbl_client_open(&caller, "127.0.0.1:1", CALLING(.connection = OPTIONS(.stream = true))),
          EINVAL);
    FAILS(
        vbl_client_open(&caller, "127.0.0.1:1", CALLING(.connection = OPTIONS(.key_file = "/no"))),
        ENOENT);
    FAILS(vbl_server_open(&service.server, "127.0.0.1:0", NULL), EINVAL);
    MENTIONS(vbl_last_error(), "handler");
    UNTIL(!has_other_threads());
}

TEST_ON(ONCE, call_client_stays_with_the_parent)
{
    connect_both(NULL, NULL);
    hold(1, LONG_MS);
    pid_t child = fork();
    if (!child) {
        FAILS(vbl_client_call(caller, TEXT_BODY("child"), -1, NULL), ECHILD);
        vbl_reply(service.held[0], 0, TEXT_BODY("child"));
        vbl_server_drain(service.server);
        close_both();
        _exit(0);
    }
    await_exit(child);
    vbl_reply(service.held[0], 0, TEXT_BODY("parent"));
    check_body(next_outcome(caller).body, "parent", 6);
    FAILS(vbl_server_wait(service.server, 0), EAGAIN);
    close_both();
}

/* ---- Peers that are something else, or that cheat ---- */

TEST_ON(ONCE, call_needs_calls_at_both_ends)
{
    spawn_echo_server(NULL);
    caller = open_client(server.address, NULL);
    FAILS(vbl_client_call(caller, TEXT_BODY("x"), LONG_MS, NULL), EPROTO);
    serve(&service, NULL, NULL);
    dial_to(service.address, NULL);
    CLOSED(&client, -EACCES);
    close_both();
}

static void send_head(uint32_t word, uint64_t id)
{
    uint64_t head[] = {htole64(word), htole64(id), htole64(0x646c6f68)}; /* "hold" */
    OK(vbl_send(client.conn, head, sizeof head, 0));
}

TEST_ON(ONCE, call_server_ends_a_client_that_cheats)
{
    static const char greeting[24] = "vblcall1";
    serve(&service, NULL, SERVING(.max_requests = 2));
    for (int way = 0; way < 5; way++) {
        note("way %d", way);
        dial_to(service.address, OPTIONS(.data = greeting, .data_size = sizeof greeting));
        EXPECT(&client, VBL_CONNECTED);
        if (way < 2)
            SEND(&client, 1, way ? 15 : 64 * KIB); /* a body with no head, and half a head */
        for (uint64_t id = 1; id <= (way == 2 ? 3U : way > 2); id++)
            send_head(way == 2 ? 1 : way == 3 ? 2 : 77, id);
        CLOSED(&client, -ECONNRESET);
    }
    EQUAL(service.served, 2);
    vbl_server_close(service.server);
    while (service.held_count)
        vbl_reply(service.held[--service.held_count], 0, VBL_BODY(NULL, 0));
}
