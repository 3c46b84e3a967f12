/* What only RDMA has: devices, pinned memory, and falling back when they cannot be had. */
#include "rig.h"

#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>

static void need_lab(void)
{
    if (!in_lab)
        skip("it needs the lab's devices");
}

static void find_port(void *device, const struct vbl_port_info *port)
{
    if (strcmp(port->device, *(const char **)device) != 0 || !port->active)
        return;
    EQUAL(port->size, sizeof *port);
    CHECK(port->error == 0 && port->port > 0 && port->state[0] && port->transport[0]);
    CHECK(port->mtu >= 256 && port->mtu <= port->max_mtu && port->gid_count > 0);
    CHECK(port->gids[0].address[0] && port->gids[0].type[0]);
    EQUAL(access(port->file, R_OK | W_OK), 0);
    *(const char **)device = "found";
}

/* network.sh runs this on unusual links, and names the device that must serve them. */
TEST_ON(ON_VERBS, addressing_finds_the_device_from_the_route)
{
    connect_with(NULL, NULL);
    exchange(100000);
    const char *device = info_of(client.conn).device, *wanted = getenv("WANTED_DEVICE");
    SAME_TEXT(info_of(server.conn).device, wanted ? wanted : device);
    SAME_TEXT(device, wanted ? wanted : device);
    CHECK(vbl_survey(find_port, &device) > 0);
    SAME_TEXT(device, "found");
}

TEST_ON(ON_VERBS, addressing_two_devices_in_one_loop)
{
    static const char *const ips[] = {"203.0.113.1", "198.51.100.1"};
    vbl_conn *conns[2][2];
    need_lab();
    listen_at(address_of("0.0.0.0", 0), NULL);
    for (int i = 0; i < 2; i++) {
        /* After its head start, the address that HOST:PORT reached has to race the other. */
        for (int64_t deadline = patience();; hang_up()) {
            int64_t began = now_ms();
            dial_to(address_of(ips[i], listener_info().port), NULL);
            establish();
            if (strstr(info_of(client.conn).device, i ? "0" : "1") || target.bit != ON_BEST_RDMA ||
                now_ms() - began < 250 || now_ms() > deadline)
                break;
        }
        conns[i][0] = client.conn;
        conns[i][1] = server.conn;
    }
    for (int i = 0; i < 2; i++) {
        client.conn = conns[i][0];
        server.conn = conns[i][1];
        exchange(100000);
        MENTIONS(info_of(client.conn).device, i ? "0" : "1");
        MENTIONS(info_of(server.conn).device, i ? "0" : "1");
    }
}

TEST_ON(ON_NAMED_RDMA, addressing_source_is_used)
{
    connect_with(OPTIONS(.source = host), NULL);
    MENTIONS(info_of(client.conn).local, host);
    exchange(100);
}

TEST_ON(ON_VERBS, verbs_settings_are_taken_and_clamped)
{
    struct vbl_options *options =
        OPTIONS(.tos = 96, .rdma_ack_timeout = 20, .rdma_retries = 5, .rdma_rnr_retries = 3,
                .rdma_send_depth = 10000000, .rdma_recv_depth = 10000000);
    connect_with(options, options);
    exchange(MIB);
}

/* A doorbell moves no more 8 KiB buffers than either queue is deep. */
TEST_ON(ON_NAMED_RDMA, verbs_depths_come_from_the_environment)
{
    static const char *const names[] = {"VERBLINE_RDMA_SEND_DEPTH", "VERBLINE_RDMA_RECV_DEPTH"};
    struct vbl_options *deep = OPTIONS(.rdma_send_depth = 64, .rdma_recv_depth = 64);
    for (size_t i = 0; i < COUNT(names); i++) {
        note("%s", names[i]);
        setenv(names[i], "2", 1);
        connect_with(deep, deep);
        exchange(MIB);
        CHECK(counters_of(client.conn).doorbells >= MIB / (2 * 8 * KIB));
        unsetenv(names[i]);
    }
}

/* Checks that HOST:PORT stays on TCP with both ends told why, and that rdma:// fails. */
static void expect_no_rdma(int error, const char *reason)
{
    dial_with(NULL);
    if (target.bit & ON_NAMED_RDMA) {
        CLOSED(&client, -error);
        MENTIONS(info_of(client.conn).error, reason);
        return;
    }
    if (server.loop)
        accept_request();
    await_connected(VBL_TCP);
    exchange(100000);
    UNTIL(strstr(info_of(client.conn).why_not_rdma, reason));
    UNTIL(!server.conn || strstr(info_of(server.conn).why_not_rdma, reason));
    EQUAL(info_of(client.conn).path, VBL_TCP);
    hang_up();
}

TEST_ON(ON_VERBS, memory_past_the_pinned_budget_is_refused)
{
    setenv("VERBLINE_PINNED_BUDGET", "4k", 1);
    start(&client, LOOP_OPTIONS(.pinned_budget = 256 * MIB));
    unsetenv("VERBLINE_PINNED_BUDGET");
    listen_with(NULL);
    expect_no_rdma(ENOMEM, "budget");
    EQUAL(totals_of(&client).pinned_bytes, 0);
}

TEST_ON(ON_BEST_RDMA, memory_budget_keeps_newcomers_on_tcp)
{
    const size_t budget = 512 * KIB;
    start(&server, LOOP_OPTIONS(.pinned_budget = budget));
    connect_with(NULL, NULL);
    vbl_conn *first[] = {client.conn, server.conn};
    for (int count = 1; info_of(client.conn).path == VBL_RDMA; count++) {
        AT_MOST(count, budget / (16 * KIB));
        dial_with(NULL);
        accept_request();
        EXPECT(&client, VBL_CONNECTED);
        EXPECT(&server, VBL_CONNECTED);
        UNTIL(info_of(client.conn).path == VBL_RDMA ||
              strstr(info_of(client.conn).why_not_rdma, "budget"));
        exchange(20000);
        AT_MOST(totals_of(&server).pinned_bytes, budget);
    }
    client.conn = first[0];
    server.conn = first[1];
    exchange(MIB);
}

static void become_nobody(rlim_t locked)
{
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){locked, locked}), 0);
    EQUAL(setuid(65534), 0);
}

static void dial_with_64_kib(void)
{
    become_nobody(64 * KIB);
    expect_no_rdma(ENOMEM, "ulimit -l");
}

TEST_ON(ON_VERBS, memory_lock_limit_is_named)
{
    need_lab();
    server.handler = echo;
    await_exit(spawn_client(dial_with_64_kib, NULL));
}

TEST_ON(ON_VERBS, memory_lock_limit_of_8_mib_is_enough)
{
    need_lab();
    become_nobody(8 * MIB);
    connect_with(NULL, NULL);
    exchange(2 * MIB);
}

static void hide_devices(void)
{
    if (access("/dev/infiniband", F_OK) != 0)
        return;
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        skip("this user cannot make a mount namespace");
    EQUAL(mount("none", "/dev/infiniband", "tmpfs", 0, NULL), 0);
}

static void dial_without_devices(void)
{
    hide_devices();
    expect_no_rdma(ENODEV, "RDMA");
}

TEST_ON(ON_VERBS, fallback_when_the_dialler_has_no_device)
{
    need_lab();
    server.handler = echo;
    await_exit(spawn_client(dial_without_devices, NULL));
}

TEST_ON(ON_BEST_RDMA, fallback_when_the_listener_has_no_device)
{
    need_lab();
    int go[2];
    EQUAL(pipe(go), 0);
    pid_t child = fork();
    if (child == 0) {
        EQUAL(read(go[0], server.address, sizeof server.address), sizeof server.address);
        expect_no_rdma(ENODEV, "RDMA");
        _exit(0);
    }
    hide_devices();
    listen_with(NULL);
    MENTIONS(listener_info().why_not_rdma, "RDMA");
    server.handler = echo;
    EQUAL(write(go[1], server.address, sizeof server.address), sizeof server.address);
    await_exit(child);
}

TEST_ON(ONCE, fallback_is_not_for_a_named_scheme)
{
    hide_devices();
    listen_with(NULL);
    FAILS(vbl_listen(server.loop, "rdma://127.0.0.1:0", NULL, &client.listener), ENODEV);
    dial_to(text("rdma://127.0.0.1:%d", listener_info().port), NULL);
    CLOSED(&client, -ENODEV);
    MENTIONS(info_of(client.conn).error, "RDMA");
    QUIET(&server);
}
