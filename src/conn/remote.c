/* Raw RDMA's own calls: receives, regions, reads and writes. */
#include <stdlib.h>

#include "conn/conn.h"

/* Returns NULL, as a failed call, unless the connection is on raw RDMA. */
static struct vbl_path *raw_rdma(const vbl_conn *conn, int *code)
{
    *code = 0;
    if (conn->link && conn->link->path->ops->messages && conn->link->path->domain)
        return conn->link->path;
    if (conn->state == VBL_CONN_ENDED && conn->settings.raw && conn->settings.scheme == VBL_RDMA)
        *code = vbl_refuse(-EPIPE, "the connection has ended");
    else
        *code = vbl_refuse(-ENOTSUP, "this call needs a raw RDMA connection that is up");
    return NULL;
}

int vbl_resize_receives(vbl_conn *conn, size_t size, int depth)
{
    int code;
    struct vbl_path *path = raw_rdma(conn, &code);
    if (!path)
        return code;
    if (!size || size > VBL_MESSAGE_MOST || depth < 1)
        return vbl_refuse(-EINVAL, "it takes at least one receive, of 1 byte to 1 GiB");
    struct vbl_error error;
    code = path->ops->messages->resize(path, size, (unsigned)depth, &error);
    return code ? VBL_FAIL(code, "%s", error.text) : 0;
}

int vbl_region_open(vbl_conn *conn, void *memory, size_t size, int rights, vbl_region **region)
{
    int code;
    struct vbl_path *path = raw_rdma(conn, &code);
    if (!path)
        return code;
    if (!memory || !size || (rights & ~(VBL_PEER_READS | VBL_PEER_WRITES | VBL_WE_WRITE)))
        return vbl_refuse(-EINVAL,
                          "a region takes memory, a size, and rights that the header names");
    vbl_region *made = malloc(sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    *made = (vbl_region){.loop = conn->loop, .memory = memory, .size = size, .rights = rights};
    code = path->ops->messages->open_region(path, made, vbl_thread_error());
    if (code) {
        free(made);
        return code;
    }
    vbl_list_add(&vbl_hub_of(conn->loop)->regions, &made->node);
    *region = made;
    return 0;
}

uint32_t vbl_region_key(const vbl_region *region)
{
    return region->key;
}

int vbl_region_close(vbl_region *region)
{
    if (!region)
        return 0;
    if (region->users)
        return vbl_refuse(-EBUSY, "reads or writes are using the region (wait for their VBL_DONE)");
    vbl_registration_close(region->registration);
    vbl_list_remove(&region->node);
    free(region);
    return 0;
}

static int start(vbl_conn *conn, const struct vbl_transfer *transfer, bool reads)
{
    int code;
    struct vbl_path *path = raw_rdma(conn, &code);
    if (!path)
        return code;
    vbl_region *region = transfer->region;
    if (!region || region->loop != conn->loop || region->domain != path->domain)
        return vbl_refuse(-EINVAL,
                          "the region is not one of this loop and the connection's device");
    size_t offset = (uintptr_t)transfer->local - (uintptr_t)region->memory;
    if (offset > region->size || transfer->size > VBL_MIN(region->size - offset, VBL_MESSAGE_MOST))
        return vbl_refuse(-EINVAL, "the local bytes are not inside the region, or are over 1 GiB");
    if (reads && !(region->rights & VBL_WE_WRITE))
        return vbl_refuse(-EINVAL, "a read needs a region with VBL_WE_WRITE");
    if (reads && !path->may_read)
        return vbl_refuse(-EINVAL,
                          "a read needs an rdma_read_depth here, and a responder depth there");

    struct vbl_work *work = malloc(sizeof *work);
    if (!work)
        return VBL_NO_MEMORY();
    *work = (struct vbl_work){reads ? VBL_WORK_READ : VBL_WORK_WRITE, transfer->size, *transfer};
    code = vbl_conn_send_work(conn, work);
    if (code)
        free(work);
    else
        region->users++;
    return code;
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
