/* The reads and writes that the peer sends in packets, with the checks that a device would make. */
#include "rma/rma.h"

static enum vbl_outcome judge(const struct vbl_access *access, int right, uint64_t size,
                              struct vbl_grant **grant)
{
    const struct vbl_rma_header *note = &access->note;
    struct vbl_grant *found = vbl_slot_get(&access->grants, note->handle);
    if (!found || found->handle != note->handle || found->revoked)
        return VBL_BAD_HANDLE;
    enum vbl_outcome outcome =
        vbl_allows(found->range.size, found->rights, right, note->offset, size);
    if (!outcome)
        *grant = found;
    return outcome;
}

static struct vbl_owed *owed_at(struct vbl_access *access, unsigned index)
{
    return &access->owed[(access->first_owed + index) % VBL_REQUESTS_MAX];
}

static int owe(struct vbl_access *access, struct vbl_owed owed)
{
    if (access->owed_count == VBL_REQUESTS_MAX)
        return -EPROTO;
    *owed_at(access, access->owed_count++) = owed;
    return 0;
}

int vbl_serve_read(struct vbl_access *access)
{
    struct vbl_owed owed = {0};
    owed.outcome = judge(access, VBL_REMOTE_READ, access->note.size, &owed.grant);
    if (!owed.outcome) {
        owed.from = owed.grant->range.bytes + access->note.offset;
        owed.left = (size_t)access->note.size;
    }
    return owe(access, owed);
}

static void refuse_write(struct vbl_access *access, enum vbl_outcome outcome)
{
    access->write_outcome = outcome;
    access->last_refused = access->note.size;
    access->written = NULL;
    access->to = NULL;
}

void vbl_serve_write(struct vbl_access *access, size_t payload)
{
    if (access->write_outcome)
        return;
    enum vbl_outcome outcome = judge(access, VBL_REMOTE_WRITE, payload, &access->written);
    if (outcome)
        refuse_write(access, outcome);
    else
        access->to = access->written->range.bytes + access->note.offset;
}

/* Once for each write, though it may come again on another path. */
static int raise_refused(struct vbl_access *access)
{
    vbl_conn *conn = access->conn;
    const struct vbl_rma_header *note = &access->note;
    if (!access->serial || note->size <= access->last_raised || conn->released)
        return 0;
    const void *handle = vbl_hub_lend(vbl_hub_of(conn->loop), &note->handle, sizeof note->handle);
    if (!handle)
        return -ENOMEM;
    access->last_raised = note->size;
    struct vbl_event *event = vbl_conn_emit(conn, VBL_REFUSED);
    event->data = handle;
    event->size = sizeof note->handle;
    return 0;
}

int vbl_serve_written(struct vbl_access *access)
{
    access->written = NULL;
    if (!(access->note.flags & VBL_RMA_LAST))
        return 0;
    struct vbl_owed owed = {.outcome = access->write_outcome};
    access->write_outcome = VBL_GOOD;
    int code = owed.outcome == VBL_BAD_HANDLE ? raise_refused(access) : 0;
    return code ? code : owe(access, owed);
}

void vbl_serve_answer(struct vbl_access *access)
{
    if (!access->owed_count)
        return;
    struct vbl_owed *owed = owed_at(access, 0);
    struct vbl_span payload = {owed->from, VBL_MIN(owed->left, VBL_PAYLOAD_MAX)};
    owed->left -= payload.size;
    struct vbl_rma_header note = {
        .kind = VBL_RMA_RESULT, .flags = owed->left ? 0 : VBL_RMA_LAST, .word = owed->outcome};
    vbl_wire_start_rma(&access->conn->link->wire, &note, payload);
    access->source = owed->grant;
    if (owed->left) {
        owed->from += payload.size;
    } else {
        access->first_owed++;
        access->owed_count--;
    }
}

void vbl_serve_stop(struct vbl_access *access, const struct vbl_grant *grant)
{
    if (access->written == grant)
        refuse_write(access, VBL_BAD_HANDLE);
    for (unsigned i = 0; i < access->owed_count; i++)
        if (owed_at(access, i)->grant == grant)
            *owed_at(access, i) = (struct vbl_owed){.outcome = VBL_BAD_HANDLE};
    vbl_conn *conn = access->conn;
    if (vbl_access_is_sending(access, grant) && vbl_stream_detach(&conn->stream, &conn->link->wire))
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ENOMEM, "out of memory");
}
