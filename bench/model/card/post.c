/* A work request is checked and carried out as it is posted. Only its completions wait for the
 * time at which a wire would bring them.
 *
 * The card copies with mempcpy, because the program counts the calls of memcpy as the library's. */
#include "objects.h"

/* Bodies up to this size are moved, so that small messages and probes of the card arrive whole. */
#define SMALL 512U
#define AHEAD 4U

static bool is_moved(size_t size)
{
    return size <= SMALL || card.moves_bodies;
}

static bool is_local(const struct ibv_pd *pd, const struct ibv_sge *part, unsigned access)
{
    const struct key *key = find_key(pd, part->lkey, part->addr, part->length, access);
    return !part->length || (key && !key->bound_to);
}

/* ---- Receives ---- */

static int post_receives(struct receive_queue *queue, struct ibv_recv_wr *request,
                         struct ibv_recv_wr **refused)
{
    uint32_t posted = atomic_load_explicit(&queue->posted, memory_order_relaxed);
    int number = 0;
    for (; request && !number; request = request->next) {
        *refused = request;
        number = posted - queue->completed == queue->depth     ? ENOMEM
                 : (uint32_t)request->num_sge > queue->max_sge ? EINVAL
                                                               : 0;
        if (number)
            break;
        struct receive *receive = receive_at(queue, posted);
        uint32_t size = 0;
        for (int i = 0; i < request->num_sge; i++) {
            receive->parts[i] = request->sg_list[i];
            size += request->sg_list[i].length;
            if (!is_local(queue->pd, &request->sg_list[i], IBV_ACCESS_LOCAL_WRITE))
                number = EINVAL;
        }
        *receive = (struct receive){request->wr_id, size, request->num_sge};
        posted += !number;
    }
    atomic_store_explicit(&queue->posted, posted, memory_order_release);
    return number;
}

int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    struct qp *qp = (struct qp *)verbs;
    *refused = request;
    if (verbs->srq || qp->state == IBV_QPS_RESET)
        return EINVAL;
    int number = post_receives(&qp->own, request, refused);
    if (qp->state == IBV_QPS_ERR)
        notify(verbs->recv_cq, 0);
    return number;
}

int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    return post_receives(&((struct srq *)verbs)->queue, request, refused);
}

/* Returns the oldest receive without taking it, or NULL. The receiver's core had these lines last,
 * and a real sender would not wait for them, so they are fetched ahead. */
static const struct receive *next_receive(struct receive_queue *queue)
{
    if (queue->taken == queue->seen_posted)
        queue->seen_posted = atomic_load_explicit(&queue->posted, memory_order_acquire);
    uint32_t left = queue->seen_posted - queue->taken;
    if (left > 2 * AHEAD)
        __builtin_prefetch(receive_at(queue, queue->taken + 2 * AHEAD));
    if (left > AHEAD && queue->max_sge)
        __builtin_prefetch((void *)(uintptr_t)receive_at(queue, queue->taken + AHEAD)->parts->addr,
                           1);
    return left ? receive_at(queue, queue->taken) : NULL;
}

static void scatter(const struct receive *receive, size_t offset, const uint8_t *from, size_t size)
{
    for (const struct ibv_sge *part = receive->parts; size; part++) {
        size_t skipped = VBL_MIN(offset, part->length), now = VBL_MIN(size, part->length - skipped);
        mempcpy((uint8_t *)(uintptr_t)part->addr + skipped, from, now);
        offset -= skipped;
        from += now;
        size -= now;
    }
}

/* ---- The wire ---- */

/* Returns when the last of these bytes reaches the peer. */
static double transmit(struct qp *qp, double start, uint32_t size)
{
    double takes = size / qp->bytes_per_ns;
    atomic_store_explicit(&qp->busy, atomic_load_explicit(&qp->busy, memory_order_relaxed) + takes,
                          memory_order_relaxed);
    qp->requests_end = start + takes;
    return qp->requests_end + card.round_trip_ns / 2;
}

/* Returns when a READ completes. One that is over the depth holds up the send queue.
 *
 * The answers share the wire with the peer's own requests, packet by packet. So those do not wait
 * behind the answers, but put off the later ones by the time that they take. */
static double fetch(struct qp *qp, double start, uint32_t size)
{
    unsigned depth = VBL_MIN(qp->max_reads, qp->peer->max_responses);
    qp->requests_end = VBL_MAX(start, qp->read_done[(uint8_t)(qp->reads - depth)]);
    double peer_busy = atomic_load_explicit(&qp->peer->busy, memory_order_relaxed);
    qp->answers_end = VBL_MAX(qp->answers_end + (peer_busy - qp->peer_busy_seen),
                              qp->requests_end + card.round_trip_ns / 2) +
                      size / qp->bytes_per_ns;
    qp->peer_busy_seen = peer_busy;
    return qp->read_done[(uint8_t)qp->reads++] = qp->answers_end + card.round_trip_ns / 2;
}

/* ---- Requests ---- */

static void move_send(struct qp *qp, const struct ibv_send_wr *request, const struct receive *into)
{
    size_t offset = 0;
    for (int i = 0; i < request->num_sge; i++) {
        const struct ibv_sge *part = &request->sg_list[i];
        struct vbl_span bytes = {(const uint8_t *)(uintptr_t)part->addr, part->length};
        bool whole = is_moved(bytes.size);
        if (!i)
            pipe_begin(&qp->pipe, bytes);
        if (whole)
            scatter(into, offset, bytes.data, bytes.size);
        while (bytes.size) {
            const uint8_t *run = bytes.data;
            if (pipe_take(&qp->pipe, &bytes) && !whole)
                scatter(into, offset, run, (size_t)(bytes.data - run));
            offset += (size_t)(bytes.data - run);
        }
    }
}

/* A card could try again later, but then the figure would be that of its timer. */
static enum ibv_wc_status deliver(struct qp *qp, const struct ibv_send_wr *request, uint32_t size,
                                  double due)
{
    struct qp *peer = qp->peer;
    const struct receive *receive = next_receive(peer->receives);
    if (!receive)
        return IBV_WC_RNR_RETRY_EXC_ERR;
    if (size > receive->size)
        return IBV_WC_REM_INV_REQ_ERR;
    move_send(qp, request, receive);
    peer->receives->taken++;
    struct completion *arrival = &peer->arrivals[qp->delivered++ & peer->receives->mask];
    __builtin_prefetch(&peer->arrivals[(qp->delivered + 2 * AHEAD) & peer->receives->mask], 1);
    arrival->due = due;
    arrival->id = receive->id;
    arrival->size = size;
    arrival->opcode = IBV_WC_RECV;
    arrival->immediate = request->imm_data;
    arrival->flags = request->opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_WITH_IMM : 0;
    atomic_store_explicit(&arrival->serial, qp->delivered, memory_order_release);
    notify(peer->verbs.recv_cq, due);
    return IBV_WC_SUCCESS;
}

static enum ibv_wc_status access_remote(const struct qp *qp, const struct ibv_send_wr *request,
                                        uint32_t size, unsigned access)
{
    const struct qp *peer = qp->peer;
    uint64_t address = request->wr.rdma.remote_addr;
    const struct key *key = find_key(peer->verbs.pd, request->wr.rdma.rkey, address, size, access);
    if (!(peer->access & access) || (size && (!key || (key->bound_to && key->bound_to != peer))))
        return IBV_WC_REM_ACCESS_ERR;
    for (int i = 0; i < request->num_sge && is_moved(size); i++) {
        const struct ibv_sge *part = &request->sg_list[i];
        void *near = (void *)(uintptr_t)part->addr, *far = (void *)(uintptr_t)address;
        bool reads = access == IBV_ACCESS_REMOTE_READ;
        mempcpy(reads ? near : far, reads ? far : near, part->length);
        address += part->length;
    }
    return IBV_WC_SUCCESS;
}

/* Sets *done to the time of its completion, if that comes over the wire. */
static enum ibv_wc_status carry_out(struct qp *qp, const struct ibv_send_wr *request, uint32_t size,
                                    double start, double *done)
{
    if (qp->state == IBV_QPS_ERR)
        return IBV_WC_WR_FLUSH_ERR;
    if (request->opcode == IBV_WR_BIND_MW)
        return bind_window(qp, request);
    if (request->opcode == IBV_WR_LOCAL_INV)
        return invalidate_window(qp, request->invalidate_rkey);

    bool reads = request->opcode == IBV_WR_RDMA_READ;
    for (int i = 0; i < request->num_sge && (reads || !(request->send_flags & IBV_SEND_INLINE));
         i++)
        if (!is_local(qp->verbs.pd, &request->sg_list[i], reads ? IBV_ACCESS_LOCAL_WRITE : 0))
            return IBV_WC_LOC_PROT_ERR;
    enum ibv_qp_state theirs = qp->peer ? qp->peer->state : IBV_QPS_ERR;
    if ((theirs != IBV_QPS_RTR && theirs != IBV_QPS_RTS) || qp->peer->peer != qp)
        return IBV_WC_RETRY_EXC_ERR;
    if (reads) {
        if (!qp->max_reads || !qp->peer->max_responses)
            return IBV_WC_REM_INV_REQ_ERR;
        *done = fetch(qp, start, size);
        return access_remote(qp, request, size, IBV_ACCESS_REMOTE_READ);
    }
    double arrives = transmit(qp, start, size);
    *done = arrives + card.round_trip_ns / 2;
    return request->opcode == IBV_WR_RDMA_WRITE
               ? access_remote(qp, request, size, IBV_ACCESS_REMOTE_WRITE)
               : deliver(qp, request, size, arrives);
}

/* Returns the opcode of its completion, or -1 if the card has no such request. */
static int completion_opcode(enum ibv_wr_opcode opcode)
{
    switch (opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
        return IBV_WC_SEND;
    case IBV_WR_RDMA_WRITE:
        return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
        return IBV_WC_RDMA_READ;
    case IBV_WR_BIND_MW:
        return IBV_WC_BIND_MW;
    case IBV_WR_LOCAL_INV:
        return IBV_WC_LOCAL_INV;
    default:
        return -1;
    }
}

static int post_one(struct qp *qp, const struct ibv_send_wr *request, double now)
{
    int opcode = completion_opcode(request->opcode);
    if (opcode < 0 || (qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_ERR))
        return EINVAL;
    if (qp->posted - qp->retired == qp->cap.max_send_wr ||
        (uint32_t)request->num_sge > qp->cap.max_send_sge)
        return ENOMEM;
    uint32_t size = 0;
    for (int i = 0; i < request->num_sge; i++)
        size += request->sg_list[i].length;
    if ((request->send_flags & IBV_SEND_INLINE) && size > qp->cap.max_inline_data)
        return ENOMEM;

    if (request->send_flags & IBV_SEND_FENCE)
        qp->requests_end = VBL_MAX(qp->requests_end, qp->read_done[(uint8_t)(qp->reads - 1)]);
    double start = VBL_MAX(now, qp->requests_end), done = start;
    enum ibv_wc_status status = carry_out(qp, request, size, start, &done);
    qp->done = VBL_MAX(qp->done, done);
    qp->posted++;
    if (status != IBV_WC_SUCCESS)
        qp->state = IBV_QPS_ERR;
    else if (!(request->send_flags & IBV_SEND_SIGNALED) && !qp->signals_all)
        return 0;
    qp->sends[qp->sends_made++ & qp->send_mask] = (struct completion){.due = qp->done,
                                                                      .id = request->wr_id,
                                                                      .size = size,
                                                                      .serial = qp->posted,
                                                                      .status = (uint8_t)status,
                                                                      .opcode = (uint8_t)opcode};
    notify(qp->verbs.send_cq, qp->done);
    return 0;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    for (double now = now_ns(); request; request = request->next) {
        int number = post_one((struct qp *)verbs, request, now);
        if (number) {
            *refused = request;
            return number;
        }
    }
    return 0;
}
