/* Threads take turns with a loop. One sleeps in vbl_wait for them all, and is woken when another
 * has a call to make. The others sleep on a futex, which a signal interrupts. */
#include "core.h"

#include <linux/futex.h>
#include <sys/syscall.h>

bool loop_is_ours(const struct loop *loop)
{
    return loop->forks == forks ||
           fail(-ECHILD, "the connection belongs to the parent process (make it after the fork)");
}

void loop_wake(const struct loop *loop)
{
    if (loop->loop)
        vbl_wake(loop->loop);
}

void loop_follow(struct loop *loop, int timeout_ms)
{
    struct timespec time = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
    uint32_t turn = loop->turn;
    loop->sleepers++;
    PyThreadState *state = PyEval_SaveThread();
    syscall(SYS_futex, &loop->turn, FUTEX_WAIT_PRIVATE, turn, timeout_ms < 0 ? NULL : &time);
    PyEval_RestoreThread(state);
    loop->sleepers--;
}

bool loop_enter(struct loop *loop)
{
    if (!loop_is_ours(loop))
        return false;
    loop->wanted++;
    while (loop->is_busy) {
        loop_wake(loop);
        loop_follow(loop, -1);
    }
    loop->wanted--;
    return loop->is_busy = true;
}

static void release(struct item *item)
{
    struct operation *operation = (struct operation *)item;
    struct conn *conn = (struct conn *)item;
    if (Py_IS_TYPE(&item->base, operation_type) && (!operation->is_landing || operation->status)) {
        PyBuffer_Release(&operation->view);
        Py_CLEAR(operation->holds);
    }
    if (Py_IS_TYPE(&item->base, conn_type) && conn->listener) {
        listener_let_go(conn->listener);
        Py_CLEAR(conn->listener);
    }
    Py_DECREF(&item->base);
}

void loop_leave(struct loop *loop)
{
    if (loop->news)
        loop_wake(loop);
    loop->is_busy = false;
    loop->turn++;
    if (loop->sleepers)
        syscall(SYS_futex, &loop->turn, FUTEX_WAKE_PRIVATE, INT_MAX);
    if (vbl_list_empty(&loop->spent))
        return;
    /* Another thread may enter and leave meanwhile, and must find only what it has spent itself. */
    struct vbl_list spent = {&spent, &spent};
    VBL_EACH (item, struct item, &loop->spent, node)
        vbl_list_move(&spent, &item->node);
    for (struct item *item; (item = VBL_POP(struct item, &spent, node));)
        release(item);
}
