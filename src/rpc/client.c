#include "rpc/client.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/random.h>

#define USUAL_TIMEOUT_MS 25000 /* rpcgen's */
#define LEAVE_FROM RPC_KIB     /* a shorter item is cheaper to copy than to pin */

/* ---- The end of a call ---- */

static void free_call(struct call *call)
{
    if (call->message.bytes)
        buffer_free(&call->message);
    free(call);
}

/* Later calls go on a new connection, and this one ends with its last call. */
static void retire(struct channel *channel)
{
    vbl_rpc_client *client = channel->client;
    if (client->channel == channel)
        client->channel = NULL;
    vbl_rpc_schedule(client->rpc, &client->task);
}

/* Returns whether the call held a credit until now. */
static bool free_credit(struct call *call)
{
    bool held = vbl_listed(&call->bucket);
    vbl_list_remove(&call->bucket);
    call->channel->in_flight -= held;
    return held;
}

static void finish(vbl_rpc_client *client, struct call *call, struct rpc_err outcome, bool answered)
{
    struct channel *channel = call->channel;
    vbl_list_remove(&call->node);
    if (channel && answered && call->number >= channel->one_way)
        channel->one_way = channel->batched = 0;
    if (channel) {
        answered |= !free_credit(call);
        channel->calls--;
    }
    if (channel && channel->link.wire == WIRE_CHUNKS) {
        vbl_rpc_offer_withdraw(channel, &call->offer);
        /* Its credit is gone, and the server may yet use its chunks. */
        if (!answered || channel != client->channel)
            retire(channel);
    }
    if (!vbl_list_empty(&client->waiting))
        vbl_rpc_schedule(client->rpc, &client->task);
    struct vbl_rpc_call given = call->given;
    free_call(call);
    if (!given.done)
        return;
    if (outcome.re_status == RPC_SUCCESS)
        vbl_restore_error(&client->rpc->error);
    given.done(given.context, &outcome);
    vbl_save_error(&client->rpc->error);
}

static struct rpc_err failure(enum clnt_stat status, int code)
{
    return (struct rpc_err){.re_status = status, .re_errno = -code};
}

/* Marks as failing the calls that are on `channel`, if that is given, and are due by `now`. */
static void doom(vbl_rpc_client *client, struct vbl_list *calls, const struct channel *channel,
                 uint64_t now)
{
    VBL_EACH (call, struct call, calls, node) {
        if ((!channel || call->channel == channel) && call->deadline <= now)
            vbl_list_move(&client->failing, &call->node);
    }
}

/* If a callback closes the client, the close ends the rest. */
static void finish_failing(vbl_rpc_client *client, struct rpc_err outcome, const char *why)
{
    for (struct call *call; (call = VBL_POP(struct call, &client->failing, node));) {
        struct rpc_err own = outcome;
        if (own.re_status == RPC_CANTRECV && !call->channel)
            own.re_status = RPC_CANTSEND;
        vbl_fail(-EIO, "%s", why);
        finish(client, call, own, false);
    }
}

static uint64_t first_deadline(struct vbl_list *calls)
{
    uint64_t first = VBL_NO_DEADLINE;
    VBL_EACH (call, struct call, calls, node)
        first = MIN(first, call->deadline);
    return first;
}

static uint64_t expire(struct member *member, uint64_t now)
{
    vbl_rpc_client *client = CONTAINER_OF(member, vbl_rpc_client, member);
    doom(client, &client->sent, NULL, now);
    doom(client, &client->waiting, NULL, now);
    finish_failing(client, failure(RPC_TIMEDOUT, 0), "no reply came in time");
    return MIN(first_deadline(&client->sent), first_deadline(&client->waiting));
}

/* ---- Replies ---- */

static struct call *find(struct channel *channel, uint32_t xid)
{
    VBL_EACH (call, struct call, &channel->client->buckets[xid % BUCKETS], bucket) {
        if (call->xid == xid && call->channel == channel)
            return call;
    }
    return NULL;
}

static bool decode_with_item(const struct call *call, XDR *xdr, struct bytes placed)
{
    struct decoder decoder = {.code = call->given.decode,
                              .results = call->given.results,
                              .binding = call->binding,
                              .buffer = call->item_buffer,
                              .buffer_size = call->item_bound,
                              .placed = placed};
    return AUTH_UNWRAP(call->given.auth, xdr, (xdrproc_t)vbl_rpc_decode_results, (char *)&decoder);
}

static struct rpc_err decode(struct call *call, struct bytes message, struct bytes placed)
{
    const struct vbl_rpc_call *given = &call->given;
    XDR xdr;
    char verifier[MAX_AUTH_BYTES];
    struct rpc_msg reply = {
        .acpted_rply = {.ar_verf.oa_base = verifier, .ar_results.proc = vbl_rpc_nothing}};
    struct rpc_err outcome = {.re_status = RPC_CANTDECODERES};
    xdrmem_create(&xdr, (char *)message.data, (u_int)message.size, XDR_DECODE);
    if (!xdr_replymsg(&xdr, &reply) || reply.rm_xid != call->xid || reply.rm_direction != REPLY)
        return outcome;
    _seterr_reply(&reply, &outcome);
    if (outcome.re_status != RPC_SUCCESS)
        return outcome;
    if (!AUTH_VALIDATE(given->auth, &reply.acpted_rply.ar_verf))
        return (struct rpc_err){.re_status = RPC_AUTHERROR, .re_why = AUTH_INVALIDRESP};
    if (placed.size || call->item_buffer
            ? !decode_with_item(call, &xdr, placed)
            : !AUTH_UNWRAP(given->auth, &xdr, given->decode, given->results))
        outcome.re_status = RPC_CANTDECODERES;
    return outcome;
}

static void take_reply(vbl_rpc_client *client, struct call *call, struct bytes message,
                       struct bytes placed)
{
    struct rpc_err outcome = {0};
    if (call->given.done)
        outcome = decode(call, message, placed);
    if (outcome.re_status == RPC_PROGVERSMISMATCH)
        vbl_fail(-EPROTONOSUPPORT, "the server has only versions %u to %u of the program",
                 outcome.re_vers.low, outcome.re_vers.high);
    else if (outcome.re_status != RPC_SUCCESS)
        vbl_fail(-EPROTO, "%s", clnt_sperrno(outcome.re_status));
    finish(client, call, outcome, true);
}

static void take_error(vbl_rpc_client *client, struct call *call, uint32_t error)
{
    client->info.transport_errors++;
    int code =
        error == ERR_VERS
            ? vbl_fail(-EPROTONOSUPPORT, "the server does not speak RPC-over-RDMA version 1")
            : vbl_fail(-EMSGSIZE, "the server cannot use the call's chunks: the results may be "
                                  "over max_results or the locked memory left, or the arguments "
                                  "over its own limit");
    finish(client, call, failure(RPC_CANTRECV, code), true);
}

static bool is_call(struct bytes message)
{
    return message.size >= 8 && word_at(message.data, 1) == CALL;
}

static void hear_header(struct channel *channel, struct bytes message)
{
    vbl_rpc_client *client = channel->client;
    struct header header;
    int size = vbl_rpc_header_read(&header, message.data, message.size);
    struct call *call = size > 0 ? find(channel, header.xid) : NULL;
    if (!call)
        return;
    struct bytes body = {message.data + size, message.size - (size_t)size}, placed = {0};
    if (header.type == RDMA_MSG && is_call(body))
        return;
    channel->credits = (int)MAX(MIN(header.credits, (uint32_t)client->settings.options.credits), 1);
    if (header.type == RDMA_ERROR) {
        take_error(client, call, header.error);
    } else if (header.type == RDMA_NOMSG && size == HEADER_LEAST) {
        /* The program will not answer: the credit is back, and the call waits for its timeout. */
        vbl_rpc_offer_withdraw(channel, &call->offer);
        free_credit(call);
        vbl_rpc_schedule(client->rpc, &client->task);
        if (!call->given.done)
            finish(client, call, failure(RPC_SUCCESS, 0), true);
    } else if (vbl_rpc_offer_collect(call, &header, &body, &placed)) {
        take_reply(client, call, body, placed);
    } else {
        vbl_fail(-EPROTO, "the reply's chunks are not those that the call offered");
        finish(client, call, failure(RPC_CANTDECODERES, 0), false);
    }
}

static void hear_message(struct link *link, struct bytes message)
{
    struct channel *channel = (struct channel *)link;
    struct call *call;
    if (link->wire == WIRE_CHUNKS)
        hear_header(channel, message);
    else if (message.size >= 4 && !is_call(message) &&
             (call = find(channel, word_at(message.data, 0))))
        take_reply(channel->client, call, message, (struct bytes){0});
}

/* ---- Connections ---- */

static void let_go(struct channel *channel)
{
    struct link *link = &channel->link;
    /* An orderly close would wait for a server that may be stuck, which is worth it only for calls
     * whose delivery nothing else confirms. On tcp:// it does not wait. */
    vbl_rpc_link_end(link, channel->one_way || (link->wire == WIRE_RECORDS && link->conn &&
                                                channel->up && !vbl_queued(link->conn)));
    vbl_list_remove(&channel->node);
    vbl_rpc_landings_free(channel);
    if (channel->client->channel == channel)
        channel->client->channel = NULL;
}

static void note_failure(vbl_rpc_client *client, int code)
{
    client->info.status = code;
    (void)snprintf(client->why, sizeof client->why, "%s", vbl_last_error());
}

/* `orderly`: the server hung up, which a TCP socket with unread bytes cannot do. */
static bool may_lose_calls(const struct channel *channel, const vbl_conn *conn, bool orderly)
{
    if (!channel->one_way)
        return false;
    if (channel->link.wire == WIRE_CHUNKS)
        return true;
    /* A batch may have left only after the server did. */
    return vbl_queued(conn) ||
           (channel->link.wire == WIRE_RECORDS && (!orderly || channel->batched));
}

/* Calls that never left may take one new connection, unless they would vouch for lost ones. */
static void doom_waiting(vbl_rpc_client *client, bool all)
{
    VBL_EACH (call, struct call, &client->waiting, node) {
        if (all || !call->may_redial)
            vbl_list_move(&client->failing, &call->node);
        call->may_redial = false;
    }
    vbl_rpc_schedule(client->rpc, &client->task);
}

/* vbl_last_error() has the reason. */
static void lose(struct channel *channel, int code, bool loses_calls)
{
    vbl_rpc_client *client = channel->client;
    doom(client, &client->sent, channel, VBL_NO_DEADLINE);
    if (channel == client->channel)
        doom_waiting(client, loses_calls);
    VBL_EACH (call, struct call, &client->failing, node)
        loses_calls |= !call->given.done;
    client->lost_calls |= loses_calls;
    note_failure(client, code);
    channel->one_way = 0;
    let_go(channel);
    finish_failing(client, failure(RPC_CANTRECV, code), client->why);
}

static void hear_nonsense(struct link *link, int code)
{
    struct channel *channel = (struct channel *)link;
    lose(channel, code, channel->one_way);
}

static int dial(vbl_rpc_client *client, bool may_reserve);

/* Returns whether it failed for its reserved port, and another dial has taken its place. */
static bool dial_from_any_port(struct channel *channel, int status)
{
    vbl_rpc_client *client = channel->client;
    if (!channel->reserved || channel->up ||
        (status != -EPERM && status != -EADDRINUSE && status != -EADDRNOTAVAIL))
        return false;
    client->unprivileged = status == -EPERM;
    if (dial(client, false))
        return false;
    let_go(channel);
    return true;
}

static void hear_news(struct channel *channel, const struct vbl_event *event)
{
    vbl_rpc_client *client = channel->client;
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(event->conn, &info);
    channel->resuming = info.resuming;
    if (event->type == VBL_CONNECTED) {
        channel->up = true;
        channel->link.sizes =
            vbl_rpc_greeting_read(our_sizes(&client->settings), event->data, event->size);
        client->info.connections++;
    }
    if (event->type != VBL_EOF && event->type != VBL_CLOSED) {
        vbl_rpc_schedule(client->rpc, &client->task);
    } else if (!dial_from_any_port(channel, event->status)) {
        int code = vbl_fail(event->status ? event->status : -ECONNRESET, "%s",
                            *info.error ? info.error : "the server closed the connection");
        lose(channel, code, may_lose_calls(channel, event->conn, event->type == VBL_EOF));
    }
}

static void hear_event(struct link *link, const struct vbl_event *event)
{
    struct channel *channel = (struct channel *)link;
    if (vbl_listed(&channel->node))
        hear_news(channel, event);
    if (event->type == VBL_CLOSED)
        free(channel);
}

/* As libtirpc does, it takes a reserved port if it can: NFS exports want one by default. */
static int dial(vbl_rpc_client *client, bool may_reserve)
{
    static const struct link_ops ops = {hear_message, hear_nonsense, hear_event};
    struct settings *settings = &client->settings;
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return no_memory();
    struct vbl_options options = settings->core;
    channel->reserved = may_reserve && settings->wire != WIRE_NATIVE && !options.privileged_port &&
                        !client->unprivileged;
    options.owner = client->rpc;
    options.user = &channel->link.owner;
    options.privileged_port |= channel->reserved;
    vbl_conn *conn;
    int code =
        vbl_rpc_error_out(vbl_dial(client->rpc->loop, settings->core_address, &options, &conn));
    if (code) {
        free(channel);
        return code;
    }
    vbl_rpc_link_open(&channel->link, client->rpc, conn, settings, &ops);
    channel->client = client;
    channel->credits = settings->wire == WIRE_CHUNKS ? 1 : INT_MAX;
    vbl_list_init(&channel->landings);
    vbl_list_append(&client->channels, &channel->node);
    client->channel = channel;
    return 0;
}

/* ---- Sending ---- */

/* Takes a call that is in no list. -EAGAIN if it must wait. On success it may be gone. */
static int transmit(vbl_rpc_client *client, struct call *call, const struct buffer *message)
{
    struct channel *channel = client->channel;
    if (!channel->up || channel->resuming || channel->in_flight >= channel->credits)
        return -EAGAIN;
    bool chunks = channel->link.wire == WIRE_CHUNKS;
    int code = chunks ? vbl_rpc_offer_send(channel, call)
                      : vbl_rpc_link_send(&channel->link, message, call->given.flags);
    /* The reason for -EPIPE is on its way. */
    if (code)
        return code == -EPIPE ? -EAGAIN : code;
    call->number = ++client->info.calls;
    if (!call->given.done)
        channel->one_way = call->number;
    if (!call->given.done && call->given.flags)
        channel->batched = call->number;
    if (!call->given.done && !chunks) {
        free_call(call);
        return 0;
    }
    if (call->message.bytes && !call->offer.message_pin)
        buffer_free(&call->message);
    call->channel = channel;
    vbl_list_append(&client->sent, &call->node);
    vbl_list_append(&client->buckets[call->xid % BUCKETS], &call->bucket);
    channel->calls++;
    channel->in_flight++;
    client->info.most_in_flight = MAX(client->info.most_in_flight, channel->in_flight);
    return 0;
}

static void send_waiting(vbl_rpc_client *client)
{
    for (struct call *call; (call = VBL_POP(struct call, &client->waiting, node));) {
        int code = client->channel ? 0 : dial(client, true);
        if (!code && (code = transmit(client, call, &call->message)) == -EAGAIN) {
            vbl_list_append(client->waiting.next, &call->node);
            return;
        }
        if (code) {
            note_failure(client, code);
            client->lost_calls |= !call->given.done;
            finish(client, call, failure(RPC_CANTSEND, code), false);
        }
    }
}

static int encode(vbl_rpc_client *client, struct call *call)
{
    struct vbl_rpc_call *given = &call->given;
    struct encoder encoder;
    vbl_rpc_encoder_init(&encoder, &client->rpc->outgoing, client->settings.options.max_message);
    /* Without `done`, the program cannot know when the item is its own again. */
    if (client->settings.wire == WIRE_CHUNKS && given->done) {
        encoder.mark = argument_item(call->binding, given->arguments);
        encoder.leave_from = LEAVE_FROM;
    }
    XDR *xdr = &encoder.xdr;
    struct rpc_msg head = {.rm_xid = call->xid,
                           .rm_call = {.cb_prog = client->program, .cb_vers = client->version}};
    bool encoded =
        xdr_callhdr(xdr, &head) && xdr_rpcproc(xdr, &given->procedure) &&
        AUTH_MARSHALL(given->auth, xdr) &&
        AUTH_WRAP(given->auth, xdr, vbl_rpc_encoder_body(&encoder, given->encode, given->arguments),
                  (char *)&encoder);
    call->item = encoder.item;
    call->wrapped = encoder.wrapped;
    return vbl_rpc_encoder_end(&encoder, encoded, "arguments");
}

static void bound_result(const vbl_rpc_client *client, struct call *call)
{
    const struct vbl_rpc_binding *binding = call->binding;
    void *arguments = call->given.arguments;
    char **result = result_item(binding, call->given.results);
    const u_int *count = (u_int *)marked(arguments, binding->result_count);
    if (!call->given.results || !(binding->result || binding->find_result))
        return;
    if (count || (arguments && binding->count_result)) {
        call->item_bound = count ? *count : binding->count_result(arguments);
        call->item_buffer = result ? *result : NULL;
    } else {
        call->item_bound =
            binding->max_item ? binding->max_item : client->settings.options.max_results;
    }
}

static bool awaits_reply(struct vbl_list *calls, const AUTH *auth)
{
    VBL_EACH (call, struct call, calls, node)
        if (call->given.auth == auth && call->given.done)
            return true;
    return false;
}

static int prepare(vbl_rpc_client *client, struct call *call, const struct vbl_rpc_call *theirs)
{
    struct vbl_rpc_call *given = &call->given;
    if (vbl_sized_in(given, sizeof *given, theirs))
        return -EINVAL;
    if (!theirs || (given->flags & ~VBL_MORE) || given->timeout_ms < VBL_OFF)
        return vbl_fail(-EINVAL, "a call takes no flag but VBL_MORE, and no negative timeout");
    if (client->closed)
        return vbl_fail(-EPIPE, "the client has been closed");
    given->auth = given->auth ? given->auth : client->no_auth;
    /* libtirpc checks a reply against the sequence number of the context's latest call. */
    if (given->auth->ah_cred.oa_flavor == RPCSEC_GSS &&
        (awaits_reply(&client->sent, given->auth) || awaits_reply(&client->waiting, given->auth)))
        return vbl_fail(-EBUSY, "an RPCSEC_GSS context takes one call at a time (wait for the "
                                "last, or make a context for each call in flight)");
    given->decode = given->decode && given->done ? given->decode : vbl_rpc_nothing;
    call->xid = ++client->xid;
    call->binding =
        vbl_rpc_binding_of(&client->settings, client->program, client->version, given->procedure);
    bound_result(client, call);
    call->deadline = VBL_NO_DEADLINE;
    if (given->done && given->timeout_ms != VBL_OFF)
        call->deadline =
            vbl_now() +
            (uint64_t)(given->timeout_ms ? given->timeout_ms : USUAL_TIMEOUT_MS) * VBL_NS_PER_MS;
    vbl_deadlines_add(&client->rpc->deadlines, call->deadline);
    return encode(client, call);
}

static int start(vbl_rpc_client *client, const struct vbl_rpc_call *call)
{
    struct call *made = malloc(sizeof *made);
    if (!made)
        return no_memory();
    *made = (struct call){0};
    int code = prepare(client, made, call);
    if (!code && !client->channel)
        code = dial(client, true);
    made->may_redial = !code && client->channel->up;
    if (!code && client->settings.wire == WIRE_CHUNKS)
        made->message = take_outgoing(client->rpc);
    if (!code)
        code = vbl_list_empty(&client->waiting) ? transmit(client, made, &client->rpc->outgoing)
                                                : -EAGAIN;
    if (code == -EAGAIN) {
        if (!made->message.bytes)
            made->message = take_outgoing(client->rpc);
        vbl_list_append(&client->waiting, &made->node);
        return 0;
    }
    if (code)
        free_call(made);
    return code;
}

int vbl_rpc_start(vbl_rpc_client *client, const struct vbl_rpc_call *call)
{
    struct vbl_saved_error before;
    vbl_save_error(&before);
    int code = vbl_rpc_check_process(client->rpc);
    if (!code && !(code = start(client, call)))
        vbl_restore_error(&before);
    return code;
}

void vbl_rpc_newest_set_deadline(vbl_rpc_client *client, uint64_t deadline)
{
    struct vbl_list *calls = vbl_list_empty(&client->waiting) ? &client->sent : &client->waiting;
    CONTAINER_OF(calls->prev, struct call, node)->deadline = deadline;
    vbl_deadlines_add(&client->rpc->deadlines, deadline);
}

bool vbl_rpc_newest_withdraw(vbl_rpc_client *client)
{
    if (vbl_list_empty(&client->waiting))
        return false;
    struct call *call = CONTAINER_OF(client->waiting.prev, struct call, node);
    vbl_list_remove(&call->node);
    free_call(call);
    return true;
}

/* ---- The client ---- */

static void destroy(struct member *member)
{
    vbl_rpc_client *client = CONTAINER_OF(member, vbl_rpc_client, member);
    vbl_list_remove(&member->node);
    vbl_rpc_settings_free(&client->settings);
    free(client);
}

static void run(struct task *task)
{
    vbl_rpc_client *client = CONTAINER_OF(task, vbl_rpc_client, task);
    VBL_EACH (channel, struct channel, &client->channels, node) {
        if (channel != client->channel && !channel->calls)
            let_go(channel);
    }
    if (client->closed)
        destroy(&client->member);
    else
        send_waiting(client);
}

void vbl_rpc_client_close(vbl_rpc_client *client)
{
    if (!client || client->closed || is_inherited(client->rpc))
        return;
    client->closed = true;
    doom(client, &client->sent, NULL, VBL_NO_DEADLINE);
    doom(client, &client->waiting, NULL, VBL_NO_DEADLINE);
    VBL_EACH (channel, struct channel, &client->channels, node)
        let_go(channel);
    finish_failing(client, failure(RPC_INTR, 0), "the client was closed");
    vbl_rpc_schedule(client->rpc, &client->task);
}

static void close_member(struct member *member)
{
    vbl_rpc_client_close(CONTAINER_OF(member, vbl_rpc_client, member));
}

/* The process has one, which libtirpc leaks if two threads ask for it first. */
static AUTH *no_auth(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static AUTH *_Atomic made;
    if (!made) {
        pthread_mutex_lock(&lock);
        made = authnone_create();
        pthread_mutex_unlock(&lock);
    }
    return made;
}

int vbl_rpc_dial(vbl_rpc *rpc, const char *address, rpcprog_t program, rpcvers_t version,
                 const struct vbl_rpc_options *options, vbl_rpc_client **client)
{
    vbl_rpc_client *made = malloc(sizeof *made);
    if (!made)
        return no_memory();
    *made =
        (vbl_rpc_client){.member = {.close = close_member, .expire = expire, .destroy = destroy},
                         .task.run = run,
                         .rpc = rpc,
                         .program = program,
                         .version = version,
                         .no_auth = no_auth()};
    vbl_list_init(&made->channels);
    vbl_list_init(&made->waiting);
    vbl_list_init(&made->sent);
    vbl_list_init(&made->failing);
    for (size_t i = 0; i < BUCKETS; i++)
        vbl_list_init(&made->buckets[i]);
    /* A server's cache of replies must not take our calls for an earlier client's. */
    if (getrandom(&made->xid, sizeof made->xid, GRND_NONBLOCK) < 0)
        made->xid = (uint32_t)vbl_now();
    vbl_list_append(&rpc->members, &made->member.node);
    int code = made->no_auth ? vbl_rpc_settings_read(&made->settings, address, options, false)
                             : no_memory();
    if (code || (code = dial(made, true)))
        destroy(&made->member);
    else
        *client = made;
    return code;
}

int vbl_rpc_client_info(const vbl_rpc_client *client, struct vbl_rpc_info *info)
{
    const struct channel *channel = client->channel;
    struct vbl_rpc_info ours = client->info;
    ours.address = client->settings.address;
    ours.error = client->why;
    ours.conn = channel && channel->up ? channel->link.conn : NULL;
    if (ours.conn && channel->link.wire == WIRE_CHUNKS) {
        ours.send_size = channel->link.sizes.send;
        ours.recv_size = channel->link.sizes.recv;
        ours.credits = channel->credits;
    }
    return vbl_sized_out(info, &ours, sizeof ours);
}
