/* Dialling over RDMA-CM: resolve the address, resolve the route, connect. The kernel picks the
 * device and the GID from the route. */
#include "path/verbs/cm/cm.h"

#include "path/verbs/qp/refusal.h"
#include "path/verbs/raw/raw.h"

#define IB_NO_LISTENER 8
#define IB_REJECTED_BY_USER 28
/* The kernel can overlook a neighbour's answer, and then looks again only when its time is up. */
#define RESOLVE_STEP_MS 500

/* A host without an RDMA device says nothing, and neither does a listener that is busy. To tell
 * them apart, we knock on the same port number for datagrams, which a device's kernel answers by
 * itself. There is a knock after each step of silence, and the last step ends the dial: after
 * 0.9 s at the default timeout. */
static uint64_t silence_step(const struct vbl_cm_path *cm)
{
    return vbl_ms(VBL_MAX(cm->qp.options.timeout_ms, 5000)) * 6 / 100;
}

void vbl_cm_stop_knocking(struct vbl_cm_path *cm)
{
    vbl_alarm_stop(cm->qp.path.loop, &cm->silence);
    while (cm->knocks)
        rdma_destroy_id(cm->knock[--cm->knocks]);
}

static void knock(struct vbl_alarm *alarm)
{
    struct vbl_cm_path *cm = CONTAINER_OF(alarm, struct vbl_cm_path, silence);
    struct vbl_path *path = &cm->qp.path;
    if (cm->knocks == VBL_COUNT(cm->knock)) {
        vbl_path_fail(path, -EHOSTUNREACH,
                      "no RDMA device answers at %s (the peer has none on that address, or a "
                      "firewall drops UDP port 4791)",
                      path->info.remote);
        return;
    }
    union vbl_ip source = vbl_ip_from(rdma_get_local_addr(cm->id));
    vbl_ip_set_port(&source, 0);
    if (rdma_create_id(cm->home->channel, &cm->knock[cm->knocks], &cm->ear, RDMA_PS_UDP))
        return;
    if (!rdma_resolve_addr(cm->knock[cm->knocks++], &source.any, &path->peer.any,
                           cm->qp.options.timeout_ms))
        vbl_alarm_in(path->loop, alarm, silence_step(cm));
}

void vbl_cm_await_answer(struct vbl_cm_path *cm)
{
    cm->silence = (struct vbl_alarm){.fire = knock, .lenient = true};
    vbl_alarm_in(cm->qp.path.loop, &cm->silence, silence_step(cm));
}

/* Whatever is not the next step is an answer, or leaves us unable to tell. */
static void knock_event(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED &&
        !rdma_resolve_route(event->id, cm->qp.options.timeout_ms))
        return;
    if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED &&
        !rdma_connect(event->id, &(struct rdma_conn_param){0})) {
        /* The loop may have been away: silence counts from when the knock left. */
        vbl_alarm_in(cm->qp.path.loop, &cm->silence, silence_step(cm));
        return;
    }
    vbl_cm_stop_knocking(cm);
}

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
    if (!rdma_resolve_addr(cm->id, NULL, &cm->sought.any, step))
        return true;
    fail_to_resolve(&cm->qp.path, errno);
    return false;
}

static void connect_blocking(struct vbl_job *job)
{
    struct vbl_cm_path *cm = CONTAINER_OF(job, struct vbl_cm_path, job);
    cm->job_errno = rdma_connect(cm->id, &cm->param) ? errno : 0;
}

static void connect_returned(struct vbl_job *job)
{
    struct vbl_cm_path *cm = CONTAINER_OF(job, struct vbl_cm_path, job);
    cm->in_job = cm->qp.path.blocks = false;
    if (cm->job_errno)
        cm->unanswered = false;
    if (cm->closed)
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
    if (cm->qp.nic->user.device->iwarp) {
        /* Soft-iWARP connects its TCP socket inside the call. */
        cm->job = (struct vbl_job){.work = connect_blocking, .done = connect_returned};
        cm->in_job = cm->unanswered = path->blocks = !vbl_job_start(path->loop, &cm->job);
        if (!cm->in_job)
            vbl_path_fail_errno(path, errno);
    } else if (rdma_connect(cm->id, &cm->param)) {
        vbl_path_fail_errno(path, errno);
    } else {
        vbl_cm_await_answer(cm);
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
    if (path->raw &&
        (event->status == IB_REJECTED_BY_USER || event->status == -ECONNRESET ||
         (event->status == -ECONNREFUSED && event->size)) &&
        vbl_cm_take_note(cm, event))
        vbl_path_fail(path, -EACCES, "%s refused: the connection was rejected", path->info.remote);
    else if (vbl_read_refusal(event->data, event->size, &path->error))
        vbl_path_notify(path);
    else if (event->status == IB_NO_LISTENER || event->status == -ECONNREFUSED)
        vbl_path_fail_errno(path, ECONNREFUSED);
    else if (event->status == IB_REJECTED_BY_USER)
        /* The kernel says the same when the port's listener has another address. */
        vbl_path_fail(
            path, -ECONNREFUSED,
            "nobody is listening for rdma at %s, or it is not verbline (check the address)",
            path->info.remote);
    else if (event->status == -ECONNRESET)
        fail_as_foreign(path);
    else
        vbl_path_fail(path, -ECONNRESET, "the RDMA device at %s refused, with reason %d",
                      path->info.remote, event->status);
}

static void established(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    struct vbl_path *path = &cm->qp.path;
    vbl_cm_stop_knocking(cm);
    if (!vbl_cm_take_note(cm, event)) {
        fail_as_foreign(path);
        return;
    }
    /* The listener may have granted no READs. Soft-iWARP has the two depths the other way round,
     * and an iWARP card does not reliably say. */
    const struct vbl_device *device = cm->qp.nic->user.device;
    if (path->raw && (device->soft_iwarp ? !event->responses : !device->iwarp && !event->reads))
        path->may_read = false;
    cm->qp.may_send = true;
    vbl_path_set_state(path, VBL_PATH_UP);
    if (path->raw)
        vbl_raw_answered(&cm->qp);
    vbl_qp_await_first_answer(&cm->qp);
    vbl_path_notify(path);
}

void vbl_cm_dial_event(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    struct vbl_path *path = &cm->qp.path;
    if (event->id != cm->id) {
        knock_event(cm, event);
        return;
    }
    switch (event->type) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        vbl_path_set_stage(path, VBL_STAGE_RESOLVE_ROUTE);
        if (rdma_resolve_route(cm->id, cm->qp.options.timeout_ms))
            fail_to_resolve(path, errno);
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        start_connecting(cm);
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        established(cm, event);
        break;
    case RDMA_CM_EVENT_REJECTED:
        rejected(cm, event);
        break;
    case RDMA_CM_EVENT_ADDR_ERROR:
        if (event->status == -ETIMEDOUT && cm->resolving_ms < cm->qp.options.timeout_ms)
            resolve_address(cm);
        else
            fail_to_resolve(path, -event->status);
        break;
    case RDMA_CM_EVENT_ROUTE_ERROR:
        fail_to_resolve(path, -event->status);
        break;
    default:
        if (event->status == -EPROTO || event->status == -EINVAL)
            fail_as_foreign(path);
        else
            vbl_path_fail_errno(path, event->status < 0 ? -event->status : EHOSTUNREACH);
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
    cm->sought = to->ip;
    cm->resolving_ms = 0;
    if (rdma_create_id(cm->home->channel, &cm->id, &cm->ear, RDMA_PS_TCP)) {
        cm->id = NULL;
        vbl_no_device(&error, errno);
    } else {
        vbl_cm_set_tos(cm->id, to->options);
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
    struct vbl_cm *home = vbl_cm_get(loop, error);
    if (!home)
        return error->code;
    struct vbl_cm_path *cm = scheme->new_path(home, to);
    if (!cm)
        return vbl_error_set(error, -ENOMEM, "out of memory");
    cm->dialled = true;
    *path = &cm->qp.path;
    vbl_path_set_ips(*path, NULL, &to->ip.any);
    vbl_path_set_stage(*path, VBL_STAGE_RESOLVE_ADDRESS);
    vbl_cm_resolve(cm, to);
    return 0;
}

int vbl_rdma_dial(struct vbl_loop *loop, const struct vbl_endpoint *to, struct vbl_path **path,
                  struct vbl_error *error)
{
    return vbl_cm_dial(&vbl_rc_scheme, loop, to, path, error);
}
