/* A region that has a descriptor can be mapped into a peer of the same user, which then copies by
 * itself. The descriptor goes over the socket, and its key is its sequence number. The exports of
 * one region share a mapping, and both ends count them, so they agree on when it goes.
 *
 * Ending an export needs no help from the peer's loop. The owner increments `closed` and waits
 * until `copies` shows that no copy is in progress. The peer increments `copies` first, and then
 * compares `closed` with the ended exports that it knows of. So one of the two sees the other. */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/system.h"
#include "path/shm/shm.h"

#define MAX_MAPPINGS 4096U
#define MAX_MAPPED ((uint64_t)1 << 42) /* This limits the address space, in bytes. */
#define MAX_SOCKET_READS 1024U
#define RETRY_SOCKET (2 * VBL_MS)

/* A region whose descriptor the peer has been sent. */
struct passed {
    struct vbl_list node;
    uint64_t region;
    uint32_t key;
    uint32_t failures; /* This was the peer's count. If it has moved, the region may be one. */
    size_t exports;
};

struct vbl_export {
    struct vbl_list node;
    struct passed *passed; /* It is NULL once the export is closing, or if there is no mapping. */
    bool is_copied;        /* The peer may be copying through its mapping. */
    bool is_counted;       /* Its end has yet to be counted in `closed`. */
    uint32_t copies;       /* This was the peer's count when the export began to close. */
};

struct mapping {
    struct vbl_list node;
    uint32_t key;
    uint8_t *bytes;
    size_t size, imports;
};

/* ---- The owner ---- */

static void retry_socket(struct vbl_alarm *alarm)
{
    vbl_path_notify(&CONTAINER_OF(alarm, struct vbl_shm, retry)->path);
}

static int pass(struct vbl_shm *shm, const vbl_region *region, struct passed **found)
{
    uint32_t failures = atomic_load(&shm->in.ring->unmapped);
    VBL_EACH (each, struct passed, &shm->passed, node) {
        if (!shm->path.reuses_imports || each->failures != failures)
            break;
        if (each->region == region->id) {
            *found = each;
            return 0;
        }
    }
    struct passed *made = malloc(sizeof *made);
    if (made && vbl_shm_send_fd(shm, region->fd)) {
        *made = (struct passed){.region = region->id, .key = shm->fds_sent++, .failures = failures};
        vbl_list_append(shm->passed.next, &made->node);
        *found = made;
        return 0;
    }
    int number = errno;
    free(made);
    if (number == EAGAIN || (number == ETOOMANYREFS && shm->fds_sent)) {
        shm->retry.fire = retry_socket;
        vbl_alarm_in(shm->path.loop, &shm->retry, RETRY_SOCKET);
        return -EAGAIN;
    }
    if (number != EPIPE && number != ECONNRESET)
        vbl_log(shm->path.loop, VBL_LOG_WARNING,
                "a region's bytes will be copied: cannot pass it to the peer: %s",
                strerror(number));
    return -ENOMEM;
}

static int export(struct vbl_path *path, struct vbl_extent extent, int rights,
                  struct vbl_export **exported, struct vbl_remote *remote)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    bool maps = extent.region->fd >= 0;
    if (!path->same_user || (!maps && !(path->reuses_imports && (rights & VBL_REMOTE_READ))))
        return -ENOTSUP;
    struct vbl_export *made = calloc(1, sizeof *made);
    int code = !made ? -ENOMEM : maps ? pass(shm, extent.region, &made->passed) : 0;
    if (code) {
        free(made);
        return code;
    }
    made->is_counted = rights;
    made->is_copied = rights && maps;
    vbl_list_add(&shm->exports, &made->node);
    *exported = made;
    *remote = (struct vbl_remote){(uintptr_t)extent.bytes, VBL_SHM_UNMAPPED};
    if (maps) {
        made->passed->exports++;
        *remote = (struct vbl_remote){(uint64_t)(extent.bytes - extent.region->memory),
                                      made->passed->key};
    }
    return 0;
}

/* Stops the peer from starting a copy. Returns its count of copies, which is odd during one. */
static uint32_t block_copies(struct vbl_shm *shm)
{
    atomic_fetch_add(&shm->out.ring->closed, 1);
    return atomic_load(&shm->in.ring->copies);
}

static void leave_mapping(struct vbl_export *exported)
{
    if (exported->passed && !--exported->passed->exports) {
        vbl_list_unlink(&exported->passed->node);
        free(exported->passed);
    }
    exported->passed = NULL;
}

static void free_export(struct vbl_export *exported)
{
    leave_mapping(exported);
    vbl_list_remove(&exported->node);
    free(exported);
}

static bool unexport(struct vbl_path *path, struct vbl_export *exported)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (exported->is_counted)
        exported->copies = block_copies(shm);
    exported->is_counted = false;
    leave_mapping(exported);
    if (exported->is_copied && exported->copies % 2 &&
        exported->copies == atomic_load(&shm->in.ring->copies))
        return false;
    free_export(exported);
    return true;
}

static bool stop_all(struct vbl_path *path)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    bool copying = !vbl_list_empty(&shm->exports) && block_copies(shm) % 2, is_copied = false;
    VBL_EACH (exported, struct vbl_export, &shm->exports, node) {
        is_copied |= exported->is_copied;
        free_export(exported);
    }
    /* A peer that has hung up is not copying, whatever its count says. */
    return !copying || !is_copied || shm->hung_up;
}

/* ---- The peer ---- */

/* Returns why it cannot, or NULL. */
static const char *map(struct vbl_shm *shm, int memory, uint32_t key)
{
    size_t size = vbl_memfd_safe_size(memory);
    if (!size)
        return memory < 0 ? "this process is out of descriptors (raise ulimit -n)"
                          : "it has huge pages, or can shrink";
    if (shm->mapping_count == MAX_MAPPINGS || size > MAX_MAPPED - shm->mapped)
        return "a connection maps at most 4096 regions and 4 TiB";
    struct mapping *mapping = malloc(sizeof *mapping);
    void *bytes = mapping ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0) : NULL;
    if (!mapping || bytes == MAP_FAILED) {
        free(mapping);
        return strerror(errno);
    }
    madvise(bytes, size, MADV_DONTFORK);
    *mapping = (struct mapping){.key = key, .bytes = bytes, .size = size};
    vbl_list_append(shm->mappings.next, &mapping->node);
    shm->mapping_count++;
    shm->mapped += size;
    return NULL;
}

void vbl_shm_map(struct vbl_shm *shm, int memory)
{
    uint32_t key = shm->fds_received++;
    const char *why = shm->path.same_user ? map(shm, memory, key) : NULL;
    if (!why)
        return;
    atomic_store(&shm->out.ring->unmapped, ++shm->unmapped);
    /* The peer decides how often this happens, so it is logged ever less often. */
    if (!(shm->unmapped & (shm->unmapped - 1)))
        vbl_log(shm->path.loop, VBL_LOG_WARNING,
                "the bytes of a region of the peer's will be copied (%u so far): %s", shm->unmapped,
                why);
}

static struct mapping *find(struct vbl_shm *shm, uint32_t key)
{
    /* The descriptor was sent before the packet that names it. */
    for (unsigned i = 0; i < MAX_SOCKET_READS && (int32_t)(key - shm->fds_received) >= 0; i++)
        if (!vbl_shm_read_socket(shm))
            break;
    VBL_EACH (mapping, struct mapping, &shm->mappings, node)
        if (mapping->key == key)
            return mapping;
    return NULL;
}

static void unmap(struct vbl_shm *shm, struct mapping *mapping)
{
    munmap(mapping->bytes, mapping->size);
    shm->mapping_count--;
    shm->mapped -= mapping->size;
    vbl_list_remove(&mapping->node);
    free(mapping);
}

void vbl_shm_unmap_all(struct vbl_shm *shm)
{
    VBL_EACH (mapping, struct mapping, &shm->mappings, node)
        unmap(shm, mapping);
}

static enum vbl_reach import(struct vbl_path *path, struct vbl_remote *remote, uint64_t size)
{
    if (remote->key == VBL_SHM_UNMAPPED)
        return path->same_user ? VBL_EITHER_WAY : VBL_BY_PACKETS;
    struct mapping *mapping = find((struct vbl_shm *)path, remote->key);
    if (!mapping || remote->address > mapping->size || size > mapping->size - remote->address) {
        remote->key = VBL_SHM_UNMAPPED;
        return VBL_BY_PACKETS;
    }
    mapping->imports++;
    remote->address += (uintptr_t)mapping->bytes;
    return VBL_DIRECTLY;
}

static void forget(struct vbl_path *path, struct vbl_remote remote, int rights)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    struct mapping *mapping = remote.key == VBL_SHM_UNMAPPED ? NULL : find(shm, remote.key);
    if (mapping && !--mapping->imports)
        unmap(shm, mapping);
    shm->closed_seen += rights != 0;
}

static int transfer(struct vbl_path *path, const struct vbl_pieces *pieces, uint64_t cookie)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (pieces->at->remote.key == VBL_SHM_UNMAPPED) {
        if (!vbl_shm_peek(shm, pieces->at, pieces->count))
            return -ENOTSUP;
    } else {
        atomic_store(&shm->out.ring->copies, ++shm->copies);
        bool open = atomic_load(&shm->in.ring->closed) == shm->closed_seen;
        if (open)
            vbl_copy_pieces(pieces);
        atomic_store_explicit(&shm->out.ring->copies, ++shm->copies, memory_order_release);
        if (!open)
            return -EAGAIN; /* The packet that says which export has ended is on its way. */
    }
    path->completed = cookie;
    return (int)pieces->count;
}

static bool hang_up(struct vbl_path *path)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    shutdown(shm->io.fd, SHUT_WR);
    for (unsigned i = 0; i < MAX_SOCKET_READS && vbl_shm_read_socket(shm); i++)
        ;
    /* A child of the peer's may have its socket, but not its mappings. */
    return shm->hung_up || (shm->peer_pid && vbl_process_has_ended(shm->peer_pid));
}

const struct vbl_direct_ops vbl_shm_direct_ops = {.export = export,
                                                  .unexport = unexport,
                                                  .transfer = transfer,
                                                  .stop_all = stop_all,
                                                  .import = import,
                                                  .forget = forget,
                                                  .hang_up = hang_up};
