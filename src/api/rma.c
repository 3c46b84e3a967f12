/* The public calls for a peer's memory. */
#include "framing/framing.h"

int vbl_grant(vbl_conn *conn, vbl_region *region, void *memory, size_t size, int rights,
              uint64_t *handle)
{
    if (!conn->framing->has_grants)
        return vbl_fail_const(-ENOTSUP, "a raw peer takes no grant (give it vbl_region_key)");
    if (!region || region->loop != conn->loop || !size || !vbl_region_holds(region, memory, size))
        return vbl_fail_const(-EINVAL, "the bytes are not inside a region of this loop");
    if (!rights || (rights & ~(region->rights & VBL_RMA_RIGHTS)))
        return vbl_fail_const(-EINVAL, "a grant takes VBL_REMOTE_READ, VBL_REMOTE_WRITE or both, "
                                       "and only those that its region has");
    if (!vbl_conn_may_send(conn))
        return vbl_send_refuse(conn, 0);
    if (!vbl_conn_rma(conn))
        return VBL_NO_MEMORY();
    int code = vbl_grant_add(conn->rma, (struct vbl_range){region, memory, size}, rights, handle);
    if (!code)
        vbl_tx_transmit(conn, false);
    return code;
}

int vbl_revoke(vbl_conn *conn, uint64_t handle)
{
    /* After the end, its event is on the way or in the batch at hand. */
    int got = vbl_conn_has_ended(conn) ? 0 : vbl_grant_revoke(conn->rma, handle);
    if (got == -ENOMEM)
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ENOMEM, "out of memory");
    else if (got > 0)
        vbl_tx_transmit(conn, false);
    return got == -EBADF ? got : 0;
}

static int start(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    const vbl_region *region = transfer->region;
    if (!region || region->loop != conn->loop || transfer->size > VBL_MESSAGE_MAX ||
        !vbl_region_holds(region, transfer->local, transfer->size))
        return vbl_fail_const(-EINVAL,
                              "the local bytes are not inside a region of this loop, or are "
                              "over 1 GiB");
    if (reads && !(region->rights & VBL_LOCAL_WRITE))
        return vbl_fail_const(-EINVAL, "a read needs a region with VBL_LOCAL_WRITE");
    if (!conn->framing->transfer)
        return vbl_fail_const(-ENOTSUP, VBL_NEEDS_RAW_RDMA);
    return conn->framing->transfer(conn, transfer, reads);
}

int vbl_remote_read(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start(conn, transfer, true);
}

int vbl_remote_write(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start(conn, transfer, false);
}
