#include "call/wire.h"

#define BODY_FOLLOWS 0x100
#define PADDING_SHIFT 9
#define MAGIC "vblcall1"
#define ON_STACK 1024
/* A small reply waits behind no more than this, or one large one. */
#define SEND_QUEUE (4 * VBL_MIB + VBL_LARGE_BODY)

struct vbl_call_greeting vbl_greeting_write(struct vbl_credit credit)
{
    struct vbl_call_greeting greeting;
    memcpy(greeting.bytes, MAGIC, 8);
    vbl_put64(greeting.bytes + 8, credit.requests);
    vbl_put64(greeting.bytes + 16, credit.bytes);
    return greeting;
}

bool vbl_greeting_read(const struct vbl_event *event, struct vbl_credit *credit)
{
    const uint8_t *bytes = event->data;
    if (event->size < sizeof(struct vbl_call_greeting) || memcmp(bytes, MAGIC, 8) != 0)
        return false;
    credit->requests = (size_t)VBL_MIN(vbl_get64(bytes + 8), INT32_MAX);
    credit->bytes = (size_t)VBL_MIN(vbl_get64(bytes + 16), INT32_MAX);
    return true;
}

int vbl_read_call_settings(struct vbl_call_settings *settings, const char *address,
                           const struct vbl_options *connection,
                           const struct vbl_loop_options *loop)
{
    struct vbl_options *options = &settings->connection;
    struct vbl_address_info parts = VBL_INIT(parts, );
    if (vbl_sized_in(options, sizeof *options, connection) ||
        vbl_sized_in(&settings->loop, sizeof settings->loop, loop) ||
        vbl_parse_address(address, VBL_OFF, &parts))
        return -EINVAL;
    if (parts.raw)
        return VBL_FAIL(-EINVAL, "calls need verbline at both ends (leave out +raw)");
    if (options->data || options->stream || options->large || options->confirm_eof)
        return VBL_FAIL(-EINVAL, "calls take none of the options data, stream, large and "
                                 "confirm_eof");
    if (options->max_message && options->max_message < VBL_LARGE_BODY)
        return VBL_FAIL(-EINVAL, "calls need a max_message of 64 KiB or more");
    options->large = VBL_LARGE_BODY;
    options->large_depth = VBL_CALL_DEPTH;
    options->send_queue = options->send_queue ? options->send_queue : SEND_QUEUE;
    return vbl_options_keep(&settings->kept, options, true);
}

static inline void write_head(uint8_t *to, const struct vbl_head *head, uint32_t flags)
{
    vbl_put32(to, head->kind | flags | (uint32_t)-head->status << 16);
    vbl_put32(to + 4, head->call_size);
    vbl_put64(to + 8, head->id);
}

/* A loan has to be in one part, so the head goes ahead. A body is known by its size alone, and one
 * that is just too long to share a message with its head is padded. */
VBL_NOINLINE static int send_apart(struct vbl_wire *wire, const struct vbl_head *head,
                                   const struct vbl_body *body, int flags)
{
    static const uint8_t zeros[VBL_CALL_HEAD];
    uint8_t bytes[VBL_CALL_HEAD];
    size_t padding = VBL_LARGE_BODY - VBL_MIN(body->size, VBL_LARGE_BODY);
    write_head(bytes, head, BODY_FOLLOWS | (uint32_t)padding << PADDING_SHIFT);
    int code =
        wire->announced == head->id ? 0 : vbl_send(wire->conn, bytes, sizeof bytes, VBL_MORE);
    if (code)
        return code;
    bool borrows = body->buffer && !padding;
    struct vbl_part parts[] = {{body->data, body->size, borrows ? VBL_BORROW : 0},
                               {zeros, padding, 0}};
    code = body->buffer || padding
               ? vbl_sendv(wire->conn, parts, 1 + !!padding, body->buffer, flags)
               : vbl_send(wire->conn, body->data, body->size, 0);
    wire->announced = code == -EAGAIN ? head->id : 0;
    if (!code && borrows)
        vbl_body_keep(&(struct vbl_body){.buffer = body->buffer});
    return code;
}

int vbl_wire_send(struct vbl_wire *wire, const struct vbl_head *head, const struct vbl_body *body,
                  int flags)
{
    uint8_t bytes[VBL_CALL_HEAD + ON_STACK];
    if (vbl_body_goes_apart(body->size))
        return send_apart(wire, head, body, flags);
    write_head(bytes, head, 0);
    if (body->size > ON_STACK) {
        struct vbl_part parts[] = {{bytes, VBL_CALL_HEAD, 0}, {body->data, body->size, 0}};
        return vbl_sendv(wire->conn, parts, 2, NULL, flags);
    }
    vbl_copy(bytes + VBL_CALL_HEAD, body->data, body->size);
    return vbl_send(wire->conn, bytes, VBL_CALL_HEAD + body->size, flags);
}

int vbl_wire_breach(void)
{
    return VBL_FAIL(-EPROTO, "the peer has broken the protocol of calls");
}

static int expect(struct vbl_wire *wire, size_t size)
{
    if (wire->count == VBL_CALL_DEPTH)
        return vbl_wire_breach();
    struct vbl_body *body = &wire->arriving[(wire->first + wire->count) % VBL_CALL_DEPTH];
    void *memory;
    int code = vbl_body_alloc(body, size, wire->buffer_flags, &memory);
    if (code)
        return code;
    wire->count++;
    wire->arriving_bytes += size;
    return vbl_receive_into(wire->conn, memory, 0);
}

int vbl_wire_receive(struct vbl_wire *wire, const struct vbl_event *event, struct vbl_head *head,
                     struct vbl_body *body)
{
    const uint8_t *bytes = event->data;
    if (event->type == VBL_LARGE)
        return expect(wire, event->size);
    if (event->size >= VBL_LARGE_BODY) {
        if (!wire->head.kind)
            return vbl_wire_breach();
        *head = wire->head;
        wire->head.kind = 0;
        *body = VBL_BODY(bytes, event->size);
        if (wire->count && wire->arriving[wire->first].data == bytes) {
            *body = wire->arriving[wire->first];
            wire->first = (wire->first + 1) % VBL_CALL_DEPTH;
            wire->count--;
            wire->arriving_bytes -= body->size;
        }
        body->size -= wire->padding;
        return 1;
    }
    if (event->size < VBL_CALL_HEAD)
        return vbl_wire_breach();
    uint32_t word = vbl_get32(bytes);
    *head = (struct vbl_head){word & 0xff, -(int)(word >> 16), vbl_get32(bytes + 4),
                              vbl_get64(bytes + 8)};
    *body = VBL_BODY(bytes + VBL_CALL_HEAD, event->size - VBL_CALL_HEAD);
    if (!(word & BODY_FOLLOWS))
        return 1;
    wire->head = *head; /* It replaces one whose sender has given up. */
    wire->padding = (word >> PADDING_SHIFT) & 0x1f;
    return 0;
}

void vbl_wire_close(struct vbl_wire *wire)
{
    for (; wire->count; wire->count--)
        vbl_body_free(&wire->arriving[wire->first++ % VBL_CALL_DEPTH]);
    vbl_close(wire->conn);
    wire->conn = NULL;
}
