/* One-sided access in a talk. An end grants one buffer: a constant half to read, and a half that
 * the peer fills from the front, each byte once. Where a message shows that a write has landed,
 * the owner wipes it, so that a repeat would show. */
#include <stdlib.h>

#include "scenario.h"

#define MAX_TRANSFERS 40

struct transfer {
    bool reads, wiped;
    bool landed; /* by the time of VBL_REVOKED */
    size_t at, size;
    size_t before; /* bytes that had been sent when it was asked for */
};

struct share {
    uint8_t *granted, *local; /* `half` bytes twice, and once for each transfer */
    vbl_region *granted_region, *local_region;
    bool allocated;
    uint64_t handle;
    size_t granted_before; /* bytes that had been sent by then */
    bool revoking, revoked, gone;
    size_t refusals;

    struct transfer transfers[MAX_TRANSFERS];
    size_t asked, done, local_used, written;
};

static size_t half(const struct end *end)
{
    return end->talk->shared_size;
}

static const uint8_t *source(const struct end *owner)
{
    return pattern + (size_t)owner->number * 4099;
}

void *new_region(struct end *end, size_t size, int rights, vbl_region **region)
{
    void *memory = calloc(1, size);
    REQUIRE(memory, "cannot allocate %zu bytes", size);
    end->scratch = memory;
    int code = vbl_region_open(end->loop, memory, size, rights, region);
    end->scratch = NULL;
    if (!code)
        return memory;
    free(memory);
    return NULL;
}

static void grant(struct end *end)
{
    const int both = VBL_REMOTE_READ | VBL_REMOTE_WRITE;
    struct share *share = end->share = NEW(struct share);
    size_t size = 2 * half(end);
    share->allocated = one_in(2);
    if (share->allocated)
        vbl_region_alloc(end->loop, size, both, (void **)&share->granted, &share->granted_region);
    else
        share->granted = new_region(end, size, both, &share->granted_region);
    share->local = new_region(end, size, VBL_LOCAL_WRITE, &share->local_region);
    REQUIRE((share->granted && share->local) || faults.struck, "no region: %s", vbl_last_error());
    if (!share->granted)
        return;
    memcpy(share->granted, source(end), half(end));
    share->granted_before = end->sent_bytes;
    int code =
        vbl_grant(end->conn, share->granted_region, share->granted, size, both, &share->handle);
    REQUIRE(!code || code == -EPIPE || faults.struck, "a grant fails: %s", vbl_last_error());
    if (code)
        share->handle = 0;
}

/* The peer's share, once a message has followed its grant. */
static struct share *granted_to(const struct end *end)
{
    struct share *theirs = end->peer ? end->peer->share : NULL;
    return theirs && theirs->handle && end->got_bytes > theirs->granted_before ? theirs : NULL;
}

static void ask(struct end *end, const struct share *theirs)
{
    struct share *share = end->share;
    bool reads = one_in(2);
    size_t room = LEAST(2 * half(end) - share->local_used, half(end) - share->written);
    size_t size = spread(1, room + 1) - 1;
    size_t at = reads ? below(half(end) - size + 1) : half(end) + share->written;
    uint8_t *local = share->local + share->local_used;
    if (!reads)
        memcpy(local, source(end->peer) + at, size);
    struct vbl_transfer wish = {share->local_region, local, size, theirs->handle, at, local};
    share->transfers[share->asked] =
        (struct transfer){reads, false, false, at, size, end->sent_bytes};
    int code = (reads ? vbl_remote_read : vbl_remote_write)(end->conn, &wish);
    TRACE("end %d %s %zu bytes at %zu: %d", end->number, reads ? "reads" : "writes", size, at,
          code);
    REQUIRE(!code || code == -EPIPE || (code == -EBADF && theirs->revoking) ||
                (code == -ENOMEM && faults.struck),
            "a transfer is refused: %s", vbl_last_error());
    if (code)
        return;
    share->asked++;
    share->local_used += size;
    share->written += reads ? 0 : size;
}

bool can_afford_a_path(const struct end *end)
{
    return scenario.weather != STALLS ||
           (scenario.options.resume_ms != VBL_OFF && end->talk->options.resume_ms != VBL_OFF);
}

void share_act(struct end *end)
{
    if (!end->talk->shared_size)
        return;
    if (!end->share)
        grant(end);
    struct share *share = end->share;
    const struct share *theirs = granted_to(end);
    while (theirs && share->local && share->asked < MAX_TRANSFERS && one_in(2))
        ask(end, theirs);
    if (share->handle && !share->revoking && !share->revoked && one_in(80) &&
        can_afford_a_path(end)) {
        share->revoking = true;
        REQUIRE(!vbl_revoke(end->conn, share->handle), "%s", vbl_last_error());
    }
}

bool is_wiped(const uint8_t *bytes, size_t size)
{
    return !size || (*bytes == WIPED && !memcmp(bytes, bytes + 1, size - 1));
}

static bool has_landed(const struct end *owner, const struct transfer *write)
{
    return !memcmp(owner->share->granted + write->at, source(owner) + write->at, write->size);
}

/* The owner must have been told of each write that a message has overtaken. */
static void check_refusals(const struct end *end)
{
    const struct share *share = end->share, *theirs = end->peer->share;
    size_t missing = 0;
    for (const struct transfer *write = theirs->transfers;
         write < theirs->transfers + theirs->asked; write++)
        missing += !write->reads && write->size && !write->wiped &&
                   write->before < end->got_bytes &&
                   !(share->revoked ? write->landed : has_landed(end, write));
    REQUIRE(missing <= share->refusals, "end %d gets a message past %zu writes, and hears of %zu",
            end->number, missing, share->refusals);
}

void share_take_refused(struct end *end, const struct vbl_event *event)
{
    struct share *share = end->share;
    REQUIRE(share && share->revoking && !memcmp(event->data, &share->handle, sizeof share->handle),
            "end %d gets VBL_REFUSED for a grant that it has not revoked", end->number);
    REQUIRE(++share->refusals <= end->peer->share->asked, "a write is refused twice");
    COUNT("access: the owner hears of a refused write");
}

void share_see_bytes(struct end *end)
{
    struct share *share = end->share, *theirs = end->peer->share;
    if (share && theirs && share->revoking)
        check_refusals(end);
    if (!share || !theirs || share->revoking || share->revoked)
        return;
    for (struct transfer *write = theirs->transfers; write < theirs->transfers + theirs->asked;
         write++) {
        if (write->reads || write->wiped || write->before >= end->got_bytes)
            continue;
        REQUIRE(has_landed(end, write), "end %d gets a message before the write that precedes it",
                end->number);
        COUNT("access: a write lands before its message");
        memset(share->granted + write->at, WIPED, write->size);
        write->wiped = true;
    }
}

void share_take_done(struct end *end, const struct vbl_event *event)
{
    struct share *share = end->share, *theirs = end->peer->share;
    REQUIRE(share && share->done < share->asked, "end %d gets VBL_DONE for nothing", end->number);
    const struct transfer *transfer = &share->transfers[share->done++];
    uint8_t *local = share->local;
    for (const struct transfer *earlier = share->transfers; earlier < transfer; earlier++)
        local += earlier->size;
    REQUIRE(event->data == local, "end %d gets VBL_DONE out of order", end->number);
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(end->conn, &info);
    if (event->status == -EBADF) {
        REQUIRE(theirs->revoking, "a handle that was not revoked is refused");
        COUNT("access: refused after a revocation");
    } else if (event->status) {
        end->transfer_failed = true;
    } else if (transfer->reads) {
        REQUIRE(!memcmp(local, source(end->peer) + transfer->at, transfer->size),
                "end %d reads wrong bytes", end->number);
        COUNT("access: a read");
    } else if (!transfer->wiped && !theirs->revoked && !theirs->gone &&
               !end->peer->process->ended) {
        REQUIRE(has_landed(end->peer, transfer), "end %d's write is done, but has not landed",
                end->number);
        COUNT("access: a write");
    }
    if (!event->status && info.epoch > 1)
        COUNT("access: after a change of path");
    REQUIRE(event->status || !end->transfer_failed, "a transfer succeeds after the end");
    memset(local, WIPED, transfer->size);
}

void share_take_revoked(struct end *end, const struct vbl_event *event)
{
    /* A listener's end whose hello was said again has a peer that is another's. */
    bool paired = end->peer && end->peer->peer == end;
    struct share *share = end->share, *theirs = paired ? end->peer->share : NULL;
    REQUIRE(share && share->handle && !share->revoked && event->data == share->granted,
            "end %d gets VBL_REVOKED twice, or for nothing", end->number);
    for (size_t i = 0; theirs && i < theirs->asked; i++)
        REQUIRE(!theirs->transfers[i].wiped ||
                    is_wiped(share->granted + theirs->transfers[i].at, theirs->transfers[i].size),
                "a write is repeated after end %d has had its message", end->number);
    for (size_t i = 0; theirs && i < theirs->asked; i++)
        theirs->transfers[i].landed = has_landed(end, &theirs->transfers[i]);
    share->revoked = true;
    memset(share->granted, WIPED, 2 * half(end));
}

void share_take_closed(struct end *end)
{
    struct share *share = end->share;
    struct vbl_counters counters = VBL_INIT(counters);
    vbl_conn_counters(end->conn, &counters);
    if (counters.lent_bytes)
        COUNT("access: a message is lent");
    else if (counters.direct_bytes && share)
        COUNT("access: without the peer's loop");
    else if (counters.direct_bytes)
        COUNT("access: a large message with no copy");
    if (counters.rail_bytes && !counters.transfers)
        COUNT("rails: a large message is spread");
    else if (counters.rail_bytes && counters.direct_bytes)
        COUNT("rails: a transfer is spread over devices");
    else if (counters.rail_bytes)
        COUNT("rails: a transfer is spread in packets");
    if (counters.rail_bytes && counters.rails_lost && faults.struck)
        COUNT("rails: one is lost");
    if (!share)
        return;
    REQUIRE(share->done == share->asked && share->revoked == (share->handle != 0),
            "end %d gets VBL_CLOSED before its transfers and grants are over", end->number);
    REQUIRE(!share->revoked || is_wiped(share->granted, 2 * half(end)),
            "end %d's memory is written after the revocation", end->number);
    REQUIRE(!share->local || is_wiped(share->local, share->local_used),
            "end %d's memory is written after VBL_DONE", end->number);
    share->gone = true;
    REQUIRE(!vbl_region_close(share->granted_region) && !vbl_region_close(share->local_region),
            "%s", vbl_last_error());
}

void share_free(struct end *end)
{
    struct share *share = end->share;
    if (!share)
        return;
    share->gone = true;
    if (!share->allocated)
        free(share->granted);
    free(share->local);
    share->granted = share->local = NULL;
}
