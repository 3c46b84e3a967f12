/* One connection of a server: its calls from arrival to answer, and what holds a client back. */
#include "rpc/server.h"

#include <time.h>

#define PINNED_MOST (4 * RPC_MIB) /* for a connection, each way; one message may go over */

static void schedule(struct caller *caller)
{
    vbl_rpc_schedule(caller->link.rpc, &caller->task);
}

static void cut_off(struct link *link, int code)
{
    (void)code;
    if (!link->ended)
        vbl_rpc_complain(((struct caller *)link)->server, link->conn, "cut off");
    vbl_rpc_link_end(link, false);
}

/* ---- Requests ---- */

static struct request *new_request(struct caller *caller)
{
    bool chunks = caller->link.wire == WIRE_CHUNKS;
    struct request *request = malloc(sizeof *request + (chunks ? sizeof *request->header : 0));
    if (!request)
        return NULL;
    *request = (struct request){.public = {.size = sizeof request->public,
                                           .local = &caller->local.any,
                                           .remote = &caller->remote.any},
                                .caller = caller,
                                .header = chunks ? (struct header *)(request + 1) : NULL};
    caller->unanswered++;
    return request;
}

void vbl_rpc_request_free(struct request *request)
{
    vbl_list_remove(&request->node);
    vbl_rpc_chunks_release(request);
    buffer_free(&request->message);
    free(request);
}

/* The answer has been sent, or there is none. The request lives on while a device is at it. */
static void retire(struct request *request)
{
    struct caller *caller = request->caller;
    caller->unanswered--;
    vbl_list_remove(&request->node);
    if (request->transfers)
        vbl_list_append(&caller->pushing, &request->node);
    else
        vbl_rpc_request_free(request);
}

/* On rdma://, answers with an error, or if `error` is 0 returns the credit of a one-way call. */
static void settle(struct request *request, uint32_t error)
{
    struct link *link = &request->caller->link;
    if (!request->header || link->ended || request->settled ||
        (!error && request->header->credits != ONE_WAY_CREDITS))
        return;
    request->settled = true;
    if (vbl_rpc_chunks_decline(request, error))
        cut_off(link, 0);
}

static void decline(struct request *request, uint32_t error)
{
    if (error)
        vbl_rpc_complain(request->caller->server, request->caller->link.conn,
                         "refused a call from");
    settle(request, error);
    retire(request);
}

static void hold(struct request *request)
{
    vbl_list_move(&request->caller->held, &request->node);
    request->caller->held_count++;
}

static void take_back(struct request *request)
{
    struct caller *caller = request->caller;
    if (caller->server->current == request)
        caller->server->current = NULL;
    vbl_list_remove(&request->node);
    caller->held_count--;
    if (!vbl_list_empty(&caller->queued) || caller->hung_up || caller->link.ended)
        schedule(caller);
}

void vbl_rpc_shelve(struct request *request)
{
    take_back(request);
    request->caller->unanswered--;
    request->arguments = NULL;
    settle(request, 0);
}

void vbl_rpc_unshelve(struct request *request)
{
    request->caller->unanswered++;
    hold(request);
}

void vbl_rpc_drop(struct vbl_rpc_request *request)
{
    if (is_inherited(((struct request *)request)->caller->link.rpc))
        return;
    take_back((struct request *)request);
    decline((struct request *)request, 0);
}

/* ---- Replies ---- */

static int encode(struct request *request, struct rpc_msg *reply, SVCAUTH *auth)
{
    const struct vbl_rpc_request *call = &request->public;
    const struct settings *settings = &request->caller->server->settings;
    struct encoder encoder;
    vbl_rpc_encoder_init(&encoder, &request->caller->link.rpc->outgoing,
                         settings->options.max_message);
    struct rpc_msg head = *reply;
    head.rm_xid = call->xid;
    head.rm_direction = REPLY;
    bool success = head.rm_reply.rp_stat == MSG_ACCEPTED && head.acpted_rply.ar_stat == SUCCESS;
    if (success)
        head.acpted_rply.ar_results.proc = vbl_rpc_nothing;
    bool encoded = xdr_replymsg(&encoder.xdr, &head);
    if (encoded && success) {
        void *results = reply->acpted_rply.ar_results.where;
        xdrproc_t code =
            vbl_rpc_encoder_body(&encoder, reply->acpted_rply.ar_results.proc, results);
        if (request->header && request->header->write_count)
            encoder.mark = result_item(
                vbl_rpc_binding_of(settings, call->program, call->version, call->procedure),
                results);
        encoded = auth ? SVCAUTH_WRAP(auth, &encoder.xdr, code, (char *)&encoder)
                       : code(&encoder.xdr, &encoder);
    }
    request->item = encoder.item;
    return vbl_rpc_encoder_end(&encoder, encoded, "results");
}

static int encode_failure(struct request *request)
{
    vbl_rpc_complain(request->caller->server, request->caller->link.conn, "failed a call from");
    return encode(request, &(struct rpc_msg){.acpted_rply.ar_stat = SYSTEM_ERR}, NULL);
}

/* Replies to a burst of calls share a transfer, unless the program is slow about them. */
static int send_flags(struct caller *caller)
{
    if (!caller->link.more)
        return 0;
    struct timespec tick;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &tick);
    long before = caller->flushed_at;
    caller->flushed_at = tick.tv_nsec ^ tick.tv_sec;
    return caller->flushed_at == before ? VBL_MORE : 0;
}

static int push(struct request *request)
{
    int code = vbl_rpc_chunks_push(request);
    /* Locked memory comes free as other transfers end. */
    if (code == -ENOMEM && request->caller->pins)
        return -EAGAIN;
    if (code == -ENOMEM && !encode_failure(request)) {
        buffer_free(&request->message);
        request->message = take_outgoing(request->caller->link.rpc);
        code = vbl_rpc_chunks_push(request);
    }
    return code;
}

/* Unless it returns -EAGAIN, the request is over. */
static int deliver(struct request *request, const struct buffer *reply)
{
    struct link *link = &request->caller->link;
    int code = link->ended       ? vbl_fail(-EPIPE, "the client has gone")
               : request->header ? push(request)
                                 : vbl_rpc_link_send(link, reply, send_flags(request->caller));
    if (code == -EAGAIN)
        return code;
    if (code == -EMSGSIZE && request->header) {
        decline(request, ERR_CHUNK);
        return code;
    }
    /* The client's own limit is lower than ours. */
    if (code == -EMSGSIZE && !encode_failure(request)) {
        int again = vbl_rpc_link_send(link, &link->rpc->outgoing, 0);
        if (again)
            cut_off(link, again);
    } else if (code && (code != -EPIPE || request->header)) {
        cut_off(link, code);
    }
    retire(request);
    return code;
}

static int answer(struct request *request, struct rpc_msg *reply, SVCAUTH *auth)
{
    struct caller *caller = request->caller;
    vbl_rpc *rpc = caller->link.rpc;
    take_back(request);
    if (request->settled) {
        retire(request);
        return 0;
    }
    int unencoded = encode(request, reply, auth);
    if (unencoded && encode_failure(request)) {
        decline(request, 0);
        return unencoded;
    }
    if (request->header)
        request->message = take_outgoing(rpc);
    int code = vbl_list_empty(&caller->unsent) ? deliver(request, &rpc->outgoing) : -EAGAIN;
    if (code != -EAGAIN)
        return unencoded ? unencoded : code;
    if (!request->header)
        request->message = take_outgoing(rpc);
    vbl_list_append(&caller->unsent, &request->node);
    return unencoded;
}

int vbl_rpc_answer(struct request *request, struct rpc_msg *reply, SVCAUTH *auth)
{
    struct vbl_saved_error before;
    vbl_save_error(&before);
    int code = vbl_rpc_check_process(request->caller->link.rpc);
    if (!code && !(code = answer(request, reply, auth)))
        vbl_restore_error(&before);
    return code;
}

void vbl_rpc_refuse(struct vbl_rpc_request *request, enum accept_stat why)
{
    vbl_rpc_answer((struct request *)request, &(struct rpc_msg){.acpted_rply.ar_stat = why}, NULL);
}

static void reject(struct request *request, struct rejected_reply why)
{
    struct rpc_msg reply = {.rm_reply = {.rp_stat = MSG_DENIED, .rp_rjct = why}};
    vbl_rpc_answer(request, &reply, NULL);
}

void vbl_rpc_deny(struct vbl_rpc_request *request, enum auth_stat why)
{
    reject((struct request *)request,
           (struct rejected_reply){.rj_stat = AUTH_ERROR, .rj_why = why});
}

/* ---- Calls ---- */

static void dispatch(struct request *request, struct bytes message)
{
    vbl_rpc_server *server = request->caller->server;
    if (request->header && word_at(message.data, 0) != request->header->xid) {
        vbl_fail(-EPROTO, "its xid differs from its header's");
        decline(request, ERR_CHUNK);
        return;
    }
    if (message.size < 12 || word_at(message.data, 1) != CALL) {
        decline(request, 0);
        return;
    }
    hold(request);
    request->public.xid = word_at(message.data, 0);
    char credential[MAX_AUTH_BYTES], verifier[MAX_AUTH_BYTES];
    struct rpc_msg call = {.rm_call = {.cb_cred.oa_base = credential, .cb_verf.oa_base = verifier}};
    XDR xdr;
    xdrmem_create(&xdr, (char *)message.data, (u_int)message.size, XDR_DECODE);
    if (word_at(message.data, 2) != RPC_MSG_VERSION) {
        reject(request, (struct rejected_reply){.rj_stat = RPC_MISMATCH,
                                                .rj_vers = {RPC_MSG_VERSION, RPC_MSG_VERSION}});
    } else if (!xdr_callmsg(&xdr, &call)) {
        vbl_rpc_deny(&request->public, AUTH_BADCRED);
    } else {
        request->public.program = call.rm_call.cb_prog;
        request->public.version = call.rm_call.cb_vers;
        request->public.procedure = call.rm_call.cb_proc;
        request->arguments = &xdr;
        request->call = message;
        server->info.calls++;
        server->current = request;
        vbl_restore_error(&server->rpc->error);
        server->serve(request, &call);
        vbl_save_error(&server->rpc->error);
        if (server->current) {
            server->current->arguments = NULL;
            server->current->public.sys = NULL;
        }
        server->current = NULL;
    }
}

static bool may_dispatch(const struct caller *caller)
{
    return vbl_list_empty(&caller->unsent) && caller->pushed < PINNED_MOST &&
           caller->held_count < caller->server->settings.options.credits &&
           !is_inherited(caller->link.rpc);
}

static void hear_message(struct link *link, struct bytes message)
{
    struct caller *caller = (struct caller *)link;
    vbl_rpc_server *server = caller->server;
    if (caller->dismissed)
        return;
    struct request *request = new_request(caller);
    if (!request) {
        cut_off(link, no_memory());
        return;
    }
    server->info.most_in_flight = MAX(server->info.most_in_flight, caller->unanswered);
    int verdict = request->header ? vbl_rpc_chunks_admit(request, &message) : 1;
    /* Linux reuses the credit of a call that a signal interrupted, so there is some slack. */
    if (request->header && caller->unanswered > 2 * server->settings.options.credits) {
        cut_off(link, vbl_fail(-EPROTO, "it has twice as many calls open as it has credits"));
        retire(request);
    } else if (verdict < 0) {
        decline(request, (uint32_t)-verdict);
    } else if (!verdict) {
        retire(request);
    } else if (!request->to_pull && vbl_list_empty(&caller->queued) && may_dispatch(caller)) {
        dispatch(request, message);
    } else if (vbl_rpc_append(&request->message, message.data, message.size)) {
        vbl_list_append(&caller->queued, &request->node);
        /* On rdma:// the credits hold the client back. */
        if (!request->header)
            vbl_rpc_link_pause(link);
        schedule(caller);
    } else {
        cut_off(link, no_memory());
        retire(request);
    }
}

static void start_pulls(struct caller *caller)
{
    VBL_EACH (request, struct request, &caller->queued, node) {
        if (!request->to_pull || caller->link.ended)
            continue;
        if (caller->pulled && caller->pulled + request->to_pull > PINNED_MOST)
            return;
        int code = vbl_rpc_chunks_pull(request);
        if (code == -ENOMEM && request->to_pull && caller->pins)
            return;
        if (code || !request->transfers)
            schedule(caller); /* no VBL_DONE will */
        if (code == -ENOMEM && request->to_pull) {
            vbl_rpc_complain(caller->server, caller->link.conn, "failed a call from");
            buffer_free(&request->message);
            hold(request);
            vbl_rpc_refuse(&request->public, SYSTEM_ERR);
        } else if (code == -EINVAL && !request->transfers) {
            decline(request, ERR_CHUNK); /* it has allowed us no reads */
        } else if (code) {
            cut_off(&caller->link, code);
        }
    }
}

static void dispatch_queued(struct caller *caller)
{
    struct request *request;
    while (may_dispatch(caller) && (request = VBL_POP(struct request, &caller->queued, node))) {
        /* After an end, a call that is still pinned may have only some of its bytes. */
        bool unwanted =
            caller->dismissed || (caller->link.ended && (request->to_pull || request->pin));
        if (request->transfers || (request->to_pull && !unwanted)) {
            vbl_list_append(caller->queued.next, &request->node);
            return;
        }
        if (unwanted) {
            retire(request);
            continue;
        }
        vbl_rpc_chunks_release(request);
        struct buffer message = request->message;
        request->message = (struct buffer){0};
        caller->link.more = !vbl_list_empty(&caller->queued);
        dispatch(request, (struct bytes){message.bytes, message.size});
        caller->link.more = false;
        buffer_free(&message);
    }
}

/* ---- Connections ---- */

void vbl_rpc_caller_free(struct caller *caller)
{
    struct vbl_list *lists[] = {&caller->queued, &caller->held, &caller->unsent, &caller->pushing};
    for (size_t i = 0; i < sizeof lists / sizeof(struct vbl_list *); i++)
        for (struct request *request; (request = VBL_POP(struct request, lists[i], node));)
            vbl_rpc_request_free(request);
    if (caller->server->forget)
        caller->server->forget(caller);
    if (!--caller->server->caller_count)
        vbl_deadlines_add(&caller->link.rpc->deadlines, caller->server->abort_at);
    vbl_list_remove(&caller->task.node);
    vbl_list_remove(&caller->node);
    free(caller);
}

static void run(struct task *task)
{
    struct caller *caller = CONTAINER_OF(task, struct caller, task);
    struct link *link = &caller->link;
    VBL_EACH (request, struct request, &caller->unsent, node) {
        if (deliver(request, &request->message) == -EAGAIN)
            break;
    }
    dispatch_queued(caller);
    if (is_inherited(link->rpc))
        return;
    start_pulls(caller);
    if (!link->ended && vbl_list_empty(&caller->queued))
        vbl_unpause(link->conn);

    bool over = caller->dismissed ? vbl_list_empty(&caller->unsent)
                                  : caller->hung_up && !caller->unanswered;
    /* A native client acknowledges a close only from inside a call. */
    if (over && !link->ended)
        vbl_rpc_link_end(link, link->wire != WIRE_NATIVE || vbl_queued(link->conn));
    if (!link->conn && !caller->unanswered)
        vbl_rpc_caller_free(caller);
}

void vbl_rpc_dismiss(struct caller *caller)
{
    caller->dismissed = true;
    schedule(caller);
}

static void hear_done(struct caller *caller, struct request *request, int status)
{
    if (status)
        vbl_rpc_link_end(&caller->link, false);
    if (--request->transfers)
        return;
    if (request->charged == &caller->pushed)
        vbl_rpc_request_free(request);
    else if (!caller->link.ended)
        vbl_rpc_chunks_unpin(request);
    schedule(caller);
}

static void hear_event(struct link *link, const struct vbl_event *event)
{
    struct caller *caller = (struct caller *)link;
    caller->hung_up |= event->type == VBL_EOF;
    if (event->type == VBL_DONE)
        hear_done(caller, (struct request *)event->data, event->status);
    else if (event->type == VBL_EOF || event->type == VBL_WRITABLE || event->type == VBL_CLOSED)
        schedule(caller);
}

int vbl_rpc_caller_open(vbl_rpc_server *server, const struct vbl_event *request)
{
    static const struct link_ops ops = {hear_message, cut_off, hear_event};
    const struct settings *settings = &server->settings;
    struct caller *caller = calloc(1, sizeof *caller);
    if (!caller)
        return no_memory();
    server->info.connections++;
    /* The batch may be a copy, which vbl_set_user does not reach. But a request that can be
     * accepted has no later event in it. */
    int code = vbl_accept(request->conn, settings->greeting,
                          settings->wire == WIRE_CHUNKS ? sizeof settings->greeting : 0);
    if (code) {
        free(caller);
        return code;
    }
    vbl_set_user(request->conn, &caller->link.owner);
    vbl_rpc_link_open(&caller->link, server->rpc, request->conn, settings, &ops);
    caller->server = server;
    caller->task.run = run;
    vbl_list_init(&caller->queued);
    vbl_list_init(&caller->held);
    vbl_list_init(&caller->unsent);
    vbl_list_init(&caller->pushing);
    vbl_list_append(&server->callers, &caller->node);
    server->caller_count++;

    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(request->conn, &info);
    vbl_rpc_endpoint_read(&caller->local, info.local);
    vbl_rpc_endpoint_read(&caller->remote, info.remote);
    caller->link.sizes = vbl_rpc_greeting_read(our_sizes(settings), request->data, request->size);
    return 0;
}
