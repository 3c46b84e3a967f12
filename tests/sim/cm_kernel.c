/* RDMA-CM's messages travel apart from the data, so either can overtake the other, and a lost
 * one is sent again only after seconds. On iWARP the queue pairs' own stream carries the end. */
#include "cm.h"

#include "faults.h"

#define IB_RETRY (4300 * MS)
#define IB_RETRIES 15
#define REQUEST_DATA 56
#define REPLY_DATA 196
#define REJECT_DATA 148
#define REJECT_TIMEOUT 4
#define REJECT_NO_LISTENER 8
#define REJECT_STALE 10
#define REJECT_BY_USER 28
#define MAX_READS 16

struct message {
    struct timer timer;
    enum message_type type;
    struct id *from;
    int status, tries;
    uint8_t data[UINT8_MAX], size;
};

struct id *ids, *listeners[HOSTS];
uint64_t longest_cm_delay;
bool cm_is_punctual;
static unsigned usual_ack_timeout;

void cm_begin(void)
{
    longest_cm_delay = 2 * MS;
    cm_is_punctual = false;
    ids = NULL;
    memset(listeners, 0, sizeof listeners);
    usual_ack_timeout = 14 + (unsigned)below(6);
}

struct id *id_new(struct process *process, struct event_channel *channel)
{
    struct id *id = NEW(struct id);
    *id = (struct id){.next = ids,
                      .holder = &ids,
                      .channel = channel,
                      .process = process,
                      .ack_timeout = usual_ack_timeout,
                      .psn = (uint32_t)below(1 << 24)};
    if (ids)
        ids->holder = &id->next;
    return ids = id;
}

/* It keeps its `next`, for whoever is walking the list. */
static void unlist(struct id *id)
{
    id->destroyed = true;
    *id->holder = id->next;
    if (id->next)
        id->next->holder = id->holder;
}

void id_tell(struct id *id, enum rdma_cm_event_type type, int status, const struct message *message)
{
    if (id->destroyed || id->removed || id->synchronous)
        return;
    struct event *event = NEW(struct event);
    event->letter = (struct letter){NULL, id, &id->unacknowledged};
    event->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
    if (message) {
        event->cm.param.conn.qp_num = message->from->param.qp_num;
        event->cm.param.conn.retry_count = message->from->param.retry_count;
        event->cm.param.conn.initiator_depth = message->from->param.responder_resources;
        event->cm.param.conn.responder_resources = message->from->param.initiator_depth;
    }
    if (message && id->device->card->depths != DEPTHS_TOLD) {
        bool asked = message->type == REQUEST;
        event->cm.param.conn.initiator_depth = asked ? MAX_READS : 0;
        event->cm.param.conn.responder_resources =
            asked && id->device->card->depths == DEPTHS_UNSENT ? MAX_READS : 0;
    }
    if (message && message->size) {
        event->cm.param.conn.private_data = memcpy(event->data, message->data, message->size);
        event->cm.param.conn.private_data_len = message->size;
    }
    mailbox_put(&id->channel->events, &event->letter);
}

static void tell_down(struct id *id)
{
    if (!id->told_down)
        id_tell(id, RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
    id->told_down = true;
    id->state = DOWN;
}

void id_hung_up(struct qp *qp)
{
    tell_down(qp->manager);
}

/* ---- Messages ---- */

static void hear(struct timer *timer);

static void transmit(struct timer *timer)
{
    struct message *message = (struct message *)timer;
    struct id *id = message->from;
    bool asks = message->type == REQUEST;
    if (asks && id->state != CONNECTS)
        return;
    const struct device *far = &devices[id->route.to][id->route.cable];
    uint64_t at = net_send(id->route, RDMA_TRAFFIC, 0, &(uint64_t){0});
    if (at != NEVER && id->device->present && (far->present || far->iwarp)) {
        timer_set(timer, at + spread(1, longest_cm_delay), hear);
    } else if (message->tries++ < IB_RETRIES) {
        timer_set(timer, now + (far->iwarp ? SECOND : IB_RETRY), transmit);
    } else if (message->type == DISCONNECT) {
        tell_down(id);
    } else if (asks || (message->type == REPLY && id->state == REPLIED)) {
        id->state = DOWN;
        id_tell(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, NULL);
    }
}

/* InfiniBand's private data arrives padded to the size of its field. */
void id_say(struct id *id, enum message_type type, int status, const void *data, uint8_t size)
{
    uint8_t field = type == REQUEST ? REQUEST_DATA : type == REPLY ? REPLY_DATA : REJECT_DATA;
    REQUIRE(size <= field, "%d bytes of private data do not fit", size);
    struct message *message = NEW(struct message);
    *message = (struct message){
        .type = type, .from = id, .status = status, .size = id->device->iwarp ? size : field};
    if (size)
        memcpy(message->data, data, size);
    transmit(&message->timer);
}

struct id *find_listener(int host, const union address *address)
{
    struct id *id = listeners[host];
    while (id && (id->state != LISTENS || !address_covers(&id->local, address) ||
                  (id->one_family && id->local.any.sa_family != address->any.sa_family)))
        id = id->next_listener;
    return id;
}

bool has_soft_iwarp_at(int host, const union address *address)
{
    bool found = false;
    for (int cable = 0; cable < CABLES; cable++) {
        union address own = address_on(host, cable, address->any.sa_family);
        own.v4.sin_port = address->v4.sin_port;
        found |= devices[host][cable].present && devices[host][cable].iwarp &&
                 devices[host][cable].soft && address_covers(address, &own);
    }
    return found;
}

bool iwarp_listens(int host, const union address *address)
{
    const struct id *listener = find_listener(host, address);
    return listener && has_soft_iwarp_at(host, &listener->local);
}

/* A card that came after the listener has its port until the library has noticed. */
bool card_takes_syn(struct route route, const union address *address)
{
    if (route.cable == NO_CABLE)
        return false;
    const struct device *device = &devices[route.to][route.cable];
    bool takes = device->present && device->iwarp && !device->soft &&
                 find_listener(route.to, address) && tcp_listens(route.to, address);
    REQUIRE(!takes || faults.struck, "an iWARP card takes the traffic of TCP's listener on port %d",
            ntohs(address->v4.sin_port));
    return takes;
}

/* The far kernel goes by the queue pair's number, so the same one is refused again. */
static bool is_stale(const struct id *caller)
{
    struct device *device = caller->device;
    if (caller->datagrams || cm_is_punctual)
        return false;
    if (device->stale_requests && device->stale_number != caller->param.qp_num) {
        COUNT("cm: a request is taken for a stale one");
        device->stale_requests--;
        device->stale_number = caller->param.qp_num;
    }
    return device->stale_number && device->stale_number == caller->param.qp_num;
}

static void hear_request(struct id *caller, const struct message *request)
{
    int host = caller->route.to;
    struct device *device = &devices[host][caller->route.cable];
    /* An iWARP device that came after the listener may have found its port taken by TCP. */
    bool taken = device->iwarp && device->soft && tcp_listens(host, &caller->remote);
    bool stale = is_stale(caller);
    struct id *listener = device->present && !taken && !stale && !caller->datagrams
                              ? find_listener(host, &caller->remote)
                              : NULL;
    struct id *id =
        id_new(listener ? listener->process : NULL, listener ? listener->channel : NULL);
    id->device = device;
    id->listing = device->listing;
    id->route = reverse(caller->route);
    id->local = caller->remote;
    id->remote = caller->local;
    id->peer = caller;
    caller->peer = id;
    if (!listener) {
        unlist(id);
        id_say(id, REJECT,
               stale                            ? REJECT_STALE
               : !device->iwarp                 ? REJECT_NO_LISTENER
               : taken || !caller->device->soft ? -ECONNRESET
                                                : -ECONNREFUSED,
               NULL, 0);
        return;
    }
    id->state = ASKED;
    id->listener = listener;
    id_tell(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0, request);
}

void id_reject(struct id *id, const void *data, uint8_t size)
{
    int reason = id->state == CONNECTS && !id->peer ? REJECT_TIMEOUT : REJECT_BY_USER;
    if (id->device->iwarp) {
        const struct card *theirs = id->peer ? id->peer->device->card : id->device->card;
        reason = theirs->soft || theirs->rejects_by_reset ? -ECONNRESET : -ECONNREFUSED;
    }
    id_say(id, REJECT, reason, data, size);
    id->state = DOWN;
}

void id_connect_qp(struct id *id, const struct id *caller)
{
    struct qp *qp = id->qp;
    if (!qp || qp->state != IBV_QPS_INIT)
        return;
    qp->state = IBV_QPS_RTS;
    qp->peer = id->peer->qp ? id->peer->qp : qp_find(id->peer->device, id->peer->param.qp_num);
    qp->receive_psn = id->psn;
    qp->send_psn = id->peer->psn;
    qp->route = id->route;
    qp->ack_timeout = id->ack_timeout;
    qp->retry_limit = caller->param.retry_count;
    qp->reads_out = id->param.initiator_depth;
    /* erdma has a revision of MPA to itself, so beside another family it stands for any card. */
    enum depths ours = id->device->card->depths, theirs = id->peer->device->card->depths;
    bool negotiates = id == caller ? ours != DEPTHS_UNSENT || theirs != DEPTHS_UNSENT
                                   : id->device->iwarp && ours == DEPTHS_TOLD;
    if (negotiates)
        qp->reads_out = LEAST(qp->reads_out, id->peer->param.responder_resources);
    qp->reads_in = id->param.responder_resources;
    /* Such a dialler ends the connection, and the others would fail at some later READ. */
    REQUIRE(id == caller || qp->reads_out <= caller->param.responder_resources ||
                caller->process->hostile,
            "an accept asks for %u READs, and the dialler takes %d", qp->reads_out,
            caller->param.responder_resources);
    qp->established = id == caller;
    qp->must_listen_first = id != caller && id->device->iwarp;
}

void id_establish(struct id *id, const struct message *reply)
{
    id->state = UP;
    if (id->qp)
        id->qp->established = true;
    id_tell(id, RDMA_CM_EVENT_ESTABLISHED, 0, reply);
}

static void hear(struct timer *timer)
{
    const struct message *message = (struct message *)timer;
    struct id *from = message->from, *id = from->peer;
    if (message->type == REQUEST) {
        hear_request(from, message);
    } else if (!id || id->removed) {
        return;
    } else if (message->type == REPLY && id->state == CONNECTS && !id->qp) {
        id->state = ANSWERED;
        id_tell(id, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, message);
    } else if (message->type == REPLY && id->state == CONNECTS) {
        if (id->device->iwarp)
            id_connect_qp(id, id);
        id_establish(id, message);
    } else if (message->type == REPLY) {
        id_say(id, REJECT, id->device->iwarp ? -ECONNRESET : REJECT_TIMEOUT, NULL, 0);
    } else if (message->type == READY && id->state == REPLIED) {
        id_establish(id, NULL);
    } else if (message->type == REJECT && id->state == UP && id->device->iwarp) {
        qp_stop(id->qp);
    } else if (message->type == REJECT && id->state >= CONNECTS && id->state < DOWN) {
        id->state = DOWN;
        id_tell(id, id->datagrams ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED,
                message->status, message);
    } else if (message->type == DISCONNECT && id->state >= CONNECTS) {
        tell_down(id);
        tell_down(from);
    }
}

void id_disconnect(struct id *id)
{
    if (id->qp)
        qp_stop(id->qp);
    if (!id->device->iwarp && (id->state == UP || id->state == REPLIED))
        id_say(id, DISCONNECT, 0, NULL, 0);
    id->state = DOWN;
}

static void abandon(struct id *id)
{
    timer_stop(&id->timer);
    if (id->state == ASKED || id->state == ANSWERED || (id->state == CONNECTS && !id->datagrams))
        id_reject(id, NULL, 0);
    else if (id->state == UP || id->state == REPLIED)
        id_disconnect(id);
    id->state = DOWN;
}

void id_destroy(struct id *id)
{
    unlist(id);
    while (mailbox_recall(&id->channel->events, id))
        ;
    abandon(id);
}

void cm_device_removed(const struct device *device)
{
    for (struct id *id = ids; id; id = id->next) {
        if (id->device != device || id->destroyed || id->removed)
            continue;
        if (id->listener)
            id_destroy(id);
        id_tell(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, NULL);
        id->removed = true;
        abandon(id);
    }
}

void cm_release(const struct process *process, bool silent)
{
    for (struct id *id = ids; id; id = id->next) {
        if (id->process != process || id->destroyed)
            continue;
        if (silent)
            id->state = DOWN;
        id_destroy(id);
    }
}
