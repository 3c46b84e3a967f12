/* A client starts, cancels and waits for its calls in any order, and is sometimes away for long. */
#include "calls.h"

#define LATE (200 * MS) /* An outcome takes no longer after its deadline. */

struct caller {
    vbl_client *client;
    uint8_t *scratch;
    int open, naps;
    uint64_t back_at;
};

/* No call may be lost in a restart. Nor may one be in a fault that heals, if its connection was
 * there before that. */
static bool may_be_lost(const struct record *record)
{
    return faults.struck && (plan.weather != HEALING || !record->in_calm);
}

static void check_failure(const struct record *record, const struct vbl_outcome *outcome)
{
    const char *why = outcome->body.data;
    REQUIRE(outcome->body.size && strlen(why) == outcome->body.size, "a failure has no sentence");
    if (outcome->status == -ETIMEDOUT) {
        REQUIRE(now >= record->deadline, "a call times out early");
        outcome->may_have_run ? COUNT("call: times out, sent") : COUNT("call: times out, unsent");
    } else if (outcome->status == -ECANCELED) {
        REQUIRE(record->cancelled, "nobody has cancelled the call");
        outcome->may_have_run ? COUNT("call: cancelled, sent") : COUNT("call: cancelled, unsent");
    } else {
        REQUIRE(may_be_lost(record), "a call is lost: %s", why);
        COUNT("call: lost with its connection");
    }
}

static void take(struct caller *caller, struct record *record, const struct vbl_outcome *outcome)
{
    TRACE("call %d ends with %d", (int)(record - plan.records[record->client]), outcome->status);
    REQUIRE(!record->outcomes++, "a call has two outcomes");
    record->may_have_run = outcome->may_have_run;
    REQUIRE(faults.struck || now - LATE < MOST(record->deadline, caller->back_at) || now < LATE,
            "an outcome comes late");
    if (!outcome->answered) {
        check_failure(record, outcome);
        return;
    }
    REQUIRE(record->runs == 1 && outcome->may_have_run && !record->cancelled,
            "a reply comes from nowhere");
    if (outcome->status == -ENOMEM && faults.struck)
        return;
    REQUIRE(outcome->status == record->status && outcome->body.size == record->reply_size &&
                !memcmp(outcome->body.data, record->noise + 1, record->reply_size),
            "a reply is wrong");
    COUNT("call: answered");
    if (outcome->body.size >= 64 * KIB && !outcome->body.buffer)
        COUNT("call: its reply is lent");
}

static void collect(struct caller *caller, int timeout_ms)
{
    struct vbl_outcome outcomes[8];
    int count = vbl_client_wait(caller->client, outcomes, 1 + (int)below(8), timeout_ms);
    REQUIRE(count >= 0, "%s", vbl_last_error());
    for (int i = 0; i < count; i++, caller->open--)
        take(caller, outcomes[i].user, &outcomes[i]);
}

static struct vbl_body make_body(struct caller *caller, struct record *record)
{
    struct vbl_body body = VBL_BODY(caller->scratch, record->size);
    void *memory = caller->scratch;
    if (one_in(2))
        vbl_body_alloc(&body, record->size, one_in(2) ? VBL_LENDABLE : 0, &memory);
    memcpy(memory, record->noise, record->size);
    memcpy(memory, &record, sizeof(void *));
    return body;
}

static bool connects_in_calm(const struct caller *caller)
{
    return !faults.struck && vbl_client_conn(caller->client) && !plan.has_restarts &&
           plan.servers == 1;
}

/* Returns false if it has to be tried again. */
static bool start(struct caller *caller, struct record *record, bool in_calm)
{
    int timeout_ms = one_in(8) ? (int)spread(1, 200) - 1 : 400000, code;
    struct vbl_body body = make_body(caller, record);
    struct vbl_outcome outcome;
    record->deadline = now + (uint64_t)timeout_ms * MS;
    record->in_calm = in_calm;
    TRACE("call %d starts", (int)(record - plan.records[record->client]));
    if (one_in(6)) {
        record->started = true;
        code = vbl_client_call(caller->client, body, timeout_ms, &outcome);
        REQUIRE(code == outcome.status, "a blocking call has two statuses");
        take(caller, record, &outcome);
        caller->back_at = now;
    } else {
        code = vbl_client_start(caller->client, body, timeout_ms, record, one_in(3) ? VBL_MORE : 0,
                                &record->id);
        REQUIRE(!code || code == -EAGAIN || faults.struck, "%s", vbl_last_error());
        caller->open += record->started = !code;
        if (code == -EAGAIN)
            COUNT("call: refused for now");
    }
    if (body.buffer)
        vbl_body_free(&body);
    else
        memset(caller->scratch, JUNK, record->size);
    return record->started;
}

static void dawdle(struct caller *caller, struct record *earlier)
{
    if (one_in(12) && earlier->id && !vbl_client_cancel(caller->client, earlier->id))
        earlier->cancelled = true;
    if (one_in(10) && caller->naps++ < 4) {
        self->away = true;
        take_time(spread(MS, 4 * SECOND));
        self->away = false;
        caller->back_at = now;
    }
    if (one_in(3))
        collect(caller, (int)below(3));
}

void *run_client(void *place)
{
    int number = (int)((struct process **)place - plan.clients);
    struct caller caller = {.scratch = run_bytes(LONGEST_BODY)};
    struct vbl_client_options options =
        VBL_INIT(options, .connection = &plan.connection, .loop = &plan.loop);
    options.max_calls = (int)spread(1, 128);
    options.max_queued = spread(KIB, 4 * MIB);
    while (vbl_client_open(&caller.client, plan.dial, &options))
        REQUIRE(faults.struck, "%s", vbl_last_error());
    bool in_calm = false;
    for (int next = 0; next < plan.counts[number];) {
        in_calm |= connects_in_calm(&caller);
        if (start(&caller, &plan.records[number][next], in_calm))
            next++;
        else
            collect(&caller, caller.open ? -1 : 1);
        if (next)
            dawdle(&caller, &plan.records[number][below((uint64_t)next)]);
    }
    while (caller.open)
        collect(&caller, -1);
    vbl_client_close(caller.client);
    return NULL;
}
