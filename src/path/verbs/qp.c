#include "path/verbs/qp.h"

#include <stdlib.h>

#include "base/units.h"

#define LARGEST_MTU 4096
#define PROBES 1U /* on the send queue, beside the SENDs */

static const char MAGIC[8] = {'v', 'e', 'r', 'b', 'l', 'i', 'n', 'e'};

void vbl_qp_init(struct vbl_qp *qp, struct vbl_loop *loop, const struct vbl_manager *manager,
                 const struct vbl_endpoint *end)
{
    qp->path = (struct vbl_path){.ops = end->raw ? &vbl_raw_qp_ops : &vbl_qp_ops,
                                 .loop = loop,
                                 .batch = 32 * VBL_KIB,
                                 .raw = end->raw,
                                 .probe_size = LARGEST_MTU,
                                 .ticket = end->ticket,
                                 .facts = {.kind = VBL_RDMA, .manager = manager->name}};
    qp->path.direct = end->raw ? NULL : &vbl_qp_direct_ops;
    vbl_list_init(&qp->access.windows);
    qp->manager = manager;
    qp->traffic = end->raw ? &vbl_raw_traffic : &vbl_credit_traffic;
    qp->options = *end->options;
    qp->path.may_read = end->options->rdma_read_depth > 0;
}

int vbl_qp_blame_memory(struct vbl_error *error, const char *what, const char *device)
{
    size_t limit = vbl_locked_memory_limit();
    if (errno != ENOMEM || limit == SIZE_MAX)
        return vbl_error_errno(error, "create %s on %s", what, device);
    return vbl_error_set(error, -ENOMEM,
                         "cannot create %s on %s: the device has no more, or the locked-memory "
                         "limit of %s is used up (raise it with ulimit -l)",
                         what, device, vbl_size_words(limit).text);
}

static unsigned clamp_depth(int wanted, const struct ibv_device_attr *limits)
{
    return (unsigned)VBL_MIN(wanted, VBL_MIN(limits->max_qp_wr, limits->max_cqe / 2) - (int)PROBES);
}

/* No query tells the largest inline size, so try smaller ones until the device takes it. */
static int create(struct vbl_qp *qp)
{
    for (uint32_t size = qp->nic->inline_size;; size = size > 32 ? size / 2 : 0) {
        struct ibv_qp_init_attr attributes = {
            .qp_context = qp,
            .send_cq = qp->cq->cq,
            .recv_cq = qp->cq->cq,
            .qp_type = IBV_QPT_RC,
            .cap = {.max_send_wr = qp->send_depth + PROBES,
                    .max_recv_wr = qp->recv_depth,
                    .max_send_sge = 1,
                    .max_recv_sge = 1,
                    .max_inline_data = size},
        };
        errno = 0;
        if (!qp->manager->create(qp, &attributes)) {
            qp->inline_size = qp->nic->inline_size = size;
            qp->path.loop->counters.queue_pairs++;
            return 0;
        }
        if ((errno && errno != EINVAL) || !size) /* some drivers refuse without an errno */
            return vbl_qp_blame_memory(&qp->path.error, "a queue pair", qp->path.facts.device);
    }
}

static unsigned cq_entries(const struct vbl_qp *qp)
{
    return qp->send_depth + PROBES + qp->recv_depth;
}

int vbl_qp_open(struct vbl_qp *qp, struct ibv_device *listed)
{
    struct vbl_error *error = &qp->path.error;
    struct vbl_nic *nic = vbl_nic_get(qp->path.loop, listed, error);
    if (!nic)
        return error->code;
    const struct vbl_device *device = nic->user.device;
    qp->nic = nic;
    vbl_list_add(&nic->qps, &qp->node);
    vbl_print(qp->path.facts.device, sizeof qp->path.facts.device, "%s", device->name);
    qp->path.beacon = (struct vbl_beacon){(uintptr_t)device->beacon->addr, device->beacon->rkey};
    /* Soft-iWARP lends an unsignalled SEND's pages to TCP, which may still read them after a later
     * SEND has completed. Signalled ones it copies. */
    qp->buffer_flags = device->soft_iwarp ? IBV_SEND_SIGNALED : 0;
    qp->send_depth = clamp_depth(qp->options.rdma_send_depth, &device->limits);
    qp->recv_depth = clamp_depth(qp->options.rdma_recv_depth, &device->limits);

    qp->sends = calloc(qp->send_depth, sizeof *qp->sends);
    if (!qp->sends)
        return vbl_error_set(error, -ENOMEM, "out of memory");
    if (!qp->traffic->acquire(qp) && (qp->cq = vbl_cq_reserve(nic, cq_entries(qp), error)) &&
        !create(qp))
        qp->traffic->start(qp);
    return error->code;
}

/* Once the queue pair is destroyed the device has let go of its buffers, and the completions that
 * it left are all in the CQ. Draining those takes no waiting, so a close cannot hang. */
void vbl_qp_destroy(struct vbl_qp *qp)
{
    vbl_alarm_stop(qp->path.loop, &qp->idle);
    vbl_alarm_stop(qp->path.loop, &qp->nudge);
    vbl_qp_unwatch(qp);
    if (!qp->verbs)
        return;
    qp->manager->destroy(qp);
    qp->verbs = NULL;
    qp->path.loop->counters.queue_pairs--;
    vbl_cq_drain(qp->nic, qp->cq);
}

void vbl_qp_close(struct vbl_qp *qp)
{
    if (!qp->nic)
        return;
    vbl_qp_destroy(qp);
    qp->traffic->give_back(qp);
    free(qp->sends);
    vbl_list_remove(&qp->node);
    if (qp->cq)
        vbl_cq_unreserve(qp->nic, qp->cq, cq_entries(qp));
    if (atomic_load(&qp->nic->user.broken))
        vbl_schedule(qp->path.loop, &qp->nic->sweep);
}

void vbl_qp_write_greeting(struct vbl_qp *qp, uint8_t greeting[VBL_QP_GREETING_SIZE])
{
    qp->granted = qp->posted.count - 1;
    memcpy(greeting, MAGIC, sizeof MAGIC);
    vbl_put32(greeting + sizeof MAGIC, qp->granted);
    vbl_put64(greeting + 12, qp->path.ticket.loop);
    vbl_put64(greeting + 20, qp->path.ticket.id);
}

bool vbl_qp_read_greeting(struct vbl_qp *qp, const uint8_t *greeting, size_t size)
{
    if (size < VBL_QP_GREETING_SIZE || memcmp(greeting, MAGIC, sizeof MAGIC) != 0)
        return false;
    qp->credit = vbl_get32(greeting + sizeof MAGIC);
    qp->path.ticket = (struct vbl_ticket){vbl_get64(greeting + 12), vbl_get64(greeting + 20)};
    return qp->credit > 0 && qp->credit <= UINT16_MAX;
}

void vbl_qp_data_came_first(struct vbl_qp *qp)
{
    if (qp->manager->data_came_first)
        qp->manager->data_came_first(qp);
}

void vbl_qp_path_close(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (path->asks)
        vbl_qp_answer(path, false, (struct vbl_span){0});
    path->task = NULL;
    qp->manager->close(qp);
}

void vbl_qp_answer(struct vbl_path *path, bool accept, struct vbl_span data)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    path->asks = false;
    qp->manager->answer(qp, accept && !path->error.code, data);
    vbl_path_notify(path);
}

void vbl_qp_move(struct vbl_path *path, struct vbl_loop *to)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (to)
        path->loop = to;
    qp->manager->move(qp, to);
}
