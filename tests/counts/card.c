/* The timed card itself: when it completes work, what it moves, and what it refuses. */
#include <errno.h>
#include <string.h>

#include "../../bench/model/bare.h"
#include "check.h"

#define DEPTH 32
#define SIZE 50000 /* The wire takes a microsecond for so many bytes. */

static double clock_ns;
static struct bare ends[2];
static struct bare *const near = &ends[0], *const far = &ends[1];
static struct ibv_sge part;

static void set_up(int entries)
{
    card.stepped_ns = &clock_ns;
    connect_bare(ends, WORKING_SET, DEPTH, entries);
    clock_ns = 0;
}

/* Returns a signalled request between the starts of the two ends' memory. */
static struct ibv_send_wr request_of(enum ibv_wr_opcode opcode, uint32_t size)
{
    part = (struct ibv_sge){(uintptr_t)near->memory, size, near->region->lkey};
    return (struct ibv_send_wr){.sg_list = &part,
                                .num_sge = 1,
                                .opcode = opcode,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {(uintptr_t)far->memory, far->region->rkey}};
}

static int post(const struct bare *end, struct ibv_send_wr request)
{
    struct ibv_send_wr *refused;
    return ibv_post_send(end->qp, &request, &refused);
}

/* Moves the clock on to the end's next completion. */
static enum ibv_wc_status await(const struct bare *end)
{
    struct ibv_wc completion;
    for (int count; (count = ibv_poll_cq(end->cq, 1, &completion)) != 1;) {
        CHECK(!count && clock_ns < 1e7);
        clock_ns += 10;
    }
    return completion.status;
}

static enum ibv_wc_status outcome(const struct bare *end, struct ibv_send_wr request)
{
    EQUAL(post(end, request), 0);
    return await(end);
}

static void expect_at(const struct bare *end, int ns)
{
    EQUAL(await(end), IBV_WC_SUCCESS);
    EQUAL(clock_ns, ns);
}

/* ---- Time ---- */

TEST(card_delivers_after_half_a_round_trip_and_completes_after_a_whole)
{
    set_up(2 * DEPTH);
    for (int i = 0; i < 2; i++) {
        EQUAL(post_bare_receive(far, 0, SIZE), 0);
        EQUAL(post(near, request_of(IBV_WR_SEND, SIZE)), 0);
    }
    expect_at(far, 2500);
    expect_at(far, 3500);
    expect_at(near, 4000);
    expect_at(near, 5000);
}

TEST(card_holds_a_read_over_its_depth_and_all_behind_it)
{
    card.read_depth = 2;
    set_up(2 * DEPTH);
    for (int i = 0; i < 3; i++)
        EQUAL(post(near, request_of(IBV_WR_RDMA_READ, SIZE)), 0);
    EQUAL(post(near, request_of(IBV_WR_RDMA_WRITE, 0)), 0);
    expect_at(near, 4000);
    expect_at(near, 5000);
    expect_at(near, 8000);
    expect_at(near, 8000);
}

TEST(card_shares_a_wire_between_answers_and_the_peers_requests)
{
    set_up(2 * DEPTH);
    struct ibv_send_wr write = request_of(IBV_WR_RDMA_WRITE, 10 * SIZE);
    part = (struct ibv_sge){(uintptr_t)far->memory, 10 * SIZE, far->region->lkey};
    write.wr.rdma.remote_addr = (uintptr_t)near->memory;
    write.wr.rdma.rkey = near->region->rkey;
    EQUAL(post(far, write), 0);
    EQUAL(post(near, request_of(IBV_WR_RDMA_READ, SIZE)), 0);
    expect_at(near, 12500);
}

TEST(card_takes_its_time_for_a_control_verb)
{
    set_up(2 * DEPTH);
    card_control_verbs = 0;
    EQUAL(ibv_dealloc_mw(ibv_alloc_mw(near->qp->pd, IBV_MW_TYPE_2)), 0);
    EQUAL(ibv_dereg_mr(ibv_reg_mr(near->qp->pd, near->memory, 1, 0)), 0);
    EQUAL(card_control_verbs, 4);
    EQUAL(clock_ns, 800000);
}

/* This one runs in real time. However late the event comes, it must not come early. */
TEST(card_wakes_a_sleeper_once_its_completion_is_there)
{
    card.round_trip_ns = 2e7;
    connect_bare(ends, WORKING_SET, DEPTH, 2 * DEPTH);
    EQUAL(post_bare_receive(far, 0, SIZE), 0);
    EQUAL(ibv_req_notify_cq(far->cq, 0), 0);
    int64_t began = now_ms();
    EQUAL(post(near, request_of(IBV_WR_SEND, SIZE)), 0);
    EQUAL(ibv_req_notify_cq(near->cq, 0), 0);
    for (int i = 1; i <= 2; i++) {
        struct ibv_cq *cq;
        void *context;
        EQUAL(ibv_get_cq_event(ends[i % 2].cq->channel, &cq, &context), 0);
        CHECK(cq == ends[i % 2].cq && now_ms() - began >= 9 * i);
    }
}

/* ---- Bytes ---- */

TEST(card_moves_the_heads_of_a_pipe_and_skips_its_bodies)
{
    static const uint8_t heads[] = {
        0, 0, 0, 0,                                                    /* the SEND's word */
        6, 0, 0, 0, 'v', 'e', 'r', 'b', 'l', 'i', 'n', 'e',            /* an empty NOTE */
        0, 8, 4, 0, 1,   2,   3,   4,   5,   6,   7,   8,   0, 4, 0, 0 /* DATA, with a record */
    };
    enum { BODY = 1024, ALL = sizeof heads + BODY + 4 };
    uint8_t wanted[ALL] = {0};
    set_up(2 * DEPTH);
    memset(far->memory, 0, ALL);
    memset(near->memory, 0xff, ALL);
    memcpy(near->memory, heads, sizeof heads);
    memcpy(wanted, heads, sizeof heads);
    memset(wanted + ALL - 4, 0xff, 4);
    EQUAL(post_bare_receive(far, 0, SIZE), 0);
    EQUAL(outcome(near, request_of(IBV_WR_SEND, ALL)), IBV_WC_SUCCESS);
    CHECK(memcmp(far->memory, wanted, ALL) == 0);
}

TEST(card_moves_every_byte_once_a_stream_has_gone_back)
{
    static const uint8_t heads[4 + 12 + 12 + 32] = {
        [4] = 6,  [8] = 'v', 'e',      'r', 'b', 'l', 'i', 'n', 'e', /* an empty NOTE */
        [16] = 8, 32,        [28] = 10                               /* a REWIND */
    };
    set_up(2 * DEPTH);
    memset(far->memory, 0, SIZE);
    memcpy(near->memory, heads, sizeof heads);
    EQUAL(post_bare_receive(far, 0, SIZE), 0);
    EQUAL(outcome(near, request_of(IBV_WR_SEND, SIZE)), IBV_WC_SUCCESS);
    CHECK(memcmp(far->memory, near->memory, SIZE) == 0);
}

/* ---- Refusals ---- */

TEST(card_refuses_a_send_with_no_receive_and_then_flushes)
{
    set_up(2 * DEPTH);
    EQUAL(outcome(near, request_of(IBV_WR_SEND, 1)), IBV_WC_RNR_RETRY_EXC_ERR);
    EQUAL(outcome(near, request_of(IBV_WR_RDMA_WRITE, 1)), IBV_WC_WR_FLUSH_ERR);
}

TEST(card_refuses_a_send_that_is_longer_than_its_receive)
{
    set_up(2 * DEPTH);
    EQUAL(post_bare_receive(far, 0, SIZE - 1), 0);
    EQUAL(outcome(near, request_of(IBV_WR_SEND, SIZE)), IBV_WC_REM_INV_REQ_ERR);
}

TEST(card_refuses_local_bytes_outside_their_region)
{
    set_up(2 * DEPTH);
    EQUAL(post_bare_receive(far, 1, WORKING_SET), EINVAL);
    EQUAL(outcome(near, request_of(IBV_WR_SEND, WORKING_SET + 1)), IBV_WC_LOC_PROT_ERR);
}

TEST(card_refuses_more_than_its_queues_hold)
{
    set_up(DEPTH - 1);
    struct ibv_send_wr too_long = request_of(IBV_WR_RDMA_WRITE, BARE_INLINE + 1);
    too_long.send_flags |= IBV_SEND_INLINE;
    EQUAL(post(near, too_long), ENOMEM);
    for (int i = 0; i <= DEPTH; i++) {
        EQUAL(post_bare_receive(far, 0, 1), i < DEPTH ? 0 : ENOMEM);
        EQUAL(post(near, request_of(IBV_WR_RDMA_WRITE, 1)), i < DEPTH ? 0 : ENOMEM);
    }
    clock_ns = 1e6;
    CHECK(ibv_poll_cq(near->cq, 1, &(struct ibv_wc){0}) < 0);
}

/* Binds a window for reading the far end's first SIZE bytes, and returns a READ that has worked. */
static struct ibv_send_wr read_through_window(void)
{
    set_up(2 * DEPTH);
    struct ibv_mw *window = ibv_alloc_mw(far->qp->pd, IBV_MW_TYPE_2);
    struct ibv_send_wr bind = {
        .opcode = IBV_WR_BIND_MW,
        .send_flags = IBV_SEND_SIGNALED,
        .bind_mw = {window,
                    ibv_inc_rkey(window->rkey),
                    {far->region, (uintptr_t)far->memory, SIZE, IBV_ACCESS_REMOTE_READ}}};
    EQUAL(outcome(far, bind), IBV_WC_SUCCESS);
    struct ibv_send_wr read = request_of(IBV_WR_RDMA_READ, SIZE);
    read.wr.rdma.rkey = bind.bind_mw.rkey;
    EQUAL(outcome(near, read), IBV_WC_SUCCESS);
    return read;
}

TEST(card_refuses_a_read_past_its_window)
{
    struct ibv_send_wr read = read_through_window();
    read.wr.rdma.remote_addr++;
    EQUAL(outcome(near, read), IBV_WC_REM_ACCESS_ERR);
}

TEST(card_refuses_a_write_through_a_window_for_reading)
{
    struct ibv_send_wr write = read_through_window();
    write.opcode = IBV_WR_RDMA_WRITE;
    EQUAL(outcome(near, write), IBV_WC_REM_ACCESS_ERR);
}

TEST(card_refuses_a_key_that_has_been_invalidated)
{
    struct ibv_send_wr read = read_through_window();
    struct ibv_send_wr invalidate = {.opcode = IBV_WR_LOCAL_INV,
                                     .send_flags = IBV_SEND_SIGNALED,
                                     .invalidate_rkey = read.wr.rdma.rkey};
    EQUAL(outcome(far, invalidate), IBV_WC_SUCCESS);
    EQUAL(outcome(near, read), IBV_WC_REM_ACCESS_ERR);
}
