/* Batches in a talk. An end grants one buffer twice: a constant half to read, and a half that the
 * peer's batches fill, each a part of its own. Once a batch is known to be over, its memory at both
 * ends is wiped, so that a late slice would show. */
#include <stdlib.h>

#include "scenario.h"

#define MAX_BATCHES 12
#define MAX_RANGES 600
#define GRANTS 2
#define MAGIC 0x6863746162206120

struct batch {
    bool reads, has_message, may_stop;
    bool is_decoy; /* it writes wrong bytes, which the next one has to replace */
    bool done, told, passed, wiped;
    int status;
    uint8_t *local;
    size_t at, size;
    size_t before; /* bytes that had been sent when it was asked for */
};

struct batches {
    uint8_t *granted, *local;
    vbl_region *granted_region, *local_region;
    bool allocated, gone;
    uint64_t handles[GRANTS];
    size_t granted_before, grants, revoked;

    struct batch all[MAX_BATCHES];
    size_t asked, local_used, written;
};

static size_t half(const struct end *end)
{
    return end->talk->batch_size;
}

static const uint8_t *source(const struct end *owner)
{
    return pattern + MIB + (size_t)owner->number * 4099;
}

static void grant(struct end *end)
{
    const int both = VBL_REMOTE_READ | VBL_REMOTE_WRITE;
    struct batches *ours = end->batches = NEW(struct batches);
    size_t size = 2 * half(end);
    ours->allocated = one_in(2);
    if (ours->allocated)
        vbl_region_alloc(end->loop, size, both, (void **)&ours->granted, &ours->granted_region);
    else
        ours->granted = new_region(end, size, both, &ours->granted_region);
    ours->local = new_region(end, size, VBL_LOCAL_WRITE, &ours->local_region);
    REQUIRE((ours->granted && ours->local) || faults.struck, "no region: %s", vbl_last_error());
    if (!ours->granted)
        return;
    memcpy(ours->granted, source(end), half(end));
    ours->granted_before = end->sent_bytes;
    while (ours->grants < GRANTS && !vbl_grant(end->conn, ours->granted_region, ours->granted, size,
                                               both, &ours->handles[ours->grants]))
        ours->grants++;
}

/* ---- Asking ---- */

/* Cuts the batch into ranges, of which some are empty and some stay neighbours. */
static size_t scatter(const struct end *end, const struct batch *batch, struct vbl_range *ranges)
{
    size_t count = spread(1, MAX_RANGES), usual = batch->size / count + 1, done = 0;
    uint64_t handles = 1 + below(GRANTS);
    for (size_t i = 0; i < count; done += ranges[i++].size) {
        size_t left = batch->size - done, size = i + 1 < count ? below(2 * usual) : left;
        ranges[i] =
            (struct vbl_range){end->batches->local_region, batch->local + done, LEAST(size, left),
                               end->peer->batches->handles[below(handles)], batch->at + done};
    }
    for (size_t swaps = below(2 * count); swaps; swaps--) {
        struct vbl_range *a = &ranges[below(count)], *b = &ranges[below(count)], was = *a;
        *a = *b;
        *b = was;
    }
    return count;
}

static bool start(struct end *end, struct batch wish)
{
    struct batches *ours = end->batches;
    struct batch *batch = &ours->all[ours->asked];
    struct vbl_range ranges[MAX_RANGES];
    uint64_t notice[] = {MAGIC, ours->asked};
    *batch = wish;
    batch->local = ours->local + ours->local_used;
    batch->before = end->sent_bytes;
    if (!batch->reads)
        memcpy(batch->local, source(end->peer) + batch->at + batch->is_decoy, batch->size);
    struct vbl_batch_options options = VBL_INIT(options, .token = batch);
    options.timeout_ms = batch->may_stop && one_in(2) ? (int)spread(1, 2000) : 0;
    options.message = batch->has_message ? notice : NULL;
    options.message_size = batch->has_message ? sizeof notice : 0;
    size_t count = scatter(end, batch, ranges);
    ours->asked++; /* It may land before the call returns. */
    int code =
        (batch->reads ? vbl_remote_readv : vbl_remote_writev)(end->conn, ranges, count, &options);
    TRACE("end %d %s %zu bytes at %zu in %zu ranges, as batch %zu: %d", end->number,
          batch->reads ? "reads" : "writes", batch->size, batch->at, count, ours->asked - 1, code);
    REQUIRE(!code || code == -EPIPE || (code == -EAGAIN && batch->has_message) ||
                (code == -ENOMEM && faults.struck),
            "a batch is refused: %s", vbl_last_error());
    end->was_refused |= code == -EAGAIN;
    ours->asked -= code != 0;
    ours->local_used += code ? 0 : batch->size;
    return !code;
}

static void ask(struct end *end)
{
    struct batches *ours = end->batches;
    bool peer_streams = (end->side == DIALLER ? scenario.options : end->talk->options).stream;
    struct batch wish = {.reads = one_in(2), .may_stop = one_in(3) && can_afford_a_path(end)};
    bool decoy = !wish.reads && one_in(4);
    size_t room = LEAST((2 * half(end) - ours->local_used) >> decoy, half(end) - ours->written);
    wish.size = one_in(4) ? spread(1, room + 1) - 1 : below(room + 1);
    wish.at = wish.reads ? below(half(end) - wish.size + 1) : half(end) + ours->written;
    ours->written += wish.reads ? 0 : wish.size;
    if (decoy && !start(end, (struct batch){.is_decoy = true, .at = wish.at, .size = wish.size}))
        return;
    /* The peer waits for the messages that follow it. */
    wish.has_message = one_in(2) && !peer_streams && end->sent < end->talk->flows[end->side].count;
    start(end, wish);
}

void batch_act(struct end *end)
{
    if (!half(end))
        return;
    if (!end->batches)
        grant(end);
    struct batches *ours = end->batches, *theirs = end->peer ? end->peer->batches : NULL;
    if (!ours->local || !theirs || theirs->grants < GRANTS ||
        end->got_bytes <= theirs->granted_before)
        return;
    while (ours->asked + 2 <= MAX_BATCHES && !end->talk->only_grants && one_in(3))
        ask(end);
    struct batch *batch = &ours->all[below(ours->asked + 1)];
    if (batch == ours->all + ours->asked || !batch->may_stop || batch->done || one_in(2))
        return;
    int code = vbl_remote_cancel(end->conn, batch);
    TRACE("end %d cancels batch %td: %d", end->number, batch - ours->all, code);
    REQUIRE(!code || code == -ENOENT, "%s", vbl_last_error());
}

/* ---- The owner ---- */

static bool can_inspect(const struct end *owner)
{
    return !owner->batches->revoked && !owner->batches->gone && !owner->process->ended;
}

static void check_landed(const struct end *owner, const struct batch *write)
{
    REQUIRE(
        write->wiped || !can_inspect(owner) ||
            !memcmp(owner->batches->granted + write->at, source(owner) + write->at, write->size),
        "a batch is over, but has not landed at end %d", owner->number);
}

static void wipe(const struct end *owner, struct batch *write)
{
    if (write->wiped || !can_inspect(owner))
        return;
    memset(owner->batches->granted + write->at, WIPED, write->size);
    write->wiped = true;
}

static bool was_stopped(const struct batch *batch)
{
    return batch->status == -ECANCELED || batch->status == -ETIMEDOUT;
}

static void check_read(const struct end *owner, const struct batch *read)
{
    REQUIRE(!memcmp(read->local, source(owner) + read->at, read->size),
            "a batch has read wrong bytes from end %d", owner->number);
}

bool batch_take_message(struct end *end, const struct vbl_event *event)
{
    uint64_t notice[2] = {0};
    if (event->size == sizeof notice)
        memcpy(notice, event->data, sizeof notice);
    if (notice[0] != MAGIC)
        return false;
    struct batches *theirs = end->peer->batches;
    struct batch *batch = &theirs->all[notice[1]];
    REQUIRE(batch->has_message && !batch->told && batch->before == end->got_bytes,
            "end %d gets a batch's message out of turn", end->number);
    REQUIRE(!was_stopped(batch), "end %d gets the message of a batch that was stopped",
            end->number);
    batch->told = true;
    if (!batch->reads) {
        check_landed(end, batch);
        wipe(end, batch);
    } else if (!batch->done && !theirs->gone) {
        check_read(end, batch);
    }
    COUNT("batch: its message follows it");
    return true;
}

void batch_see_bytes(struct end *end)
{
    struct batches *theirs = end->peer->batches;
    for (size_t i = 0; theirs && i < theirs->asked; i++) {
        struct batch *batch = &theirs->all[i];
        if (batch->passed || batch->before >= end->got_bytes)
            continue;
        batch->passed = true;
        bool is_whole = !batch->may_stop || (batch->done && !batch->status);
        REQUIRE(!is_whole || batch->told == batch->has_message, "a batch's message is lost");
        if (is_whole && !batch->reads && !batch->is_decoy) {
            check_landed(end, batch);
            wipe(end, batch);
        }
    }
}

bool batch_take_revoked(struct end *end, const struct vbl_event *event)
{
    struct batches *ours = end->batches;
    if (!ours || !ours->granted || event->data != ours->granted)
        return false;
    bool paired = end->peer && end->peer->peer == end;
    const struct batches *theirs = paired && !ours->revoked ? end->peer->batches : NULL;
    for (size_t i = 0; theirs && i < theirs->asked; i++)
        REQUIRE(!theirs->all[i].wiped ||
                    is_wiped(ours->granted + theirs->all[i].at, theirs->all[i].size),
                "batch %zu lands at end %d after it was over", i, end->number);
    if (++ours->revoked == ours->grants)
        memset(ours->granted, WIPED, 2 * half(end));
    return true;
}

/* ---- The end of a batch ---- */

static void count_outcome(const struct batch *batch, const struct vbl_conn_info *info)
{
    if (batch->status == -ECANCELED)
        COUNT("batch: cancelled");
    else if (batch->status == -ETIMEDOUT)
        COUNT("batch: past its deadline");
    else if (batch->status)
        NOTE("batch: its outcome is unknown");
    else if (info->epoch > 1)
        COUNT("batch: after a change of path");
    else
        COUNT("batch: whole");
}

bool batch_take_done(struct end *end, const struct vbl_event *event)
{
    struct batches *ours = end->batches;
    struct batch *batch = (struct batch *)event->data;
    if (!ours || (uintptr_t)batch - (uintptr_t)ours->all >= sizeof ours->all)
        return false;
    REQUIRE(!batch->done, "end %d gets VBL_DONE twice for a batch", end->number);
    struct vbl_conn_info info = VBL_INIT(info);
    bool may_have_ended = vbl_conn_info(end->conn, &info) || *info.error ||
                          ((event->status == -EPIPE || event->status == -ECONNRESET) &&
                           vbl_write(end->conn, "", 0, 0) == -EPIPE);
    batch->done = true; /* only now, as the peer can run during those calls */
    if (!event->status || !may_have_ended) {
        batch->status = event->status;
        REQUIRE(!batch->status ||
                    (batch->may_stop &&
                     (was_stopped(batch) || (batch->status == -EINPROGRESS && !batch->reads))),
                "end %d's batch fails with %d", end->number, batch->status);
        REQUIRE(batch->status ? !batch->told : !batch->passed || batch->told == batch->has_message,
                "a batch's message does not go with its status %d", batch->status);
        count_outcome(batch, &info);
        if (!batch->status && !batch->is_decoy)
            (batch->reads ? check_read : check_landed)(end->peer, batch);
        /* A cancelled batch may overtake the one that writes there first. */
        bool is_last =
            batch == ours->all || !batch[-1].is_decoy || (batch[-1].done && !batch[-1].status);
        if (!batch->reads && !batch->is_decoy && is_last && batch->status != -EINPROGRESS)
            wipe(end->peer, batch);
        if (!batch->status && info.path == VBL_TCP && end->peer->process->away)
            COUNT("helper: serves a batch");
    } else {
        batch->status = -EPIPE;
    }
    memset(batch->local, WIPED, batch->size);
    return true;
}

void batch_take_closed(struct end *end)
{
    struct batches *ours = end->batches;
    if (!ours)
        return;
    for (size_t i = 0; i < ours->asked; i++)
        REQUIRE(ours->all[i].done, "end %d gets VBL_CLOSED before a batch is over", end->number);
    REQUIRE(ours->revoked == ours->grants &&
                (!ours->grants || is_wiped(ours->granted, 2 * half(end))),
            "end %d's memory is not its own after VBL_CLOSED", end->number);
    REQUIRE(!ours->local || is_wiped(ours->local, ours->local_used),
            "end %d's memory is written after a batch's VBL_DONE", end->number);
    ours->gone = true;
    REQUIRE(!vbl_region_close(ours->granted_region) && !vbl_region_close(ours->local_region), "%s",
            vbl_last_error());
}

bool batch_owes_message(const struct end *end)
{
    for (size_t i = 0; end->batches && i < end->batches->asked; i++) {
        const struct batch *batch = &end->batches->all[i];
        if (batch->has_message && !batch->told && !was_stopped(batch))
            return true;
    }
    return false;
}

void batch_free(struct end *end)
{
    struct batches *ours = end->batches;
    if (!ours)
        return;
    ours->gone = true;
    if (!ours->allocated)
        free(ours->granted);
    free(ours->local);
    ours->granted = ours->local = NULL;
}
