/* Where ibacm runs, rdma_resolve_route waits for its answer with no time limit. A helper thread
 * then makes the call, and the id's events come here until its owner can have it back. */
#include "path/verbs/cm/cm.h"

#include <limits.h>
#include <unistd.h>

/* A subnet manager drops queries when it is busy, so one is repeated, with twice the time. */
#define FIRST_STEP_MS 500

struct route {
    struct vbl_cm_handler handler;
    struct vbl_cm_handler *owner; /* It is NULL once the owner has dropped the id. */
    struct vbl_cm_channel *channel;
    struct vbl_list node;
    struct rdma_cm_id *id;
    int step_ms, left_ms;
    struct vbl_job job;
    int job_errno;
    bool in_job;
    struct vbl_cm_event event; /* Its id is NULL until there is one. */
};

static void free_route(struct route *route)
{
    route->id->context = route->owner;
    vbl_list_remove(&route->node);
    free(route);
}

static void query(struct vbl_job *job)
{
    struct route *route = CONTAINER_OF(job, struct route, job);
    route->job_errno = rdma_resolve_route(route->id, route->step_ms) ? errno : 0;
}

static void conclude(struct route *route)
{
    if (route->job_errno && !route->event.id)
        route->event = (struct vbl_cm_event){
            .id = route->id, .type = RDMA_CM_EVENT_ROUTE_ERROR, .status = -route->job_errno};
    if (route->event.id) {
        vbl_list_add(&route->channel->routes, &route->node);
        vbl_schedule(route->channel->rdma->loop, &route->channel->task);
    }
}

/* librdmacm asks ibacm one thing at a time, so a loop needs only one helper. */
static void run_queries(struct vbl_cm_channel *channel)
{
    struct route *route;
    while (!channel->querying && (route = VBL_POP(struct route, &channel->queries, node))) {
        channel->querying = route->in_job = !vbl_job_start(channel->rdma->loop, &route->job);
        if (route->in_job)
            return;
        /* Without a thread, the small risk of a wait is better than a failure. */
        query(&route->job);
        conclude(route);
    }
}

static void query_returned(struct vbl_job *job)
{
    struct route *route = CONTAINER_OF(job, struct route, job);
    struct vbl_cm_channel *channel = route->channel;
    struct rdma_cm_id *id = route->id;
    channel->querying = route->in_job = false;
    if (route->owner)
        conclude(route);
    else
        vbl_cm_drop_id(&id);
    run_queries(channel);
}

/* librdmacm finds ibacm by one of these. Elsewhere a thread would be a waste, and after its first
 * a process pays for atomics in many of libc's calls. */
static bool may_block(const struct rdma_cm_id *id)
{
    return !vbl_cm_is_iwarp(id) &&
           (!access("/run/ibacm.sock", F_OK) || !access("/run/ibacm.port", F_OK));
}

static void start_query(struct route *route, int step_ms)
{
    route->event.id = NULL;
    route->step_ms = VBL_MIN(step_ms, route->left_ms);
    route->left_ms -= route->step_ms;
    if (may_block(route->id)) {
        vbl_list_add(&route->channel->queries, &route->node);
        run_queries(route->channel);
    } else {
        query(&route->job);
        conclude(route);
    }
}

static void settle(struct route *route)
{
    struct vbl_cm_event event = route->event;
    struct vbl_cm_handler *owner = route->owner;
    vbl_list_remove(&route->node);
    if (event.type == RDMA_CM_EVENT_ROUTE_ERROR && event.status == -ETIMEDOUT && route->left_ms) {
        start_query(route, VBL_MIN(route->step_ms, INT_MAX / 2) * 2);
        return;
    }
    free_route(route);
    owner->on_event(owner, &event);
}

/* Only the device's removal can follow the answer, and it makes that worthless. */
static void on_event(struct vbl_cm_handler *handler, const struct vbl_cm_event *event)
{
    struct route *route = CONTAINER_OF(handler, struct route, handler);
    if (event->type == RDMA_CM_EVENT_ADDR_CHANGE)
        return;
    route->event = *event;
    if (!route->in_job)
        settle(route);
}

int vbl_cm_resolve_route(struct vbl_cm_path *cm, struct rdma_cm_id *id)
{
    struct route *route = malloc(sizeof *route);
    if (!route)
        return -1;
    *route = (struct route){.handler.on_event = on_event,
                            .owner = id->context,
                            .channel = cm->channel,
                            .id = id,
                            .left_ms = cm->qp.options.timeout_ms,
                            .job = {.work = query, .done = query_returned}};
    id->context = &route->handler;
    start_query(route, FIRST_STEP_MS);
    return 0;
}

void vbl_cm_settle_routes(struct vbl_cm_channel *channel)
{
    for (struct route *route; (route = VBL_POP(struct route, &channel->routes, node));)
        settle(route);
}

void vbl_cm_drop_id(struct rdma_cm_id **held)
{
    struct rdma_cm_id *id = *held;
    *held = NULL;
    if (!id)
        return;
    struct vbl_cm_handler *handler = id->context;
    if (handler && handler->on_event == on_event) {
        struct route *route = CONTAINER_OF(handler, struct route, handler);
        route->owner = NULL;
        if (route->in_job)
            return;
        free_route(route);
    }
    rdma_destroy_id(id);
}
