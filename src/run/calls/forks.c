/* The ways to make and end a process that pthread_atfork and a destructor do not see. */
#include "run/calls/calls.h"

#include <sched.h>
#include <stdlib.h>

#include "run/preload/parcel.h"

EXPORT pid_t _Fork(void) /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
{
    return fork_without_handlers();
}

pid_t fork_without_handlers(void)
{
    if (!REAL(_Fork))
        return fork();
    family_before_fork();
    pid_t pid = REAL(_Fork)();
    process_after_fork(!pid);
    return pid;
}

/* The child of a vfork shares our memory but not our descriptors, and could keep neither right. So
 * a process that has connections forks instead. */
__attribute__((used)) static pid_t (*choose_vfork(void))(void)
{
    for (int fd = 0; fd < table_end; fd++)
        if (table_get(fd, TABLE_SOCKET))
            return fork_without_handlers;
    return REAL(vfork);
}

/* libc's vfork must be jumped to, as its child returns from the caller's frame. */
#ifdef __x86_64__
__asm__(".text\n.globl vfork\n.type vfork, @function\n"
        "vfork: endbr64; push %rax; call choose_vfork; pop %rcx; jmp *%rax\n");
#elif defined __aarch64__
__asm__(".text\n.globl vfork\n.type vfork, %function\n"
        "vfork: hint 34; stp x29, x30, [sp, -16]!; bl choose_vfork; ldp x29, x30, [sp], 16\n"
        "mov x16, x0; br x16\n");
#else
EXPORT pid_t vfork(void)
{
    return fork_without_handlers();
}
#endif

struct start {
    int (*function)(void *);
    void *argument;
};

static int start_child(void *context)
{
    const struct start *start = context;
    process_after_fork(true);
    return start->function(start->argument);
}

static void give_away(struct sock *sock)
{
    sock->is_spawned = true;
}

EXPORT int clone(int (*fn)(void *), void *child_stack, int flags, void *arg, ...)
{
    va_list values;
    va_start(values, arg);
    void *parent_id = va_arg(values, void *), *storage = va_arg(values, void *),
         *child_id = va_arg(values, void *);
    va_end(values);
    if ((flags & CLONE_VM) || !fn) {
        /* Such a child is as posix_spawn's, and may take any socket into another program. */
        bool spawns = !(flags & (CLONE_THREAD | CLONE_FILES));
        if (spawns)
            sock_each(give_away);
        bool has_parcels = spawns && parcels_swap_in();
        int pid = REAL(clone)(fn, child_stack, flags, arg, parent_id, storage, child_id);
        if (has_parcels)
            parcels_swap_back();
        return pid;
    }
    family_before_fork();
    int pid = REAL(clone)(start_child, child_stack, flags, &(struct start){fn, arg}, parent_id,
                          storage, child_id);
    process_after_fork(false);
    return pid;
}

EXPORT void _exit(int status)
{
    process_end();
    REAL(_exit)(status);
    __builtin_unreachable();
}
ALIAS(_Exit, _exit);
