/* The receiver's half of a lent message (lend.c). The inbox gets a block that points into the
 * peer's region, and gives it back when the program is done with the batch. */
#include "rma/rma.h"

struct share {
    bool is_known;
    struct vbl_remote remote;
    uint64_t size; /* It is 0 unless the region is mapped. */
    unsigned held;
};

/* It lies in the bytes of its block. */
struct loan {
    struct vbl_list node;
    struct vbl_rma *rma;
    struct share *share;
    uint8_t *copy;
    bool given_back;
};

struct vbl_borrowed {
    struct vbl_list held; /* They are returned in order. */
    uint64_t taken, returned, reported;
    struct vbl_rma_header answer; /* It has a kind until it has been sent. */
    struct share shares[VBL_SHARES_MAX];
};

static struct vbl_block *block_of(struct loan *loan)
{
    return CONTAINER_OF(loan, struct vbl_block, bytes);
}

static struct share *share_in(const struct vbl_rail *rail)
{
    struct vbl_borrowed *borrowed = rail->rma->borrowed;
    uint64_t index = rail->header.handle;
    return borrowed && index < VBL_SHARES_MAX ? &borrowed->shares[index] : NULL;
}

int vbl_borrowed_on_share(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    const struct vbl_rma_header *header = &rail->header;
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(rail->link);
    if (!rma->takes_loans || !direct || !direct->import)
        return -EPROTO;
    if (!rma->borrowed) {
        if (!(rma->borrowed = calloc(1, sizeof *rma->borrowed)))
            return -ENOMEM;
        vbl_list_init(&rma->borrowed->held);
    }
    struct share *share = share_in(rail);
    if (!share || share->is_known)
        return -EPROTO;
    *share = (struct share){.is_known = true, .remote = {header->offset, header->word}};
    if (direct->import(rail->link->path, &share->remote, header->size) == VBL_DIRECTLY)
        share->size = header->size;
    rma->borrowed->answer = (struct vbl_rma_header){.kind = VBL_RMA_SHARED,
                                                    .flags = share->size ? VBL_RMA_DIRECT : 0,
                                                    .handle = header->handle};
    return 0;
}

int vbl_borrowed_on_unshare(struct vbl_rail *rail)
{
    struct share *share = share_in(rail);
    if (!share || !share->is_known || share->held)
        return -EPROTO;
    rail->link->path->direct->forget(rail->link->path, share->remote, 0);
    *share = (struct share){0};
    return 0;
}

static void give_back(struct vbl_block *block)
{
    struct loan *loan = (struct loan *)block->bytes;
    struct vbl_rma *rma = loan->rma;
    loan->given_back = true;
    VBL_EACH (oldest, struct loan, &rma->borrowed->held, node) {
        if (!oldest->given_back)
            break;
        oldest->share->held--;
        rma->borrowed->returned++;
        vbl_list_unlink(&oldest->node);
        free(oldest->copy);
        free(block_of(oldest));
    }
    if (rma->main.link)
        vbl_rma_schedule(rma);
}

int vbl_borrowed_on_lend(struct vbl_rail *rail)
{
    struct vbl_rma *rma = rail->rma;
    struct vbl_stream *stream = rma->stream;
    const struct vbl_rma_header *header = &rail->header;
    struct share *share = share_in(rail);
    if (!share || !header->size || header->offset > share->size ||
        header->size > share->size - header->offset || stream->received >= stream->recv_limit ||
        stream->duplicates || stream->skips ||
        rma->borrowed->taken - rma->borrowed->returned == VBL_LOANS_MAX)
        return -EPROTO;
    if (header->size > stream->inbox.max_message)
        return -EMSGSIZE;
    struct vbl_block *block = vbl_block_new(sizeof(struct loan));
    if (!block)
        return -ENOMEM;
    struct loan *loan = (struct loan *)block->bytes;
    *loan = (struct loan){.rma = rma, .share = share};
    vbl_list_append(&rma->borrowed->held, &loan->node);
    share->held++;
    rma->borrowed->taken++;
    block->give_back = give_back;
    block->span = (struct vbl_span){(uint8_t *)(uintptr_t)(share->remote.address + header->offset),
                                    (size_t)header->size};
    vbl_inbox_add_loan(&stream->inbox, block);
    stream->received += VBL_RECORD_HEAD + header->size;
    stream->recv_limit = VBL_MAX(stream->recv_limit, stream->received);
    return 0;
}

void vbl_borrowed_answer(struct vbl_rma *rma)
{
    struct vbl_borrowed *borrowed = rma->borrowed;
    if (!vbl_rail_is_free(&rma->main))
        return;
    if (borrowed->answer.kind) {
        vbl_rail_send(&rma->main, borrowed->answer);
        borrowed->answer.kind = 0;
    } else if (borrowed->reported < borrowed->returned) {
        borrowed->reported = borrowed->returned;
        vbl_rail_send(&rma->main,
                      (struct vbl_rma_header){.kind = VBL_RMA_RETURN, .size = borrowed->returned});
    }
}

int vbl_borrowed_copy(struct vbl_rma *rma)
{
    if (!rma || !rma->borrowed || rma->stream->inbox.discard)
        return 0;
    VBL_EACH (loan, struct loan, &rma->borrowed->held, node) {
        struct vbl_span *span = &block_of(loan)->span;
        if (loan->copy || loan->given_back)
            continue;
        if (!(loan->copy = malloc(span->size)))
            return -ENOMEM;
        span->data = memcpy(loan->copy, span->data, span->size);
    }
    return 0;
}
