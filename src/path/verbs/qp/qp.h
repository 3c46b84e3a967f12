/* An RDMA path is a reliable queue pair. A manager (cm/, oob/ or xrc/) connects it, and a mode
 * (credit.c or raw/) decides what its SENDs carry.
 *
 * The folders of verbs/, from the bottom up, are device/ (the loader of rdma-core, features,
 * completion queues and buffers), qp/, raw/, and the managers. transport/transport.h has the
 * steps for adding a manager, and proto/wire.h has the layouts of the greeting and of a SEND. */
#pragma once

#include "path/drivers.h"
#include "path/verbs/device/nic.h"

/* A queue pair owns so many receive buffers: one for data and one for grants. */
#define VBL_OWN_SLOTS 2U
/* Each end sends the other a greeting of this size while connecting. */
#define VBL_MIN_RNR_TIMER 12 /* This means 0.64 ms. */
#define VBL_QP_GREETING_SIZE 28
#define VBL_SRQ_BUCKETS 512

struct vbl_qp;

struct vbl_manager {
    const char *name;
    /* A manager without a queue pair for each path has these two in place of the next two. The
     * first sets qp->srq and qp->sq.cq, or the path's error. The second returns an errno. */
    int (*attach)(struct vbl_qp *qp);
    int (*post)(struct vbl_qp *qp, struct ibv_send_wr *requests);
    /* Sets qp->verbs, in the INIT state. Fails with nonzero and errno, and may leave it set. */
    int (*create)(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes);
    /* Disconnects, calls vbl_qp_quiesce and destroys qp->verbs. */
    void (*destroy)(struct vbl_qp *qp);
    /* Data has overtaken the last step of connecting. It may be NULL, and runs on any thread. */
    void (*established)(struct vbl_qp_events *events);
    /* Calls vbl_qp_close, now or later, and frees the path. */
    void (*close)(struct vbl_qp *qp);
    /* These serve the path's operations of the same names. */
    void (*answer)(struct vbl_qp *qp, bool accept, struct vbl_span data);
    void (*migrate)(struct vbl_qp *qp, struct vbl_loop *to);
    void (*monitor)(struct vbl_qp *qp, int liveness_ms); /* It may be NULL. */
};

struct vbl_posted_send {
    struct vbl_handler handler;
    struct vbl_qp *qp;
    struct vbl_pool_buffer *buffer; /* It is NULL if the SEND went inline. */
    /* A SEND from a source is a user of one of these. */
    struct vbl_block *block;
    struct vbl_source *borrowed;
    /* The credit protocol's SENDs do not use these. */
    uint64_t cookie;
    union {
        uint64_t ring_end; /* This is a raw path's. */
        uint64_t serial;   /* It counts the requests of rma.c up to this one. */
    };
    bool reading, early; /* See order.c. */
};

struct vbl_sq {
    struct vbl_cq *cq;
    unsigned cq_entries; /* The queue pair has reserved so many in `cq`. */
    size_t pinned;       /* The device has pinned about so much for its queues. */
    struct vbl_posted_send *ring;
    unsigned depth, first, count;
    unsigned until_signal; /* The last of so many more SENDs is signalled. */
    uint32_t inline_size, max_parts;
    unsigned buffer_flags;              /* A SEND that is not inline gets these. */
    unsigned buffers_out;               /* So many places in the ring hold a buffer. */
    unsigned borrowed_out;              /* So many are sent from the program's memory. */
    unsigned reading;                   /* So many have that flag. */
    struct vbl_pool_buffer *own_buffer; /* With it, sending never depends on a lease. */
    bool own_in_use;
};

/* A loop's queue pairs share receive queues if the device has them, but raw paths keep their own. A
 * path counts its slots as it would with a queue of its own, and the SRQ keeps at least as many
 * receives posted as its members have slots. Those that a closed path leaves serve the next.
 *
 * A peer that sends beyond its credit takes the others' receives, until this loop next runs and
 * ends its path. Their SENDs then wait for RNR retry, and on iWARP their paths fail and resume. */
struct vbl_srq {
    struct vbl_list node;
    struct vbl_nic *nic;
    struct ibv_srq *verbs;
    struct vbl_cq *cq;
    bool xrc; /* A SEND then names its path by immediate data, not by its queue pair. */
    uint32_t number;
    struct vbl_list buffers; /* These are posted, and the oldest comes first. */
    unsigned posted, slots, suspects, members;
    unsigned to_recycle, recycles_left; /* shrink.c may recycle so many now, and in all. */
    struct vbl_qp *by_key[VBL_SRQ_BUCKETS];
};

struct vbl_rq {
    struct vbl_cq *cq;
    /* A buffer goes through these in turn, and is then posted again or returned to the pool. */
    struct vbl_fifo posted, arrived, spent;
    unsigned lent;                  /* The owner has the first so many that have arrived. */
    struct vbl_pool_buffer *unread; /* This is the one after those, or NULL. */
    unsigned slots; /* So many receives are posted for it, in `posted` or in its SRQ. */
    unsigned depth;
    unsigned first_depth; /* A raw path starts with this, if it was set before the accept. */
    struct vbl_qp *next_in_srq;
    uint32_t srq_key;
    unsigned maybe_lost; /* So many of the SRQ's receives may have gone with the queue pair. */
};

/* Each SEND starts with a word that has the receives newly granted to the peer, and flags. */
#define HEADER_SIZE 4
#define GRANT_MASK 0xffffU
#define GRANT_ONLY (1U << 16)   /* The SEND costs the token. */
#define TOKEN (1U << 17)        /* It gives the peer's token back. */
#define WANTS_CREDIT (1U << 18) /* More is waiting, so the peer should grant all it can. */
#define SURPLUS (1U << 19) /* It is empty and uses up a credit, as no receive can be recalled. */
#define STARVED (1U << 20) /* It uses the last credit, and more is waiting. */

/* credit.c explains the protocol. */
struct vbl_credit {
    unsigned available; /* The peer has posted so many receives for our data. */
    unsigned granted;   /* The peer has so much credit, as far as we have seen it spent. */
    unsigned target;    /* We would like it to have so much. */
    unsigned ceiling;   /* This is the target of a peer that wants all it can get. */
    unsigned streak;    /* Since the peer was idle, this counts its SENDs and then refills. */
    bool has_token;     /* The receive that the peer keeps for our grants is free. */
    bool owes_token, sent_lately;
    bool blocked;                          /* The last send was cut short. */
    const struct vbl_pool_buffer *starved; /* The peer had no credit left after this SEND. */
    struct vbl_alarm idle;
};

struct vbl_liveness {
    struct vbl_alarm alarm;
    struct vbl_handler handler;
    uint64_t timeout, checked_at, heard_at, probed_at, woke_at;
    uint64_t proven_up_to; /* So many doorbells came before the last probe. */
    bool heard;            /* Something has come since checked_at. */
    bool suspect;          /* A probe has been out since the check before. */
    struct vbl_qp *leader; /* Only a follower has one. */
    struct vbl_list node;  /* It is among the nic's leaders, or its leader's followers. */
    struct vbl_list followers;
};

struct vbl_qp_rma {
    struct vbl_list exports, sinks;
    uint64_t posted, done; /* These count work requests. */
    uint64_t unconfirmed;  /* This is the cookie of a WRITE that no READ has followed. */
    bool waits;            /* Work waits for room in the send queue. */
};

struct vbl_qp {
    struct vbl_path path;
    const struct vbl_manager *manager;
    const struct vbl_qp_mode *mode;
    struct vbl_device *device;
    struct vbl_nic *nic;
    struct vbl_list node; /* It is on the nic's list. */
    struct ibv_qp *verbs;
    struct vbl_srq *srq; /* It may be NULL. */
    bool live;           /* Its completions count. */
    bool deep;           /* It counts among the nic's deep_qps. */
    bool may_send;       /* On iWARP, the dialler must send first. */
    struct vbl_sq sq;
    struct vbl_rq rq;
    struct vbl_credit credit;
    /* This SEND is kept ready for a message that fits inline and has nothing before it. The owner
     * copies the message to its log while it is on its way. By default, one in 31 is signalled. */
    struct {
        size_t max_size; /* So many bytes can be claimed. */
        struct ibv_send_wr request;
        struct ibv_sge part;
        uint8_t bytes[VBL_INLINE_MAX];
    } small;
    struct vbl_liveness liveness;
    struct vbl_qp_rma rma;
    struct vbl_raw_qp *raw;
    struct vbl_qp_events events;
    struct vbl_alarm kick;
    struct vbl_options options;
};

/* A mode says what the SENDs carry: a byte stream under credit, or a raw peer's messages. */
struct vbl_qp_mode {
    struct vbl_path_ops ops;
    const struct vbl_direct_ops *direct;
    size_t header_size; /* So many bytes come before the payload of a SEND. */
    unsigned probes;    /* The send queue needs room for so many requests beside the SENDs. */
    bool uses_srq;
    /* These take the mode's buffers, post them once there is a queue pair, and give them back. */
    int (*acquire)(struct vbl_qp *qp);
    void (*start)(struct vbl_qp *qp);
    void (*give_back)(struct vbl_qp *qp);
    void (*received)(struct vbl_qp *qp, struct vbl_pool_buffer *buffer);
    void (*kick)(struct vbl_alarm *alarm);
    /* Retires the ring of sends up to this one. Only rma.c calls it. */
    void (*sent)(struct vbl_qp *qp, const struct vbl_posted_send *send);
    /* See struct vbl_direct_ops. Only rma.c calls it. */
    size_t (*send_in_place)(struct vbl_path *path, const struct iovec *parts,
                            struct vbl_source *const *sources, size_t count);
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
/* Calls `create` with the largest inline size that the device takes, and leaves in `attributes`
 * what it got of that. A failure is the path's. */
int vbl_qp_create(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes,
                  int (*create)(struct vbl_qp *, struct ibv_qp_init_attr *));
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
void vbl_qp_migrate(struct vbl_path *path, struct vbl_loop *to);

/* order.c. The first returns whether a successful completion has to wait for an earlier READ's. The
 * second is for a READ that has been dealt with, and calls the handlers of those that waited. */
bool vbl_qp_is_early(struct vbl_qp *qp, struct vbl_posted_send *send);
void vbl_qp_catch_up(struct vbl_qp *qp, const struct ibv_wc *completion);

/* post.c */
void vbl_qp_post_sends(struct vbl_qp *qp, struct ibv_send_wr *requests);
/* Posts too, but only returns a refusal, as an errno. */
int vbl_qp_try_to_post(struct vbl_qp *qp, struct ibv_send_wr *requests);
/* Makes a follower monitor the peer by itself again. */
void vbl_qp_wake(struct vbl_qp *qp);
void vbl_qp_poll_cqs(struct vbl_qp *qp);
void vbl_qp_fail(struct vbl_qp *qp, enum ibv_wc_status status);
void vbl_qp_fail_to_post(struct vbl_qp *qp, int number);
void vbl_qp_fail_for_credit(struct vbl_qp *qp);

/* receive.c */
void vbl_qp_post_receives(struct vbl_qp *qp, struct vbl_fifo *buffers);
int vbl_qp_recv(struct vbl_path *path, struct vbl_span *bytes);
/* Sets qp->srq, to an XRC one if there is a domain. */
int vbl_srq_join(struct vbl_qp *qp, struct ibv_xrcd *domain, struct vbl_error *error);
/* From now on, what comes with this key is the path's. */
void vbl_srq_set_key(struct vbl_qp *qp, uint32_t key);
void vbl_srq_leave(struct vbl_qp *qp);
/* Returns the member of any of the nic's XRC SRQs that has this key, or NULL. */
struct vbl_qp *vbl_srq_find_xrc(struct vbl_nic *nic, uint32_t key);
/* Takes the buffers for as many more slots. Returns an errno. */
int vbl_srq_post(struct vbl_srq *srq, struct vbl_fifo *buffers);
void vbl_srq_free(struct vbl_srq *srq);

/* rma.c */
extern const struct vbl_direct_ops vbl_qp_direct_ops;
void vbl_qp_slot_freed(struct vbl_qp *qp);
size_t vbl_qp_min_offer(const struct vbl_device *device);
void vbl_nic_free_windows(struct vbl_nic *nic);

/* shrink.c */
void vbl_nic_trim(struct vbl_alarm *alarm);

/* liveness.c */
void vbl_qp_monitor(struct vbl_path *path, int liveness_ms);
vbl_complete_fn vbl_qp_on_probe;
void vbl_qp_stop_monitoring(struct vbl_qp *qp);

/* Every completion handler starts here. A bad status fails the path. */
static inline bool vbl_qp_succeeded(struct vbl_qp *qp, const struct ibv_wc *completion)
{
    if (qp->live && completion->status != IBV_WC_SUCCESS)
        vbl_qp_fail(qp, completion->status);
    return qp->live && completion->status == IBV_WC_SUCCESS;
}

/* Returns a signalled READ or WRITE of `part`, at this offset from the peer's probe target. */
static inline struct ibv_send_wr vbl_qp_probe(const struct vbl_qp *qp, enum ibv_wr_opcode opcode,
                                              struct ibv_sge *part, unsigned offset)
{
    const struct vbl_probe_target *target = &qp->path.peer_probe_target;
    return (struct ibv_send_wr){.sg_list = part,
                                .num_sge = 1,
                                .opcode = opcode,
                                .send_flags = IBV_SEND_SIGNALED,
                                .wr.rdma = {target->address + offset, (uint32_t)target->key}};
}

/* Counts a doorbell and polls for the answer, which is likely to come. */
static inline void vbl_qp_after_doorbell(struct vbl_qp *qp)
{
    qp->path.doorbells++;
    vbl_cq_touch(qp->rq.cq);
    if (qp->liveness.leader)
        vbl_qp_wake(qp);
}

static inline void vbl_qp_note_transfers(struct vbl_qp *qp)
{
    qp->path.transferring = qp->rma.done < qp->rma.posted || qp->sq.borrowed_out;
}

/* The device has finished with the program's memory that this SEND was from. */
static inline void vbl_qp_return_borrowed(struct vbl_qp *qp, struct vbl_posted_send *send)
{
    send->borrowed->users--;
    send->borrowed = NULL;
    qp->sq.borrowed_out--;
    vbl_qp_note_transfers(qp);
}

static inline void vbl_qp_signalled(struct vbl_qp *qp)
{
    qp->sq.until_signal = VBL_MAX(qp->sq.depth / 2, 1);
}

/* Takes the next free place in the ring of sends for this request. */
static inline struct vbl_posted_send *
vbl_qp_push_send(struct vbl_qp *qp, struct ibv_send_wr *request, vbl_complete_fn *complete)
{
    unsigned slot = qp->sq.first + qp->sq.count++;
    struct vbl_posted_send *send = &qp->sq.ring[slot < qp->sq.depth ? slot : slot - qp->sq.depth];
    send->handler.complete = complete;
    send->qp = qp;
    request->wr_id = (uintptr_t)&send->handler;
    return send;
}

static inline struct vbl_posted_send *vbl_qp_pop_send(struct vbl_qp *qp)
{
    struct vbl_posted_send *send = &qp->sq.ring[qp->sq.first];
    if (++qp->sq.first == qp->sq.depth)
        qp->sq.first = 0;
    qp->sq.count--;
    return send;
}

static inline void vbl_qp_arrive(struct vbl_qp *qp, struct vbl_pool_buffer *buffer)
{
    vbl_fifo_push(&qp->rq.arrived, buffer);
    if (!qp->rq.unread)
        qp->rq.unread = buffer;
    vbl_path_notify(&qp->path);
}
