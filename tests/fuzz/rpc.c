/* What an RPC peer sends, read three ways: as an RPC-over-RDMA message, as private data, and as a
 * stream with record marks. A header must survive being written out again, and its chunks must
 * cover the call exactly. */
#include "fuzz.h"
#include "rpc/header.h"
#include "rpc/record.h"

struct cover {
    const struct header *header;
    size_t body_size;
    uint64_t at, taken, from_body;
};

/* The pieces follow each other without a gap, and each lies inside its source. */
static void check_piece(void *context, const struct piece *piece)
{
    struct cover *cover = context;
    const struct segment *reads = cover->header->segments;
    HOLDS(piece->at == cover->at && piece->size);
    cover->at += piece->size;
    if (piece->kind == PIECE_PADDING) {
        HOLDS(piece->size < 4 && cover->at % 4 == 0);
    } else if (piece->kind == PIECE_BODY) {
        HOLDS(piece->from == cover->from_body && piece->from + piece->size <= cover->body_size);
        cover->from_body += piece->size;
    } else {
        HOLDS(piece->segment >= reads && piece->segment < reads + cover->header->read_count);
        HOLDS(piece->from + piece->size <= piece->segment->length);
        cover->taken += piece->size;
    }
}

static void check_header(const uint8_t *data, size_t size)
{
    static struct header header, again;
    int used = vbl_rpc_header_read(&header, data, size);
    HOLDS(used >= -ERR_CHUNK && used <= (int)MIN(size, HEADER_MOST));
    if (used <= 0 || header.type == RDMA_ERROR)
        return;
    HOLDS(header.segment_count <= MOST_SEGMENTS && header.write_count <= MOST_WRITE_CHUNKS);

    /* What is taken is just what would be written, but for the order of the read list. */
    char written[HEADER_MOST], rewritten[HEADER_MOST];
    size_t reads_end = 16 + 24 * (size_t)header.read_count;
    HOLDS(vbl_rpc_header_write(&header, written) == (size_t)used && !memcmp(written, data, 16));
    HOLDS(!memcmp(written + reads_end, data + reads_end, (size_t)used - reads_end));
    HOLDS(vbl_rpc_header_read(&again, written, (size_t)used) == used);
    HOLDS(vbl_rpc_header_write(&again, rewritten) == (size_t)used);
    HOLDS(!memcmp(written, rewritten, (size_t)used));

    struct cover cover = {.header = &header, .body_size = size - (size_t)used};
    int64_t whole = vbl_rpc_lay_out(&header, cover.body_size, check_piece, &cover);
    if (whole < 0)
        return;
    HOLDS((uint64_t)whole == cover.at);
    HOLDS(cover.taken == vbl_rpc_chunk_size(&header, (struct chunk){0, header.read_count}));
    HOLDS(cover.from_body == (header.type == RDMA_MSG ? cover.body_size : 0));
}

static void check_greeting(const uint8_t *data, size_t size)
{
    struct inline_sizes ours = {8 * RPC_KIB, 64 * RPC_KIB};
    struct inline_sizes agreed = vbl_rpc_greeting_read(ours, data, size);
    HOLDS(agreed.send >= INLINE_LEAST && agreed.send <= ours.send);
    HOLDS(agreed.recv >= INLINE_LEAST && agreed.recv <= ours.recv);
}

/* A digest of the messages, and of how the stream ended. */
static uint64_t read_records(const uint8_t *data, size_t size, size_t step)
{
    enum { MOST = 200 };
    struct records records = {0};
    uint64_t digest = 0;
    int got = 0;
    for (size_t at = 0; at < size && got >= 0; at += step) {
        struct bytes input = {(const char *)data + at, MIN(step, size - at)}, message;
        while ((got = vbl_rpc_records_next(&records, &input, MOST, &message)) > 0) {
            HOLDS(message.size <= MOST);
            digest = digest * 31 + message.size + 1;
            for (size_t i = 0; i < message.size; i++)
                digest = digest * 31 + (uint8_t)message.data[i];
        }
        HOLDS(got || !input.size);
    }
    buffer_free(&records.message);
    return digest * 2 + (got < 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    uint8_t *copy = exact_copy((struct vbl_span){data, size});
    check_header(copy, size);
    check_greeting(copy, size);
    HOLDS(read_records(copy, size, size) == read_records(copy, size, 1 + size % 7));
    free(copy);
    return 0;
}
