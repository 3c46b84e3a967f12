/* The RDMA path: a reliable queue pair that carries bytes in SENDs.
 * qp.c gives it its resources, data.c moves the bytes, and a connection manager connects it. */
#ifndef VBL_QP_H
#define VBL_QP_H

#include "path/path.h"
#include "path/verbs/nic.h"

/* Receive buffers that a queue pair owns: one for data, one for grants. */
#define VBL_OWN_SLOTS 2U
/* What each end tells the other while connecting. */
#define VBL_QP_GREETING_SIZE 12

struct vbl_qp;

struct vbl_manager {
    /* Sets qp->verbs, in the INIT state. Fails with -1 and errno. */
    int (*create)(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes);
    /* Disconnects and destroys qp->verbs. */
    void (*destroy)(struct vbl_qp *qp);
    /* Data overtook the last step of connecting. May be called on any thread. */
    void (*data_came_first)(struct vbl_qp *qp);
    /* The owner is done: call vbl_qp_close, now or later, and free the path. */
    void (*close)(struct vbl_qp *qp);
};

struct vbl_fifo {
    struct vbl_buffer *head, *tail;
    unsigned count;
};

struct vbl_posted_send {
    struct vbl_qp *qp;
    struct vbl_buffer *buffer; /* NULL if it went inline */
};

struct vbl_qp {
    struct vbl_path path;
    struct ibv_qp *verbs;
    struct vbl_nic *nic;

    /* Sending. */
    struct vbl_posted_send *sends; /* a ring of send_depth */
    unsigned send_depth, first_send, send_count, unsignalled;
    uint32_t inline_size;
    unsigned buffer_flags;         /* for a SEND that is not inline */
    struct vbl_buffer *own_buffer; /* so that sending never depends on a lease */
    bool own_in_use;
    unsigned credit; /* receives that the peer has posted for our data */
    bool has_token;  /* and the one that it keeps for our grants */
    bool may_send;   /* on iWARP the dialler must speak first */
    bool full;       /* a send was cut short */
    bool sent_lately;
    struct vbl_alarm idle;

    /* Receiving. A buffer goes from posted to arrived to lent, then back or to the pool. */
    struct vbl_fifo posted, arrived, lent;
    unsigned recv_depth;
    unsigned granted; /* the peer's credit, as far as we have seen it spent */
    unsigned target;  /* the credit that we would like it to have */
    bool owes_token;

    /* Liveness. */
    struct vbl_alarm watch;
    struct vbl_beacon peer_beacon;
    uint64_t liveness, looked_at, heard_at, probed_at;
    bool heard; /* since looked_at */

    uint8_t port;
    const struct vbl_manager *manager;
    struct vbl_list node; /* in the nic */
    struct vbl_cq *cq;
};

extern const struct vbl_path_ops vbl_qp_ops;

void vbl_qp_init(struct vbl_qp *qp, struct vbl_loop *loop, const struct vbl_manager *manager);
/* Creates the queue pair and posts its receives. A failure is in qp->path.error. */
int vbl_qp_open(struct vbl_qp *qp, struct vbl_nic *nic, const struct vbl_options *options);
/* Undoes whatever vbl_qp_open did. */
void vbl_qp_close(struct vbl_qp *qp);

void vbl_qp_write_greeting(struct vbl_qp *qp, uint8_t greeting[VBL_QP_GREETING_SIZE]);
/* Returns whether it is verbline's. */
bool vbl_qp_read_greeting(struct vbl_qp *qp, const uint8_t *greeting, size_t size);

/* After a failure to create `what`, which a card keeps in locked memory. */
int vbl_qp_blame_memory(struct vbl_error *error, const char *what, const char *device);

/* The low bits of a wr_id; the rest points to the queue pair, or to the vbl_posted_send. */
enum { VBL_WORK_RECV, VBL_WORK_SEND, VBL_WORK_PROBE, VBL_WORK_MASK = 3 };

/* liveness.c */
void vbl_qp_watch(struct vbl_path *path, int liveness_ms, struct vbl_beacon peer);
void vbl_qp_probed(struct vbl_qp *qp);

/* data.c */
void vbl_qp_start_receiving(struct vbl_qp *qp, struct vbl_fifo *own);
void vbl_qp_complete(const struct ibv_wc *completion);
void vbl_qp_retire_send(struct vbl_qp *qp);

static inline void vbl_fifo_push(struct vbl_fifo *fifo, struct vbl_buffer *buffer)
{
    buffer->next = NULL;
    *(fifo->count++ ? &fifo->tail->next : &fifo->head) = buffer;
    fifo->tail = buffer;
}

static inline struct vbl_buffer *vbl_fifo_pop(struct vbl_fifo *fifo)
{
    struct vbl_buffer *buffer = fifo->head;
    fifo->head = buffer->next;
    fifo->count--;
    return buffer;
}

#endif
