#include "path/verbs/qp/qp.h"

#define MAX_MTU 4096
#define USUAL_DEPTH 64
#define SHALLOW 32 /* A send queue gets this once locked memory runs short. */
/* A deep queue fills a long or fast wire, but a card pins up to 128 KiB for it. So only a nic's
 * first queue pairs get one, and only one for each 4 MiB that the loop may pin. */
#define DEEP 256
#define DEEP_PINS (128 * VBL_KIB)
#define PINNED_PER_DEEP (4 * VBL_MIB)
#define MAX_DEEP 64U

static const char MAGIC[8] = {'v', 'e', 'r', 'b', 'l', 'i', 'n', 'e'};

static void check_qps(struct vbl_nic *nic, unsigned ports_down)
{
    VBL_EACH (qp, struct vbl_qp, &nic->qps, node) {
        if (atomic_exchange(&qp->events.stopped, false) && qp->live) {
            vbl_qp_poll_cqs(qp); /* A completion may have the reason. */
            vbl_qp_fail(qp, IBV_WC_WR_FLUSH_ERR);
        }
        /* A connection that cannot resume is better off waiting for the link to come back. */
        if (qp->path.replaceable && (ports_down >> (qp->path.device_port % 32) & 1))
            vbl_path_fail(&qp->path, -ENETDOWN, "port %d of %s went down", qp->path.device_port,
                          qp->path.info.device);
    }
}

static void fail_qps(struct vbl_nic *nic)
{
    VBL_EACH (qp, struct vbl_qp, &nic->qps, node)
        vbl_path_fail(&qp->path, -ENODEV, "%s failed or was removed", nic->user.device->name);
}

static void free_shared(struct vbl_nic *nic)
{
    VBL_EACH (srq, struct vbl_srq, &nic->srqs, node)
        vbl_srq_free(srq);
    vbl_nic_free_windows(nic);
}

static const struct vbl_nic_ops nic_ops = {check_qps, fail_qps, free_shared, vbl_nic_trim};

void vbl_qp_init(struct vbl_qp *qp, struct vbl_loop *loop, const struct vbl_manager *manager,
                 const struct vbl_qp_mode *mode, const struct vbl_endpoint *end)
{
    qp->path =
        (struct vbl_path){.ops = &mode->ops,
                          .direct = mode->direct,
                          .loop = loop,
                          .flush_size = 32 * VBL_KIB,
                          .raw = end->raw,
                          .may_read = end->options->rdma_read_depth > 0,
                          .hello_size = MAX_MTU,
                          .conn_ref = end->conn_ref,
                          .bound_to_loop = true,
                          .info = {.kind = VBL_RDMA, .name = "rdma", .manager = manager->name}};
    vbl_list_init(&qp->rma.exports);
    vbl_list_init(&qp->rma.sinks);
    vbl_list_init(&qp->liveness.followers);
    qp->manager = manager;
    qp->mode = mode;
    qp->kick.fire = mode->kick;
    qp->events.established = manager->established;
    qp->options = *end->options;
}

static unsigned clamp_depth(const struct vbl_qp *qp, int wanted)
{
    const struct ibv_device_attr *limits = &qp->device->limits;
    return (unsigned)VBL_MIN(wanted, VBL_MIN(limits->max_qp_wr, limits->max_cqe / 2) -
                                         (int)qp->mode->probes);
}

static void choose_depths(struct vbl_qp *qp)
{
    struct vbl_options *options = &qp->options;
    struct vbl_nic *nic = qp->nic;
    qp->deep = !options->rdma_send_depth && !qp->manager->post &&
               vbl_memlock_can_spare(DEEP_PINS) &&
               nic->deep_qps < VBL_MIN(vbl_pool_allowance(&nic->pool) / PINNED_PER_DEEP, MAX_DEEP);
    nic->deep_qps += qp->deep;
    int usual = qp->deep ? DEEP : USUAL_DEPTH;
    int sends = vbl_memlock_is_short() && !qp->deep ? SHALLOW : usual;
    qp->sq.depth = clamp_depth(qp, options->rdma_send_depth ? options->rdma_send_depth : sends);
    qp->rq.depth = clamp_depth(qp, options->rdma_recv_depth ? options->rdma_recv_depth : usual);
    qp->credit.ceiling =
        (options->rdma_recv_depth ? qp->rq.depth : VBL_MIN(qp->rq.depth, USUAL_DEPTH)) - 1;
    if (qp->path.raw)
        return;
    /* Transfers get half of a send queue, so a device need not keep room for more READs. */
    int reads = (int)VBL_MAX(qp->sq.depth / 2, 1);
    options->rdma_read_depth = VBL_MIN(options->rdma_read_depth, reads);
    options->rdma_responder_depth = VBL_MIN(options->rdma_responder_depth, reads);
}

/* The room for inline bytes depends on the kind and the depth of a queue pair, so this may have to
 * try less than the device has shown that it can do. */
int vbl_qp_create(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes,
                  int (*create)(struct vbl_qp *, struct ibv_qp_init_attr *))
{
    for (uint32_t size = qp->device->features[VBL_INLINE].amount;;
         size = vbl_smaller_inline(size)) {
        struct ibv_qp_init_attr copy = *attributes;
        copy.cap.max_inline_data = size;
        errno = 0;
        if (!create(qp, &copy)) {
            size = VBL_MIN(size, copy.cap.max_inline_data);
            qp->sq.inline_size = attributes->cap.max_inline_data = size > HEADER_SIZE ? size : 0;
            qp->sq.max_parts = VBL_MIN(qp->sq.max_parts, copy.cap.max_send_sge);
            return 0;
        }
        int number = errno;
        if (qp->verbs)
            ibv_destroy_qp(qp->verbs);
        qp->verbs = NULL;
        errno = number;
        if ((errno && errno != EINVAL) || !size) /* Some drivers refuse without an errno. */
            return vbl_cannot_create(&qp->path.error, "a queue pair", qp->path.info.device);
    }
}

static int reserve_cq(struct vbl_qp *qp, unsigned entries)
{
    struct vbl_nic *nic = qp->nic;
    struct vbl_error *error = &qp->path.error;
    bool own = qp->device->driver.needs_own_cq;
    if (own && !nic->idle_cq && !(nic->idle_cq = vbl_cq_new(nic, 1, error)))
        return error->code;
    qp->sq.cq = (own ? vbl_cq_new : vbl_cq_reserve)(nic, entries, error);
    if (!qp->sq.cq)
        return error->code;
    qp->sq.cq_entries = own ? qp->sq.cq->size : entries;
    return 0;
}

/* Where no SRQ can be had, a receive queue of its own does as well. */
static int attach_own(struct vbl_qp *qp)
{
    struct vbl_error unused;
    if (qp->mode->uses_srq && qp->device->features[VBL_SRQ].amount)
        vbl_srq_join(qp, NULL, &unused);
    struct vbl_srq *srq = qp->srq;
    unsigned sends = qp->sq.depth + qp->mode->probes, receives = srq ? 0 : qp->rq.depth;
    if (reserve_cq(qp, sends + receives))
        return qp->path.error.code;
    qp->events.user = srq ? &qp->nic->user : NULL;
    struct ibv_qp_init_attr attributes = {
        .qp_context = &qp->events,
        .send_cq = qp->sq.cq->cq,
        .recv_cq = srq ? srq->cq->cq : qp->sq.cq->cq,
        .srq = srq ? srq->verbs : NULL,
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = sends,
                .max_recv_wr = receives,
                .max_send_sge = qp->sq.max_parts,
                .max_recv_sge = !srq},
    };
    if (vbl_qp_create(qp, &attributes, qp->manager->create))
        return qp->path.error.code;
    qp->sq.pinned = vbl_qp_pins(qp->device, &attributes.cap);
    vbl_memlock_add(qp->sq.pinned);
    if (srq && qp->verbs)
        vbl_srq_set_key(qp, qp->verbs->qp_num);
    return qp->path.error.code;
}

int vbl_qp_open(struct vbl_qp *qp, struct ibv_device *listed)
{
    struct vbl_error *error = &qp->path.error;
    vbl_memlock_read_limit();
    struct vbl_nic *nic = vbl_nic_get(qp->path.loop, listed, &nic_ops, error);
    if (!nic)
        return error->code;
    const struct vbl_device *device = qp->device = nic->user.device;
    qp->nic = nic;
    vbl_list_add(&nic->qps, &qp->node);
    vbl_print(qp->path.info.device, sizeof qp->path.info.device, "%s", device->name);
    qp->path.probe_target = (struct vbl_probe_target){(uintptr_t)device->probe_target->addr,
                                                      device->probe_target->rkey};
    /* Soft-iWARP lends an unsignalled SEND's pages to TCP, which may still read them after a later
     * SEND has completed. Signalled ones it copies. */
    qp->sq.buffer_flags = device->soft_iwarp ? IBV_SEND_SIGNALED : 0;
    qp->path.min_offer = vbl_qp_min_offer(device);
    qp->sq.max_parts = !qp->path.raw && device->features[VBL_GATHER].amount ? 2 : 1;
    choose_depths(qp);

    if (!(qp->sq.ring = vbl_allocated(calloc(qp->sq.depth, sizeof *qp->sq.ring), error)))
        return error->code;
    if (qp->mode->acquire(qp)) {
        /* Pinning has failed, so other nics free their pools if they have no queue pair. */
        VBL_EACH (other, struct vbl_nic, &((struct vbl_rdma *)nic->loop->verbs)->nics, node)
            if (other != nic)
                vbl_schedule(nic->loop, &other->sweep);
        return error->code;
    }
    if ((qp->manager->attach ? qp->manager->attach : attach_own)(qp))
        return error->code;
    qp->rq.cq = qp->srq ? qp->srq->cq : qp->sq.cq;
    qp->live = true;
    qp->path.loop->counters.queue_pairs++;
    qp->mode->start(qp);
    return error->code;
}

void vbl_qp_quiesce(struct vbl_qp *qp)
{
    if (!qp->srq)
        return;
    struct ibv_qp_attr stop = {.qp_state = IBV_QPS_ERR};
    qp->rq.maybe_lost = ibv_modify_qp(qp->verbs, &stop, IBV_QP_STATE) ? qp->rq.slots : 1;
    vbl_cq_poll_all(qp->srq->cq);
}

/* Once the queue pair is destroyed, the device has released its buffers and its last completions
 * are in the CQ. Draining those cannot hang. Waiting for flushes could, and would need a
 * deadline. So where they cannot be polled, they go with a CQ of the queue pair's own. */
void vbl_qp_destroy(struct vbl_qp *qp)
{
    vbl_alarm_stop(qp->path.loop, &qp->credit.idle);
    vbl_alarm_stop(qp->path.loop, &qp->kick);
    vbl_qp_stop_monitoring(qp);
    if (!qp->live)
        return;
    qp->live = false;
    if (qp->verbs)
        qp->manager->destroy(qp);
    qp->verbs = NULL;
    qp->path.loop->counters.queue_pairs--;
    if (qp->device->driver.needs_own_cq) {
        vbl_cq_unreserve(qp->sq.cq, qp->sq.cq_entries);
        qp->sq.cq_entries = 0;
        qp->sq.cq = qp->rq.cq = qp->nic->idle_cq;
    }
    vbl_qp_poll_cqs(qp);
}

void vbl_qp_close(struct vbl_qp *qp)
{
    if (!qp->nic)
        return;
    vbl_qp_destroy(qp);
    qp->mode->give_back(qp);
    free(qp->sq.ring);
    vbl_memlock_remove(qp->sq.pinned);
    qp->nic->deep_qps -= qp->deep;
    vbl_list_remove(&qp->node);
    if (qp->sq.cq_entries)
        vbl_cq_unreserve(qp->sq.cq, qp->sq.cq_entries);
    if (qp->srq)
        vbl_srq_leave(qp);
    /* An idle pool may hold the locked memory that a queue pair has just lacked. */
    if (atomic_load(&qp->nic->user.broken) || qp->path.error.code == -ENOMEM)
        vbl_schedule(qp->path.loop, &qp->nic->sweep);
}

void vbl_qp_write_greeting(struct vbl_qp *qp, uint8_t greeting[VBL_QP_GREETING_SIZE])
{
    qp->credit.granted = qp->rq.slots - 1;
    memcpy(greeting, MAGIC, sizeof MAGIC);
    vbl_put32(greeting + sizeof MAGIC, qp->credit.granted);
    vbl_put64(greeting + 12, qp->path.conn_ref.loop);
    vbl_put64(greeting + 20, qp->path.conn_ref.id);
}

bool vbl_qp_read_greeting(struct vbl_qp *qp, const uint8_t *greeting, size_t size)
{
    if (size < VBL_QP_GREETING_SIZE || memcmp(greeting, MAGIC, sizeof MAGIC) != 0)
        return false;
    qp->credit.available = vbl_get32(greeting + sizeof MAGIC);
    qp->path.conn_ref = (struct vbl_conn_ref){vbl_get64(greeting + 12), vbl_get64(greeting + 20)};
    return qp->credit.available > 0 && qp->credit.available <= UINT16_MAX;
}

void vbl_qp_path_close(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (path->state == VBL_PATH_REQUESTED)
        vbl_qp_answer(path, false, (struct vbl_span){0});
    path->task = NULL;
    qp->manager->close(qp);
}

void vbl_qp_answer(struct vbl_path *path, bool accept, struct vbl_span data)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    vbl_path_set_state(path, VBL_PATH_CONNECTING);
    qp->manager->answer(qp, accept && !path->error.code, data);
    vbl_path_notify(path);
}

void vbl_qp_migrate(struct vbl_path *path, struct vbl_loop *to)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (to)
        path->loop = to;
    qp->manager->migrate(qp, to);
}
