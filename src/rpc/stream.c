#include "rpc/stream.h"

bool_t vbl_rpc_nothing(XDR *xdr, ...)
{
    (void)xdr;
    return TRUE;
}

/* ---- Encoding ---- */

static size_t left_out(const struct encoder *encoder)
{
    return encoder->item.data ? RNDUP(encoder->item.size) : 0;
}

static inline char *advance(struct encoder *encoder, size_t size)
{
    struct buffer *buffer = encoder->buffer;
    size_t end = encoder->at + size;
    if (end + left_out(encoder) > encoder->most)
        encoder->error = -EMSGSIZE;
    else if (end > buffer->room && !vbl_rpc_grow(buffer, end))
        encoder->error = -ENOMEM;
    if (encoder->error)
        return NULL;
    encoder->at = end;
    buffer->size = MAX(buffer->size, end);
    return buffer->bytes + end - size;
}

static bool_t put_long(XDR *xdr, const long *value)
{
    uint32_t word = htonl((uint32_t)*value);
    char *to = advance((struct encoder *)xdr, sizeof word);
    if (to)
        memcpy(to, &word, sizeof word);
    return to != NULL;
}

static bool_t put_bytes(XDR *xdr, const char *bytes, u_int size)
{
    struct encoder *encoder = (struct encoder *)xdr;
    size_t unwanted = encoder->unwanted;
    encoder->unwanted = 0;
    if (size == unwanted)
        return TRUE;
    bool is_marked = encoder->mark && bytes == *encoder->mark;
    if (is_marked && encoder->item.position) {
        /* Two members share the memory, and either may be the marked one. A call says where its
         * item belongs, but a reply cannot, so it has none. */
        encoder->mark = NULL;
        if (!encoder->item.data)
            encoder->item = (struct item){0};
    } else if (is_marked) {
        bool leave = size >= encoder->leave_from;
        encoder->item = (struct item){encoder->at, size, leave ? bytes : NULL};
        if (leave) {
            encoder->unwanted = padding(size);
            return advance(encoder, 0) != NULL;
        }
    }
    char *to = advance(encoder, size);
    if (to && size)
        memcpy(to, bytes, size);
    return to != NULL;
}

static u_int get_position(XDR *xdr)
{
    const struct encoder *encoder = (struct encoder *)xdr;
    return (u_int)(encoder->at + (encoder->at >= encoder->item.position ? left_out(encoder) : 0));
}

static bool_t set_position(XDR *xdr, u_int position)
{
    struct encoder *encoder = (struct encoder *)xdr;
    size_t at = position;
    if (at >= encoder->item.position + left_out(encoder))
        at -= left_out(encoder);
    else if (at >= encoder->item.position)
        return FALSE;
    /* RPCSEC_GSS skips a length, which it fills in later. */
    if (at > encoder->buffer->size) {
        size_t gap = at - (encoder->at = encoder->buffer->size);
        char *skipped = advance(encoder, gap);
        if (!skipped)
            return FALSE;
        memset(skipped, 0, gap);
    }
    encoder->at = at;
    return TRUE;
}

static int32_t *put_inline(XDR *xdr, u_int size)
{
    struct encoder *encoder = (struct encoder *)xdr;
    return encoder->at % 4 ? NULL : (int32_t *)advance(encoder, size);
}

void vbl_rpc_encoder_init(struct encoder *encoder, struct buffer *buffer, size_t most)
{
    static const struct xdr_ops ops = {.x_putlong = put_long,
                                       .x_putbytes = put_bytes,
                                       .x_getpostn = get_position,
                                       .x_setpostn = set_position,
                                       .x_inline = put_inline};
    buffer->size = 0;
    *encoder = (struct encoder){.xdr = {.x_op = XDR_ENCODE, .x_ops = &ops},
                                .buffer = buffer,
                                .most = most,
                                .leave_from = SIZE_MAX};
}

static bool_t encode_body(XDR *xdr, struct encoder *encoder)
{
    encoder->wrapped = xdr != &encoder->xdr || encoder->at != encoder->body_at;
    if (encoder->wrapped)
        encoder->mark = NULL;
    return encoder->code(xdr, encoder->object);
}

xdrproc_t vbl_rpc_encoder_body(struct encoder *encoder, xdrproc_t code, void *object)
{
    encoder->code = code ? code : vbl_rpc_nothing;
    encoder->object = object;
    encoder->body_at = encoder->at;
    return (xdrproc_t)encode_body;
}

int vbl_rpc_encoder_end(struct encoder *encoder, bool encoded, const char *what)
{
    encoder->buffer->size = encoder->at;
    if (encoder->error == -EMSGSIZE)
        return vbl_fail(-EMSGSIZE, "the %s are over the limit of %zu bytes (raise max_message)",
                        what, encoder->most);
    if (encoder->error)
        return no_memory();
    return encoded ? 0 : vbl_fail(-EINVAL, "the XDR routine cannot encode the %s", what);
}

/* ---- Decoding ---- */

static bool_t get_bytes(XDR *xdr, char *to, u_int size)
{
    struct decoder *decoder = (struct decoder *)xdr;
    size_t unwanted = decoder->unwanted;
    decoder->unwanted = 0;
    if (size == unwanted)
        return TRUE;
    if (to == decoder->buffer && size > decoder->buffer_size)
        return FALSE;
    char **mark = decoder->placed.size ? result_item(decoder->binding, decoder->results) : NULL;
    if (!mark || to != *mark)
        return decoder->get_bytes(xdr, to, size);
    /* Some servers count the padding. */
    if (size != decoder->placed.size && size + padding(size) != decoder->placed.size)
        return FALSE;
    if (to != decoder->placed.data)
        memcpy(to, decoder->placed.data, size);
    decoder->placed.size = 0;
    decoder->unwanted = padding(size);
    return TRUE;
}

bool_t vbl_rpc_decode_results(XDR *xdr, struct decoder *decoder)
{
    const struct xdr_ops *theirs = xdr->x_ops;
    decoder->ops = *theirs;
    decoder->ops.x_getbytes = get_bytes;
    decoder->get_bytes = theirs->x_getbytes;
    decoder->xdr = *xdr;
    decoder->xdr.x_ops = &decoder->ops;
    bool_t decoded = decoder->code(&decoder->xdr, decoder->results);
    *xdr = decoder->xdr;
    xdr->x_ops = theirs;
    return decoded && !decoder->placed.size;
}
