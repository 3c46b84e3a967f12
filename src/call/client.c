/* A client's public calls, and the turns of its loop. */
#include "call/client.h"

#include "base/helper.h"

#define BATCH 64
#define MAX_SPARE 256
/* A client that has not listened for so long catches up before it sends: the server may have told
 * it to go away, and be about to close. */
#define OUT_OF_TOUCH (20 * VBL_MS)
/* The exact clock would cost a tenth of a call on shared memory, so a long timeout goes by the
 * coarse one, which is behind by no more than this. */
#define LONG_TIMEOUT_MS 1000
#define COARSE_LAG (10 * VBL_MS)

static bool is_inherited(const vbl_client *client)
{
    return client->fork_depth != vbl_fork_depth &&
           vbl_fail_const(-ECHILD,
                          "the client belongs to the parent process (open it after the fork)");
}

/* ---- Turns ---- */

static int hear(vbl_client *client, int timeout_ms)
{
    struct vbl_event events[BATCH];
    if (client->has_loans)
        vbl_outcome_end_loans(client);
    int count = vbl_wait(client->loop, events, BATCH, timeout_ms);
    bool due = false;
    for (int i = 0; i < count; i++) {
        if (events[i].conn)
            vbl_client_links_hear(client, &events[i]);
        due |= events[i].type == VBL_TIMER;
    }
    /* It comes after the batch, which may have the replies. */
    if (due)
        vbl_outcome_expire(client);
    return count;
}

static bool is_out_of_touch(const vbl_client *client)
{
    return vbl_read_clock(CLOCK_MONOTONIC_COARSE) - client->listened_at > OUT_OF_TOUCH;
}

static void catch_up(vbl_client *client)
{
    while (hear(client, 0) > 0)
        ;
    client->listened_at = vbl_read_clock(CLOCK_MONOTONIC_COARSE);
    vbl_client_links_flush(client);
}

/* Returns as vbl_wait does, but may count an event too many. */
static int turn(vbl_client *client, int timeout_ms)
{
    uint64_t now = vbl_read_clock(CLOCK_MONOTONIC_COARSE);
    if (now - client->listened_at > OUT_OF_TOUCH) {
        catch_up(client);
        return 1;
    }
    client->listened_at = now;
    /* A cancel may have made way for some. */
    if (!vbl_list_empty(&client->queued)) {
        const struct vbl_list *last = client->done.prev;
        vbl_client_links_flush(client);
        if (client->done.prev != last)
            return 1;
    }
    int count = hear(client, timeout_ms);
    if (vbl_list_empty(&client->queued))
        return count;
    if (is_out_of_touch(client))
        catch_up(client);
    else
        vbl_client_links_flush(client);
    return count ? count : !vbl_list_empty(&client->done);
}

/* A program that watches the descriptor has to learn of work that the loop knows nothing of. */
static void signal_fd(const vbl_client *client)
{
    if (client->has_fd)
        vbl_wake(client->loop);
}

/* ---- Calls ---- */

static void recycle(vbl_client *client, struct vbl_list *calls)
{
    for (struct vbl_pending_call *call; (call = VBL_POP(struct vbl_pending_call, calls, node));) {
        if (call->outcome.body.buffer)
            vbl_body_free(&call->outcome.body);
        if (client->calls > MAX_SPARE)
            free(call);
        else
            vbl_list_append(client->spare.next, &call->node);
    }
}

static int enqueue(vbl_client *client, struct vbl_pending_call *call, struct vbl_body body,
                   bool blocks)
{
    if (!blocks && client->queued_bytes &&
        client->queued_bytes + body.size > client->options.max_queued)
        return vbl_fail_const(-EAGAIN, "too many bytes wait to be sent (wait for an outcome)");
    int code = vbl_body_hold(&body);
    if (code)
        return code;
    call->outcome.body = body;
    client->queued_bytes += body.size;
    vbl_list_move(&client->queued, &call->node);
    return 0;
}

/* The call leaves first, and the rest is done while it is on its way. */
static inline int start(vbl_client *client, const struct vbl_body *body, int timeout_ms, int flags,
                        bool blocks, struct vbl_pending_call **started)
{
    if (body->size > VBL_MAX_BODY || (body->size && !body->data))
        return vbl_fail_const(body->data ? -EMSGSIZE : -EINVAL,
                              "a body takes an address, and at most 1 GiB");
    uint64_t coarse = vbl_read_clock(CLOCK_MONOTONIC_COARSE);
    bool in_touch = coarse - client->listened_at <= OUT_OF_TOUCH;
    if (!in_touch && !client->has_loans) {
        catch_up(client);
        signal_fd(client);
        in_touch = true;
    }
    struct vbl_pending_call *call = VBL_POP(struct vbl_pending_call, &client->spare, node);
    if (!call && !(call = calloc(1, sizeof *call)))
        return VBL_NO_MEMORY();
    call->id = ++client->last_id;
    int refusal = in_touch && vbl_list_empty(&client->queued)
                      ? vbl_client_links_send(client, call, body, flags)
                      : -EAGAIN;
    call->outcome = (struct vbl_outcome){0};
    int code = refusal == -EAGAIN ? enqueue(client, call, *body, blocks) : 0;
    if (code) {
        free(call);
        return code;
    }
    client->calls++;
    vbl_list_append(&client->buckets[call->id % VBL_CALL_BUCKETS], &call->bucket);
    call->deadline = timeout_ms >= LONG_TIMEOUT_MS ? coarse + COARSE_LAG + vbl_ms(timeout_ms)
                                                   : vbl_deadline_in(timeout_ms);
    vbl_deadlines_add(&client->deadlines, call->deadline);
    *started = call;
    if (refusal && refusal != -EAGAIN)
        vbl_outcome_fail(client, call, refusal, vbl_last_error());
    else if (refusal && in_touch && !client->link)
        vbl_client_links_flush(client);
    if (refusal && (!in_touch || !vbl_list_empty(&client->done)))
        signal_fd(client);
    return 0;
}

int vbl_client_start(vbl_client *client, struct vbl_body body, int timeout_ms, void *user,
                     int flags, uint64_t *id)
{
    if (is_inherited(client))
        return -ECHILD;
    if (flags & ~VBL_MORE)
        return vbl_fail_const(-EINVAL, "a flag is set that this call does not take");
    if (client->calls >= (size_t)client->options.max_calls)
        return vbl_fail_const(-EAGAIN, "too many calls are under way (wait for an outcome)");
    struct vbl_pending_call *call = NULL;
    int code = start(client, &body, timeout_ms, flags, false, &call);
    if (!call)
        return code;
    call->outcome.user = user;
    if (id)
        *id = call->id;
    return 0;
}

int vbl_client_cancel(vbl_client *client, uint64_t id)
{
    if (is_inherited(client))
        return -ECHILD;
    struct vbl_pending_call *call = vbl_outcome_find(client, id);
    if (!call)
        return vbl_fail_const(-ENOENT, "the call has ended already");
    vbl_outcome_give_up(client, call, -ECANCELED, "the call was cancelled");
    signal_fd(client);
    return 0;
}

static const struct vbl_outcome *hand_over(vbl_client *client, struct vbl_pending_call *call)
{
    vbl_list_move(&client->returned, &call->node);
    client->calls--;
    return &call->outcome;
}

int vbl_client_wait(vbl_client *client, struct vbl_outcome *outcomes, int max, int timeout_ms)
{
    if (!outcomes || max < 1)
        return vbl_fail_const(-EINVAL, "vbl_client_wait needs room for at least one outcome");
    if (is_inherited(client))
        return -ECHILD;
    recycle(client, &client->returned);
    uint64_t deadline = timeout_ms > 0 ? vbl_deadline_in(timeout_ms) : 0;
    for (int left = timeout_ms; vbl_list_empty(&client->done);) {
        int count = turn(client, left);
        if (count <= 0)
            return count;
        if (deadline && vbl_list_empty(&client->done))
            left = vbl_ms_until(deadline);
    }
    int count = 0;
    for (struct vbl_pending_call *call;
         count < max && (call = VBL_FIRST(struct vbl_pending_call, &client->done, node));)
        outcomes[count++] = *hand_over(client, call);
    return count;
}

int vbl_client_call(vbl_client *client, struct vbl_body body, int timeout_ms,
                    struct vbl_outcome *outcome)
{
    /* An unlock after the send would wait until the peer's processor has given up the ring's line.
     */
    VBL_ENTER(client->loop);
    struct vbl_pending_call *call = NULL;
    int code = is_inherited(client) ? -ECHILD : start(client, &body, timeout_ms, 0, true, &call);
    if (!call) {
        const char *why = vbl_last_error();
        if (outcome)
            *outcome = (struct vbl_outcome){.status = code, .body = VBL_BODY(why, strlen(why))};
        return code;
    }
    /* The body may have been one of these. */
    recycle(client, &client->returned);
    while (vbl_listed(&call->bucket))
        if ((code = turn(client, -1)) < 0 && vbl_listed(&call->bucket))
            vbl_outcome_give_up(client, call, code, vbl_last_error());
    const struct vbl_outcome *ended = hand_over(client, call);
    if (outcome)
        *outcome = *ended;
    if (!vbl_list_empty(&client->done))
        signal_fd(client);
    if (!ended->status)
        return 0;
    return ended->answered
               ? VBL_FAIL(ended->status, "the server answered: %s", strerror(-ended->status))
               : VBL_FAIL(ended->status, "%s", (const char *)ended->body.data);
}

/* ---- The client ---- */

int vbl_client_fd(vbl_client *client)
{
    if (is_inherited(client))
        return -ECHILD;
    int fd = vbl_loop_fd(client->loop);
    if (fd >= 0 && !client->has_fd) {
        client->has_fd = true;
        signal_fd(client);
    }
    return fd;
}

vbl_conn *vbl_client_conn(const vbl_client *client)
{
    return client->link && client->link->is_up ? client->link->wire.conn : NULL;
}

static int set_up(vbl_client *client, const char *address, const struct vbl_client_options *given)
{
    struct vbl_client_options *options = &client->options;
    struct vbl_call_settings *settings = &client->settings;
    int code;
    if ((code = vbl_sized_in(options, sizeof *options, given)) ||
        (code = vbl_option_count("max_calls", &options->max_calls, 4096, 1 << 16)) ||
        (code =
             vbl_option_size("max_queued", &options->max_queued, 64 * VBL_MIB, 1, PTRDIFF_MAX)) ||
        (code = vbl_read_call_settings(settings, address, options->connection, options->loop)))
        return code;
    if (!(client->address = strdup(address)))
        return VBL_NO_MEMORY();
    settings->loop.flags |= settings->connection.no_helper ? 0 : VBL_HELPER;
    if ((code = vbl_loop_open(&client->loop, &settings->loop)) ||
        (code = vbl_deadlines_open(&client->deadlines, client->loop, NULL)))
        return code;
    return vbl_client_links_dial(client);
}

int vbl_client_open(vbl_client **client, const char *address,
                    const struct vbl_client_options *options)
{
    vbl_client *made = calloc(1, sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    made->fork_depth = vbl_fork_depth;
    vbl_list_init(&made->queued);
    vbl_list_init(&made->sent);
    vbl_list_init(&made->done);
    vbl_list_init(&made->returned);
    vbl_list_init(&made->spare);
    vbl_list_init(&made->links);
    for (size_t i = 0; i < VBL_CALL_BUCKETS; i++)
        vbl_list_init(&made->buckets[i]);
    vbl_buffers_join();
    int code = set_up(made, address, options);
    if (code)
        vbl_client_close(made);
    else
        *client = made;
    return code;
}

void vbl_client_close(vbl_client *client)
{
    if (!client || client->fork_depth != vbl_fork_depth)
        return;
    vbl_client_links_abort(client);
    recycle(client, &client->done);
    recycle(client, &client->returned);
    /* Buffers come back with the connections' last events. */
    while (!vbl_list_empty(&client->links))
        hear(client, -1);
    vbl_loop_close(client->loop);
    VBL_EACH (call, struct vbl_pending_call, &client->spare, node)
        free(call);
    vbl_options_let_go(&client->settings.kept);
    vbl_buffers_leave();
    free(client->address);
    free(client);
}
