/* The reads and writes that the peer sends in packets, with the checks that a device would make. A
 * read is checked as it is answered, so that none holds on to a grant while it waits. */
#include "rma/rma.h"

static enum vbl_rma_outcome resolve(const struct vbl_rma *rma, struct vbl_entry entry, int right,
                                    struct iovec *part)
{
    const struct vbl_grant *grant = vbl_grant_find(rma, entry.handle);
    if (!grant || grant->revoked)
        return VBL_BAD_HANDLE;
    enum vbl_rma_outcome outcome =
        vbl_allows(grant->extent.size, grant->rights, right, entry.offset, entry.size);
    if (outcome)
        return outcome;
    *part = (struct iovec){grant->extent.bytes + entry.offset, (size_t)entry.size};
    vbl_part_prefetch(*part);
    return VBL_GOOD;
}

static struct vbl_result *result_at(struct vbl_rail *rail, unsigned index)
{
    return &rail->results[(rail->first_result + index) % VBL_REQUESTS_MAX];
}

static bool is_listed(const struct vbl_rail *rail)
{
    return rail->header.flags & VBL_RMA_LISTED;
}

/* ---- Refusals ---- */

/* Returns whether this write has yet to be reported. Its slices come one by one, on any rail and
 * among those of other writes, and may come again on another path. */
static bool is_news(struct vbl_refusals *refusals, uint64_t serial)
{
    if (serial <= refusals->last_queued && refusals->last_queued - serial >= VBL_TRANSFERS_MAX)
        return true;
    for (unsigned i = 0; refusals->last_queued < serial && i < VBL_TRANSFERS_MAX; i++) {
        uint64_t bit = ++refusals->last_queued % VBL_TRANSFERS_MAX;
        refusals->queued[bit / 64] &= ~(1ULL << bit % 64);
    }
    refusals->last_queued = VBL_MAX(refusals->last_queued, serial);
    uint64_t *word = &refusals->queued[serial % VBL_TRANSFERS_MAX / 64], bit = 1ULL << serial % 64;
    bool news = !(*word & bit);
    *word |= bit;
    return news;
}

static int queue_refusal(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_refusals *refusals = &rma->refusals;
    if (!rma->grants.serial || rma->stream->inbox.discard || !is_news(refusals, rail->header.size))
        return 0;
    struct vbl_block *handle = vbl_block_copy(
        (struct vbl_span){(const uint8_t *)&rail->refused_handle, sizeof rail->refused_handle});
    if (!handle)
        return -ENOMEM;
    vbl_chain_add(&refusals->waiting, handle);
    /* A helper thread goes on reading, and vbl_read must not overtake the event. */
    struct vbl_inbox *inbox = &rma->stream->inbox;
    if (!refusals->count++) {
        inbox->is_fenced = true;
        inbox->before_fence = inbox->backlog;
    }
    return 0;
}

bool vbl_refusals_raise(struct vbl_rma *rma)
{
    struct vbl_refusals *refusals = &rma->refusals;
    struct vbl_block *handle = refusals->waiting.head;
    if (!handle)
        return false;
    if (!vbl_rma_may_read(rma) && rma->main.link)
        VBL_EACH_RAIL(rail, rma, 0)
    vbl_path_notify(rail->link->path);
    refusals->waiting.head = handle->next;
    rma->stream->inbox.is_fenced = --refusals->count != 0;
    struct vbl_event *event = vbl_inbox_raise(&rma->stream->inbox, VBL_REFUSED);
    event->data = handle->span.data;
    event->size = handle->span.size;
    vbl_loop_lend_block(rma->loop, handle);
    return true;
}

static void refuse_write(struct vbl_rail *rail, enum vbl_rma_outcome outcome, uint64_t handle)
{
    struct vbl_refusals *refusals = &rail->rma->refusals;
    rail->write_outcome = outcome;
    rail->refused_handle = handle;
    refusals->last = VBL_MAX(refusals->last, rail->header.size);
    rail->to.left = 0;
}

/* ---- Requests ---- */

int vbl_serve_request(struct vbl_rail *rail)
{
    const struct vbl_rma_header *header = &rail->header;
    size_t payload = rail->link->wire.in_body;
    if (is_listed(rail)) {
        if (!header->word || header->word > VBL_LIST_MAX || header->word * VBL_ENTRY_SIZE > payload)
            return -EPROTO;
        if (!vbl_rail_lists(rail))
            return -ENOMEM;
        rail->in = (struct iovec){rail->lists->entries_in, header->word * VBL_ENTRY_SIZE};
        rail->in_list = true;
    } else if (header->kind == VBL_RMA_READ || rail->write_outcome) {
        return 0;
    } else {
        struct vbl_entry entry = {header->handle, header->offset, payload};
        enum vbl_rma_outcome outcome = resolve(rail->rma, entry, VBL_REMOTE_WRITE, &rail->in);
        if (outcome) {
            refuse_write(rail, outcome, entry.handle);
            return 0;
        }
    }
    rail->to = vbl_gather_start(&rail->in, 1);
    return 0;
}

int vbl_serve_list(struct vbl_rail *rail)
{
    struct vbl_lists *lists = rail->lists;
    bool writes = rail->header.kind == VBL_RMA_WRITE;
    unsigned count = rail->header.word;
    uint64_t size = 0;
    rail->in_list = false;
    for (unsigned i = 0; i < count; i++) {
        uint64_t more = vbl_entry_read(lists->entries_in, i).size;
        if (!more || more > VBL_PAYLOAD_MAX || (size += more) > VBL_PAYLOAD_MAX)
            return -EPROTO;
    }
    if (rail->link->wire.in_body != (writes ? size : 0))
        return -EPROTO;
    for (unsigned i = 0; writes && i < count && !rail->write_outcome; i++) {
        struct vbl_entry entry = vbl_entry_read(lists->entries_in, i);
        enum vbl_rma_outcome outcome = resolve(rail->rma, entry, VBL_REMOTE_WRITE, &lists->in[i]);
        if (outcome)
            refuse_write(rail, outcome, entry.handle);
    }
    if (writes && !rail->write_outcome)
        rail->to = (struct vbl_gather){.part = lists->in, .left = (size_t)size};
    return 0;
}

int vbl_serve_finish(struct vbl_rail *rail)
{
    const struct vbl_rma_header *header = &rail->header;
    struct vbl_result result = {.reads = header->kind == VBL_RMA_READ};
    if (!result.reads && !(header->flags & VBL_RMA_LAST))
        return 0;
    if (rail->result_count == VBL_REQUESTS_MAX)
        return -EPROTO;
    if (!result.reads) {
        result.outcome = rail->write_outcome;
        rail->write_outcome = VBL_GOOD;
        if (result.outcome == VBL_BAD_HANDLE && queue_refusal(rail))
            return -ENOMEM;
    } else if (is_listed(rail)) {
        result.count = header->word;
        if (!(result.list = malloc(result.count * VBL_ENTRY_SIZE)))
            return -ENOMEM;
        memcpy(result.list, rail->lists->entries_in, result.count * VBL_ENTRY_SIZE);
    } else {
        result.entry = (struct vbl_entry){header->handle, header->offset, header->size};
        result.of_offer = header->flags & VBL_RMA_SERVED;
    }
    *result_at(rail, rail->result_count++) = result;
    return 0;
}

/* ---- Answers ---- */

static enum vbl_rma_outcome resolve_read(struct vbl_rail *rail, struct vbl_result *result)
{
    enum vbl_rma_outcome outcome = VBL_GOOD;
    for (unsigned i = 0; i < result->count && !outcome; i++)
        outcome = resolve(rail->rma, vbl_entry_read(result->list, i), VBL_REMOTE_READ,
                          &rail->lists->out[i]);
    if (result->list)
        return outcome;
    if (!result->of_offer)
        outcome = resolve(rail->rma, result->entry, VBL_REMOTE_READ, &rail->out);
    else if (!(rail->out.iov_base = (void *)vbl_offers_find(rail->rma, result->entry)))
        outcome = VBL_BAD_HANDLE;
    rail->out.iov_len = (size_t)VBL_MIN(result->entry.size, VBL_PAYLOAD_MAX);
    result->entry.offset += rail->out.iov_len;
    result->entry.size = outcome ? 0 : result->entry.size - rail->out.iov_len;
    return outcome;
}

static void drop_result(struct vbl_rail *rail)
{
    free(result_at(rail, 0)->list);
    rail->first_result++;
    rail->result_count--;
}

void vbl_serve_answer(struct vbl_rail *rail)
{
    if (!rail->result_count)
        return;
    struct vbl_result *result = result_at(rail, 0);
    struct vbl_rma_header header = {.kind = VBL_RMA_RESULT,
                                    .word = result->reads ? resolve_read(rail, result)
                                                          : result->outcome};
    header.flags = result->entry.size ? 0 : VBL_RMA_LAST;
    size_t parts = !result->reads || header.word ? 0 : result->list ? result->count : 1;
    vbl_wire_start_rma(&rail->link->wire, &header, result->list ? rail->lists->out : &rail->out,
                       parts);
    rail->leaving = NULL;
    if (header.flags)
        drop_result(rail);
}

static bool is_writing_through(const struct vbl_rail *rail, uint64_t handle)
{
    if (rail->header.kind != VBL_RMA_WRITE || !rail->to.left || rail->in_list)
        return false;
    for (unsigned i = 0; is_listed(rail) && i < rail->header.word; i++)
        if (vbl_entry_read(rail->lists->entries_in, i).handle == handle)
            return true;
    return !is_listed(rail) && rail->header.handle == handle;
}

void vbl_serve_stop(struct vbl_rma *rma, const struct vbl_grant *grant)
{
    VBL_EACH_RAIL(rail, rma, 0)
    if (is_writing_through(rail, grant->handle))
        refuse_write(rail, VBL_BAD_HANDLE, grant->handle);
    vbl_rails_stop_sending(rma, grant->extent.bytes, grant->extent.size);
}

void vbl_serve_detach(struct vbl_rail *rail)
{
    while (rail->result_count)
        drop_result(rail);
    rail->write_outcome = VBL_GOOD;
    rail->to.left = 0;
    rail->in_list = false;
}
