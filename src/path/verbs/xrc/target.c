/* A target queue pair is the kernel's. Each loop that uses it holds a handle of it, and it goes
 * with the last one on the host. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "path/verbs/xrc/xrc.h"

#define MAX_IDLE 256U

/* Where a handle that was opened cannot be destroyed, only closing its context lets go of it. So
 * such handles are in a context of their own, which is closed when no path uses any. It takes no
 * more once too many of them are idle. */
struct vbl_xrc_guest {
    struct ibv_context *context;
    struct ibv_xrcd *domain;
    unsigned handles, in_use;
};

/* Whoever can open the file can reach the domain's queue pairs, so it must be this user's. */
static int open_domain_file(struct vbl_error *error)
{
    char usual[64];
    vbl_print(usual, sizeof usual, "/dev/shm/verbline-xrc-%u", (unsigned)geteuid());
    const char *name = secure_getenv("VERBLINE_XRC_FILE");
    name = name && *name ? name : usual;
    int fd = open(name, O_RDONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
    struct stat status;
    const char *wrong = fd < 0 || fstat(fd, &status) ? strerror(errno)
                        : status.st_uid != geteuid() ? "it is another user's"
                        : status.st_mode & 077       ? "other users can open it"
                                                     : NULL;
    if (!wrong)
        return fd;
    if (fd >= 0)
        close(fd);
    return vbl_error_set(error, -EPERM,
                         "cannot use %.100s for the XRC domain: %s (name another file with "
                         "VERBLINE_XRC_FILE)",
                         name, wrong);
}

static struct ibv_xrcd *open_domain(struct ibv_context *context, struct vbl_error *error)
{
    struct ibv_xrcd_init_attr attributes = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                                            open_domain_file(error), O_CREAT};
    if (attributes.fd < 0)
        return NULL;
    struct ibv_xrcd *domain = ibv_open_xrcd(context, &attributes);
    if (!domain)
        vbl_error_errno(error, "open an XRC domain on %s", ibv_get_device_name(context->device));
    close(attributes.fd);
    return domain;
}

struct ibv_xrcd *vbl_xrc_domain(struct vbl_nic *nic, struct vbl_error *error)
{
    struct ibv_context *context = nic->user.device->context;
    if (!nic->xrc_domain && !vbl_check_xrc(context->device, error))
        nic->xrc_domain = open_domain(context, error);
    return nic->xrc_domain;
}

/* ---- Handles ---- */

/* The provider never frees its record of a guest's handle. After so many, the process opens no
 * more, and tells callers that their target is gone, so that they have us make one. */
#define MAX_LEAKED 16384U

static atomic_uint leaked_handles;

static void close_guest(struct vbl_xrc_port *port, struct vbl_xrc_guest *guest)
{
    VBL_EACH (target, struct vbl_target, &port->targets, node) {
        if (target->guest == guest) {
            vbl_list_remove(&target->node);
            free(target);
        }
    }
    if (guest->domain && !guest->handles)
        ibv_close_xrcd(guest->domain);
    vbl_disown(guest->context->async_fd);
    vbl_disown(guest->context->cmd_fd);
    ibv_close_device(guest->context);
    if (port->guest == guest)
        port->guest = NULL;
    free(guest);
}

/* Returns NULL if none can be had. */
static struct vbl_xrc_guest *get_guest(struct vbl_xrc_port *port)
{
    struct vbl_xrc_guest *guest = port->guest;
    if (guest && guest->handles - guest->in_use < MAX_IDLE)
        return guest;
    guest = calloc(1, sizeof *guest);
    if (!guest || !(guest->context = ibv_open_device(port->nic->user.device->context->device))) {
        free(guest);
        return NULL;
    }
    vbl_own(guest->context->async_fd);
    vbl_own(guest->context->cmd_fd);
    if ((guest->domain = open_domain(guest->context, &(struct vbl_error){0})))
        return port->guest = guest;
    close_guest(port, guest);
    return NULL;
}

static void join(struct vbl_xrc *xrc, struct vbl_target *target)
{
    xrc->target = target;
    if (!target->users++ && target->guest)
        target->guest->in_use++;
}

/* Takes a handle that has just been made or opened. Returns an errno. */
static int keep(struct vbl_xrc *xrc, struct vbl_target *target)
{
    if (!target->verbs) {
        int number = errno;
        if (target->guest && !target->guest->in_use)
            close_guest(xrc->port, target->guest);
        free(target);
        return number ? number : EINVAL;
    }
    if (target->guest) {
        target->guest->handles++;
        leaked_handles++;
    }
    vbl_list_add(&xrc->port->targets, &target->node);
    join(xrc, target);
    return 0;
}

void vbl_target_leave(struct vbl_xrc *xrc)
{
    struct vbl_target *target = xrc->target;
    xrc->target = NULL;
    if (!target || --target->users)
        return;
    if (!target->guest) {
        ibv_destroy_qp(target->verbs);
        vbl_list_remove(&target->node);
        free(target);
    } else if (!--target->guest->in_use) {
        close_guest(xrc->port, target->guest);
    }
}

/* Sets xrc->target, or returns an errno. */
static int find_or_open(struct vbl_xrc *xrc, uint32_t number)
{
    VBL_EACH (target, struct vbl_target, &xrc->port->targets, node) {
        if (target->verbs->qp_num == number) {
            join(xrc, target);
            return 0;
        }
    }
    const struct vbl_nic *nic = xrc->cm.qp.nic;
    if (nic->user.device->driver.cannot_destroy_opened && leaked_handles >= MAX_LEAKED)
        return ENOENT;
    struct vbl_target *target = calloc(1, sizeof *target);
    if (!target || (nic->user.device->driver.cannot_destroy_opened &&
                    !(target->guest = get_guest(xrc->port)))) {
        free(target);
        return ENOMEM;
    }
    struct ibv_qp_open_attr wanted = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = number,
        .xrcd = target->guest ? target->guest->domain : nic->xrc_domain,
        .qp_type = IBV_QPT_XRC_RECV};
    target->verbs = ibv_open_qp(wanted.xrcd->context, &wanted);
    return keep(xrc, target);
}

/* ---- Connecting ---- */

/* RDMA-CM gives the attributes of RC. Each end of XRC takes its half of them. */
int vbl_xrc_to_rts(struct ibv_qp *qp, struct rdma_cm_id *id, uint8_t reads)
{
    bool target = qp->qp_type == IBV_QPT_XRC_RECV;
    int mask, number = 0;
    for (enum ibv_qp_state state = IBV_QPS_INIT; !number && state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attributes = {.qp_state = state};
        if (rdma_init_qp_attr(id, &attributes, &mask))
            return errno;
        mask &= target ? ~(IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
                       : ~(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
        attributes.qp_access_flags = target ? IBV_ACCESS_REMOTE_READ : 0;
        attributes.max_rd_atomic = attributes.max_dest_rd_atomic = reads;
        attributes.min_rnr_timer = VBL_MIN_RNR_TIMER;
        number = ibv_modify_qp(qp, &attributes, mask);
    }
    return number;
}

int vbl_target_create(struct vbl_xrc *xrc, uint8_t reads)
{
    struct vbl_nic *nic = xrc->cm.qp.nic;
    struct ibv_qp_init_attr_ex attributes = {
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = nic->xrc_domain};
    struct vbl_target *target = calloc(1, sizeof *target);
    if (!target)
        return ENOMEM;
    target->verbs = ibv_create_qp_ex(nic->user.device->context, &attributes);
    int number = keep(xrc, target);
    return number ? number : vbl_xrc_to_rts(xrc->target->verbs, xrc->incoming, reads);
}

static bool same_port(const struct ibv_ah_attr *a, const struct ibv_ah_attr *b)
{
    return a->is_global && b->is_global
               ? !memcmp(a->grh.dgid.raw, b->grh.dgid.raw, sizeof a->grh.dgid.raw)
               : a->dlid == b->dlid;
}

int vbl_target_open(struct vbl_xrc *xrc, const struct vbl_xrc_message *message)
{
    int number = find_or_open(xrc, message->target);
    if (number)
        return number == ENOMEM ? ENOMEM : ENOENT;

    /* Its number may have been given to another since. */
    struct ibv_qp_attr its, callers = {.qp_state = IBV_QPS_RTR};
    struct ibv_qp_init_attr unused;
    int mask;
    number =
        ibv_query_qp(xrc->target->verbs, &its, IBV_QP_STATE | IBV_QP_DEST_QPN | IBV_QP_AV, &unused);
    if (!number && rdma_init_qp_attr(xrc->incoming, &callers, &mask))
        number = errno;
    if (!number && (its.qp_state != IBV_QPS_RTS || its.dest_qp_num != message->initiator ||
                    !same_port(&its.ah_attr, &callers.ah_attr)))
        number = ENOENT;
    if (number)
        vbl_target_leave(xrc);
    return number;
}
