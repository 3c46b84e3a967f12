/* This file does READs and WRITEs between verbline's own ends. An export is a memory window, which
 * only this queue pair's peer can use, or on a device without them a registration of its own. */
#include "path/verbs/qp/qp.h"

#define MAX_WINDOW ((size_t)1 << 31) /* A card may refuse a longer memory window. */
#define MAX_SPARE_WINDOWS 1024U

struct vbl_export {
    struct vbl_list node;
    struct ibv_mw *window;
    struct ibv_mr *registered;
    /* Its bind or its invalidation is done after so many completions. A sink is closed then. */
    uint64_t ready_at;
    bool invalidated;
};

/* A card takes as long to register memory as to copy a few MiB. On iWARP, the reader has to
 * register each piece too. */
size_t vbl_qp_min_offer(const struct vbl_device *device)
{
    return device->has_windows  ? 64 * VBL_KIB
           : device->soft_iwarp ? 256 * VBL_KIB
           : device->iwarp      ? SIZE_MAX
                                : 4 * VBL_MIB;
}

static void close_export(struct vbl_export *exported)
{
    if (exported->window)
        ibv_dealloc_mw(exported->window);
    else
        ibv_dereg_mr(exported->registered);
    vbl_list_remove(&exported->node);
    free(exported);
}

void vbl_nic_free_windows(struct vbl_nic *nic)
{
    VBL_EACH (spare, struct vbl_export, &nic->windows, node)
        close_export(spare);
    nic->window_count = 0;
}

static bool register_export(struct vbl_qp *qp, struct vbl_export *exported,
                            struct vbl_extent extent, int rights, struct vbl_error *error)
{
    unsigned local = rights & VBL_REMOTE_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0;
    exported->registered =
        ibv_reg_mr(qp->device->pd, extent.bytes, extent.size, local | vbl_remote_access(rights));
    if (!exported->registered)
        vbl_cannot_pin(qp->device->name, extent.size, error);
    return exported->registered != NULL;
}

/* Returns how many of so many requests fit. Half of the send queue is left for messages. */
static unsigned free_slots(struct vbl_qp *qp, unsigned wanted)
{
    unsigned half = qp->sq.depth / 2 - (unsigned)(qp->rma.posted - qp->rma.done);
    unsigned room = qp->may_send && !qp->path.error.code ? qp->sq.depth - qp->sq.count : 0;
    room = VBL_MIN(wanted, VBL_MIN(room, half));
    qp->rma.waits |= !room;
    return room;
}

static bool has_slot(struct vbl_qp *qp)
{
    return free_slots(qp, 1);
}

static void on_complete(struct vbl_handler *handler, const struct ibv_wc *completion)
{
    struct vbl_posted_send *send = CONTAINER_OF(handler, struct vbl_posted_send, handler);
    struct vbl_qp *qp = send->qp;
    if (!vbl_qp_succeeded(qp, completion) || vbl_qp_is_early(qp, send))
        return;
    bool was_reading = send->reading;
    send->reading = false;
    qp->sq.reading -= was_reading;
    qp->rma.done = send->serial;
    vbl_qp_note_transfers(qp);
    VBL_EACH (sink, struct vbl_export, &qp->rma.sinks, node) {
        if (sink->ready_at > qp->rma.done)
            break;
        close_export(sink);
    }
    qp->liveness.heard |= send->cookie != 0;
    qp->path.completed = VBL_MAX(qp->path.completed, send->cookie);
    qp->mode->sent(qp, send);
    vbl_qp_slot_freed(qp);
    if (was_reading)
        vbl_qp_catch_up(qp, completion);
}

/* Posts the requests with one doorbell, and has the last one signalled. */
static void post_all(struct vbl_qp *qp, struct ibv_send_wr *requests, unsigned count,
                     uint64_t cookie)
{
    for (struct ibv_send_wr *request = requests; count--; request++) {
        struct vbl_posted_send *send = vbl_qp_push_send(qp, request, on_complete);
        send->cookie = count ? 0 : cookie;
        send->serial = ++qp->rma.posted;
        send->reading = qp->device->soft_iwarp && request->opcode == IBV_WR_RDMA_READ;
        qp->sq.reading += send->reading;
        request->send_flags = count ? qp->sq.buffer_flags : IBV_SEND_SIGNALED;
        request->next = count ? request + 1 : NULL;
    }
    vbl_qp_signalled(qp);
    qp->path.transferring = true;
    vbl_qp_post_sends(qp, requests);
    vbl_poller_touch(qp->path.loop, &qp->nic->poller);
}

static void post(struct vbl_qp *qp, struct ibv_send_wr *request, uint64_t cookie)
{
    post_all(qp, request, 1, cookie);
}

/* On iWARP a WRITE completes when it has left. The answer to a later READ shows that it landed. */
static void confirm(struct vbl_qp *qp)
{
    if (!qp->rma.unconfirmed || !has_slot(qp))
        return;
    struct ibv_send_wr request = vbl_qp_probe(qp, IBV_WR_RDMA_READ, &qp->device->sink_byte, 0);
    post(qp, &request, qp->rma.unconfirmed);
    qp->rma.unconfirmed = 0;
}

void vbl_qp_slot_freed(struct vbl_qp *qp)
{
    qp->rma.waits = false;
    confirm(qp);
    vbl_path_notify(&qp->path);
}

static int fall_back_to_copy(struct vbl_qp *qp, const struct vbl_error *error)
{
    if (error->code)
        vbl_log(qp->path.loop, VBL_LOG_WARNING, "a region's bytes will be copied: %s", error->text);
    return -ENOMEM;
}

/* vbl_pin logs a failure itself, and only once. */
static struct ibv_mr *pin(struct vbl_qp *qp, vbl_region *region)
{
    struct vbl_error unused;
    return vbl_pin(qp->nic, region, false, &unused);
}

/* On iWARP a READ's answer is a remote write, and the peer learns its key. So the sink is
 * registered for just these bytes, and only until the READ completes. */
static struct ibv_mr *open_sink(struct vbl_qp *qp, struct vbl_extent extent, uint64_t serial,
                                struct vbl_error *error)
{
    struct vbl_export *sink = calloc(1, sizeof *sink);
    if (!sink || !register_export(qp, sink, extent, VBL_REMOTE_WRITE, error)) {
        free(sink);
        return NULL;
    }
    vbl_list_add(&qp->rma.sinks, &sink->node);
    sink->ready_at = serial;
    return sink->registered;
}

static int transfer(struct vbl_path *path, const struct vbl_pieces *all, uint64_t cookie)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    const struct vbl_piece *pieces = all->at;
    bool reads = all->reads, confirms = !reads && qp->device->iwarp;
    if (((reads || confirms) && !path->may_read) || (confirms && !path->peer_probe_target.address))
        return -ENOTSUP;
    unsigned count = free_slots(qp, all->count);
    if (!count)
        return -EAGAIN;
    struct ibv_send_wr requests[VBL_PIECES_MAX];
    struct ibv_sge parts[VBL_PIECES_MAX];
    const struct ibv_mr *registered = NULL;
    struct vbl_error error;
    error.code = 0;
    unsigned i = 0;
    for (; i < count; i++) {
        struct vbl_extent local = pieces[i].local;
        if (reads && qp->device->iwarp)
            registered = open_sink(qp, local, qp->rma.posted + i + 1, &error);
        else if (!i || local.region != pieces[i - 1].local.region)
            registered = pin(qp, local.region);
        if (!registered)
            break;
        parts[i] = (struct ibv_sge){(uintptr_t)local.bytes, (uint32_t)local.size, registered->lkey};
        requests[i] =
            (struct ibv_send_wr){.sg_list = &parts[i],
                                 .num_sge = 1,
                                 .opcode = reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
                                 .wr.rdma = {pieces[i].remote.address, pieces[i].remote.key}};
    }
    /* Sinks that are open give their locked memory back as their READs complete. */
    if (!i)
        return vbl_list_empty(&qp->rma.sinks) ? fall_back_to_copy(qp, &error) : -EAGAIN;
    post_all(qp, requests, i, confirms ? 0 : cookie);
    if (confirms) {
        qp->rma.unconfirmed = cookie;
        confirm(qp);
    }
    return (int)i;
}

static bool bind_window(struct vbl_qp *qp, struct vbl_export *exported, struct vbl_extent extent,
                        int rights, struct vbl_error *error)
{
    struct ibv_mr *registered = pin(qp, extent.region);
    if (!registered)
        return false;
    if (!exported->window && !(exported->window = ibv_alloc_mw(qp->device->pd, IBV_MW_TYPE_2))) {
        vbl_error_errno(error, "make a memory window on %s", qp->device->name);
        return false;
    }
    /* The low byte is ours. Varying it keeps a stale key from fitting the next window. */
    uint32_t key = exported->window->rkey;
    key = (key & ~0xffU) | (uint8_t)(key + 1 + (exported->invalidated ? 0 : qp->rma.posted % 255));
    struct ibv_send_wr request = {
        .opcode = IBV_WR_BIND_MW,
        .bind_mw = {exported->window,
                    key,
                    {registered, (uintptr_t)extent.bytes, extent.size, vbl_remote_access(rights)}}};
    post(qp, &request, 0);
    exported->window->rkey = key; /* Drivers name the window by this, and leave it to us. */
    exported->invalidated = false;
    exported->ready_at = qp->rma.posted;
    return true;
}

static int export(struct vbl_path *path, struct vbl_extent extent, int rights,
                  struct vbl_export **exported, struct vbl_remote *remote)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    bool binds = qp->device->has_windows && extent.size <= MAX_WINDOW;
    if (path->error.code || (binds && !has_slot(qp)))
        return -EAGAIN;
    struct vbl_error error;
    error.code = 0;
    struct vbl_export *spare = binds ? VBL_FIRST(struct vbl_export, &qp->nic->windows, node) : NULL;
    struct vbl_export *made = spare ? spare : calloc(1, sizeof *made);
    if (!made || !(binds ? bind_window : register_export)(qp, made, extent, rights, &error)) {
        if (!spare)
            free(made);
        return fall_back_to_copy(qp, &error);
    }
    qp->nic->window_count -= spare != NULL;
    vbl_list_move(&qp->rma.exports, &made->node);
    *remote = (struct vbl_remote){(uintptr_t)extent.bytes,
                                  binds ? made->window->rkey : made->registered->rkey};
    *exported = made;
    return 0;
}

static bool unexport(struct vbl_path *path, struct vbl_export *exported)
{
    if (((struct vbl_qp *)path)->rma.done < exported->ready_at)
        return false;
    close_export(exported);
    return true;
}

/* Making or freeing a window is a call to the card's firmware, but binding or invalidating one is
 * only a work request. So windows are kept for the next export. */
static bool withdraw(struct vbl_path *path, struct vbl_export *exported)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    if (!exported->window || (!exported->invalidated && qp->nic->window_count >= MAX_SPARE_WINDOWS))
        return unexport(path, exported);
    if (!exported->invalidated && has_slot(qp)) {
        post(qp,
             &(struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV,
                                   .invalidate_rkey = exported->window->rkey},
             0);
        exported->invalidated = true;
        exported->ready_at = qp->rma.posted;
    }
    if (!exported->invalidated || qp->rma.done < exported->ready_at)
        return false;
    vbl_list_move(&qp->nic->windows, &exported->node);
    qp->nic->window_count++;
    return true;
}

static size_t send_in_place(struct vbl_path *path, const struct iovec *parts,
                            struct vbl_source *const *sources, size_t count)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    return qp->mode->send_in_place(path, parts, qp->sq.max_parts > 1 ? sources : NULL, count);
}

static struct vbl_block *take_block(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    return qp->sq.max_parts > 1 && !path->error.code ? vbl_nic_take_block(qp->nic) : NULL;
}

/* Exports go before the queue pair, because a memory window holds on to that. */
static bool stop_all(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    bool transferring = qp->verbs && (path->transferring ||
                                      (path->error.code && !vbl_list_empty(&qp->rma.exports)));
    if (transferring)
        ibv_modify_qp(qp->verbs, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    VBL_EACH (exported, struct vbl_export, &qp->rma.exports, node)
        close_export(exported);
    qp->rma.unconfirmed = 0;
    if (transferring) {
        vbl_path_fail(path, -ECANCELED, "the path was left with reads or writes under way");
        vbl_qp_destroy(qp);
    }
    for (unsigned i = 0; qp->sq.borrowed_out; i++)
        if (qp->sq.ring[i].borrowed)
            vbl_qp_return_borrowed(qp, &qp->sq.ring[i]);
    VBL_EACH (exported, struct vbl_export, &qp->rma.sinks, node)
        close_export(exported);
    return true;
}

const struct vbl_direct_ops vbl_qp_direct_ops = {.export = export,
                                                 .unexport = unexport,
                                                 .withdraw = withdraw,
                                                 .transfer = transfer,
                                                 .stop_all = stop_all,
                                                 .send_in_place = send_in_place,
                                                 .take_block = take_block,
                                                 .by_device = true};
