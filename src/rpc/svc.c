/* libtirpc's SVCXPRT. As with its own TCP transport, there is one for the listener and one for each
 * connection. The listener's descriptor is the loop's, and its receive runs the loop. A
 * connection's is never readable: it is only the key by which libtirpc finds the transport when we
 * ask it to dispatch a call. */
#include <rpc/rpc.h>
#include <rpc/svc_mt.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "rpc/server.h"

#define SLICE_NS 250000 /* how long a busy loop may keep svc_run from its other transports */

struct listener {
    SVCXPRT public;
    SVCXPRT_EXT extension;
    vbl_rpc *rpc;
    vbl_rpc_server *server;
    struct endpoint local;
    bool running, dead;
};

struct transport {
    SVCXPRT public;
    SVCXPRT_EXT extension;
    struct caller *caller;
    const struct rpc_msg *call; /* until libtirpc has received it */
    struct request *request;    /* while it is dispatched and unanswered */
    XDR *arguments;
    uint32_t xid;
    bool unanswered;
    char verifier[MAX_AUTH_BYTES];
};

static bool svc_run_is_ending(void)
{
    return !svc_pollfd;
}

static struct netbuf as_netbuf(struct endpoint *endpoint)
{
    return (struct netbuf){endpoint->size, endpoint->size, endpoint};
}

static bool_t no_control(SVCXPRT *public, const u_int request, void *value)
{
    (void)public, (void)request, (void)value;
    return FALSE;
}

static bool_t free_arguments(SVCXPRT *public, xdrproc_t decode, void *arguments)
{
    (void)public;
    return decode(&(XDR){.x_op = XDR_FREE}, arguments);
}

static SVCXPRT describe(int fd, const struct xp_ops *ops, enum wire wire, struct endpoint *local)
{
    static const struct xp_ops2 more_ops = {no_control};
    /* Both families keep the port in the same place. */
    return (SVCXPRT){.xp_fd = fd,
                     .xp_port = local->any.sa_family == AF_UNIX ? 0 : ntohs(local->v6.sin6_port),
                     .xp_ops = ops,
                     .xp_ops2 = &more_ops,
                     .xp_netid = (char *)vbl_rpc_netid(wire, local),
                     .xp_ltaddr = as_netbuf(local)};
}

/* ---- A connection ---- */

static void copy_auth(struct opaque_auth *to, const struct opaque_auth *from)
{
    to->oa_flavor = from->oa_flavor;
    to->oa_length = from->oa_length;
    memcpy(to->oa_base, from->oa_base, from->oa_length);
}

static bool_t receive(SVCXPRT *public, struct rpc_msg *to)
{
    struct transport *transport = (struct transport *)public;
    const struct rpc_msg *call = transport->call;
    if (!call)
        return FALSE;
    transport->call = NULL;
    struct opaque_auth credential = to->rm_call.cb_cred, verifier = to->rm_call.cb_verf;
    copy_auth(&credential, &call->rm_call.cb_cred);
    copy_auth(&verifier, &call->rm_call.cb_verf);
    *to = *call;
    to->rm_call.cb_cred = credential;
    to->rm_call.cb_verf = verifier;
    return TRUE;
}

static enum xprt_stat is_idle(SVCXPRT *public)
{
    (void)public;
    return XPRT_IDLE;
}

static bool_t get_arguments(SVCXPRT *public, xdrproc_t decode, void *arguments)
{
    XDR *xdr = ((struct transport *)public)->arguments;
    return xdr && SVCAUTH_UNWRAP(&SVC_XP_AUTH(public), xdr, decode, arguments);
}

/* As on libtirpc's TCP, the last call may be answered after its dispatcher has returned. */
static bool_t reply(SVCXPRT *public, struct rpc_msg *message)
{
    struct transport *transport = (struct transport *)public;
    struct request *request = transport->request;
    if (!request && transport->unanswered && transport->caller->link.wire != WIRE_CHUNKS)
        request = vbl_rpc_revive(transport->caller, transport->xid);
    transport->request = NULL;
    transport->unanswered = false;
    if (!request)
        return !vbl_fail(-EINVAL, "the call has been answered, or its dispatcher has returned");
    return !vbl_rpc_answer(request, message, &SVC_XP_AUTH(public));
}

static void hang_up(SVCXPRT *public)
{
    vbl_rpc_dismiss(((struct transport *)public)->caller);
}

static void forget(struct caller *caller)
{
    struct transport *transport = caller->transport;
    if (!transport)
        return;
    xprt_unregister(&transport->public);
    close(transport->public.xp_fd);
    free(transport);
}

static struct transport *open_transport(struct caller *caller)
{
    static const struct xp_ops ops = {receive, is_idle,        get_arguments,
                                      reply,   free_arguments, hang_up};
    struct transport *transport = calloc(1, sizeof *transport);
    int fd = transport ? eventfd(0, EFD_CLOEXEC) : -1;
    if (fd < 0) {
        vbl_fail(-errno, "cannot make its transport: %m%s",
                 errno == EMFILE ? " (raise the limit with ulimit -n)" : "");
        vbl_rpc_complain(caller->server, caller->link.conn, "failed a call from");
        free(transport);
        return NULL;
    }
    SVCXPRT *public = &transport->public;
    *public = describe(fd, &ops, caller->link.wire, &caller->local);
    public->xp_p3 = &transport->extension;
    public->xp_verf.oa_base = transport->verifier;
    public->xp_rtaddr = as_netbuf(&caller->remote);
    public->xp_addrlen = (int)MIN(caller->remote.size, sizeof public->xp_raddr);
    public->xp_raddr = caller->remote.v6;
    transport->caller = caller;
    xprt_register(public);
    return caller->transport = transport;
}

static void serve(struct request *request, const struct rpc_msg *call)
{
    struct transport *transport = request->caller->transport;
    /* To register a transport now would undo svc_exit. */
    if (!transport && (svc_run_is_ending() || !(transport = open_transport(request->caller)))) {
        vbl_rpc_refuse(&request->public, SYSTEM_ERR);
        return;
    }
    transport->call = call;
    transport->request = request;
    transport->arguments = request->arguments;
    transport->xid = call->rm_xid;
    transport->unanswered = true;
    svc_getreq_common(transport->public.xp_fd);
    if (transport->request)
        vbl_rpc_drop(&request->public);
    transport->call = NULL;
    transport->request = NULL;
    transport->arguments = NULL;
}

/* ---- The listener ---- */

static bool_t run_loop(SVCXPRT *public, struct rpc_msg *unused)
{
    (void)unused;
    struct listener *listener = (struct listener *)public;
    if (listener->running)
        return FALSE;
    listener->running = true;
    uint64_t end = vbl_rpc_now() + SLICE_NS;
    int count;
    do
        count = vbl_rpc_turn(listener->rpc, VBL_SPIN);
    while (count > 0 && !listener->dead && !svc_run_is_ending() && vbl_rpc_now() < end);
    if (count < 0) {
        vbl_rpc_log(listener->server, VBL_LOG_ERROR, vbl_last_error());
        listener->dead = true;
    }
    listener->running = false;
    return FALSE;
}

static enum xprt_stat listener_state(SVCXPRT *public)
{
    const struct listener *listener = (struct listener *)public;
    return listener->dead && !listener->running ? XPRT_DIED : XPRT_IDLE;
}

static bool_t no_arguments(SVCXPRT *public, xdrproc_t decode, void *arguments)
{
    (void)public, (void)decode, (void)arguments;
    return FALSE;
}

static bool_t no_reply(SVCXPRT *public, struct rpc_msg *message)
{
    (void)public, (void)message;
    return FALSE;
}

static void destroy(SVCXPRT *public)
{
    struct listener *listener = (struct listener *)public;
    /* From a dispatcher: libtirpc calls again once it has asked for the state. */
    listener->dead = true;
    if (listener->running)
        return;
    xprt_unregister(public);
    vbl_rpc_close_alone(listener->rpc);
    free(listener);
}

SVCXPRT *vbl_svc_create(const char *address, const struct vbl_rpc_options *options)
{
    static const struct xp_ops ops = {run_loop, listener_state, no_arguments,
                                      no_reply, free_arguments, destroy};
    struct listener *listener = calloc(1, sizeof *listener);
    int code = listener ? vbl_rpc_open_alone(options, &listener->rpc) : no_memory();
    if (!code)
        code = vbl_rpc_server_open(listener->rpc, address, options, &listener->server);
    int fd = code ? code : vbl_loop_fd(listener->rpc->loop);
    if (fd < 0) {
        if (listener && listener->rpc)
            vbl_rpc_close_alone(listener->rpc);
        free(listener);
        errno = -fd;
        return NULL;
    }
    vbl_rpc_server *server = listener->server;
    server->serve = serve;
    server->forget = forget;
    vbl_rpc_endpoint_read(&listener->local, server->address);
    listener->public = describe(fd, &ops, server->settings.wire, &listener->local);
    listener->public.xp_p3 = &listener->extension;
    xprt_register(&listener->public);
    return &listener->public;
}

int vbl_svc_info(SVCXPRT *transport, struct vbl_rpc_info *info)
{
    if (transport->xp_ops->xp_recv == run_loop)
        return vbl_rpc_server_info(((struct listener *)transport)->server, info);
    if (transport->xp_ops->xp_recv == receive)
        return vbl_rpc_server_info(((struct transport *)transport)->caller->server, info);
    return vbl_fail(-EINVAL, "the transport is not from vbl_svc_create");
}
