/* The streams that libtirpc's XDR routines run on here. Each knows a procedure's marked item by its
 * address, so the generated routines need no change. */
#ifndef VBL_RPC_STREAM_H
#define VBL_RPC_STREAM_H

#include "rpc/record.h"

/* The `char *` that a mark names, or NULL. */
static inline char **marked(void *object, size_t mark)
{
    return object && mark ? (char **)((char *)object + mark - 1) : NULL;
}

struct item {
    size_t position; /* in the whole message; 0 if there is no item */
    size_t size;
    const char *data; /* NULL if the message holds it */
};

/* Encodes into a buffer that grows. */
struct encoder {
    XDR xdr;
    struct buffer *buffer;
    size_t at, most;
    char *const *mark; /* or NULL */
    size_t leave_from; /* an item this long stays out of the buffer, and so does its padding */
    struct item item;
    size_t unwanted; /* bytes of that padding to come */
    int error;
};

void vbl_rpc_encoder_init(struct encoder *encoder, struct buffer *buffer, size_t most);

/* Takes what the XDR routines returned. Returns 0, -EINVAL, -EMSGSIZE or -ENOMEM. */
int vbl_rpc_encoder_end(struct encoder *encoder, bool encoded, const char *what);

/* libtirpc's memory stream, with an item that may have come apart from the message. */
struct decoder {
    XDR xdr;
    struct xdr_ops ops;
    bool_t (*get_bytes)(XDR *xdr, char *to, u_int size);
    char *const *mark;
    size_t item_room;
    struct bytes placed; /* empty once it is taken */
    size_t unwanted;
};

void vbl_rpc_decoder_init(struct decoder *decoder, struct bytes message);
void vbl_rpc_decoder_expect(struct decoder *decoder, char *const *mark, size_t item_room,
                            struct bytes placed);

/* xdr_void, in a type that may be called as an xdrproc_t. */
bool_t vbl_rpc_nothing(XDR *xdr, ...);

#endif
