/* RDMA-CM: cm.c has librdmacm's calls, and cm_kernel.c what goes on between them. */
#ifndef SIM_CM_H
#define SIM_CM_H

#include "rdma.h"

enum id_state {
    IDLE,
    RESOLVING,
    ADDRESSED,
    ROUTED,
    LISTENS,
    CONNECTS,
    ASKED,
    REPLIED,
    ANSWERED,
    UP,
    DOWN
};
enum message_type { REQUEST, REPLY, READY, REJECT, DISCONNECT };

struct event_channel {
    struct rdma_event_channel cm;
    struct mailbox events;
    int ids;
};

struct id {
    struct rdma_cm_id cm;
    struct id *next, **holder, *next_listener, *peer;
    struct id *listener; /* until its request has been read */
    struct event_channel *channel;
    struct process *process;
    struct device *device;
    struct listing *listing;
    enum id_state state;
    bool dials, listens, destroyed, datagrams, removed, told_down, one_family;
    bool synchronous; /* it has no channel, and its calls wait for their outcome */
    struct ibv_sa_path_rec path;
    int unacknowledged;
    union address local, remote;
    struct route route;
    struct qp *qp;
    struct rdma_conn_param param;
    unsigned ack_timeout;
    uint8_t tos;
    uint32_t psn;
    struct timer timer;
};

struct event {
    struct letter letter;
    struct rdma_cm_event cm;
    uint8_t data[UINT8_MAX];
};

struct message;

extern struct id *ids, *listeners[HOSTS];

struct id *id_new(struct process *process, struct event_channel *channel);
/* Raises an event, with the message's private data if there is one. */
void id_tell(struct id *id, enum rdma_cm_event_type type, int status,
             const struct message *message);
void id_say(struct id *id, enum message_type type, int status, const void *data, uint8_t size);
void id_connect_qp(struct id *id, const struct id *caller);
void id_establish(struct id *id, const struct message *reply);
void id_reject(struct id *id, const void *data, uint8_t size);
void id_disconnect(struct id *id);
void id_hung_up(struct qp *qp);
void id_destroy(struct id *id);

struct id *find_listener(int host, const union address *address);
/* Whether listening at the address takes a TCP port too. */
bool has_soft_iwarp_at(int host, const union address *address);

#endif
