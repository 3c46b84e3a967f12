/* The reads and writes that the peer sends in packets, with the checks that a device would make. */
#include "rma/rma.h"

static enum vbl_outcome check_request(const struct vbl_rma *rma, int right, uint64_t size,
                                      struct vbl_grant **grant)
{
    struct vbl_grant *found = vbl_slot_get(&rma->grants, rma->header.handle);
    if (!found || found->handle != rma->header.handle || found->revoked)
        return VBL_BAD_HANDLE;
    enum vbl_outcome outcome =
        vbl_allows(found->range.size, found->rights, right, rma->header.offset, size);
    if (!outcome)
        *grant = found;
    return outcome;
}

static struct vbl_result *result_at(struct vbl_rma *rma, unsigned index)
{
    return &rma->results[(rma->first_result + index) % VBL_REQUESTS_MAX];
}

static int queue_result(struct vbl_rma *rma, struct vbl_result result)
{
    if (rma->result_count == VBL_REQUESTS_MAX)
        return -EPROTO;
    *result_at(rma, rma->result_count++) = result;
    return 0;
}

int vbl_serve_read(struct vbl_rma *rma)
{
    struct vbl_result result = {0};
    result.outcome = check_request(rma, VBL_REMOTE_READ, rma->header.size, &result.grant);
    if (!result.outcome) {
        result.from = result.grant->range.bytes + rma->header.offset;
        result.left = (size_t)rma->header.size;
    }
    return queue_result(rma, result);
}

static void refuse_write(struct vbl_rma *rma, enum vbl_outcome outcome)
{
    rma->write_outcome = outcome;
    rma->last_refused = rma->header.size;
    rma->written = NULL;
    rma->to = NULL;
}

int vbl_serve_write(struct vbl_rma *rma)
{
    if (rma->write_outcome)
        return 0;
    size_t payload = rma->link->wire.in_body;
    enum vbl_outcome outcome = check_request(rma, VBL_REMOTE_WRITE, payload, &rma->written);
    if (outcome)
        refuse_write(rma, outcome);
    else
        rma->to = rma->written->range.bytes + rma->header.offset;
    return 0;
}

/* It is raised once for each write, though it may come again on another path. */
static int raise_refused(struct vbl_rma *rma)
{
    const struct vbl_rma_header *header = &rma->header;
    if (!rma->serial || header->size <= rma->last_raised || rma->stream->inbox.discard)
        return 0;
    const void *handle = vbl_loop_lend(rma->loop, &header->handle, sizeof header->handle);
    if (!handle)
        return -ENOMEM;
    rma->last_raised = header->size;
    struct vbl_event *event = vbl_inbox_raise(&rma->stream->inbox, VBL_REFUSED);
    event->data = handle;
    event->size = sizeof header->handle;
    return 0;
}

int vbl_serve_written(struct vbl_rma *rma)
{
    rma->written = NULL;
    if (!(rma->header.flags & VBL_RMA_LAST))
        return 0;
    struct vbl_result result = {.outcome = rma->write_outcome};
    rma->write_outcome = VBL_GOOD;
    int code = result.outcome == VBL_BAD_HANDLE ? raise_refused(rma) : 0;
    return code ? code : queue_result(rma, result);
}

void vbl_serve_answer(struct vbl_rma *rma)
{
    if (!rma->result_count)
        return;
    struct vbl_result *result = result_at(rma, 0);
    struct vbl_span payload = {result->from, VBL_MIN(result->left, VBL_PAYLOAD_MAX)};
    result->left -= payload.size;
    struct vbl_rma_header header = {
        .kind = VBL_RMA_RESULT, .flags = result->left ? 0 : VBL_RMA_LAST, .word = result->outcome};
    vbl_wire_start_rma(&rma->link->wire, &header, payload);
    rma->source = result->grant;
    if (result->left) {
        result->from += payload.size;
    } else {
        rma->first_result++;
        rma->result_count--;
    }
}

int vbl_serve_stop(struct vbl_rma *rma, const struct vbl_grant *grant)
{
    if (rma->written == grant)
        refuse_write(rma, VBL_BAD_HANDLE);
    for (unsigned i = 0; i < rma->result_count; i++)
        if (result_at(rma, i)->grant == grant)
            *result_at(rma, i) = (struct vbl_result){.outcome = VBL_BAD_HANDLE};
    return vbl_rma_is_sending(rma, grant) ? vbl_stream_detach(rma->stream, &rma->link->wire) : 0;
}
