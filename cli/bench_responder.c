/* A client gets two buffers of a fixed size and one round at a time. One that speaks out of turn,
 * or does not read its answers, is aborted. */
#include "bench_responder.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench_round.h"

enum state {
    IDLE,
    PREPARED,  /* for a round that waits for SEND or CHECK */
    TAKING,    /* the messages are the round's */
    SENDING,   /* until CHECK */
    RETURNING, /* CHECK waits for VBL_SENT */
    REVOKING,
    REVOKED, /* until CHECK */
    ABORTED, /* the batch at hand may have more of its messages */
};

struct client {
    struct responder *responder;
    struct side side;
    enum state state;
    uint64_t handle;
    bool uses_xrc;
    struct vbl_list link;
};

void responder_open(struct responder *responder, vbl_loop *loop, vbl_listener *listener,
                    const struct vbl_options *options)
{
    *responder = (struct responder){.loop = loop, .listener = listener, .options = options};
    vbl_list_init(&responder->clients);
}

static bool answer(struct client *client, uint64_t first, uint64_t second, const char *text)
{
    struct answer answer = {htole64(first), htole64(second), ""};
    snprintf(answer.text, sizeof answer.text, "%s", text);
    return vbl_send(client->side.conn, &answer, ANSWER_HEAD + strlen(answer.text), 0) == 0;
}

static struct vbl_listener_info info_of(const vbl_listener *listener)
{
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener_info(listener, &info);
    return info;
}

/* HOST:PORT never offers XRC. This listener has the same host, key and other options. */
static bool open_xrc(struct client *client)
{
    struct responder *responder = client->responder;
    struct vbl_address_info own = VBL_INIT(own);
    vbl_parse_address(info_of(responder->listener).address, 0, &own);
    if (own.path)
        return answer(client, ENOTSUP, 0, "it serves one kind of path only");
    if (!responder->xrc) {
        char address[sizeof own.endpoint + 16];
        snprintf(address, sizeof address, "rdma-xrc://%.*s:0",
                 (int)(strrchr(own.endpoint, ':') - own.endpoint), own.endpoint);
        int error = vbl_listen(responder->loop, address, responder->options, &responder->xrc);
        if (error < 0)
            return answer(client, (uint64_t)-error, 0, vbl_last_error());
    }
    responder->xrc_users += !client->uses_xrc;
    client->uses_xrc = true;
    return answer(client, 0, (uint64_t)info_of(responder->xrc).port, "");
}

static bool grant(struct client *client)
{
    struct side *side = &client->side;
    if (client->handle || (side->region && !side->room))
        return false;
    if ((!side->region && side_open(side, client->responder->loop) < 0) ||
        vbl_grant(side->conn, side->region, side->registered, side->room,
                  VBL_REMOTE_READ | VBL_REMOTE_WRITE, &client->handle) < 0)
        return answer(client, 0, 0, vbl_last_error());
    return answer(client, client->handle, side->room, "");
}

static bool prepare(struct client *client, const struct round *round)
{
    client->state = round->to_client || round->way == ACCESSED ? PREPARED : TAKING;
    return round_begin(&client->side, round, round->to_client) && answer(client, 0, 0, "");
}

static bool check(struct client *client)
{
    struct side *side = &client->side;
    if (client->state == REVOKED && !side->round.to_client)
        round_check_seal(side);
    else if (!side->round.to_client)
        round_check(side);
    client->state = side->lent ? RETURNING : IDLE;
    return side->lent || answer(client, 0, 0, side->fault);
}

static bool obey(struct client *client, const struct vbl_event *event)
{
    struct side *side = &client->side;
    struct order order;
    if (event->size != sizeof order)
        return false;
    memcpy(&order, event->data, sizeof order);
    order_swap(&order);
    enum state state = client->state;
    if (state == IDLE && order.verb == DESCRIBE) {
        struct vbl_listener_info info = info_of(client->responder->listener);
        return answer(client, info.paths, (uint64_t)info.rdma_port, info.why_not_rdma);
    }
    if (state == IDLE && order.verb == OPEN_XRC)
        return open_xrc(client);
    if (state == IDLE && order.verb == GRANT)
        return grant(client);
    if (state == IDLE && order.verb == PREPARE)
        return prepare(client, &order.round);
    if (state == PREPARED && order.verb == SEND && side->round.to_client) {
        client->state = SENDING;
        return round_send(side, side->round.count) == 0;
    }
    if (state == PREPARED && order.verb == REVOKE) {
        client->state = REVOKING;
        return vbl_revoke(side->conn, client->handle) == 0;
    }
    return (state == PREPARED || state == SENDING || state == REVOKED) && order.verb == CHECK &&
           check(client);
}

static bool take_piece(struct client *client, const struct vbl_event *event)
{
    struct side *side = &client->side;
    round_take(side, event);
    if (side->round.way == ECHOED && vbl_send(side->conn, event->data, event->size, 0) < 0)
        return false;
    if (side->received < side->round.count)
        return true;
    client->state = PREPARED;
    return answer(client, 0, 0, "");
}

static void forget(struct client *client)
{
    struct responder *responder = client->responder;
    if (client->uses_xrc && !--responder->xrc_users) {
        vbl_listener_close(responder->xrc);
        responder->xrc = NULL;
    }
    side_close(&client->side);
    vbl_list_unlink(&client->link);
    free(client);
}

/* Returns false if the client is to be aborted. */
static bool serve(struct client *client, const struct vbl_event *event)
{
    struct side *side = &client->side;
    switch (event->type) {
    case VBL_MESSAGE:
        return client->state == TAKING ? take_piece(client, event) : obey(client, event);
    case VBL_LARGE:
        if (client->state == TAKING)
            round_name_buffer(side, event);
        return client->state == TAKING && event->size <= MOST_ROOM;
    case VBL_WRITABLE:
        return client->state != SENDING || round_send(side, side->round.count) == 0;
    case VBL_SENT:
        side->lent--;
        return client->state != RETURNING || check(client);
    case VBL_REVOKED:
        if (client->state != REVOKING)
            return true;
        client->state = REVOKED;
        client->handle = 0;
        side->round.seed++;
        return round_begin(side, &side->round, side->round.to_client) && answer(client, 0, 0, "");
    default:
        return true;
    }
}

struct client *responder_admit(struct responder *responder, vbl_conn *conn)
{
    struct client *client = malloc(sizeof *client);
    if (client) {
        *client = (struct client){.responder = responder, .side.conn = conn};
        vbl_list_append(&responder->clients, &client->link);
    }
    return client;
}

void responder_serve(struct client *client, const struct vbl_event *event)
{
    if (event->type == VBL_CLOSED) {
        vbl_close(event->conn);
        forget(client);
    } else if (client->state != ABORTED && !serve(client, event)) {
        client->state = ABORTED;
        vbl_abort(event->conn);
    }
}

void responder_close(struct responder *responder)
{
    VBL_EACH (client, struct client, &responder->clients, link) {
        vbl_abort(client->side.conn);
        forget(client);
    }
}
