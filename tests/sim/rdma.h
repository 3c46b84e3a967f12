/* RDMA devices, one on each cable of each host.
 *
 *   device.c   devices, their events and their GIDs
 *   objects.c  what all objects share, and completion queues
 *   regions.c  protection domains, regions and windows
 *   qp.c       the work that queue pairs carry; qp_setup.c makes and connects them
 *   cm.h       RDMA-CM
 *
 * Whatever hardware would punish, or leave undefined, fails the run. */
#ifndef SIM_RDMA_H
#define SIM_RDMA_H

#include <rdma/rdma_cma.h>

#include "net.h"

/* A device gets a new one each time that it comes back. */
struct listing {
    struct ibv_device verbs;
    struct device *device;
    bool gone;
};

struct device {
    struct listing *listing;
    int host, cable;
    bool fitted, present, iwarp;
    bool soft;   /* Soft-RoCE or Soft-iWARP */
    bool purges; /* destroying a queue pair takes its completions out of the CQ */
    bool has_windows;
    int max_qp_wr, max_cqe;
    uint32_t max_inline;
};

/* A descriptor with events behind it. */
struct mailbox {
    struct file file;
    struct letter *first;
    bool dead;
};

struct letter {
    struct letter *next;
    void *about;
    int *unacknowledged;
};

struct context {
    struct ibv_context verbs;
    struct context *next;
    struct process *process; /* NULL for librdmacm's, which it may close at any time */
    struct listing *listing;
    struct device *device;
    struct mailbox events;
    int objects;
};

/* What all verbs objects have. It lies before the part that the library sees. */
struct object {
    const char *kind;
    struct context *context;
    bool destroyed;
    int users, unacknowledged;
};

struct cq {
    struct object object;
    struct ibv_cq verbs;
    struct completion *first, *last;
    int count;
    bool armed;
    struct timer interrupt;
};

struct completion {
    struct completion *next;
    struct ibv_wc wc;
    struct qp *qp;
    struct work *work; /* NULL for a receive */
};

struct qp {
    struct object object;
    struct ibv_qp verbs;
    struct qp *next, *peer;
    struct ibv_qp_cap cap;
    bool signals_all;
    enum ibv_qp_state state;
    struct route route;
    uint32_t number, send_psn, receive_psn;
    unsigned rights, ack_timeout, retry_limit, reads_out, reads_in;
    bool must_listen_first; /* iWARP's passive end */
    bool established;       /* as far as the connection manager knows */
    /* iWARP: the connection under it has ended. */
    void (*hung_up)(struct qp *qp);
    void *manager;

    /* Sends, oldest first. Each of these is the first that is not yet so. */
    struct work *retired, *completed, *acked, *sent, *last;
    uint64_t posted, expected;
    unsigned send_count, receive_count, retries;
    struct work *first_receive, *last_receive;
    struct timer doorbell, retry;
    uint64_t last_arrival;
};

extern struct device devices[HOSTS][CABLES];
extern bool lacks_cm[HOSTS];

/* device.c */
void devices_begin(void);
void device_insert(struct device *device);
/* Makes it RoCE, with generous limits. */
void device_fit_plain(struct device *device);
void device_remove(struct device *device);
void device_tell(struct device *device, enum ibv_event_type type);
union ibv_gid device_gid(const struct device *device, unsigned index);
struct ibv_context *context_new(struct listing *listing);
void context_tell(struct context *context, struct ibv_async_event event, struct object *about);
/* The process has ended. */
void rdma_release(struct process *process, bool silent);

/* objects.c */
void objects_begin(void);
/* Sets errno if so. */
bool is_removed(const struct ibv_context *context);

void object_init(struct object *object, const char *kind, struct ibv_context *context);
/* The object whose public part this is. It must be alive, and this process's. */
struct object *object_of(const void *verbs);
void object_destroy(struct object *object, size_t public_size);

int mailbox_open(struct mailbox *mailbox);
void mailbox_put(struct mailbox *mailbox, struct letter *letter);
/* Returns NULL with errno. */
struct letter *mailbox_take(struct mailbox *mailbox);
/* Takes out the next letter about this, or returns NULL. */
struct letter *mailbox_recall(struct mailbox *mailbox, const void *about);

void cq_add(struct ibv_cq *verbs, struct completion completion);
void cq_purge(struct ibv_cq *verbs, const struct qp *qp);
bool cq_has_message(struct ibv_cq *verbs, const struct qp *qp);
int sim_ibv_poll_cq(struct ibv_cq *verbs, int max, struct ibv_wc *to);
int sim_ibv_req_notify_cq(struct ibv_cq *verbs, int solicited_only);

/* regions.c */
/* A key that is gone always earns the peer a remote access error. A key that is misused in any
 * other way fails the run, unless the workload has set this. */
extern bool peers_may_trespass;

void regions_begin(void);
void regions_release(const struct process *process);
void rdma_check_unregistered(const void *start, size_t size);
/* Fails the run unless the local key allows this in the queue pair's protection domain. */
void region_check(const struct qp *qp, uint32_t key, uint64_t address, size_t size, int rights);
/* Whether the peer of this queue pair may do so. */
bool remote_allows(const struct qp *qp, uint32_t key, uint64_t address, size_t size,
                   unsigned right);
void window_bind(const struct qp *qp, const struct ibv_send_wr *request);
void window_invalidate(const struct qp *qp, uint32_t key);
struct ibv_mw *sim_ibv_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int sim_ibv_dealloc_mw(struct ibv_mw *verbs);

/* qp.c, qp_setup.c */
extern struct qp *qps;

/* In the INIT state, or NULL with errno. */
struct qp *qp_create(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes);
void qp_destroy(struct qp *qp);
/* A fatal error in one of the queue pairs at work. Returns whether there is one. */
bool qp_break_one(void);
/* To the error state, which flushes its work. On iWARP it closes the connection too. */
void qp_stop(struct qp *qp);
/* Without a completion or a packet more. */
void qp_vanish(struct qp *qp);
/* The library has polled this send's completion. */
void qp_retire(struct qp *qp, const struct work *work);
int sim_ibv_post_send(struct ibv_qp *verbs, struct ibv_send_wr *request,
                      struct ibv_send_wr **refused);
int sim_ibv_post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request,
                      struct ibv_recv_wr **refused);

/* cm_kernel.c */
void cm_begin(void);
void cm_device_removed(const struct device *device);
void cm_release(const struct process *process, bool silent);
bool iwarp_listens(int host, const union address *address);

#endif
