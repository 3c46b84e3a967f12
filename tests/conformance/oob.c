/* rdma-oob://: what goes into a queue pair, and HOST:PORT's use of it. */
#include "raw_rdma.h"

#include <infiniband/verbs.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define GID_OF_LAB0 "00000000000000000000ffffc6336401"
#define GID_OF_LAB1 "00000000000000000000ffffcb007101"
#define IPV6_GID_OF_LAB0 "20010db8000000000000000000000001"

/* No device tells its service level or traffic class, so the linker puts a spy in the way. */
typedef int modify_fn(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask);
modify_fn real_modify __asm__("__real_vbl_call_ibv_modify_qp");
modify_fn spy_modify __asm__("__wrap_vbl_call_ibv_modify_qp");

static _Thread_local struct ibv_qp_attr last_rtr;

int spy_modify(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    if (attributes->qp_state == IBV_QPS_RTR)
        last_rtr = *attributes;
    return real_modify(qp, attributes, mask);
}

enum { QPN_AT = 5, PSN_AT = 14, PEER_QPN_AT = 23, GID_AT = 32 };

static unsigned long field(const char *record, int at)
{
    EQUAL(strlen(record), 64);
    return strtoul(record + at, NULL, 16);
}

static void need_lab(void)
{
    if (!in_lab)
        skip("it needs the lab's devices");
}

static void check_both_use(const char *device, const char *gid)
{
    exchange(100000);
    for (int i = 0; i < 2; i++) {
        struct vbl_conn_info info = info_of(i ? server.conn : client.conn);
        SAME_TEXT(info.device, device);
        SAME_TEXT(info.local_record + GID_AT, gid);
    }
}

TEST_ON(ON_OOB, oob_state_and_records_can_be_asked_for)
{
    connect_with(NULL, NULL);
    struct vbl_conn_info ends[] = {info_of(client.conn), info_of(server.conn)};
    for (int i = 0; i < 2; i++) {
        const char *ours = ends[i].local_record, *as_seen = ends[!i].remote_record;
        SAME_TEXT(ends[i].qp_state, "RTS");
        SAME_TEXT(as_seen, ours);
        CHECK(field(ours, QPN_AT) != 0);
        EQUAL(field(ours, PEER_QPN_AT), field(ends[!i].local_record, QPN_AT));
    }
}

TEST_ON(ON_RDMA | ON_TCP, oob_facts_are_empty_elsewhere)
{
    connect_with(NULL, NULL);
    struct vbl_conn_info info = info_of(client.conn);
    SAME_TEXT(info.manager, target.bit == ON_TCP ? "" : "rdma-cm");
    CHECK(!info.qp_state[0] && !info.local_record[0] && !info.remote_record[0] && !info.mtu);
}

TEST_ON(ON_OOB, oob_psn_is_random)
{
    unsigned long ones = 0, zeros = 0;
    listen_with(NULL);
    for (int i = 0; i < 16; i++) {
        dial_with(NULL);
        establish();
        unsigned long ours = field(info_of(client.conn).local_record, PSN_AT);
        unsigned long theirs = field(info_of(client.conn).remote_record, PSN_AT);
        ones |= ours | theirs;
        zeros |= ~ours | ~theirs;
        hang_up();
    }
    EQUAL(ones, 0xffffff);
    EQUAL(zeros, ~0UL);
}

TEST_ON(ON_OOB, oob_gid_follows_the_local_address)
{
    static const char *const cases[][3] = {{"198.51.100.1", "rxe0", GID_OF_LAB0},
                                           {"203.0.113.1", "rxe1", GID_OF_LAB1},
                                           {"[2001:db8::1]", "rxe0", IPV6_GID_OF_LAB0}};
    need_lab();
    listen_at(address_of("*", 0), NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        dial_to(address_of(cases[i][0], listener_info().port), NULL);
        establish();
        check_both_use(cases[i][1], cases[i][2]);
    }
}

static void find_gid(void *address_then_index, const struct vbl_port_info *port)
{
    for (size_t i = 0; i < port->gid_count; i++)
        if (strcmp(port->gids[i].address, address_then_index) == 0)
            sprintf(address_then_index, "%d", port->gids[i].index);
}

TEST_ON(ON_OOB, oob_device_port_and_gid_can_be_forced)
{
    char index[48] = "2001:db8::1";
    need_lab();
    struct vbl_options *forced = OPTIONS(.rdma_device = "rxe1", .rdma_device_port = 1);
    listen_at(address_of("127.0.0.1", 0), forced);
    dial_with(forced);
    establish();
    check_both_use("rxe1", GID_OF_LAB1);

    vbl_survey(find_gid, index);
    setenv("VERBLINE_RDMA_DEVICE", "rxe0", 1);
    setenv("VERBLINE_RDMA_GID_INDEX", index, 1);
    connect_with(forced, forced);
    check_both_use("rxe0", IPV6_GID_OF_LAB0);
}

TEST_ON(ON_OOB, oob_service_level_and_traffic_class_can_be_forced)
{
    struct vbl_options *forced = OPTIONS(.rdma_service_level = 5, .tos = 104);
    connect_with(forced, forced);
    exchange(100000);
    EQUAL(last_rtr.ah_attr.sl, 5);
    EQUAL(last_rtr.ah_attr.grh.traffic_class, 104);
}

static void set_default_tos(int tos)
{
    FILE *file = fopen("/sys/kernel/config/rdma_cm/rxe0/ports/1/default_roce_tos", "w");
    CHECK(file);
    fprintf(file, "%d\n", tos);
    EQUAL(fclose(file), 0);
}

TEST_ON(ON_OOB, oob_traffic_class_is_the_hosts_default)
{
    need_lab();
    EQUAL(unshare(CLONE_NEWNS), 0);
    EQUAL(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
    EQUAL(mount("none", "/sys/kernel/config", "configfs", 0, NULL), 0);
    CHECK(mkdir("/sys/kernel/config/rdma_cm/rxe0", 0755) == 0 || errno == EEXIST);
    set_default_tos(106);
    connect_with(NULL, NULL);
    set_default_tos(0);
    EQUAL(rmdir("/sys/kernel/config/rdma_cm/rxe0"), 0);
    exchange(100000);
    EQUAL(last_rtr.ah_attr.grh.traffic_class, 106);
}

TEST_ON(ON_OOB &UNKEYED, oob_smaller_mtu_wins)
{
    static const int cases[][3] = {{0, 0, 4096}, {512, 0, 512}, {0, 256, 256}, {2048, 1024, 1024}};
    need_lab();
    for (size_t i = 0; i < COUNT(cases); i++) {
        connect_with(OPTIONS(.rdma_mtu = cases[i][0]), OPTIONS(.rdma_mtu = cases[i][1]));
        EQUAL(info_of(client.conn).mtu, cases[i][2]);
        EQUAL(info_of(server.conn).mtu, cases[i][2]);
        EQUAL(128 << last_rtr.path_mtu, cases[i][2]);
        exchange(100000);
    }
    connect_raw(NULL, NULL);
    EQUAL(info_of(client.conn).mtu, 1024);
    EQUAL(128 << last_rtr.path_mtu, 1024);
}

TEST_ON(ON_OOB, oob_bad_values_fail_at_once)
{
    const struct vbl_options *cases[] = {
        OPTIONS(.rdma_mtu = 128),       OPTIONS(.rdma_mtu = 1500),
        OPTIONS(.rdma_mtu = 8192),      OPTIONS(.rdma_device_port = 256),
        OPTIONS(.rdma_gid_index = 256), OPTIONS(.rdma_service_level = 16)};
    listen_with(NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        FAILS(vbl_dial(server.loop, server.address, cases[i], &client.conn), EINVAL);
        FAILS(vbl_listen(server.loop, fresh_address(), cases[i], &client.listener), EINVAL);
    }
}

TEST_ON(ON_OOB, oob_missing_device_port_or_gid_ends_the_dial)
{
    const struct vbl_options *cases[] = {OPTIONS(.rdma_device = "none0"),
                                         OPTIONS(.rdma_device_port = 77),
                                         OPTIONS(.rdma_gid_index = 77)};
    listen_with(NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        dial_with(cases[i]);
        CLOSED(&client, -ENODEV);
        MENTIONS(info_of(client.conn).error, "forced");
    }
    QUIET(&server);
}

TEST_ON(ON_OOB, oob_dial_reaches_a_best_path_listener)
{
    listen_at(text("%s:0", host), NULL);
    dial_to(address_of(host, listener_info().port), NULL);
    establish();
    exchange(100000);
    hang_up();
}

static void hide_rdma_cm(void)
{
    EQUAL(unshare(CLONE_NEWNS), 0);
    EQUAL(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
    EQUAL(mount("/dev/null", "/dev/infiniband/rdma_cm", NULL, MS_BIND, NULL), 0);
    EQUAL(mount(NULL, "/dev/infiniband/rdma_cm", NULL, MS_BIND | MS_REMOUNT | MS_NODEV, NULL), 0);
}

static void rise_without_rdma_cm(void)
{
    dial_with(NULL);
    if (on_iwarp()) {
        await_connected(VBL_TCP);
        UNTIL(strstr(info_of(client.conn).why_not_rdma, "/dev/infiniband"));
    } else {
        await_connected(VBL_RDMA);
        SAME_TEXT(info_of(client.conn).manager, "oob");
    }
    exchange(100000);
    hang_up();
}

/* The two ends are two processes, so that only one of them loses the file. */
static void fall_back(bool listener_lacks_it)
{
    int fds[2];
    need_lab();
    EQUAL(pipe(fds), 0);
    pid_t child = fork();
    if ((child != 0) == listener_lacks_it)
        hide_rdma_cm();
    if (child == 0) {
        EQUAL(read(fds[0], server.address, sizeof server.address), sizeof server.address);
        rise_without_rdma_cm();
        _exit(0);
    }
    listen_with(NULL);
    server.handler = echo;
    EQUAL(write(fds[1], server.address, sizeof server.address), sizeof server.address);
    await_exit(child);
}

TEST_ON(ON_BEST_RDMA, oob_serves_a_dialler_without_rdma_cm)
{
    fall_back(false);
}

TEST_ON(ON_BEST_RDMA, oob_serves_a_listener_without_rdma_cm)
{
    fall_back(true);
}

TEST_ON(ON_OOB, oob_needs_no_rdma_cm)
{
    need_lab();
    hide_rdma_cm();
    connect_with(NULL, NULL);
    exchange(100000);
    FAILS(vbl_listen(server.loop, text("rdma://%s:0", host), NULL, &client.listener), ENODEV);
}

TEST_ON(ON_RDMA &UNKEYED, oob_says_that_it_cannot_work_on_iwarp)
{
    static const char *const schemes[] = {"rdma-oob", "rdma-oob+raw"};
    if (!on_iwarp())
        skip("the device is not iWARP");
    listen_at(text("%s:0", host), NULL);
    for (size_t i = 0; i < COUNT(schemes); i++) {
        dial_to(text("%s://%s", schemes[i], server.address), NULL);
        CLOSED(&client, -ENOTSUP);
        MENTIONS(info_of(client.conn).error, "iWARP");
        FAILS(vbl_listen(server.loop, text("%s://%s:0", schemes[i], host), NULL, &client.listener),
              ENOTSUP);
        MENTIONS(vbl_last_error(), "iWARP");
    }
}
