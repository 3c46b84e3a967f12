#include "cm.h"

#define SYN_RETRIES 6

static struct id *id_of(const struct rdma_cm_id *cm)
{
    struct id *id = (struct id *)cm;
    REQUIRE(id && !id->destroyed && id->process == self, "a destroyed RDMA-CM id is used");
    return id;
}

/* Shows the library what the kernel knows. */
static void publish(struct id *id)
{
    id->cm.channel = &id->channel->cm;
    memcpy(&id->cm.route.addr.src_storage, &id->local, sizeof id->local);
    memcpy(&id->cm.route.addr.dst_storage, &id->remote, sizeof id->remote);
    if (id->device && !id->cm.verbs) {
        id->cm.verbs = context_new(id->listing);
        id->cm.port_num = id->device->port;
    }
}

NOT_SIMULATED(vbl_missing_library)

/* ---- Channels and events ---- */

static bool has_cm(void)
{
    return !lacks_cm[self->host] &&
           (devices[self->host][0].fitted || devices[self->host][1].fitted);
}

struct rdma_event_channel *sim_rdma_create_event_channel(void)
{
    if (FAILS(EMFILE))
        return NULL;
    errno = ENODEV;
    if (!has_cm())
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
    if (event->cm.event == RDMA_CM_EVENT_ESTABLISHED && id->qp && id->qp->state == IBV_QPS_INIT) {
        id_connect_qp(id, id);
        id_say(id, READY, 0, NULL, 0);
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

struct ibv_context **sim_rdma_get_devices(void)
{
    static struct ibv_context *unused[1]; /* the library calls it only for its side effect */
    if (FAILS(ENOMEM))
        return NULL;
    self->objects++;
    return unused;
}

void sim_rdma_free_devices(void)
{
    self->objects--;
}

/* ---- Ids ---- */

int sim_rdma_create_id(struct event_channel *channel, struct rdma_cm_id **result, void *user,
                       enum rdma_port_space space)
{
    if (FAILS(ENOMEM))
        return -1;
    if (!channel && !has_cm())
        return refuse(ENODEV);
    struct id *id = id_new(self, channel ? channel : NEW(struct event_channel));
    id->synchronous = !channel;
    id->cm.context = user;
    id->datagrams = space == RDMA_PS_UDP;
    publish(id);
    id->channel->ids++;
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
    for (struct id *each = ids; each && id->listens; each = each->next)
        if (each->listener == id && !each->destroyed)
            id_destroy(each);
    id_destroy(id);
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
    if (!channel)
        channel = NEW(struct event_channel); /* one of its own, which nobody reads */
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
    if (level == RDMA_OPTION_ID && name == RDMA_OPTION_ID_TOS)
        id_of(cm)->tos = *value;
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
    if (cable != NO_CABLE && !device_has_cm(&devices[host][cable]))
        return refuse(ENODEV);
    if (!local.v4.sin_port)
        local.v4.sin_port = address_free_port();
    if (find_listener(host, &local))
        return refuse(EADDRINUSE);
    id->local = local;
    id->device = cable == NO_CABLE ? NULL : &devices[host][cable];
    id->listing = id->device ? id->device->listing : NULL;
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
    if (has_soft_iwarp_at(self->host, &id->local) && tcp_listens(self->host, &id->local))
        return refuse(EADDRINUSE);
    id->state = LISTENS;
    id->listens = true;
    id->next_listener = listeners[self->host];
    listeners[self->host] = id;
    return 0;
}

static int await_outcome(struct id *id, enum id_state good, const char *call)
{
    while (id->synchronous && id->state == RESOLVING)
        block_for(MOST(id->timer.at, now + US) - now, call);
    publish(id);
    return id->synchronous && id->state != good ? refuse(ENODEV) : 0;
}

static void address_resolved(struct timer *timer)
{
    struct id *id = OWNER(timer, struct id, timer);
    int number = net_route(id->process->host, &id->remote, &id->route);
    if (!number &&
        (id->route.cable == NO_CABLE || !device_has_cm(&devices[id->route.from][id->route.cable])))
        number = ENODEV;
    id->state = number ? IDLE : ADDRESSED;
    if (!number) {
        id->device = &devices[id->route.from][id->route.cable];
        id->listing = id->device->listing;
        id->local = address_on(id->route.from, id->route.cable, id->remote.any.sa_family);
        id->local.v4.sin_port = address_free_port();
    }
    id_tell(id, number ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ADDR_RESOLVED, -number, NULL);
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
    timer_set(&id->timer, now + spread(US, longest_cm_delay / 2), address_resolved);
    return await_outcome(id, ADDRESSED, "rdma_resolve_addr");
}

static void route_resolved(struct timer *timer)
{
    struct id *id = OWNER(timer, struct id, timer);
    id->state = ROUTED;
    id->path = (struct ibv_sa_path_rec){.traffic_class = id->tos, .sl = SERVICE_LEVEL_OF(id->tos)};
    id->cm.route.path_rec = &id->path;
    id->cm.route.num_paths = 1;
    id_tell(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, NULL);
}

/* The library looks for no other file in this way. */
int sim_access(const char *name)
{
    enter();
    REQUIRE(!strncmp(name, "/run/ibacm.", strlen("/run/ibacm.")), "%s is not simulated", name);
    return devices[self->host][0].has_acm || devices[self->host][1].has_acm ? 0 : refuse(ENOENT);
}

static void route_timed_out(struct timer *timer)
{
    struct id *id = OWNER(timer, struct id, timer);
    COUNT("cm: a path query gets no answer");
    id->state = ADDRESSED;
    id_tell(id, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT, NULL);
}

int sim_rdma_resolve_route(struct rdma_cm_id *cm, int timeout_ms)
{
    if (FAILS(ENOMEM))
        return -1;
    struct device *device = id_of(cm)->device;
    bool asks_acm = device && device->has_acm;
    if (asks_acm)
        slow_call(spread(20 * US, 10 * longest_cm_delay), "rdma_resolve_route, which asks ibacm,");
    struct id *id = id_of(cm);
    if (id->removed)
        return refuse(ENODEV);
    REQUIRE(device && id->state == ADDRESSED, "a route is resolved out of turn");
    id->state = RESOLVING;
    id->tos = id->tos ? id->tos : device->default_tos;
    if (device->lost_queries && !cm_is_punctual) {
        device->lost_queries--;
        timer_set(&id->timer, now + (uint64_t)timeout_ms * MS, route_timed_out);
    } else {
        timer_set(&id->timer, now + spread(US, longest_cm_delay / 2), route_resolved);
    }
    /* The answer can come before the call returns. */
    if (asks_acm)
        slow_call(spread(1, longest_cm_delay), "rdma_resolve_route");
    return await_outcome(id_of(cm), ROUTED, "rdma_resolve_route");
}

/* ---- Connections ---- */

int sim_rdma_create_qp(struct rdma_cm_id *cm, struct ibv_pd *pd,
                       struct ibv_qp_init_attr *attributes)
{
    await_firmware();
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    REQUIRE(cm->verbs == pd->context && pd->context->device == &id->listing->verbs && !id->qp,
            "a queue pair does not fit its id");
    if (id->removed)
        return refuse(EIO);
    id->qp = qp_create(pd, attributes);
    if (!id->qp)
        return -1;
    id->qp->manager = id;
    id->qp->hung_up = id_hung_up;
    cm->qp = &id->qp->verbs;
    return 0;
}

void sim_rdma_destroy_qp(struct rdma_cm_id *cm)
{
    await_firmware();
    enter();
    qp_destroy(id_of(cm)->qp);
    cm->qp = NULL;
}

/* The peer's kernel takes a number that it knows for a stale connection, and ends both. */
static void check_own_qp(struct id *id, uint32_t number)
{
    REQUIRE(!id->device->iwarp, "on iWARP, a queue pair of the caller's own is not simulated");
    struct qp *qp = qp_find(id->device, number);
    REQUIRE(qp || id->listing->gone, "the queue-pair number %#x is nobody's", number);
    if (!qp)
        return;
    const struct id *before = qp->manager;
    REQUIRE(!before || before->state == DOWN,
            "the queue-pair number %#x is in two connections at once", number);
    qp->manager = id;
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
    bool heard =
        tcp_listens(id->route.to, &id->remote) || (devices[id->route.to][id->route.cable].present &&
                                                   find_listener(id->route.to, &id->remote));
    return heard ? 0 : ECONNREFUSED;
}

int sim_rdma_connect(struct rdma_cm_id *cm, const struct rdma_conn_param *param)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    bool soft_iwarp = !id->removed && id->device->iwarp && id->device->soft;
    int number = id->removed ? ENODEV : soft_iwarp ? connect_stream(id) : 0;
    if (number)
        return refuse(number);
    REQUIRE(id->state == ROUTED, "rdma_connect is called out of turn");
    if (!cm->qp && !id->datagrams)
        check_own_qp(id, param->qp_num);
    id->state = CONNECTS;
    id->dials = true;
    id->param = *param;
    if (cm->qp)
        id->param.qp_num = cm->qp->qp_num;
    id_say(id, REQUEST, 0, param->private_data, param->private_data_len);
    /* The answer can come before the call returns. */
    if (id->device->iwarp)
        block_for(spread(1, MS), "iWARP's rdma_connect");
    return 0;
}

int sim_rdma_accept(struct rdma_cm_id *cm, const struct rdma_conn_param *param)
{
    await_firmware();
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    if (id->state == DOWN)
        return refuse(EINVAL);
    REQUIRE(id->state == ASKED, "rdma_accept is called out of turn");
    if (!cm->qp)
        check_own_qp(id, param->qp_num);
    id->state = REPLIED;
    id->param = *param;
    if (cm->qp)
        id->param.qp_num = cm->qp->qp_num;
    id_connect_qp(id, id->peer);
    id_say(id, REPLY, 0, param->private_data, param->private_data_len);
    if (id->device->iwarp)
        id_establish(id, NULL);
    return 0;
}

/* As the kernel answers for RC, which is all that such an id knows of. */
int sim_rdma_init_qp_attr(struct rdma_cm_id *cm, struct ibv_qp_attr *to, int *mask)
{
    if (FAILS(ENOMEM))
        return -1;
    const struct id *id = id_of(cm);
    if (id->state == DOWN)
        return refuse(EINVAL);
    REQUIRE(id->device && (to->qp_state == IBV_QPS_INIT || id->state >= ASKED),
            "a queue pair's attributes are asked for before they are known");
    *to = (struct ibv_qp_attr){.qp_state = to->qp_state,
                               .port_num = id->device->port,
                               .pkey_index = id->device->pkey_index};
    if (id->state >= ASKED)
        to->qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    *mask = to->qp_state == IBV_QPS_INIT ? TO_INIT : to->qp_state == IBV_QPS_RTR ? TO_RTR : TO_RTS;
    if (to->qp_state == IBV_QPS_INIT)
        return 0;
    const struct id *caller = id->dials ? id : id->peer;
    unsigned gid = gid_index_of(id->local.any.sa_family);
    const struct device *far = id->peer->device;
    uint8_t tos = caller->tos ? caller->tos : id->device->default_tos;
    to->ah_attr = (struct ibv_ah_attr){.grh = {.dgid = device_gid(far, gid),
                                               .sgid_index = (uint8_t)gid,
                                               .hop_limit = 64,
                                               .traffic_class = tos},
                                       .sl = SERVICE_LEVEL_OF(tos),
                                       .is_global = 1,
                                       .port_num = id->device->port};
    if (is_infiniband(far))
        to->ah_attr =
            (struct ibv_ah_attr){.dlid = lid_of(far, far->port), .port_num = id->device->port};
    to->path_mtu = IBV_MTU_4096;
    to->dest_qp_num = id->peer->param.qp_num;
    to->rq_psn = id->psn;
    to->sq_psn = id->peer->psn;
    to->max_dest_rd_atomic = id->peer->param.initiator_depth;
    to->max_rd_atomic = id->peer->param.responder_resources;
    to->timeout = (uint8_t)id->ack_timeout;
    to->retry_cnt = caller->param.retry_count;
    to->rnr_retry = id->peer->param.rnr_retry_count;
    return 0;
}

int sim_rdma_establish(struct rdma_cm_id *cm)
{
    if (FAILS(ENOMEM))
        return -1;
    struct id *id = id_of(cm);
    if (id->state == DOWN)
        return refuse(EINVAL);
    REQUIRE(id->state == ANSWERED, "rdma_establish is called out of turn");
    id->state = UP;
    id_say(id, READY, 0, NULL, 0);
    return 0;
}

int sim_rdma_reject(struct rdma_cm_id *cm, const void *data, uint8_t size)
{
    enter();
    if (id_of(cm)->state != ASKED)
        return refuse(EINVAL);
    id_reject(id_of(cm), data, size);
    return 0;
}

int sim_rdma_notify(struct rdma_cm_id *cm)
{
    enter();
    if (id_of(cm)->state != REPLIED)
        return refuse(EISCONN);
    id_establish(id_of(cm), NULL);
    return 0;
}

int sim_rdma_disconnect(struct rdma_cm_id *cm)
{
    enter();
    id_disconnect(id_of(cm));
    return 0;
}
