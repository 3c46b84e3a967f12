/* Takes the place of verbs/ in a build without rdma-core's headers. */
#include "path/drivers.h"

static int refuse(struct vbl_error *error)
{
    return vbl_error_set(error, -ENODEV,
                         "this verbline was built without RDMA (install libibverbs-dev and "
                         "librdmacm-dev, and build it again)");
}

#define REFUSES(name, Result)                                                                      \
    int name(struct vbl_loop *loop, const struct vbl_endpoint *endpoint, Result result,            \
             struct vbl_error *error)                                                              \
    {                                                                                              \
        (void)loop, (void)endpoint, (void)result;                                                  \
        return refuse(error);                                                                      \
    }

REFUSES(vbl_rdma_dial, struct vbl_path **)
REFUSES(vbl_oob_dial, struct vbl_path **)
REFUSES(vbl_xrc_dial, struct vbl_path **)
REFUSES(vbl_rdma_listen, struct vbl_listen_socket **)
REFUSES(vbl_xrc_listen, struct vbl_listen_socket **)
REFUSES(vbl_rdma_addresses, struct vbl_ips *)
REFUSES(vbl_oob_addresses, struct vbl_ips *)
REFUSES(vbl_xrc_addresses, struct vbl_ips *)

int vbl_oob_take_over(struct vbl_path **path, struct vbl_span bytes, const struct vbl_endpoint *at,
                      struct vbl_error *error)
{
    (void)path, (void)bytes, (void)at;
    return refuse(error);
}

int vbl_survey(void (*visit)(void *context, const struct vbl_port_info *port), void *context)
{
    (void)visit, (void)context;
    return 0;
}
