#include "scenario.h"

/* Whether it read for as long as its library had anything for it. */
static bool read_to_the_end(const struct end *end)
{
    /* Short of memory, a library drops what it has taken, and says so. */
    return end->closed_at && !end->left_early && end->status != -ENOMEM &&
           !strstr(end->error, "while others waited");
}

/* Promise 1: acknowledged means taken, and an orderly end means that nothing is missing. */
static void check_delivery(const struct end *end)
{
    const struct end *peer = end->peer;
    const struct flow *flow = &end->talk->flows[end->side];
    if (!peer || (peer->peer && peer->peer != end) || !read_to_the_end(peer))
        return;
    bool stream = peer->options->stream;
    size_t partial = !stream && peer->got < flow->count ? flow->sizes[peer->got] : 0;
    REQUIRE(end->acked_bytes <= peer->got_bytes + partial - (partial > 0),
            "end %d had %zu bytes acknowledged, but its peer got %zu", end->number,
            end->acked_bytes, peer->got_bytes);
    bool promised = (end->closed_at && !end->status) || (!peer->status && !peer->released);
    REQUIRE(!promised || (peer->got_bytes == end->sent_bytes && (stream || peer->got == end->sent)),
            "the end was orderly, but of the %zu bytes from end %d, %zu came", end->sent_bytes,
            end->number, peer->got_bytes);
}

static bool must_succeed(const struct talk *talk)
{
    const struct end *dialler = talk->dialler;
    if (scenario.impatient || talk->rejected || talk->habits[DIALLER].leaves_at ||
        talk->habits[LISTENER].leaves_at)
        return false;
    if (!faults.struck)
        return true;
    return scenario.weather <= HEALING && dialler && dialler->connected_in_calm &&
           dialler->peer->connected_in_calm;
}

static void check_success(const struct end *end)
{
    const struct flow *flow = &end->talk->flows[!end->side];
    REQUIRE(end->got_bytes == flow->total, "end %d gets %zu bytes of %zu", end->number,
            end->got_bytes, flow->total);
}

static void check_talk(const struct end *dialler)
{
    const struct end *listener = dialler->peer;
    REQUIRE(listener, "end %d never connects: %s", dialler->number, dialler->error);
    bool dialler_first =
        dialler->status && (!listener->status || dialler->closed_at < listener->closed_at);
    const struct end *first = dialler_first ? dialler : listener;
    REQUIRE(!first->status, "end %d fails for no good reason: %s", first->number, first->error);
    check_success(dialler);
    check_success(listener);
    if (faults.struck)
        COUNT("outcome: had to complete, through faults");
    else
        COUNT("outcome: had to complete, with no fault");
}

/* Where nothing went wrong, a close that comes early fails only the end whose bytes it dropped. */
static void check_early_close(const struct end *end)
{
    const struct end *peer = end->peer;
    if (faults.struck || scenario.impatient || !end->connected_at || !peer || !peer->connected_at ||
        end->aborted || peer->aborted || !end->status)
        return;
    REQUIRE(end->status == -EPIPE, "end %d fails though its peer only closed: %s", end->number,
            end->error);
    REQUIRE(peer->got_bytes < end->sent_bytes || peer->got < end->sent || batch_owes_message(end) ||
                (peer->options->confirm_eof && strstr(end->error, "before the peer confirmed")),
            "end %d fails though its peer got everything: %s", end->number, end->error);
    COUNT("outcome: an early close drops bytes, and that is reported");
}

void verdict(void)
{
    for (const struct end *end = scenario.ends; end; end = end->next) {
        check_delivery(end);
        check_early_close(end);
        if (end->status)
            COUNT("outcome: an error is reported");
    }
    for (int i = 0; i < scenario.talk_count; i++)
        if (must_succeed(&scenario.talks[i]))
            check_talk(scenario.talks[i].dialler);
}
