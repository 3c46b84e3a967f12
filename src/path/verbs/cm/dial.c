/* A dial resolves the address, resolves the route and connects. The kernel picks the device and the
 * GID from the route. */
#include "path/verbs/cm/cm.h"
#include "path/verbs/qp/refusal.h"
#include "path/verbs/raw/raw.h"

#define IB_NO_LISTENER 8
#define IB_REJECTED_BY_USER 28
/* The kernel can overlook a neighbour's answer, and then looks again only when its time is up. */
#define RESOLVE_STEP_MS 500
#define FIRST_KICK_AFTER (100 * VBL_MS) /* See kick() in qp/credit.c. */

static void fail_to_resolve(struct vbl_path *path, int number)
{
    if (number == ENODEV)
        vbl_no_device_for(&path->error, &path->peer);
    vbl_path_fail_errno(path, number == EMFILE || number == ENOMEM ? number : EHOSTUNREACH);
}

static bool resolve_address(struct vbl_cm_path *cm)
{
    int step = VBL_MIN(cm->qp.options.timeout_ms - cm->resolving_ms, RESOLVE_STEP_MS);
    cm->resolving_ms += step;
    if (!rdma_resolve_addr(cm->id, NULL, &cm->destination.any, step))
        return true;
    fail_to_resolve(&cm->qp.path, errno);
    return false;
}

/* A host without an RDMA device is as silent as a busy listener. To tell them apart, a dial pings
 * the same port number as a datagram service, which any device's kernel answers by itself. */

/* A ping follows each step of silence, and the last step ends the dial. At the default timeout,
 * that takes 0.9 s. */
void vbl_cm_start_ping(struct vbl_cm_path *cm)
{
    uint64_t step = vbl_ms(VBL_MAX(cm->qp.options.timeout_ms, 5000)) * 6 / 100;
    vbl_alarm_in(cm->qp.path.loop, &cm->ping_alarm, step);
}

static void ping(struct vbl_alarm *alarm)
{
    struct vbl_cm_path *cm = CONTAINER_OF(alarm, struct vbl_cm_path, ping_alarm);
    struct vbl_path *path = &cm->qp.path;
    if (cm->ping_count == VBL_COUNT(cm->ping_ids)) {
        vbl_path_fail(path, -EHOSTUNREACH,
                      "no RDMA device answers at %s (the peer has none on that address, or a "
                      "firewall drops UDP port 4791)",
                      path->info.remote);
        return;
    }
    union vbl_ip source = vbl_ip_from(rdma_get_local_addr(cm->id));
    vbl_ip_set_port(&source, 0);
    struct rdma_cm_id **id = &cm->ping_ids[cm->ping_count];
    if (rdma_create_id(cm->channel->events, id, &cm->handler, RDMA_PS_UDP))
        return;
    cm->ping_count++;
    if (!rdma_resolve_addr(*id, &source.any, &path->peer.any, cm->qp.options.timeout_ms))
        vbl_cm_start_ping(cm);
}

/* Any event but the next step is an answer, or leaves us unable to tell. */
static void on_ping_event(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED && !vbl_cm_resolve_route(cm, event->id))
        vbl_alarm_stop(cm->qp.path.loop, &cm->ping_alarm); /* That wait is not the peer's fault. */
    else if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED &&
             !rdma_connect(event->id, &(struct rdma_conn_param){0}))
        vbl_cm_start_ping(cm); /* The loop may have been away, so silence counts from now. */
    else
        vbl_cm_stop_ping(cm);
}

static void connect_blocking(struct vbl_job *job)
{
    struct vbl_cm_path *cm = CONTAINER_OF(job, struct vbl_cm_path, job);
    cm->job_errno = rdma_connect(cm->id, &cm->param) ? errno : 0;
}

static void connect_returned(struct vbl_job *job)
{
    struct vbl_cm_path *cm = CONTAINER_OF(job, struct vbl_cm_path, job);
    cm->in_job = false;
    cm->qp.path.connect_blocks &= !cm->job_errno;
    if (vbl_listed(&cm->node))
        vbl_cm_close(&cm->qp);
    else if (cm->job_errno)
        vbl_path_fail_errno(&cm->qp.path, cm->job_errno);
}

static void start_connecting(struct vbl_cm_path *cm)
{
    struct vbl_path *path = &cm->qp.path;
    vbl_path_set_stage(path, VBL_STAGE_CREATE_QP);
    if (vbl_cm_prepare(cm)) {
        vbl_path_notify(path);
        return;
    }
    vbl_path_set_stage(path, VBL_STAGE_CONNECT);
    if (cm->qp.device->iwarp) {
        /* Soft-iWARP connects its TCP socket inside the call. */
        cm->job = (struct vbl_job){.work = connect_blocking, .done = connect_returned};
        cm->in_job = path->connect_blocks = !vbl_job_start(path->loop, &cm->job);
        if (!path->connect_blocks)
            vbl_path_fail_errno(path, errno);
    } else if (rdma_connect(cm->id, &cm->param)) {
        vbl_path_fail_errno(path, errno);
    } else {
        vbl_cm_start_ping(cm);
    }
}

static void fail_as_foreign(struct vbl_path *path)
{
    vbl_path_fail(path, -EPROTO,
                  "the peer at %s is not a verbline RDMA listener (check the port; on iWARP, RDMA "
                  "and TCP cannot share one)",
                  path->info.remote);
}

static void rejected(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    struct vbl_path *path = &cm->qp.path;
    /* Soft-iWARP says "refused" if nobody listens, and "reset" for a program's reject. Cards have
     * it the other way round, or say "reset" for both. */
    bool card = cm->qp.device && cm->qp.device->iwarp && !cm->qp.device->soft_iwarp;
    bool by_program = event->status == IB_REJECTED_BY_USER ||
                      event->status == (card ? -ECONNREFUSED : -ECONNRESET) ||
                      (event->status < 0 && event->size);
    /* The peer remembers our queue pair's number from before this host restarted. */
    path->try_again = event->status == VBL_IB_STALE;
    if (path->raw && by_program && vbl_cm_take_private_data(cm, event))
        vbl_path_fail(path, -EACCES, "%s refused: the connection was rejected", path->info.remote);
    else if (vbl_read_refusal(event->data, event->size, &path->error))
        vbl_path_notify(path);
    else if (event->status == IB_REJECTED_BY_USER || card)
        /* On InfiniBand the kernel says the same when the port's listener has another address. */
        vbl_path_fail(path, -ECONNREFUSED,
                      "nobody is listening for rdma at %s, or it %s (check the address)",
                      path->info.remote, path->raw ? "refused" : "is not verbline");
    else if (event->status == IB_NO_LISTENER || event->status == -ECONNREFUSED)
        vbl_path_fail_errno(path, ECONNREFUSED);
    else if (event->status == -ECONNRESET)
        fail_as_foreign(path);
    else
        vbl_path_fail(path, -ECONNRESET, "the RDMA device at %s refused, with reason %d",
                      path->info.remote, event->status);
}

static void established(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    struct vbl_path *path = &cm->qp.path;
    vbl_cm_stop_ping(cm);
    if (!vbl_cm_take_private_data(cm, event)) {
        fail_as_foreign(path);
        return;
    }
    /* The listener may have granted no READs. Soft-iWARP has the two depths the other way round,
     * and an iWARP card does not reliably say. */
    const struct vbl_device *device = cm->qp.device;
    if (path->raw && (device->soft_iwarp ? !event->responses : !device->iwarp && !event->reads))
        path->may_read = false;
    cm->qp.may_send = true;
    vbl_path_set_state(path, VBL_PATH_UP);
    if (path->raw)
        vbl_raw_answered(&cm->qp);
    if (device->soft_iwarp)
        vbl_alarm_in(path->loop, &cm->qp.kick, FIRST_KICK_AFTER);
    vbl_path_notify(path);
}

/* Without a queue pair in the id, librdmacm leaves it to us to complete the connect. The rights of
 * INIT are known only now. */
static void answered(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    cm->param.initiator_depth = VBL_MIN(cm->param.initiator_depth, event->reads);
    if (vbl_cm_modify_qp(cm, IBV_QPS_INIT) || vbl_cm_modify_qp(cm, IBV_QPS_RTR) ||
        vbl_cm_modify_qp(cm, IBV_QPS_RTS) || rdma_establish(cm->id))
        vbl_path_fail_errno(&cm->qp.path, errno == EINVAL ? ECONNRESET : errno);
    else
        established(cm, event);
}

static void on_dial_event(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    struct vbl_path *path = &cm->qp.path;
    switch (event->type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        vbl_path_set_stage(path, VBL_STAGE_RESOLVE_ROUTE);
        if (vbl_cm_resolve_route(cm, cm->id))
            fail_to_resolve(path, errno);
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        start_connecting(cm);
        break;
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
        answered(cm, event);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        established(cm, event);
        break;
    case RDMA_CM_EVENT_REJECTED:
        rejected(cm, event);
        break;
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
        if (event->type == RDMA_CM_EVENT_ADDR_ERROR && event->status == -ETIMEDOUT &&
            cm->resolving_ms < cm->qp.options.timeout_ms)
            resolve_address(cm);
        else if (event->type == RDMA_CM_EVENT_ROUTE_ERROR && event->status == -ETIMEDOUT)
            vbl_path_fail(path, -ETIMEDOUT,
                          "no answer to the query for a route to %s (check that the subnet manager "
                          "is running)",
                          path->info.remote);
        else
            fail_to_resolve(path, -event->status);
        break;
    default:
        if (event->status == -EPROTO || event->status == -EINVAL)
            fail_as_foreign(path);
        else
            vbl_path_fail_errno(path, event->status < 0 ? -event->status : EHOSTUNREACH);
    }
}

void vbl_cm_on_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event)
{
    struct vbl_cm_path *cm = CONTAINER_OF(handler, struct vbl_cm_path, handler);
    struct vbl_path *path = &cm->qp.path;
    if (event->id == cm->id && event->type != RDMA_CM_EVENT_ADDR_CHANGE)
        cm->qp.path.connect_blocks = false;
    if (vbl_listed(&cm->node)) {
        vbl_cm_close(&cm->qp);
        return;
    }
    switch (event->type) {
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
        vbl_path_fail(path, -ENODEV, "the RDMA device %s was removed", path->info.device);
        vbl_cm_device_removed(cm->channel, cm->qp.nic);
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
        vbl_path_fail_errno(path, ECONNRESET);
        break;
    case RDMA_CM_EVENT_ADDR_CHANGE: /* This is a hint. If the path is gone, transfers fail. */
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        break;
    default:
        if (path->error.code)
            break;
        if (path->state == VBL_PATH_CONNECTING)
            (event->id == cm->id ? on_dial_event : on_ping_event)(cm, event);
        else if (event->type != RDMA_CM_EVENT_ESTABLISHED)
            vbl_path_fail(path, path->raw ? -ECONNABORTED : -ECONNRESET,
                          "the RDMA connection with %s broke off: %s", path->info.remote,
                          rdma_event_str(event->type));
        else {
            /* Only now can the dialler receive. A native one sends first in any case, and so must
             * any on iWARP. */
            cm->qp.may_send |= vbl_path_is_up(path) && path->raw && !cm->qp.device->iwarp;
            vbl_path_notify(path);
        }
    }
}

static int bind_id(void *id, union vbl_ip *ip)
{
    return rdma_bind_addr(id, &ip->any);
}

bool vbl_cm_resolve(struct vbl_cm_path *cm, const struct vbl_endpoint *to)
{
    struct vbl_path *path = &cm->qp.path;
    struct vbl_error error = {0};
    cm->destination = to->ip;
    cm->resolving_ms = 0;
    if (rdma_create_id(cm->channel->events, &cm->id, &cm->handler, RDMA_PS_TCP)) {
        cm->id = NULL;
        vbl_no_device(&error, errno);
    } else {
        vbl_cm_set_option(cm->id, RDMA_OPTION_ID_TOS, to->options->tos);
        int code = vbl_bind_source(to, bind_id, cm->id, &error);
        if (to->source.any.sa_family && (code == -ENODEV || code == -EADDRNOTAVAIL))
            vbl_no_device_for(&error, &to->source);
    }
    if (error.code)
        vbl_path_fail(path, error.code, "%s", error.text);
    return !error.code && resolve_address(cm);
}

int vbl_cm_dial(const struct vbl_cm_scheme *scheme, struct vbl_loop *loop,
                const struct vbl_endpoint *to, struct vbl_path **path, struct vbl_error *error)
{
    struct vbl_cm_channel *channel = vbl_cm_channel_get(loop, error);
    struct vbl_cm_path *cm = channel ? vbl_cm_new(scheme, channel, to, error) : NULL;
    if (!cm)
        return error->code;
    cm->dialled = true;
    cm->ping_alarm = (struct vbl_alarm){.fire = ping, .lenient = true};
    *path = &cm->qp.path;
    vbl_path_set_ips(*path, NULL, &to->ip.any);
    vbl_path_set_stage(*path, VBL_STAGE_RESOLVE_ADDRESS);
    vbl_cm_resolve(cm, to);
    return 0;
}
