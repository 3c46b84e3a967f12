/* A client's connections. One takes new calls, and earlier ones last until their calls have ended.
 * A call stays queued until a connection is ready for it, so that it can take the next instead. */
#include "call/client.h"

#define FIRST_BACKOFF_MS 2
#define MAX_BACKOFF_MS 500

static void fail_queued(vbl_client *client, int status, const char *why)
{
    VBL_EACH (call, struct vbl_pending_call, &client->queued, node)
        vbl_outcome_fail(client, call, status, why);
}

/* The clock's low digits spread a restarted server's clients out. */
static void back_off(vbl_client *client)
{
    uint64_t now = vbl_now(), pause = vbl_ms(client->backoff_ms);
    client->dial_at = now + pause / 2 + now % (pause / 2 + 1);
    client->backoff_ms = VBL_MIN(VBL_MAX(2 * client->backoff_ms, FIRST_BACKOFF_MS), MAX_BACKOFF_MS);
}

int vbl_client_links_dial(vbl_client *client)
{
    back_off(client);
    struct vbl_client_link *link = calloc(1, sizeof *link);
    if (!link)
        return VBL_NO_MEMORY();
    struct vbl_call_greeting greeting = vbl_greeting_write((struct vbl_credit){0});
    struct vbl_options options = client->settings.connection;
    options.user = link;
    options.data = greeting.bytes;
    options.data_size = sizeof greeting.bytes;
    int code = vbl_dial(client->loop, client->address, &options, &link->wire.conn);
    if (code) {
        free(link);
        return code;
    }
    vbl_list_append(&client->links, &link->node);
    client->link = link;
    return 0;
}

/* Ends its calls. It is freed at VBL_CLOSED. */
static void end(vbl_client *client, struct vbl_client_link *link, int status, const char *why)
{
    link->has_ended = true;
    if (client->link == link)
        client->link = NULL;
    VBL_EACH (call, struct vbl_pending_call, &client->sent, node) {
        if (call->link == link)
            vbl_outcome_fail(client, call, status, why);
    }
    vbl_abort(link->wire.conn);
}

static void retire(vbl_client *client, struct vbl_client_link *link)
{
    if (client->link == link)
        client->link = NULL;
    if (!link->calls) {
        link->has_ended = true;
        vbl_close(link->wire.conn);
    }
}

void vbl_client_links_abort(vbl_client *client)
{
    fail_queued(client, -ECANCELED, "");
    VBL_EACH (link, struct vbl_client_link, &client->links, node)
        end(client, link, -ECANCELED, "");
}

/* ---- Sending ---- */

int vbl_client_links_send(vbl_client *client, struct vbl_pending_call *call,
                          const struct vbl_body *body, int flags)
{
    struct vbl_client_link *link = client->link;
    if (!link || !link->is_up || link->is_resuming || link->is_full ||
        !vbl_credit_allows(link->limit, link->used, body->size))
        return -EAGAIN;
    int code =
        vbl_wire_send(&link->wire, &(struct vbl_head){VBL_KIND_CALL, .id = call->id}, body, flags);
    if (code == -EPIPE)
        retire(client, link);
    if (code) {
        link->is_full = code == -EAGAIN;
        return code == -EPIPE ? -EAGAIN : code;
    }
    call->link = link;
    link->calls++;
    link->used.requests++;
    link->used.bytes += body->size;
    vbl_list_move(&client->sent, &call->node);
    return 0;
}

/* Whether the next queued call is sure to leave too, unless the connection is backed up. */
static bool has_follower(const vbl_client *client, const struct vbl_pending_call *call)
{
    if (!client->link || call->node.next == &client->queued)
        return false;
    struct vbl_credit used = client->link->used;
    size_t size = CONTAINER_OF(call->node.next, struct vbl_pending_call, node)->outcome.body.size;
    used = (struct vbl_credit){used.requests + 1, used.bytes + call->outcome.body.size};
    return size < VBL_LARGE_BODY / 2 && vbl_credit_allows(client->link->limit, used, size);
}

void vbl_client_links_flush(vbl_client *client)
{
    VBL_EACH (call, struct vbl_pending_call, &client->queued, node) {
        struct vbl_body *body = &call->outcome.body;
        int code =
            vbl_client_links_send(client, call, body, has_follower(client, call) ? VBL_MORE : 0);
        if (code == -EAGAIN)
            break;
        if (code) {
            vbl_outcome_fail(client, call, code, vbl_last_error());
        } else {
            client->queued_bytes -= body->size;
            vbl_body_free(body);
        }
    }
    if (client->link || vbl_list_empty(&client->queued))
        return;
    int code = 0;
    if (vbl_now() < client->dial_at)
        vbl_deadlines_add(&client->deadlines, client->dial_at);
    else if ((code = vbl_client_links_dial(client)))
        fail_queued(client, code, vbl_last_error());
}

/* ---- Events ---- */

static int take_reply(vbl_client *client, struct vbl_client_link *link, const struct vbl_head *head,
                      struct vbl_body *body)
{
    struct vbl_pending_call *call = vbl_outcome_find(client, head->id);
    if (head->kind != VBL_KIND_REPLY || head->call_size > link->used.bytes ||
        (call ? call->link != link : link->used.requests == link->calls)) {
        vbl_body_free(body);
        return vbl_wire_breach();
    }
    link->used.requests--;
    link->used.bytes -= head->call_size;
    client->backoff_ms = 0;
    if (call)
        vbl_outcome_answer(client, call, head->status, body);
    else
        vbl_body_free(body);
    return 0;
}

static void take_message(vbl_client *client, struct vbl_client_link *link,
                         const struct vbl_event *event)
{
    struct vbl_head head;
    struct vbl_body body;
    int code = vbl_wire_receive(&link->wire, event, &head, &body);
    if (code > 0 && head.kind == VBL_KIND_GO_AWAY && !body.size)
        retire(client, link);
    else if (code > 0)
        code = take_reply(client, link, &head, &body);
    if (code < 0)
        end(client, link, code, vbl_last_error());
}

static void take_welcome(vbl_client *client, struct vbl_client_link *link,
                         const struct vbl_event *event)
{
    link->is_up = vbl_greeting_read(event, &link->limit);
    client->why_not.code = 0;
    client->has_connected = true;
    if (link->is_up)
        return;
    end(client, link, -EPROTO, "");
    fail_queued(client, -EPROTO, "the server speaks verbline, but takes no calls");
}

/* A name or a device that has worked may be back. On iWARP, a listener that is just closing looks
 * like a stranger. */
static bool is_hopeless(const vbl_client *client, int status)
{
    if (status == -ENXIO || status == -ENODEV)
        return !client->has_connected;
    if (status == -EPROTO)
        return client->why_not.code == -EPROTO;
    return status == -ENOKEY || status == -EKEYREJECTED || status == -ESTALE || status == -EPERM ||
           status == -ENOPROTOOPT || status == -EFBIG || status == -EACCES;
}

static void take_end(vbl_client *client, struct vbl_client_link *link,
                     const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info, );
    vbl_conn_info(event->conn, &info);
    const char *why = *info.error ? info.error : "the server closed the connection";
    bool busy = event->status == -EACCES && vbl_greeting_read(event, &link->limit);
    if (!link->is_up) {
        if (!busy && is_hopeless(client, event->status))
            fail_queued(client, event->status, why);
        vbl_error_set(&client->why_not, event->status ? event->status : -ECONNRESET, "%s",
                      busy ? "the server is draining, or has all the clients that it takes" : why);
    }
    end(client, link, -ECONNRESET, why);
}

static void take_event(vbl_client *client, struct vbl_client_link *link,
                       const struct vbl_event *event)
{
    enum vbl_event_type type = event->type;
    if (type == VBL_MESSAGE || type == VBL_LARGE)
        take_message(client, link, event);
    else if (type == VBL_CONNECTED)
        take_welcome(client, link, event);
    else if (type == VBL_RESUMING || type == VBL_PATH)
        link->is_resuming = type == VBL_RESUMING;
    else if (type == VBL_WRITABLE)
        link->is_full = false;
    else if (type == VBL_CLOSED || type == VBL_EOF)
        take_end(client, link, event);
}

void vbl_client_links_hear(vbl_client *client, const struct vbl_event *event)
{
    struct vbl_client_link *link = event->user;
    if (event->type == VBL_SENT)
        vbl_buffer_put((vbl_buffer *)event->data);
    else if (!link->has_ended)
        take_event(client, link, event);
    if (event->type != VBL_CLOSED)
        return;
    vbl_wire_close(&link->wire);
    vbl_list_unlink(&link->node);
    free(link);
}
