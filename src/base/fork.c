#include "base/fork.h"

#include <stdatomic.h>
#include <unistd.h>
#include <verbline/verbline.h>

#define MAX_FDS (1U << 20) /* This is the kernel's usual limit. */

unsigned vbl_fork_depth;
static struct vbl_global *globals;
/* The pages of these bit sets cost nothing until they are used. */
static _Atomic uint64_t owned[MAX_FDS / 64];
static uint64_t inherited[MAX_FDS / 64];
static atomic_uint words_used;

void vbl_own(int fd)
{
    unsigned word = (unsigned)fd / 64, used = atomic_load(&words_used);
    if ((unsigned)fd >= MAX_FDS)
        return;
    while (used <= word && !atomic_compare_exchange_weak(&words_used, &used, word + 1))
        ;
    atomic_fetch_or(&owned[word], (uint64_t)1 << fd % 64);
}

void vbl_disown(int fd)
{
    if ((unsigned)fd < MAX_FDS)
        atomic_fetch_and(&owned[fd / 64], ~((uint64_t)1 << fd % 64));
}

bool vbl_owns(int fd)
{
    return (unsigned)fd < MAX_FDS && (atomic_load(&owned[fd / 64]) >> fd % 64 & 1);
}

void vbl_drop_inherited(void)
{
    for (unsigned word = 0; word < atomic_load(&words_used); word++) {
        for (uint64_t bits = inherited[word] & ~atomic_load(&owned[word]); bits; bits &= bits - 1)
            close((int)word * 64 + __builtin_ctzll(bits));
        inherited[word] = 0;
    }
}

static void lock_all(void)
{
    for (struct vbl_global *each = globals; each; each = each->next)
        pthread_mutex_lock(&each->lock);
}

static void unlock_all(void)
{
    for (struct vbl_global *each = globals; each; each = each->next)
        pthread_mutex_unlock(&each->lock);
}

static void reset_in_child(void)
{
    vbl_fork_depth++;
    for (unsigned word = 0; word < atomic_load(&words_used); word++)
        inherited[word] |= atomic_exchange(&owned[word], 0);
    for (struct vbl_global *each = globals; each; each = each->next)
        each->forget();
    unlock_all();
}

void vbl_global_register(struct vbl_global *global)
{
    if (!globals)
        pthread_atfork(lock_all, unlock_all, reset_in_child);
    global->next = globals;
    globals = global;
}
