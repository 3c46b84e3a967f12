#include "run/preload/process.h"

#include <elf.h>
#include <link.h>
#include <sys/auxv.h>

#include "run/preload/parcel.h"
#include "run/preload/ps.h"
#include "run/preload/watch.h"

/* AddressSanitizer would refuse to run after another library. */
EXPORT const char *sanitizer_options(void) __asm__("__asan_default_options");
const char *sanitizer_options(void)
{
    return "verify_asan_link_order=0";
}

/* Go makes its own system calls, also in a program that has libc. */
static int find_go_note(struct dl_phdr_info *program, size_t size, void *found)
{
    (void)size;
    for (const ElfW(Phdr) *part = program->dlpi_phdr;
         part != program->dlpi_phdr + program->dlpi_phnum; part++)
        if (part->p_type == PT_NOTE &&
            memmem((void *)(program->dlpi_addr + part->p_vaddr), part->p_memsz, "\4\0\0\0Go\0", 8))
            *(bool *)found = true;
    return 1;
}

static void in_parent(void)
{
    process_after_fork(false);
}

static void in_child(void)
{
    process_after_fork(true);
}

__attribute__((constructor)) static void start(void)
{
    bool is_go = false;
    enter();
    libc_find_all();
    family_start();
    settings_read();
    pthread_atfork(family_before_fork, in_parent, in_child);
    dl_iterate_phdr(find_go_note, &is_go);
    if (is_go)
        report_say(-1, "this is a Go program, whose connections stay on TCP");
    else
        parcels_open_all();
    relay_greet(true);
    leave();
}

void process_after_fork(bool in_child)
{
    guard.error = errno; /* It is fork's, and leaving would put back an earlier one. */
    if (in_child && !is_filtered)
        relay_greet(false);
    family_after_fork(in_child);
}

static void end_sock(struct sock *sock)
{
    family_leave(sock);
    sock->family = NULL;
    sock->barred = true;
    sock->next_call = UINT64_MAX;
    /* Waiting for a relay would hold up the exit, which the relay notices by itself. */
    if (!sock->link.relayed)
        sock_demote(sock, sock->tally.why);
    unread_abandon(sock);
    report_add(sock->fd, &sock->tally);
}

__attribute__((destructor)) void process_end(void)
{
    static _Atomic bool has_ended;
    if (inside() || is_filtered || in_vfork_child() || atomic_exchange(&has_ended, true))
        return;
    enter();
    sock_each(end_sock);
    report_write(true);
    leave();
}

static void leave_for_exec(struct sock *sock)
{
    if (sock->link.lanes || sock->meeting.step)
        sock_demote(sock, WHY_FORK);
    if (!sock->swapped.by)
        unread_abandon(sock);
    /* Were it alone and left, nobody would be counted, as when another has promoted it. */
    if (!family_is_alone(sock))
        family_leave(sock);
    report_add(sock->fd, &sock->tally);
}

bool process_before_exec(void)
{
    if (inside() || in_vfork_child())
        return false;
    bool has_parcels = parcels_swap_in();
    enter();
    sock_each(leave_for_exec);
    report_write(false);
    leave();
    return has_parcels;
}

void process_after_failed_exec(void)
{
    if (inside() || in_vfork_child())
        return;
    parcels_swap_back();
    sock_each(family_rejoin);
}

static bool needs_us(int fd)
{
    struct sock *sock = sock_lock(fd);
    if (!sock)
        return false;
    bool needs = sock->active;
    for (const struct watch *watch = sock->watches; watch; watch = watch->next)
        needs |= watch->is_tagged;
    sock_unlock(sock);
    return needs;
}

/* A filter may kill the program for a call of ours. Only sockets with unread bytes need any. */
void process_before_filter(void)
{
    if (inside() || is_filtered || in_vfork_child())
        return;
    meet_never(WHY_SECCOMP);
    for (int fd = 0; fd < table_end; fd++)
        if (!needs_us(fd))
            fd_forget(fd, false);
    for (int fd = 0; fd < table_end; fd++) {
        const struct epoll *epoll = table_get(fd, TABLE_EPOLL);
        if (epoll && !epoll->watch_count && !epoll->sleepers)
            epoll_forget(fd);
    }
    enter();
    report_write(true);
    report_release();
    ps_release();
    leave();
    is_filtered = true;
}

static void give_back(struct sock *sock)
{
    if (sock->meeting.socket.fd || sock->link.bell.fd) {
        meet_later(sock);
        sock_demote(sock, WHY_RESOURCES);
    }
    own_close(&sock->unread.file);
    ps_remove(sock);
}

bool process_gives_back(void)
{
    if (errno != EMFILE || inside() || !own_count || in_vfork_child())
        return false;
    unsigned before = own_count;
    sock_each(give_back);
    epoll_release_kicks();
    ps_release();
    report_release();
    return own_count < before;
}
