/* A target queue pair is the kernel's. Each path holds a handle of it, and it goes with the last
 * one on the host. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "path/verbs/xrc/xrc.h"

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

struct ibv_xrcd *vbl_xrc_domain(struct vbl_nic *nic, struct vbl_error *error)
{
    struct vbl_device *device = nic->user.device;
    if (nic->xrc_domain || vbl_check_xrc(&device->limits, device->name, error))
        return nic->xrc_domain;
    struct ibv_xrcd_init_attr attributes = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                                            open_domain_file(error), O_CREAT};
    if (attributes.fd < 0)
        return NULL;
    nic->xrc_domain = ibv_open_xrcd(device->context, &attributes);
    if (!nic->xrc_domain)
        vbl_error_errno(error, "open an XRC domain on %s", device->name);
    close(attributes.fd);
    return nic->xrc_domain;
}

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
    xrc->target = ibv_create_qp_ex(nic->user.device->context, &attributes);
    return xrc->target ? vbl_xrc_to_rts(xrc->target, xrc->incoming, reads) : errno;
}

static bool same_port(const struct ibv_ah_attr *a, const struct ibv_ah_attr *b)
{
    return a->is_global && b->is_global
               ? !memcmp(a->grh.dgid.raw, b->grh.dgid.raw, sizeof a->grh.dgid.raw)
               : a->dlid == b->dlid;
}

int vbl_target_open(struct vbl_xrc *xrc, const struct vbl_xrc_message *message)
{
    struct vbl_nic *nic = xrc->cm.qp.nic;
    struct ibv_qp_open_attr wanted = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
                                                   IBV_QP_OPEN_ATTR_TYPE,
                                      .qp_num = message->target,
                                      .xrcd = nic->xrc_domain,
                                      .qp_type = IBV_QPT_XRC_RECV};
    struct ibv_qp *target = ibv_open_qp(nic->user.device->context, &wanted);
    if (!target)
        return errno == ENOMEM ? ENOMEM : ENOENT;

    /* Its number may have been given to another since. */
    struct ibv_qp_attr its, callers = {.qp_state = IBV_QPS_RTR};
    struct ibv_qp_init_attr unused;
    int mask,
        number = ibv_query_qp(target, &its, IBV_QP_STATE | IBV_QP_DEST_QPN | IBV_QP_AV, &unused);
    if (!number && rdma_init_qp_attr(xrc->incoming, &callers, &mask))
        number = errno;
    if (!number && (its.qp_state != IBV_QPS_RTS || its.dest_qp_num != message->initiator ||
                    !same_port(&its.ah_attr, &callers.ah_attr)))
        number = ENOENT;
    if (number)
        ibv_destroy_qp(target);
    else
        xrc->target = target;
    return number;
}
