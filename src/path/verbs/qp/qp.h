/* The RDMA path: a reliable queue pair that carries bytes in SENDs.
 * qp.c gives it its resources, data.c moves the bytes (raw.c for a peer that is not verbline), and
 * a connection manager connects it. */
#pragma once

#include "path/drivers.h"
#include "path/verbs/device/nic.h"

/* Receive buffers that a queue pair owns: one for data, one for grants. */
#define VBL_OWN_SLOTS 2U
#define VBL_INLINE_MAX 256
/* What each end tells the other while connecting. */
#define VBL_QP_GREETING_SIZE 28

struct vbl_qp;

struct vbl_manager {
    const char *name;
    /* One that has no queue pair for each path has these two in place of the next two. The first
     * sets qp->srq and qp->cq, or the path's error; the second returns an errno. */
    int (*attach)(struct vbl_qp *qp);
    int (*post)(struct vbl_qp *qp, struct ibv_send_wr *requests);
    /* Sets qp->verbs, in the INIT state. Fails with -1 and errno. */
    int (*create)(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes);
    /* Disconnects, calls vbl_qp_quiesce and destroys qp->verbs. */
    void (*destroy)(struct vbl_qp *qp);
    /* Data overtook the last step of connecting. May be called on any thread, and be NULL. */
    void (*data_came_first)(struct vbl_qp *qp);
    /* The owner is done: call vbl_qp_close, now or later, and free the path. */
    void (*close)(struct vbl_qp *qp);
    /* The path's calls of these names. */
    void (*answer)(struct vbl_qp *qp, bool accept, struct vbl_span data);
    void (*move)(struct vbl_qp *qp, struct vbl_loop *to);
    void (*watch)(struct vbl_qp *qp, int liveness_ms); /* may be NULL */
};

struct vbl_fifo {
    struct vbl_buffer *head, *tail;
    unsigned count;
};

struct vbl_posted_send {
    _Alignas(8) struct vbl_qp *qp;
    struct vbl_buffer *buffer; /* NULL if it went inline */
    uint64_t cookie, ring_end; /* not of our own SENDs */
};

struct vbl_qp_access {
    struct vbl_list windows, sinks;
    uint64_t posted, done; /* work requests */
    uint64_t unconfirmed;  /* the cookie of a WRITE that no READ has followed */
    bool waits;            /* for a slot */
};

struct vbl_qp {
    struct vbl_path path;
    struct ibv_qp *verbs;
    struct vbl_nic *nic;
    struct vbl_cq *cq, *recv_cq;
    bool live; /* its completions count */

    /* Sending. */
    struct vbl_posted_send *sends; /* a ring of send_depth */
    unsigned send_depth, first_send, send_count;
    unsigned until_signal; /* SENDs to go, the last of which is signalled */
    uint32_t inline_size;
    unsigned buffer_flags;         /* for a SEND that is not inline */
    struct vbl_buffer *own_buffer; /* so that sending never depends on a lease */
    bool own_in_use;
    unsigned credit; /* receives that the peer has posted for our data */
    bool has_token;  /* and the one that it keeps for our grants */
    bool may_send;   /* on iWARP the dialler must speak first */
    bool full;       /* a send was cut short */
    bool sent_lately;
    unsigned buffers_out; /* in `sends` */
    struct vbl_alarm idle, nudge;
    struct {
        size_t most; /* that can be claimed */
        struct ibv_send_wr request;
        struct ibv_sge part;
        uint8_t bytes[VBL_INLINE_MAX];
    } small; /* an inline SEND that is ready but for its bytes */

    /* Receiving. A buffer goes from posted to arrived to spent, then back or to the pool. */
    struct vbl_fifo posted, arrived, spent;
    unsigned lent;             /* the first so many that have arrived */
    struct vbl_buffer *unread; /* the one after those, or NULL */
    unsigned slots; /* receives posted for it: those in `posted`, or so many of its SRQ's */
    unsigned recv_depth;
    unsigned streak;  /* SENDs that came since the peer was idle, up to a few */
    unsigned granted; /* the peer's credit, as far as we have seen it spent */
    unsigned target;  /* the credit that we would like it to have */
    bool owes_token;

    struct vbl_srq *srq; /* or NULL */
    struct vbl_qp *next_in_srq;
    uint32_t srq_key;
    unsigned cut_short;  /* how many of the SRQ's receives may have gone with the queue pair */
    atomic_bool stopped; /* says an event, which any loop may have read */

    /* Liveness. */
    struct vbl_alarm watch;
    uint64_t liveness, looked_at, heard_at, probed_at;
    bool heard;            /* since looked_at */
    bool in_doubt;         /* a READ has been out since the look before */
    uint64_t proven_up_to; /* the doorbells before the last READ */
    uint64_t roused_at;
    struct vbl_qp *sentry;    /* while it sleeps */
    struct vbl_list post;     /* among the nic's sentries, or its sentry's sleepers */
    struct vbl_list sleepers; /* of a sentry */

    struct vbl_qp_access access;
    struct vbl_raw_qp *raw;
    unsigned first_depth; /* raw: of receives, if it was set before the accept */
    struct vbl_options options;
    uint8_t port;
    const struct vbl_manager *manager;
    const struct vbl_qp_traffic *traffic;
    struct vbl_list node; /* in the nic */
    unsigned cq_entries;
};

extern const struct vbl_path_ops vbl_qp_ops, vbl_raw_qp_ops;

void vbl_qp_init(struct vbl_qp *qp, struct vbl_loop *loop, const struct vbl_manager *manager,
                 const struct vbl_endpoint *end);
/* Creates the queue pair and posts its receives. A failure is in qp->path.error. */
int vbl_qp_open(struct vbl_qp *qp, struct ibv_device *listed);
/* Calls `create` with the largest inline size that the device takes. A failure is the path's. */
int vbl_qp_create(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes,
                  int (*create)(struct vbl_qp *, struct ibv_qp_init_attr *));
/* Lets the SRQ have the queue pair's last completions, which destroying it might take away. Not for
 * one that the peer cannot have sent to: it costs the SRQ a receive until there is traffic. */
void vbl_qp_quiesce(struct vbl_qp *qp);
/* Destroys the queue pair, and leaves what it received where it is. */
void vbl_qp_destroy(struct vbl_qp *qp);
/* Undoes whatever vbl_qp_open did. */
void vbl_qp_close(struct vbl_qp *qp);

void vbl_qp_write_greeting(struct vbl_qp *qp, uint8_t greeting[VBL_QP_GREETING_SIZE]);
/* Returns whether it is verbline's. */
bool vbl_qp_read_greeting(struct vbl_qp *qp, const uint8_t *greeting, size_t size);

/* After a failure to create `what`, which a card keeps in locked memory. */
int vbl_qp_blame_memory(struct vbl_error *error, const char *what, const char *device);

void vbl_qp_data_came_first(struct vbl_qp *qp);
void vbl_qp_post_receives(struct vbl_qp *qp, struct vbl_fifo *buffers);
/* Grants an idle peer up to so much credit, which it will use up at once. Returns how much. */
unsigned vbl_qp_stir(struct vbl_qp *qp, unsigned count);
/* vbl_pool_exchange, for each. */
void vbl_fifo_exchange(struct vbl_pool *pool, struct vbl_fifo *buffers);
void vbl_qp_post_sends(struct vbl_qp *qp, struct ibv_send_wr *requests);
/* The same, but a refusal is only returned, as an errno. */
int vbl_qp_try_to_post(struct vbl_qp *qp, struct ibv_send_wr *requests);
void vbl_qp_drain(struct vbl_qp *qp);
/* Any but that of an SRQ's receive. */
void vbl_qp_complete(const struct ibv_wc *completion);
void vbl_qp_fail(struct vbl_qp *qp, enum ibv_wc_status status);
void vbl_qp_fail_to_post(struct vbl_qp *qp, int number);
void vbl_qp_fail_for_credit(struct vbl_qp *qp);

/* What both kinds of path do alike. */
int vbl_qp_recv(struct vbl_path *path, struct vbl_span *bytes);
void vbl_qp_path_close(struct vbl_path *path);
void vbl_qp_answer(struct vbl_path *path, bool accept, struct vbl_span data);
void vbl_qp_move(struct vbl_path *path, struct vbl_loop *to);

/* For a manager that completes work itself. */
struct vbl_handler {
    _Alignas(8) void (*complete)(struct vbl_handler *handler, const struct ibv_wc *completion);
};

/* The low bits of a wr_id, and what the rest points to. */
enum {
    VBL_WR_SHARED,  /* a buffer in an SRQ */
    VBL_WR_RECV,    /* the queue pair */
    VBL_WR_PROBE,   /* likewise */
    VBL_WR_SEND,    /* a vbl_posted_send */
    VBL_WR_ACCESS,  /* likewise */
    VBL_WR_HANDLED, /* a vbl_handler */
    VBL_WR_MASK = 7
};

/* access.c */
extern const struct vbl_direct_ops vbl_qp_direct_ops;
void vbl_qp_accessed(struct vbl_qp *qp, const struct vbl_posted_send *send);
void vbl_qp_slot_freed(struct vbl_qp *qp);

/* liveness.c */
void vbl_qp_watch(struct vbl_path *path, int liveness_ms);
void vbl_qp_probed(struct vbl_qp *qp);
/* For one that has a sentry: it watches for itself again. */
void vbl_qp_rouse(struct vbl_qp *qp);
void vbl_qp_unwatch(struct vbl_qp *qp);

/* data.c and raw.c. Each takes its buffers, posts them once there is a queue pair, handles
 * completions, and gives them back. */
struct vbl_qp_traffic {
    int (*acquire)(struct vbl_qp *qp);
    void (*start)(struct vbl_qp *qp);
    void (*received)(struct vbl_qp *qp, struct vbl_buffer *buffer);
    void (*sent)(struct vbl_qp *qp, const struct vbl_posted_send *send);
    void (*give_back)(struct vbl_qp *qp);
    size_t head; /* bytes before the payload of a SEND */
};

extern const struct vbl_qp_traffic vbl_credit_traffic, vbl_raw_traffic;

/* vbl_credit_traffic's `received`. */
void vbl_qp_received(struct vbl_qp *qp, struct vbl_buffer *buffer);

void vbl_raw_qp_nudge(struct vbl_alarm *alarm);
/* The dialler's end has come up. */
void vbl_qp_await_first_answer(struct vbl_qp *qp);

static inline void *vbl_wr_owner(uint64_t wr_id)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): wr_id is the only context that verbs keeps */
    return (void *)(uintptr_t)(wr_id & ~(uint64_t)VBL_WR_MASK);
}

/* Beyond the depth that a raw peer may use; see fault_in_hang_up() in raw.c. */
static inline unsigned vbl_qp_extra_receives(const struct vbl_qp *qp)
{
    return qp->path.raw && qp->nic->user.device->iwarp;
}

/* Work has been posted, and an answer is likely. */
static inline void vbl_qp_ring(struct vbl_qp *qp)
{
    qp->path.doorbells++;
    vbl_cq_touch(qp->recv_cq);
    if (qp->sentry)
        vbl_qp_rouse(qp);
}

static inline void vbl_qp_signalled(struct vbl_qp *qp)
{
    qp->until_signal = VBL_MAX(qp->send_depth / 2, 1);
}

/* The next free place in the ring of sends. */
static inline struct vbl_posted_send *vbl_qp_push_send(struct vbl_qp *qp)
{
    unsigned slot = qp->first_send + qp->send_count++;
    return &qp->sends[slot < qp->send_depth ? slot : slot - qp->send_depth];
}

static inline struct vbl_posted_send *vbl_qp_pop_send(struct vbl_qp *qp)
{
    struct vbl_posted_send *send = &qp->sends[qp->first_send];
    if (++qp->first_send == qp->send_depth)
        qp->first_send = 0;
    qp->send_count--;
    return send;
}

static inline void vbl_fifo_push(struct vbl_fifo *fifo, struct vbl_buffer *buffer)
{
    buffer->next = NULL;
    if (fifo->count++)
        fifo->tail->next = buffer;
    else
        fifo->head = buffer;
    fifo->tail = buffer;
}

static inline struct vbl_buffer *vbl_fifo_pop(struct vbl_fifo *fifo)
{
    struct vbl_buffer *buffer = fifo->head;
    fifo->head = buffer->next;
    fifo->count--;
    return buffer;
}

/* Moves all of `from`, which is not empty, to the end. */
static inline void vbl_fifo_join(struct vbl_fifo *fifo, struct vbl_fifo *from)
{
    *(fifo->count ? &fifo->tail->next : &fifo->head) = from->head;
    fifo->tail = from->tail;
    fifo->count += from->count;
    from->count = 0;
}

static inline void vbl_qp_arrive(struct vbl_qp *qp, struct vbl_buffer *buffer)
{
    vbl_fifo_push(&qp->arrived, buffer);
    if (!qp->unread)
        qp->unread = buffer;
    vbl_path_notify(&qp->path);
}
