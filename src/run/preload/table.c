#include "run/preload/table.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <unistd.h>

#include "base/system.h"

_Atomic uintptr_t table[TABLE_SIZE];
_Atomic int table_end;
_Atomic unsigned own_count;

void table_set(int fd, enum table_kind kind, void *object)
{
    for (int end = table_end; end <= fd && !atomic_compare_exchange_weak(&table_end, &end, fd + 1);)
        ;
    atomic_store_explicit(&table[fd], object ? (uintptr_t)object + kind : 0, memory_order_release);
}

int table_twin(int fd)
{
    for (int other = 0; other < table_end; other++)
        if (other != fd && table_entry(other) == table_entry(fd))
            return other;
    return -1;
}

int table_limit(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) ? 0 : (int)VBL_MIN(limit.rlim_cur, TABLE_SIZE);
}

/* Higher numbers would make the kernel's table, and so each fork and select, larger. */
static int copy_high(int fd)
{
    int top = VBL_MIN(table_limit(), FD_SETSIZE);
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, top - top / 6);
    if (copy < 0)
        copy = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    return copy > STDERR_FILENO && copy < TABLE_SIZE ? copy : vbl_close_failed(copy, 0);
}

bool own_adopt(struct own *own, int fd, pthread_mutex_t *lock)
{
    if (fd < 0)
        return false;
    *own = (struct own){copy_high(fd), lock};
    close(fd);
    if (own->fd)
        table_set(own->fd, TABLE_OWN, own);
    own_count += own->fd != 0;
    return own->fd;
}

void own_close(struct own *own)
{
    if (!own->fd)
        return;
    table_set(own->fd, TABLE_OWN, NULL);
    close(own->fd);
    own->fd = 0;
    own_count--;
}

void own_vacate(int fd, bool moves)
{
    struct own *own = table_get(fd, TABLE_OWN);
    pthread_mutex_t *mutex = own ? own->lock : NULL;
    if (!mutex)
        return;
    lock(mutex);
    if (own->fd == fd) {
        table_set(fd, TABLE_OWN, NULL);
        own_count--;
        own->fd = 0;
        if (moves)
            own_adopt(own, fd, mutex);
    }
    unlock(mutex);
}
