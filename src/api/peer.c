/* A peer dials its addresses in turn, takes the other end's dials, and raises the user's events.
 *
 * Each end has at most one connection in the making. When two dials cross, the end with the lower
 * id keeps its own if that has reached the other, and asks the other to yield. */
#include <stdlib.h>

#include "api/peers.h"
#include "base/state.h"
#include "base/system.h"
#include "common/last_error.h"
#include "dial/dialler.h"

/* The data of a dial, an accept and a reject is a tag, then our version and our oldest. */
#define DATA_SIZE 12
#define VERSIONS "vblP"
#define YIELD "vblY"
#define AFTER_YIELD_MS 50

#define TO(state) VBL_TO(VBL_PEER_STATE_##state)

/* A peer goes from IDLE through DIALLING to UP, and then between UP and DOWN. A dial that fails
 * goes from DIALLING to DOWN. A peer also comes up when it dials us. */
static const struct vbl_state states[] = {
    [VBL_PEER_STATE_IDLE] = {"idle", TO(DIALLING) | TO(UP)},
    [VBL_PEER_STATE_DIALLING] = {"dialling", TO(UP) | TO(DOWN)},
    [VBL_PEER_STATE_UP] = {"up", TO(DOWN)},
    [VBL_PEER_STATE_DOWN] = {"down", TO(UP)},
};

static void set_state(vbl_peer *peer, enum vbl_peer_state state)
{
    VBL_TRANSITION(peer->table->loop, states, peer->state, state, "peer '%s'", peer->id);
}

static void write_tag(const vbl_peers *table, const char *tag, uint8_t bytes[DATA_SIZE])
{
    memcpy(bytes, tag, 4);
    vbl_put32(bytes + 4, table->options.version);
    vbl_put32(bytes + 8, table->options.oldest_version);
}

static bool has_tag(const struct vbl_event *event, const char *tag)
{
    return event->size >= DATA_SIZE && !memcmp(event->data, tag, 4);
}

/* A peer that sends no versions counts as version 0. */
static int check_version(const vbl_peer *peer, const struct vbl_event *event,
                         struct vbl_error *error)
{
    const struct vbl_peers_options *ours = &peer->table->options;
    const uint8_t *bytes = has_tag(event, VERSIONS) ? event->data : NULL;
    uint32_t version = bytes ? vbl_get32(bytes + 4) : 0, oldest = bytes ? vbl_get32(bytes + 8) : 0;
    if (version >= ours->oldest_version && oldest <= ours->version)
        return 0;
    return vbl_error_set(
        error, -EPROTO,
        "the peer '%s' speaks versions %u to %u, and we speak %u to %u (upgrade the older one)",
        peer->id, oldest, version, ours->oldest_version, ours->version);
}

/* ---- Dropping connections ---- */

static bool ignore(void *context, vbl_conn *conn, struct vbl_event *event)
{
    (void)context, (void)conn, (void)event;
    return false;
}

static void detach(vbl_conn **conn, void (*end)(vbl_conn *))
{
    if (!*conn)
        return;
    vbl_events_set_filter(*conn, (struct vbl_event_filter){.keep = ignore});
    end(*conn);
    *conn = NULL;
}

static void drop_pending(vbl_peer *peer)
{
    detach(&peer->pending, vbl_abort);
    peer->pending_ready = false;
}

static void drop_queue(vbl_peer *peer)
{
    vbl_block_put_all(&peer->table->loop->blocks, &peer->queue.head);
    peer->queued = 0;
}

/* ---- Up and down ---- */

static void go_up(vbl_peer *peer, struct vbl_event *event)
{
    vbl_conn *conn = peer->conn = peer->pending;
    peer->pending = NULL;
    peer->pending_ready = false;
    set_state(peer, VBL_PEER_STATE_UP);
    peer->next = 0;
    peer->up_at = conn->loop->now;
    vbl_unpause(conn);
    *event = (struct vbl_event){.type = VBL_PEER_UP, .conn = conn, .user = peer->user};
    struct vbl_saved_error saved;
    vbl_save_error(&saved);
    for (const struct vbl_block *block = peer->queue.head; block; block = block->next) {
        int code = vbl_send(conn, block->span.data, block->span.size, block->next ? VBL_MORE : 0);
        if (code) {
            vbl_conn_end(conn, VBL_BYE_ABORTED, code, "%s", vbl_last_error());
            vbl_restore_error(&saved);
            return;
        }
        peer->queued -= VBL_RECORD_HEAD + block->span.size;
    }
    drop_queue(peer);
}

static void go_down(vbl_peer *peer, size_t lost, struct vbl_event *event)
{
    set_state(peer, VBL_PEER_STATE_DOWN);
    *event = (struct vbl_event){.type = VBL_PEER_DOWN,
                                .status = peer->error.code,
                                .conn = event->conn,
                                .user = peer->user,
                                .size = lost + peer->queued};
    drop_queue(peer);
    /* The sentence outlives the peer, should that be removed before the batch is read. */
    const char *text =
        vbl_loop_lend(peer->table->loop, peer->error.text, strlen(peer->error.text) + 1);
    event->data = text ? text : "out of memory";
}

/* Waits for between half of the delay and all, so that peers who fell together do not come back
 * together. */
static void dial_after(vbl_peer *peer, uint64_t delay)
{
    uint32_t dice = 0;
    struct vbl_error unused;
    vbl_random(&dice, sizeof dice, &unused);
    vbl_alarm_in(peer->table->loop, &peer->alarm, delay / 2 + delay / 2 / 1024 * (dice % 1024));
}

static void back_off(vbl_peer *peer)
{
    const struct vbl_peers_options *options = &peer->table->options;
    uint64_t delay = vbl_ms(options->backoff_ms) << VBL_MIN(peer->rounds, 12);
    peer->rounds++;
    peer->next = 0;
    dial_after(peer, VBL_MIN(delay, vbl_ms(options->max_backoff_ms)));
}

static void pending_ended(vbl_peer *peer, const struct vbl_event *event)
{
    vbl_conn *conn = peer->pending;
    if (!conn->role->dials) {
        vbl_schedule(conn->loop, &peer->task);
    } else if (has_tag(event, YIELD)) {
        dial_after(peer, vbl_ms(AFTER_YIELD_MS));
    } else {
        if (!has_tag(event, VERSIONS) || !check_version(peer, event, &peer->error))
            peer->error = conn->status.error;
        peer->next++;
        vbl_schedule(conn->loop, &peer->task);
    }
    drop_pending(peer);
}

static bool pending_connected(vbl_peer *peer, struct vbl_event *event)
{
    vbl_conn *conn = peer->pending;
    struct vbl_error error;
    if (conn->role->dials && conn->framing->rules.has_hello && check_version(peer, event, &error)) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, error.code, "%s", error.text);
        vbl_inbox_discard(&conn->stream.inbox);
        return false;
    }
    if (!peer->conn) {
        go_up(peer, event);
        return true;
    }
    /* The peer has given the old one up. The user hears its last messages and its end first. */
    vbl_conn_end(peer->conn, VBL_BYE_ABORTED, -ECONNRESET, "the peer '%s' has connected anew",
                 peer->id);
    vbl_pause(conn, NULL);
    peer->pending_ready = true;
    return false;
}

static bool filter(void *context, vbl_conn *conn, struct vbl_event *event)
{
    vbl_peer *peer = context;
    if (event->type == VBL_PATH || event->type == VBL_RESUMING)
        return conn == peer->conn;
    if (event->type == VBL_CONNECTED)
        return pending_connected(peer, event);
    if (conn == peer->pending) {
        pending_ended(peer, event);
        return false;
    }
    peer->error = conn->status.error;
    if (!peer->error.code)
        vbl_error_set(&peer->error, -ECONNRESET, "the peer '%s' closed the connection", peer->id);
    go_down(peer, vbl_queued(conn), event);
    /* One that keeps falling as soon as it is up is not dialled ever faster. */
    if (conn->loop->now - peer->up_at >= vbl_ms(peer->table->options.max_backoff_ms))
        peer->rounds = 0;
    back_off(peer);
    if (peer->pending_ready)
        vbl_schedule(conn->loop, &peer->task);
    detach(&peer->conn, vbl_close);
    return true;
}

static void set_pending(vbl_peer *peer, vbl_conn *conn)
{
    peer->pending = conn;
    vbl_events_set_filter(conn, (struct vbl_event_filter){filter, peer});
    vbl_set_user(conn, peer->user);
}

/* ---- The peer's dials ---- */

bool vbl_peer_on_request(void *context, vbl_conn *conn, struct vbl_event *event)
{
    vbl_peers *table = context;
    vbl_peer *peer = has_tag(event, VERSIONS) ? vbl_peer_find(table, conn->params.peer_node) : NULL;
    vbl_events_set_filter(conn, (struct vbl_event_filter){.keep = peer ? ignore : NULL});
    if (!peer)
        return true;
    const struct vbl_dialler *ours = peer->pending ? peer->pending->dialler : NULL;
    bool keeps_own = ours && strcmp(table->connection.node, peer->id) < 0 &&
                     (vbl_dialler_is_welcomed(ours) || vbl_candidates_have_sent_hello(ours));
    struct vbl_error error;
    uint8_t bytes[DATA_SIZE];
    int mismatch = check_version(peer, event, &error);
    write_tag(table, keeps_own && !mismatch ? YIELD : VERSIONS, bytes);
    if (mismatch)
        vbl_handshake_failed(conn->loop, NULL, error.text);
    if (mismatch || keeps_own) {
        vbl_reject(conn, bytes, sizeof bytes);
        return false;
    }
    drop_pending(peer);
    set_pending(peer, conn);
    vbl_accept(conn, bytes, sizeof bytes);
    return false;
}

/* ---- Our dials ---- */

static bool dial_next(vbl_peer *peer)
{
    const char *address = peer->addresses[peer->next];
    struct vbl_options options = vbl_peers_connection(peer->table, address, peer->id);
    uint8_t bytes[DATA_SIZE];
    write_tag(peer->table, VERSIONS, bytes);
    options.data = options.peer_node ? bytes : NULL;
    options.data_size = options.peer_node ? sizeof bytes : 0;
    vbl_conn *conn;
    struct vbl_saved_error saved;
    vbl_save_error(&saved);
    int code = vbl_dial(peer->table->loop, address, &options, &conn);
    if (code)
        vbl_error_set(&peer->error, code, "%s", vbl_last_error());
    else
        set_pending(peer, conn);
    vbl_restore_error(&saved);
    return !code;
}

static void run(struct vbl_task *task)
{
    vbl_peer *peer = CONTAINER_OF(task, vbl_peer, task);
    struct vbl_batch *batch = &peer->table->loop->batch;
    if (vbl_postpone_if_away(peer->table->loop, task))
        return;
    if (!peer->conn && peer->pending_ready)
        go_up(peer, vbl_emit(batch, VBL_NONE, NULL, NULL));
    if (peer->conn || peer->pending || peer->state == VBL_PEER_STATE_IDLE || peer->alarm.at)
        return;
    for (; peer->next < peer->count; peer->next++)
        if (dial_next(peer))
            return;
    if (!peer->count)
        vbl_error_set(&peer->error, -EDESTADDRREQ, "the peer '%s' has no address", peer->id);
    else
        back_off(peer);
    if (peer->state != VBL_PEER_STATE_DOWN)
        go_down(peer, 0, vbl_emit(batch, VBL_NONE, NULL, NULL));
}

static void on_alarm(struct vbl_alarm *alarm)
{
    vbl_peer *peer = CONTAINER_OF(alarm, vbl_peer, alarm);
    vbl_schedule(peer->table->loop, &peer->task);
}

/* ---- The program's calls ---- */

int vbl_peer_add(vbl_peers *peers, const char *id, void *user, vbl_peer **peer)
{
    VBL_ENTER(peers->loop);
    if (!id || !*id || strlen(id) > VBL_NODE_MAX || !strcmp(id, peers->connection.node))
        return VBL_FAIL(-EINVAL, "a peer's id has 1 to %d bytes, and is not our own", VBL_NODE_MAX);
    if (vbl_peer_find(peers, id))
        return VBL_FAIL(-EEXIST, "the peer '%s' is in the table already", id);
    vbl_peer *made = malloc(sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    *made = (vbl_peer){.table = peers, .user = user, .task.run = run, .alarm.fire = on_alarm};
    vbl_print(made->id, sizeof made->id, "%s", id);
    vbl_list_add(&peers->peers, &made->node);
    if (peer)
        *peer = made;
    return 0;
}

static void free_addresses(char **addresses, size_t count)
{
    while (count)
        free(addresses[--count]);
}

void vbl_peer_remove(vbl_peer *peer)
{
    if (!peer)
        return;
    VBL_ENTER(peer->table->loop);
    detach(&peer->conn, vbl_close);
    drop_pending(peer);
    drop_queue(peer);
    vbl_cancel(&peer->task);
    vbl_alarm_stop(peer->table->loop, &peer->alarm);
    free_addresses(peer->addresses, peer->count);
    vbl_list_remove(&peer->node);
    free(peer);
}

static int check_address(const vbl_peer *peer, const char *address)
{
    struct vbl_options options = vbl_peers_connection(peer->table, address, peer->id);
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    struct vbl_saved_error saved;
    vbl_save_error(&saved);
    int code = vbl_read_arguments(address, &options, &parsed, &settings, &(struct vbl_span){0});
    /* A forbidden path is passed over like any that fails. */
    if (code != -EPERM)
        return code;
    vbl_restore_error(&saved);
    return 0;
}

int vbl_peer_set_addresses(vbl_peer *peer, const char *const *addresses, size_t count)
{
    VBL_ENTER(peer->table->loop);
    char *copies[VBL_PEER_ADDRESSES];
    if (count > VBL_PEER_ADDRESSES)
        return VBL_FAIL(-EINVAL, "a peer has at most %d addresses", VBL_PEER_ADDRESSES);
    bool same = count == peer->count;
    for (size_t i = 0; i < count; i++) {
        int code = check_address(peer, addresses[i]);
        if (code || !(copies[i] = strdup(addresses[i]))) {
            free_addresses(copies, i);
            return code ? code : VBL_NO_MEMORY();
        }
        same = same && !strcmp(copies[i], peer->addresses[i]);
    }
    free_addresses(peer->addresses, peer->count);
    vbl_copy(peer->addresses, copies, count * sizeof *copies);
    peer->count = count;
    if (same)
        return 0;
    if (peer->pending && peer->pending->role->dials)
        drop_pending(peer);
    peer->next = peer->rounds = 0;
    vbl_alarm_stop(peer->table->loop, &peer->alarm);
    vbl_schedule(peer->table->loop, &peer->task);
    return 0;
}

void vbl_peer_dial(vbl_peer *peer)
{
    VBL_ENTER(peer->table->loop);
    if (peer->state != VBL_PEER_STATE_IDLE)
        return;
    set_state(peer, VBL_PEER_STATE_DIALLING);
    vbl_schedule(peer->table->loop, &peer->task);
}

int vbl_peer_send(vbl_peer *peer, const void *data, size_t size, int flags)
{
    VBL_ENTER(peer->table->loop);
    const vbl_peers *table = peer->table;
    if (flags & ~VBL_MORE)
        return vbl_fail_const(-EINVAL, "vbl_peer_send takes no flag but VBL_MORE");
    if (peer->conn && !vbl_conn_has_ended(peer->conn))
        return vbl_send(peer->conn, data, size, flags);
    if (peer->conn || peer->state == VBL_PEER_STATE_DOWN)
        return VBL_FAIL(-EHOSTDOWN, "the peer '%s' is down: %s", peer->id,
                        (peer->conn ? &peer->conn->status.error : &peer->error)->text);
    if (size > table->max_message)
        return VBL_FAIL(-EMSGSIZE, "a message of %zu bytes is over the limit (raise max_message)",
                        size);
    if (peer->queued && peer->queued + VBL_RECORD_HEAD + size > table->send_queue)
        return vbl_fail_const(-EAGAIN, "the peer's queue is full (wait for VBL_PEER_UP)");
    struct vbl_block *block = vbl_block_copy((struct vbl_span){data, size});
    if (!block)
        return VBL_NO_MEMORY();
    vbl_chain_add(&peer->queue, block);
    peer->queued += VBL_RECORD_HEAD + size;
    vbl_peer_dial(peer);
    return 0;
}

vbl_conn *vbl_peer_conn(const vbl_peer *peer)
{
    return peer->conn;
}
