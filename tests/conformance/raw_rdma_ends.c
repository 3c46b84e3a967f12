/* Raw RDMA: peers that die, and hang-ups that are no orderly end. */
#include "raw_rdma.h"

#include <fcntl.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/wait.h>

/* A dial with data of its own has no greeting, so each end takes the other for a foreign peer. */
#define FOREIGN(...) OPTIONS(.data = "x", .data_size = 1, __VA_ARGS__)

/* ---- A dialler that asks for what Linux's 9P client does: no READs and no retries ---- */

static struct {
    struct rdma_event_channel *channel;
    struct rdma_cm_id *id;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
} ninep;

static void await_cm_event(enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    UNTIL(readable(ninep.channel->fd, 1));
    EQUAL(rdma_get_cm_event(ninep.channel, &event), 0);
    EQUAL(event->event, type);
    rdma_ack_cm_event(event);
}

static void move_ninep_to(enum ibv_qp_state state)
{
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;
    EQUAL(rdma_init_qp_attr(ninep.id, &attributes, &mask), 0);
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    EQUAL(ibv_modify_qp(ninep.qp, &attributes, mask), 0);
}

/* Its queue pair stays in INIT, where it drops every packet. */
static void connect_ninep(const struct vbl_options *listening)
{
    if (on_iwarp())
        skip("an iWARP queue pair cannot fall silent by itself");
    go_raw();
    listen_with(listening);
    struct addrinfo *found;
    EQUAL(getaddrinfo(host, NULL, &(struct addrinfo){0}, &found), 0);
    /* Both families keep the port in the same place. */
    ((struct sockaddr_in *)found->ai_addr)->sin_port =
        htons((uint16_t)strtol(strrchr(server.address, ':') + 1, NULL, 10));
    CHECK((ninep.channel = rdma_create_event_channel()));
    EQUAL(fcntl(ninep.channel->fd, F_SETFL, O_NONBLOCK), 0);
    EQUAL(rdma_create_id(ninep.channel, &ninep.id, NULL, RDMA_PS_TCP), 0);
    EQUAL(rdma_resolve_addr(ninep.id, NULL, found->ai_addr, 30000), 0);
    freeaddrinfo(found);
    await_cm_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    EQUAL(rdma_resolve_route(ninep.id, 30000), 0);
    await_cm_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
    CHECK((ninep.context = ibv_open_device(ninep.id->verbs->device)));
    CHECK((ninep.pd = ibv_alloc_pd(ninep.context)));
    CHECK((ninep.cq = ibv_create_cq(ninep.context, 2, NULL, NULL, 0)));
    struct ibv_qp_init_attr attributes = {
        .send_cq = ninep.cq, .recv_cq = ninep.cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK((ninep.qp = ibv_create_qp(ninep.pd, &attributes)));
    move_ninep_to(IBV_QPS_INIT);
    EQUAL(rdma_connect(ninep.id, &(struct rdma_conn_param){.qp_num = ninep.qp->qp_num}), 0);
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    await_cm_event(RDMA_CM_EVENT_CONNECT_RESPONSE);
    EQUAL(rdma_establish(ninep.id), 0);
}

static void close_ninep(void)
{
    rdma_disconnect(ninep.id);
    ibv_destroy_qp(ninep.qp);
    ibv_destroy_cq(ninep.cq);
    ibv_dealloc_pd(ninep.pd);
    ibv_close_device(ninep.context);
    rdma_destroy_id(ninep.id);
    rdma_destroy_event_channel(ninep.channel);
}

/* An idle connection rings the doorbell for nothing else. */
static uint64_t probes_of(const struct end *end)
{
    return counters_of(end->conn).doorbells;
}

static void await_probes(struct end *end, uint64_t count)
{
    count += probes_of(end);
    UNTIL(end->first || probes_of(end) >= count);
    QUIET(end);
}

/* ---- Liveness ---- */

TEST_ON(ON_RAW_CM, raw_silent_peer_is_noticed)
{
    connect_ninep(NULL);
    CLOSED(&server, -ECONNRESET);
    MENTIONS(info_of(server.conn).error, "answer");
    close_ninep();
}

TEST_ON(ON_RAW_CM, raw_liveness_can_be_turned_off)
{
    connect_ninep(OPTIONS(.liveness_ms = VBL_OFF));
    run_for(3000); /* by default, a probe leaves after 2.5 s */
    EQUAL(probes_of(&server), 0);
    close_ninep();
    CLOSED(&server, 0);
}

TEST_ON(ON_RAW_CM, raw_lost_probe_is_sent_again_though_the_dialler_allows_no_retry)
{
    connect_ninep(OPTIONS(.liveness_ms = 600));
    need_no_stall_of(1000);
    await_probes(&server, 1);
    run_for(100);
    move_ninep_to(IBV_QPS_RTR);
    move_ninep_to(IBV_QPS_RTS);
    await_probes(&server, 2);
    EQUAL(ibv_poll_cq(ninep.cq, 1, &(struct ibv_wc){0}), 0);
    close_ninep();
    CLOSED(&server, 0);
}

/* Whether they are READs or WRITEs depends on the device, the peer and the depths. */
TEST_ON(ON_RAW, raw_probes_need_nothing_of_the_peers_program)
{
    enum { LIVENESS = 1000 };
    const struct vbl_options *dials[] = {
        OPTIONS(.liveness_ms = LIVENESS), FOREIGN(.liveness_ms = LIVENESS),
        FOREIGN(.liveness_ms = LIVENESS, .rdma_read_depth = VBL_OFF,
                .rdma_responder_depth = VBL_OFF)};
    need_no_stall_of(LIVENESS / 2);
    for (size_t i = 0; i < (target.bit == ON_OOB ? 1 : COUNT(dials)); i++) {
        note("dial %zu", i);
        connect_raw(dials[i], OPTIONS(.liveness_ms = LIVENESS, .rdma_recv_depth = 1));
        exchange(10);
        client.stopped = true;
        await_probes(&server, 2);
        client.stopped = false;
        server.stopped = true;
        await_probes(&client, 2);
        server.stopped = false;
        exchange(10);
        hang_up();
    }
}

TEST_ON(ON_RAW, raw_peer_that_posts_no_receive_is_not_taken_for_dead)
{
    need_no_stall_of(500);
    /* The ack timeout is 67 ms, so that it is liveness which would run out. */
    connect_raw(OPTIONS(.liveness_ms = 1000, .rdma_ack_timeout = 14),
                OPTIONS(.rdma_recv_depth = 1));
    server.stopped = true;
    for (size_t i = 0; i < 3; i++)
        SEND(&client, i, 100);
    run_for(2000);
    CHECK(vbl_queued(client.conn) > 0);
    server.stopped = false;
    for (size_t i = 0; i < 3; i++)
        RECEIVE(&server, i, 100);
    hang_up();
}

/* ---- Hang-ups ---- */

static void expect_no_close(struct end *end, const char *why)
{
    CLOSED(end, -ECONNRESET);
    MENTIONS(info_of(end->conn).error, why);
}

TEST_ON(ON_RAW, raw_killed_peer_is_no_orderly_end)
{
    go_raw();
    pid_t child = spawn_echo_server(NULL);
    dial_with(NULL);
    EXPECT(&client, VBL_CONNECTED);
    SEND(&client, 1, 100);
    RECEIVE(&client, 1, 100);
    EQUAL(kill(child, SIGKILL), 0);
    EQUAL(waitpid(child, NULL, 0), child);
    expect_no_close(&client, "without a close");
}

TEST_ON(ON_RAW, raw_abort_is_no_orderly_end)
{
    for (int i = 0; i < 2; i++) {
        struct end *aborter = i ? &server : &client, *other = i ? &client : &server;
        connect_raw(NULL, NULL);
        exchange(100);
        vbl_abort(aborter->conn);
        CLOSED(aborter, -ECANCELED);
        expect_no_close(other, "without a close");
    }
}

TEST_ON(ON_RAW_CM, raw_foreign_hang_up_between_messages_is_orderly)
{
    connect_raw(FOREIGN(), OPTIONS(.rdma_recv_depth = 2));
    server.stopped = true;
    SEND(&client, 1, 100);
    SEND(&client, 2, 100);
    vbl_close(client.conn);
    CLOSED(&client, 0);
    server.stopped = false;
    RECEIVE(&server, 1, 100);
    RECEIVE(&server, 2, 100);
    CLOSED(&server, 0);
}

/* A sender cannot tell this from a peer that had the message and hung up at once. */
TEST_ON(ON_RAW_CM, raw_hang_up_before_the_acknowledgement_is_no_delivery)
{
    connect_ninep(OPTIONS(.liveness_ms = VBL_OFF));
    SEND(&server, 1, 16);
    UNTIL(counters_of(server.conn).doorbells);
    close_ninep();
    CLOSED(&server, -EPIPE);
    MENTIONS(info_of(server.conn).error, "closed before it took the last");
}

/* The long message is under way when the short one before it has come. */
TEST_ON(ON_RAW_CM, raw_message_that_a_hang_up_cuts_short_is_no_orderly_end)
{
    enum { LONG = 12 * MIB };
    if (is_simulated())
        skip("a simulated SEND is one packet");
    connect_raw(FOREIGN(.max_message = LONG, .send_queue = 2 * (size_t)LONG),
                OPTIONS(.rdma_recv_size = LONG, .rdma_recv_depth = 2, .max_message = KIB));
    OK(vbl_send(client.conn, bytes(1, 10), 10, VBL_MORE));
    SEND(&client, 2, LONG);
    RECEIVE(&server, 1, 10);
    vbl_abort(client.conn);
    UNTIL(server.first);
    if (server.first->event.type == VBL_MESSAGE)
        skip("the device was quicker than the hang-up");
    expect_no_close(&server, "in the middle of a message");
}

TEST_ON(ON_RAW_CM, raw_foreign_sender_that_overruns_our_receives_is_no_orderly_end)
{
    if (!on_iwarp())
        skip("the device waits for a receive");
    connect_raw(FOREIGN(), OPTIONS(.rdma_recv_depth = 2));
    server.stopped = true;
    for (size_t i = 0; i < 5; i++)
        OK(vbl_send(client.conn, bytes(i, 100), 100, VBL_MORE));
    EXPECT(&client, VBL_CLOSED);
    server.stopped = false;
    for (size_t i = 0; i < 3; i++)
        RECEIVE(&server, i, 100);
    expect_no_close(&server, "rdma_recv_depth");
}
