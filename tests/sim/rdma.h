/* RDMA devices, one on each cable of each host.
 *
 *   cards.c    the rules of each family of card
 *   device.c   devices, their events and their GIDs
 *   objects.c  what all objects share, and completion queues
 *   regions.c  protection domains, regions and windows
 *   qp.c       the work that queue pairs carry; qp_setup.c makes and connects them
 *   receive.c  receive queues, shared or not
 *   xrc.c      XRC domains and target queue pairs
 *   site.c     ports, partitions and classes of traffic
 *   cm.h       RDMA-CM
 *
 * Whatever hardware would punish, or leave undefined, fails the run.
 *
 * A seed draws a card's profile for each end of each cable, and the device's limits. Some devices
 * lack SRQs, and some hosts lack RDMA-CM. A site has InfiniBand's ports and partitions, RoCE's
 * default type of service and ibacm, and takes 50 us to 1 ms for each control verb. The rules are:
 *
 * - Those of the profile, such as inline sizes, fences, and what may be polled or destroyed.
 * - Those that software devices forgive: queue-pair states and PSNs, queue and device limits, CQ
 *   overrun, keys, rights and bounds, buffers changed while the device has them, objects destroyed
 *   in the wrong order or with unacknowledged events, and calls that block the loop.
 * - On iWARP the dialler speaks first, and a READ's sink needs REMOTE_WRITE. Soft-iWARP completes
 *   a send ahead of an earlier READ. A queue pair that stops may take a receive of its SRQ with it.
 * - On XRC, the numbers of SRQs and targets are given out again, and a queue-pair number may be in
 *   only one RDMA-CM connection at a time.
 * - An iWARP card takes the traffic of a TCP port that it listens on, says "reset" when nobody
 *   listens, and may hide READ depths or not negotiate them.
 * - A path query may get no answer, and a host's first requests may be taken for stale ones. Only
 *   the interface's port and partition reach the peer. Traffic keeps to the host's default class,
 *   and no receiver keeps RDMA-CM's RNR timer. */
#ifndef SIM_RDMA_H
#define SIM_RDMA_H

#include <rdma/rdma_cma.h>

#include "cards.h"
#include "net.h"

/* The attributes that take an RC queue pair to each state. */
#define TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define TO_RTR                                                                                     \
    (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |                \
     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define TO_RTS                                                                                     \
    (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |         \
     IBV_QP_MAX_QP_RD_ATOMIC)

/* A device gets a new one each time that it comes back. */
struct listing {
    struct ibv_device verbs;
    struct device *device;
    bool gone;
};

struct device {
    struct listing *listing;
    int host, cable;
    bool fitted, present;
    const struct card *card;
    /* These are the card's, unless a seed has drawn less. */
    bool iwarp, soft;
    enum support windows, srq, xrc;
    int max_qp_wr, max_cqe;
    uint32_t max_inline;

    /* site.c sets these. */
    uint8_t port; /* the cable's, and the last */
    uint8_t default_tos;
    uint16_t pkey_index;
    bool has_acm;       /* ibacm runs, and a route's look-up waits for it */
    int lost_queries;   /* so many path queries will get no answer */
    int stale_requests; /* peers remember so many queue pairs from before the host restarted */
    uint32_t stale_number;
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
    size_t pinned;
};

struct cq {
    struct object object;
    struct ibv_cq verbs;
    struct completion *first, *last;
    int count;
    bool armed;
    struct timer interrupt;
};

struct work {
    struct work *next;
    uint64_t id, number;
    enum ibv_wr_opcode opcode;
    bool signalled, reported, inlined, done, has_immediate;
    uint64_t held_until;   /* an SRQ has deferred this receive */
    struct ibv_sge part;   /* its length covers `second` too */
    struct ibv_sge second; /* of a SEND */
    uint8_t *bytes;        /* as they were when it was posted, or as a READ found them */
    uint64_t remote_address;
    uint32_t remote_key, remote_srq, immediate;
    struct ibv_send_wr *local; /* a bind or an invalidation, until it has been done */
};

struct receives {
    struct work *first, *last;
    unsigned count, depth; /* one counts until its completion has been polled */
    bool own;              /* a queue pair's */
    struct ibv_pd *pd;
    const struct process *process;
    struct ibv_cq *cq; /* XRC's; otherwise each queue pair names one */
    const struct qp *last_user;
    uint64_t defers_until;
};

struct completion {
    struct completion *next;
    struct ibv_wc wc;
    struct qp *qp;
    struct work *work; /* NULL for a receive */
    struct receives *queue;
};

struct qp {
    struct object object;
    struct ibv_qp verbs;
    struct qp *next, *next_by_number, *peer;
    enum ibv_qp_type type;
    struct ibv_qp_cap cap;
    bool signals_all;
    enum ibv_qp_state state;
    struct route route;
    struct ibv_ah_attr aimed_at;
    uint32_t number, peer_number, send_psn, receive_psn;
    unsigned rights, ack_timeout, retry_limit, reads_out, reads_in;
    uint8_t port, rnr_timer;
    uint16_t pkey_index;
    bool must_listen_first; /* iWARP's passive end */
    bool established;       /* as far as the connection manager knows */
    /* iWARP: the connection under it has ended. */
    void (*hung_up)(struct qp *qp);
    void *manager;

    /* Sends, oldest first. Each of these is the first that is not yet so. */
    struct work *retired, *completed, *acked, *sent, *last;
    uint64_t posted, expected;
    unsigned send_count, retries;
    struct receives own, *receives;
    struct timer doorbell, retry;
    uint64_t last_arrival;

    /* An XRC target belongs to the kernel, and lives as long as a process has a handle of it. */
    const struct domain *domain;
    struct qp *target;      /* in a handle */
    struct qp *next_handle; /* in a target, the first */
    int handles;
    bool opened; /* a handle from ibv_open_qp */
};

extern struct device devices[HOSTS][CABLES];
extern bool lacks_cm[HOSTS];

/* Of the hosts' two NUMA nodes, each cable's devices are on one. */
static inline int device_node(const struct device *device)
{
    return device->cable;
}

/* Whether RDMA-CM knows it. */
static inline bool device_has_cm(const struct device *device)
{
    return device->present && device->card->fabric != EFA;
}

static inline const struct card *card_of(const struct object *object)
{
    return object->context->device->card;
}

/* device.c */
void devices_begin(void);
void device_insert(struct device *device);
/* Makes it this card, with all that the card has, and inserts it. */
void device_fit(struct device *device, const struct card *card);
/* Draws a card for each end of the cable. One in so many is not inserted, unless that is 0. */
void cable_fit(int cable, enum fabric fabric, uint64_t missing_odds);
/* Makes it a card of its fabric that has XRC. */
void device_add_xrc(struct device *device);
void device_remove(struct device *device);
void device_tell(struct device *device, enum ibv_event_type type);
union ibv_gid device_gid(const struct device *device, unsigned index);
/* Of the RoCE v2 GID for this family. */
unsigned gid_index_of(int family);
struct ibv_context *context_new(struct listing *listing);
void context_tell(struct context *context, struct ibv_async_event event, struct object *about);
/* What a file in a device's folder of sysfs holds, or NULL for any other name. */
const char *sysfs_text(const char *name);
/* The process has ended. */
void rdma_release(struct process *process, bool silent);

/* objects.c */
void objects_begin(void);
/* Sets errno if so. */
bool is_removed(const struct ibv_context *context);

void object_init(struct object *object, const char *kind, struct ibv_context *context);
/* The object whose public part this is. It must be alive, and this process's. */
struct object *object_of(const void *verbs);
/* Returns what the verb does: EIO if a card has gone, and has taken the object with it. */
int object_destroy(struct object *object, size_t public_size);
/* Returns whether the process may pin so much more, and otherwise sets errno. */
bool may_pin(size_t size);
/* Counts whole pages against the process until the object is destroyed. */
void object_pin(struct object *object, size_t size);
/* What a card pins for a ring of at least so many bytes. */
size_t ring_size(const struct ibv_context *context, size_t size);
size_t power_of_two(size_t at_least);
/* What a post returns for this errno. */
int post_error(const struct object *object, int number);
/* The completion vectors that CQs with a channel have had in this run, a bit for each. */
extern uint64_t vectors_used;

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
 * other way, or a SEND that no receive fits, fails the run. Raw peers get what a device does. */
extern bool peers_are_raw;

void regions_begin(void);
void regions_release(const struct process *process);
void rdma_check_unregistered(const void *start, size_t size);
/* Fails the run unless the local key allows this in the protection domain. */
void region_check(const struct ibv_pd *pd, uint32_t key, uint64_t address, size_t size, int rights);
/* Fails the run if writes to this key's region may pass each other. */
void region_check_order(uint32_t key);
/* The bytes that the process has registered with all of these rights. */
size_t regions_size(int rights);
/* Those of them that are not bound to their device's NUMA node. */
size_t regions_misplaced(void);
/* Whether the peer of this queue pair may do so. */
bool remote_allows(const struct qp *qp, const struct ibv_pd *pd, const struct work *work);
void window_bind(const struct qp *qp, const struct ibv_send_wr *request);
void window_invalidate(const struct qp *qp, uint32_t key);
struct ibv_mw *sim_ibv_alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type);
int sim_ibv_dealloc_mw(struct ibv_mw *verbs);

/* qp.c, qp_setup.c */
extern struct qp *qps;
extern bool refuses_next_send;

/* A queue pair that is connected to itself only tries the card out. So it gets the card's errors
 * for what would otherwise fail the run. */
static inline bool is_loopback(const struct qp *qp)
{
    return qp->peer == qp;
}

/* Adds it to `qps`, with a new number if this one is 0. */
void qp_enlist(struct qp *qp, uint32_t number);
/* The live one with this number, or NULL. */
struct qp *qp_find(const struct device *device, uint32_t number);
/* How many a host's devices hold, of one type. */
int qps_on(int host, enum ibv_qp_type type);
/* Raises an event for whoever holds it. */
void qp_tell(struct qp *qp, enum ibv_event_type type);
struct work *work_new(uint64_t id, const struct ibv_sge *parts, int count);
/* In the INIT state, or NULL with errno. */
struct qp *qp_create(struct ibv_pd *pd, struct ibv_qp_init_attr *attributes);
int qp_destroy(struct qp *qp);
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

/* receive.c */
void srqs_begin(void);
int srqs_of(const struct process *process);
void srqs_release(const struct process *process);
struct receives *srq_receives(struct ibv_srq *verbs);
/* Those of the XRC SRQ with this number in the target's domain, or NULL. */
struct receives *srq_find(const struct qp *target, uint32_t number);
/* Returns what the sender is to hear. */
enum ibv_wc_status receives_take(struct receives *queue, struct qp *qp, const struct work *send);
void receives_flush(struct qp *qp);
/* The queue pair stops in the middle of a SEND, whose receive it has taken from an SRQ. */
void receives_cut_short(struct qp *qp);
int sim_ibv_post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *request,
                      struct ibv_recv_wr **refused);
int sim_ibv_post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *request,
                          struct ibv_recv_wr **refused);
struct ibv_srq *sim_ibv_create_srq_ex(struct ibv_context *context,
                                      struct ibv_srq_init_attr_ex *attributes);
int sim_ibv_get_srq_num(struct ibv_srq *verbs, uint32_t *number);

/* corruption.c. It strikes once, when `countdown` requests of this kind and size have arrived. */
extern struct corruption {
    enum ibv_wr_opcode opcode;
    uint64_t least, countdown;
} corruption;

void maybe_corrupt(const struct work *work, uint8_t *landed);

/* xrc.c */
void domains_begin(void);
void xrc_fill_ops(struct verbs_context *ops, enum support xrc);
const struct domain *domain_of(struct ibv_xrcd *verbs);
void target_let_go(struct qp *handle);
/* The context is being closed, which ends its opened handles and their domains. */
void targets_release(struct context *context);

/* site.c */
#define PKEYS 8
#define SERVICE_LEVEL_OF(tos) ((uint8_t)((tos) >> 5))

struct ifaddrs;

/* Raw paths keep to the default partition, so a workload that has any sets this. */
extern bool default_partition_works;

bool is_hardware(const struct device *device);
bool is_infiniband(const struct device *device);
void site_fit(struct device *device);
/* Starts a control verb. On a host with a card, that takes 50 us to 1 ms. */
void await_firmware(void);
void check_traffic_class(const struct device *device, const struct ibv_ah_attr *path);
uint16_t lid_of(const struct device *device, unsigned port);
union ibv_gid guid_of(const struct device *device, unsigned port);
/* Returns 0 or an errno. No call tells whether the packets will arrive. */
int infiniband_route(const struct qp *qp, uint16_t lid, struct route *route, bool *arrives);
void add_ipoib_link(struct ifaddrs **list, int cable);

/* cm_kernel.c */
extern uint64_t longest_cm_delay;
extern bool cm_is_punctual; /* no path query is lost, and no request is taken for stale */

void cm_begin(void);
void cm_device_removed(const struct device *device);
void cm_release(const struct process *process, bool silent);
/* Whether Soft-iWARP holds this TCP port. A card holds none. */
bool iwarp_listens(int host, const union address *address);
/* Whether an iWARP card takes a SYN that is meant for the host's TCP. */
bool card_takes_syn(struct route route, const union address *address);

#endif
