#include <stdio.h>

#include "rdma.h"

#define SYSFS "/sys/class/infiniband/"
#define GID_STRIDE 2
#define GIDS 4

struct async_letter {
    struct letter letter;
    struct ibv_async_event event;
};

struct device devices[HOSTS][CABLES];
bool lacks_cm[HOSTS];

static struct context *contexts;

void device_insert(struct device *device)
{
    struct listing *listing = device->listing = NEW(struct listing);
    listing->device = device;
    bool efa = device->card->fabric == EFA;
    listing->verbs.transport_type = device->iwarp ? IBV_TRANSPORT_IWARP
                                    : efa         ? IBV_TRANSPORT_UNSPECIFIED
                                                  : IBV_TRANSPORT_IB;
    const char *kind = device->iwarp ? "iwarp" : efa ? "efa" : "roce";
    snprintf(listing->verbs.name, sizeof listing->verbs.name, "%s%d", kind, device->cable);
    snprintf(listing->verbs.ibdev_path, sizeof listing->verbs.ibdev_path, SYSFS "%s%d", kind,
             device->cable);
    device->present = device->fitted = true;
}

static void take_on(struct device *device, const struct card *card)
{
    *device = (struct device){.host = device->host,
                              .cable = device->cable,
                              .card = card,
                              .iwarp = card->fabric == IWARP,
                              .soft = card->soft,
                              .windows = card->windows,
                              .srq = card->srq,
                              .xrc = card->xrc,
                              .max_qp_wr = 16384,
                              .max_cqe = 65535,
                              .max_inline = card->max_inline};
    site_fit(device);
}

void device_fit(struct device *device, const struct card *card)
{
    take_on(device, card);
    device_insert(device);
    lacks_cm[device->host] = false;
}

void device_add_xrc(struct device *device)
{
    take_on(device, card_draw_with_xrc(device->card->fabric == INFINIBAND ? INFINIBAND : ROCE));
    device_insert(device);
}

/* Firmware and virtual functions give less than a family can. */
static void draw_limits(struct device *device)
{
    if (one_in(8))
        device->windows = LACKS;
    if (one_in(8))
        device->srq = device->xrc = LACKS;
    if (one_in(8))
        device->max_qp_wr = (int)spread(4, 32);
    if (!device->soft && one_in(6))
        device->max_cqe = (int)spread(8, 256);
    if (one_in(8) && device->card->excess_inline == REFUSED_AT_CREATE)
        device->max_inline = (uint32_t)below(device->max_inline + 1);
}

void cable_fit(int cable, enum fabric fabric, uint64_t missing_odds)
{
    for (int host = 0; host < host_count; host++) {
        struct device *device = &devices[host][cable];
        *device = (struct device){.host = host, .cable = cable};
        take_on(device, card_draw(fabric));
        draw_limits(device);
        if (!one_in(missing_odds))
            device_insert(device);
    }
}

void devices_begin(void)
{
    memset(devices, 0, sizeof devices);
    for (int host = 0; host < host_count; host++)
        lacks_cm[host] = one_in(12);
    for (int cable = 0; cable < CABLES; cable++)
        cable_fit(cable, one_in(3) ? IWARP : one_in(4) ? INFINIBAND : one_in(16) ? EFA : ROCE, 16);
    contexts = NULL;
    qps = NULL;
    objects_begin();
    regions_begin();
    srqs_begin();
    domains_begin();
    cm_begin();
}

void context_tell(struct context *context, struct ibv_async_event event, struct object *about)
{
    struct async_letter *letter = NEW(struct async_letter);
    *letter = (struct async_letter){{NULL, about, about ? &about->unacknowledged : NULL}, event};
    mailbox_put(&context->events, &letter->letter);
}

void device_tell(struct device *device, enum ibv_event_type type)
{
    struct ibv_async_event event = {.element.port_num = device->port, .event_type = type};
    for (struct context *each = contexts; each; each = each->next)
        if (device->present && each->listing == device->listing)
            context_tell(each, event, NULL);
}

/* Work that is under way gets no completion. A software device tells only RDMA-CM's ids. */
void device_remove(struct device *device)
{
    if (!device->soft)
        device_tell(device, IBV_EVENT_DEVICE_FATAL);
    device->present = false;
    device->listing->gone = true;
    for (struct context *each = contexts; each; each = each->next)
        each->events.dead |= each->listing == device->listing && !device->soft;
    cm_device_removed(device);
    for (struct qp *qp = qps; qp; qp = qp->next)
        if (qp->object.context->device == device)
            qp_vanish(qp);
}

void rdma_release(struct process *process, bool silent)
{
    for (struct qp *qp = qps; qp && silent; qp = qp->next)
        if (qp->object.context->process == process)
            qp_vanish(qp);
    cm_release(process, silent);
    for (struct qp *qp = qps; qp; qp = qp->next) {
        if (qp->object.context->process != process || qp->object.destroyed)
            continue;
        if (qp->target)
            target_let_go(qp);
        qp_stop(qp);
        qp->object.destroyed = true;
    }
    srqs_release(process);
    regions_release(process);
}

const char *sysfs_text(const char *name)
{
    static char text[64];
    const char *file = strncmp(name, SYSFS, strlen(SYSFS)) != 0 ? NULL : strstr(name, "/device/");
    if (!file)
        return NULL;
    const struct device *device = &devices[self->host][file[-1] - '0'];
    if (!device->card->module)
        return "";
    if (!strcmp(file, "/device/numa_node"))
        snprintf(text, sizeof text, "%d\n", device_node(device));
    else if (!strcmp(file, "/device/uevent"))
        snprintf(text, sizeof text, "DRIVER=%s\nPCI_CLASS=20000\n", device->card->module);
    else
        return NULL;
    return text;
}

/* ---- What the library calls ---- */

struct ibv_device **sim_ibv_get_device_list(int *count)
{
    await_firmware();
    if (FAILS(ENOMEM))
        return NULL;
    REQUIRE(!count, "the count of devices is not simulated");
    struct {
        struct ibv_device *at[CABLES + 1];
    } *list = memset(run_bytes(sizeof *list), 0, sizeof *list);
    for (int cable = 0, found = 0; cable < CABLES; cable++)
        if (devices[self->host][cable].present)
            list->at[found++] = &devices[self->host][cable].listing->verbs;
    self->objects++;
    return list->at;
}

void sim_ibv_free_device_list(void)
{
    self->objects--;
}

struct ibv_context *context_new(struct listing *listing)
{
    /* The header looks for newer calls in front of the context. */
    size_t front = offsetof(struct verbs_context, context);
    struct verbs_context *extended = memset(run_bytes(front + sizeof(struct context)), 0, front);
    struct context *context = (struct context *)((char *)extended + front);
    *context = (struct context){.listing = listing, .device = listing->device};
    context->verbs.abi_compat = __VERBS_ABI_IS_EXTENDED;
    extended->sz = sizeof *extended;
    if (listing->device->xrc)
        xrc_fill_ops(extended, listing->device->xrc);
    context->verbs.num_comp_vectors = listing->device->card->vectors;
    context->verbs.device = &listing->verbs;
    context->verbs.async_fd = context->verbs.cmd_fd = -1;
    context->verbs.ops = (struct ibv_context_ops){.poll_cq = sim_ibv_poll_cq,
                                                  .req_notify_cq = sim_ibv_req_notify_cq,
                                                  .post_send = sim_ibv_post_send,
                                                  .post_recv = sim_ibv_post_recv,
                                                  .post_srq_recv = sim_ibv_post_srq_recv,
                                                  .alloc_mw = sim_ibv_alloc_mw,
                                                  .dealloc_mw = sim_ibv_dealloc_mw};
    return &context->verbs;
}

struct ibv_context *sim_ibv_open_device(struct listing *listing)
{
    await_firmware();
    if (FAILS(EMFILE))
        return NULL;
    errno = ENODEV;
    if (listing->gone)
        return NULL;
    struct context *context = (struct context *)context_new(listing);
    context->process = self;
    context->verbs.async_fd = mailbox_open(&context->events);
    context->next = contexts;
    contexts = context;
    return &context->verbs;
}

int sim_ibv_close_device(struct context *context)
{
    enter();
    REQUIRE(context->events.file.process == self, "a device is closed twice");
    if (context->objects)
        targets_release(context);
    REQUIRE(!context->objects, "a device is closed before its objects");
    file_close(self, context->verbs.async_fd);
    return 0;
}

int sim_ibv_is_fork_initialized(void)
{
    return !self->old_kernel ? IBV_FORK_UNNEEDED
           : self->fork_safe ? IBV_FORK_ENABLED
                             : IBV_FORK_DISABLED;
}

int sim_ibv_fork_init(void)
{
    self->fork_safe |= !self->has_pinned;
    return self->fork_safe ? 0 : EINVAL;
}

/* RoCE v1 and v2 for each of the two addresses, with holes between them. */
static struct ibv_gid_entry gid_entry(const struct device *device, uint32_t index)
{
    return (struct ibv_gid_entry){.gid = device_gid(device, index),
                                  .gid_index = index,
                                  .port_num = 1,
                                  .gid_type = index / GID_STRIDE % 2 ? IBV_GID_TYPE_ROCE_V2
                                                                     : IBV_GID_TYPE_ROCE_V1};
}

ssize_t sim__ibv_query_gid_table(struct context *context, struct ibv_gid_entry *entries, size_t max)
{
    const struct device *device = context->device;
    if (!context->objects && is_hardware(device))
        slow_call(spread(MS, 10 * MS), "opening a card only to search its GIDs");
    if (FAILS(ENOMEM) || is_removed(&context->verbs))
        return -errno;
    REQUIRE(max >= GIDS && max < 2048, "the kernel refuses a GID table of %zu", max);
    if (is_infiniband(device)) {
        for (uint32_t port = 1; port <= device->port; port++)
            entries[port - 1] = (struct ibv_gid_entry){
                .gid = guid_of(device, port), .port_num = port, .gid_type = IBV_GID_TYPE_IB};
        return device->port;
    }
    for (uint32_t i = 0; i < GIDS; i++)
        entries[i] = gid_entry(context->device, GID_STRIDE * i);
    return GIDS;
}

int sim__ibv_query_gid_ex(struct context *context, uint32_t port, uint32_t index,
                          struct ibv_gid_entry *entry)
{
    if (FAILS(ENOMEM) || is_removed(&context->verbs))
        return errno;
    const struct device *device = context->device;
    REQUIRE(port >= 1 && port <= device->port && index < GIDS * GID_STRIDE,
            "there is no GID %u on port %u", index, port);
    if (is_infiniband(device) ? index : index % GID_STRIDE)
        return ENODATA;
    *entry = is_infiniband(device) ? (struct ibv_gid_entry){.gid = guid_of(device, port),
                                                            .port_num = port,
                                                            .gid_type = IBV_GID_TYPE_IB}
                                   : gid_entry(device, index);
    return 0;
}

unsigned gid_index_of(int family)
{
    return GID_STRIDE * (family == AF_INET6 ? 1 : GIDS - 1);
}

union ibv_gid device_gid(const struct device *device, unsigned index)
{
    REQUIRE(index % GID_STRIDE == 0 && index / GID_STRIDE < GIDS, "there is no GID %u", index);
    union ibv_gid gid = {.raw = {[10] = 0xff, [11] = 0xff}};
    bool v6 = index / GID_STRIDE < GIDS / 2;
    union address address = address_on(device->host, device->cable, v6 ? AF_INET6 : AF_INET);
    if (v6)
        memcpy(gid.raw, &address.v6.sin6_addr, sizeof gid.raw);
    else
        memcpy(gid.raw + 12, &address.v4.sin_addr, sizeof address.v4.sin_addr);
    return gid;
}

int sim_ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    enter();
    struct letter *letter = mailbox_take(&((struct context *)context)->events);
    if (letter)
        *event = ((struct async_letter *)letter)->event;
    return letter ? 0 : -1;
}

void sim_ibv_ack_async_event(const struct ibv_async_event *event)
{
    if (event->event_type == IBV_EVENT_COMM_EST || event->event_type == IBV_EVENT_QP_FATAL ||
        event->event_type == IBV_EVENT_QP_ACCESS_ERR ||
        event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
        object_of(event->element.qp)->unacknowledged--;
}

int sim_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
    if (FAILS(EIO) || is_removed(context))
        return EIO;
    const struct device *device = ((struct context *)context)->device;
    *limits = (struct ibv_device_attr){.fw_ver = "1.2.3",
                                       .vendor_id = device->card->vendor_id,
                                       .max_qp_wr = device->max_qp_wr,
                                       .max_cqe = device->max_cqe,
                                       .max_sge = device->card->max_sge,
                                       .max_qp_rd_atom = device->card->max_responses,
                                       .max_qp_init_rd_atom = device->card->max_reads,
                                       .phys_port_cnt = device->port};
    if (device->srq) {
        limits->max_srq = 1024;
        limits->max_srq_wr = device->max_qp_wr;
        limits->max_srq_sge = 1;
    }
    if (device->xrc)
        limits->device_cap_flags |= IBV_DEVICE_XRC;
    if (device->windows) {
        limits->device_cap_flags |= IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        limits->max_mw = 1 << 16;
    }
    return 0;
}

int sim_ibv_query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port)
{
    if (FAILS(EIO) || is_removed(context))
        return EIO;
    const struct device *device = ((struct context *)context)->device;
    REQUIRE(number >= 1 && number <= device->port, "the device has no port %d", number);
    port->state = ports[device->host][device->cable].down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    port->active_mtu = port->max_mtu = IBV_MTU_4096;
    port->gid_tbl_len = GIDS * GID_STRIDE;
    port->link_layer = device->card->fabric == EFA ? IBV_LINK_LAYER_UNSPECIFIED
                       : is_infiniband(device)     ? IBV_LINK_LAYER_INFINIBAND
                                                   : IBV_LINK_LAYER_ETHERNET;
    port->lid = is_infiniband(device) ? lid_of(device, number) : 0;
    port->pkey_tbl_len = is_infiniband(device) ? PKEYS : 1;
    return 0;
}

const char *sim_ibv_get_device_name(const struct ibv_device *device)
{
    return device->name;
}

#define NAME_BY_NUMBER(function)                                                                   \
    const char *sim_##function(int number)                                                         \
    {                                                                                              \
        static char text[16];                                                                      \
        snprintf(text, sizeof text, "#%d", number);                                                \
        return text;                                                                               \
    }
NAME_BY_NUMBER(ibv_wc_status_str)
NAME_BY_NUMBER(ibv_event_type_str)
NAME_BY_NUMBER(ibv_port_state_str)
NAME_BY_NUMBER(rdma_event_str)

/* No GID here has an interface. */
NOT_SIMULATED(if_indextoname)
