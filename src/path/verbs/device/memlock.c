#include "path/verbs/device/memlock.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "base/units.h"

/* Some 100 connections on mlx5 fit in this, which is two thirds of the usual limit. */
#define NEWCOMERS (11 * VBL_MIB / 2)
#define LEAST_RING (4 * VBL_KIB)

static atomic_size_t last_limit, pinned;

static void forget(void)
{
    atomic_store(&pinned, 0);
}

VBL_GLOBAL(accounts, forget);

/* It asks the kernel, because CAP_IPC_LOCK counts only outside a user namespace. */
static bool can_lock(size_t size)
{
    void *memory = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return memory != MAP_FAILED && !munmap(memory, size);
}

size_t vbl_memlock_read_limit(void)
{
    int before = errno;
    struct rlimit given;
    size_t limit = getrlimit(RLIMIT_MEMLOCK, &given) ? SIZE_MAX : VBL_MIN(given.rlim_cur, SIZE_MAX);
    if (limit != SIZE_MAX && can_lock(limit + 1))
        limit = SIZE_MAX;
    atomic_store(&last_limit, limit);
    errno = before;
    return limit;
}

size_t vbl_memlock_limit(void)
{
    return atomic_load(&last_limit);
}

void vbl_memlock_add(size_t size)
{
    atomic_fetch_add(&pinned, size);
}

void vbl_memlock_remove(size_t size)
{
    atomic_fetch_sub(&pinned, size);
}

bool vbl_memlock_can_spare(size_t size)
{
    size_t limit = vbl_memlock_limit();
    size_t reserve = VBL_MAX(limit / 4, VBL_MIN(limit / 3 * 2, NEWCOMERS));
    return atomic_load(&pinned) + size <= limit - reserve;
}

bool vbl_memlock_is_short(void)
{
    return atomic_load(&pinned) > vbl_memlock_limit() / 2;
}

static size_t ring(const struct vbl_device *device, size_t size)
{
    return device->driver.soft || !size ? 0 : vbl_power_of_two(VBL_MAX(size, LEAST_RING));
}

size_t vbl_cq_pins(const struct vbl_device *device, unsigned entries)
{
    return ring(device, 64 * ((size_t)entries + 1));
}

size_t vbl_srq_pins(const struct vbl_device *device, unsigned entries)
{
    return ring(device, 32 * (2 * (size_t)entries + 1));
}

size_t vbl_qp_pins(const struct vbl_device *device, const struct ibv_qp_cap *cap)
{
    size_t slot = (196 + (size_t)cap->max_inline_data + 63) / 64 * 64;
    return ring(device, cap->max_send_wr * slot) + ring(device, (size_t)16 * cap->max_recv_wr);
}

int vbl_cannot_pin(const char *device, size_t size, struct vbl_error *error)
{
    size_t limit = vbl_memlock_read_limit();
    if ((errno != ENOMEM && errno != EPERM) || limit == SIZE_MAX)
        return vbl_error_errno(error, "pin %s on %s", vbl_size_text(size).text, device);
    return vbl_error_set(error, -ENOMEM,
                         "cannot pin %s on %s: the locked-memory limit is %s (raise it with "
                         "ulimit -l)",
                         vbl_size_text(size).text, device, vbl_size_text(limit).text);
}

int vbl_cannot_create(struct vbl_error *error, const char *what, const char *device)
{
    size_t limit = vbl_memlock_read_limit();
    /* The rdma cgroup says EAGAIN. */
    if (errno == EAGAIN || (errno == ENOMEM && limit == SIZE_MAX))
        return vbl_error_set(error, -ENOMEM,
                             "cannot create %s on %s: the device has no more (close some "
                             "connections, or raise its limit or the rdma cgroup's)",
                             what, device);
    if (errno != ENOMEM)
        return vbl_error_errno(error, "create %s on %s", what, device);
    return vbl_error_set(error, -ENOMEM,
                         "cannot create %s on %s: the device has no more, or the locked-memory "
                         "limit of %s is used up (raise it with ulimit -l)",
                         what, device, vbl_size_text(limit).text);
}
