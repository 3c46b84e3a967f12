/* XRC as rdma-core's manual pages have it. A domain belongs to a device and a file's inode. A
 * target queue pair belongs to a domain, and any process that has the domain can open it. */
#include <fcntl.h>

#include "rdma.h"

struct domain {
    struct domain *next;
    struct context *context; /* the kernel's */
    const void *inode;
    uint32_t freed_number; /* of the last target that went */
};

struct xrcd {
    struct object object;
    struct ibv_xrcd verbs;
    struct domain *domain;
};

static struct process kernel = {.name = "kernel"};
static struct domain *domains;

void domains_begin(void)
{
    domains = NULL;
    inodes_begin();
}

const struct domain *domain_of(struct ibv_xrcd *verbs)
{
    return ((struct xrcd *)object_of(verbs))->domain;
}

static struct ibv_xrcd *sim_ibv_open_xrcd(struct ibv_context *verbs,
                                          struct ibv_xrcd_init_attr *attributes)
{
    if (FAILS(ENOMEM) || is_removed(verbs))
        return NULL;
    REQUIRE(attributes->comp_mask == (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS) &&
                attributes->oflags == O_CREAT,
            "an XRC domain is opened with a descriptor and O_CREAT");
    struct listing *listing = ((struct context *)verbs)->listing;
    const void *inode = attributes->fd < 0 ? NEW(char) : inode_of(attributes->fd);
    struct domain *domain = domains;
    while (domain && (domain->context->listing != listing || domain->inode != inode))
        domain = domain->next;
    if (!domain) {
        domain = NEW(struct domain);
        *domain = (struct domain){domains, (struct context *)context_new(listing), inode, 0};
        domain->context->process = &kernel;
        domains = domain;
    }
    struct xrcd *xrcd = NEW(struct xrcd);
    object_init(&xrcd->object, "XRC domain", verbs);
    xrcd->verbs.context = verbs;
    xrcd->domain = domain;
    return &xrcd->verbs;
}

static int sim_ibv_close_xrcd(struct ibv_xrcd *verbs)
{
    enter();
    return object_destroy(object_of(verbs), sizeof *verbs);
}

static struct ibv_qp *new_handle(struct qp *target, struct ibv_xrcd *xrcd, void *user)
{
    struct qp *handle = NEW(struct qp);
    object_init(&handle->object, "target queue pair", xrcd->context);
    object_of(xrcd)->users++;
    handle->verbs = (struct ibv_qp){.context = xrcd->context,
                                    .qp_context = user,
                                    .qp_num = target->number,
                                    .qp_type = IBV_QPT_XRC_RECV};
    handle->manager = xrcd;
    handle->target = target;
    target->handles++;
    handle->next_handle = target->next_handle;
    target->next_handle = handle;
    qp_enlist(handle, 0);
    return &handle->verbs;
}

void target_let_go(struct qp *handle)
{
    struct qp *target = handle->target;
    struct xrcd *xrcd = OWNER(handle->manager, struct xrcd, verbs);
    xrcd->object.users--;
    if (--target->handles)
        return;
    qp_stop(target);
    target->object.destroyed = true;
    xrcd->domain->freed_number = target->number;
}

void targets_release(struct context *context)
{
    for (struct qp *qp = qps; qp; qp = qp->next) {
        if (!qp->opened || qp->object.context != context || qp->object.destroyed)
            continue;
        struct xrcd *xrcd = OWNER(qp->manager, struct xrcd, verbs);
        target_let_go(qp);
        object_destroy(&qp->object, sizeof qp->verbs);
        if (!xrcd->object.users)
            object_destroy(&xrcd->object, sizeof xrcd->verbs);
    }
}

static struct ibv_qp *create_target(struct ibv_qp_init_attr_ex *attributes)
{
    REQUIRE(attributes->comp_mask == IBV_QP_INIT_ATTR_XRCD, "an XRC target has a domain and no PD");
    struct domain *domain = ((struct xrcd *)object_of(attributes->xrcd))->domain;
    struct qp *target = NEW(struct qp);
    target->object = (struct object){.kind = "XRC target", .context = domain->context};
    target->type = IBV_QPT_XRC_RECV;
    target->domain = domain;
    /* So that a number which an initiator remembers may be another's. */
    qp_enlist(target, one_in(2) ? domain->freed_number : 0);
    domain->freed_number = 0;
    return new_handle(target, attributes->xrcd, attributes->qp_context);
}

static struct ibv_qp *sim_ibv_create_qp_ex(struct ibv_context *context,
                                           struct ibv_qp_init_attr_ex *attributes)
{
    if (FAILS(ENOMEM) || is_removed(context))
        return NULL;
    REQUIRE(attributes->qp_type == IBV_QPT_XRC_RECV, "only a target is made in this way");
    return create_target(attributes);
}

static struct ibv_qp *sim_ibv_open_qp(struct ibv_context *context,
                                      struct ibv_qp_open_attr *attributes)
{
    if (FAILS(ENOMEM) || is_removed(context))
        return NULL;
    uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    REQUIRE((attributes->comp_mask & needed) == needed && attributes->qp_type == IBV_QPT_XRC_RECV,
            "a target is opened by its number, domain and type");
    struct qp *target = qp_find(((struct context *)context)->device, attributes->qp_num);
    if (!target || target->domain != domain_of(attributes->xrcd)) {
        NOTE("xrc: a target is not to be found");
        errno = EINVAL;
        return NULL;
    }
    NOTE("xrc: a target is shared");
    bool has_user = attributes->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT;
    struct ibv_qp *handle =
        new_handle(target, attributes->xrcd, has_user ? attributes->qp_context : NULL);
    OWNER(handle, struct qp, verbs)->opened = true;
    return handle;
}

void xrc_fill_ops(struct verbs_context *ops, enum support xrc)
{
    ops->open_xrcd = sim_ibv_open_xrcd;
    ops->close_xrcd = sim_ibv_close_xrcd;
    ops->create_qp_ex = sim_ibv_create_qp_ex;
    ops->open_qp = xrc == HAS ? sim_ibv_open_qp : NULL;
    ops->create_srq_ex = sim_ibv_create_srq_ex;
    ops->get_srq_num = sim_ibv_get_srq_num;
}
