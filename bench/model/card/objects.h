/* What the card's files share. Fields that different threads write have cache lines of their own.
 */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "card.h"
#include "pipe.h"

/* The limits are those of a ConnectX. */
#define MAX_WORK 32768
#define MAX_ENTRIES 4194303
#define MAX_SGE 30
#define MAX_INLINE 828
#define MAX_KEYS 65536U
#define MAX_QPS 4096U
#define MAX_MEMBERS 64 /* So many queue pairs can share a completion queue. */

#define OWN_LINE _Alignas(64)
#define NEVER INFINITY

/* A region or a window. A key's upper 24 bits are its place in the table. */
struct key {
    OWN_LINE _Atomic uint32_t value; /* It is 0 while the key opens nothing. */
    unsigned access;
    uint64_t start, size;
    const struct ibv_pd *pd;   /* It is NULL while the place is free. */
    const struct qp *bound_to; /* A region has NULL here. */
    uint8_t generation;
};

struct receive {
    uint64_t id;
    uint32_t size;
    int count;
    struct ibv_sge parts[];
};

/* The sender takes receives from here itself. */
struct receive_queue {
    uint8_t *ring;
    size_t stride;
    uint32_t mask, depth, max_sge;
    const struct ibv_pd *pd;
    OWN_LINE _Atomic uint32_t posted;
    OWN_LINE uint32_t completed;
    OWN_LINE uint32_t taken, seen_posted;
};

struct srq {
    struct ibv_srq verbs;
    struct receive_queue queue;
};

struct completion {
    _Alignas(32) double due;
    uint64_t id;
    uint32_t size, immediate;
    /* An arrival is valid once this is its count. For a send, it counts the requests up to it. */
    _Atomic uint32_t serial;
    uint8_t status, opcode, flags;
};

struct qp {
    struct ibv_qp verbs;
    struct ibv_qp_cap cap;
    bool signals_all;
    double bytes_per_ns;
    _Atomic enum ibv_qp_state state;
    struct qp *peer;
    unsigned access, max_reads, max_responses;
    struct receive_queue *receives;
    struct completion *sends, *arrivals;
    uint32_t send_mask;

    OWN_LINE uint32_t posted, retired, sends_made, sends_polled, arrivals_polled;
    uint32_t delivered; /* This counts the arrivals that it has given its peer. */
    uint32_t reads;
    /* By these times its requests have left, have completed, and its READs' answers have left. */
    double requests_end, done, answers_end;
    double peer_busy_seen;
    double read_done[UINT8_MAX + 1];
    struct pipe pipe;

    OWN_LINE _Atomic double busy; /* Its requests have had the wire for so long in all. */
    struct receive_queue own;
};

struct cq {
    struct ibv_cq verbs;
    struct cq *next; /* It is on its channel's list. */
    OWN_LINE _Atomic bool armed;
    _Atomic double event_at;
    OWN_LINE double now; /* This is the time at which it last looked. */
    int most_entries;    /* Its members could have so many completions waiting. */
    int member_count;
    struct qp *members[MAX_MEMBERS];
};

/* clock.c */
void start_clock(void);
double now_ns(void);
void take_control_time(void);

/* device.c */
double speed_of(const struct ibv_device *device);

/* keys.c */
extern struct key keys[MAX_KEYS];
struct ibv_mw *alloc_window(struct ibv_pd *pd, enum ibv_mw_type type);
int dealloc_window(struct ibv_mw *window);
enum ibv_wc_status bind_window(const struct qp *qp, const struct ibv_send_wr *request);
enum ibv_wc_status invalidate_window(const struct qp *qp, uint32_t value);

/* post.c */
int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused);
int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);

/* cq.c */
int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *completions);
int req_notify_cq(struct ibv_cq *verbs, int solicited_only);
void plan_event(struct cq *cq, double due);

/* Returns the region or window that gives this access to these bytes, or NULL. */
static inline const struct key *find_key(const struct ibv_pd *pd, uint32_t value, uint64_t address,
                                         uint64_t size, unsigned access)
{
    const struct key *key = &keys[(value >> 8) % MAX_KEYS];
    bool fits = value && atomic_load_explicit(&key->value, memory_order_acquire) == value &&
                key->pd == pd && (key->access & access) == access && size <= key->size &&
                address - key->start <= key->size - size;
    return fits ? key : NULL;
}

static inline struct receive *receive_at(const struct receive_queue *queue, uint32_t count)
{
    return (struct receive *)(queue->ring + (count & queue->mask) * queue->stride);
}

/* Call it after adding a completion. req_notify_cq has the fence that this leaves out. */
static inline void notify(struct ibv_cq *verbs, double due)
{
    struct cq *cq = (struct cq *)verbs;
    atomic_signal_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&cq->armed, memory_order_relaxed) && due < cq->event_at)
        plan_event(cq, due);
}

static inline void *zeroed(size_t size)
{
    size = (size + 63) / 64 * 64;
    void *made = aligned_alloc(64, size);
    if (!made)
        abort();
    return memset(made, 0, size);
}

static inline void *refuse(int number)
{
    errno = number;
    return NULL;
}

/* Returns the least one that is not below `size`. */
static inline uint32_t power_of_two(uint32_t size)
{
    return size > 1 ? 1U << (32 - __builtin_clz(size - 1)) : 1;
}
