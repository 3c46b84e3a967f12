/* The public calls that start and close a connection, and those for a peer's memory. conn/send.c
 * and conn/rx.c have those for messages, and listen/accepted.c has the answers to a request. */
#include "dial/dialler.h"
#include "framing/framing.h"
#include "listen/listener.h"

int vbl_dial(vbl_loop *loop, const char *address, const struct vbl_options *options,
             vbl_conn **conn)
{
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    struct vbl_span data;
    int code = vbl_read_arguments(address, options, &parsed, &settings, &data);
    if (!code && !(code = vbl_dialler_start(loop, &parsed, &settings,
                                            vbl_framing_of(parsed.framing), data, conn)))
        vbl_conn_log(*conn, VBL_LOG_DEBUG, "dialling %s", address);
    return code;
}

int vbl_listen(vbl_loop *loop, const char *address, const struct vbl_options *options,
               vbl_listener **listener)
{
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    int code = vbl_read_arguments(address, options, &parsed, &settings, NULL);
    if (code)
        return code;
    vbl_listener *made = vbl_listener_new(loop, &settings, vbl_framing_of(parsed.framing));
    code = made ? vbl_listener_open(made, &parsed) : VBL_NO_MEMORY();
    if (code)
        vbl_listener_close(made);
    else
        *listener = made;
    return code;
}

void vbl_close(vbl_conn *conn)
{
    if (conn && conn->status.state == VBL_CONN_REQUESTED)
        vbl_reject(conn, NULL, 0);
    else if (conn && !conn->status.disowned)
        vbl_close_start(conn);
}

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

static int start_transfer(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    const vbl_region *region = transfer->region;
    if (!region || region->loop != conn->loop || transfer->size > VBL_MESSAGE_MAX ||
        !vbl_region_holds(region, transfer->local, transfer->size))
        return vbl_fail_const(-EINVAL, "the local bytes are not inside a region of this loop, or "
                                       "are over 1 GiB");
    if (reads && !(region->rights & VBL_LOCAL_WRITE))
        return vbl_fail_const(-EINVAL, "a read needs a region with VBL_LOCAL_WRITE");
    if (!conn->framing->transfer)
        return vbl_fail_const(-ENOTSUP, VBL_NEEDS_RAW_RDMA);
    return conn->framing->transfer(conn, transfer, reads);
}

int vbl_remote_read(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start_transfer(conn, transfer, true);
}

int vbl_remote_write(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start_transfer(conn, transfer, false);
}
