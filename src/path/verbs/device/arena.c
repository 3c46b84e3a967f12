/* Arenas have pinned blocks for the replay log, so that a device sends long messages straight from
 * there. They are the loop's and not a nic's, because a log outlives its path and its device. */
#include <sys/mman.h>

#include "path/verbs/device/nic.h"

#define ARENA_SIZE (2 * VBL_MIB)
#define MAX_ARENAS 16U
#define STRIDE ((sizeof(struct vbl_block) + VBL_BLOCK_SIZE + 63) / 64 * 64)

static void free_arena(struct vbl_rdma *rdma, struct vbl_arena *arena)
{
    vbl_region_unpin(&arena->region);
    munmap(arena->region.memory, ARENA_SIZE);
    vbl_list_unlink(&arena->region.node);
    rdma->arena_count--;
    rdma->loop->counters.pinned_bytes -= ARENA_SIZE;
    vbl_memlock_remove(ARENA_SIZE);
    free(arena);
}

static void trim(struct vbl_alarm *alarm)
{
    struct vbl_rdma *rdma = CONTAINER_OF(alarm, struct vbl_rdma, arena_trim);
    VBL_EACH (arena, struct vbl_arena, &rdma->arenas, region.node) {
        if (arena->region.users || arena->used_lately)
            arena->used_lately = false;
        else
            free_arena(rdma, arena);
    }
    rdma->arena_refused = false;
    if (rdma->arena_count)
        vbl_alarm_in(rdma->loop, alarm, VBL_TRIM_EVERY);
}

/* An arena only saves a copy, so it leaves most of what may be pinned to connections. */
static struct vbl_arena *add_arena(struct vbl_nic *nic, struct vbl_rdma *rdma)
{
    struct vbl_loop *loop = rdma->loop;
    if (rdma->arena_count == MAX_ARENAS || rdma->arena_refused ||
        loop->counters.pinned_bytes + ARENA_SIZE > vbl_pool_allowance(&nic->pool) / 4 ||
        !vbl_memlock_can_spare(ARENA_SIZE))
        return NULL;
    struct vbl_arena *arena = malloc(sizeof *arena);
    uint8_t *bytes = arena ? vbl_map_for_device(nic->user.device, ARENA_SIZE) : NULL;
    if (!bytes) {
        free(arena);
        return NULL;
    }
    *arena = (struct vbl_arena){.region = {.memory = bytes, .size = ARENA_SIZE, .fd = -1},
                                .device = nic->user.device};
    pthread_mutex_init(&arena->region.lock, NULL);
    vbl_list_append(&rdma->arenas, &arena->region.node);
    rdma->arena_count++;
    loop->counters.pinned_bytes += ARENA_SIZE;
    vbl_memlock_add(ARENA_SIZE);
    rdma->arena_trim.fire = trim;
    if (!rdma->arena_trim.at)
        vbl_alarm_in(loop, &rdma->arena_trim, VBL_TRIM_EVERY);
    struct vbl_error unused;
    if ((rdma->arena_refused = !vbl_pin(nic, &arena->region, false, &unused))) {
        free_arena(rdma, arena);
        return NULL;
    }
    for (size_t i = ARENA_SIZE / STRIDE; i--;) {
        struct vbl_block *block = (struct vbl_block *)(bytes + i * STRIDE);
        *block =
            (struct vbl_block){.next = arena->free, .capacity = VBL_BLOCK_SIZE, .arena = arena};
        arena->free = block;
    }
    return arena;
}

/* It takes from the oldest arena that has one, so that the newer ones fall out of use. */
struct vbl_block *vbl_nic_take_block(struct vbl_nic *nic)
{
    struct vbl_rdma *rdma = (struct vbl_rdma *)nic->loop->verbs;
    VBL_EACH (arena, struct vbl_arena, &rdma->arenas, region.node)
        if (arena->free && arena->device == nic->user.device)
            return vbl_arena_take(arena);
    struct vbl_arena *arena = add_arena(nic, rdma);
    return arena ? vbl_arena_take(arena) : NULL;
}

void vbl_rdma_free_arenas(struct vbl_rdma *rdma)
{
    VBL_EACH (arena, struct vbl_arena, &rdma->arenas, region.node)
        free_arena(rdma, arena);
}
