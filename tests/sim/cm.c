/* RDMA-CM. Its messages travel apart from the data, so either can overtake the other, and a lost
 * one is sent again only after seconds. On iWARP the queue pairs' own stream carries the end. */
#include "rdma.h"

#define IB_RETRY (4300 * MS)
#define IB_RETRIES 15
#define SYN_RETRIES 6
#define REQUEST_DATA 56
#define REPLY_DATA 196
#define REJECT_DATA 148
#define REJECT_TIMEOUT 4
#define REJECT_NO_LISTENER 8
#define REJECT_BY_USER 28

enum id_state { IDLE, RESOLVING, ADDRESSED, ROUTED, LISTENS, CONNECTS, ASKED, REPLIED, UP, DOWN };
enum message_type { REQUEST, REPLY, READY, REJECT, DISCONNECT };

struct event_channel {
    struct rdma_event_channel cm;
    struct mailbox events;
    int ids;
};

struct id {
    struct rdma_cm_id cm;
    struct id *next, *peer;
    struct id *listener; /* until its request has been read */
    struct event_channel *channel;
    struct process *process;
    struct device *device;
    enum id_state state;
    bool destroyed, datagrams, removed, told_down, one_family;
    int unacknowledged;
    union address local, remote;
    struct route route;
    struct qp *qp;
    struct rdma_conn_param param;
    unsigned ack_timeout;
    struct timer timer;
};

struct event {
    struct letter letter;
    struct rdma_cm_event cm;
    uint8_t data[UINT8_MAX];
};

struct message {
    struct timer timer;
    enum message_type type;
    struct id *from;
    int status, tries;
    uint8_t data[UINT8_MAX], size;
};

static struct id *ids;
static unsigned usual_ack_timeout;

void cm_begin(void)
{
    ids = NULL;
    usual_ack_timeout = 14 + (unsigned)below(6);
}

static struct id *id_of(const struct rdma_cm_id *cm)
{
    struct id *id = (struct id *)cm;
    REQUIRE(id && !id->destroyed && id->process == self, "a destroyed RDMA-CM id is used");
    return id;
}

static struct id *new_id(struct process *process, struct event_channel *channel)
{
    struct id *id = NEW(struct id);
    *id = (struct id){
        .next = ids, .channel = channel, .process = process, .ack_timeout = usual_ack_timeout};
    return ids = id;
}

/* Shows the library what the kernel knows. */
static void publish(struct id *id)
{
    id->cm.channel = &id->channel->cm;
    memcpy(&id->cm.route.addr.src_storage, &id->local, sizeof id->local);
    memcpy(&id->cm.route.addr.dst_storage, &id->remote, sizeof id->remote);
    if (id->device && !id->cm.verbs) {
        id->cm.verbs = &context_get(self, id->device)->verbs;
        ((struct context *)id->cm.verbs)->removed |= id->removed && !id->device->present;
        id->cm.port_num = 1;
    }
}

static void tell(struct id *id, enum rdma_cm_event_type type, int status,
                 const struct message *message)
{
    if (id->destroyed || id->removed)
        return;
    struct event *event = NEW(struct event);
    event->letter = (struct letter){NULL, id, &id->unacknowledged};
    event->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
    if (message && message->size) {
        event->cm.param.conn.private_data = memcpy(event->data, message->data, message->size);
        event->cm.param.conn.private_data_len = message->size;
    }
    mailbox_put(&id->channel->events, &event->letter);
}

static void tell_down(struct id *id)
{
    if (!id->told_down)
        tell(id, RDMA_CM_EVENT_DISCONNECTED, 0, NULL);
    id->told_down = true;
    id->state = DOWN;
}

static void hung_up(struct qp *qp)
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
        timer_set(timer, at + spread(1, 2 * MS), hear);
    } else if (message->tries++ < IB_RETRIES) {
        timer_set(timer, now + (far->iwarp ? SECOND : IB_RETRY), transmit);
    } else if (message->type == DISCONNECT) {
        tell_down(id);
    } else if (asks || (message->type == REPLY && id->state == REPLIED)) {
        id->state = DOWN;
        tell(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, NULL);
    }
}

/* InfiniBand's private data arrives padded to the size of its field. */
static void say(struct id *id, enum message_type type, int status, const void *data, uint8_t size)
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

static struct id *find_listener(int host, const union address *address)
{
    struct id *id = ids;
    while (id && (id->state != LISTENS || id->process->host != host ||
                  !address_covers(&id->local, address) ||
                  (id->one_family && id->local.any.sa_family != address->any.sa_family)))
        id = id->next;
    return id;
}

static bool has_iwarp_at(int host, const union address *address)
{
    bool found = false;
    for (int cable = 0; cable < CABLES; cable++) {
        union address own = address_on(host, cable, address->any.sa_family);
        own.v4.sin_port = address->v4.sin_port;
        found |= devices[host][cable].present && devices[host][cable].iwarp &&
                 address_covers(address, &own);
    }
    return found;
}

bool iwarp_listens(int host, const union address *address)
{
    const struct id *listener = find_listener(host, address);
    return listener && has_iwarp_at(host, &listener->local);
}

static void hear_request(struct id *caller, const struct message *request)
{
    int host = caller->route.to;
    struct device *device = &devices[host][caller->route.cable];
    /* An iWARP device that came after the listener may have found its port taken by TCP. */
    bool taken = device->iwarp && tcp_listens(host, &caller->remote);
    struct id *listener = device->present && !taken && !caller->datagrams
                              ? find_listener(host, &caller->remote)
                              : NULL;
    struct id *id =
        new_id(listener ? listener->process : NULL, listener ? listener->channel : NULL);
    id->device = device;
    id->route = reverse(caller->route);
    id->local = caller->remote;
    id->remote = caller->local;
    id->peer = caller;
    caller->peer = id;
    if (!listener) {
        id->destroyed = true;
        say(id, REJECT,
            !device->iwarp ? REJECT_NO_LISTENER
            : taken        ? -ECONNRESET
                           : -ECONNREFUSED,
            NULL, 0);
        return;
    }
    id->state = ASKED;
    id->listener = listener;
    tell(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0, request);
}

static void reject(struct id *id, const void *data, uint8_t size)
{
    int reason = id->state == CONNECTS && !id->peer ? REJECT_TIMEOUT : REJECT_BY_USER;
    say(id, REJECT, id->device->iwarp ? -ECONNRESET : reason, data, size);
    id->state = DOWN;
}

static void connect_qp(struct id *id, const struct id *caller)
{
    struct qp *qp = id->qp;
    if (!qp || qp->state != IBV_QPS_INIT)
        return;
    qp->state = IBV_QPS_RTS;
    qp->peer = id->peer->qp;
    qp->route = id->route;
    qp->ack_timeout = id->ack_timeout;
    qp->retry_limit = caller->param.retry_count;
    qp->reads_out = id->param.initiator_depth;
    qp->reads_in = id->param.responder_resources;
    qp->established = id == caller;
    qp->must_listen_first = id != caller && id->device->iwarp;
}

static void establish(struct id *id, const struct message *reply)
{
    id->state = UP;
    id->qp->established = true;
    tell(id, RDMA_CM_EVENT_ESTABLISHED, 0, reply);
}

static void hear(struct timer *timer)
{
    const struct message *message = (struct message *)timer;
    struct id *from = message->from, *id = from->peer;
    if (message->type == REQUEST) {
        hear_request(from, message);
    } else if (!id || id->removed) {
        return;
    } else if (message->type == REPLY && id->state == CONNECTS) {
        if (id->device->iwarp)
            connect_qp(id, id);
        establish(id, message);
    } else if (message->type == REPLY) {
        say(id, REJECT, id->device->iwarp ? -ECONNRESET : REJECT_TIMEOUT, NULL, 0);
    } else if (message->type == READY && id->state == REPLIED) {
        establish(id, NULL);
    } else if (message->type == REJECT && id->state == UP && id->device->iwarp) {
        qp_stop(id->qp);
    } else if (message->type == REJECT && id->state >= CONNECTS && id->state < DOWN) {
        id->state = DOWN;
        tell(id, id->datagrams ? RDMA_CM_EVENT_UNREACHABLE : RDMA_CM_EVENT_REJECTED,
             message->status, message);
    } else if (message->type == DISCONNECT && id->state >= CONNECTS) {
        tell_down(id);
        tell_down(from);
    }
}

static void disconnect(struct id *id)
{
    if (id->qp)
        qp_stop(id->qp);
    if (!id->device->iwarp && (id->state == UP || id->state == REPLIED))
        say(id, DISCONNECT, 0, NULL, 0);
    id->state = DOWN;
}

static void abandon(struct id *id)
{
    timer_stop(&id->timer);
    if (id->state == ASKED || (id->state == CONNECTS && !id->datagrams))
        reject(id, NULL, 0);
    else if (id->state == UP || id->state == REPLIED)
        disconnect(id);
    id->state = DOWN;
}

static void destroy(struct id *id)
{
    id->destroyed = true;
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
            destroy(id);
        tell(id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, NULL);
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
        destroy(id);
        if (id->qp)
            qp_stop(id->qp);
    }
}

/* ---- Channels and events ---- */

struct rdma_event_channel *sim_rdma_create_event_channel(void)
{
    if (FAILS(EMFILE))
        return NULL;
    errno = ENODEV;
    if (!devices[self->host][0].fitted && !devices[self->host][1].fitted)
        return NULL;
    struct event_channel *channel = NEW(struct event_channel);
    channel->cm.fd = mailbox_open(&channel->events);
    return &channel->cm;
}

void sim_rdma_destroy_event_channel(struct event_channel *channel)
{
    enter();
    REQUIRE(!channel->ids, "an event channel is destroyed before its ids");
    REQUIRE(file_get(channel->cm.fd, NULL) == &channel->events.file,
            "a channel is destroyed twice");
    file_close(self, channel->cm.fd);
}

int sim_rdma_get_cm_event(struct event_channel *channel, struct rdma_cm_event **result)
{
    enter();
    struct event *event = (struct event *)mailbox_take(&channel->events);
    if (!event)
        return -1;
    struct id *id = event->letter.about;
    TRACE("cm event %d, status %d, port %d", event->cm.event, event->cm.status,
          ntohs(id->local.v4.sin_port));
    publish(id);
    if (id->listener) {
        event->cm.listen_id = &id->listener->cm;
        id->cm.context = id->listener->cm.context;
        id->listener = NULL;
        channel->ids++;
        self->objects++;
    }
    /* librdmacm readies a dialler's queue pair here, not the kernel when the reply comes. */
    if (event->cm.event == RDMA_CM_EVENT_ESTABLISHED && id->qp->state == IBV_QPS_INIT) {
        connect_qp(id, id);
        say(id, READY, 0, NULL, 0);
    }
    if (event->cm.event == RDMA_CM_EVENT_REJECTED && id->qp)
        qp_stop(id->qp);
    if (event->cm.event == RDMA_CM_EVENT_DISCONNECTED && id->cm.qp &&
        cq_has_message(id->cm.qp->recv_cq, id->qp))
        COUNT("order: DISCONNECTED before completions");
    *result = &event->cm;
    return 0;
}

int sim_rdma_ack_cm_event(struct rdma_cm_event *cm)
{
    struct event *event = OWNER(cm, struct event, cm);
    REQUIRE(event->letter.unacknowledged, "an event is acknowledged twice");
    --*event->letter.unacknowledged;
    memset(event, JUNK, sizeof *event);
    event->letter.unacknowledged = NULL;
    return 0;
}

/* ---- Ids ---- */

int sim_rdma_create_id(struct event_channel *channel, struct rdma_cm_id **result, void *user,
                       enum rdma_port_space space)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = new_id(self, channel);
    id->cm.context = user;
    id->datagrams = space == RDMA_PS_UDP;
    publish(id);
    channel->ids++;
    self->objects++;
    *result = &id->cm;
    return 0;
}

int sim_rdma_destroy_id(struct rdma_cm_id *cm)
{
    enter();
    struct id *id = id_of(cm);
    REQUIRE(!cm->qp, "an id is destroyed before its queue pair");
    REQUIRE(!id->unacknowledged, "destroying an id waits for ever for an unacknowledged event");
    for (int i = 0; i < 100 && id->state == CONNECTS && id->device->iwarp; i++)
        block_for(100 * MS, "destroying an iWARP id whose request is unanswered");
    for (struct id *each = ids; each; each = each->next)
        if (each->listener == id && !each->destroyed)
            destroy(each);
    destroy(id);
    id->channel->ids--;
    self->objects--;
    ASAN_POISON_MEMORY_REGION(cm, sizeof *cm);
    return 0;
}

int sim_rdma_migrate_id(struct rdma_cm_id *cm, struct event_channel *channel)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    REQUIRE(!id->unacknowledged, "moving an id waits for ever for an unacknowledged event");
    for (struct letter *letter; (letter = mailbox_recall(&id->channel->events, id));)
        mailbox_put(&channel->events, letter);
    id->channel->ids--;
    id->channel = channel;
    channel->ids++;
    publish(id);
    return 0;
}

int sim_rdma_set_option(struct rdma_cm_id *cm, int level, int name, const uint8_t *value)
{
    if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_ACK_TIMEOUT)
        id_of(cm)->ack_timeout = *value;
    if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_AFONLY)
        id_of(cm)->one_family = *value;
    return 0;
}

__be16 sim_rdma_get_src_port(struct rdma_cm_id *cm)
{
    return id_of(cm)->local.v4.sin_port;
}

int sim_rdma_bind_addr(struct rdma_cm_id *cm, const struct sockaddr *address)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    union address local = address_from(address);
    int host, cable;
    if (!address_locate(&local, self->host, &host, &cable) || host != self->host)
        return refuse(EADDRNOTAVAIL);
    if (cable != NO_CABLE && !devices[host][cable].present)
        return refuse(ENODEV);
    if (!local.v4.sin_port)
        local.v4.sin_port = address_free_port();
    if (find_listener(host, &local))
        return refuse(EADDRINUSE);
    id->local = local;
    id->device = cable == NO_CABLE ? NULL : &devices[host][cable];
    publish(id);
    return 0;
}

int sim_rdma_listen(struct rdma_cm_id *cm)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    if (id->removed)
        return refuse(ENODEV);
    if (has_iwarp_at(self->host, &id->local) && tcp_listens(self->host, &id->local))
        return refuse(EADDRINUSE);
    id->state = LISTENS;
    return 0;
}

static void address_resolved(struct timer *timer)
{
    struct id *id = OWNER(timer, struct id, timer);
    int number = net_route(id->process->host, &id->remote, &id->route);
    if (!number &&
        (id->route.cable == NO_CABLE || !devices[id->route.from][id->route.cable].present))
        number = ENODEV;
    id->state = number ? IDLE : ADDRESSED;
    if (!number) {
        id->device = &devices[id->route.from][id->route.cable];
        id->local = address_on(id->route.from, id->route.cable, id->remote.any.sa_family);
        id->local.v4.sin_port = address_free_port();
    }
    tell(id, number ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ADDR_RESOLVED, -number, NULL);
}

int sim_rdma_resolve_addr(struct rdma_cm_id *cm, const struct sockaddr *source,
                          const struct sockaddr *to)
{
    (void)source;
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    if (id->removed)
        return refuse(ENODEV);
    REQUIRE(id->state == IDLE, "an address is resolved out of turn");
    id->state = RESOLVING;
    id->remote = address_from(to);
    timer_set(&id->timer, now + spread(US, MS), address_resolved);
    return 0;
}

static void route_resolved(struct timer *timer)
{
    struct id *id = OWNER(timer, struct id, timer);
    id->state = ROUTED;
    tell(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, NULL);
}

int sim_rdma_resolve_route(struct rdma_cm_id *cm)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    if (id->removed)
        return refuse(ENODEV);
    REQUIRE(id->state == ADDRESSED, "a route is resolved out of turn");
    id->state = RESOLVING;
    timer_set(&id->timer, now + spread(US, MS), route_resolved);
    return 0;
}

/* ---- Connections ---- */

int sim_rdma_create_qp(struct rdma_cm_id *cm, struct ibv_pd *pd,
                       struct ibv_qp_init_attr *attributes)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    REQUIRE(cm->verbs == pd->context && !id->qp, "a queue pair does not fit its id");
    if (id->removed)
        return refuse(EIO);
    id->qp = qp_create(pd, attributes);
    if (!id->qp)
        return -1;
    id->qp->manager = id;
    id->qp->hung_up = hung_up;
    cm->qp = &id->qp->verbs;
    return 0;
}

void sim_rdma_destroy_qp(struct rdma_cm_id *cm)
{
    enter();
    qp_destroy(id_of(cm)->qp);
    cm->qp = NULL;
}

/* Soft-iWARP connects its TCP socket inside the call. */
static int connect_stream(struct id *id)
{
    for (int tries = 0; !id->removed; tries++) {
        uint64_t at = net_send(id->route, RDMA_TRAFFIC, 0, &(uint64_t){0});
        if (at != NEVER)
            at = net_send(reverse(id->route), RDMA_TRAFFIC, 0, &at);
        if (at == NEVER && tries == SYN_RETRIES)
            return ETIMEDOUT;
        block_for(at == NEVER ? SECOND << tries : at - now, "iWARP's rdma_connect");
        id_of(&id->cm);
        if (at != NEVER)
            break;
    }
    if (id->removed)
        return ENODEV;
    bool heard = tcp_listens(id->route.to, &id->remote) || iwarp_listens(id->route.to, &id->remote);
    return heard ? 0 : ECONNREFUSED;
}

int sim_rdma_connect(struct rdma_cm_id *cm, const struct rdma_conn_param *param)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    int number = id->removed ? ENODEV : id->device->iwarp ? connect_stream(id) : 0;
    if (number)
        return refuse(number);
    REQUIRE(id->state == ROUTED && (cm->qp || id->datagrams), "rdma_connect is called out of turn");
    id->state = CONNECTS;
    id->param = *param;
    say(id, REQUEST, 0, param->private_data, param->private_data_len);
    /* The answer can come before the call returns. */
    if (id->device->iwarp)
        block_for(spread(1, MS), "iWARP's rdma_connect");
    return 0;
}

int sim_rdma_accept(struct rdma_cm_id *cm, const struct rdma_conn_param *param)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    if (id->state == DOWN)
        return refuse(EINVAL);
    REQUIRE(id->state == ASKED && cm->qp, "rdma_accept is called out of turn");
    id->state = REPLIED;
    id->param = *param;
    connect_qp(id, id->peer);
    say(id, REPLY, 0, param->private_data, param->private_data_len);
    if (id->device->iwarp)
        establish(id, NULL);
    return 0;
}

int sim_rdma_reject(struct rdma_cm_id *cm, const void *data, uint8_t size)
{
    enter();
    if (id_of(cm)->state != ASKED)
        return refuse(EINVAL);
    reject(id_of(cm), data, size);
    return 0;
}

int sim_rdma_notify(struct rdma_cm_id *cm)
{
    enter();
    if (id_of(cm)->state != REPLIED)
        return refuse(EISCONN);
    establish(id_of(cm), NULL);
    return 0;
}

int sim_rdma_disconnect(struct rdma_cm_id *cm)
{
    enter();
    disconnect(id_of(cm));
    return 0;
}
