/* The public calls for a peer's memory. */
#include "common/sized.h"
#include "framing/framing.h"

int vbl_grant(vbl_conn *conn, vbl_region *region, void *memory, size_t size, int rights,
              uint64_t *handle)
{
    VBL_ENTER(conn->loop);
    if (!conn->framing->has_grants)
        return vbl_fail_const(-ENOTSUP, "a raw peer takes no grant (give it vbl_region_key)");
    int code = vbl_region_check(region, memory, size);
    if (code || !size)
        return code ? code : vbl_fail_const(-EINVAL, "a grant takes a size above 0");
    if (!rights || (rights & ~(region->rights & VBL_RMA_RIGHTS)))
        return vbl_fail_const(-EINVAL, "a grant takes VBL_REMOTE_READ, VBL_REMOTE_WRITE or both, "
                                       "and only those that its region has");
    if (!vbl_conn_may_send(conn))
        return vbl_send_refuse(conn, 0);
    if (!vbl_conn_rma(conn))
        return VBL_NO_MEMORY();
    code = vbl_grant_add(conn->rma, (struct vbl_extent){region, memory, size}, rights, handle);
    if (!code)
        vbl_tx_transmit(conn, false);
    return code;
}

int vbl_revoke(vbl_conn *conn, uint64_t handle)
{
    VBL_ENTER(conn->loop);
    /* After the end, its event is on the way or in the batch at hand. */
    int got = vbl_conn_has_ended(conn) ? 0 : vbl_grant_revoke(conn->rma, handle);
    if (got > 0)
        vbl_tx_transmit(conn, false);
    return VBL_MIN(got, 0);
}

/* Sets *bad if a range is at fault. */
static int add_transfer(vbl_conn *conn, const struct vbl_range *ranges, size_t count, bool reads,
                        const struct vbl_batch_options *options, size_t *bad)
{
    struct vbl_plan plan;
    if (!vbl_conn_may_send(conn))
        return vbl_send_refuse(conn, 0);
    int code = vbl_plan_make(&plan, conn->rma, ranges, count, reads, bad);
    if (code)
        return code;
    if (!vbl_conn_rma(conn))
        code = VBL_NO_MEMORY();
    else if (conn->rma->transfers.count == VBL_TRANSFERS_MAX)
        code = vbl_fail_const(-EAGAIN, "1024 reads and writes are under way (wait for VBL_DONE)");
    else if (options->message)
        code = vbl_send_admit(conn, options->message_size);
    if (code || (code = vbl_transfer_add(conn->rma, &plan, options)))
        vbl_plan_free(&plan);
    else
        vbl_tx_transmit(conn, false);
    return code;
}

static int start_one(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    VBL_ENTER(conn->loop);
    int code = vbl_region_check(transfer->region, transfer->local, transfer->size);
    if (code)
        return code;
    if (transfer->size > VBL_MESSAGE_MAX)
        return vbl_fail_const(-EINVAL,
                              "a read or a write takes at most 1 GiB, but a batch any size");
    if (reads && !(transfer->region->rights & VBL_LOCAL_WRITE))
        return vbl_fail_const(-EINVAL, VBL_NEEDS_LOCAL_WRITE);
    if (!conn->framing->has_grants)
        return conn->framing->transfer ? conn->framing->transfer(conn, transfer, reads)
                                       : vbl_fail_const(-ENOTSUP, VBL_NEEDS_RAW_RDMA);
    struct vbl_range range = {transfer->region, transfer->local, transfer->size, transfer->handle,
                              transfer->remote};
    return add_transfer(conn, &range, 1, reads,
                        &(struct vbl_batch_options){.token = transfer->token}, &(size_t){0});
}

int vbl_remote_read(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start_one(conn, transfer, true);
}

int vbl_remote_write(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start_one(conn, transfer, false);
}

static int start_batch(vbl_conn *conn, const struct vbl_range *ranges, size_t count, bool reads,
                       const struct vbl_batch_options *given)
{
    VBL_ENTER(conn->loop);
    struct vbl_batch_options options = {0};
    if (vbl_sized_in(&options, sizeof options, given))
        return -EINVAL;
    if (!conn->framing->has_grants)
        return vbl_fail_const(-ENOTSUP, "a raw path takes no batch");
    if ((count && !ranges) || (options.message_size && !options.message))
        return vbl_fail_const(-EINVAL, "the ranges or the message are NULL, but not empty");
    if (options.timeout_ms < VBL_OFF)
        return vbl_fail_const(-EINVAL, "a batch's timeout_ms cannot be negative");
    size_t bad = SIZE_MAX;
    int code = add_transfer(conn, ranges, count, reads, &options, &bad);
    if (bad == SIZE_MAX)
        return code;
    if (options.bad_range)
        *options.bad_range = bad;
    return VBL_FAIL(code, "range %zu: %s", bad, vbl_last_error());
}

int vbl_remote_readv(vbl_conn *conn, const struct vbl_range *ranges, size_t count,
                     const struct vbl_batch_options *options)
{
    return start_batch(conn, ranges, count, true, options);
}

int vbl_remote_writev(vbl_conn *conn, const struct vbl_range *ranges, size_t count,
                      const struct vbl_batch_options *options)
{
    return start_batch(conn, ranges, count, false, options);
}

int vbl_remote_cancel(vbl_conn *conn, void *token)
{
    VBL_ENTER(conn->loop);
    if (!conn->framing->has_grants)
        return vbl_fail_const(-ENOTSUP, "a raw path cannot cancel a read or a write");
    if (!conn->rma || !vbl_transfers_cancel(conn->rma, token))
        return vbl_fail_const(-ENOENT, "no read or write with this token is under way");
    vbl_tx_transmit(conn, false);
    return 0;
}
