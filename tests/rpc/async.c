/* Many calls at once, on a loop. */
#include <arpa/inet.h>
#include <malloc.h>
#include <poll.h>

#include "rig.h"

static struct flight flights[MOST_HELD];

static void launch_some(size_t count, u_int step)
{
    for (u_int i = 0; i < count; i++) {
        flights[i] = (struct flight){.arguments = make_blob(2 * i, i * step, (count - i) * step)};
        launch(&flights[i], SWAP_MARKED, 0);
    }
}

static size_t heap_in_use(void)
{
#ifdef __SANITIZE_ADDRESS__
    size_t __sanitizer_get_current_allocated_bytes(void); // NOLINT: the sanitizer's name
    return __sanitizer_get_current_allocated_bytes();
#else
    return mallinfo2().uordblks;
#endif
}

TEST(replies_come_in_any_order)
{
    open_pair();
    rig.holds = true;
    launch_some(32, 1001);
    UNTIL(rig.held_count == 32);
    for (size_t i = 32; i--;) {
        EQUAL(vbl_rpc_arguments(rig.held[i].request, NULL, NULL), -EINVAL);
        OK(release(i));
    }
    for (size_t i = 0; i < 32; i++) {
        land(&flights[i]);
        EQUAL(flights[i].order, 32 - i);
    }
    EQUAL(server_info().most_in_flight, 32);
}

static void turn_with_a_copy(void)
{
    struct vbl_event events[32], copy[32];
    int count = vbl_wait(rig.loop, events, COUNT(events), 5);
    OK(count);
    memcpy(copy, events, (size_t)count * sizeof *events);
    vbl_rpc_handle(rig.rpc, copy, count);
    for (int i = 0; i < count; i++)
        EQUAL(copy[i].type, VBL_NONE);
    /* What has been handled may name a connection's freed state, and must be skipped. */
    vbl_rpc_handle(rig.rpc, copy, count);
}

TEST(a_copy_of_the_events_will_do)
{
    options.max_connections = 1;
    open_server();
    open_client(server_info().address);
    launch_some(1, 1);
    while (!flights[0].order)
        turn_with_a_copy();
    land(&flights[0]);
    open_client(server_info().address);
    while (!client_info().status)
        turn_with_a_copy();
    MENTIONS(rig.log, "max_connections");
}

TEST(calls_past_the_servers_credits_wait_their_turn)
{
    options.credits = 3;
    open_server();
    options.credits = 0;
    open_client(server_info().address);
    launch_some(1, 1);
    land(&flights[0]);
    rig.holds = true;
    launch_some(40, 301);
    for (size_t i = 0; i < 40; i++) {
        size_t due = i + 3 < 40 ? i + 3 : 40;
        UNTIL(rig.held_count >= due);
        if (!i)
            settle();
        EQUAL(rig.held_count, due);
        EQUAL(rig.held[i].arguments.seed, 2 * i);
        OK(release(i));
    }
    for (size_t i = 0; i < 40; i++)
        land(&flights[i]);
    if (target.bits & ON_NATIVE)
        AT_MOST(server_info().most_in_flight, 3 + 1);
    if (target.bits & ON_CHUNKS)
        EQUAL(client_info().most_in_flight, 3);
}

TEST(a_flood_of_mixed_calls_keeps_every_byte)
{
    size_t count = SCALED(2000, 300);
    options.max_results = MIB;
    open_pair();
    uint32_t state = 1;
    for (u_int i = 0; i < count; i++) {
        u_int sizes[2];
        for (size_t way = 0; way < 2; way++) {
            state = state * 1664525 + 1013904223;
            sizes[way] = (state >> 8) % (state >> 27 ? 6000 : SCALED(1000000, 300000));
        }
        flights[i] = (struct flight){.arguments = make_blob(2 * i, sizes[0], sizes[1])};
        launch(&flights[i], i % 3 ? SWAP_MARKED : SWAP_PLAIN, 0);
    }
    for (size_t i = 0; i < count; i++)
        land(&flights[i]);
    EQUAL(rig.served, count);
    EQUAL(client_info().connections, 1);
    CHECK(client_info().most_in_flight >= 32);
}

TEST(a_timeout_leaves_other_calls_alone)
{
    open_pair();
    rig.holds = true;
    launch_some(2, 5000);
    UNTIL(rig.held_count == 2);
    struct flight brief = {.arguments = make_blob(9, 0, 0)},
                  next = {.arguments = make_blob(5, 1, 1)};
    launch(&brief, SWAP_MARKED, 30);
    ended_with(&brief, RPC_TIMEDOUT);
    UNTIL(rig.held_count == 3);
    rig.holds = false;
    launch(&next, SWAP_MARKED, 0);
    land(&next);
    OK(release(2));
    for (size_t i = 0; i < 2; i++) {
        OK(release(i));
        land(&flights[i]);
    }
}

TEST(a_late_long_reply_leaves_other_calls_alone)
{
    options.max_results = 100 * KIB;
    open_pair();
    rig.holds = true;
    launch_some(1, 5000);
    struct flight brief = {.arguments = make_blob(9, 0, 50000)};
    launch(&brief, SWAP_PLAIN, SCALED(30, 300));
    UNTIL(rig.held_count == 2);
    ended_with(&brief, RPC_TIMEDOUT);
    OK(release(1));
    OK(release(0));
    land(&flights[0]);
}

TEST(closing_a_client_ends_each_call_once)
{
    open_pair();
    rig.holds = true;
    launch_some(50, 300);
    UNTIL(rig.held_count == 32);
    vbl_rpc_client_close(rig.client);
    EQUAL(rig.finished, 50);
    for (size_t i = 0; i < 50; i++)
        ended_with(&flights[i], RPC_INTR);
    settle();
    rig.holds = false;
    for (size_t i = 0; i < rig.held_count; i++) {
        int code = release(i);
        CHECK(code == 0 || code == -EPIPE);
    }
    settle();
}

static void close_client(void *user, const struct rpc_err *outcome)
{
    enum clnt_stat *seen = user;
    seen[rig.finished++] = outcome->re_status;
    vbl_rpc_client_close(rig.client);
    CHECK(outcome->re_status == RPC_INTR || rig.finished == 3);
    EQUAL(vbl_rpc_start(rig.client, &(struct vbl_rpc_call){.size = sizeof(struct vbl_rpc_call)}),
          -EPIPE);
}

TEST(a_callback_may_close_its_client)
{
    open_pair();
    enum clnt_stat seen[3];
    struct vbl_rpc_call call =
        VBL_INIT(call, .flags = VBL_MORE, .done = close_client, .context = seen);
    for (size_t i = 0; i < COUNT(seen); i++)
        OK(vbl_rpc_start(rig.client, &call));
    UNTIL(rig.finished);
    settle();
    EQUAL(rig.finished, 3);
    CHECK(seen[0] == RPC_SUCCESS && seen[1] == RPC_INTR && seen[2] == RPC_INTR);
}

TEST(a_close_ends_the_calls_that_fail_with_the_callbacks_own)
{
    open_pair();
    enum clnt_stat seen[3];
    struct vbl_rpc_call call = VBL_INIT(call, .done = close_client, .context = seen);
    for (size_t i = 0; i < COUNT(seen); i++)
        OK(vbl_rpc_start(rig.client, &call));
    vbl_rpc_server_close(rig.server);
    UNTIL(rig.finished);
    CHECK(seen[0] == RPC_CANTRECV && seen[1] == RPC_INTR && seen[2] == RPC_INTR);
}

TEST_ON(ON_RECORDS, closed_servers_do_not_pile_up)
{
    enum { SERVERS = 200 };
    connection.linger_ms = VBL_OFF;
    open_pair();
    size_t before = heap_in_use();
    for (int i = 0; i < SERVERS; i++) {
        vbl_rpc_server_close(rig.server);
        open_server();
    }
    settle();
    AT_MOST(heap_in_use(), before + (size_t)SERVERS * 100);
}

TEST(a_closing_server_sends_what_it_has_answered)
{
    open_pair();
    connection.linger_ms = 60000;
    vbl_rpc_server_close(rig.server);
    vbl_rpc_client_close(rig.client);
    settle();
    open_pair();
    rig.holds = true;
    launch_some(3, SCALED(2 * MIB, 200 * KIB));
    UNTIL(rig.held_count == 3);
    OK(release(0));
    OK(release(1));
    vbl_rpc_server_close(rig.server);
    land(&flights[0]);
    land(&flights[1]);
    ended_with(&flights[2], RPC_CANTRECV);
    EQUAL(release(2), -EPIPE);
}

static void keep_outcome(void *user, const struct rpc_err *outcome)
{
    *(struct rpc_err *)user = *outcome;
    rig.finished++;
}

static struct rpc_err outcome_of(rpcproc_t procedure, AUTH *auth, u_int *result)
{
    struct rpc_err outcome;
    struct vbl_rpc_call call = VBL_INIT(
        call, .procedure = procedure, .auth = auth, .results = result,
        .decode = result ? (xdrproc_t)xdr_u_int : NULL, .done = keep_outcome, .context = &outcome);
    rig.finished = 0;
    OK(vbl_rpc_start(rig.client, &call));
    UNTIL(rig.finished);
    return outcome;
}

static void never(void *user, struct vbl_rpc_request *request)
{
    (void)user, (void)request;
    fail("the wrong version was called");
}

TEST(handlers_get_credentials_and_can_refuse)
{
    open_pair();
    AUTH *auth = authunix_create("test", 4321, 100, 0, NULL);
    u_int uid = 0;
    EQUAL(outcome_of(LOOK, auth, &uid).re_status, RPC_SUCCESS);
    EQUAL(uid, 4321);
    auth_destroy(auth);
    EQUAL(outcome_of(LOOK, NULL, &uid).re_why, AUTH_TOOWEAK);
    EQUAL(outcome_of(77, NULL, NULL).re_status, RPC_PROCUNAVAIL);
    EQUAL(outcome_of(SWAP_PLAIN, NULL, NULL).re_status, RPC_CANTDECODEARGS);

    EQUAL(vbl_rpc_register(rig.server, PROBE, PROBE_2, never, NULL), -EEXIST);
    OK(vbl_rpc_register(rig.server, PROBE, 6, never, NULL));
    OK(vbl_rpc_dial(rig.rpc, server_info().address, PROBE, 4, &options, &rig.client));
    struct rpc_err outcome = outcome_of(NULLPROC, NULL, NULL);
    EQUAL(outcome.re_status, RPC_PROGVERSMISMATCH);
    CHECK(outcome.re_vers.low == PROBE_2 && outcome.re_vers.high == 6);
    OK(vbl_rpc_dial(rig.rpc, server_info().address, PROBE + 1, 2, &options, &rig.client));
    EQUAL(outcome_of(NULLPROC, NULL, NULL).re_status, RPC_PROGUNAVAIL);
}

TEST(a_client_too_many_is_turned_away)
{
    options.max_connections = 1;
    open_pair();
    vbl_rpc_client *first = rig.client;
    open_client(server_info().address);
    enum clnt_stat status = outcome_of(NULLPROC, NULL, NULL).re_status;
    CHECK(status == RPC_CANTSEND || status == RPC_CANTRECV);
    MENTIONS(rig.log, "max_connections");
    vbl_rpc_client_close(first);
    while (HERE(outcome_of(NULLPROC, NULL, NULL).re_status) != RPC_SUCCESS)
        ;
}

TEST_ON(ON_NATIVE_TCP, a_silent_client_is_dropped_after_the_accept_timeout)
{
    connection.timeout_ms = 50;
    open_server();
    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons((uint16_t)strtol(strrchr(server_info().address, ':') + 1, NULL, 10)),
        .sin_addr.s_addr = inet_addr(host)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    EQUAL(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    UNTIL(poll(&(struct pollfd){.fd = fd, .events = POLLRDHUP}, 1, 0) == 1);
    close(fd);
}

/* The marked item comes last, and something else before it. */
struct preceded {
    blob marked, first;
};

static bool_t xdr_preceded(XDR *xdr, struct preceded *both)
{
    return xdr_blob(xdr, &both->first) && xdr_blob(xdr, &both->marked);
}

TEST_ON(ON_CHUNKS, a_result_that_shares_the_marked_items_memory_stays_itself)
{
    open_pair();
    rig.holds = true;
    blob arguments = make_blob(1, 0, 9000);
    struct preceded got = {0}, sent = {.marked = make_blob(2, 101, 0)};
    sent.first = sent.marked;
    sent.first.data.data_len = 10;
    struct rpc_err outcome;
    struct vbl_rpc_call call =
        VBL_INIT(call, .procedure = SWAP_MARKED, .encode = (xdrproc_t)xdr_blob,
                 .arguments = &arguments, .decode = (xdrproc_t)xdr_preceded, .results = &got,
                 .done = keep_outcome, .context = &outcome);
    OK(vbl_rpc_start(rig.client, &call));
    UNTIL(rig.held_count);
    OK(vbl_rpc_reply(rig.held[0].request, (xdrproc_t)xdr_preceded, &sent));
    UNTIL(rig.finished);
    EQUAL(outcome.re_status, RPC_SUCCESS);
    check_answer(&got.first, 1, 10);
    check_answer(&got.marked, 1, 101);
    free_blob(&sent.marked);
    free_blob(&arguments);
}

TEST(a_reply_cannot_overrun_the_callers_buffer)
{
    enum { ROOM = 100 };
    open_pair();
    rig.holds = true;
    char *buffer = malloc(ROOM);
    struct flight flight = {.arguments = make_blob(1, 0, ROOM), .results.data.data_val = buffer};
    launch(&flight, SWAP_MARKED, 0);
    UNTIL(rig.held_count);
    rig.held[0].arguments.count = ROOM + 1;
    OK(release(0));
    ended_with(&flight, RPC_CANTDECODERES);
    free(buffer);
}

TEST_ON(ON_NATIVE_TCP, calls_survive_lost_paths_and_run_once)
{
    enum { CALLS = 300, CUTS = 5 };
    open_pair();
    rig.holds = true;
    launch_some(CALLS, 211);
    struct vbl_conn_info about = VBL_INIT(about);
    for (size_t i = 0; i < CALLS; i++) {
        UNTIL(rig.held_count > i);
        EQUAL(rig.held[i].arguments.seed, 2 * i);
        if (i % (CALLS / CUTS) == 10)
            cut();
        OK(release(i));
    }
    for (size_t i = 0; i < CALLS; i++)
        land(&flights[i]);
    EQUAL(rig.served, CALLS);
    EQUAL(client_info().connections, 1);
    vbl_conn_info(client_info().conn, &about);
    CHECK(about.epoch > 1);
}
