/* The library's heap and mappings, accounted to the process that made them. */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "rdma.h"
#include "socket.h"

#define PAGE ((size_t)4096)
/* Filling more than this with junk would be most of a run's time. */
#define JUNK_MOST (8 * KIB)

struct allocation {
    struct allocation *next, **holder;
    struct process *process;
    size_t size;
};

struct mapping {
    struct mapping *next;
    uint8_t *start, *end;
    bool shared;
    int node;
};

struct memfd {
    struct file file;
    uint8_t *pages;
    size_t size;
    int seals;
};

static void *allocate(size_t size)
{
    struct allocation *made = malloc(sizeof *made + size);
    REQUIRE(made, "cannot allocate %zu bytes", size);
    *made = (struct allocation){self->allocations, &self->allocations, self, size};
    if (made->next)
        made->next->holder = &made->next;
    self->allocations = made;
    self->heap += size;
    REQUIRE(self->heap <= self->heap_limit,
            "the heap has grown to %zu bytes, past its bound of %zu", self->heap, self->heap_limit);
    return memset(made + 1, JUNK, LEAST(size, JUNK_MOST));
}

static void release(struct allocation *gone)
{
    *gone->holder = gone->next;
    if (gone->next)
        gone->next->holder = gone->holder;
    gone->process->heap -= gone->size;
    explicit_bzero(gone, sizeof *gone);
    free(gone);
}

void *sim_malloc(size_t size)
{
    return FAILS(ENOMEM) ? NULL : allocate(size);
}

void *sim_calloc(size_t count, size_t size)
{
    return FAILS(ENOMEM) ? NULL : memset(allocate(count * size), 0, count * size);
}

char *sim_strdup(const char *text)
{
    return FAILS(ENOMEM) ? NULL : memcpy(allocate(strlen(text) + 1), text, strlen(text) + 1);
}

void sim_free(void *bytes)
{
    if (!bytes)
        return;
    struct allocation *gone = (struct allocation *)bytes - 1;
    REQUIRE(gone->process == self, "memory is freed twice, or was never allocated");
    rdma_check_unregistered(bytes, gone->size);
    check_wiped(bytes, LEAST(gone->size, JUNK_MOST));
    memset(bytes, JUNK, LEAST(gone->size, JUNK_MOST));
    release(gone);
}

void *sim_realloc(void *old, size_t size)
{
    if (FAILS(ENOMEM))
        return NULL;
    void *bytes = allocate(size);
    if (old)
        memcpy(bytes, old, LEAST(size, ((struct allocation *)old)[-1].size));
    sim_free(old);
    return bytes;
}

static uint8_t *take_pages(size_t size)
{
    uint8_t *bytes = run_bytes(size + PAGE);
    return bytes + -(uintptr_t)bytes % PAGE;
}

static void add_mapping(uint8_t *start, uint8_t *end, bool shared)
{
    struct mapping *mapping = NEW(struct mapping);
    *mapping = (struct mapping){self->mappings, start, end, shared, -1};
    if (start < end)
        self->mappings = mapping;
}

static const struct file_kind memfd_kind = {.name = "memfd"};

static struct memfd *memfd_of(int fd)
{
    return (struct memfd *)file_get(fd, &memfd_kind);
}

/* Every process sees a memfd at one address. Large anonymous mappings are not cleared: they are
 * pools, of which a run touches little. */
void *sim_mmap(void *wish, size_t size, int rights, int flags, int fd)
{
    (void)wish, (void)rights;
    if (FAILS(ENOMEM))
        return MAP_FAILED;
    errno = EAGAIN;
    if ((flags & MAP_LOCKED) && size > self->pin_limit && !self->ignores_pin_limit)
        return MAP_FAILED;
    bool shared = !(flags & MAP_ANONYMOUS);
    REQUIRE(!shared || size <= memfd_of(fd)->size, "a mapping is longer than its file");
    uint8_t *start = shared ? memfd_of(fd)->pages : take_pages(size);
    if (!shared && size < 128 * KIB)
        memset(start, 0, size);
    add_mapping(start, start + size, shared);
    return start;
}

int sim_munmap(uint8_t *start, size_t size)
{
    struct mapping **link = &self->mappings;
    while (*link && (start < (*link)->start || start + size > (*link)->end))
        link = &(*link)->next;
    struct mapping *mapping = *link;
    REQUIRE(mapping, "munmap of memory that is not mapped");
    rdma_check_unregistered(start, size);
    *link = mapping->next;
    add_mapping(mapping->start, start, mapping->shared);
    add_mapping(start + size, mapping->end, mapping->shared);
    if (!mapping->shared)
        ASAN_POISON_MEMORY_REGION(start, size);
    return 0;
}

int sim_madvise(void *start, size_t size, int advice)
{
    if (advice == MADV_REMOVE) {
        COUNT("memory: a ring's pages are given back");
        memset(start, 0, size);
    }
    return 0;
}

static struct mapping *mapping_at(const uint8_t *address)
{
    struct mapping *each = self->mappings;
    while (each && (address < each->start || address >= each->end))
        each = each->next;
    return each;
}

int memory_node(const void *address)
{
    return mapping_at(address) ? mapping_at(address)->node : -1;
}

void memory_set_node(const void *address, int node)
{
    REQUIRE(mapping_at(address), "mbind of memory that is not mapped");
    mapping_at(address)->node = node;
}

size_t memory_mapped(const struct process *process)
{
    size_t total = 0;
    for (const struct mapping *each = process->mappings; each; each = each->next)
        total += (size_t)(each->end - each->start);
    return total;
}

void memory_release(struct process *process)
{
    REQUIRE(process->killed || !process->allocations, "%s leaks %zu bytes, %zu of them at once",
            process->name, process->heap, process->allocations->size);
    REQUIRE(process->killed || !process->mappings, "%s leaks a mapping", process->name);
    for (struct allocation *each = process->allocations, *next; each; each = next) {
        next = each->next;
        release(each);
    }
}

int sim_getrlimit(int resource, struct rlimit *limit)
{
    REQUIRE(resource == RLIMIT_MEMLOCK || resource == RLIMIT_NOFILE || resource == RLIMIT_FSIZE,
            "limit %d is not simulated", resource);
    limit->rlim_cur = limit->rlim_max = resource == RLIMIT_NOFILE  ? 65536
                                        : resource == RLIMIT_FSIZE ? RLIM_INFINITY
                                                                   : self->pin_limit;
    return 0;
}

int sim_memfd_create(void)
{
    return FAILS(EMFILE) ? -1 : file_install(&NEW(struct memfd)->file, &memfd_kind, false);
}

int memfd_receive(const struct file *sent)
{
    struct memfd *copy = NEW(struct memfd);
    REQUIRE(sent->kind == &memfd_kind, "only a memfd can be passed");
    *copy = *(const struct memfd *)sent;
    return file_install(&copy->file, &memfd_kind, false);
}

int sim_ftruncate(int fd, off_t size)
{
    if (FAILS(ENOSPC))
        return -1;
    memfd_of(fd)->size = (size_t)size;
    memfd_of(fd)->pages = memset(take_pages((size_t)size), 0, (size_t)size);
    return 0;
}

int sim_fcntl(int fd, int command, int value)
{
    if (command == F_GETFL)
        return file_get(fd, NULL)->nonblocking ? O_NONBLOCK : 0;
    if (command == F_SETFL) {
        file_get(fd, NULL)->nonblocking = value & O_NONBLOCK;
        return 0;
    }
    if (FAILS(EINVAL))
        return -1;
    if (command == F_GET_SEALS)
        return memfd_of(fd)->seals;
    if (command == F_DUPFD_CLOEXEC)
        return file_get(fd, NULL)->kind == &memfd_kind ? memfd_receive(file_get(fd, NULL))
                                                       : refuse(EMFILE);
    REQUIRE(command == F_ADD_SEALS, "fcntl %d is not simulated", command);
    memfd_of(fd)->seals |= value;
    return 0;
}

int sim_fstat(int fd, struct stat *status)
{
    *status = (struct stat){.st_mode = S_IFREG | 0600,
                            .st_uid = self->user,
                            .st_blksize = 1,
                            .st_size = is_inode(fd) ? 0 : (off_t)memfd_of(fd)->size};
    return FAILS(ENOMEM) ? -1 : 0;
}

int sim_fstatfs(int fd, struct statfs *status)
{
    *status = (struct statfs){.f_type = memfd_of(fd) ? TMPFS_MAGIC : 0};
    return FAILS(ENOMEM) ? -1 : 0;
}
