/* Chooses between the lane and TCP for the next bytes of a write.
 *
 * No wake-up says that a lane has room. So a writer looks again every so often while the reader
 * makes progress. After 10 ms without any, it goes on in TCP, where the kernel lets it sleep. */
#include <time.h>

#include "run/preload/sock.h"

#define PIECE (32 * VBL_KIB)        /* Long writes go in pieces, so that both ends copy at once. */
#define MAX_PROMISE (256 * VBL_KIB) /* After a short send, the rest must go on TCP too. */
#define SHORT_WRITE (4 * VBL_KIB)
#define TRIM_AFTER (1000 * VBL_MS)

static uint64_t coarse_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return (uint64_t)time.tv_sec * 1000 * VBL_MS + (uint64_t)time.tv_nsec;
}

/* A write to a lane tells nothing of a peer that has died, or of bytes that were sent behind our
 * back. So the kernel is asked once in each of its ticks. */
static void check(struct sock *sock, uint64_t now)
{
    struct link *link = &sock->link;
    struct pollfd state = {sock->fd, POLLRDHUP, 0};
    poll(&state, 1, 0);
    bool has_died = (state.revents & (POLLERR | POLLHUP)) ||
                    (state.revents && !link->relayed && !(link->in.lane->gate & LANE_FINISHED));
    if (!link_saw_all_sends(sock)) {
        /* It is then unknown where those bytes belong among the records. */
        if (link->out.records != link->checked_records)
            sock_reset(sock);
        else
            sock_demote(sock, WHY_BYPASSED);
    } else if (link->output == FLOW_OPEN && has_died) {
        link_end_output(sock);
    } else if (link->output == FLOW_OPEN) {
        link->probes = state.revents && !link->relayed && link->probed_at != now;
        link->probed_at = link->probes ? now : link->probed_at;
        link->checked_at = link->probes ? 0 : now;
        link->checked_records = link->out.records;
        link_hear_bell(sock);
    }
}

static size_t room_for(struct link *link, size_t want)
{
    size_t room = lane_room(&link->out, want);
    if (link->capacity == VBL_RING_SIZE)
        return room;
    size_t used = lane_used(&link->out);
    /* An early wrap counts as use until the reader has passed it. */
    if (link->out.ring.at - used < link->out.wrapped_at)
        return room;
    return VBL_MIN(room, link->capacity - VBL_MIN(used, link->capacity));
}

/* While the reader has yet to wake, a tail for each short write would cost it a call for each. */
static bool is_cheaper_on_tcp(const struct sock *sock, uint64_t gate, size_t size)
{
    if (sock->link.probes)
        return true;
    return !sock->link.relayed && (gate & LANE_ASLEEP) &&
           (size == 1 || (size < SHORT_WRITE && settings.promotion == PROMOTE_LATE &&
                          sock->link.out.lane->taken != sock->sent));
}

static void promise(struct sock *sock, uint64_t offset)
{
    struct link *link = &sock->link;
    if (offset <= link->promised)
        return;
    link->out.lane->promised = link->promised = offset;
    link_ring(sock, link->relayed ? link->out.lane->gate : 0);
}

static void trim(struct sock *sock)
{
    struct link *link = &sock->link;
    if (!link->lanes || !lane_has_grown(&link->out))
        return;
    if (link->trim_position != link->out.ring.at) {
        link->trim_position = link->out.ring.at;
        chore_at(sock, CHORE_TRIM, vbl_clock() + TRIM_AFTER, trim);
    } else {
        lane_trim(&link->out);
    }
}

enum output output_put(struct sock *sock, struct vbl_gather *from)
{
    struct link *link = &sock->link;
    uint64_t now = coarse_clock();
    if (output_may_use_lane(sock) && VBL_UNLIKELY(now != link->checked_at))
        check(sock, now);
    if (!output_may_use_lane(sock))
        return OUTPUT_TO_TCP;
    order_note_lane_write(sock);
    uint64_t gate = atomic_load_explicit(&link->out.lane->gate, memory_order_relaxed);
    if (gate / LANE_RECORD != link->out.records || !(gate & LANE_STARTED))
        sock_reset(sock);
    else if (gate & LANE_SHUT)
        link_end_output(sock);
    if (link->output != FLOW_OPEN || !(gate & LANE_OPEN) ||
        is_cheaper_on_tcp(sock, gate, from->left))
        return OUTPUT_TO_TCP;

    size_t size = from->left < PIECE + PIECE / 2 ? from->left : PIECE;
    if (link->budget < (int64_t)size && from->left > 2 * PIECE)
        size = (size_t)VBL_MAX(link->budget, 0) + 1;
    size_t room = room_for(link, size);
    if (room < VBL_MIN(size, SHORT_WRITE))
        return output_is_worth_waiting(link) ? OUTPUT_FULL : OUTPUT_TO_TCP;
    size = VBL_MIN(size, room);
    int flags = lane_put(&link->out, *from, size, sock->sent, !link->relayed);
    if (flags < 0)
        sock_reset(sock);
    else if (flags & LANE_SHUT)
        link_end_output(sock);
    if (flags < 0 || (flags & LANE_SHUT))
        return OUTPUT_TO_TCP;

    if ((flags & LANE_ASLEEP) && !link->relayed) {
        promise(sock, sock->sent + 1);
        size--;
    }
    link_ring(sock, (uint64_t)flags);
    vbl_gather_skip(from, size);
    sock->tally.bytes_fast += size;
    link->put += size;
    if (lane_has_grown(&link->out) && !sock->chores[CHORE_TRIM].listed)
        chore_at(sock, CHORE_TRIM, now + TRIM_AFTER, trim);
    return OUTPUT_PUT;
}

size_t output_promise(struct sock *sock, size_t size)
{
    struct link *link = &sock->link;
    size = VBL_MIN(size, MAX_PROMISE);
    sock->sending++;
    if (link->output != FLOW_OPEN)
        return size;
    uint64_t at = sock->sent + link->in_flight;
    if (link->promised > at && size > SHORT_WRITE)
        size = VBL_MIN(size, link->promised - at);
    promise(sock, at + size);
    link->in_flight += size;
    return size;
}

void output_sent(struct sock *sock, size_t promised, size_t sent)
{
    struct link *link = &sock->link;
    sock->sending--;
    sock->sent += sent;
    sock->tally.bytes_tcp += sent;
    sock->kernel_changed |= sent != promised || sent > SHORT_WRITE;
    /* A lane opens only while no send is under way, so this one is in the count if it is open. */
    if (link->output == FLOW_OPEN)
        link->in_flight -= promised;
    link->unconfirmed = 0;
    link->probes = false;
    if (sock->must_push && sent)
        link_push(sock);
}
