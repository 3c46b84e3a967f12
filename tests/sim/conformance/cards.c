/* What only the simulated fabric can show of how the library treats the card that CARD names. */
#include "conformance/call.h"
#include "conformance/raw_rdma.h"

#include <sys/resource.h>

#include "fabric.h"

#define USUAL_LIMIT (8 * MIB)

static bool card_is(const char *name)
{
    return strcmp(card_name(), name) == 0;
}

static void need_card(const char *name)
{
    if (!card_is(name))
        skip(text("it is for %s", name));
}

static void limit_locked_memory(rlim_t size)
{
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){size, size}), 0);
}

/* ---- Features ---- */

static const struct expected {
    const char *card, *driver;
    unsigned inline_size, read_depth;
    const char *refused;
} expectations[] = {
    {"plain", "unknown", 256, 16, ""},
    {"rxe", "rxe", 256, 128, "xrc"},
    {"siw", "siw", 64, 128, "windows xrc"},
    {"mlx5", "mlx5", 256, 16, ""},
    {"mlx4", "mlx4", 256, 128, ""},
    {"bnxt_re", "bnxt_re", 96, 126, "windows xrc"},
    {"irdma", "irdma", 101, 255, "srq windows xrc"},
    {"irdma-iwarp", "irdma", 48, 127, "srq windows xrc"},
    {"cxgb4", "cxgb4", 256, 32, "srq windows xrc"},
    {"qedr", "qedr", 256, 32, "srq windows xrc"},
    {"qedr-iwarp", "qedr", 128, 32, "srq windows xrc"},
    {"erdma", "erdma", 96, 128, "srq windows xrc"},
    {"hfi1", "hfi1", 0, 255, "inline windows xrc"},
    {"mana", "mana", 0, 16, "inline srq windows xrc relaxed_ordering"},
    {"boaster", "boaster", 0, 4, "inline gather srq windows xrc"},
};

static const struct expected *expected(void)
{
    for (size_t i = 0; i < COUNT(expectations); i++)
        if (card_is(expectations[i].card))
            return &expectations[i];
    fail("nothing is expected of %s", card_name());
}

static bool refuses(const char *feature)
{
    return strstr(expected()->refused, feature) != NULL;
}

static void check_features(void *unused, const struct vbl_port_info *port)
{
    (void)unused;
    SAME_TEXT(port->driver, expected()->driver);
    SAME_TEXT(port->firmware, "1.2.3");
    SAME_TEXT(port->why_not, "");
    EQUAL(port->feature_count, 7);
    for (size_t i = 0; i < port->feature_count; i++) {
        const struct vbl_feature_info *feature = &port->features[i];
        note("%s: %s", feature->name, feature->reason);
        EQUAL(feature->amount == 0, refuses(feature->name));
        CHECK(feature->reason[0]);
        if (strcmp(feature->name, "inline") == 0)
            EQUAL(feature->amount, expected()->inline_size);
        if (strcmp(feature->name, "read_depth") == 0)
            EQUAL(feature->amount, expected()->read_depth);
    }
}

TEST_ON(ON_RDMA, card_gets_all_the_inline_bytes_that_it_takes)
{
    connect_with(NULL, NULL);
    for (size_t size = 0; size < 300; size++)
        exchange(size);
    EQUAL(card_inline_size(), expected()->inline_size);
    EQUAL(kernel_shared_queues(), refuses("srq") ? 0 : 2);
}

TEST_ON(ON_RDMA, card_features_are_tried_once_in_a_process_and_briefly)
{
    int64_t began = now_ms();
    int ports = vbl_survey(check_features, NULL), loopbacks = card_loopbacks();
    AT_MOST(now_ms() - began, 2 * 40); /* for two devices */
    CHECK(ports >= 2 && (loopbacks == 0) == on_iwarp());
    connect_with(NULL, NULL);
    EQUAL(card_loopbacks(), loopbacks);
}

TEST_ON(ON_RDMA, card_without_xrc_refuses_to_listen_for_it)
{
    if (!refuses("xrc"))
        skip("the card has XRC");
    start(&server, NULL);
    FAILS(vbl_listen(server.loop, text("rdma-xrc://%s:0", host), NULL, &server.listener), ENOTSUP);
    MENTIONS(vbl_last_error(), "does not support XRC");
}

static void check_unusable(void *unused, const struct vbl_port_info *port)
{
    (void)unused;
    SAME_TEXT(port->transport, "other");
    SAME_TEXT(port->driver, "efa");
    MENTIONS(port->why_not, "no reliable connections");
    EQUAL(port->feature_count, 0);
}

TEST_ON(ON_BEST_RDMA, card_without_reliable_connections_leaves_them_on_tcp)
{
    need_card("efa");
    EQUAL(vbl_survey(check_unusable, NULL), 2);
    listen_with(NULL);
    dial_with(NULL);
    accept_request();
    await_connected(VBL_TCP);
    exchange(100000);
    UNTIL(strstr(info_of(client.conn).why_not_rdma, "no reliable connections"));
    EQUAL(info_of(client.conn).path, VBL_TCP);
    FAILS(vbl_listen(client.loop, text("rdma://%s:0", host), NULL, &client.listener), ENODEV);
    MENTIONS(vbl_last_error(), "no reliable connections");
}

/* ---- Errors ---- */

TEST_ON(ON_RDMA, card_that_refuses_a_post_is_quoted)
{
    connect_with(OPTIONS(.resume_ms = VBL_OFF), NULL);
    exchange(100);
    card_refuse_next_send();
    SEND(&client, 1, 100);
    CLOSED(&client, -ECONNRESET);
    MENTIONS(info_of(client.conn).error, strerror(ENOMEM));
}

TEST_ON(ON_RDMA, card_that_is_removed_leaves_no_descriptor)
{
    int before = open_descriptors();
    connect_with(OPTIONS(.resume_ms = VBL_OFF), OPTIONS(.resume_ms = VBL_OFF));
    exchange(100);
    card_remove();
    CLOSED(&client, -ECONNRESET);
    finish_both();
    EQUAL(open_descriptors(), before);
}

/* Soft-iWARP takes its ports from TCP, and the draining server has given its TCP socket away. */
TEST_ON(ON_BEST_RDMA, card_that_returns_as_iwarp_leaves_the_main_port_free)
{
    static struct service old, next;
    const struct vbl_server_options *serving = SERVING(.connection = OPTIONS(.restartable = true));
    need_card("mlx5");
    serve(&old, NULL, serving);
    vbl_client *caller = connect_client(old.address, NULL);
    start_call(caller, TEXT_BODY("hold"), LONG_MS, 0);
    CALL_UNTIL(caller, old.held_count);
    card_remove();
    idle(caller, 1000);
    serve(&next, old.address, serving);
    vbl_server_close(next.server);
    card_insert("siw");
    idle(caller, 1000);
    serve(&next, old.address, serving);
    vbl_reply(old.held[0], 0, TEXT_BODY("done"));
    check_body(next_outcome(caller).body, "done", 4);
    vbl_client_close(caller);
    vbl_server_close(next.server);
    vbl_server_close(old.server);
}

TEST_ON(ON_RDMA, card_is_made_safe_for_forks_before_the_first_connection)
{
    process_use_old_kernel();
    listen_with(NULL);
    process_pin_something();
    dial_with(NULL);
    establish();
    CHECK(process_is_fork_safe());
}

static void count_fork_warnings(void *count, enum vbl_log_level level, const char *line)
{
    *(int *)count += level == VBL_LOG_WARNING && strstr(line, "RDMAV_FORK_SAFE");
}

TEST_ON(ON_RDMA, card_that_can_no_longer_be_made_safe_for_forks_earns_a_warning)
{
    static int warnings;
    process_use_old_kernel();
    process_pin_something();
    start(&client, LOOP_OPTIONS(.log = count_fork_warnings, .log_context = &warnings,
                                .log_level = VBL_LOG_WARNING));
    connect_with(NULL, NULL);
    exchange(100);
    EQUAL(warnings, 1);
}

/* ---- Locked memory ---- */

TEST_ON(ON_BEST_RDMA, card_has_100_connections_in_8_mib_and_then_tcp)
{
    spawn_echo_server(NULL);
    limit_locked_memory(USUAL_LIMIT);
    int count = 0;
    for (;; count++) {
        AT_MOST(count, USUAL_LIMIT / (24 * KIB));
        dial_with(NULL);
        EXPECT(&client, VBL_CONNECTED);
        UNTIL(!strstr(info_of(client.conn).why_not_rdma, "still being tried"));
        /* The first ones are busy, and so take all that they may. */
        exchange(count < 8 ? 4 * MIB : 20000);
        if (info_of(client.conn).path != VBL_RDMA)
            break;
    }
    note("%d connections, in %zu KiB", count, memory_pinned() / KIB);
    CHECK(count >= 100);
    EQUAL(info_of(client.conn).path, VBL_TCP);
    MENTIONS(info_of(client.conn).why_not_rdma, "ulimit -l");
}

TEST_ON(ON_BEST_RDMA, card_has_8_loops_in_8_mib_and_then_tcp)
{
    static vbl_loop *loops[USUAL_LIMIT / (128 * KIB)];
    if (!card_is("mlx5"))
        skip("where queues are not pinned, the simulated process runs out of descriptors first");
    spawn_echo_server(NULL);
    limit_locked_memory(USUAL_LIMIT);
    size_t count = 0;
    for (;; count++) {
        AT_MOST(count + 1, COUNT(loops));
        dial_with(NULL);
        EXPECT(&client, VBL_CONNECTED);
        UNTIL(!strstr(info_of(client.conn).why_not_rdma, "still being tried"));
        exchange(4 * MIB);
        if (info_of(client.conn).path != VBL_RDMA)
            break;
        loops[count] = client.loop;
        client.loop = NULL;
    }
    note("%zu loops, in %zu KiB", count, memory_pinned() / KIB);
    CHECK(count >= 8);
    EQUAL(info_of(client.conn).path, VBL_TCP);
    MENTIONS(info_of(client.conn).why_not_rdma, "ulimit -l");
    while (count)
        vbl_loop_close(loops[--count]);
}

/* It has a deep send queue, a huge page of buffers and an arena. */
static void check_generous(void)
{
    dial_with(NULL);
    await_connected(VBL_RDMA);
    exchange(MIB);
    EQUAL(card_send_depth(), 256);
    CHECK(totals_of(&client).pinned_bytes >= (refuses("gather") ? 2 : 4) * MIB);
}

TEST_ON(ON_RDMA, card_gets_deep_queues_and_arenas_under_a_large_limit)
{
    spawn_echo_server(NULL);
    limit_locked_memory(64 * MIB);
    check_generous();
}

TEST_ON(ON_RDMA, card_is_not_held_to_a_limit_that_the_process_is_exempt_from)
{
    spawn_echo_server(NULL);
    limit_locked_memory(64 * KIB);
    process_get_ipc_lock();
    check_generous();
}

/* ---- What cards reward ---- */

TEST_ON(ON_RDMA, card_gives_each_loop_another_completion_vector)
{
    connect_with(NULL, NULL);
    EQUAL(card_vectors_used(), card_is("plain") || card_is("boaster") ? 1 : 2);
}

TEST_ON(ON_RDMA, card_has_its_buffers_on_its_numa_node)
{
    need_card("mlx5");
    static const char *const ips[] = {"198.51.100.1", "203.0.113.1"};
    for (size_t i = 0; i < COUNT(ips); i++) {
        listen_at(address_of(ips[i], 0), NULL);
        dial_with(NULL);
        establish();
        exchange(MIB);
        CHECK(memory_registered() >= 8 * MIB);
        AT_MOST(memory_misplaced(), 2); /* the two bytes for probes */
        finish_both();
    }
}

TEST_ON(ON_RDMA, card_leaves_a_memory_policy_alone)
{
    need_card("mlx5");
    process_set_memory_policy();
    connect_with(NULL, NULL);
    EQUAL(memory_misplaced(), memory_registered());
}

/* The fabric itself fails any READ or WRITE that lands in such memory. */
TEST_ON(ON_RDMA, card_may_reorder_writes_to_buffers_that_nobody_polls)
{
    connect_with(NULL, NULL);
    exchange(MIB);
    EQUAL(memory_relaxed(), refuses("relaxed") ? 0 : memory_registered() - 2);
}

TEST_ON(ON_RDMA, card_keeps_the_order_in_a_raw_paths_buffers)
{
    connect_raw(NULL, NULL);
    exchange(100);
    CHECK(memory_registered() > 2);
    EQUAL(memory_relaxed(), 0);
}
