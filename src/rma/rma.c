#include "rma/rma.h"

#include <stdlib.h>

void *vbl_slot_get(const struct vbl_slots *slots, uint64_t number)
{
    size_t slot = number % VBL_GRANTS_MAX;
    return slot < slots->size ? slots->at[slot] : NULL;
}

bool vbl_slot_set(struct vbl_slots *slots, uint64_t number, void *item)
{
    size_t slot = number % VBL_GRANTS_MAX;
    if (slot >= slots->size) {
        size_t size = VBL_MIN(2 * slot + 8, VBL_GRANTS_MAX);
        void **at = realloc(slots->at, size * sizeof *at);
        if (!at)
            return false;
        memset(at + slots->size, 0, (size - slots->size) * sizeof *at);
        *slots = (struct vbl_slots){at, size};
    }
    slots->at[slot] = item;
    return true;
}

static void free_slots(struct vbl_slots *slots)
{
    for (size_t i = 0; i < slots->size; i++)
        free(slots->at[i]);
    free(slots->at);
}

struct vbl_access *vbl_access_of(vbl_conn *conn)
{
    if (conn->access)
        return conn->access;
    struct vbl_access *access = calloc(1, sizeof *access);
    if (!access)
        return NULL;
    struct vbl_list *lists[] = {&access->notices,  &access->closing, &access->closed,
                                &access->consents, &access->waiting, &access->started,
                                &access->done,     &access->spare,   &access->offers};
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        vbl_list_init(lists[i]);
    access->conn = conn;
    return conn->access = access;
}

void vbl_access_free(struct vbl_access *access)
{
    vbl_alarm_stop(access->conn->loop, &access->alarm);
    vbl_transfers_free(access);
    free_slots(&access->grants);
    free_slots(&access->handles);
    free(access);
}

/* ---- Sending ---- */

/* Behind an endless row of payloads, an acknowledgement would never find the wire idle. */
static bool stream_can_send(const struct vbl_access *access)
{
    const struct vbl_stream *stream = &access->conn->stream;
    bool crowded = access->owed_count || !vbl_list_empty(&access->waiting);
    return vbl_stream_sendable(stream) || vbl_stream_ack_is_due(stream) ||
           (crowded && stream->received != stream->advertised_ack);
}

bool vbl_access_step(struct vbl_access *access)
{
    struct vbl_stream *stream = &access->conn->stream;
    vbl_grants_tell(access);
    vbl_handles_consent(access);
    /* A handle must be known before the message that carries it. */
    bool tells = !vbl_list_empty(&access->notices);
    uint64_t hold = vbl_transfers_start(access, false);
    stream->hold = vbl_offers_step(access, tells ? 0 : hold);

    /* Our transfers, the peer's and the stream take turns at the wire. */
    for (int i = 0; i < 3 && vbl_access_may_say(access); i++) {
        access->turn = (access->turn + 1) % 3;
        if (access->turn == 0) {
            hold = vbl_transfers_start(access, true);
            stream->hold = vbl_offers_step(access, tells ? 0 : hold);
        } else if (access->turn == 1 && stream_can_send(access)) {
            return true;
        } else if (access->turn == 2) {
            vbl_serve_answer(access);
        }
    }
    return false;
}

/* ---- Receiving ---- */

static int finish_packet(struct vbl_access *access)
{
    access->conn->link->wire.in_rma = false;
    if (access->note.kind == VBL_RMA_WRITE)
        return vbl_serve_written(access);
    return access->note.kind == VBL_RMA_RESULT ? vbl_transfers_heard_result(access) : 0;
}

static int hear_note(struct vbl_access *access, size_t payload)
{
    switch (access->note.kind) {
    case VBL_RMA_GRANT:
        return vbl_handles_hear_grant(access);
    case VBL_RMA_READY:
        if (access->heard_ready)
            return -EPROTO;
        vbl_handles_hear_ready(access);
        vbl_transfers_hear_ready(access);
        return 0;
    case VBL_RMA_REVOKE:
        vbl_handles_hear_revoke(access);
        return 0;
    case VBL_RMA_REVOKED:
        vbl_grants_hear_consent(access);
        return 0;
    case VBL_RMA_READ:
        return vbl_serve_read(access);
    case VBL_RMA_WRITE:
        vbl_serve_write(access, payload);
        return 0;
    case VBL_RMA_RESULT:
        return vbl_transfers_hear_result(access, payload);
    case VBL_RMA_OFFER:
        return vbl_offers_hear(access);
    case VBL_RMA_ANSWER:
        return vbl_offers_hear_answer(access);
    default:
        return 0;
    }
}

int vbl_access_hear(vbl_conn *conn, const struct vbl_packet *packet)
{
    if (!conn->stream.synced)
        return -EPROTO;
    struct vbl_access *access = vbl_access_of(conn);
    if (!access)
        return -ENOMEM;
    access->note = vbl_rma_header_read(packet->body);
    access->to = NULL;
    int code = hear_note(access, packet->size);
    return code || packet->size ? code : finish_packet(access);
}

void vbl_access_filled(struct vbl_access *access, size_t size)
{
    access->to = access->to ? access->to + size : NULL;
    access->conn->link->wire.in_body -= size;
    access->steps += access->note.kind == VBL_RMA_RESULT;
}

int vbl_access_take_payload(struct vbl_access *access)
{
    struct vbl_wire *wire = &access->conn->link->wire;
    size_t size = VBL_MIN(wire->in.size, wire->in_body);
    if (size) {
        if (access->to)
            memcpy(access->to, wire->in.data, size);
        vbl_span_skip(&wire->in, size);
        vbl_access_filled(access, size);
    }
    return wire->in_body ? 0 : finish_packet(access);
}

/* ---- Ending ---- */

void vbl_access_leave(struct vbl_access *access)
{
    const struct vbl_direct_ops *direct = vbl_direct(access->conn);
    struct vbl_path *path = access->conn->link->path;
    /* A software device may go on reading a closed window, and the message would look whole. */
    if (access->offered)
        vbl_path_fail(path, -ECANCELED, "the path was left while a message was on offer");
    bool peer_is_quiet = !direct || direct->stop_all(path);
    access->owed_count = 0;
    access->written = NULL;
    access->write_outcome = VBL_GOOD;
    vbl_grants_leave(access, peer_is_quiet);
    vbl_handles_leave(access);
    vbl_transfers_leave(access);
    vbl_offers_leave(access);
    access->cookies = 0;
    vbl_schedule(access->conn->loop, &access->conn->turn);
}

void vbl_access_end(struct vbl_access *access, int status)
{
    vbl_grants_end(access);
    vbl_transfers_end(access, status);
}

bool vbl_access_raise(struct vbl_access *access)
{
    vbl_offers_trim(access);
    return vbl_transfers_raise(access) || vbl_grants_raise(access);
}
