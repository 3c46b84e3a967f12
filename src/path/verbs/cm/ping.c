/* A host without an RDMA device is as silent as a busy listener. To tell them apart, a dial pings
 * the same port number as a datagram service, which any device's kernel answers by itself. */
#include "path/verbs/cm/cm.h"

/* A ping follows each step of silence, and the last step ends the dial. At the default timeout,
 * that takes 0.9 s. */
static uint64_t ping_interval(const struct vbl_cm_path *cm)
{
    return vbl_ms(VBL_MAX(cm->qp.options.timeout_ms, 5000)) * 6 / 100;
}

void vbl_cm_stop_ping(struct vbl_cm_path *cm)
{
    vbl_alarm_stop(cm->qp.path.loop, &cm->ping_alarm);
    while (cm->ping_count)
        rdma_destroy_id(cm->ping_ids[--cm->ping_count]);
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
    if (rdma_create_id(cm->channel->events, &cm->ping_ids[cm->ping_count], &cm->handler,
                       RDMA_PS_UDP))
        return;
    if (!rdma_resolve_addr(cm->ping_ids[cm->ping_count++], &source.any, &path->peer.any,
                           cm->qp.options.timeout_ms))
        vbl_alarm_in(path->loop, alarm, ping_interval(cm));
}

void vbl_cm_start_ping(struct vbl_cm_path *cm)
{
    cm->ping_alarm = (struct vbl_alarm){.fire = ping, .lenient = true};
    vbl_alarm_in(cm->qp.path.loop, &cm->ping_alarm, ping_interval(cm));
}

/* Any event but the next step is an answer, or leaves us unable to tell. */
void vbl_cm_on_ping_event(struct vbl_cm_path *cm, const struct vbl_cm_event *event)
{
    if (event->type == RDMA_CM_EVENT_ADDR_RESOLVED &&
        !rdma_resolve_route(event->id, cm->qp.options.timeout_ms))
        return;
    if (event->type == RDMA_CM_EVENT_ROUTE_RESOLVED &&
        !rdma_connect(event->id, &(struct rdma_conn_param){0})) {
        /* The loop may have been away, so silence counts from when the ping left. */
        vbl_alarm_in(cm->qp.path.loop, &cm->ping_alarm, ping_interval(cm));
        return;
    }
    vbl_cm_stop_ping(cm);
}
