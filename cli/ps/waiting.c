/* What a connection waits for. A process that is stopped cannot say that bytes have come for it,
 * so the other end's row and the kernel's queues say it. */
#include <stdlib.h>
#include <sys/param.h>
#include <verbline/verbline.h>

#include "ps.h"

#define FULL_LANE (1 << 20) /* Under verbline run, a writer is held back at about this much. */

static bool is_run(const struct entry *entry)
{
    return entry->row.flags & VBL_PS_RUN;
}

static uint64_t excess(uint64_t more, uint64_t less)
{
    return more > less ? more - less : 0;
}

/* Under verbline run the id comes from the addresses, which other namespaces may have too. */
static int compare_ids(const void *one, const void *other)
{
    const struct entry *a = *(struct entry *const *)one, *b = *(struct entry *const *)other;
    ino_t here = is_run(a) ? a->network : 0, there = is_run(b) ? b->network : 0;
    if (a->row.id != b->row.id)
        return a->row.id < b->row.id ? -1 : 1;
    return (here > there) - (here < there);
}

/* These bytes are in the memory that the two share, where the sender has put them. */
static uint64_t in_ring(const struct entry *from, const struct entry *to)
{
    bool shared = from && to && from->row.path == VBL_SHM && to->row.path == VBL_SHM;
    return shared ? excess(from->row.left, to->row.arrived) : 0;
}

/* Without a hello, bytes count as acknowledged once the kernel has them. */
static void count_queues(struct entry *entry)
{
    bool is_plain = is_run(entry) || !entry->row.id;
    entry->queued = entry->row.queued + (is_plain ? entry->kernel.unsent : 0) +
                    (is_plain ? entry->kernel.peer_unread : 0) +
                    (is_run(entry) ? in_ring(entry, entry->peer) : 0);
    entry->unread = entry->row.unread + in_ring(entry->peer, entry);
    /* A stopped end has not read its peer's acknowledgements either, which are no data. */
    if (is_plain || !entry->peer)
        entry->unread += entry->kernel.unread;
    else if (entry->kernel.unread || entry->row.path == VBL_RDMA)
        entry->unread += excess(entry->peer->row.left, entry->row.arrived);
    if (!is_plain && entry->peer)
        entry->queued -=
            MIN(entry->queued, excess(entry->peer->row.arrived, entry->row.acknowledged));
}

bool waiting_pair(struct sample *sample)
{
    struct entry **by_id = calloc(sample->count + 1, sizeof(struct entry *));
    if (!by_id)
        return false;
    for (size_t i = 0; i < sample->count; i++)
        by_id[i] = &sample->entries[i];
    qsort(by_id, sample->count, sizeof(struct entry *), compare_ids);
    for (size_t i = 1; i < sample->count; i++) {
        struct entry *a = by_id[i - 1], *b = by_id[i];
        if (a->row.id && !compare_ids(&a, &b) && ((a->row.flags ^ b->row.flags) & VBL_PS_DIALLED)) {
            a->peer = b;
            b->peer = a;
        }
    }
    for (size_t i = 0; i < sample->count; i++)
        count_queues(by_id[i]);
    free(by_id);
    return true;
}

static bool is_held_back(const struct entry *entry)
{
    return (entry->row.flags & VBL_PS_NO_CREDIT) || entry->kernel.window_is_shut ||
           (is_run(entry) && entry->peer && entry->peer->unread >= FULL_LANE);
}

/* On RDMA, a path that delivered nothing would have failed. */
static bool blames_network(const struct entry *entry)
{
    return entry->kernel.unsent && !is_held_back(entry) && !entry->kernel.peer_unread;
}

static uint64_t taken_by_peer(const struct entry *entry)
{
    return is_run(entry) || !entry->row.id ? entry->row.bytes_sent - entry->queued
           : entry->peer                   ? entry->peer->row.arrived
                                           : entry->row.acknowledged;
}

/* The sending side comes first: a program that cannot send often stops reading for that reason. */
static void judge(struct entry *now, const struct entry *before)
{
    bool sends = taken_by_peer(now) != taken_by_peer(before);
    bool receives = now->row.bytes_received != before->row.bytes_received ||
                    (!now->row.unread && now->row.arrived != before->row.arrived);
    bool paused = (now->row.flags & before->row.flags & VBL_PS_PAUSED) ||
                  (is_run(now) && MIN(now->unread, before->unread) >= FULL_LANE);
    if (now->row.state == VBL_PS_RESUMING || now->row.state == VBL_PS_CONNECTING) {
        now->waiting = now->row.state == VBL_PS_RESUMING ? FOR_NEW_PATH : FOR_NETWORK;
        now->stalled = now->row.state == before->row.state;
    } else if (now->queued && before->queued && now->row.state != VBL_PS_ENDED &&
               (!sends || (is_held_back(now) && is_held_back(before)))) {
        now->waiting = blames_network(now) ? FOR_NETWORK : FOR_PEER_READER;
        now->stalled = !sends;
    } else if (now->unread && before->unread && (!receives || paused)) {
        now->waiting = FOR_OUR_READER;
        now->stalled = !receives;
    }
}

void waiting_judge(struct sample *now, const struct sample *before)
{
    double seconds = (double)(now->at - before->at) / 1e9;
    for (struct entry *entry = now->entries; entry != now->entries + now->count; entry++) {
        const struct entry *old = before->count ? bsearch(entry, before->entries, before->count,
                                                          sizeof *entry, entry_compare)
                                                : NULL;
        /* One that is new has had no time to wait. */
        const struct entry *from = old ? old : &(struct entry){0};
        judge(entry, from);
        entry->send_rate = (double)excess(entry->row.bytes_sent, from->row.bytes_sent) / seconds;
        entry->receive_rate =
            (double)excess(entry->row.bytes_received, from->row.bytes_received) / seconds;
    }
}
