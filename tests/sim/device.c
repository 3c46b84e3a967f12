#include <stdio.h>
#include <sys/epoll.h>

#include "rdma.h"

#define SOFT_IWARP_VENDOR 0x626d74

struct pd {
    struct object object;
    struct ibv_pd verbs;
};

struct region {
    struct object object;
    struct ibv_mr verbs;
    struct region *next;
    int rights;
};

struct channel {
    struct object object;
    struct ibv_comp_channel verbs;
    struct mailbox events;
};

struct async_letter {
    struct letter letter;
    struct ibv_async_event event;
};

struct device devices[HOSTS][CABLES];

static struct context *contexts;
static struct region *regions;
static uint32_t next_key;
static uint64_t interrupt_delay;

void device_fit_plain(struct device *device)
{
    *device = (struct device){.verbs.name = "roce",
                              .host = device->host,
                              .cable = device->cable,
                              .fitted = true,
                              .present = true,
                              .max_qp_wr = 16384,
                              .max_cqe = 65535,
                              .max_inline = 512};
}

void devices_begin(void)
{
    bool iwarp[CABLES] = {one_in(3), one_in(3)};
    for (int host = 0; host < HOSTS; host++) {
        for (int cable = 0; cable < CABLES; cable++) {
            struct device *device = &devices[host][cable];
            *device = (struct device){.host = host, .cable = cable, .iwarp = iwarp[cable]};
            device->present = device->fitted = !one_in(16);
            device->purges = one_in(2);
            device->max_qp_wr = one_in(8) ? (int)spread(4, 32) : 16384;
            device->soft = device->iwarp && one_in(2);
            device->max_cqe = !device->soft && one_in(4) ? (int)spread(8, 256) : 65535;
            device->max_inline = one_in(4) ? (uint32_t)below(200) : 512;
            device->verbs.transport_type = device->iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
            snprintf(device->verbs.name, sizeof device->verbs.name, "%s%d",
                     device->iwarp ? "iwarp" : "roce", cable);
        }
    }
    contexts = NULL;
    regions = NULL;
    qps = NULL;
    next_key = 0x100;
    interrupt_delay = spread(US, MS);
    cm_begin();
}

/* ---- Events behind a descriptor ---- */

static uint32_t poll_mailbox(struct file *file)
{
    const struct mailbox *mailbox = (struct mailbox *)file;
    return mailbox->first ? EPOLLIN : mailbox->dead ? EPOLLERR : 0;
}

static const struct file_kind mailbox_kind = {"channel of RDMA events", poll_mailbox, NULL};

int mailbox_open(struct mailbox *mailbox)
{
    return file_install(&mailbox->file, &mailbox_kind, false);
}

void mailbox_put(struct mailbox *mailbox, struct letter *letter)
{
    struct letter **link = &mailbox->first;
    while (*link)
        link = &(*link)->next;
    letter->next = NULL;
    *link = letter;
    file_changed(&mailbox->file);
}

struct letter *mailbox_take(struct mailbox *mailbox)
{
    REQUIRE(mailbox->file.process == self, "a closed channel is read");
    REQUIRE(mailbox->file.nonblocking, "reading an RDMA event could block");
    struct letter *letter = mailbox->first;
    errno = mailbox->dead ? EIO : EAGAIN;
    if (letter)
        mailbox->first = letter->next;
    if (letter && letter->unacknowledged)
        ++*letter->unacknowledged;
    return letter;
}

struct letter *mailbox_recall(struct mailbox *mailbox, const void *about)
{
    struct letter **link = &mailbox->first;
    while (*link && (*link)->about != about)
        link = &(*link)->next;
    struct letter *letter = *link;
    if (letter)
        *link = letter->next;
    return letter;
}

/* ---- Objects ---- */

void object_init(struct object *object, const char *kind, struct ibv_context *context)
{
    *object = (struct object){.kind = kind, .context = (struct context *)context};
    REQUIRE(object->context->process == self, "a %s is made on another process's device", kind);
    self->objects++;
}

struct object *object_of(const void *verbs)
{
    struct object *object = (struct object *)verbs - 1;
    REQUIRE(!object->destroyed, "a destroyed %s is used", object->kind);
    REQUIRE(object->context->process == self, "another process's %s is used", object->kind);
    return object;
}

void object_destroy(struct object *object, size_t public_size)
{
    REQUIRE(!object->users, "a %s is destroyed while in use", object->kind);
    REQUIRE(!object->unacknowledged, "destroying a %s waits for ever for an unacknowledged event",
            object->kind);
    while (mailbox_recall(&object->context->events, object))
        ;
    object->destroyed = true;
    self->objects--;
    ASAN_POISON_MEMORY_REGION(object + 1, public_size);
}

static bool is_removed(const struct ibv_context *context)
{
    bool removed = ((const struct context *)context)->removed;
    if (removed)
        errno = EIO;
    return removed;
}

/* ---- Completion queues ---- */

static struct channel *channel_of(struct ibv_comp_channel *verbs)
{
    return OWNER(verbs, struct channel, verbs);
}

struct ibv_comp_channel *sim_ibv_create_comp_channel(struct ibv_context *context)
{
    if (FAILS(EMFILE) || is_removed(context))
        return NULL;
    struct channel *channel = NEW(struct channel);
    object_init(&channel->object, "completion channel", context);
    channel->verbs = (struct ibv_comp_channel){context, mailbox_open(&channel->events), 0};
    return &channel->verbs;
}

int sim_ibv_destroy_comp_channel(struct ibv_comp_channel *verbs)
{
    enter();
    struct object *object = object_of(verbs);
    file_close(self, verbs->fd);
    object_destroy(object, sizeof *verbs);
    return 0;
}

struct ibv_cq *sim_ibv_create_cq(struct ibv_context *context, int size, void *user,
                                 struct ibv_comp_channel *channel)
{
    if (FAILS(ENOMEM) || is_removed(context))
        return NULL;
    REQUIRE(size > 0 && size <= ((struct context *)context)->device->max_cqe,
            "a CQ of %d is beyond the device", size);
    struct cq *cq = NEW(struct cq);
    object_init(&cq->object, "CQ", context);
    if (channel)
        object_of(channel)->users++;
    cq->verbs =
        (struct ibv_cq){.context = context, .channel = channel, .cq_context = user, .cqe = size};
    return &cq->verbs;
}

int sim_ibv_destroy_cq(struct ibv_cq *verbs)
{
    enter();
    struct cq *cq = (struct cq *)object_of(verbs);
    timer_stop(&cq->interrupt);
    if (verbs->channel)
        object_of(verbs->channel)->users--;
    while (verbs->channel && mailbox_recall(&channel_of(verbs->channel)->events, verbs))
        ;
    object_destroy(&cq->object, sizeof *verbs);
    return 0;
}

static void interrupt(struct timer *timer)
{
    struct cq *cq = OWNER(timer, struct cq, interrupt);
    struct letter *letter = NEW(struct letter);
    *letter = (struct letter){NULL, &cq->verbs, &cq->object.unacknowledged};
    mailbox_put(&channel_of(cq->verbs.channel)->events, letter);
}

void cq_add(struct ibv_cq *verbs, struct completion completion)
{
    struct cq *cq = OWNER(verbs, struct cq, verbs);
    REQUIRE(cq->count < verbs->cqe, "a CQ of %d overruns", verbs->cqe);
    struct completion *copy = run_bytes(sizeof *copy);
    *copy = completion;
    *(cq->count++ ? &cq->last->next : &cq->first) = copy;
    cq->last = copy;
    if (cq->armed && !cq->interrupt.slot)
        timer_set(&cq->interrupt, now + below(interrupt_delay), interrupt);
    cq->armed = false;
}

void cq_purge(struct ibv_cq *verbs, const struct qp *qp)
{
    struct cq *cq = OWNER(verbs, struct cq, verbs);
    for (struct completion **link = &cq->first; *link;) {
        if ((*link)->qp == qp) {
            *link = (*link)->next;
            cq->count--;
        } else {
            cq->last = *link;
            link = &(*link)->next;
        }
    }
}

bool cq_has_message(struct ibv_cq *verbs, const struct qp *qp)
{
    for (struct completion *each = OWNER(verbs, struct cq, verbs)->first; each; each = each->next)
        if (each->qp == qp && !each->work && each->wc.status == IBV_WC_SUCCESS)
            return true;
    return false;
}

static int poll_cq(struct ibv_cq *verbs, int max, struct ibv_wc *to)
{
    enter();
    struct cq *cq = (struct cq *)object_of(verbs);
    int count = 0;
    for (; count < max && cq->first; cq->first = cq->first->next, cq->count--) {
        to[count++] = cq->first->wc;
        if (cq->first->work)
            qp_retire(cq->first->qp, cq->first->work);
        else
            cq->first->qp->receive_count--;
    }
    return count;
}

/* Only a completion that comes after this raises an event. */
static int sim_ibv_req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
    REQUIRE(!solicited_only, "solicited events are not simulated");
    if (FAILS(EIO))
        return EIO;
    ((struct cq *)object_of(verbs))->armed = true;
    return 0;
}

int sim_ibv_get_cq_event(struct ibv_comp_channel *verbs, struct ibv_cq **cq, void **user)
{
    enter();
    struct channel *channel = (struct channel *)object_of(verbs);
    channel->events.dead = channel->object.context->removed;
    struct letter *letter = mailbox_take(&channel->events);
    if (!letter)
        return -1;
    *cq = letter->about;
    *user = (*cq)->cq_context;
    return 0;
}

void sim_ibv_ack_cq_events(struct ibv_cq *verbs, unsigned count)
{
    object_of(verbs)->unacknowledged -= (int)count;
}

/* ---- Memory ---- */

struct ibv_pd *sim_ibv_alloc_pd(struct ibv_context *context)
{
    if (FAILS(ENOMEM) || is_removed(context))
        return NULL;
    struct pd *pd = NEW(struct pd);
    object_init(&pd->object, "protection domain", context);
    pd->verbs.context = context;
    return &pd->verbs;
}

int sim_ibv_dealloc_pd(struct ibv_pd *verbs)
{
    enter();
    object_destroy(object_of(verbs), sizeof *verbs);
    return 0;
}

struct ibv_mr *sim_ibv_reg_mr(struct ibv_pd *pd, void *start, size_t size, int rights)
{
    if (FAILS(ENOMEM) || is_removed(&object_of(pd)->context->verbs))
        return NULL;
    REQUIRE(!(rights & IBV_ACCESS_REMOTE_WRITE) || (rights & IBV_ACCESS_LOCAL_WRITE),
            "REMOTE_WRITE needs LOCAL_WRITE");
    if (size > self->pin_limit - self->pinned) {
        COUNT("limit: locked memory");
        errno = ENOMEM;
        return NULL;
    }
    self->pinned += size;
    struct region *region = NEW(struct region);
    object_init(&region->object, "region", pd->context);
    object_of(pd)->users++;
    next_key += 2;
    region->verbs = (struct ibv_mr){pd->context, pd, start, size, 0, next_key, next_key + 1};
    region->rights = rights;
    region->next = regions;
    regions = region;
    return &region->verbs;
}

/* What the header calls where the rights are not a constant. */
struct ibv_mr *sim_ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t size, uint64_t iova,
                                    int rights)
{
    REQUIRE(iova == (uintptr_t)start, "a region's own address space is not simulated");
    return sim_ibv_reg_mr(pd, start, size, rights);
}

int sim_ibv_dereg_mr(struct ibv_mr *verbs)
{
    enter();
    struct region *region = (struct region *)object_of(verbs), **link = &regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    self->pinned -= verbs->length;
    object_of(verbs->pd)->users--;
    object_destroy(&region->object, sizeof *verbs);
    return 0;
}

void region_check(const struct qp *qp, uint32_t key, uint64_t address, size_t size, int rights)
{
    /* Here the two keys differ, as they may on hardware. A READ's sink is named by its local one.
     */
    bool remote = rights && !(rights & IBV_ACCESS_LOCAL_WRITE);
    const struct region *region = regions;
    while (region && (remote ? region->verbs.rkey : region->verbs.lkey) != key)
        region = region->next;
    REQUIRE(region && region->verbs.pd == qp->verbs.pd, "the key %#x is not valid here", key);
    uint64_t offset = address - (uintptr_t)region->verbs.addr;
    REQUIRE(offset <= region->verbs.length && size <= region->verbs.length - offset,
            "an access lies outside its region");
    REQUIRE((region->rights & rights) == rights, "an access needs the rights %#x, and has %#x",
            (unsigned)rights, (unsigned)region->rights);
}

void rdma_check_unregistered(const void *start, size_t size)
{
    for (const struct region *each = regions; each; each = each->next) {
        uintptr_t theirs = (uintptr_t)each->verbs.addr, ours = (uintptr_t)start;
        REQUIRE(theirs >= ours + size || ours >= theirs + each->verbs.length,
                "registered memory is freed");
    }
}

/* ---- Devices ---- */

struct context *context_get(struct process *process, struct device *device)
{
    for (struct context *each = contexts; each; each = each->next)
        if (each->process == process && each->device == device && !each->removed)
            return each;
    struct context *context = NEW(struct context);
    *context = (struct context){.next = contexts, .process = process, .device = device};
    context->verbs.device = &device->verbs;
    context->verbs.async_fd = mailbox_open(&context->events);
    context->verbs.ops = (struct ibv_context_ops){.poll_cq = poll_cq,
                                                  .req_notify_cq = sim_ibv_req_notify_cq,
                                                  .post_send = sim_ibv_post_send,
                                                  .post_recv = sim_ibv_post_recv};
    return contexts = context;
}

void context_tell(struct context *context, struct ibv_async_event event, struct object *about)
{
    struct async_letter *letter = NEW(struct async_letter);
    *letter = (struct async_letter){{NULL, about, about ? &about->unacknowledged : NULL}, event};
    mailbox_put(&context->events, &letter->letter);
}

void device_tell(struct device *device, enum ibv_event_type type)
{
    for (struct context *each = contexts; each; each = each->next)
        if (each->device == device && !each->removed)
            context_tell(each, (struct ibv_async_event){.element.port_num = 1, .event_type = type},
                         NULL);
}

/* Work that is under way gets no completion. */
void device_remove(struct device *device)
{
    device_tell(device, IBV_EVENT_DEVICE_FATAL);
    device->present = false;
    for (struct context *each = contexts; each; each = each->next)
        if (each->device == device)
            each->removed = each->events.dead = true;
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
    for (struct region **link = &regions; *link;) {
        if ((*link)->object.context->process == process)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
    /* These are librdmacm's, which keeps them open. */
    for (struct context *each = contexts; each; each = each->next) {
        if (each->process != process)
            continue;
        process->files[each->verbs.async_fd] = NULL;
        each->removed = true;
    }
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
    if (event->event_type == IBV_EVENT_COMM_EST || event->event_type == IBV_EVENT_QP_FATAL)
        object_of(event->element.qp)->unacknowledged--;
}

int sim_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
    if (FAILS(EIO) || is_removed(context))
        return EIO;
    const struct device *device = ((struct context *)context)->device;
    *limits = (struct ibv_device_attr){.vendor_id = device->soft ? SOFT_IWARP_VENDOR : 0,
                                       .max_qp_wr = device->max_qp_wr,
                                       .max_cqe = device->max_cqe,
                                       .max_sge = 1,
                                       .max_qp_rd_atom = 16,
                                       .max_qp_init_rd_atom = 16,
                                       .phys_port_cnt = 1};
    return 0;
}

int sim_ibv_query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port)
{
    if (FAILS(EIO) || is_removed(context))
        return EIO;
    REQUIRE(number == 1, "the device has no port %d", number);
    const struct device *device = ((struct context *)context)->device;
    port->state = ports[device->host][device->cable].down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    port->active_mtu = port->max_mtu = IBV_MTU_4096;
    port->link_layer = IBV_LINK_LAYER_ETHERNET;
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

/* Only vbl_survey calls these. */
NOT_SIMULATED(ibv_get_device_list)
NOT_SIMULATED(ibv_free_device_list)
NOT_SIMULATED(ibv_open_device)
NOT_SIMULATED(ibv_close_device)
NOT_SIMULATED(_ibv_query_gid_ex)
NOT_SIMULATED(if_indextoname)
