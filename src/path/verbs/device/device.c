#include "path/verbs/device/device.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "path/verbs/device/nic.h"

static struct vbl_list devices = {&devices, &devices};

static void forget(void)
{
    vbl_list_init(&devices);
}

/* This lock guards the list of devices, their lists of users, and what features.c remembers. */
VBL_GLOBAL(shared, forget);

void vbl_set_nonblocking(int fd)
{
    fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK);
}

/* EFA and usNIC have only datagrams, and transports of their own. */
static int check_reliable(struct ibv_device *listed, struct vbl_error *error)
{
    if (listed->transport_type == IBV_TRANSPORT_IB || listed->transport_type == IBV_TRANSPORT_IWARP)
        return 0;
    return vbl_error_set(error, -ENODEV,
                         "the RDMA device %s has no reliable connections (use TCP, or an "
                         "InfiniBand, RoCE or iWARP device)",
                         ibv_get_device_name(listed));
}

int vbl_check_any_reliable(struct vbl_error *error)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    if (!list)
        return 0;
    struct ibv_device **each = list;
    while (*each && check_reliable(*each, &(struct vbl_error){0}))
        each++;
    int code = *list && !*each ? check_reliable(*list, error) : 0;
    ibv_free_device_list(list);
    return code;
}

int vbl_no_device(struct vbl_error *error, int number)
{
    if (number == ELIBACC)
        return vbl_missing_library(error);
    if (number == EMFILE || number == ENFILE || number == ENOMEM) {
        errno = number;
        return vbl_error_errno(error, "open the RDMA connection manager");
    }
    if (number == EACCES || number == EPERM)
        return vbl_error_set(error, -ENODEV,
                             "no RDMA device may be used by this user (allow reading and writing "
                             "of /dev/infiniband/*; verbline doctor shows which)");
    if (vbl_check_any_reliable(error))
        return error->code;
    return vbl_error_set(error, -ENODEV,
                         "no RDMA device on this host (load its driver and rdma_ucm, or pass "
                         "/dev/infiniband to the container; see verbline doctor)");
}

int vbl_no_device_for(struct vbl_error *error, const union vbl_ip *ip)
{
    if (vbl_check_any_reliable(error))
        return error->code;
    return vbl_error_set(error, -ENODEV,
                         "no RDMA device for the address %s (use one on an RDMA interface; "
                         "verbline doctor lists them)",
                         vbl_ip_host_text(ip).text);
}

static void close_device(struct vbl_device *device)
{
    if (device->filler)
        ibv_destroy_cq(device->filler);
    if (device->probe_target)
        ibv_dereg_mr(device->probe_target);
    if (device->sink)
        ibv_dereg_mr(device->sink);
    if (device->page)
        munmap(device->page, (size_t)sysconf(_SC_PAGESIZE));
    if (device->pd)
        ibv_dealloc_pd(device->pd);
    vbl_disown(device->context->async_fd);
    vbl_disown(device->context->cmd_fd);
    ibv_close_device(device->context);
    free(device);
}

static int set_up_device(struct vbl_device *device, struct vbl_error *error)
{
    struct ibv_context *context = device->context;
    if ((errno = ibv_query_device(context, &device->limits)) ||
        !(device->pd = ibv_alloc_pd(context)))
        return vbl_error_errno(error, "open %s", device->name);
    char module[32];
    const struct vbl_driver *driver =
        vbl_driver_find(context->device, device->limits.vendor_id, module);
    device->driver = driver ? *driver : (struct vbl_driver){0};
    device->numa_node = vbl_device_node(context->device);
    /* Each process starts at another, as it may have only one loop. */
    device->next_vector = (unsigned)getpid();
    size_t size = (size_t)sysconf(_SC_PAGESIZE);
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return vbl_cannot_pin(device->name, 2 * size, error);
    device->page = page;
    madvise(page, size, MADV_DONTFORK);
    /* On iWARP, the answer to a READ comes as a remote write. */
    unsigned access = IBV_ACCESS_LOCAL_WRITE | (device->iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
    if (!(device->probe_target = ibv_reg_mr(device->pd, page, 1, IBV_ACCESS_REMOTE_READ)) ||
        !(device->sink = ibv_reg_mr(device->pd, device->page + 64, 1, access)))
        return vbl_cannot_pin(device->name, 2 * size, error);
    device->sink_byte = (struct ibv_sge){(uintptr_t)device->sink->addr, 1, device->sink->lkey};
    /* Soft-iWARP's library takes a queue that the kernel maps at offset 0x90000 for a failure, and
     * offsets are handed out lowest first. A large idle CQ covers that spot. */
    device->soft_iwarp = device->iwarp && device->driver.soft;
    if (device->soft_iwarp)
        device->filler = ibv_create_cq(context, 32768, NULL, NULL, 0);
    if (vbl_features_try(device, error))
        return error->code;
    device->has_windows = device->features[VBL_WINDOWS].amount;
    device->limits.max_qp_init_rd_atom = (int)device->features[VBL_READ_DEPTH].amount;
    return 0;
}

static struct vbl_device *open_device(struct ibv_device *listed, struct vbl_error *error)
{
    const char *name = ibv_get_device_name(listed);
    if (check_reliable(listed, error))
        return NULL;
    struct vbl_device *device = calloc(1, sizeof *device);
    struct ibv_context *context = device ? ibv_open_device(listed) : NULL;
    if (!context) {
        vbl_error_errno(error, "open %s", name);
        if (error->code == -EACCES || error->code == -ENOENT)
            vbl_no_device(error, -error->code);
        free(device);
        return NULL;
    }
    *device = (struct vbl_device){.context = context, .name = name};
    vbl_own(context->async_fd);
    vbl_own(context->cmd_fd);
    device->iwarp = context->device->transport_type == IBV_TRANSPORT_IWARP;
    if (set_up_device(device, error)) {
        close_device(device);
        return NULL;
    }
    vbl_list_init(&device->users);
    vbl_list_init(&device->pins);
    vbl_list_add(&devices, &device->node);
    vbl_set_nonblocking(context->async_fd);
    return device;
}

int vbl_device_get(struct ibv_device *listed, struct vbl_device_user *user, struct vbl_error *error)
{
    struct vbl_device *device = NULL;
    pthread_mutex_lock(&shared.lock);
    VBL_EACH (each, struct vbl_device, &devices, node)
        if (each->context->device == listed)
            device = each;
    user->device = device ? device : open_device(listed, error);
    if (user->device)
        vbl_list_add(&user->device->users, &user->node);
    pthread_mutex_unlock(&shared.lock);
    return user->device ? 0 : error->code;
}

void vbl_device_put(struct vbl_device_user *user)
{
    struct vbl_device *device = user->device;
    pthread_mutex_lock(&shared.lock);
    vbl_list_remove(&user->node);
    bool last = vbl_list_empty(&device->users);
    if (last)
        vbl_list_remove(&device->node);
    pthread_mutex_unlock(&shared.lock);
    if (last) {
        vbl_device_unpin(device);
        close_device(device);
    }
}

int vbl_check_xrc(struct ibv_device *listed, struct vbl_error *error)
{
    struct vbl_device_user user = {.notify_fd = -1};
    if (vbl_device_get(listed, &user, error))
        return error->code;
    struct vbl_feature xrc = user.device->features[VBL_XRC];
    vbl_device_put(&user);
    if (xrc.amount)
        return 0;
    return vbl_error_set(error, -ENOTSUP,
                         "%s does not support XRC (use rdma://, or a device that does): %s",
                         ibv_get_device_name(listed), vbl_feature_text(&xrc).text);
}

bool vbl_protect_forks(void)
{
    pthread_mutex_lock(&shared.lock); /* libibverbs has no lock of its own for this. */
    bool safe = ibv_is_fork_initialized() != IBV_FORK_DISABLED || ibv_fork_init() != EINVAL;
    pthread_mutex_unlock(&shared.lock);
    return safe;
}

/* Tells one user, or all if `only` is NULL, that a port is down. Port 0 means the device. */
static void report(struct vbl_device *device, const void *only, int port)
{
    pthread_mutex_lock(&shared.lock);
    VBL_EACH (user, struct vbl_device_user, &device->users, node) {
        if (user->notify_fd < 0 || (only && only != user))
            continue;
        if (port)
            atomic_fetch_or(&user->ports_down, 1U << (port % 32));
        else
            atomic_store(&user->broken, true);
        eventfd_write(user->notify_fd, 1);
    }
    pthread_mutex_unlock(&shared.lock);
}

/* Acts on an event and returns how grave it is. Its object may be another loop's, but lives until
 * the acknowledgement, because destroying it waits for that. */
static enum vbl_log_level on_event(struct vbl_device *device, const struct ibv_async_event *event)
{
    struct vbl_qp_events *qp;
    switch (event->event_type) {
    case IBV_EVENT_COMM_EST:
        qp = event->element.qp->qp_context;
        if (qp && qp->established)
            qp->established(qp);
        return VBL_LOG_DEBUG;
    case IBV_EVENT_CQ_ERR:
        report(device, &((struct vbl_cq *)event->element.cq->cq_context)->nic->user, 0);
        return VBL_LOG_ERROR;
    case IBV_EVENT_SRQ_ERR:
        report(device, event->element.srq->srq_context, 0);
        return VBL_LOG_ERROR;
    case IBV_EVENT_DEVICE_FATAL:
        report(device, NULL, 0);
        return VBL_LOG_ERROR;
    case IBV_EVENT_PORT_ERR:
        report(device, NULL, event->element.port_num);
        return VBL_LOG_WARNING;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        /* A queue pair on an SRQ has no receives to flush, so no completion tells its owner. */
        qp = event->element.qp->qp_context;
        if (qp && qp->user) {
            atomic_store(&qp->stopped, true);
            eventfd_write(qp->user->notify_fd, 1);
        }
        return event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED ? VBL_LOG_DEBUG : VBL_LOG_WARNING;
    default:
        return VBL_LOG_DEBUG;
    }
}

void vbl_device_events(struct vbl_device *device, struct vbl_loop *loop)
{
    for (struct ibv_async_event event; !ibv_get_async_event(device->context, &event);) {
        enum vbl_log_level level = on_event(device, &event);
        ibv_ack_async_event(&event);
        vbl_log(loop, level, "%s: %s", device->name, ibv_event_type_str(event.event_type));
    }
}
