/* A region that the library allocated can be mapped into a peer of the same user, which then copies
 * by itself. Each export's descriptor goes over the socket, and its key is its sequence number.
 *
 * Ending an export needs no help from the peer's loop. The owner increments `closed` and waits
 * until `copies` shows that no copy is in progress. The peer increments `copies` first, and then
 * compares `closed` with the ended exports that it knows of. So one of the two sees the other. */
#include <stdlib.h>
#include <sys/mman.h>

#include "path/shm/shm.h"

#define MAX_MAPPINGS 256U
#define MAX_MAPPED ((size_t)1 << 38) /* This limits the address space, in bytes. */

struct vbl_export {
    struct vbl_list node;
    bool closing;
    uint32_t copies; /* This was the peer's count when the export began to close. */
};

struct mapping {
    struct vbl_list node;
    uint32_t key;
    uint8_t *bytes;
    size_t size;
};

/* ---- The owner ---- */

static int export(struct vbl_path *path, struct vbl_range range, int rights,
                  struct vbl_export **exported, struct vbl_remote *remote)
{
    (void)rights;
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (range.region->fd < 0 || !path->same_user)
        return -ENOTSUP;
    struct vbl_export *made = calloc(1, sizeof *made);
    if (!made || !vbl_shm_send_fd(shm, range.region->fd)) {
        free(made);
        return -ENOMEM;
    }
    vbl_list_add(&shm->exports, &made->node);
    *remote = (struct vbl_remote){(uint64_t)(range.bytes - range.region->memory), shm->fds_sent++};
    *exported = made;
    return 0;
}

/* Stops the peer from starting a copy. Returns its count of copies, which is odd during one. */
static uint32_t block_copies(struct vbl_shm *shm)
{
    atomic_fetch_add(&shm->out.ring->closed, 1);
    return atomic_load(&shm->in.ring->copies);
}

static void free_export(struct vbl_export *exported)
{
    vbl_list_remove(&exported->node);
    free(exported);
}

static bool unexport(struct vbl_path *path, struct vbl_export *exported)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    if (!exported->closing)
        exported->copies = block_copies(shm);
    exported->closing = true;
    if (exported->copies % 2 && exported->copies == atomic_load(&shm->in.ring->copies))
        return false;
    free_export(exported);
    return true;
}

/* ---- The peer ---- */

void vbl_shm_map(struct vbl_shm *shm, int memory)
{
    uint32_t key = shm->fds_received++;
    size_t size = shm->path.same_user ? vbl_shm_safe_size(memory) : 0;
    if (!size || shm->mapping_count == MAX_MAPPINGS || size > MAX_MAPPED - shm->mapped)
        return;
    struct mapping *mapping = malloc(sizeof *mapping);
    void *bytes = mapping ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0) : NULL;
    if (!mapping || bytes == MAP_FAILED) {
        free(mapping);
        return;
    }
    madvise(bytes, size, MADV_DONTFORK);
    *mapping = (struct mapping){.key = key, .bytes = bytes, .size = size};
    vbl_list_add(&shm->mappings, &mapping->node);
    shm->mapping_count++;
    shm->mapped += size;
}

static struct mapping *find(struct vbl_shm *shm, uint32_t key)
{
    /* The descriptor was sent before the packet that names it. */
    for (unsigned i = 0; i < MAX_MAPPINGS && (int32_t)(key - shm->fds_received) >= 0; i++)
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

static ssize_t transfer(struct vbl_path *path, bool reads, struct vbl_range range,
                        struct vbl_remote remote, uint64_t cookie)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    const struct mapping *mapping = find(shm, remote.key);
    if (!mapping || remote.address > mapping->size || range.size > mapping->size - remote.address)
        return -ENOTSUP;
    /* It copies in steps, so that an export that is closing waits only briefly. */
    size_t size = VBL_MIN(range.size, VBL_MIB);
    uint8_t *theirs = mapping->bytes + remote.address;
    atomic_store(&shm->out.ring->copies, ++shm->copies);
    bool open = atomic_load(&shm->in.ring->closed) == shm->closed_seen;
    if (open)
        memcpy(reads ? range.bytes : theirs, reads ? theirs : range.bytes, size);
    atomic_store_explicit(&shm->out.ring->copies, ++shm->copies, memory_order_release);
    if (!open)
        return -ESTALE;
    path->completed = cookie;
    return (ssize_t)size;
}

static void forget(struct vbl_path *path, struct vbl_remote remote)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    struct mapping *mapping = find(shm, remote.key);
    if (mapping)
        unmap(shm, mapping);
    shm->closed_seen++;
}

static bool stop_all(struct vbl_path *path)
{
    struct vbl_shm *shm = (struct vbl_shm *)path;
    /* A peer that has hung up is not copying, whatever its count says. */
    bool quiet = vbl_list_empty(&shm->exports) || block_copies(shm) % 2 == 0 ||
                 path->error.code == -ECONNRESET;
    VBL_EACH (exported, struct vbl_export, &shm->exports, node)
        free_export(exported);
    VBL_EACH (mapping, struct mapping, &shm->mappings, node)
        unmap(shm, mapping);
    return quiet;
}

const struct vbl_direct_ops vbl_shm_direct_ops = {.export = export,
                                                  .unexport = unexport,
                                                  .transfer = transfer,
                                                  .stop_all = stop_all,
                                                  .forget = forget};
