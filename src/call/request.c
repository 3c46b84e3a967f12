/* A request, from its arrival until its reply has been sent. */
#include "base/fork.h"
#include "call/server.h"
#include "common/deadline.h"

#define MAX_SPARE 256
#define MAX_ERRNO 4095

/* ---- Replying, on the worker's thread ---- */

static void forget(struct vbl_held_request *held)
{
    vbl_list_remove(&held->node);
    held->caller->used.requests--;
    held->caller->used.bytes -= held->head.call_size;
    if (held->buffer)
        vbl_buffer_put(held->buffer);
    if (held->reply.buffer)
        vbl_body_free(&held->reply);
}

static void finish(struct vbl_held_request *held)
{
    struct vbl_worker *worker = held->caller->worker;
    forget(held);
    if (worker->spare_count == MAX_SPARE) {
        free(held);
        return;
    }
    vbl_list_append(worker->spare.next, &held->node);
    worker->spare_count++;
}

static void keep_reply(struct vbl_held_request *held, struct vbl_body body)
{
    if (!vbl_body_hold(&body))
        held->reply = body;
    else
        held->head.status = -ENOMEM;
}

/* Returns false if it has to wait for room. */
static bool send_reply(struct vbl_held_request *held, const struct vbl_body *body, int flags)
{
    struct vbl_caller *caller = held->caller;
    int code = caller->has_ended ? -EPIPE : vbl_wire_send(&caller->wire, &held->head, body, flags);
    if (code == -EMSGSIZE || code == -ENOMEM) {
        struct vbl_head head = held->head;
        head.status = code;
        code = vbl_wire_send(&caller->wire, &head, &VBL_BODY(NULL, 0), flags);
    }
    if (code == -ENOMEM) {
        caller->has_ended = true;
        vbl_abort(caller->wire.conn);
    }
    return code != -EAGAIN;
}

static void queue_reply(struct vbl_held_request *held)
{
    struct vbl_caller *caller = held->caller;
    caller->reply_bytes += held->reply.size;
    vbl_list_move(&caller->replies[vbl_body_goes_apart(held->reply.size)], &held->node);
}

/* A reply goes behind those of its own class. The connection keeps room for a refused one, so the
 * small cannot starve the large. */
static bool must_queue(const struct vbl_caller *caller, size_t size)
{
    return !vbl_list_empty(&caller->replies[vbl_body_goes_apart(size)]);
}

void vbl_requests_flush(struct vbl_caller *caller)
{
    if (caller->owes_go_away && !caller->has_ended) {
        int code = vbl_wire_send(&caller->wire, &(struct vbl_head){.kind = VBL_KIND_GO_AWAY},
                                 &VBL_BODY(NULL, 0), 0);
        caller->owes_go_away = code == -EAGAIN || code == -ENOMEM;
    }
    for (size_t large = 0; large < 2; large++) {
        VBL_EACH (held, struct vbl_held_request, &caller->replies[large], node) {
            if (!send_reply(held, &held->reply, VBL_MORE))
                break;
            caller->reply_bytes -= held->reply.size;
            finish(held);
        }
    }
    if (caller->is_paused && caller->reply_bytes < caller->limit.bytes) {
        caller->is_paused = false;
        vbl_unpause(caller->wire.conn);
    }
}

void vbl_requests_abandon(struct vbl_caller *caller)
{
    caller->has_ended = true;
    VBL_EACH (held, struct vbl_held_request, &caller->unanswered, node)
        held->is_abandoned = true;
    vbl_requests_flush(caller);
}

void vbl_requests_collect(struct vbl_worker *worker)
{
    struct vbl_list answered = {&answered, &answered};
    pthread_mutex_lock(&worker->lock);
    vbl_list_append(&worker->answered, &answered);
    vbl_list_unlink(&worker->answered);
    vbl_list_init(&worker->answered);
    pthread_mutex_unlock(&worker->lock);
    for (struct vbl_held_request *held;
         (held = VBL_POP(struct vbl_held_request, &answered, mail));) {
        struct vbl_caller *caller = held->caller;
        if (must_queue(caller, held->reply.size) || !send_reply(held, &held->reply, VBL_MORE))
            queue_reply(held);
        else
            finish(held);
        vbl_caller_put(caller);
    }
}

/* Replies to one client's requests share a transfer, unless the handlers are taking long. */
static void reply_here(struct vbl_held_request *held, const struct vbl_body *body)
{
    struct vbl_caller *caller = held->caller;
    struct vbl_worker *worker = caller->worker;
    bool more =
        worker->has_more == caller && vbl_read_clock(CLOCK_MONOTONIC_COARSE) == worker->batch_at;
    if (must_queue(caller, body->size) || !send_reply(held, body, more ? VBL_MORE : 0)) {
        keep_reply(held, *body);
        queue_reply(held);
        /* Its class may have changed, for want of memory. */
        if (held->reply.size != body->size)
            vbl_requests_flush(caller);
    } else {
        finish(held);
    }
    if (!caller->wire.conn)
        vbl_caller_put(caller);
}

/* ---- Replying, from anywhere ---- */

static void reply_by_mail(struct vbl_held_request *held, const struct vbl_body *body)
{
    struct vbl_worker *worker = held->caller->worker;
    keep_reply(held, *body);
    pthread_mutex_lock(&worker->lock);
    if (worker->has_stopped) {
        forget(held);
        free(held);
        vbl_worker_put(worker);
        return;
    }
    if (vbl_list_empty(&worker->answered))
        vbl_wake(worker->loop);
    vbl_list_append(&worker->answered, &held->mail);
    pthread_mutex_unlock(&worker->lock);
}

void vbl_reply(vbl_request *request, int status, struct vbl_body body)
{
    struct vbl_held_request *held = (struct vbl_held_request *)request;
    const struct vbl_worker *worker = held->caller->worker;
    if (worker->fork_depth != vbl_fork_depth)
        return;
    held->head.status = status <= 0 && status >= -MAX_ERRNO ? status : -EIO;
    if (body.size > VBL_MAX_BODY) {
        held->head.status = -EMSGSIZE;
        body = VBL_BODY(NULL, 0);
    }
    if (!worker->has_stopped && pthread_equal(pthread_self(), worker->own_id))
        reply_here(held, &body);
    else
        reply_by_mail(held, &body);
}

bool vbl_request_abandoned(const vbl_request *request)
{
    return ((const struct vbl_held_request *)request)->is_abandoned;
}

/* ---- Arriving ---- */

/* Takes the body's buffer. */
static int serve(struct vbl_caller *caller, uint64_t id, struct vbl_body *body)
{
    struct vbl_worker *worker = caller->worker;
    struct vbl_held_request *held = VBL_POP(struct vbl_held_request, &worker->spare, node);
    worker->spare_count -= held != NULL;
    if ((!held && !(held = calloc(1, sizeof *held))) ||
        (body->size > sizeof held->small && !body->buffer &&
         vbl_body_copy(body, caller->wire.buffer_flags))) {
        free(held);
        vbl_body_free(body);
        return VBL_NO_MEMORY();
    }
    if (!body->buffer)
        body->data = memcpy(held->small, body->data, body->size);
    held->request = (vbl_request){*body, caller->remote, caller->peer_node, NULL};
    held->caller = caller;
    held->head = (struct vbl_head){VBL_KIND_REPLY, 0, (uint32_t)body->size, id};
    held->buffer = body->buffer;
    atomic_store_explicit(&held->is_abandoned, false, memory_order_relaxed);
    vbl_list_append(&caller->unanswered, &held->node);
    caller->used.requests++;
    caller->used.bytes += body->size;
    const struct vbl_server_options *options = &worker->server->options;
    options->handler(options->context, &held->request);
    return 0;
}

static void cancel(struct vbl_caller *caller, uint64_t id)
{
    VBL_EACH (held, struct vbl_held_request, &caller->unanswered, node) {
        if (held->head.id == id) {
            held->is_abandoned = true;
            return;
        }
    }
}

/* A client keeps to its credit. Only replies that it does not read can make it wait here. */
int vbl_requests_hear(struct vbl_caller *caller, struct vbl_event *event)
{
    if (event->type == VBL_LARGE) {
        if (caller->used.bytes + caller->wire.arriving_bytes > caller->limit.bytes)
            return vbl_wire_breach();
    } else if (caller->reply_bytes >= caller->limit.bytes) {
        caller->is_paused = true;
        return vbl_pause(event->conn, event);
    }
    struct vbl_head head;
    struct vbl_body body;
    int code = vbl_wire_receive(&caller->wire, event, &head, &body);
    if (code <= 0)
        return code;
    if (head.kind == VBL_KIND_CALL && vbl_credit_allows(caller->limit, caller->used, body.size))
        return serve(caller, head.id, &body);
    vbl_body_free(&body);
    if (head.kind != VBL_KIND_CANCEL)
        return vbl_wire_breach();
    cancel(caller, head.id);
    return 0;
}
