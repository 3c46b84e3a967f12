/* forward: joins each incoming connection to a new one to the target. Messages stay whole where
 * the other side takes their size, since some raw peers depend on their bounds. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "commands.h"
#include "common/list.h"
#include "forward_metrics.h"
#include "metrics.h"
#include "report.h"

/* After a successor has come, clients that were half way in have this long to say hello. */
#define LAST_CALL_MS 1000

struct side {
    struct pair *pair;
    const char *address;
    struct side_counts *ended;
    vbl_conn *conn; /* NULL after VBL_CLOSED */
    size_t passed;  /* of a message that was put back */
    bool shut;      /* it has taken all that it will be sent */
    bool lost_data; /* some of what it sent came too late for the other side */
};

struct pair {
    struct side client, target;
    bool joined;
    struct vbl_list node;
};

struct forward {
    struct session *session;
    struct vbl_list pairs;
    struct side_counts ended_clients, ended_targets;
};

static struct side *opposite(struct side *side)
{
    return side == &side->pair->client ? &side->pair->target : &side->pair->client;
}

static bool is_raw(const char *address)
{
    return address_parts(address).raw;
}

/* Points the session at one of the two addresses. */
static struct session *facing(struct session *session, const char *address)
{
    session->address = address;
    session->options.keyring = is_raw(address) ? NULL : session->keyring;
    session->options.encrypt = !is_raw(address) && session->args->encrypt;
    return session;
}

/* The request is answered once the target has, so that the client hears why it cannot be had. */
static void on_request(struct forward *forward, vbl_conn *conn)
{
    struct session *session = forward->session;
    const struct args *args = session->args;
    struct pair *pair = malloc(sizeof *pair);
    if (!pair) {
        fail("out of memory");
        vbl_abort(conn);
        return;
    }
    *pair = (struct pair){
        .client = {.pair = pair,
                   .address = args->address,
                   .ended = &forward->ended_clients,
                   .conn = conn},
        .target = {.pair = pair, .address = args->target, .ended = &forward->ended_targets}};
    if (session_dial(facing(session, args->target), &pair->target.conn) != STATUS_OK) {
        turn_down(conn, "it cannot dial its target");
        free(pair);
        return;
    }
    vbl_list_append(&forward->pairs, &pair->node);
    vbl_set_user(pair->target.conn, &pair->target);
    vbl_set_user(conn, &pair->client);
}

static void abort_pair(struct pair *pair)
{
    vbl_abort(pair->client.conn);
    vbl_abort(pair->target.conn);
}

static void join(struct pair *pair)
{
    pair->joined = pair->client.conn && vbl_accept(pair->client.conn, NULL, 0) == 0;
    if (!pair->joined)
        abort_pair(pair);
}

static int send_rest(struct side *from, vbl_conn *to, const struct vbl_event *message, int flags)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(to, &info);
    do {
        size_t left = message->size - from->passed;
        size_t size = left < info.max_message ? left : info.max_message;
        int error = vbl_send(to, (const char *)message->data + from->passed, size, flags);
        if (error < 0)
            return error;
        from->passed += size;
    } while (from->passed < message->size);
    return 0;
}

static void pass_on(const struct session *session, struct side *from, struct vbl_event *message)
{
    vbl_conn *to = opposite(from)->conn;
    int more = session->next < session->count ? VBL_MORE : 0;
    int error = to ? send_rest(from, to, message, more) : -EPIPE;
    if (error == -EAGAIN)
        error = vbl_pause(from->conn, message);
    else
        from->passed = 0;
    /* After -EPIPE the other side's VBL_CLOSED says how this one is to end. */
    from->lost_data |= error == -EPIPE;
    if (error < 0 && error != -EPIPE) {
        fail("%s", vbl_last_error());
        abort_pair(from->pair);
    }
}

static void close_if_done(struct pair *pair)
{
    if (!pair->client.shut || !pair->target.shut)
        return;
    vbl_close(pair->client.conn);
    vbl_close(pair->target.conn);
}

static void on_eof(struct side *side)
{
    struct side *other = opposite(side);
    int error = other->conn ? vbl_shutdown(other->conn) : 0;
    if (error == -ENOMEM) {
        abort_pair(side->pair);
    } else if (error == -ENOTSUP) { /* raw RDMA, where only a close can tell it */
        other->shut = true;
        close_if_done(side->pair);
    }
}

/* An end of stream is confirmed only once the other side has, so a sender hears of the far end. */
static void on_shutdown(struct side *side)
{
    struct side *other = opposite(side);
    side->shut = true;
    if (!other->conn && side->lost_data) {
        vbl_abort(side->conn);
    } else if (other->conn) {
        vbl_confirm_eof(other->conn);
        close_if_done(side->pair);
    }
}

/* A close would confirm what was lost. Such a side gets all that is for it, and then an abort. */
static void close_after_opposite(struct side *side)
{
    if (!side->lost_data || is_raw(side->address))
        vbl_close(side->conn);
    else if (side->shut || vbl_shutdown(side->conn) == -ENOMEM)
        vbl_abort(side->conn);
}

static void on_closed(struct side *side, int status)
{
    struct pair *pair = side->pair;
    vbl_conn *other = opposite(side)->conn;
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(side->conn, &info);
    bool failed = status < 0 && status != -ECANCELED;
    side_count_closed(side->ended, side->conn, failed);
    if (failed)
        fail("%s: %s", side == &pair->target ? "target" : "client", info.error);

    if (!other)
        vbl_list_unlink(&pair->node);
    else if (status == 0)
        close_after_opposite(opposite(side));
    else if (!pair->joined && side == &pair->target)
        turn_down(other, info.error);
    else
        vbl_abort(other);
    vbl_close(side->conn);
    side->conn = NULL;
    if (!other)
        free(pair);
}

static void on_event(struct session *session, struct side *side, struct vbl_event *event)
{
    switch (event->type) {
    case VBL_CONNECTED:
    case VBL_PATH:
    case VBL_RESUMING:
        if (!is_raw(side->address))
            session_say_path(facing(session, side->address), event);
        if (!side->pair->joined)
            join(side->pair);
        break;
    case VBL_MESSAGE:
        pass_on(session, side, event);
        break;
    case VBL_WRITABLE:
        if (opposite(side)->conn)
            vbl_unpause(opposite(side)->conn);
        break;
    case VBL_EOF:
        on_eof(side);
        break;
    case VBL_SHUTDOWN:
        on_shutdown(side);
        break;
    case VBL_CLOSED:
        on_closed(side, event->status);
        break;
    default:
        break;
    }
}

static void add_metrics(void *context, vbl_metrics *page)
{
    const struct forward *forward = context;
    struct side_counts clients = forward->ended_clients, targets = forward->ended_targets;
    VBL_EACH (pair, struct pair, &forward->pairs, node) {
        side_count_open(&clients, pair->client.conn);
        side_count_open(&targets, pair->target.conn);
    }
    side_put(&clients, "{side=\"client\"}", page);
    side_put(&targets, "{side=\"target\"}", page);
}

static int start(struct session *session)
{
    const struct args *args = session->args;
    if (args->key_file && is_raw(args->address) && is_raw(args->target))
        return misuse("--key-file would protect nothing: both addresses are raw");
    take_all_descriptors();               /* each pair has several */
    session->options.linger_ms = INT_MAX; /* a reader may be as slow as it likes */
    session->options.confirm_eof = true;
    int status = session_keep_key(session);
    if (status != STATUS_OK)
        return status;

    /* This finds a bad target now. Nothing is sent before the loop runs. */
    vbl_conn *trial;
    status = session_dial(facing(session, args->target), &trial);
    if (status != STATUS_OK)
        return status;
    vbl_abort(trial);
    return session_listen(facing(session, args->address));
}

static void serve(struct forward *forward)
{
    struct session *session = forward->session;
    int patience_ms = -1;
    for (struct vbl_event *event;
         (event = session_next(session, vbl_list_empty(&forward->pairs) ? patience_ms : -1));) {
        if (event->type == VBL_REQUEST) {
            on_request(forward, event->conn);
        } else if (event->type == VBL_REPLACED) {
            say("a successor has taken over; ending with the last connection");
            metrics_stop();
            patience_ms = LAST_CALL_MS;
        } else if (event->user) {
            on_event(session, event->user, event);
        }
    }
}

int run_forward(struct session *session)
{
    struct forward forward = {.session = session};
    vbl_list_init(&forward.pairs);
    session->add_metrics = add_metrics;
    session->metrics_context = &forward;
    int status = start(session);
    if (status != STATUS_OK)
        return status;
    serve(&forward);
    session->add_metrics = NULL;
    VBL_EACH (pair, struct pair, &forward.pairs, node) {
        abort_pair(pair);
        free(pair);
    }
    return session->broken ? STATUS_FAILED : STATUS_OK;
}
