/* A server's use of the chunks that a call came with. */
#include "rpc/server.h"

static const struct vbl_rpc_options *options_of(const struct request *request)
{
    return &request->caller->server->settings.options;
}

static int pin(struct request *request, const struct buffer *buffer, enum use use)
{
    struct caller *caller = request->caller;
    int code = vbl_rpc_pin(&caller->link, buffer->bytes, buffer->size, use, &request->pin);
    if (code)
        return code;
    caller->pins++;
    request->charged = use == WE_PULL ? &caller->pulled : &caller->pushed;
    *request->charged += buffer->size + sizeof *request->header;
    return 0;
}

void vbl_rpc_chunks_unpin(struct request *request)
{
    request->caller->pins -= request->pin != NULL;
    vbl_rpc_unpin(&request->pin);
}

void vbl_rpc_chunks_release(struct request *request)
{
    if (!request->charged)
        return;
    vbl_rpc_chunks_unpin(request);
    *request->charged -= request->message.size + sizeof *request->header;
    request->charged = NULL;
}

static int transfer(struct request *request, const char *local, struct segment remote, size_t from,
                    size_t size)
{
    remote.offset += from;
    remote.length = (uint32_t)size;
    int code = vbl_rpc_transfer(&request->caller->link, request->pin, local, remote, request);
    request->transfers += !code;
    return code;
}

/* ---- Calls ---- */

int vbl_rpc_chunks_admit(struct request *request, struct bytes *message)
{
    struct header *header = request->header;
    int size = vbl_rpc_header_read(header, message->data, message->size);
    request->public.xid = header->xid;
    if (size == -ERR_VERS)
        return vbl_fail(size, "it is of RPC-over-RDMA version %u", header->version);
    if (size < 0)
        return vbl_fail(size, "its header is malformed, or has over %d segments or %d write chunks",
                        MOST_SEGMENTS, MOST_WRITE_CHUNKS);
    if (!size || header->type == RDMA_ERROR)
        return 0;
    *message = (struct bytes){message->data + size, message->size - (size_t)size};
    int64_t whole = vbl_rpc_lay_out(header, message->size, NULL, NULL);
    if (whole < 4)
        return vbl_fail(-ERR_CHUNK, "its read chunks do not make a message");
    if ((uint64_t)whole > options_of(request)->max_message)
        return vbl_fail(-ERR_CHUNK, "it has %jd bytes (raise max_message)", (intmax_t)whole);
    request->to_pull = header->read_count ? (size_t)whole : 0;
    return 1;
}

struct pull {
    struct request *request;
    const char *body;
    int code;
};

static void pull_piece(void *context, const struct piece *piece)
{
    struct pull *pull = context;
    char *to = pull->request->message.bytes + piece->at;
    if (piece->kind == PIECE_BODY)
        memcpy(to, pull->body + piece->from, piece->size);
    else if (piece->kind == PIECE_PADDING)
        memset(to, 0, piece->size);
    else if (!pull->code)
        pull->code = transfer(pull->request, to, *piece->segment, piece->from, piece->size);
}

int vbl_rpc_chunks_pull(struct request *request)
{
    struct buffer body = request->message, whole = {0};
    if (!vbl_rpc_grow(&whole, request->to_pull))
        return no_memory();
    whole.size = request->to_pull;
    struct pull pull = {request, body.bytes, pin(request, &whole, WE_PULL)};
    if (pull.code) {
        buffer_free(&whole);
        return pull.code;
    }
    request->message = whole;
    request->to_pull = 0;
    vbl_rpc_lay_out(request->header, body.size, pull_piece, &pull);
    buffer_free(&body);
    /* Its segments were all empty. */
    if (!pull.code && !request->transfers)
        vbl_rpc_chunks_unpin(request);
    struct vbl_rpc_info *info = &request->caller->server->info;
    info->long_calls += request->header->type == RDMA_NOMSG;
    info->read_chunks += request->header->segments[request->header->read_count - 1].position > 0;
    return pull.code;
}

/* ---- Replies ---- */

/* Writes two runs of bytes, one after the other, and leaves in each segment what it took. */
static int fill(struct request *request, struct chunk chunk, struct bytes run, struct bytes next)
{
    int code = 0;
    for (uint32_t i = 0; i < chunk.count; i++) {
        struct segment *segment = &request->header->segments[chunk.first + i];
        size_t used = 0;
        while (!code && used < segment->length && run.size) {
            size_t size = MIN(segment->length - used, run.size);
            code = transfer(request, run.data, *segment, used, size);
            used += size;
            run = (struct bytes){run.data + size, run.size - size};
            if (!run.size) {
                run = next;
                next.size = 0;
            }
        }
        segment->length = (uint32_t)used;
    }
    return code;
}

static int send_header(struct request *request, struct bytes head, struct bytes tail)
{
    char bytes[HEADER_MOST];
    request->header->credits = (uint32_t)options_of(request)->credits;
    struct vbl_part parts[] = {{bytes, vbl_rpc_header_write(request->header, bytes), 0},
                               {head.data, head.size, 0},
                               {tail.data, tail.size, 0}};
    return vbl_sendv(request->caller->link.conn, parts, 3, NULL, 0);
}

int vbl_rpc_chunks_push(struct request *request)
{
    struct header *header = request->header;
    const struct buffer *message = &request->message;
    const struct bytes none = {0};
    struct bytes head = {message->bytes, message->size}, item = none, tail = none;
    /* A write chunk without segments asks for the item inline. */
    if (request->item.position && header->writes[0].count) {
        head.size = request->item.position;
        item = (struct bytes){head.data + head.size, request->item.size};
        size_t end = MIN(head.size + item.size + padding(item.size), message->size);
        tail = (struct bytes){message->bytes + end, message->size - end};
    }
    header->read_count = 0;
    size_t limit = request->caller->link.sizes.send, rest = head.size + tail.size;
    size_t header_size = vbl_rpc_header_write(header, (char[HEADER_MOST]){0});
    bool is_long = header_size + rest > limit;
    if (header_size > limit || item.size > vbl_rpc_chunk_size(header, header->writes[0]) ||
        (is_long && rest > vbl_rpc_chunk_size(header, header->reply)))
        return vbl_fail(-EMSGSIZE, "its reply of %zu bytes does not fit the chunks that it offered",
                        message->size);

    int code = item.size || is_long ? pin(request, message, WE_PUSH) : 0;
    if (code)
        return code;
    for (uint32_t i = 0; i < header->write_count && !code; i++)
        code = fill(request, header->writes[i], i ? none : item, none);
    if (!code)
        code = fill(request, header->reply, is_long ? head : none, tail);
    header->type = is_long ? RDMA_NOMSG : RDMA_MSG;
    if (!code)
        code = send_header(request, is_long ? none : head, is_long ? none : tail);
    request->caller->server->info.long_replies += is_long;
    request->caller->server->info.write_chunks += item.size > 0;
    return code ? -EPIPE : 0;
}

int vbl_rpc_chunks_decline(struct request *request, uint32_t error)
{
    struct header *header = request->header;
    uint32_t version = header->version;
    vbl_rpc_header_init(header, header->xid, 0, error ? RDMA_ERROR : RDMA_NOMSG);
    header->version = version;
    header->error = error;
    request->caller->server->info.transport_errors += error != 0;
    return send_header(request, (struct bytes){0}, (struct bytes){0});
}
