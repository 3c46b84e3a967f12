#include "path/verbs/qp.h"

#include <stdlib.h>

#include "base/units.h"

#define LARGEST_MTU 4096
#define PROBES 1U /* on the send queue, beside the SENDs */

static const char MAGIC[8] = {'v', 'e', 'r', 'b', 'l', 'i', 'n', 'e'};

void vbl_qp_init(struct vbl_qp *qp, struct vbl_loop *loop, const struct vbl_manager *manager)
{
    qp->path = (struct vbl_path){.ops = &vbl_qp_ops,
                                 .loop = loop,
                                 .batch = 32 * VBL_KIB,
                                 .probe_size = LARGEST_MTU,
                                 .facts.kind = VBL_RDMA};
    qp->manager = manager;
    qp->has_token = true;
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
        if (errno != EINVAL || !size)
            return vbl_qp_blame_memory(&qp->path.error, "a queue pair", qp->path.facts.device);
    }
}

static unsigned cq_entries(const struct vbl_qp *qp)
{
    return qp->send_depth + PROBES + qp->recv_depth;
}

static int acquire(struct vbl_qp *qp, struct vbl_fifo *own)
{
    struct vbl_error *error = &qp->path.error;
    qp->own_buffer = vbl_pool_take(&qp->nic->pool, error);
    while (!error->code && own->count < VBL_OWN_SLOTS) {
        struct vbl_buffer *buffer = vbl_pool_take(&qp->nic->pool, error);
        if (buffer)
            vbl_fifo_push(own, buffer);
    }
    if (error->code)
        return error->code;
    qp->sends = calloc(qp->send_depth, sizeof *qp->sends);
    if (!qp->sends)
        return vbl_error_set(error, -ENOMEM, "out of memory");
    qp->cq = vbl_cq_reserve(qp->nic, cq_entries(qp), error);
    return qp->cq ? create(qp) : error->code;
}

int vbl_qp_open(struct vbl_qp *qp, struct vbl_nic *nic, const struct vbl_options *options)
{
    const struct vbl_device *device = nic->user.device;
    qp->nic = nic;
    vbl_list_add(&nic->qps, &qp->node);
    vbl_print(qp->path.facts.device, sizeof qp->path.facts.device, "%s", device->name);
    qp->path.beacon = (struct vbl_beacon){(uintptr_t)device->beacon->addr, device->beacon->rkey};
    /* Soft-iWARP lends an unsignalled SEND's pages to TCP, which may still read them after a later
     * SEND has completed. Signalled ones it copies. */
    qp->buffer_flags = device->soft_iwarp ? IBV_SEND_SIGNALED : 0;
    qp->send_depth = clamp_depth(options->rdma_send_depth, &device->limits);
    qp->recv_depth = clamp_depth(options->rdma_recv_depth, &device->limits);

    struct vbl_fifo own = {0};
    if (acquire(qp, &own))
        qp->lent = own;
    else
        vbl_qp_start_receiving(qp, &own);
    return qp->path.error.code;
}

static void give_back_buffers(struct vbl_qp *qp)
{
    struct vbl_fifo *fifos[] = {&qp->posted, &qp->arrived, &qp->lent};
    unsigned given = 0;
    for (size_t i = 0; i < VBL_COUNT(fifos); i++)
        while (fifos[i]->count)
            vbl_pool_give(&qp->nic->pool, vbl_fifo_pop(fifos[i]), ++given > VBL_OWN_SLOTS);
    while (qp->send_count)
        vbl_qp_retire_send(qp);
    if (qp->own_buffer)
        vbl_pool_give(&qp->nic->pool, qp->own_buffer, false);
}

/* Once the queue pair is destroyed the device has let go of its buffers, and the completions that
 * it left are all in the CQ. Draining those takes no waiting, so a close cannot hang. */
void vbl_qp_close(struct vbl_qp *qp)
{
    if (!qp->nic)
        return;
    vbl_alarm_stop(qp->path.loop, &qp->idle);
    vbl_alarm_stop(qp->path.loop, &qp->watch);
    if (qp->verbs) {
        qp->manager->destroy(qp);
        qp->verbs = NULL;
        qp->path.loop->counters.queue_pairs--;
        vbl_cq_drain(qp->nic, qp->cq);
    }
    give_back_buffers(qp);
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
}

bool vbl_qp_read_greeting(struct vbl_qp *qp, const uint8_t *greeting, size_t size)
{
    if (size < VBL_QP_GREETING_SIZE || memcmp(greeting, MAGIC, sizeof MAGIC) != 0)
        return false;
    qp->credit = vbl_get32(greeting + sizeof MAGIC);
    return qp->credit > 0 && qp->credit <= UINT16_MAX;
}
