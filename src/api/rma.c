/* The calls that read and write a peer's memory, and raw RDMA's way to do so. */
#include <stdlib.h>

#include "rma/rma.h"

/* Returns NULL, as a failed call, unless the connection is on raw RDMA. */
static struct vbl_path *raw_rdma(const vbl_conn *conn, int *code)
{
    *code = 0;
    if (conn->link && conn->link->path->ops->messages && conn->link->path->has_device)
        return conn->link->path;
    if (conn->state == VBL_CONN_ENDED && conn->settings.raw && conn->settings.scheme == VBL_RDMA)
        *code = vbl_fail_const(-EPIPE, "the connection has ended");
    else
        *code = vbl_fail_const(-ENOTSUP, "this call needs a raw RDMA connection that is up");
    return NULL;
}

int vbl_resize_receives(vbl_conn *conn, size_t size, int depth)
{
    int code;
    bool asks =
        conn->state == VBL_CONN_REQUESTED && conn->first && conn->first->path->ops->messages;
    struct vbl_path *path = asks ? conn->first->path : raw_rdma(conn, &code);
    if (!path)
        return code;
    if (!size || size > VBL_MESSAGE_MAX || depth < 1)
        return vbl_fail_const(-EINVAL, "it takes at least one receive, of 1 byte to 1 GiB");
    struct vbl_error error;
    code = path->ops->messages->resize(path, size, (unsigned)depth, &error);
    return code ? VBL_FAIL(code, "%s", error.text) : 0;
}

int vbl_region_key(vbl_conn *conn, vbl_region *region, uint32_t *key)
{
    int code;
    struct vbl_path *path = raw_rdma(conn, &code);
    if (!path)
        return code;
    if (!region || region->loop != conn->loop)
        return vbl_fail_const(-EINVAL, "the region is not one of this loop");
    uint32_t local_key;
    return path->ops->messages->pin(path, region, &local_key, key, vbl_thread_error());
}

static int start_raw(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    int code;
    struct vbl_path *path = raw_rdma(conn, &code);
    if (!path)
        return code;
    if (reads && !path->may_read)
        return vbl_fail_const(-EINVAL,
                              "the connection was made with no READs (it takes an rdma_read_depth "
                              "here, and a responder depth at the peer)");
    if (transfer->handle > UINT32_MAX)
        return vbl_fail_const(-EINVAL, "on raw RDMA the handle is the peer's key, of 32 bits");
    uint32_t local_key, key;
    code = path->ops->messages->pin(path, transfer->region, &local_key, &key, vbl_thread_error());
    if (code)
        return code;

    struct vbl_work *work = malloc(sizeof *work);
    if (!work)
        return VBL_NO_MEMORY();
    *work = (struct vbl_work){reads ? VBL_WORK_READ : VBL_WORK_WRITE, local_key, transfer->size,
                              *transfer};
    code = vbl_conn_send_work(conn, work);
    if (code)
        free(work);
    else
        transfer->region->users++;
    return code;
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
    return conn->settings.raw ? start_raw(conn, transfer, reads)
                              : vbl_transfer_add(conn, transfer, reads);
}

int vbl_remote_read(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start(conn, transfer, true);
}

int vbl_remote_write(vbl_conn *conn, const struct vbl_transfer *transfer)
{
    return start(conn, transfer, false);
}

void vbl_work_done(struct vbl_event *event)
{
    struct vbl_work *work = (struct vbl_work *)event->data;
    work->transfer.region->users--;
    event->data = work->transfer.token;
    free(work);
}
