#include <sys/epoll.h>

#include "rdma.h"

#define PAGE ((size_t)4096)

struct channel {
    struct object object;
    struct ibv_comp_channel verbs;
    struct mailbox events;
    bool stuck; /* libibverbs still counts a CQ that could not be destroyed */
};

uint64_t vectors_used;

static uint64_t interrupt_delay;

void objects_begin(void)
{
    interrupt_delay = spread(US, MS);
    vectors_used = 0;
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
    REQUIRE(object->context->process == self, "a %s is made on a device that is not open here",
            kind);
    object->context->objects++;
    self->objects++;
}

struct object *object_of(const void *verbs)
{
    struct object *object = (struct object *)verbs - 1;
    REQUIRE(!object->destroyed, "a destroyed %s is used", object->kind);
    REQUIRE(object->context->process == self, "another process's %s is used", object->kind);
    return object;
}

int object_destroy(struct object *object, size_t public_size)
{
    REQUIRE(!object->users, "a %s is destroyed while in use", object->kind);
    /* Another thread may be handling one. */
    for (int i = 0; i < 1000 && object->unacknowledged; i++)
        take_time(100 * US);
    REQUIRE(!object->unacknowledged, "destroying a %s waits for ever for an unacknowledged event",
            object->kind);
    while (mailbox_recall(&object->context->events, object))
        ;
    object->destroyed = true;
    object->context->objects--;
    self->objects--;
    self->pinned -= object->pinned;
    ASAN_POISON_MEMORY_REGION(object + 1, public_size);
    if (!object->context->listing->gone || object->context->device->soft)
        return 0;
    COUNT("card: a destroy fails after its removal");
    return EIO;
}

static size_t whole_pages(size_t size)
{
    return (size + PAGE - 1) / PAGE * PAGE;
}

bool may_pin(size_t size)
{
    if (self->ignores_pin_limit || !size || self->pinned + whole_pages(size) <= self->pin_limit)
        return true;
    COUNT("limit: locked memory");
    errno = self->pin_limit ? ENOMEM : EPERM;
    return false;
}

void object_pin(struct object *object, size_t size)
{
    object->pinned = whole_pages(size);
    self->pinned += object->pinned;
    self->has_pinned = true;
}

size_t power_of_two(size_t at_least)
{
    size_t power = 1;
    while (power < at_least)
        power *= 2;
    return power;
}

size_t ring_size(const struct ibv_context *context, size_t size)
{
    bool pins = ((const struct context *)context)->device->card->pins_queues;
    return pins && size ? power_of_two(size) : 0;
}

int post_error(const struct object *object, int number)
{
    return card_of(object)->negative_errors ? -number : number;
}

bool is_removed(const struct ibv_context *context)
{
    bool removed = ((const struct listing *)context->device)->gone;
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
    struct channel *channel = (struct channel *)object_of(verbs);
    if (!channel->stuck)
        file_close(self, verbs->fd);
    object_destroy(&channel->object, sizeof *verbs);
    return channel->stuck ? EBUSY : 0;
}

struct ibv_cq *sim_ibv_create_cq(struct ibv_context *context, int size, void *user,
                                 struct ibv_comp_channel *channel, int vector)
{
    await_firmware();
    size_t pinned = ring_size(context, 64 * ((size_t)size + 1));
    if (FAILS(ENOMEM) || is_removed(context) || !may_pin(pinned))
        return NULL;
    REQUIRE(vector >= 0 && vector < context->num_comp_vectors, "there is no vector %d", vector);
    vectors_used |= (uint64_t)(channel != NULL) << vector;
    REQUIRE(size > 0 && size <= ((struct context *)context)->device->max_cqe,
            "a CQ of %d is beyond the device", size);
    struct cq *cq = NEW(struct cq);
    object_init(&cq->object, "CQ", context);
    object_pin(&cq->object, pinned);
    if (channel)
        object_of(channel)->users++;
    cq->verbs =
        (struct ibv_cq){.context = context, .channel = channel, .cq_context = user, .cqe = size};
    return &cq->verbs;
}

int sim_ibv_destroy_cq(struct ibv_cq *verbs)
{
    await_firmware();
    enter();
    struct cq *cq = (struct cq *)object_of(verbs);
    struct ibv_comp_channel *channel = verbs->channel;
    timer_stop(&cq->interrupt);
    if (verbs->channel)
        object_of(verbs->channel)->users--;
    while (verbs->channel && mailbox_recall(&channel_of(verbs->channel)->events, verbs))
        ;
    int number = object_destroy(&cq->object, sizeof *verbs);
    if (number && channel)
        channel_of(channel)->stuck = true;
    return number;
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
            if ((*link)->queue)
                (*link)->queue->count--;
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

int sim_ibv_poll_cq(struct ibv_cq *verbs, int max, struct ibv_wc *to)
{
    enter();
    struct cq *cq = (struct cq *)object_of(verbs);
    int count = 0;
    for (; count < max && cq->first; cq->first = cq->first->next, cq->count--) {
        REQUIRE(!cq->first->qp->object.destroyed || !card_of(&cq->object)->cq_points_at_qp,
                "polling follows a pointer to a queue pair that has been destroyed");
        to[count++] = cq->first->wc;
        if (cq->first->work)
            qp_retire(cq->first->qp, cq->first->work);
        else
            cq->first->queue->count--;
    }
    return count;
}

/* Only a completion that comes after this raises an event. */
int sim_ibv_req_notify_cq(struct ibv_cq *verbs, int solicited_only)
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
    channel->events.dead = channel->object.context->events.dead;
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
