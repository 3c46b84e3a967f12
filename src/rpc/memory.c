#include "rpc/memory.h"

struct pin {
    vbl_region *region;
    uint32_t key;
    enum use use;
};

int vbl_rpc_pin(const struct link *link, const void *bytes, size_t size, enum use use,
                struct pin **pin)
{
    static const int rights[] = {[PEER_READS] = VBL_REMOTE_READ,
                                 [PEER_WRITES] = VBL_REMOTE_WRITE,
                                 [WE_PULL] = VBL_LOCAL_WRITE,
                                 [WE_PUSH] = 0};
    struct pin *made = malloc(sizeof *made);
    if (!made)
        return no_memory();
    *made = (struct pin){.use = use};
    int code = vbl_region_open(link->rpc->loop, (void *)bytes, size, rights[use] | VBL_UNLISTED,
                               &made->region);
    /* Asking for the key pins it now, so that a transfer cannot fail for that halfway. */
    if (code || (code = vbl_region_key(link->conn, made->region, &made->key)))
        vbl_rpc_unpin(&made);
    *pin = made;
    /* The path has gone, and the connection is about to end. */
    return code == -ENOTSUP ? -EPIPE : code;
}

void vbl_rpc_unpin(struct pin **pin)
{
    if (!*pin)
        return;
    vbl_region_close((*pin)->region);
    free(*pin);
    *pin = NULL;
}

struct segment vbl_rpc_segment(const struct pin *pin, const void *bytes, size_t size)
{
    return (struct segment){
        .handle = pin->key, .length = (uint32_t)size, .offset = (uintptr_t)bytes};
}

int vbl_rpc_transfer(const struct link *link, const struct pin *pin, const void *local,
                     struct segment remote, void *token)
{
    struct vbl_transfer transfer = {.region = pin->region,
                                    .local = (void *)local,
                                    .size = remote.length,
                                    .handle = remote.handle,
                                    .remote = remote.offset,
                                    .token = token};
    return pin->use == WE_PULL ? vbl_remote_read(link->conn, &transfer)
                               : vbl_remote_write(link->conn, &transfer);
}
