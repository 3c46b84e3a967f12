/* What a worker thread may still use after its connection or its listener has ended.
 *
 * libtirpc has no call by which a program gives a transport back. So the newest are kept, for the
 * whole process, and those that await a reply do not make room for the others. */
#include "rpc/transport.h"

#define MOST_ORPHANS 4096 /* of each kind */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct vbl_list orphans[2] = {{&orphans[0], &orphans[0]}, {&orphans[1], &orphans[1]}};
static int counts[2];

static void enter(void)
{
    pthread_mutex_lock(&lock);
}

static void leave(void)
{
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void)
{
    pthread_atfork(enter, leave, leave);
}

static void release(struct listener *listener)
{
    if (!--listener->references)
        free(listener);
}

static void add(struct orphan *orphan)
{
    struct vbl_list *kind = &orphans[orphan->awaited];
    if (counts[orphan->awaited] < MOST_ORPHANS) {
        counts[orphan->awaited]++;
    } else {
        struct orphan *oldest = VBL_POP(struct orphan, kind, node);
        release(oldest->listener);
        free(oldest->memory);
    }
    vbl_list_append(kind, &orphan->node);
}

void vbl_rpc_orphan_keep(struct orphan *orphan)
{
    enter();
    orphan->listener->references++;
    add(orphan);
    leave();
}

void vbl_rpc_orphan_answered(struct orphan *orphan)
{
    enter();
    vbl_list_remove(&orphan->node);
    counts[orphan->awaited]--;
    orphan->awaited = false;
    add(orphan);
    leave();
}

void vbl_rpc_listener_hold(struct listener *listener)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    listener->references = 1;
    listener->to_wake = listener->rpc->loop;
}

void vbl_rpc_listener_release(struct listener *listener)
{
    enter();
    release(listener);
    leave();
}

void vbl_rpc_listener_wake(struct listener *listener)
{
    enter();
    if (listener->to_wake)
        vbl_wake(listener->to_wake);
    leave();
}

void vbl_rpc_listener_stop_waking(struct listener *listener)
{
    enter();
    listener->to_wake = NULL;
    leave();
}
