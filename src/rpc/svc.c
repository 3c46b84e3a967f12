/* The listener's SVCXPRT. Its descriptor is the loop's, and its receive runs the loop. */
#include "rpc/transport.h"

#define SLICE_NS 250000 /* how long a busy loop may keep svc_run from its other transports */

int vbl_rpc_svc_enter(struct listener *listener)
{
    if (svc_is_inherited(listener))
        return vbl_fail(-ECHILD, "the transport belongs to the parent process (reply from there, "
                                 "or create it after the fork)");
    if (!pthread_mutex_trylock(&listener->lock))
        return 0;
    /* The loop may be polling. */
    listener->waiting++;
    vbl_rpc_listener_wake(listener);
    pthread_mutex_lock(&listener->lock);
    listener->waiting--;
    return 0;
}

static bool_t no_control(SVCXPRT *public, const u_int request, void *value)
{
    (void)public, (void)request, (void)value;
    return FALSE;
}

bool_t vbl_rpc_svc_free_arguments(SVCXPRT *public, xdrproc_t decode, void *arguments)
{
    (void)public;
    return decode(&(XDR){.x_op = XDR_FREE}, arguments);
}

SVCXPRT vbl_rpc_svc_describe(int fd, const struct xp_ops *ops, enum wire wire,
                             struct endpoint *local)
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

static bool may_go_on(const struct listener *listener)
{
    return !listener->dead && !listener->waiting && !svc_run_is_ending();
}

static bool_t run_loop(SVCXPRT *public, struct rpc_msg *unused)
{
    (void)unused;
    struct listener *listener = (struct listener *)public;
    if (vbl_rpc_svc_enter(listener)) {
        vbl_rpc_log(listener->server, VBL_LOG_ERROR, vbl_last_error());
        listener->dead = true;
        return FALSE;
    }
    if (!listener->running) {
        listener->running = true;
        listener->thread = pthread_self();
        uint64_t end = vbl_now() + SLICE_NS;
        while (vbl_rpc_turn(listener->rpc, listener->waiting ? 0 : VBL_SPIN) > 0 &&
               may_go_on(listener) && vbl_now() < end)
            ;
        listener->running = false;
    }
    /* A dispatcher may have forked. */
    if (!svc_is_inherited(listener))
        svc_leave(listener);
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
    bool locked = !svc_is_inherited(listener) && !vbl_rpc_svc_enter(listener);
    bool running = listener->running;
    /* From a dispatcher: libtirpc calls again once it has asked for the state. */
    listener->dead = true;
    if (!running) {
        listener->thread = pthread_self();
        xprt_unregister(public);
        vbl_rpc_listener_stop_waking(listener);
        vbl_rpc_close_alone(listener->rpc);
        listener->rpc = NULL;
        listener->server = NULL;
    }
    if (locked)
        svc_leave(listener);
    if (!running)
        vbl_rpc_listener_release(listener);
}

SVCXPRT *vbl_svc_create(const char *address, const struct vbl_rpc_options *options)
{
    static const struct xp_ops ops = {
        run_loop, listener_state, no_arguments, no_reply, vbl_rpc_svc_free_arguments, destroy};
    struct listener *listener = calloc(1, sizeof *listener);
    int code = listener ? vbl_rpc_open_alone(address, options, &listener->rpc) : no_memory();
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
    server->serve = vbl_rpc_transport_serve;
    server->forget = vbl_rpc_transport_forget;
    server->context = listener;
    pthread_mutex_init(&listener->lock, NULL);
    listener->forks = vbl_rpc_forks;
    vbl_rpc_listener_hold(listener);
    vbl_rpc_endpoint_read(&listener->local, server->address);
    listener->public = vbl_rpc_svc_describe(fd, &ops, server->settings.wire, &listener->local);
    listener->public.xp_p3 = &listener->extension;
    xprt_register(&listener->public);
    return &listener->public;
}

int vbl_svc_info(SVCXPRT *transport, struct vbl_rpc_info *info)
{
    struct listener *listener = transport->xp_ops->xp_recv == run_loop
                                    ? (struct listener *)transport
                                    : vbl_rpc_transport_listener(transport);
    if (!listener)
        return vbl_fail(-EINVAL, "the transport is not from vbl_svc_create");
    bool locked = !svc_is_inherited(listener) && !vbl_rpc_svc_enter(listener);
    int code = listener->server ? vbl_rpc_server_info(listener->server, info)
                                : vbl_fail(-EPIPE, "the server has been destroyed");
    if (locked)
        svc_leave(listener);
    return code;
}
