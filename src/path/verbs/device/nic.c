#include "path/verbs/device/nic.h"

#include <sys/eventfd.h>
#include <unistd.h>

#define SCAN_EVERY (5000 * VBL_MS)
#define POLL_BATCH 32
#define QUIET_POLLS 256U /* A CQ is armed after so many, if another keeps the nic busy. */

/* `listed` is the nic if that and the CQ are known to be on their lists, and otherwise NULL. */
__attribute__((always_inline)) static inline int take_completions(struct vbl_cq *cq,
                                                                  struct vbl_nic *listed)
{
    struct ibv_wc completions[POLL_BATCH];
    int count = ibv_poll_cq(cq->cq, POLL_BATCH, completions);
    if (count <= 0) {
        cq->touched = false;
        if (count < 0)
            vbl_nic_fail(cq->nic);
        return count;
    }
    if (listed) {
        cq->touched = listed->poller.busy = listed->loop->active = true;
    } else {
        cq->touched = false;
        vbl_cq_touch(cq);
    }
    const struct ibv_wc *each = completions;
    for (int left = count; left; left--)
        vbl_complete(each++);
    return count;
}

static int poll_cq(struct vbl_cq *cq)
{
    return take_completions(cq, NULL);
}

void vbl_cq_poll_all(struct vbl_cq *cq)
{
    for (unsigned done = 0; done < cq->size && poll_cq(cq) == POLL_BATCH;)
        done += POLL_BATCH;
}

/* It polls after arming, because a completion from before the arming raises no event. */
static void arm_cq(struct vbl_cq *cq)
{
    if (!cq->armed && ibv_req_notify_cq(cq->cq, 0))
        vbl_nic_fail(cq->nic);
    cq->armed = true;
    if (poll_cq(cq) <= 0)
        vbl_list_remove(&cq->active);
}

VBL_NOINLINE static void poll_several(struct vbl_nic *nic)
{
    VBL_EACH (cq, struct vbl_cq, &nic->active, active) {
        if (++cq->empty_polls > QUIET_POLLS)
            arm_cq(cq);
        else
            poll_cq(cq);
    }
}

static void poll_cqs(struct vbl_poller *poller)
{
    struct vbl_nic *nic = CONTAINER_OF(poller, struct vbl_nic, poller);
    if (nic->active.next != nic->active.prev)
        poll_several(nic);
    else if (!vbl_list_empty(&nic->active))
        take_completions(CONTAINER_OF(nic->active.next, struct vbl_cq, active), nic);
}

static void arm_cqs(struct vbl_poller *poller)
{
    VBL_EACH (cq, struct vbl_cq, &CONTAINER_OF(poller, struct vbl_nic, poller)->active, active)
        arm_cq(cq);
}

static void free_cq(struct vbl_cq *cq)
{
    vbl_list_remove(&cq->node);
    vbl_list_remove(&cq->active);
    ibv_destroy_cq(cq->cq);
    vbl_memlock_remove(vbl_cq_pins(cq->nic->user.device, cq->size));
    free(cq);
}

struct vbl_cq *vbl_cq_new(struct vbl_nic *nic, unsigned entries, struct vbl_error *error)
{
    struct vbl_device *device = nic->user.device;
    unsigned size =
        (unsigned)VBL_MIN(vbl_power_of_two(entries + 1) - 1, (size_t)device->limits.max_cqe);
    struct vbl_cq *cq = calloc(1, sizeof *cq);
    if (cq)
        *cq = (struct vbl_cq){.nic = nic, .size = size, .reserved = size};
    if (!cq ||
        !(cq->cq = ibv_create_cq(device->context, (int)size, cq, nic->channel, nic->vector))) {
        vbl_cannot_create(error, "a completion queue", device->name);
        free(cq);
        return NULL;
    }
    vbl_memlock_add(vbl_cq_pins(device, size));
    vbl_list_add(&nic->cqs, &cq->node);
    vbl_cq_touch(cq); /* It is armed when polling stops. */
    return cq;
}

struct vbl_cq *vbl_cq_reserve(struct vbl_nic *nic, unsigned entries, struct vbl_error *error)
{
    VBL_EACH (cq, struct vbl_cq, &nic->cqs, node) {
        if (cq->size - cq->reserved >= entries) {
            cq->reserved += entries;
            return cq;
        }
    }
    struct vbl_cq *cq = vbl_cq_new(nic, VBL_MAX(entries, nic->queue_size), error);
    if (cq)
        cq->reserved = entries;
    return cq;
}

void vbl_cq_unreserve(struct vbl_cq *cq, unsigned entries)
{
    cq->reserved -= entries;
    if (!cq->reserved && cq->nic->cqs.next != cq->nic->cqs.prev)
        free_cq(cq);
}

static void completions_ready(struct vbl_io *io, uint32_t events)
{
    struct vbl_nic *nic = CONTAINER_OF(io, struct vbl_nic, completions);
    bool hung_up = events & (EPOLLHUP | EPOLLERR);
    /* Each CQ has at most one event, and asking for one too many is a system call. */
    VBL_EACH (each, struct vbl_cq, &nic->cqs, node) {
        struct ibv_cq *fired;
        void *context;
        if (ibv_get_cq_event(nic->channel, &fired, &context)) {
            if (errno != EAGAIN || hung_up)
                vbl_nic_fail(nic);
            return;
        }
        ibv_ack_cq_events(fired, 1);
        ((struct vbl_cq *)context)->armed = false;
        vbl_cq_touch(context);
    }
    if (vbl_list_empty(&nic->cqs) && hung_up)
        vbl_nic_fail(nic);
}

static void events_ready(struct vbl_io *io, uint32_t events)
{
    struct vbl_nic *nic = CONTAINER_OF(io, struct vbl_nic, events);
    vbl_device_events(nic->user.device, nic->loop);
    if (events & (EPOLLHUP | EPOLLERR))
        vbl_nic_fail(nic);
}

static void notify_ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_nic *nic = CONTAINER_OF(io, struct vbl_nic, notify);
    eventfd_read(io->fd, &(eventfd_t){0});
    nic->ops->check_qps(nic, atomic_exchange(&nic->user.ports_down, 0));
    if (atomic_load(&nic->user.broken))
        vbl_nic_fail(nic);
}

/* ---- The nic ---- */

void vbl_nic_fail(struct vbl_nic *nic)
{
    atomic_store(&nic->user.broken, true);
    vbl_io_stop(nic->loop, &nic->completions);
    vbl_io_stop(nic->loop, &nic->events);
    nic->ops->fail_qps(nic);
    vbl_schedule(nic->loop, &nic->sweep);
}

static void free_nic(struct vbl_nic *nic)
{
    nic->ops->free_shared(nic);
    if (nic->xrc_domain)
        ibv_close_xrcd(nic->xrc_domain);
    vbl_list_remove(&nic->node);
    vbl_list_remove(&nic->poller.node);
    vbl_cancel(&nic->sweep);
    vbl_io_stop(nic->loop, &nic->completions);
    vbl_io_stop(nic->loop, &nic->events);
    VBL_EACH (cq, struct vbl_cq, &nic->cqs, node)
        free_cq(cq);
    vbl_disown(nic->completions.fd);
    /* Once a card has been reset or removed, the kernel has freed its objects and each destroy
     * fails. libibverbs then still counts the CQs, and keeps the channel open. */
    if (nic->channel && ibv_destroy_comp_channel(nic->channel))
        close(nic->completions.fd);
    vbl_pool_free(&nic->pool);
    if (nic->user.device)
        vbl_device_put(&nic->user);
    vbl_io_close(nic->loop, &nic->notify);
    free(nic);
}

static void sweep(struct vbl_task *task)
{
    struct vbl_nic *nic = CONTAINER_OF(task, struct vbl_nic, sweep);
    if (!vbl_list_empty(&nic->qps))
        return;
    if (atomic_load(&nic->user.broken)) {
        free_nic(nic);
        return;
    }
    nic->ops->free_shared(nic);
    vbl_pool_free(&nic->pool);
}

static int open_nic(struct vbl_nic *nic, struct ibv_device *listed, struct vbl_error *error)
{
    nic->user.notify_fd = nic->notify.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (nic->notify.fd < 0 || vbl_io_adopt(nic->loop, &nic->notify, EPOLLIN))
        return vbl_error_errno(error, "open %s", ibv_get_device_name(listed));
    if (vbl_device_get(listed, &nic->user, error))
        return error->code;
    struct vbl_device *device = nic->user.device;
    nic->queue_size = vbl_memlock_can_spare(16 * VBL_MIB) ? VBL_MAX_QUEUE
                      : vbl_memlock_can_spare(VBL_MIB)    ? VBL_MAX_QUEUE / 4
                                                          : VBL_MAX_QUEUE / 16;
    nic->pool.device = device;
    nic->pool.max_leases = (nic->queue_size + 1) / 2;
    nic->vector = (int)(atomic_fetch_add(&device->next_vector, 1) %
                        (unsigned)VBL_MAX(device->context->num_comp_vectors, 1));
    nic->channel = ibv_create_comp_channel(device->context);
    if (nic->channel) {
        vbl_set_nonblocking(nic->channel->fd);
        nic->completions.fd = nic->channel->fd;
        nic->events.fd = device->context->async_fd;
    }
    if (!nic->channel || vbl_io_adopt(nic->loop, &nic->completions, EPOLLIN) ||
        vbl_io_start(nic->loop, &nic->events, EPOLLIN))
        return vbl_error_errno(error, "watch %s", device->name);
    return 0;
}

/* A loop scans the devices to notice that one has gone. The removal of a software device waits
 * until every process has closed it, and tells only those that have an RDMA-CM id on it. */
static void scan_devices(struct vbl_alarm *alarm)
{
    struct vbl_rdma *rdma = CONTAINER_OF(alarm, struct vbl_rdma, scan);
    vbl_alarm_in(rdma->loop, alarm, SCAN_EVERY);
    struct ibv_device **list = ibv_get_device_list(NULL);
    if (!list)
        return;
    VBL_EACH (nic, struct vbl_nic, &rdma->nics, node) {
        struct ibv_device **each = list;
        while (*each && *each != nic->user.device->context->device)
            each++;
        if (!*each)
            vbl_nic_fail(nic);
    }
    uintptr_t before = rdma->devices;
    rdma->devices = 0;
    for (struct ibv_device **each = list; *each; each++)
        rdma->devices += (uintptr_t)*each;
    ibv_free_device_list(list);

    /* librdmacm closes a device that has gone only when it lists them. */
    struct ibv_context **contexts;
    if (rdma->called_cm && rdma->devices != before && (contexts = rdma_get_devices(NULL)))
        rdma_free_devices(contexts);
    if (rdma->on_new_devices && rdma->devices != before)
        rdma->on_new_devices(rdma);
}

void vbl_rdma_monitor_devices(struct vbl_rdma *rdma)
{
    if (!rdma->scan.at)
        scan_devices(&rdma->scan);
}

static void destroy_rdma(struct vbl_extension *extension)
{
    struct vbl_rdma *rdma = (struct vbl_rdma *)extension;
    if (rdma->cm)
        rdma->cm->destroy(rdma->cm);
    VBL_EACH (nic, struct vbl_nic, &rdma->nics, node)
        free_nic(nic);
    for (struct vbl_list *node = rdma->lookups.next, *next; node != &rdma->lookups; node = next) {
        next = node->next;
        free(node);
    }
    vbl_rdma_free_arenas(rdma);
    free(rdma);
}

struct vbl_rdma *vbl_rdma_get(struct vbl_loop *loop, struct vbl_error *error)
{
    struct vbl_rdma *rdma = (struct vbl_rdma *)loop->verbs;
    if (rdma || !(rdma = vbl_allocated(malloc(sizeof *rdma), error)))
        return rdma;
    *rdma = (struct vbl_rdma){
        .extension.destroy = destroy_rdma, .loop = loop, .scan.fire = scan_devices};
    vbl_list_init(&rdma->nics);
    vbl_list_init(&rdma->lookups);
    vbl_list_init(&rdma->arenas);
    loop->verbs = &rdma->extension;
    if (!vbl_protect_forks())
        vbl_log(loop, VBL_LOG_WARNING,
                "a fork may corrupt RDMA transfers on this kernel, as the process had registered "
                "memory before this (set RDMAV_FORK_SAFE=1)");
    return rdma;
}

static struct vbl_nic *find_nic(struct vbl_loop *loop, const struct ibv_device *listed)
{
    if (!loop->verbs)
        return NULL;
    VBL_EACH (nic, struct vbl_nic, &((struct vbl_rdma *)loop->verbs)->nics, node)
        if (nic->user.device->context->device == listed && !atomic_load(&nic->user.broken))
            return nic;
    return NULL;
}

struct vbl_nic *vbl_nic_get(struct vbl_loop *loop, struct ibv_device *listed,
                            const struct vbl_nic_ops *ops, struct vbl_error *error)
{
    struct vbl_rdma *rdma = vbl_rdma_get(loop, error);
    struct vbl_nic *nic = find_nic(loop, listed);
    if (nic || !rdma || !(nic = vbl_allocated(malloc(sizeof *nic), error)))
        return nic;
    *nic = (struct vbl_nic){
        .loop = loop,
        .ops = ops,
        .pool = {.loop = loop, .trim.fire = ops->trim},
        .completions = {.fd = -1, .ready = completions_ready, .polled = true},
        .events = {.fd = -1, .ready = events_ready},
        .notify.ready = notify_ready,
        .poller = {.poll = poll_cqs, .arm = arm_cqs},
        .sweep.run = sweep,
    };
    vbl_list_init(&nic->cqs);
    vbl_list_init(&nic->active);
    vbl_list_init(&nic->srqs);
    vbl_list_init(&nic->qps);
    vbl_list_init(&nic->leaders);
    vbl_list_init(&nic->windows);
    if (open_nic(nic, listed, error)) {
        free_nic(nic);
        return NULL;
    }
    vbl_list_add(&rdma->nics, &nic->node);
    vbl_rdma_monitor_devices(rdma);
    return nic;
}
