/* libtirpc's CLIENT: one call at a time, on a loop of its own that runs only inside calls. */
#include <pthread.h>
#include <stdio.h>

#include "rpc/client.h"
#include "rpc/endpoint.h"

#define AUTH_TRIES 3
#define FLUSH_MS 25000
#define SEND_MS 1000               /* that a call has to leave, however short its timeout */
#define STALE_NS 100000            /* a call this long after the last looks for news first */
#define SURELY_GONE (32 * RPC_KIB) /* what a native path takes without another wait */

struct handle {
    CLIENT public;
    pthread_mutex_t lock;
    vbl_rpc *rpc;
    vbl_rpc_client *client;
    struct timeval timeout;
    bool timeout_set; /* by clnt_control, which overrules each call's */
    bool finished;
    struct rpc_err outcome;
    char why[RPC_TEXT_MAX]; /* the rest of a batch may replace the thread's sentence */
    struct endpoint server;
    uint64_t called_at;
    bool sends; /* it has made one-way calls; unlike the node, this needs no senders_lock */
    struct vbl_list node;
};

static bool is_valid(struct timeval time)
{
    return time.tv_sec >= 0 && time.tv_usec >= 0 && time.tv_usec <= 1000000;
}

static int in_ms(struct timeval time)
{
    if (time.tv_sec >= INT_MAX / 1000 - 1)
        return VBL_OFF;
    return (int)MAX(time.tv_sec * 1000 + (time.tv_usec + 999) / 1000, 1);
}

static enum clnt_stat conclude(struct handle *handle, enum clnt_stat status, int code)
{
    handle->outcome = (struct rpc_err){.re_status = status, .re_errno = -code};
    return status;
}

static enum clnt_stat not_started(struct handle *handle, int code)
{
    return conclude(handle, code == -EINVAL ? RPC_CANTENCODEARGS : RPC_CANTSEND, code);
}

static void done(void *user, const struct rpc_err *outcome)
{
    struct handle *handle = user;
    handle->outcome = *outcome;
    handle->finished = true;
    if (outcome->re_status != RPC_SUCCESS)
        (void)snprintf(handle->why, sizeof handle->why, "%s", vbl_last_error());
}

/* ---- Waiting for calls to get somewhere ---- */

enum progress { TAKEN, LEFT, CONFIRMED };

static bool has_come_to(const vbl_rpc_client *client, enum progress progress)
{
    const struct channel *channel = client->channel;
    enum wire wire = client->settings.wire;
    if (!vbl_list_empty(&client->waiting) ||
        (progress == CONFIRMED && !vbl_list_empty(&client->sent)))
        return false;
    if (progress == TAKEN || !channel || wire == WIRE_CHUNKS)
        return true;
    size_t queued = vbl_queued(channel->link.conn);
    if (progress == LEFT)
        return queued <= (wire == WIRE_NATIVE ? SURELY_GONE : 0);
    return !channel->one_way || (wire == WIRE_NATIVE && !queued);
}

static uint64_t in_time(int ms)
{
    return ms == VBL_OFF ? VBL_NO_DEADLINE : vbl_now() + (uint64_t)ms * VBL_NS_PER_MS;
}

/* No event tells that a queue has drained. */
static void flush(struct handle *handle, enum progress progress, int ms)
{
    if (has_come_to(handle->client, progress))
        return;
    uint64_t deadline = in_time(ms);
    while (!has_come_to(handle->client, progress) && !handle->finished && vbl_now() < deadline)
        vbl_rpc_turn(handle->rpc, 1);
}

static int patience(const struct handle *handle)
{
    int ms =
        handle->timeout_set && timerisset(&handle->timeout) ? in_ms(handle->timeout) : FLUSH_MS;
    return ms == VBL_OFF ? ms : MAX(ms, SEND_MS);
}

static void catch_up(struct handle *handle)
{
    for (int turns = 0; turns < 16 && vbl_rpc_turn(handle->rpc, 0) > 0; turns++)
        ;
}

/* ---- One-way calls at the end ---- */

/* A socket's calls outlive its process, but these are in our memory, or would be reset. */
static void deliver_the_rest(struct handle *handle)
{
    const struct channel *channel = handle->client->channel;
    /* The server hangs up in turn, once it has read everything. */
    if (channel && channel->one_way && channel->link.wire == WIRE_RECORDS)
        vbl_shutdown(channel->link.conn);
    handle->finished = false;
    flush(handle, CONFIRMED, patience(handle));
}

static pthread_mutex_t senders_lock = PTHREAD_MUTEX_INITIALIZER;
static struct vbl_list senders = {&senders, &senders};

static void deliver_at_exit(void)
{
    pthread_mutex_lock(&senders_lock);
    VBL_EACH (handle, struct handle, &senders, node) {
        if (pthread_mutex_trylock(&handle->lock))
            continue;
        deliver_the_rest(handle);
        pthread_mutex_unlock(&handle->lock);
    }
    pthread_mutex_unlock(&senders_lock);
}

static void forget_senders(void)
{
    pthread_mutex_init(&senders_lock, NULL);
    vbl_list_init(&senders);
}

static void watch_for_exit(void)
{
    pthread_atfork(NULL, NULL, forget_senders);
    (void)atexit(deliver_at_exit);
}

static void set_sender(struct handle *handle, bool sends)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (handle->sends == sends)
        return;
    handle->sends = sends;
    pthread_once(&once, watch_for_exit);
    pthread_mutex_lock(&senders_lock);
    if (sends)
        vbl_list_append(&senders, &handle->node);
    else
        vbl_list_remove(&handle->node);
    pthread_mutex_unlock(&senders_lock);
}

/* ---- Calls ---- */

static enum clnt_stat not_taken(struct handle *handle)
{
    return conclude(handle, RPC_CANTSEND,
                    vbl_fail(-ETIMEDOUT, "the call was not sent: the server is out of reach, or "
                                         "is taking no more calls"));
}

static enum clnt_stat call_and_wait(struct handle *handle, struct vbl_rpc_call call)
{
    vbl_rpc_client *client = handle->client;
    call.done = done;
    call.context = handle;
    call.timeout_ms = in_ms(handle->timeout);
    int code = vbl_rpc_start(client, &call);
    if (code)
        return not_started(handle, code);
    /* libtirpc's timeout starts once the call has left, so a tiny one makes a one-way call. */
    if (call.timeout_ms > 0 && call.timeout_ms < SEND_MS && !has_come_to(client, LEFT)) {
        vbl_rpc_newest_set_deadline(client, VBL_NO_DEADLINE);
        flush(handle, LEFT, SEND_MS);
        if (!handle->finished && vbl_rpc_newest_withdraw(client))
            return not_taken(handle);
        if (!handle->finished)
            vbl_rpc_newest_set_deadline(client, in_time(call.timeout_ms));
    }
    /* In this process a wait cannot fail. */
    while (!handle->finished)
        vbl_rpc_turn(handle->rpc, -1);
    enum clnt_stat status = handle->outcome.re_status;
    /* The server holds the reply until it is acknowledged, and we may not be back for long. */
    if (client->channel)
        vbl_acknowledge(client->channel->link.conn);
    if (status != RPC_SUCCESS)
        vbl_fail(-EIO, "%s", handle->why);
    client->lost_calls &= status != RPC_CANTSEND && status != RPC_CANTRECV;
    return status;
}

static enum clnt_stat report_lost_calls(struct handle *handle)
{
    vbl_rpc_client *client = handle->client;
    client->lost_calls = false;
    return conclude(handle, RPC_CANTSEND,
                    vbl_fail(client->info.status,
                             "calls that expect no reply may not have arrived: %s", client->why));
}

/* A batched call may wait for the next. Any other leaves now, and times out at once. */
static enum clnt_stat call_and_go(struct handle *handle, struct vbl_rpc_call call, bool batched)
{
    vbl_rpc_client *client = handle->client;
    call.flags = batched ? VBL_MORE : 0;
    set_sender(handle, true);
    int code = vbl_rpc_start(client, &call);
    if (code)
        return not_started(handle, code);
    flush(handle, batched ? TAKEN : LEFT, patience(handle));
    if (vbl_rpc_newest_withdraw(client))
        return not_taken(handle);
    if (client->lost_calls)
        return report_lost_calls(handle);
    if (!batched)
        vbl_fail(-ETIMEDOUT, "the call was sent, and its timeout of zero left no time for a reply");
    return conclude(handle, batched ? RPC_SUCCESS : RPC_TIMEDOUT, 0);
}

static enum clnt_stat call_locked(struct handle *handle, const struct vbl_rpc_call *call,
                                  struct timeval timeout)
{
    if (!handle->timeout_set && is_valid(timeout))
        handle->timeout = timeout;
    /* The server may have closed the connection meanwhile, and this call can still take another. */
    uint64_t now = vbl_now();
    if (now - handle->called_at > STALE_NS)
        catch_up(handle);
    handle->called_at = now;
    handle->finished = false;
    if (handle->client->lost_calls)
        return report_lost_calls(handle);
    if (timerisset(&timeout) && timerisset(&handle->timeout))
        return call_and_wait(handle, *call);
    return call_and_go(handle, *call, !call->decode && !timerisset(&timeout));
}

static enum clnt_stat make_call(CLIENT *public, rpcproc_t procedure, xdrproc_t encode,
                                void *arguments, xdrproc_t decode, void *results,
                                struct timeval timeout)
{
    struct handle *handle = public->cl_private;
    struct vbl_rpc_call call =
        VBL_INIT(call, .procedure = procedure, .encode = encode, .arguments = arguments,
                 .decode = decode, .results = results, .auth = public->cl_auth);
    int code = vbl_rpc_check_process(handle->rpc);
    if (code)
        return not_started(handle, code);
    struct vbl_saved_error before;
    vbl_save_error(&before);
    for (int tries = 1;; tries++) {
        pthread_mutex_lock(&handle->lock);
        enum clnt_stat status = call_locked(handle, &call, timeout);
        bool refused = status == RPC_AUTHERROR && handle->outcome.re_why != AUTH_INVALIDRESP;
        pthread_mutex_unlock(&handle->lock);
        if (status == RPC_SUCCESS)
            vbl_restore_error(&before);
        /* RPCSEC_GSS refreshes with calls on this handle. */
        if (!refused || tries == AUTH_TRIES || !call.auth ||
            !AUTH_REFRESH(call.auth, &(struct rpc_msg){0}))
            return status;
    }
}

/* ---- The handle ---- */

static void cancel(CLIENT *public)
{
    (void)public;
}

static void get_error(CLIENT *public, struct rpc_err *error)
{
    *error = ((struct handle *)public->cl_private)->outcome;
}

static bool_t free_results(CLIENT *public, xdrproc_t decode, void *results)
{
    (void)public;
    return decode(&(XDR){.x_op = XDR_FREE}, results);
}

static void destroy(CLIENT *public)
{
    struct handle *handle = public->cl_private;
    if (!is_inherited(handle->rpc)) {
        set_sender(handle, false);
        deliver_the_rest(handle);
    }
    vbl_rpc_close_alone(handle->rpc);
    pthread_mutex_destroy(&handle->lock);
    free(handle);
}

static bool control_locked(struct handle *handle, u_int request, void *value)
{
    vbl_rpc_client *client = handle->client;
    switch (request) {
    case CLSET_TIMEOUT:
        if (!is_valid(*(struct timeval *)value))
            return false;
        handle->timeout = *(struct timeval *)value;
        return handle->timeout_set = true;
    case CLGET_TIMEOUT:
        *(struct timeval *)value = handle->timeout;
        return true;
    case CLGET_SERVER_ADDR:
        /* The caller has room for an IP address. */
        memcpy(value, &handle->server,
               handle->server.any.sa_family == AF_UNIX ? sizeof(struct sockaddr)
                                                       : handle->server.size);
        return true;
    case CLGET_SVC_ADDR:
        *(struct netbuf *)value =
            (struct netbuf){handle->server.size, handle->server.size, &handle->server};
        return true;
    case CLGET_FD:
        return (*(int *)value = vbl_loop_fd(handle->rpc->loop)) >= 0;
    case CLGET_XID:
        *(uint32_t *)value = client->xid;
        return true;
    case CLSET_XID:
        client->xid = *(uint32_t *)value - 1;
        return true;
    case CLGET_VERS:
        *(rpcvers_t *)value = client->version;
        return true;
    case CLSET_VERS:
        client->version = *(rpcvers_t *)value;
        return true;
    case CLGET_PROG:
        *(rpcprog_t *)value = client->program;
        return true;
    case CLSET_PROG:
        client->program = *(rpcprog_t *)value;
        return true;
    default:
        return false;
    }
}

static bool_t control(CLIENT *public, u_int request, void *value)
{
    struct handle *handle = public->cl_private;
    /* The descriptor is never the program's. */
    if (request == CLSET_FD_CLOSE || request == CLSET_FD_NCLOSE)
        return TRUE;
    pthread_mutex_lock(&handle->lock);
    bool known = value && control_locked(handle, request, value);
    pthread_mutex_unlock(&handle->lock);
    return known;
}

static int connect_and_wait(struct handle *handle, const char *address, rpcprog_t program,
                            rpcvers_t version, const struct vbl_rpc_options *options)
{
    int code = vbl_rpc_dial(handle->rpc, address, program, version, options, &handle->client);
    if (code)
        return code;
    const vbl_rpc_client *client = handle->client;
    while (client->channel && !client->channel->up)
        vbl_rpc_turn(handle->rpc, -1);
    if (!client->channel)
        return vbl_fail(client->info.status, "%s", client->why);
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(client->channel->link.conn, &info);
    vbl_rpc_endpoint_read(&handle->server, info.remote);
    return 0;
}

static CLIENT *not_created(struct handle *handle, int code)
{
    if (handle && handle->rpc)
        vbl_rpc_close_alone(handle->rpc);
    free(handle);
    rpc_createerr.cf_stat = code == -ENXIO       ? RPC_UNKNOWNHOST
                            : code == -ETIMEDOUT ? RPC_TIMEDOUT
                                                 : RPC_SYSTEMERROR;
    rpc_createerr.cf_error =
        (struct rpc_err){.re_status = rpc_createerr.cf_stat, .re_errno = -code};
    return NULL;
}

CLIENT *vbl_clnt_create(const char *address, rpcprog_t program, rpcvers_t version,
                        const struct vbl_rpc_options *options)
{
    static struct clnt_ops ops = {make_call, cancel, get_error, free_results, destroy, control};
    struct handle *handle = calloc(1, sizeof *handle);
    int code = handle ? vbl_rpc_open_alone(address, options, &handle->rpc) : no_memory();
    if (code || (code = connect_and_wait(handle, address, program, version, options)))
        return not_created(handle, code);
    pthread_mutex_init(&handle->lock, NULL);
    handle->timeout.tv_sec = FLUSH_MS / 1000;
    handle->public =
        (CLIENT){.cl_auth = handle->client->no_auth,
                 .cl_ops = &ops,
                 .cl_private = handle,
                 .cl_netid = (char *)vbl_rpc_netid(handle->client->settings.wire, &handle->server)};
    return &handle->public;
}

int vbl_clnt_info(CLIENT *client, struct vbl_rpc_info *info)
{
    if (client->cl_ops->cl_call != make_call)
        return vbl_fail(-EINVAL, "the handle is not from vbl_clnt_create");
    struct handle *handle = client->cl_private;
    pthread_mutex_lock(&handle->lock);
    int code = vbl_rpc_client_info(handle->client, info);
    pthread_mutex_unlock(&handle->lock);
    return code;
}
