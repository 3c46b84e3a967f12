/* What a process can find out about its host, and about the others on it. */
#include <linux/mempolicy.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <sys/uio.h>

#include "rdma.h"

struct pidfd {
    struct file file;
    const struct process *process;
};

const char *proc_text(const char *name)
{
    static char boot[40];
    snprintf(boot, sizeof boot, "%036d\n", self->host);
    if (!strcmp(name, "/proc/sys/kernel/random/boot_id"))
        return boot;
    if (!strcmp(name, "/proc/sys/kernel/overflowuid"))
        return "65534\n";
    if (!strcmp(name, "/proc/self/uid_map"))
        return "0 0 4294967295\n";
    return strcmp(name, "/proc/self/ns/pid") != 0 ? sysfs_text(name) : "";
}

static const struct process *find(pid_t pid)
{
    const struct process *each = processes;
    while (each && (each->pid != pid || each->host != self->host))
        each = each->next;
    return each;
}

pid_t sim_getpid(void)
{
    return self->pid;
}

int sim_kill(pid_t pid, int signal)
{
    REQUIRE(!signal, "the library sends a signal");
    return find(pid) ? 0 : refuse(ESRCH);
}

/* All processes have one address space here. */
ssize_t sim_process_vm_readv(pid_t pid, const struct iovec *to, size_t count,
                             const struct iovec *from, size_t from_count)
{
    const struct process *other = find(pid);
    size_t total = 0;
    REQUIRE(count == from_count, "lists of different lengths are not simulated");
    if (FAILS(EPERM))
        return -1;
    if (!other || other->ended)
        return refuse(ESRCH);
    for (size_t i = 0; i < count; total += to[i++].iov_len) {
#ifdef SANITIZED
        /* Its owner may have revoked and freed it since the caller looked. */
        if (__asan_region_is_poisoned(from[i].iov_base, from[i].iov_len))
            return refuse(EFAULT);
#endif
        memmove(to[i].iov_base, from[i].iov_base, to[i].iov_len);
    }
    NOTE("access: another process's memory is read");
    return (ssize_t)total;
}

static uint32_t poll_pidfd(struct file *file)
{
    return ((struct pidfd *)file)->process->ended ? EPOLLIN : 0;
}

static long sim_pidfd_open(pid_t pid)
{
    static const struct file_kind kind = {.name = "pidfd", .poll = poll_pidfd};
    const struct process *process = find(pid);
    if (FAILS(EMFILE))
        return -1;
    /* Its parent may have waited for it, or not. */
    if (!process || (process->ended && one_in(2)))
        return refuse(ESRCH);
    struct pidfd *pidfd = NEW(struct pidfd);
    pidfd->process = process;
    return file_install(&pidfd->file, &kind, false);
}

static long bind_memory(va_list arguments)
{
    const void *start = va_arg(arguments, void *);
    rdma_check_unregistered(start, va_arg(arguments, size_t)); /* Pinned pages do not move. */
    REQUIRE(va_arg(arguments, int) == MPOL_PREFERRED, "a full node would fail an allocation");
    unsigned long nodes = *va_arg(arguments, unsigned long *);
    REQUIRE(nodes == 1 || nodes == 2, "there are no nodes %#lx", nodes);
    memory_set_node(start, (int)nodes - 1);
    return 0;
}

long sim_syscall(long number, ...)
{
    va_list arguments;
    va_start(arguments, number);
    long result = 0;
    if (number == SYS_pidfd_open)
        result = sim_pidfd_open(va_arg(arguments, pid_t));
    else if (number == SYS_mbind)
        result = bind_memory(arguments);
    else if (number == SYS_get_mempolicy)
        *va_arg(arguments, int *) = self->has_memory_policy ? MPOL_BIND : MPOL_DEFAULT;
    else
        fail("system call %ld is not simulated", number);
    va_end(arguments);
    return result;
}
