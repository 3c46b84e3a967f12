/* An address and options, checked, with defaults filled in, and turned into libverbline's. */
#ifndef VBL_RPC_SETTINGS_H
#define VBL_RPC_SETTINGS_H

#include "common/options.h"
#include "rpc/header.h"

enum wire {
    WIRE_NATIVE,  /* one RPC message in each of verbline's */
    WIRE_RECORDS, /* tcp:// */
    WIRE_CHUNKS,  /* rdma:// */
};

struct settings {
    enum wire wire;
    const char *address, *core_address;
    struct vbl_rpc_options options;
    struct vbl_options core;
    struct vbl_kept_options kept;
    uint8_t greeting[GREETING_SIZE];
    void *copies[3]; /* of the addresses and the bindings */
    size_t copy_count;
};

/* The settings must not move afterwards. Free them whatever the result. */
int vbl_rpc_settings_read(struct settings *settings, const char *address,
                          const struct vbl_rpc_options *options, bool server);
void vbl_rpc_settings_free(struct settings *settings);
/* For a handle that has a loop of its own. */
bool vbl_rpc_wants_helper(const char *address, const struct vbl_options *connection);

static inline struct inline_sizes our_sizes(const struct settings *settings)
{
    return (struct inline_sizes){settings->options.send_size, settings->options.recv_size};
}

/* Never NULL: a procedure without a binding has an empty one. */
const struct vbl_rpc_binding *vbl_rpc_binding_of(const struct settings *settings, rpcprog_t program,
                                                 rpcvers_t version, rpcproc_t procedure);

/* Undo the change of scheme: in a text of libverbline's, and in the sentence of a failed call. */
void vbl_rpc_address_out(const char *text, char *to, size_t size);
int vbl_rpc_error_out(int code);

#endif
