/* Making, opening and closing a listener. */
#include "listen/listener.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/service.h"
#include "base/system.h"

/* Choosing a path takes honest diallers a while, so more of them may be at it. */
#define ACCEPTED_FACTOR 16

vbl_listener *vbl_listener_new(struct vbl_loop *loop, const struct vbl_settings *settings,
                               const struct vbl_framing *framing)
{
    vbl_listener *listener = calloc(1, sizeof *listener);
    if (!listener)
        return NULL;
    listener->loop = loop;
    vbl_settings_copy(&listener->settings, settings);
    listener->framing = framing;
    for (unsigned rank = 0; rank < VBL_KINDS; rank++)
        vbl_acceptor_init(&listener->acceptors[rank], listener, vbl_kind_at(rank));
    vbl_succession_init(listener);
    return listener;
}

bool vbl_listener_is_full(const vbl_listener *listener)
{
    int max = listener->settings.options.max_pending;
    return listener->requested >= max || listener->accepted / ACCEPTED_FACTOR >= max;
}

/* ---- Closing ---- */

static void close_acceptors(vbl_listener *listener)
{
    for (size_t i = 0; i < VBL_KINDS; i++)
        vbl_acceptor_close(&listener->acceptors[i]);
    vbl_succession_end(listener);
}

static void deliver_proxy(struct vbl_mail *mail, struct vbl_loop *loop)
{
    (void)loop;
    vbl_listener *proxy = CONTAINER_OF(mail, vbl_listener, proxy.mail);
    vbl_listener_put(proxy->proxy.origin);
    free(proxy);
}

/* A proxy goes back to its origin's loop, to say that its connection has ended. */
void vbl_listener_free(vbl_listener *listener)
{
    close_acceptors(listener);
    vbl_list_remove(&listener->node);
    vbl_settings_drop_copy(&listener->settings);
    listener->proxy.mail.deliver = deliver_proxy;
    if (!listener->proxy.origin ||
        !vbl_mail_send(listener->proxy.origin_loop, &listener->proxy.mail, false))
        free(listener);
}

void vbl_listener_put(vbl_listener *listener)
{
    if (!--listener->conns && listener->closed)
        vbl_listener_free(listener);
}

void vbl_listener_close(vbl_listener *listener)
{
    if (!listener)
        return;
    VBL_ENTER(listener->loop);
    listener->closed = true;
    if (!listener->conns)
        vbl_listener_free(listener);
    else
        vbl_succession_offer(listener);
}

/* ---- Opening ---- */

/* A closed listener keeps its address for its connections' sake, until a new one wants it. */
static bool evict_closed(vbl_listener *listener, uint16_t port)
{
    bool any = false;
    VBL_EACH (old, vbl_listener, &listener->loop->listeners, node) {
        if (old->closed && (port ? vbl_ip_port(&old->ip) == port
                                 : !strcmp(old->socket_name, listener->socket_name))) {
            close_acceptors(old);
            old->settings.options.paths = 0;
            any = true;
        }
    }
    return any;
}

/* The socket may come from systemd or from a predecessor, which must be told in either case. */
static int take_address(struct vbl_acceptor *acceptor, const union vbl_ip *ip, uint16_t port)
{
    vbl_listener *listener = acceptor->listener;
    int fd = port && acceptor->transport->detach ? vbl_service_socket(ip) : -1;
    int code = fd < 0 ? vbl_offer_open(acceptor, ip) : -EADDRINUSE;
    if (code != -EADDRINUSE)
        return code;
    int given = evict_closed(listener, port) ? -ENOENT : vbl_predecessor_ask(listener, ip);
    if (given >= 0)
        fd = vbl_close_failed(fd, given);
    if (fd >= 0 && acceptor->transport->detach)
        return vbl_offer_inherit(acceptor, fd);
    vbl_close_failed(fd, 0);
    return given == -EADDRINUSE ? code : vbl_offer_open(acceptor, ip);
}

/* Opens the socket that the address names, at the first of its IP addresses that works. */
static int open_main(vbl_listener *listener, const struct vbl_address *address,
                     struct vbl_error *error)
{
    const struct vbl_transport *named = vbl_first_transport(address);
    struct vbl_acceptor *acceptor =
        vbl_acceptor_of(listener, named->listen ? named->kind : named->carrier);
    struct vbl_ips ips = {.count = 1};
    if (named->same_host) {
        memcpy(listener->socket_name, address->host, sizeof listener->socket_name);
    } else if (!*address->host) {
        ips = (struct vbl_ips){2, {{.v6.sin6_family = AF_INET6}, {.v4.sin_family = AF_INET}}};
        vbl_ip_set_port(&ips.at[0], address->port);
        vbl_ip_set_port(&ips.at[1], address->port);
    } else if (vbl_resolve(address->host, address->port, false, &ips, error)) {
        return error->code;
    }
    int code = -ENXIO;
    for (const union vbl_ip *ip = ips.at; ip < ips.at + ips.count && code && code != -EADDRINUSE;
         ip++) {
        code = vbl_ip_is_wildcard(ip)
                   ? 0
                   : vbl_networks_check(&listener->settings.networks, ip, &acceptor->why_not);
        code = code ? code : take_address(acceptor, ip, address->port);
    }
    if (!code) {
        listener->main = acceptor;
        listener->ip = acceptor->socket->ip;
        vbl_print(listener->address, sizeof listener->address, "%s%s%s", address->scheme,
                  *address->scheme ? "://" : "",
                  named->same_host ? listener->socket_name : vbl_ip_text(&listener->ip).text);
    }
    if (!code && named->needs_device)
        code = vbl_offer_refresh(acceptor = vbl_acceptor_of(listener, named->kind));
    *error = acceptor->why_not;
    return code;
}

/* HOST:PORT also offers the kinds that are better than that of its main socket. */
static int open_better(vbl_listener *listener, struct vbl_error *error)
{
    const char *why = "";
    uint64_t name;
    if (vbl_random(&name, sizeof name, error))
        return error->code;
    vbl_print(listener->socket_name, sizeof listener->socket_name, "%016" PRIx64, name);
    for (struct vbl_acceptor *each = listener->acceptors;
         each < &listener->acceptors[VBL_KINDS - 1]; each++)
        if ((listener->settings.options.paths & each->transport->kind) && vbl_offer_refresh(each))
            why = each->why_not.text;
    if (vbl_offered(listener))
        return 0;
    return vbl_error_set(error, -ENOPROTOOPT, "tcp is forbidden, and no other path can be had: %s",
                         why);
}

int vbl_listener_open(vbl_listener *listener, const struct vbl_address *address)
{
    struct vbl_error error;
    if (open_main(listener, address, &error) ||
        (!address->transport && open_better(listener, &error)))
        return VBL_FAIL(error.code, "%s", error.text);
    vbl_list_add(&listener->loop->listeners, &listener->node);
    vbl_predecessor_release(listener);
    if (listener->settings.options.restartable)
        vbl_succession_offer(listener);
    vbl_log(listener->loop, VBL_LOG_INFO, "listening on %s", listener->address);
    for (struct vbl_acceptor *each = listener->acceptors; each < &listener->acceptors[VBL_KINDS];
         each++)
        if (!address->transport && each->why_not.code)
            vbl_log(listener->loop, VBL_LOG_INFO, "%s does not offer %s: %s", listener->address,
                    each->transport->name, each->why_not.text);
    return 0;
}
