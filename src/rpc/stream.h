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

static inline char **argument_item(const struct vbl_rpc_binding *binding, void *arguments)
{
    return arguments && binding->find_argument ? binding->find_argument(arguments)
                                               : marked(arguments, binding->argument);
}

static inline char **result_item(const struct vbl_rpc_binding *binding, void *results)
{
    return results && binding->find_result ? binding->find_result(results)
                                           : marked(results, binding->result);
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
    /* The arguments or results. */
    xdrproc_t code;
    void *object;
    size_t body_at;
    bool wrapped; /* they are signed or encrypted, so no item can leave them (RFC 8166, 8.2.2) */
};

void vbl_rpc_encoder_init(struct encoder *encoder, struct buffer *buffer, size_t most);

/* Says what follows the header. Returns the routine that AUTH_WRAP is to run on the encoder. */
xdrproc_t vbl_rpc_encoder_body(struct encoder *encoder, xdrproc_t code, void *object);

/* Takes what the XDR routines returned. Returns 0, -EINVAL, -EMSGSIZE or -ENOMEM. */
int vbl_rpc_encoder_end(struct encoder *encoder, bool encoded, const char *what);

/* Decodes results whose item may have come apart from the message, or goes in the program's buffer.
 * The caller sets the fields from `code` on. */
struct decoder {
    XDR xdr;
    struct xdr_ops ops;
    bool_t (*get_bytes)(XDR *xdr, char *to, u_int size);
    size_t unwanted;
    xdrproc_t code;
    void *results;
    const struct vbl_rpc_binding *binding;
    const char *buffer; /* or NULL */
    size_t buffer_size;
    struct bytes placed; /* empty once it is taken */
};

/* The routine for AUTH_UNWRAP, which may run it on a stream of its own. */
bool_t vbl_rpc_decode_results(XDR *xdr, struct decoder *decoder);

/* xdr_void, in a type that may be called as an xdrproc_t. */
bool_t vbl_rpc_nothing(XDR *xdr, ...);

#endif
