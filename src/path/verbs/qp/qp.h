/* The RDMA path: a reliable queue pair that carries bytes in SENDs.
 * qp.c gives it its resources, data.c moves the bytes (raw.c for a peer that is not verbline), and
 * a connection manager connects it. */
#pragma once

#include "path/drivers.h"
#include "path/verbs/device/nic.h"

/* Receive buffers that a queue pair owns: one for data, one for grants. */
#define VBL_OWN_SLOTS 2U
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
    void (*established)(struct vbl_qp_events *events);
    /* The owner is done: call vbl_qp_close, now or later, and free the path. */
    void (*close)(struct vbl_qp *qp);
    /* The path's calls of these names. */
    void (*answer)(struct vbl_qp *qp, bool accept, struct vbl_span data);
    void (*move)(struct vbl_qp *qp, struct vbl_loop *to);
    void (*watch)(struct vbl_qp *qp, int liveness_ms); /* may be NULL */
};

struct vbl_posted_send {
    struct vbl_handler handler;
    struct vbl_qp *qp;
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
    unsigned cut_short; /* how many of the SRQ's receives may have gone with the queue pair */
    struct vbl_qp_events events;
    struct vbl_handler on_probe;
    const struct vbl_device *device;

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
    const struct vbl_qp_mode *mode;
    struct vbl_list node; /* in the nic */
    unsigned cq_entries;
};

/* A mode says what the SENDs carry: a byte stream under credit, or a raw peer's messages. */
struct vbl_qp_mode {
    struct vbl_path_ops ops;
    const struct vbl_direct_ops *direct;
    size_t head;     /* So many bytes come before the payload of a SEND. */
    unsigned probes; /* The send queue needs room for so many requests beside the SENDs. */
    bool uses_srq;
    /* These take the mode's buffers, post them once there is a queue pair, and give them back. */
    int (*acquire)(struct vbl_qp *qp);
    void (*start)(struct vbl_qp *qp);
    void (*give_back)(struct vbl_qp *qp);
    void (*received)(struct vbl_qp *qp, struct vbl_buffer *buffer);
    void (*nudge)(struct vbl_alarm *alarm);
    /* Retires the ring of sends up to this one. Only rma.c calls it. */
    void (*sent)(struct vbl_qp *qp, const struct vbl_posted_send *send);
    /* Grants an idle peer up to so much credit, which it uses up at once, and returns how much.
     * Only shrink.c calls it, for a queue pair with buffers from the pool. */
    unsigned (*recycle)(struct vbl_qp *qp, unsigned count);
};

extern const struct vbl_qp_mode vbl_credit_mode;

/* qp.c */
void vbl_qp_init(struct vbl_qp *qp, struct vbl_loop *loop, const struct vbl_manager *manager,
                 const struct vbl_qp_mode *mode, const struct vbl_endpoint *end);
/* Creates the queue pair and posts its receives. A failure is in qp->path.error. */
int vbl_qp_open(struct vbl_qp *qp, struct ibv_device *listed);
/* Calls `create` with the largest inline size that the device takes. A failure is the path's. */
int vbl_qp_create(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes,
                  int (*create)(struct vbl_qp *, struct ibv_qp_init_attr *));
/* Ends a manager's `create`: sets qp->verbs, or destroys `made` if `number` is an errno. */
int vbl_qp_adopt(struct vbl_qp *qp, struct ibv_qp *made, int number);
/* Lets the SRQ have the queue pair's last completions, which destroying it might take away. Skip it
 * if the peer cannot have sent anything, as it costs the SRQ a receive until there is traffic. */
void vbl_qp_quiesce(struct vbl_qp *qp);
/* Destroys the queue pair, and leaves what it received where it is. */
void vbl_qp_destroy(struct vbl_qp *qp);
/* Undoes whatever vbl_qp_open did. */
void vbl_qp_close(struct vbl_qp *qp);
void vbl_qp_write_greeting(struct vbl_qp *qp, uint8_t greeting[VBL_QP_GREETING_SIZE]);
/* Returns whether the greeting is verbline's. */
bool vbl_qp_read_greeting(struct vbl_qp *qp, const uint8_t *greeting, size_t size);
void vbl_qp_path_close(struct vbl_path *path);
void vbl_qp_answer(struct vbl_path *path, bool accept, struct vbl_span data);
void vbl_qp_move(struct vbl_path *path, struct vbl_loop *to);

/* post.c */
void vbl_qp_post_sends(struct vbl_qp *qp, struct ibv_send_wr *requests);
/* Posts too, but only returns a refusal, as an errno. */
int vbl_qp_try_to_post(struct vbl_qp *qp, struct ibv_send_wr *requests);
void vbl_qp_drain(struct vbl_qp *qp);
void vbl_qp_fail(struct vbl_qp *qp, enum ibv_wc_status status);
void vbl_qp_fail_to_post(struct vbl_qp *qp, int number);
void vbl_qp_fail_for_credit(struct vbl_qp *qp);

/* receive.c */
void vbl_qp_post_receives(struct vbl_qp *qp, struct vbl_fifo *buffers);
int vbl_qp_recv(struct vbl_path *path, struct vbl_span *bytes);

/* rma.c */
extern const struct vbl_direct_ops vbl_qp_direct_ops;
void vbl_qp_slot_freed(struct vbl_qp *qp);

/* shrink.c */
void vbl_nic_trim(struct vbl_alarm *alarm);

/* liveness.c */
void vbl_qp_watch(struct vbl_path *path, int liveness_ms);
void vbl_qp_probed(struct vbl_handler *handler, const struct ibv_wc *completion);

/* leader.c */
/* Returns whether the queue pair has become a follower. The first to ask for a peer leads. */
bool vbl_qp_try_to_follow(struct vbl_qp *qp);
/* Makes a follower monitor the peer by itself again. */
void vbl_qp_rouse(struct vbl_qp *qp);
void vbl_qp_wake_followers(struct vbl_qp *qp, uint64_t now);
void vbl_qp_unwatch(struct vbl_qp *qp);

/* Every completion handler starts here. A bad status fails the path. */
static inline bool vbl_qp_succeeded(struct vbl_qp *qp, const struct ibv_wc *completion)
{
    if (qp->live && completion->status != IBV_WC_SUCCESS)
        vbl_qp_fail(qp, completion->status);
    return qp->live && completion->status == IBV_WC_SUCCESS;
}

/* Returns a signalled READ or WRITE of `part`, at this offset from the peer's probe target. */
static inline struct ibv_send_wr vbl_qp_probe_request(const struct vbl_qp *qp,
                                                      enum ibv_wr_opcode opcode,
                                                      struct ibv_sge *part, unsigned offset)
{
    const struct vbl_probe_target *target = &qp->path.peer_probe_target;
    return (struct ibv_send_wr){.sg_list = part,
                                .num_sge = 1,
                                .opcode = opcode,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {target->address + offset, (uint32_t)target->key}};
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

/* Takes the next free place in the ring of sends for this request. */
static inline struct vbl_posted_send *
vbl_qp_push_send(struct vbl_qp *qp, struct ibv_send_wr *request,
                 void (*complete)(struct vbl_handler *, const struct ibv_wc *))
{
    unsigned slot = qp->first_send + qp->send_count++;
    struct vbl_posted_send *send = &qp->sends[slot < qp->send_depth ? slot : slot - qp->send_depth];
    send->handler.complete = complete;
    send->qp = qp;
    request->wr_id = (uintptr_t)&send->handler;
    return send;
}

static inline struct vbl_posted_send *vbl_qp_pop_send(struct vbl_qp *qp)
{
    struct vbl_posted_send *send = &qp->sends[qp->first_send];
    if (++qp->first_send == qp->send_depth)
        qp->first_send = 0;
    qp->send_count--;
    return send;
}

static inline void vbl_qp_arrive(struct vbl_qp *qp, struct vbl_buffer *buffer)
{
    vbl_fifo_push(&qp->arrived, buffer);
    if (!qp->unread)
        qp->unread = buffer;
    vbl_path_notify(&qp->path);
}
