/* Large messages with no copy. When the stream comes to borrowed bytes in a region, the sender
 * offers them through a window and waits. If the receiver has named a buffer in a region of its
 * own, its device reads them there; otherwise it declines, and they travel as any others do. */
#include <stdlib.h>

#include "rma/rma.h"

/* So that acknowledgements keep coming, and a new path does not start all over. */
#define OFFER_MOST (8 * VBL_MIB)

struct offer {
    struct vbl_list node;
    struct vbl_range range;
    uint64_t at; /* in the stream */
    bool passed; /* on this path */
};

static bool has_device(const vbl_conn *conn)
{
    return vbl_direct(conn) && vbl_direct(conn)->by_device;
}

/* ---- The sender ---- */

void vbl_offer_consider(vbl_conn *conn, const void *data, size_t size)
{
    vbl_region *region = has_device(conn) ? vbl_region_find(conn->loop, data, size, 0) : NULL;
    if (!region || !vbl_access_of(conn))
        return;
    /* The receiver wants to see the first bytes before it names a buffer. */
    for (size_t done = VBL_HEAD_SIZE; done < size; done += OFFER_MOST) {
        struct offer *offer = malloc(sizeof *offer);
        if (!offer)
            return;
        *offer = (struct offer){
            .range = {region, (uint8_t *)data + done, VBL_MIN(size - done, OFFER_MOST)},
            .at = conn->stream.queue.end - size + done};
        region->users++;
        vbl_list_add(&conn->access->offers, &offer->node);
    }
}

static struct offer *next_offer(const struct vbl_access *access)
{
    VBL_EACH (offer, struct offer, &access->offers, node) {
        if (!offer->passed && offer->at >= access->conn->stream.queue.sent)
            return offer;
    }
    return NULL;
}

/* Returns whether the stream has to wait for it. */
static bool make_offer(struct vbl_access *access, struct offer *offer)
{
    struct vbl_stream *stream = &access->conn->stream;
    struct vbl_path *path = access->conn->link->path;
    struct vbl_remote remote;
    int code = path->direct->export(path, offer->range, VBL_REMOTE_READ, &access->offered, &remote);
    if (code) {
        offer->passed = code != -EAGAIN;
        return !offer->passed;
    }
    vbl_access_say(access, (struct vbl_rma_header){VBL_RMA_OFFER, 0, remote.key, offer->at,
                                                   remote.address, offer->range.size});
    stream->sent_max = VBL_MAX(stream->sent_max, offer->at + offer->range.size);
    return true;
}

int vbl_offers_hear_answer(struct vbl_access *access)
{
    if (!access->offered || access->answer)
        return -EPROTO;
    access->answer = access->note.flags & VBL_RMA_DIRECT ? VBL_TAKEN : VBL_DECLINED;
    return 0;
}

static void act_on_answer(struct vbl_access *access)
{
    vbl_conn *conn = access->conn;
    struct vbl_path *path = conn->link->path;
    if (!path->direct->unexport(path, access->offered))
        return;
    struct offer *offer = next_offer(access);
    offer->passed = true;
    if (access->answer == VBL_TAKEN) {
        conn->counters.direct_bytes += offer->range.size;
        vbl_sendq_advance(&conn->stream.queue, offer->range.size);
        (void)vbl_stream_ack(&conn->stream, conn->stream.acked);
    }
    access->offered = NULL;
    access->answer = VBL_UNANSWERED;
}

void vbl_offers_trim(struct vbl_access *access)
{
    VBL_EACH (offer, struct offer, &access->offers, node) {
        if (offer->at >= access->conn->stream.queue.base)
            return;
        offer->range.region->users--;
        vbl_list_remove(&offer->node);
        free(offer);
    }
}

/* ---- The receiver ---- */

int vbl_offers_hear(struct vbl_access *access)
{
    vbl_conn *conn = access->conn;
    const struct vbl_rma_header *note = &access->note;
    const struct vbl_inbox *inbox = &conn->stream.inbox;
    if (access->pull.open || note->handle != conn->stream.received - conn->stream.repeats)
        return -EPROTO;
    bool named = inbox->state == VBL_INBOX_BODY && !inbox->block && !inbox->discard &&
                 !vbl_inbox_stalled(inbox) && !inbox->backlog && !conn->stream.repeats;
    access->pull = (struct vbl_pull){.open = true, .remote = {note->offset, note->word}};
    if (!named || !has_device(conn) || !note->size || note->size > inbox->left)
        return 0;
    size_t size = (size_t)note->size;
    vbl_region *region = vbl_region_find(conn->loop, inbox->to, size, VBL_LOCAL_WRITE);
    access->pull.range = (struct vbl_range){region, inbox->to, size};
    if (region)
        region->users++;
    return 0;
}

static void stop_pulling(struct vbl_pull *pull)
{
    if (pull->range.region)
        pull->range.region->users--;
    pull->range.region = NULL;
}

static void go_on_pulling(struct vbl_access *access)
{
    struct vbl_pull *pull = &access->pull;
    vbl_conn *conn = access->conn;
    struct vbl_path *path = conn->link->path;
    while (pull->started < pull->range.size) {
        struct vbl_range rest = {pull->range.region, pull->range.bytes + pull->started,
                                 pull->range.size - pull->started};
        struct vbl_remote remote = {pull->remote.address + pull->started, pull->remote.key};
        ssize_t size = path->direct->transfer(path, true, rest, remote, access->cookies + 1);
        if (size < 0 && size != -EAGAIN && path->completed >= pull->cookie)
            stop_pulling(pull); /* all of it comes again, as a copy */
        if (size < 0)
            return;
        pull->cookie = ++access->cookies;
        pull->started += (size_t)size;
    }
    if (path->completed < pull->cookie)
        return;
    struct vbl_stream *stream = &conn->stream;
    vbl_inbox_filled(&stream->inbox, pull->range.size);
    stream->received += pull->range.size;
    stream->limit = VBL_MAX(stream->limit, stream->received);
    conn->counters.direct_bytes += pull->range.size;
    pull->taken = true;
    stop_pulling(pull);
    vbl_schedule(conn->loop, &conn->turn);
}

/* ---- Both ---- */

uint64_t vbl_offers_step(struct vbl_access *access, uint64_t hold)
{
    struct vbl_pull *pull = &access->pull;
    if (pull->range.region)
        go_on_pulling(access);
    if (pull->open && !pull->range.region && vbl_access_may_say(access)) {
        pull->open = false;
        vbl_access_say(access, (struct vbl_rma_header){.kind = VBL_RMA_ANSWER,
                                                       .flags = pull->taken ? VBL_RMA_DIRECT : 0});
    }
    if (access->answer)
        act_on_answer(access);

    /* A peer that has closed takes nothing more. */
    if (access->conn->stream.inbox.closed)
        hold = VBL_MIN(hold, access->conn->stream.queue.sent);
    struct offer *offer;
    while (has_device(access->conn) && (offer = next_offer(access)) && offer->at < hold)
        if (access->offered || offer->at > access->conn->stream.queue.sent ||
            !vbl_access_may_say(access) || make_offer(access, offer))
            return offer->at;
    return access->offered ? VBL_MIN(hold, access->conn->stream.queue.sent) : hold;
}

void vbl_offers_leave(struct vbl_access *access)
{
    stop_pulling(&access->pull);
    access->pull.open = false;
    access->offered = NULL;
    access->answer = VBL_UNANSWERED;
    VBL_EACH (offer, struct offer, &access->offers, node)
        offer->passed = false;
}
