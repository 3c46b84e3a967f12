/* A server answers at once, or later from its main thread and in any order. */
#include "calls.h"

struct serving {
    vbl_request *held[MAX_CLIENTS * MAX_CALLS];
    size_t count;
    const struct record *last[MAX_CLIENTS];
    uint64_t hold_odds;
    bool is_first;
};

static struct record *checked_record(const vbl_request *request)
{
    struct record *record;
    const uint8_t *bytes = request->body.data;
    REQUIRE(request->body.size >= sizeof(void *), "a request is cut short");
    memcpy(&record, bytes, sizeof(void *));
    REQUIRE(record >= *plan.records && record < plan.records[MAX_CLIENTS - 1] + MAX_CALLS &&
                request->body.size == record->size &&
                !memcmp(bytes + sizeof(void *), record->noise + sizeof(void *),
                        record->size - sizeof(void *)),
            "a request is wrong");
    return record;
}

static void answer(vbl_request *request)
{
    const struct record *record = checked_record(request);
    struct vbl_body body = VBL_BODY(record->noise + 1, record->reply_size);
    void *memory;
    if (vbl_request_abandoned(request))
        COUNT("call: answered after it was abandoned");
    if (one_in(2) && !vbl_body_alloc(&body, body.size, one_in(2) ? VBL_LENDABLE : 0, &memory))
        memcpy(memory, record->noise + 1, body.size);
    vbl_reply(request, record->status, body);
    vbl_body_free(&body);
}

static void handle(void *context, vbl_request *request)
{
    struct serving *serving = context;
    struct record *record = checked_record(request);
    TRACE("call %d of client %d runs", (int)(record - plan.records[record->client]),
          record->client);
    REQUIRE(record->started || !record->outcomes, "a call that was refused runs");
    REQUIRE(!record->runs++, "a call runs twice");
    REQUIRE(record > serving->last[record->client] || faults.struck, "calls come out of order");
    serving->last[record->client] = record;
    if (!serving->is_first)
        COUNT("call: served by a successor");
    if (!faults.struck && !one_in(4))
        faults_start(plan.weather, plan.weather == HEALING ? 12 * SECOND : 100 * SECOND);
    if (!one_in(serving->hold_odds)) {
        answer(request);
        return;
    }
    serving->held[serving->count++] = request;
    int held = 0;
    for (size_t i = 0; i < serving->count; i++)
        held += serving->held[i]->remote == request->remote; /* the same connection */
    REQUIRE(held <= plan.max_requests, "a client has more requests than its limit");
}

static void answer_some(struct serving *serving, bool all)
{
    while (serving->count && (all || !one_in(4))) {
        vbl_request **place = &serving->held[below(serving->count)], *request = *place;
        *place = serving->held[--serving->count];
        answer(request);
    }
}

void *run_server(void *unused)
{
    struct serving *serving = NEW(struct serving);
    struct vbl_server_options options =
        VBL_INIT(options, .handler = handle, .context = serving, .max_requests = plan.max_requests,
                 .max_bytes = plan.max_bytes, .drain_ms = 200000, .connection = &plan.connection,
                 .loop = &plan.loop);
    vbl_server *server;
    options.threads = 1 + (int)below(2);
    serving->hold_odds = spread(1, 8);
    serving->is_first = !plan.servers;
    for (; vbl_server_open(&server, plan.listen, &options); take_time(SECOND)) {
        REQUIRE(faults.struck, "%s", vbl_last_error());
        if (clients_are_done())
            return unused;
    }
    plan.servers++;
    while (vbl_server_wait(server, serving->count ? (int)spread(1, 100) : 200)) {
        if (clients_are_done() && one_in(2))
            break;
        if (clients_are_done())
            vbl_server_drain(server);
        answer_some(serving, false);
    }
    vbl_server_close(server);
    if (serving->count)
        COUNT("call: answered after its server has closed");
    answer_some(serving, true);
    return unused;
}
