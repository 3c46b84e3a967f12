/* vbl_survey lists the host's RDMA devices, ports and GIDs. */
#include <arpa/inet.h>
#include <net/if.h>

#include "path/verbs/device/device.h"

typedef void visitor(void *context, const struct vbl_port_info *port);

/* The table may have holes. */
static size_t list_gids(struct ibv_context *device, int port, int length, struct vbl_gid_info *gids)
{
    size_t count = 0;
    for (int index = 0; index < length; index++) {
        struct ibv_gid_entry entry;
        if (ibv_query_gid_ex(device, (uint32_t)port, (uint32_t)index, &entry, 0))
            continue;
        struct vbl_gid_info *gid = &gids[count++];
        gid->index = index;
        inet_ntop(AF_INET6, entry.gid.raw, gid->address, sizeof gid->address);
        vbl_print(gid->type, sizeof gid->type, "%s",
                  device->device->transport_type == IBV_TRANSPORT_IWARP ? "iWARP"
                  : entry.gid_type == IBV_GID_TYPE_ROCE_V2              ? "RoCE v2"
                  : entry.gid_type == IBV_GID_TYPE_ROCE_V1              ? "RoCE v1"
                                                                        : "InfiniBand");
        if (!entry.ndev_ifindex || !if_indextoname(entry.ndev_ifindex, gid->interface))
            gid->interface[0] = '\0';
    }
    return count;
}

static void survey_port(struct ibv_context *device, struct vbl_port_info info, visitor *visit,
                        void *context)
{
    struct ibv_port_attr port;
    struct vbl_gid_info *gids = NULL;
    info.error = -ibv_query_port(device, (uint8_t)info.port, &port);
    if (!info.error && !(gids = calloc((size_t)port.gid_tbl_len + 1, sizeof *gids)))
        info.error = -ENOMEM;
    if (!info.error) {
        if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
            info.transport = "InfiniBand";
        info.active = port.state == IBV_PORT_ACTIVE;
        info.state = ibv_port_state_str(port.state);
        info.mtu = vbl_mtu_bytes(port.active_mtu);
        info.max_mtu = VBL_MAX(info.mtu, vbl_mtu_bytes(port.max_mtu));
        info.gids = gids;
        info.gid_count = list_gids(device, info.port, port.gid_tbl_len, gids);
    }
    visit(context, &info);
    free(gids);
}

static int survey_device(struct ibv_device *listed, visitor *visit, void *context)
{
    char file[128];
    vbl_print(file, sizeof file, "/dev/infiniband/%s", listed->dev_name);
    struct vbl_port_info info = {
        .size = sizeof info,
        .device = ibv_get_device_name(listed),
        .transport = listed->transport_type == IBV_TRANSPORT_IWARP ? "iWARP" : "RoCE",
        .file = file,
        .state = "",
    };
    struct ibv_device_attr limits;
    struct ibv_context *device = ibv_open_device(listed);
    info.error = device ? -ibv_query_device(device, &limits) : -(errno ? errno : ENODEV);
    int ports = device && !info.error ? limits.phys_port_cnt : 0;
    for (info.port = 1; info.port <= ports; info.port++)
        survey_port(device, info, visit, context);
    if (device)
        ibv_close_device(device);
    if (!info.error)
        return ports;
    info.port = 0;
    visit(context, &info);
    return 1;
}

int vbl_survey(visitor *visit, void *context)
{
    int count = 0;
    struct ibv_device **list = ibv_get_device_list(NULL);
    if (!list)
        return 0;
    for (struct ibv_device **each = list; *each; each++)
        count += survey_device(*each, visit, context);
    ibv_free_device_list(list);
    return count;
}
