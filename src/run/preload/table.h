/* The table says what each descriptor is: a TCP socket, an epoll, one of our own, or none of these.
 * It is read without a lock, so the reader takes the object's lock and then reads it again. */
#pragma once

#include "run/preload/guard.h"

#define TABLE_SIZE (1 << 20) /* A socket with a higher descriptor stays on TCP. */

enum table_kind { TABLE_SOCKET, TABLE_EPOLL, TABLE_OWN, TABLE_KINDS = 4 };

extern _Atomic uintptr_t table[TABLE_SIZE];
extern _Atomic int table_end; /* No descriptor from this one on has ever been in the table. */

static inline uintptr_t table_entry(int fd)
{
    return (unsigned)fd < TABLE_SIZE ? atomic_load_explicit(&table[fd], memory_order_acquire) : 0;
}

static inline void *table_get(int fd, enum table_kind kind)
{
    uintptr_t entry = table_entry(fd);
    return entry % TABLE_KINDS == kind ? (void *)(entry - kind) : NULL;
}

/* `object` is NULL to clear the entry. */
void table_set(int fd, enum table_kind kind, void *object);

/* Returns another descriptor with the same entry as `fd`, or -1. */
int table_twin(int fd);

/* A descriptor of our own. To the program it is closed, and so it moves if its number is wanted. */
struct own {
    int fd; /* It is 0 if there is none. */
    pthread_mutex_t *lock;
};

extern _Atomic unsigned own_count;

/* Takes `fd` out of the way of the program's next descriptors. `lock` is held, and guards `own`.
 * Closes `fd` and returns false if it is negative, or the program is short of descriptors. */
bool own_adopt(struct own *own, int fd, pthread_mutex_t *lock);
void own_close(struct own *own);
/* Frees the number for the program, if it is one of ours. Without `moves` it is closed already. */
void own_vacate(int fd, bool moves);

/* The program's limit on descriptors. */
int table_limit(void);
