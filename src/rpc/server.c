#include "rpc/server.h"

#include <stdio.h>

#define GRACE_MS 1000 /* for the last replies, when the server closes */

void vbl_rpc_log(const vbl_rpc_server *server, enum vbl_log_level level, const char *line)
{
    const struct vbl_rpc_options *options = &server->settings.options;
    if (options->log && level <= options->log_level)
        options->log(options->log_context, level, line);
}

void vbl_rpc_complain(const vbl_rpc_server *server, const vbl_conn *conn, const char *what)
{
    if (!conn)
        return;
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    char line[2 * RPC_TEXT_MAX];
    (void)snprintf(line, sizeof line, "%s %s: %s", what, info.remote, vbl_last_error());
    vbl_rpc_log(server, VBL_LOG_WARNING, line);
}

static void hear_request(struct member *member, const struct vbl_event *event)
{
    vbl_rpc_server *server = CONTAINER_OF(member, vbl_rpc_server, member);
    if (!server->listener)
        vbl_fail(-EPIPE, "the server is closing");
    else if (server->caller_count >= server->settings.options.max_connections)
        vbl_fail(-EBUSY, "there are %d connections already (raise max_connections)",
                 server->caller_count);
    else if (!vbl_rpc_caller_open(server, event))
        return;
    vbl_rpc_complain(server, event->conn, "turned away");
    vbl_close(event->conn);
}

void vbl_rpc_server_close(vbl_rpc_server *server)
{
    if (!server || !server->listener || is_inherited(server->rpc))
        return;
    vbl_listener_close(server->listener);
    server->listener = NULL;
    VBL_EACH (caller, struct caller, &server->callers, node)
        vbl_rpc_dismiss(caller);
    int linger_ms = server->settings.core.linger_ms;
    server->abort_at =
        vbl_now() + (uint64_t)MAX(linger_ms ? linger_ms : GRACE_MS, 0) * VBL_NS_PER_MS;
    vbl_deadlines_add(&server->rpc->deadlines, server->abort_at);
}

static void close_member(struct member *member)
{
    vbl_rpc_server_close(CONTAINER_OF(member, vbl_rpc_server, member));
}

static uint64_t expire(struct member *member, uint64_t now)
{
    vbl_rpc_server *server = CONTAINER_OF(member, vbl_rpc_server, member);
    if (now < server->abort_at)
        return server->abort_at;
    if (!server->caller_count)
        vbl_rpc_schedule(server->rpc, &server->task);
    VBL_EACH (caller, struct caller, &server->callers, node)
        vbl_rpc_link_end(&caller->link, false);
    return VBL_NO_DEADLINE;
}

static void destroy(struct member *member)
{
    vbl_rpc_server *server = CONTAINER_OF(member, vbl_rpc_server, member);
    for (struct caller *caller; (caller = VBL_POP(struct caller, &server->callers, node));)
        vbl_rpc_caller_free(caller);
    vbl_list_remove(&server->member.node);
    vbl_rpc_settings_free(&server->settings);
    buffer_free(&server->programs);
    free(server);
}

static void run(struct task *task)
{
    destroy(&CONTAINER_OF(task, vbl_rpc_server, task)->member);
}

int vbl_rpc_server_open(vbl_rpc *rpc, const char *address, const struct vbl_rpc_options *options,
                        vbl_rpc_server **server)
{
    vbl_rpc_server *made = malloc(sizeof *made);
    if (!made)
        return no_memory();
    *made = (vbl_rpc_server){.member = {.close = close_member,
                                        .expire = expire,
                                        .destroy = destroy,
                                        .key = new_key(rpc),
                                        .hear_request = hear_request},
                             .task.run = run,
                             .rpc = rpc,
                             .abort_at = VBL_NO_DEADLINE};
    vbl_list_init(&made->callers);
    vbl_list_append(&rpc->members, &made->member.node);
    struct settings *settings = &made->settings;
    int code = vbl_rpc_settings_read(settings, address, options, true);
    settings->core.owner = rpc;
    settings->core.user = made->member.key;
    if (code || (code = vbl_rpc_error_out(vbl_listen(rpc->loop, settings->core_address,
                                                     &settings->core, &made->listener)))) {
        destroy(&made->member);
        return code;
    }
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener_info(made->listener, &info);
    vbl_rpc_address_out(info.address, made->address, sizeof made->address);
    *server = made;
    return 0;
}

int vbl_rpc_server_info(const vbl_rpc_server *server, struct vbl_rpc_info *info)
{
    struct vbl_rpc_info ours = server->info;
    ours.address = server->address;
    ours.error = "";
    return vbl_sized_out(info, &ours, sizeof ours);
}
