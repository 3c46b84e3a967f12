/* Each call ends here, once. */
#include "call/client.h"

struct vbl_pending_call *vbl_outcome_find(vbl_client *client, uint64_t id)
{
    VBL_EACH (call, struct vbl_pending_call, &client->buckets[id % VBL_CALL_BUCKETS], bucket) {
        if (call->id == id)
            return call;
    }
    return NULL;
}

static void finish(vbl_client *client, struct vbl_pending_call *call)
{
    struct vbl_client_link *link = call->link;
    vbl_list_remove(&call->bucket);
    vbl_list_move(&client->done, &call->node);
    call->outcome.may_have_run = link != NULL;
    call->link = NULL;
    if (!link) {
        client->queued_bytes -= call->outcome.body.size;
        vbl_body_free(&call->outcome.body);
    } else if (!--link->calls && link != client->link && !link->has_ended) {
        link->has_ended = true;
        vbl_close(link->wire.conn);
    }
}

static void explain(struct vbl_outcome *outcome, int status, const char *why)
{
    outcome->body = VBL_BODY(why, strlen(why) + 1);
    if (vbl_body_keep(&outcome->body))
        outcome->body = VBL_BODY("out of memory", sizeof "out of memory");
    outcome->body.size--;
    outcome->status = status;
    outcome->answered = false;
}

static void keep_reply(struct vbl_outcome *outcome)
{
    if (vbl_body_keep(&outcome->body))
        explain(outcome, -ENOMEM, "there is no memory for the reply");
}

/* A short reply is copied, so that a start may run the loop while the program has it. */
void vbl_outcome_answer(vbl_client *client, struct vbl_pending_call *call, int status,
                        const struct vbl_body *body)
{
    struct vbl_outcome *outcome = &call->outcome;
    outcome->status = status;
    outcome->answered = true;
    outcome->body = *body;
    if (body->size <= sizeof call->small)
        outcome->body.data = memcpy(call->small, body->data, body->size);
    else if (!body->buffer && body->size < VBL_LARGE_BODY)
        keep_reply(outcome);
    else
        client->has_loans |= !body->buffer;
    finish(client, call);
}

void vbl_outcome_end_loans(vbl_client *client)
{
    VBL_EACH (call, struct vbl_pending_call, &client->done, node) {
        if (!call->outcome.body.buffer && call->outcome.body.size >= VBL_LARGE_BODY)
            keep_reply(&call->outcome);
    }
    client->has_loans = false;
}

void vbl_outcome_fail(vbl_client *client, struct vbl_pending_call *call, int status,
                      const char *why)
{
    finish(client, call);
    explain(&call->outcome, status, why);
}

/* The server only learns of it if there is room. */
void vbl_outcome_give_up(vbl_client *client, struct vbl_pending_call *call, int status,
                         const char *why)
{
    if (call->link)
        vbl_wire_send(&call->link->wire, &(struct vbl_head){VBL_KIND_CANCEL, .id = call->id},
                      &VBL_BODY(NULL, 0), 0);
    vbl_outcome_fail(client, call, status, why);
}

static void expire(vbl_client *client, struct vbl_list *calls, const char *why)
{
    uint64_t now = vbl_now();
    VBL_EACH (call, struct vbl_pending_call, calls, node) {
        if (call->deadline <= now)
            vbl_outcome_give_up(client, call, -ETIMEDOUT, why);
        else
            vbl_deadlines_add(&client->deadlines, call->deadline);
    }
}

void vbl_outcome_expire(vbl_client *client)
{
    const struct vbl_client_link *link = client->link;
    char why[VBL_TEXT_MAX + 64];
    vbl_print(why, sizeof why, "the call could not be sent in time: %s",
              link && link->is_resuming ? "the connection has lost its path"
              : link && link->is_up     ? "the server is busy with earlier ones"
              : client->why_not.code    ? client->why_not.text
                                        : "there is no connection yet");
    vbl_deadlines_reset(&client->deadlines);
    expire(client, &client->sent, "no reply came in time, and the server may have run the call");
    expire(client, &client->queued, why);
}
