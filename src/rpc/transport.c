/* The transports that dispatchers are given.
 *
 * svc_sendreply names a transport and no call, and nothing says whether a dispatcher that has
 * returned will ever reply. So an unanswered call keeps its transport, and the connection's next
 * call gets another. They share one descriptor, which is never readable: it is only the key by
 * which libtirpc finds the transport when we ask it to dispatch a call. */
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "rpc/transport.h"

#define PER_PROCEDURE 2    /* transports of a connection, for each of its credits */
#define PER_CONNECTION 8   /* likewise */
#define CONTEXT_LIFE_S 290 /* libtirpc frees an RPCSEC_GSS context that is idle for 300 s */

struct connection {
    struct caller *caller;
    int fd;
    struct vbl_list transports; /* the free ones, and then the others from the oldest call on */
    int count;
    struct transport *registered;
    struct transport *secured; /* libtirpc finds an RPCSEC_GSS context by its transport */
    size_t kept;               /* bytes of arguments */
};

struct transport {
    SVCXPRT public;
    SVCXPRT_EXT extension;
    struct vbl_list node;
    struct listener *listener;
    struct connection *connection; /* NULL once that has ended */
    const struct rpc_msg *call;    /* until libtirpc has received it */
    struct request *request;       /* until it is answered; shelved unless `dispatching` */
    XDR *arguments, later;
    struct buffer kept; /* what `later` reads */
    bool dispatching;
    bool on_device; /* the arguments may be in memory that a child does not inherit */
    bool escaped;   /* the program may hold it outside a dispatcher */
    time_t expires; /* or 0 */
    bool displaced; /* it was taken from an unanswered call, which a late reply may be meant for */
    uint64_t procedure;
    struct orphan orphan;
    struct endpoint local, remote;
    char verifier[MAX_AUTH_BYTES];
};

static uint64_t bit_of(const struct transport *transport)
{
    return (uint64_t)1 << transport->procedure % 64;
}

static void drop_kept(struct transport *transport)
{
    if (transport->arguments == &transport->later)
        transport->arguments = NULL;
    transport->connection->kept -= transport->kept.size;
    buffer_free(&transport->kept);
}

static void give_up_call(struct transport *transport)
{
    if (!transport->request)
        return;
    transport->displaced = true;
    vbl_rpc_request_free(transport->request);
    transport->request = NULL;
    drop_kept(transport);
}

/* ---- What the program calls ---- */

static int check_call(struct transport *transport)
{
    struct listener *listener = transport->listener;
    if (transport->dispatching && pthread_equal(listener->thread, pthread_self()))
        return 0;
    transport->escaped = true;
    if (!transport->connection)
        return vbl_fail(-EPIPE, "the client has gone");
    listener->late |= bit_of(transport);
    if (transport->displaced) {
        struct caller *caller = transport->connection->caller;
        vbl_fail(-EOVERFLOW, "a later call has taken the transport of an unanswered one (raise "
                             "credits; RPCSEC_GSS allows one such call)");
        if (!caller->dismissed)
            vbl_rpc_complain(caller->server, caller->link.conn, "cut off");
        vbl_rpc_dismiss(caller);
        return -EOVERFLOW;
    }
    if (transport->expires && time(NULL) > transport->expires)
        return vbl_fail(-ETIMEDOUT, "the call's RPCSEC_GSS context has expired");
    return 0;
}

static bool decode_arguments(struct transport *transport, xdrproc_t decode, void *arguments)
{
    if (!transport->arguments)
        return !vbl_fail(-EINVAL, "the arguments are gone: decode them inside the dispatcher");
    return SVCAUTH_UNWRAP(&SVC_XP_AUTH(&transport->public), transport->arguments, decode,
                          arguments);
}

static bool_t get_arguments(SVCXPRT *public, xdrproc_t decode, void *arguments)
{
    struct transport *transport = (struct transport *)public;
    /* A child reads its own copy. */
    if (svc_is_inherited(transport->listener) && !transport->on_device)
        return decode_arguments(transport, decode, arguments);
    if (vbl_rpc_svc_enter(transport->listener))
        return FALSE;
    bool decoded = !check_call(transport) && decode_arguments(transport, decode, arguments);
    svc_leave(transport->listener);
    return decoded;
}

static int answer(struct transport *transport, struct rpc_msg *message)
{
    struct request *request = transport->request;
    if (!request)
        return vbl_fail(-EINVAL, "the call has been answered already");
    transport->request = NULL;
    if (!transport->dispatching) {
        vbl_rpc_unshelve(request);
        drop_kept(transport);
    }
    vbl_list_remove(&transport->node);
    vbl_list_append(transport->connection->transports.next, &transport->node);
    return vbl_rpc_answer(request, message, &SVC_XP_AUTH(&transport->public));
}

static bool_t reply(SVCXPRT *public, struct rpc_msg *message)
{
    struct transport *transport = (struct transport *)public;
    struct listener *listener = transport->listener;
    if (vbl_rpc_svc_enter(listener)) {
        if (listener->server)
            vbl_rpc_log(listener->server, VBL_LOG_ERROR, vbl_last_error());
        return FALSE;
    }
    bool sent = !check_call(transport) && !answer(transport, message);
    if (!transport->connection)
        vbl_rpc_orphan_answered(&transport->orphan);
    svc_leave(listener);
    return sent;
}

static void hang_up(SVCXPRT *public)
{
    struct transport *transport = (struct transport *)public;
    struct listener *listener = transport->listener;
    if (vbl_rpc_svc_enter(listener))
        return;
    if (transport->connection)
        vbl_rpc_dismiss(transport->connection->caller);
    svc_leave(listener);
}

/* ---- Dispatching ---- */

static void copy_auth(struct opaque_auth *to, const struct opaque_auth *from, char *room)
{
    *to = (struct opaque_auth){from->oa_flavor, room, from->oa_length};
    memcpy(room, from->oa_base, from->oa_length);
}

static bool_t receive(SVCXPRT *public, struct rpc_msg *to)
{
    struct transport *transport = (struct transport *)public;
    const struct rpc_msg *call = transport->call;
    if (!call)
        return FALSE;
    transport->call = NULL;
    char *room = to->rm_call.cb_cred.oa_base;
    *to = *call;
    copy_auth(&to->rm_call.cb_cred, &call->rm_call.cb_cred, room);
    /* RPCSEC_GSS puts the reply's verifier in the same place, which must outlast the dispatcher. */
    copy_auth(&to->rm_call.cb_verf, &call->rm_call.cb_verf, transport->verifier);
    public->xp_verf.oa_base = transport->verifier;
    return TRUE;
}

static enum xprt_stat is_idle(SVCXPRT *public)
{
    (void)public;
    return XPRT_IDLE;
}

static struct connection *open_connection(struct caller *caller)
{
    struct connection *connection = malloc(sizeof *connection);
    int fd = connection ? eventfd(0, EFD_CLOEXEC) : -1;
    if (fd < 0) {
        free(connection);
        return NULL;
    }
    *connection = (struct connection){.caller = caller, .fd = fd};
    vbl_list_init(&connection->transports);
    return caller->context = connection;
}

static struct transport *open_transport(struct connection *connection)
{
    static const struct xp_ops ops = {
        receive, is_idle, get_arguments, reply, vbl_rpc_svc_free_arguments, hang_up};
    const struct caller *caller = connection->caller;
    struct transport *transport = malloc(sizeof *transport);
    if (!transport)
        return NULL;
    *transport = (struct transport){.listener = caller->server->context,
                                    .connection = connection,
                                    .local = caller->local,
                                    .remote = caller->remote};
    SVCXPRT *public = &transport->public;
    *public = vbl_rpc_svc_describe(connection->fd, &ops, caller->link.wire, &transport->local);
    public->xp_p3 = &transport->extension;
    public->xp_rtaddr = as_netbuf(&transport->remote);
    public->xp_addrlen = (int)MIN(caller->remote.size, sizeof public->xp_raddr);
    public->xp_raddr = caller->remote.v6;
    vbl_list_append(connection->transports.next, &transport->node);
    connection->count++;
    return transport;
}

/* A displaced transport can take no late reply, so it is left to the procedure that has none. */
static bool suits(const struct transport *transport, uint64_t procedure)
{
    return transport->displaced ? transport->procedure == procedure : !transport->request;
}

/* NULL with errno set. */
static struct transport *choose(struct caller *caller, uint64_t procedure, bool secure)
{
    struct connection *connection = caller->context ? caller->context : open_connection(caller);
    if (!connection)
        return NULL;
    if (secure && connection->secured)
        return connection->secured;
    if (connection->registered && suits(connection->registered, procedure))
        return connection->registered;
    struct vbl_list *all = &connection->transports;
    struct transport *oldest_alike = NULL;
    int alike = 0, credits = caller->server->settings.options.credits;
    VBL_EACH (transport, struct transport, all, node) {
        if (suits(transport, procedure))
            return transport;
        if (transport->procedure == procedure && !alike++)
            oldest_alike = transport;
    }
    if (alike >= PER_PROCEDURE * credits)
        return oldest_alike;
    if (!vbl_list_empty(all) && connection->count >= PER_CONNECTION * credits)
        return VBL_FIRST(struct transport, all, node);
    return open_transport(connection);
}

static bool enrol(struct connection *connection, struct transport *transport)
{
    if (connection->registered == transport)
        return true;
    /* To register a transport now would undo svc_exit. */
    if (svc_run_is_ending())
        return false;
    if (connection->registered)
        xprt_unregister(&connection->registered->public);
    xprt_register(&transport->public);
    connection->registered = transport;
    return true;
}

/* Copies what the dispatcher has not decoded. The oldest calls' arguments make room for it. */
static void keep_arguments(struct transport *transport, struct bytes message)
{
    struct connection *connection = transport->connection;
    size_t used = xdr_getpos(transport->request->arguments), size = message.size - used;
    VBL_EACH (older, struct transport, &connection->transports, node) {
        if (connection->kept + size <= connection->caller->link.max_message)
            break;
        drop_kept(older);
    }
    if (!vbl_rpc_append(&transport->kept, message.data + used, size))
        return;
    connection->kept += size;
    xdrmem_create(&transport->later, transport->kept.bytes, (u_int)size, XDR_DECODE);
    transport->arguments = &transport->later;
}

static void set_aside(struct transport *transport)
{
    keep_arguments(transport, transport->request->call);
    vbl_rpc_shelve(transport->request);
    transport->escaped = true;
    transport->on_device = false;
    vbl_list_move(&transport->connection->transports, &transport->node);
}

void vbl_rpc_transport_serve(struct request *request, const struct rpc_msg *call)
{
    struct caller *caller = request->caller;
    bool secure = call->rm_call.cb_cred.oa_flavor == RPCSEC_GSS;
    const struct call_body *body = &call->rm_call;
    uint64_t procedure = (uint64_t)(body->cb_prog ^ body->cb_vers << 24) << 32 | body->cb_proc;
    struct transport *transport = choose(caller, procedure, secure);
    if (!transport) {
        vbl_fail(-errno, "cannot make its transport: %m%s",
                 errno == EMFILE ? " (raise the limit with ulimit -n)" : "");
        vbl_rpc_complain(caller->server, caller->link.conn, "failed a call from");
    }
    if (!transport || !enrol(caller->context, transport)) {
        vbl_rpc_refuse(&request->public, SYSTEM_ERR);
        return;
    }
    give_up_call(transport);
    if (secure)
        transport->connection->secured = transport;
    transport->expires = secure ? time(NULL) + CONTEXT_LIFE_S : 0;
    transport->procedure = procedure;
    transport->call = call;
    transport->request = request;
    transport->arguments = request->arguments;
    transport->on_device = caller->link.on_device;
    transport->dispatching = true;

    struct listener *listener = transport->listener;
    svc_leave(listener);
    svc_getreq_common(transport->public.xp_fd);
    if (svc_is_inherited(listener) || vbl_rpc_svc_enter(listener))
        return;
    transport->dispatching = false;
    transport->call = NULL;
    transport->arguments = NULL;
    if (transport->request)
        set_aside(transport);
}

/* ---- The end of a connection ---- */

/* libtirpc would keep the context's keys, and hand them to a later transport at the same address.
 * It may have freed them already, so an empty credential makes it look them up. */
static void end_context(SVCXPRT *public)
{
    struct svc_req request = {.rq_xprt = public};
    struct rpc_msg call = {.rm_call.cb_cred.oa_flavor = RPCSEC_GSS};
    _gss_authenticate(&request, &call, &(bool_t){FALSE});
    if (SVC_XP_AUTH(public).svc_ah_private)
        SVCAUTH_DESTROY(&SVC_XP_AUTH(public));
}

void vbl_rpc_transport_forget(struct caller *caller)
{
    struct connection *connection = caller->context;
    struct listener *listener = caller->server->context;
    if (!connection)
        return;
    if (connection->registered)
        xprt_unregister(&connection->registered->public);
    if (connection->secured)
        end_context(&connection->secured->public);
    for (struct transport *transport;
         (transport = VBL_POP(struct transport, &connection->transports, node));) {
        bool awaited = transport->request && listener->late & bit_of(transport);
        transport->orphan =
            (struct orphan){.listener = listener, .memory = transport, .awaited = awaited};
        give_up_call(transport);
        transport->connection = NULL;
        if (transport->escaped)
            vbl_rpc_orphan_keep(&transport->orphan);
        else
            free(transport);
    }
    close(connection->fd);
    free(connection);
}

struct listener *vbl_rpc_transport_listener(SVCXPRT *public)
{
    return public->xp_ops->xp_recv == receive ? ((struct transport *)public)->listener : NULL;
}
