/* A device's attributes claim features that it may not have. So a process uses each optional one
 * once, and goes without those that fail. Where there is no loopback to send work on, the drivers
 * in the table are believed as far as their objects can be made, and others are not.
 *
 * That takes some 30 control verbs. iWARP has no loopback, and nor has a device whose ports are
 * down; an unknown driver then goes without the first five of these:
 *
 *   feature           is tried by                          without it
 *   inline            a SEND of the largest size           a short message takes a buffer
 *   gather            a SEND in two parts                  long messages take one more copy
 *   srq               a SEND into a shared receive queue   each connection has its own queue
 *   windows           a bind, a READ and an invalidation   grants are registered, and most large
 *                                                          messages are copied
 *   read_depth        up to 16 READs at once               one READ at a time
 *   xrc               opening a domain and a target        rdma-xrc:// fails with -ENOTSUP
 *   relaxed_ordering  a registration                       the card's writes keep their order
 *
 * Relaxed ordering is for the library's buffers, and for regions that the device only reads. It
 * is off for regions that the device writes and for raw paths, where the order of writes shows. */
#include <fcntl.h>

#include "path/verbs/device/loopback.h"

#define MIN_INLINE 32U
#define KNOWN_DEVICES 16

static const char WORKS[] = "it has worked in a loopback";
static const char MADE[] = "the driver accepts it";
static const char ABSENT[] = "the device does not have it";
static const char FAILED[] = "it has failed in a loopback";
static const char UNPROVEN[] = "the driver is unknown, and there is no loopback to try it in";

/* These outlast a device's context, which closes with its last loop. */
static struct known {
    uint64_t digest;
    struct vbl_feature features[VBL_FEATURES];
} known[KNOWN_DEVICES];
static unsigned known_count;

uint32_t vbl_smaller_inline(uint32_t size)
{
    static const uint32_t sizes[] = {128, 101, 96, 64, 48, MIN_INLINE}; /* Cards have these. */
    for (size_t i = 0; i < VBL_COUNT(sizes); i++)
        if (sizes[i] < size)
            return sizes[i];
    return 0;
}

static struct vbl_feature used(unsigned amount, const char *reason)
{
    return (struct vbl_feature){reason, amount, 0};
}

static struct vbl_feature refused(const char *reason, int number)
{
    return (struct vbl_feature){reason, 0, number};
}

/* ---- Objects ---- */

/* It opens a number that no target has, because not every driver can destroy what it opens. */
static struct vbl_feature try_xrc(const struct vbl_device *device)
{
    if (!(device->limits.device_cap_flags & IBV_DEVICE_XRC))
        return refused(ABSENT, 0);
    struct ibv_xrcd *domain = ibv_open_xrcd(
        device->context, &(struct ibv_xrcd_init_attr){
                             IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT});
    if (!domain)
        return refused("the driver cannot open a domain", errno);
    struct ibv_qp_open_attr nobody = {.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
                                                   IBV_QP_OPEN_ATTR_TYPE,
                                      .xrcd = domain,
                                      .qp_type = IBV_QPT_XRC_RECV};
    bool opens = ibv_open_qp(device->context, &nobody) || (errno != EOPNOTSUPP && errno != ENOSYS);
    ibv_close_xrcd(domain);
    if (!opens)
        return refused("the driver cannot open another process's target", 0);
    const struct vbl_feature *srq = &device->features[VBL_SRQ];
    /* XRC is used only by name and has no other way to receive, so an unproven SRQ will do. */
    return srq->amount || srq->reason == UNPROVEN
               ? used(1, MADE)
               : refused("it needs a shared receive queue", srq->number);
}

static struct vbl_feature try_relaxed_ordering(const struct vbl_device *device)
{
    struct ibv_mr *region = ibv_reg_mr(device->pd, device->page, 1, IBV_ACCESS_RELAXED_ORDERING);
    if (!region)
        return refused("the driver cannot register memory with it", errno);
    ibv_dereg_mr(region);
    return used(1, MADE);
}

/* ---- Work ---- */

static int send_parts(struct vbl_loopback *loopback, uint32_t size, int count, unsigned flags)
{
    struct ibv_sge parts[] = {loopback->source, loopback->source};
    parts[0].length = size / (uint32_t)count;
    parts[1].length = size - parts[0].length;
    parts[1].addr += parts[0].length;
    if (flags & IBV_SEND_INLINE)
        parts[0].lkey = 0; /* A connection's inline bytes are in no region. */
    struct ibv_send_wr request = {
        .sg_list = parts, .num_sge = count, .opcode = IBV_WR_SEND, .send_flags = flags};
    return vbl_loopback_run(loopback, request, 1, size);
}

static int read_source(struct vbl_loopback *loopback, uint32_t key, unsigned count)
{
    struct ibv_send_wr request = {.sg_list = &loopback->sink,
                                  .num_sge = 1,
                                  .opcode = IBV_WR_RDMA_READ,
                                  .wr.rdma = {loopback->source.addr, key}};
    return vbl_loopback_run(loopback, request, count, VBL_INLINE_MAX);
}

/* Some drivers check the size only when it is posted. */
static struct vbl_feature try_inline(struct vbl_loopback *loopback)
{
    uint32_t size = loopback->cap.max_inline_data;
    int number;
    while ((number = send_parts(loopback, size, 1, IBV_SEND_INLINE)) == EINVAL && size > MIN_INLINE)
        size = vbl_smaller_inline(size);
    return number ? refused(FAILED, number) : used(size, WORKS);
}

static struct vbl_feature try_reads(struct vbl_loopback *loopback)
{
    unsigned depth = loopback->reads, claimed = loopback->device->features[VBL_READ_DEPTH].amount;
    int number =
        read_source(loopback, loopback->region->rkey, VBL_MIN(depth, loopback->cap.max_send_wr));
    if (number)
        return (struct vbl_feature){"more have failed in a loopback", 1, number};
    /* A loopback answers its own READs, so it cannot try more than the device answers. */
    bool all = depth == VBL_MIN(claimed, (unsigned)loopback->device->limits.max_qp_rd_atom);
    return used(all ? claimed : depth, WORKS);
}

/* Soft-RoCE's kernel crashes if a window that is not bound is invalidated. */
static int bind_and_invalidate(struct vbl_loopback *loopback, struct ibv_mw *window,
                               struct ibv_mr *region)
{
    uint32_t key = ibv_inc_rkey(window->rkey);
    struct ibv_send_wr bind = {
        .opcode = IBV_WR_BIND_MW,
        .bind_mw = {
            window, key, {region, loopback->source.addr, VBL_INLINE_MAX, IBV_ACCESS_REMOTE_READ}}};
    int number = vbl_loopback_run(loopback, bind, 1, 0);
    if (number)
        return number;
    window->rkey = key;
    struct ibv_send_wr invalidate = {.opcode = IBV_WR_LOCAL_INV, .invalidate_rkey = key};
    number = read_source(loopback, key, 1);
    return number ? number : vbl_loopback_run(loopback, invalidate, 1, 0);
}

static struct vbl_feature try_window(struct vbl_loopback *loopback, bool carries_work)
{
    const struct vbl_device *device = loopback->device;
    if (!(device->limits.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B))
        return refused("the device has none of type 2B", 0);
    struct ibv_mr *region =
        ibv_reg_mr(device->pd, loopback->region->addr, VBL_INLINE_MAX, IBV_ACCESS_MW_BIND);
    if (!region)
        return refused("the driver cannot register memory for one", errno);
    struct ibv_mw *window = ibv_alloc_mw(device->pd, IBV_MW_TYPE_2);
    struct vbl_feature result = used(1, carries_work ? WORKS : MADE);
    if (!window) {
        result = refused("the driver cannot make one", errno);
    } else {
        int number = carries_work ? bind_and_invalidate(loopback, window, region) : 0;
        result = number ? refused(FAILED, number) : result;
        ibv_dealloc_mw(window);
    }
    ibv_dereg_mr(region);
    return result;
}

static struct vbl_feature try_srq(struct vbl_loopback *loopback, bool carries_work)
{
    const struct vbl_device *device = loopback->device;
    const struct ibv_device_attr *limits = &device->limits;
    if (device->driver.no_srq)
        return refused(device->driver.no_srq, 0);
    if (limits->max_srq <= 0)
        return refused(ABSENT, 0);
    if (limits->max_srq_wr < (int)VBL_MAX_QUEUE || limits->max_cqe <= 2 * (int)VBL_MAX_QUEUE)
        return refused("the device's queues are too short", 0);
    struct ibv_srq *srq = ibv_create_srq(
        device->pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 1, .max_sge = 1}});
    if (!srq)
        return refused("the driver cannot make one", errno);
    vbl_loopback_share(loopback, srq);
    int number = carries_work ? send_parts(loopback, VBL_INLINE_MAX, 1, 0) : 0;
    return number ? refused(FAILED, number) : used(1, carries_work ? WORKS : MADE);
}

/* Returns 0 if a plain SEND arrives. Without that, no other failure would mean anything. */
static int try_loopback(struct vbl_loopback *loopback)
{
    if (loopback->device->iwarp)
        return EOPNOTSUPP;
    return vbl_loopback_find_port(loopback) ? send_parts(loopback, VBL_INLINE_MAX, 1, 0) : ENETDOWN;
}

/* Returns the errno of the loopback itself. */
static int try_work(struct vbl_loopback *loopback)
{
    struct vbl_device *device = loopback->device;
    struct vbl_feature *features = device->features;
    uint32_t size = loopback->cap.max_inline_data;
    const char *no_inline = device->driver.no_inline;
    features[VBL_INLINE] =
        size >= MIN_INLINE ? used(size, MADE) : refused(no_inline ? no_inline : ABSENT, 0);
    features[VBL_GATHER] = loopback->cap.max_send_sge > 1 ? used(2, MADE) : refused(ABSENT, 0);
    features[VBL_READ_DEPTH] = used(
        (unsigned)VBL_MIN(device->limits.max_qp_init_rd_atom, UINT8_MAX), "the device says so");
    int lack = try_loopback(loopback), number;
    if (!lack && features[VBL_INLINE].amount)
        features[VBL_INLINE] = try_inline(loopback);
    if (!lack && features[VBL_GATHER].amount) {
        number = send_parts(loopback, VBL_INLINE_MAX, 2, 0);
        features[VBL_GATHER] = number ? refused(FAILED, number) : used(2, WORKS);
    }
    if (!lack && loopback->reads)
        features[VBL_READ_DEPTH] = try_reads(loopback);
    features[VBL_WINDOWS] = try_window(loopback, !lack && loopback->reads);
    features[VBL_SRQ] = try_srq(loopback, !lack);
    if (!lack || device->driver.name)
        return lack;
    static const enum vbl_feature_id needs_work[] = {VBL_INLINE, VBL_GATHER, VBL_WINDOWS, VBL_SRQ};
    for (size_t i = 0; i < VBL_COUNT(needs_work); i++)
        if (features[needs_work[i]].amount)
            features[needs_work[i]] = refused(UNPROVEN, 0);
    features[VBL_READ_DEPTH] = used(VBL_MIN(features[VBL_READ_DEPTH].amount, 1), UNPROVEN);
    return lack;
}

/* ---- Once for each device ---- */

/* After one of these, the next to open the device tries again. */
static bool may_pass(int number)
{
    return number == ENOMEM || number == EPERM || number == EAGAIN || number == EIO ||
           number == ENETDOWN;
}

static uint64_t digest_of(const struct vbl_device *device)
{
    char text[160];
    vbl_print(text, sizeof text, "%s %.64s", device->name, device->limits.fw_ver);
    uint64_t digest = device->limits.node_guid + device->limits.vendor_id;
    for (const char *letter = text; *letter; letter++)
        digest = digest * 31 + (uint8_t)*letter;
    return digest + (uintptr_t)device->context->device;
}

int vbl_features_try(struct vbl_device *device, struct vbl_error *error)
{
    struct vbl_feature *features = device->features;
    uint64_t digest = digest_of(device);
    for (unsigned i = 0; i < VBL_MIN(known_count, KNOWN_DEVICES); i++) {
        if (known[i].digest == digest) {
            memcpy(features, known[i].features, sizeof known[i].features);
            return 0;
        }
    }
    const struct vbl_driver *driver = &device->driver;
    uint32_t most = driver->max_inline ? driver->max_inline : VBL_INLINE_MAX;
    struct ibv_qp_cap cap = {.max_send_sge = device->limits.max_sge > 1 ? 2 : 1,
                             .max_inline_data =
                                 driver->no_inline ? 0 : VBL_MIN(most, VBL_INLINE_MAX)};
    /* One silence may be a busy host's, and must not cost the process its features. */
    bool lasts = false, silent = true;
    for (int tries = 0; silent && tries < 3; tries++) {
        struct vbl_loopback loopback;
        int code = vbl_loopback_open(&loopback, device, cap, error);
        lasts = !code && !may_pass(try_work(&loopback));
        silent = loopback.silent;
        vbl_loopback_close(&loopback);
        if (code)
            return code;
    }
    features[VBL_XRC] = try_xrc(device);
    features[VBL_RELAXED] = try_relaxed_ordering(device);
    for (size_t i = 0; i < VBL_FEATURES; i++)
        lasts &= !may_pass(features[i].number);
    if (lasts) {
        struct known *place = &known[known_count++ % KNOWN_DEVICES];
        place->digest = digest;
        memcpy(place->features, features, sizeof place->features);
    }
    return 0;
}

struct vbl_feature_text vbl_feature_text(const struct vbl_feature *feature)
{
    struct vbl_feature_text result;
    const char *detail = feature->number == EREMOTEIO ? "it completed with an error"
                         : feature->number == EBADMSG ? "wrong bytes arrived"
                         : feature->number            ? strerror(feature->number)
                                                      : "";
    vbl_print(result.text, sizeof result.text, "%s%s%s", feature->reason, *detail ? ": " : "",
              detail);
    return result;
}
