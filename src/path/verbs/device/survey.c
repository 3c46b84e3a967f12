/* vbl_survey lists the host's RDMA devices, with their features, ports and GIDs. */
#include <arpa/inet.h>
#include <net/if.h>

#include "path/verbs/device/device.h"

typedef void visitor(void *context, const struct vbl_port_info *port);

static const char *const FEATURE_NAMES[VBL_FEATURES] = {
    [VBL_INLINE] = "inline",           [VBL_GATHER] = "gather", [VBL_SRQ] = "srq",
    [VBL_WINDOWS] = "windows",         [VBL_XRC] = "xrc",       [VBL_READ_DEPTH] = "read_depth",
    [VBL_RELAXED] = "relaxed_ordering"};

/* A port's info points into this. */
struct description {
    struct ibv_device_attr limits;
    char module[32];
    struct vbl_error error;
    struct vbl_feature_info features[VBL_FEATURES];
    struct vbl_feature_text reasons[VBL_FEATURES];
};

static void describe(struct ibv_device *listed, struct description *about,
                     struct vbl_port_info *info)
{
    const struct vbl_driver *driver =
        vbl_driver_find(listed, about->limits.vendor_id, about->module);
    info->driver = driver ? driver->name : *about->module ? about->module : "unknown";
    info->firmware = about->limits.fw_ver;
    struct vbl_device_user user = {.notify_fd = -1};
    if (vbl_device_get(listed, &user, &about->error)) {
        info->why_not = about->error.text;
        return;
    }
    for (size_t i = 0; i < VBL_FEATURES; i++) {
        const struct vbl_feature *feature = &user.device->features[i];
        about->reasons[i] = vbl_feature_text(feature);
        about->features[i] =
            (struct vbl_feature_info){FEATURE_NAMES[i], about->reasons[i].text, feature->amount};
    }
    vbl_device_put(&user);
    info->features = about->features;
    info->feature_count = VBL_FEATURES;
}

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
        if (device->device->transport_type == IBV_TRANSPORT_IB &&
            port.link_layer != IBV_LINK_LAYER_ETHERNET)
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
        .transport = listed->transport_type == IBV_TRANSPORT_IWARP ? "iWARP"
                     : listed->transport_type == IBV_TRANSPORT_IB  ? "RoCE"
                                                                   : "other",
        .file = file,
        .state = "",
        .driver = "",
        .firmware = "",
        .why_not = "",
    };
    struct description about = {0};
    struct ibv_context *device = ibv_open_device(listed);
    info.error = device ? -ibv_query_device(device, &about.limits) : -(errno ? errno : ENODEV);
    int ports = device && !info.error ? about.limits.phys_port_cnt : 0;
    if (ports)
        describe(listed, &about, &info);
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
    (void)vbl_protect_forks(); /* Trying features registers memory. A loop warns of a failure. */
    for (struct ibv_device **each = list; *each; each++)
        count += survey_device(*each, visit, context);
    ibv_free_device_list(list);
    return count;
}
