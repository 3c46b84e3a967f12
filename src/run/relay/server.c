#include "run/relay/server.h"

#include <stdlib.h>
#include <syslog.h>
#include <unistd.h>

#include "base/system.h"
#include "run/relay/bridge.h"

#define MAX_BRIDGES 4096
#define MAX_PROGRAMS 4096
#define TICK_MS 1000
#define SPIN (50 * VBL_US)
#define MAX_RETRY_MS 50 /* Nothing says that a full lane has room again. */
#define BATCH 64

/* A process that has greeted us. */
struct program {
    struct vbl_list node;
    pid_t pid;
};

static void wake(struct server *server, struct bridge *bridge)
{
    if (!bridge->lanes || vbl_listed(&bridge->awake))
        return;
    vbl_list_append(&server->awake, &bridge->awake);
    bridge_set_asleep(bridge, false);
}

/* It is freed after the batch of events, which may still name it. */
static void end(struct server *server, struct bridge *bridge, bool orderly)
{
    if (bridge->is_over)
        return;
    bridge->is_over = true;
    if (bridge->bell >= 0 && !bridge->lanes)
        letter_send(bridge->bell,
                    &(struct letter){&(uint8_t){bridge->refusal}, 1, .fds = {-1, -1}});
    vbl_watch_close(bridge->watch);
    vbl_close_failed(bridge->bell, 0);
    if (bridge->conn)
        vbl_set_user(bridge->conn, NULL);
    (orderly ? vbl_close : vbl_abort)(bridge->conn);
    bridge_unlink(bridge);
    vbl_list_remove(&bridge->awake);
    vbl_list_move(&server->over, &bridge->node);
    server->bridge_count--;
}

static struct bridge *open_bridge(struct server *server, const char *name, bool dialled)
{
    struct bridge *bridge = server->bridge_count < MAX_BRIDGES ? malloc(sizeof *bridge) : NULL;
    if (!bridge)
        return NULL;
    *bridge = (struct bridge){.dialled = dialled,
                              .deadline = vbl_clock() + RELAY_MEETING,
                              .refusal = RELAY_NO_PEER,
                              .bell = -1};
    vbl_print(bridge->name, sizeof bridge->name, "%s", name);
    vbl_list_init(&bridge->queue);
    vbl_list_append(&server->bridges, &bridge->node);
    server->bridge_count++;
    return bridge;
}

/* Where the socket was accepted, either the program or the other host comes first. */
static struct bridge *find_half(struct server *server, const char *name, bool has_program)
{
    VBL_EACH (bridge, struct bridge, &server->bridges, node)
        if (!bridge->dialled && !strcmp(bridge->name, name) &&
            (has_program ? !bridge->conn && !bridge->lanes : bridge->bell < 0))
            return bridge;
    return open_bridge(server, name, false);
}

static void accept_if_whole(struct server *server, struct bridge *bridge)
{
    if (bridge->conn && bridge->bell >= 0 && vbl_accept(bridge->conn, NULL, 0))
        end(server, bridge, false);
}

/* ---- Programs ---- */

static bool is_inside(const struct server *server, struct relay_request *request)
{
    struct vbl_networks own;
    struct vbl_error error;
    request->networks[sizeof request->networks - 1] = 0;
    return !vbl_networks_parse(request->networks, &own, &error) && own.count &&
           !vbl_networks_check(&own, &request->ends.remote, &error) &&
           !vbl_networks_check(&server->networks, &request->ends.remote, &error);
}

static void dial(struct server *server, struct bridge *bridge, struct ends ends)
{
    struct vbl_options options = server->options;
    struct vbl_ip_text source = vbl_ip_host_text(&ends.local);
    options.user = bridge;
    options.source = source.text;
    options.data = bridge->name;
    options.data_size = strlen(bridge->name);
    vbl_ip_set_port(&ends.remote, (uint16_t)server->port);
    if (vbl_dial(server->loop, vbl_ip_text(&ends.remote).text, &options, &bridge->conn))
        end(server, bridge, false);
}

/* Returns a refusal, or RELAY_LINKED if it has taken the socket for the answer. */
static enum relay_answer take_request(struct server *server, struct relay_request *request,
                                      int bell)
{
    const struct ends *ends = &request->ends;
    if (!is_inside(server, request))
        return RELAY_OUTSIDE;
    char name[sizeof((struct bridge *)0)->name];
    vbl_print(name, sizeof name, "%s/%s",
              vbl_ip_text(request->dialled ? &ends->local : &ends->remote).text,
              vbl_ip_text(request->dialled ? &ends->remote : &ends->local).text);
    struct bridge *bridge =
        request->dialled ? open_bridge(server, name, true) : find_half(server, name, false);
    if (!bridge)
        return RELAY_BUSY;
    bridge->bell = bell;
    bridge->any_path = request->any_path;
    if (vbl_watch_open(server->loop, bell, VBL_IN, bridge, &bridge->watch))
        end(server, bridge, false);
    else if (request->dialled)
        dial(server, bridge, *ends);
    else
        accept_if_whole(server, bridge);
    return RELAY_LINKED;
}

static void take_greeting(struct server *server, pid_t pid)
{
    VBL_EACH (program, struct program, &server->programs, node)
        if (program->pid == pid)
            return;
    struct program *program =
        pid && server->program_count < MAX_PROGRAMS ? malloc(sizeof *program) : NULL;
    if (!program)
        return;
    *program = (struct program){.pid = pid};
    vbl_list_append(&server->programs, &program->node);
    server->program_count++;
}

static bool is_ip(const union vbl_ip *ip)
{
    return ip->any.sa_family == AF_INET || ip->any.sa_family == AF_INET6;
}

static void read_box(struct server *server)
{
    for (int i = 0; i < BATCH; i++) {
        struct relay_request request;
        struct letter letter = {.data = &request, .size = sizeof request};
        if (letter_receive(server->box, &letter, 0))
            return;
        take_greeting(server, letter.sender.pid);
        if (letter.size == sizeof request && is_ip(&request.ends.local) &&
            is_ip(&request.ends.remote) &&
            proof_holds(letter.fds[1], &request.ends, letter.fds[0])) {
            uint8_t answer = (uint8_t)take_request(server, &request, letter.fds[0]);
            if (answer == RELAY_LINKED)
                letter.fds[0] = -1;
            else
                letter_send(letter.fds[0], &(struct letter){&answer, 1, .fds = {-1, -1}});
        }
        letter_close(&letter);
    }
}

/* ---- Other hosts ---- */

static void take_dial(struct server *server, const struct vbl_event *event)
{
    char name[sizeof((struct bridge *)0)->name];
    vbl_print(name, sizeof name, "%.*s", (int)event->size, (const char *)event->data);
    struct bridge *bridge = find_half(server, name, true);
    if (!bridge) {
        vbl_reject(event->conn, NULL, 0);
        return;
    }
    bridge->conn = event->conn;
    vbl_set_user(event->conn, bridge);
    accept_if_whole(server, bridge);
}

/* A connection that starts on TCP may still rise to RDMA. A message shows that the other end has
 * seen it do so. */
static void link_if_worthwhile(struct server *server, struct bridge *bridge, bool peer_has)
{
    struct vbl_conn_info info = VBL_INIT(info);
    if (bridge->lanes || vbl_conn_info(bridge->conn, &info))
        return;
    bridge->refusal = RELAY_NO_RDMA;
    bool may_rise = !bridge->dialled || strstr(info.why_not_rdma, "still being tried");
    if (info.path == VBL_RDMA || bridge->any_path || peer_has ? !bridge_link(bridge) : !may_rise)
        end(server, bridge, false);
}

static void take_event(struct server *server, const struct vbl_event *event)
{
    struct bridge *bridge = event->user;
    if (event->type == VBL_CLOSED || event->type == VBL_EOF) {
        if (bridge)
            vbl_set_user(event->conn, bridge->conn = NULL);
        vbl_close(event->conn);
    }
    if (!bridge || bridge->is_over)
        return;
    if (event->type == VBL_READY)
        bridge_hear_bell(bridge);
    else if (event->type == VBL_CONNECTED || event->type == VBL_PATH || event->type == VBL_MESSAGE)
        link_if_worthwhile(server, bridge, event->type == VBL_MESSAGE);
    if (bridge->is_over)
        return;
    bool has_failed = event->type == VBL_MESSAGE
                          ? !bridge_hear(bridge, event->data, event->size)
                          : !bridge->lanes && (event->type == VBL_CLOSED || !bridge->deadline);
    if (has_failed)
        end(server, bridge, false);
    else
        wake(server, bridge);
}

/* ---- The loop ---- */

static void tick(struct server *server)
{
    uint64_t now = vbl_clock();
    VBL_EACH (bridge, struct bridge, &server->bridges, node) {
        if (bridge->lanes)
            bridge_trim(bridge);
        else if (now > bridge->deadline)
            end(server, bridge, false);
    }
    VBL_EACH (program, struct program, &server->programs, node) {
        if (!vbl_process_has_ended(program->pid))
            continue;
        vbl_list_remove(&program->node);
        free(program);
        server->program_count--;
    }
}

/* Returns how long the loop may then wait. */
static int run_bridges(struct server *server)
{
    uint64_t now = vbl_clock(), idle = now - server->active_at;
    VBL_EACH (bridge, struct bridge, &server->awake, awake) {
        bool sleeps = idle > SPIN && vbl_list_empty(&bridge->queue);
        if (idle > SPIN)
            bridge_set_asleep(bridge, true);
        enum progress progress = bridge_run(bridge);
        if (progress == BRIDGE_MOVED)
            server->active_at = now;
        if (progress == BRIDGE_DONE || progress == BRIDGE_BROKEN)
            end(server, bridge, progress == BRIDGE_DONE);
        else if (sleeps && progress == BRIDGE_IDLE)
            vbl_list_remove(&bridge->awake);
    }
    if (vbl_list_empty(&server->awake))
        return -1;
    idle = now - server->active_at;
    return idle <= SPIN ? 0 : (int)VBL_MIN(1 + idle / VBL_MS / 8, MAX_RETRY_MS);
}

int server_run(struct server *server)
{
    vbl_timer *timer;
    vbl_watch *watch;
    int count = vbl_timer_open(server->loop, NULL, &timer);
    if (count || (count = vbl_watch_open(server->loop, server->box, VBL_IN, server, &watch)))
        return count;
    vbl_timer_set(timer, TICK_MS, TICK_MS);
    struct vbl_event events[BATCH];
    for (int idle_ticks = 0; idle_ticks < 2 && count >= 0;) {
        count = vbl_wait(server->loop, events, BATCH, run_bridges(server));
        for (const struct vbl_event *event = events; event < events + count; event++) {
            if (event->type == VBL_TIMER) {
                tick(server);
                idle_ticks = server->program_count || server->bridge_count ? 0 : idle_ticks + 1;
            } else if (event->type == VBL_WAKE) { /* SIGHUP. It has no terminal to tell. */
                if (vbl_keyring_reload(server->options.keyring))
                    syslog(LOG_DAEMON | LOG_ERR, "verbline run: %s", vbl_last_error());
            } else if (event->user == server) {
                read_box(server);
                idle_ticks = 0;
            } else if (event->type == VBL_REQUEST) {
                take_dial(server, event);
            } else {
                take_event(server, event);
            }
        }
        for (struct bridge *bridge; (bridge = VBL_POP(struct bridge, &server->over, node));)
            free(bridge);
    }
    vbl_watch_close(watch);
    return VBL_MIN(count, 0);
}
