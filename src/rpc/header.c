#include "rpc/header.h"

#define GREETING_MAGIC 0xf6ab0e18
#define CHUNK_ERROR_SIZE 20

void vbl_rpc_header_init(struct header *header, uint32_t xid, uint32_t credits, uint32_t type)
{
    memset(header, 0, offsetof(struct header, segments));
    header->xid = xid;
    header->version = 1;
    header->credits = credits;
    header->type = type;
}

static bool code_start(XDR *xdr, struct header *header)
{
    return xdr_uint32_t(xdr, &header->xid) && xdr_uint32_t(xdr, &header->version) &&
           xdr_uint32_t(xdr, &header->credits) && xdr_uint32_t(xdr, &header->type);
}

static bool code_segment(XDR *xdr, struct segment *segment)
{
    return xdr_uint32_t(xdr, &segment->handle) && xdr_uint32_t(xdr, &segment->length) &&
           xdr_uint64_t(xdr, &segment->offset);
}

/* ---- Reading ---- */

/* Whether a list goes on: 1, 0, or -1 for anything else. */
static int get_more(XDR *xdr)
{
    uint32_t word;
    return xdr_uint32_t(xdr, &word) && word <= 1 ? (int)word : -1;
}

static bool get_segment(XDR *xdr, struct header *header, struct segment *segment)
{
    return header->segment_count++ < MOST_SEGMENTS && code_segment(xdr, segment) &&
           segment->offset + segment->length >= segment->offset;
}

static bool get_reads(XDR *xdr, struct header *header)
{
    int more;
    while ((more = get_more(xdr)) > 0) {
        struct segment segment;
        if (!xdr_uint32_t(xdr, &segment.position) || !get_segment(xdr, header, &segment))
            return false;
        uint32_t at = header->read_count++;
        for (; at && header->segments[at - 1].position > segment.position; at--)
            header->segments[at] = header->segments[at - 1];
        header->segments[at] = segment;
    }
    return !more;
}

static bool get_chunk(XDR *xdr, struct header *header, struct chunk *chunk)
{
    chunk->first = header->segment_count;
    if (!xdr_uint32_t(xdr, &chunk->count))
        return false;
    for (uint32_t i = 0; i < chunk->count; i++) {
        struct segment segment = {0};
        if (!get_segment(xdr, header, &segment))
            return false;
        header->segments[chunk->first + i] = segment;
    }
    return true;
}

static bool get_lists(XDR *xdr, struct header *header)
{
    if (!get_reads(xdr, header))
        return false;
    int more;
    while ((more = get_more(xdr)) > 0)
        if (header->write_count == MOST_WRITE_CHUNKS ||
            !get_chunk(xdr, header, &header->writes[header->write_count++]))
            return false;
    if (more < 0 || (more = get_more(xdr)) < 0)
        return false;
    header->has_reply = more;
    return !more || get_chunk(xdr, header, &header->reply);
}

int vbl_rpc_header_read(struct header *header, const void *bytes, size_t size)
{
    XDR xdr;
    xdrmem_create(&xdr, (char *)bytes, (u_int)MIN(size, HEADER_MOST), XDR_DECODE);
    vbl_rpc_header_init(header, 0, 0, 0);
    if (!code_start(&xdr, header))
        return 0;
    /* An error echoes the version that it is about. */
    if (header->type == RDMA_ERROR)
        return xdr_uint32_t(&xdr, &header->error) ? CHUNK_ERROR_SIZE : 0;
    if (size < HEADER_LEAST)
        return 0;
    if (header->version != 1)
        return -ERR_VERS;
    if (header->type == RDMA_DONE)
        return 0;
    if (header->type > RDMA_NOMSG || !get_lists(&xdr, header))
        return -ERR_CHUNK;
    return (int)xdr_getpos(&xdr);
}

/* ---- Writing, into room that always suffices ---- */

static void put_word(XDR *xdr, uint32_t word)
{
    xdr_uint32_t(xdr, &word);
}

static void put_chunk(XDR *xdr, struct header *header, struct chunk chunk)
{
    put_word(xdr, 1);
    put_word(xdr, chunk.count);
    for (uint32_t i = 0; i < chunk.count; i++)
        code_segment(xdr, &header->segments[chunk.first + i]);
}

static void put_lists(XDR *xdr, struct header *header)
{
    for (uint32_t i = 0; i < header->read_count; i++) {
        put_word(xdr, 1);
        put_word(xdr, header->segments[i].position);
        code_segment(xdr, &header->segments[i]);
    }
    put_word(xdr, 0);
    for (uint32_t i = 0; i < header->write_count; i++)
        put_chunk(xdr, header, header->writes[i]);
    put_word(xdr, 0);
    if (header->has_reply)
        put_chunk(xdr, header, header->reply);
    else
        put_word(xdr, 0);
}

size_t vbl_rpc_header_write(const struct header *header, char to[HEADER_MOST])
{
    XDR xdr;
    xdrmem_create(&xdr, to, HEADER_MOST, XDR_ENCODE);
    code_start(&xdr, (struct header *)header);
    if (header->type != RDMA_ERROR) {
        put_lists(&xdr, (struct header *)header);
        return xdr_getpos(&xdr);
    }
    put_word(&xdr, header->error);
    if (header->error == ERR_VERS) {
        put_word(&xdr, 1); /* the lowest version */
        put_word(&xdr, 1); /* and the highest */
    }
    return xdr_getpos(&xdr);
}

/* ---- Chunks ---- */

uint64_t vbl_rpc_chunk_size(const struct header *header, struct chunk chunk)
{
    uint64_t size = 0;
    for (uint32_t i = 0; i < chunk.count; i++)
        size += header->segments[chunk.first + i].length;
    return size;
}

struct layout {
    void (*visit)(void *context, const struct piece *piece);
    void *context;
    uint64_t at;
};

static void lay(struct layout *layout, struct piece piece)
{
    piece.at = layout->at;
    layout->at += piece.size;
    if (layout->visit && piece.size)
        layout->visit(layout->context, &piece);
}

int64_t vbl_rpc_lay_out(const struct header *header, size_t body_size,
                        void (*visit)(void *context, const struct piece *piece), void *context)
{
    /* The other chunks go into gaps in the base: the body, or a long call's chunk at position 0. */
    const struct segment body = {.length = (uint32_t)body_size};
    const struct segment *next = header->segments, *end = next + header->read_count;
    while (next < end && !next->position)
        next++;
    bool long_call = next > header->segments;
    if (long_call != (header->type == RDMA_NOMSG))
        return -1;
    const struct segment *base = long_call ? header->segments : &body;
    const struct segment *base_end = long_call ? next : &body + 1;

    struct layout layout = {visit, context, 0};
    for (uint64_t used = 0;;) {
        uint64_t gap = next < end ? next->position : UINT64_MAX;
        while (base < base_end && layout.at < gap) {
            uint64_t size = MIN(base->length - used, gap - layout.at);
            lay(&layout, (struct piece){long_call ? PIECE_SEGMENT : PIECE_BODY, base, .from = used,
                                        .size = size});
            used += size;
            if (used == base->length) {
                base++;
                used = 0;
            }
        }
        if (next == end)
            return (int64_t)layout.at;
        if (layout.at != gap || gap % 4)
            return -1;
        for (; next < end && next->position == gap; next++)
            lay(&layout, (struct piece){PIECE_SEGMENT, next, .size = next->length});
        lay(&layout, (struct piece){PIECE_PADDING, .size = -layout.at % 4});
    }
}

/* ---- Private data ---- */

void vbl_rpc_greeting_write(struct inline_sizes ours, uint8_t to[GREETING_SIZE])
{
    uint32_t magic = htonl(GREETING_MAGIC);
    memcpy(to, &magic, sizeof magic);
    to[4] = 1;
    to[5] = 0; /* our keys cannot be invalidated by a SEND */
    to[6] = (uint8_t)(ours.send / RPC_KIB - 1);
    to[7] = (uint8_t)(ours.recv / RPC_KIB - 1);
}

struct inline_sizes vbl_rpc_greeting_read(struct inline_sizes ours, const void *data, size_t size)
{
    /* The transport may have put bytes of its own in front. */
    for (const uint8_t *at = data; size >= GREETING_SIZE; at++, size--)
        if (word_at(at, 0) == GREETING_MAGIC && at[4] == 1)
            return (struct inline_sizes){MIN(ours.send, (at[7] + 1U) * RPC_KIB),
                                         MIN(ours.recv, (at[6] + 1U) * RPC_KIB)};
    return (struct inline_sizes){INLINE_LEAST, INLINE_LEAST};
}
