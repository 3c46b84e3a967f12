/* Completion queues and their channels. A completion stays with its queue pair until it is polled,
 * so each ring has one writer. A channel's descriptor is a timer, set for the next event. */
#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "objects.h"

struct channel {
    struct ibv_comp_channel verbs;
    pthread_mutex_t lock; /* Only a queue that is armed needs it. */
    struct cq *cqs;
};

/* ---- Polling ---- */

/* These two return the completion that comes `ahead` after the next, due or not, or NULL. */
static const struct completion *send_at(const struct cq *cq, const struct qp *qp, uint32_t ahead)
{
    return qp->verbs.send_cq == &cq->verbs && ahead < qp->sends_made - qp->sends_polled
               ? &qp->sends[(qp->sends_polled + ahead) & qp->send_mask]
               : NULL;
}

static const struct completion *arrival_at(const struct cq *cq, const struct qp *qp, uint32_t ahead)
{
    uint32_t count = qp->arrivals_polled + ahead;
    const struct completion *arrival = &qp->arrivals[count & qp->receives->mask];
    return qp->verbs.recv_cq == &cq->verbs &&
                   atomic_load_explicit(&arrival->serial, memory_order_acquire) == count + 1
               ? arrival
               : NULL;
}

static bool has_flushed_receive(const struct cq *cq, const struct qp *qp)
{
    return qp->state == IBV_QPS_ERR && qp->verbs.recv_cq == &cq->verbs &&
           qp->own.completed != qp->own.posted && !arrival_at(cq, qp, 0);
}

/* One poll reads the clock at most once, and not at all if the last reading will do. */
static bool is_due(struct cq *cq, const struct completion *completion, bool *looked)
{
    if (completion && completion->due > cq->now && !*looked) {
        cq->now = now_ns();
        *looked = true;
    }
    return completion && completion->due <= cq->now;
}

/* It sets only the fields that a reliable queue pair has, as a driver does. */
static void report(const struct qp *qp, const struct completion *completion, struct ibv_wc *to)
{
    to->wr_id = completion->id;
    to->status = completion->status;
    to->opcode = completion->opcode;
    to->vendor_err = 0;
    to->byte_len = completion->size;
    to->imm_data = completion->immediate;
    to->qp_num = qp->verbs.qp_num;
    to->wc_flags = completion->flags;
}

static bool has_overrun(struct cq *cq, bool *looked)
{
    int waiting = 0;
    for (int i = 0; i < cq->member_count; i++) {
        for (uint32_t n = 0; is_due(cq, send_at(cq, cq->members[i], n), looked); n++)
            waiting++;
        for (uint32_t n = 0; is_due(cq, arrival_at(cq, cq->members[i], n), looked); n++)
            waiting++;
    }
    return waiting > cq->verbs.cqe;
}

int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions)
{
    struct cq *cq = (struct cq *)verbs;
    bool looked = false;
    if (cq->most_entries > verbs->cqe && has_overrun(cq, &looked))
        return -EOVERFLOW;
    int count = 0;
    for (int i = 0; i < cq->member_count; i++) {
        struct qp *qp = cq->members[i];
        const struct completion *next;
        while (count < most && is_due(cq, next = send_at(cq, qp, 0), &looked)) {
            report(qp, next, &completions[count++]);
            qp->retired = atomic_load_explicit(&next->serial, memory_order_relaxed);
            qp->sends_polled++;
        }
        while (count < most && is_due(cq, next = arrival_at(cq, qp, 0), &looked)) {
            report(qp, next, &completions[count++]);
            qp->receives->completed++;
            qp->arrivals_polled++;
        }
        while (count < most && has_flushed_receive(cq, qp))
            completions[count++] =
                (struct ibv_wc){.wr_id = receive_at(&qp->own, qp->own.completed++)->id,
                                .status = IBV_WC_WR_FLUSH_ERR,
                                .qp_num = qp->verbs.qp_num};
    }
    return count;
}

/* ---- Events ---- */

static struct cq *first_to_fire(const struct channel *channel)
{
    struct cq *first = NULL;
    for (struct cq *cq = channel->cqs; cq; cq = cq->next)
        if (cq->event_at < (first ? first->event_at : NEVER))
            first = cq;
    return first;
}

/* No timer runs by a stepped clock. The event then comes early, which costs the loop a poll. */
static void set_timer(struct channel *channel)
{
    const struct cq *first = first_to_fire(channel);
    if (first && card.stepped_ns) {
        eventfd_write(channel->verbs.fd, 1);
    } else if (first) {
        double left = first->event_at - now_ns();
        long ns = (long)VBL_MAX(left, 0) + 1;
        struct itimerspec when = {.it_value = {ns / 1000000000, ns % 1000000000}};
        timerfd_settime(channel->verbs.fd, 0, &when, NULL);
    }
}

void plan_event(struct cq *cq, double due)
{
    struct channel *channel = (struct channel *)cq->verbs.channel;
    pthread_mutex_lock(&channel->lock);
    if (cq->armed && due < cq->event_at) {
        cq->event_at = due;
        set_timer(channel);
    }
    pthread_mutex_unlock(&channel->lock);
}

int req_notify_cq(struct ibv_cq *verbs, int solicited_only)
{
    struct cq *cq = (struct cq *)verbs;
    if (!verbs->channel || solicited_only)
        return EINVAL;
    cq->armed = true;
    /* This fences the sender's thread too, which spares it a fence of its own in every post. */
    if (!card.stepped_ns && syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0))
        return errno;
    for (int i = 0; i < cq->member_count; i++) {
        const struct qp *qp = cq->members[i];
        const struct completion *send = send_at(cq, qp, 0), *arrival = arrival_at(cq, qp, 0);
        if (send)
            notify(verbs, send->due);
        if (arrival)
            notify(verbs, arrival->due);
    }
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    struct channel *ours = (struct channel *)channel;
    struct cq *fired = NULL;
    while (!fired) {
        if (read(channel->fd, &(uint64_t){0}, sizeof(uint64_t)) < 0)
            return -1;
        pthread_mutex_lock(&ours->lock);
        if ((fired = first_to_fire(ours))) {
            fired->armed = false;
            fired->event_at = NEVER;
            set_timer(ours);
        }
        pthread_mutex_unlock(&ours->lock);
    }
    *cq = &fired->verbs;
    *cq_context = fired->verbs.cq_context;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned nevents)
{
    cq->comp_events_completed += nevents;
}

/* ---- Making and destroying ---- */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    if (!card.stepped_ns &&
        syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0))
        return NULL;
    int fd =
        card.stepped_ns ? eventfd(0, EFD_CLOEXEC) : timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct channel *channel = zeroed(sizeof *channel);
    *channel = (struct channel){{.context = context, .fd = fd}, .lock = PTHREAD_MUTEX_INITIALIZER};
    return &channel->verbs;
}

/* The peer's thread may still look at a channel or a queue, so their memory is never freed. */
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    return ((struct channel *)channel)->cqs ? EBUSY : close(channel->fd);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    if (cqe < 1 || cqe > MAX_ENTRIES || comp_vector < 0 || comp_vector >= context->num_comp_vectors)
        return refuse(EINVAL);
    take_control_time();
    struct cq *cq = zeroed(sizeof *cq);
    cq->verbs =
        (struct ibv_cq){context, channel, cq_context, .cqe = (int)power_of_two(cqe + 1U) - 1};
    cq->event_at = NEVER;
    struct channel *ours = (struct channel *)channel;
    if (ours) {
        pthread_mutex_lock(&ours->lock);
        cq->next = ours->cqs;
        ours->cqs = cq;
        pthread_mutex_unlock(&ours->lock);
    }
    return &cq->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct cq *self = (struct cq *)cq;
    struct channel *channel = (struct channel *)cq->channel;
    if (self->member_count)
        return EBUSY;
    take_control_time();
    if (channel) {
        pthread_mutex_lock(&channel->lock);
        struct cq **link = &channel->cqs;
        while (*link != self)
            link = &(*link)->next;
        *link = self->next;
        self->armed = false;
        pthread_mutex_unlock(&channel->lock);
    }
    return 0;
}
