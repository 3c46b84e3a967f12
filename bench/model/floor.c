/* The floor does each workload with bare verbs, and never sleeps. A message is one SEND into a
 * receive of its size, and the receiver returns credit in empty SENDs. Where the library has to
 * copy a message, into its log or out of its receives, so does the floor. */
#include <string.h>

#include "bare.h"

#define DEPTH 256
#define BATCH 32

static struct workload work;
static struct bare ends[2];
static struct bare *const server = &ends[0], *const client = &ends[1];
static unsigned receives, per_grant;

static void post_receive(const struct bare *end, size_t offset)
{
    if (post_bare_receive(end, offset, work.size))
        give_up("the floor cannot post a receive");
}

void open_floor(const struct workload *workload)
{
    work = *workload;
    size_t size = 4 * work.size > WORKING_SET ? 4 * work.size : WORKING_SET;
    receives = size / work.size < DEPTH / 2 ? (unsigned)(size / work.size) : DEPTH / 2;
    per_grant = receives / 4;
    connect_bare(ends, size, DEPTH, 2 * DEPTH);
    for (unsigned i = 0; i < receives; i++) {
        post_receive(server, i * work.size);
        post_receive(client, i * work.size);
    }
}

static void post(const struct bare *end, enum ibv_wr_opcode opcode, size_t offset, size_t size)
{
    struct ibv_sge part = {(uintptr_t)end->memory + offset, (uint32_t)size, end->region->lkey};
    bool inlined = opcode == IBV_WR_SEND && size <= BARE_INLINE;
    struct ibv_send_wr *refused,
        request = {.sg_list = &part,
                   .num_sge = 1,
                   .opcode = opcode,
                   .send_flags = IBV_SEND_SIGNALED | (inlined ? IBV_SEND_INLINE : 0),
                   .wr.rdma = {(uintptr_t)server->memory + offset, server->region->rkey}};
    if (ibv_post_send(end->qp, &request, &refused))
        give_up("the floor cannot post a request");
}

static int poll_end(const struct bare *end, struct ibv_wc completions[BATCH])
{
    int count = ibv_poll_cq(end->cq, BATCH, completions);
    if (count < 0)
        give_up("the floor's completion queue has overrun");
    for (int i = 0; i < count; i++)
        if (completions[i].status != IBV_WC_SUCCESS)
            give_up("the floor's work failed: %s", ibv_wc_status_str(completions[i].status));
    return count;
}

static void transfer(void)
{
    enum ibv_wr_opcode opcode = work.way == READS ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
    struct ibv_wc completions[BATCH];
    for (uint64_t started = 0;; add_to(&arrived, (uint64_t)poll_end(client, completions)))
        while (started - arrived.value < transfers_at_once(work.size))
            post(client, opcode, place_of(started++, work.size), work.size);
}

static void ping_pong(const struct bare *end)
{
    if (end == client)
        post(end, IBV_WR_SEND, 0, work.size);
    for (struct ibv_wc completions[BATCH];;) {
        for (int i = 0, count = poll_end(end, completions); i < count; i++) {
            if (completions[i].opcode != IBV_WC_RECV)
                continue;
            post(end, IBV_WR_SEND, completions[i].wr_id, work.size);
            post_receive(end, completions[i].wr_id);
            if (end == server)
                add_to(&arrived, 2);
        }
    }
}

static void send_stream(void)
{
    const uint8_t *source = make_memory(work.size);
    struct ibv_wc completions[BATCH];
    for (uint64_t sent = 0, allowed = receives;;) {
        if (sent < allowed) {
            size_t offset = sent % receives * work.size;
            if (work.way == PLAIN)
                memcpy(client->memory + offset, source + place_of(sent, work.size), work.size);
            post(client, IBV_WR_SEND, offset, work.size);
            sent++;
        }
        for (int i = 0, count = poll_end(client, completions); i < count; i++) {
            if (completions[i].opcode == IBV_WC_RECV) {
                post_receive(client, completions[i].wr_id);
                allowed += per_grant;
            }
        }
    }
}

static void receive_stream(void)
{
    uint8_t *message = make_memory(work.size);
    for (struct ibv_wc completions[BATCH];;) {
        for (int i = 0, count = poll_end(server, completions); i < count; i++) {
            if (completions[i].opcode != IBV_WC_RECV)
                continue;
            if (work.way != REGIONS)
                memcpy(message, server->memory + completions[i].wr_id, work.size);
            post_receive(server, completions[i].wr_id);
            add_to(&arrived, 1);
            if (arrived.value % per_grant == 0)
                post(server, IBV_WR_SEND, 0, 0);
        }
    }
}

void run_floor(bool is_client)
{
    if (work.way == PING_PONG)
        ping_pong(is_client ? client : server);
    else if (work.way != READS && work.way != WRITES)
        (is_client ? send_stream : receive_stream)();
    else if (is_client)
        transfer();
}
