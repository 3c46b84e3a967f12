#include "run/relay/bridge.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/system.h"

/* The connection is never paused, because one direction's flags travel with the other's records.
 * So a bridge has at most this much on the way to the far lane. */
#define WINDOW VBL_MIB

/* A message has its kind and flags, a number, and for a record its bytes. */
enum kind { RECORD = 1, WRITER, READER };
#define HEAD 16

struct queued {
    struct vbl_list node;
    uint64_t offset;
    size_t size;
    uint8_t bytes[];
};

static size_t cost_of(size_t size)
{
    return vbl_ring_stride(LANE_HEADER + size);
}

bool bridge_link(struct bridge *bridge)
{
    int memory = lanes_create();
    bridge->lanes = lanes_map(memory, !bridge->dialled, &bridge->to, &bridge->from);
    struct letter answer = {&(uint8_t){RELAY_LINKED}, 1, .fds = {memory, memory}};
    bool linked = bridge->lanes && !letter_send(bridge->bell, &answer);
    vbl_close_failed(memory, 0);
    return linked;
}

void bridge_unlink(struct bridge *bridge)
{
    for (struct queued *record; (record = VBL_POP(struct queued, &bridge->queue, node));)
        free(record);
    if (bridge->lanes)
        lanes_unmap(bridge->lanes);
    bridge->lanes = NULL;
}

/* ---- From the other host ---- */

/* Returns 1, 0 if there is no room, or -EPROTO. A reader that has gone takes everything. */
static int deliver(struct bridge *bridge, const uint8_t *bytes, size_t size, uint64_t offset)
{
    int flags = LANE_SHUT;
    if (!(bridge->to.lane->gate & LANE_SHUT)) {
        if (lane_room(&bridge->to, size) < size)
            return 0;
        struct iovec part = {(void *)bytes, size};
        flags = lane_put(&bridge->to, vbl_gather_start(&part, 1), size, offset, false);
    }
    bridge->delivered += cost_of(size);
    bridge->must_ring = true;
    return flags < 0 ? flags : 1;
}

static bool hear_record(struct bridge *bridge, const uint8_t *bytes, size_t size, uint64_t offset)
{
    bridge->received += cost_of(size);
    if (!size || cost_of(size) > VBL_RING_RECORD || bridge->received - bridge->delivered > WINDOW)
        return false;
    int done = vbl_list_empty(&bridge->queue) ? deliver(bridge, bytes, size, offset) : 0;
    struct queued *record = done ? NULL : malloc(sizeof *record + size);
    if (!record)
        return done > 0;
    *record = (struct queued){.offset = offset, .size = size};
    memcpy(record->bytes, bytes, size);
    vbl_list_append(&bridge->queue, &record->node);
    return true;
}

bool bridge_hear(struct bridge *bridge, const uint8_t *message, size_t size)
{
    if (size < HEAD)
        return false;
    uint32_t kind = vbl_get32(message), flags = vbl_get32(message + 4);
    uint64_t number = vbl_get64(message + 8);
    if (kind == RECORD)
        return hear_record(bridge, message + HEAD, size - HEAD, number);
    if (kind == WRITER) {
        bridge->writer |= flags & (LANE_STARTED | LANE_FINISHED);
        bridge->promise = number;
    } else if (kind == READER) {
        bridge->from.lane->gate |= (flags & LANE_OPEN) | (flags & LANE_LEAVING ? LANE_SHUT : 0);
        bridge->peer_is_leaving |= (flags & LANE_LEAVING) != 0;
        bridge->delivered_there = number;
    }
    return (kind == WRITER || kind == READER) && bridge->delivered_there <= bridge->sent;
}

static int feed_program(struct bridge *bridge)
{
    struct lane *lane = bridge->to.lane;
    int done = 1;
    VBL_EACH (record, struct queued, &bridge->queue, node) {
        if ((done = deliver(bridge, record->bytes, record->size, record->offset)) <= 0)
            break;
        vbl_list_remove(&record->node);
        free(record);
    }
    if (done > 0 && (lane->promised != bridge->promise || (bridge->writer & ~lane->gate))) {
        lane->promised = bridge->promise;
        lane->gate |= bridge->writer;
        bridge->must_ring = true;
    }
    if (done < 0 || !bridge->must_ring)
        return VBL_MIN(done, 0);
    bridge->must_ring = false;
    /* If the bell is full, it is ringing already. */
    if (lane->gate & LANE_ASLEEP)
        (void)send(bridge->bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    return 1;
}

/* ---- To the other host ---- */

static bool tell(struct bridge *bridge, enum kind kind, uint64_t flags, uint64_t number,
                 struct vbl_span bytes)
{
    uint8_t head[HEAD];
    vbl_put32(head, kind);
    vbl_put32(head + 4, (uint32_t)flags);
    vbl_put64(head + 8, number);
    struct vbl_part parts[] = {{head, sizeof head, 0}, {bytes.data, bytes.size, 0}};
    return bridge->conn && !vbl_sendv(bridge->conn, parts, 1 + (bytes.size != 0), NULL, 0);
}

static int tell_of_writer(struct bridge *bridge)
{
    struct lane_reader *from = &bridge->from;
    uint64_t before = bridge->sent;
    int got;
    while ((got = lane_next(from)) > 0) {
        const struct lane_record *record = &from->record;
        size_t cost = cost_of(record->bytes.size);
        if (record->has_tail)
            return -EPROTO;
        if (!bridge->peer_is_leaving || bridge->conn) {
            if (bridge->sent + cost - bridge->delivered_there > WINDOW ||
                !tell(bridge, RECORD, 0, record->offset, record->bytes))
                break;
        }
        bridge->sent += cost;
        from->holds = false;
        lane_release(from);
    }
    uint64_t flags = (from->gate & LANE_STARTED) |
                     (from->gate & (LANE_FINISHED | LANE_SHUT) ? LANE_FINISHED : 0);
    if (!got && (flags != bridge->told_writer || from->promised != bridge->told_promise) &&
        (tell(bridge, WRITER, flags, from->promised, (struct vbl_span){0}) || !bridge->conn)) {
        bridge->told_writer = flags;
        bridge->told_promise = from->promised;
        return 1;
    }
    return got < 0 ? got : bridge->sent != before;
}

static void tell_of_reader(struct bridge *bridge)
{
    uint64_t gate = bridge->to.lane->gate;
    uint64_t flags = (gate & LANE_OPEN) | (gate & (LANE_LEAVING | LANE_SHUT) ? LANE_LEAVING : 0);
    if ((flags != bridge->told_reader ||
         bridge->delivered - bridge->told_delivered >= WINDOW / 4) &&
        tell(bridge, READER, flags, bridge->delivered, (struct vbl_span){0})) {
        bridge->told_reader = flags;
        bridge->told_delivered = bridge->delivered;
    }
}

void bridge_hear_bell(struct bridge *bridge)
{
    ssize_t got = 1;
    for (int i = 0; i < 64 && got > 0; i++)
        got = recv(bridge->bell, &(char){0}, 1, MSG_DONTWAIT);
    if (got > 0 || (got < 0 && errno == EAGAIN))
        return;
    vbl_watch_set(bridge->watch, 0);
    bridge->deadline = 0;
    if (bridge->lanes) {
        bridge->from.lane->gate |= LANE_SHUT;
        bridge->to.lane->gate |= LANE_SHUT;
    }
}

enum progress bridge_run(struct bridge *bridge)
{
    /* Without the connection, only what has come whole and is not answered can still finish. */
    if (!bridge->conn && !((bridge->writer & LANE_FINISHED) &&
                           (bridge->peer_is_leaving || (bridge->told_writer & LANE_FINISHED))))
        return BRIDGE_BROKEN;
    int fed = feed_program(bridge);
    tell_of_reader(bridge);
    int told = tell_of_writer(bridge);
    if (fed < 0 || told < 0)
        return BRIDGE_BROKEN;
    bool reader_is_done =
        (bridge->to.lane->gate & LANE_FINISHED) ||
        ((bridge->to.lane->gate & LANE_SHUT) && (bridge->told_reader & LANE_LEAVING));
    if (!(bridge->told_writer & LANE_FINISHED) || !reader_is_done)
        return fed || told ? BRIDGE_MOVED : BRIDGE_IDLE;
    bridge->from.lane->gate |= LANE_SHUT;
    return BRIDGE_DONE;
}

void bridge_set_asleep(struct bridge *bridge, bool asleep)
{
    if (asleep)
        bridge->from.lane->gate |= LANE_ASLEEP;
    else
        bridge->from.lane->gate &= ~(uint64_t)LANE_ASLEEP;
}

void bridge_trim(struct bridge *bridge)
{
    if (lane_has_grown(&bridge->to) && bridge->trim_position == bridge->to.ring.at)
        lane_trim(&bridge->to);
    bridge->trim_position = bridge->to.ring.at;
}
