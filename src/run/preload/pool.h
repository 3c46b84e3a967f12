/* A pool's objects never go back to the system, so a stale pointer may still take an object's lock
 * and check what it has become. It uses no malloc, which a signal handler may have interrupted. */
#pragma once

#include "run/preload/guard.h"

struct pool {
    size_t size;
    pthread_mutex_t lock;
    struct pool_slot *free, *_Atomic all;
};

#define POOL_OF(type)                                                                              \
    {                                                                                              \
        sizeof(type), PTHREAD_MUTEX_INITIALIZER, NULL, NULL                                        \
    }

/* Returns NULL, or an object that is zeroed or as it was put back. */
void *pool_get(struct pool *pool);
void pool_put(struct pool *pool, void *object);

/* Returns the object after `object`, or the first for NULL. The free ones come too. */
void *pool_next(struct pool *pool, void *object);

/* NOLINTBEGIN(bugprone-macro-parentheses): a type cannot have any */
#define POOL_EACH(object, type, pool)                                                              \
    for (type *object = NULL; ((object) = pool_next(pool, object));)
/* NOLINTEND(bugprone-macro-parentheses) */
