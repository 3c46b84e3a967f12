/* A blocking call: it makes an attempt, and waits without the GIL until another may succeed. */
#include "core.h"

#include <math.h>

/* A signal interrupts only a sleep, and only one thread's. So the main thread also looks so often.
 */
#define SIGNALS_MS 100

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Returns whether it has ended by an event. */
static bool wait_once(struct loop *loop, int timeout_ms)
{
    if (loop->is_busy || loop->wanted) {
        uint32_t turn = loop->turn;
        loop_follow(loop, timeout_ms);
        return turn != loop->turn;
    }
    loop->is_busy = true;
    int count = loop_run(loop, timeout_ms);
    loop_leave(loop);
    return count;
}

PyObject *await(struct loop *loop, PyObject *timeout, attempt_fn *attempt, void *context)
{
    double left = timeout == Py_None ? INFINITY : PyFloat_AsDouble(timeout), deadline = 0;
    if (!(left >= 0))
        return PyErr_Occurred()
                   ? NULL
                   : PyErr_Format(PyExc_ValueError,
                                  "a timeout is None or 0 or more seconds, not %R", timeout);
    if (!loop_is_ours(loop))
        return NULL;
    for (int most_ms = SIGNALS_MS;;) {
        PyObject *result = attempt(context);
        if (result != Py_NotImplemented || (loop->is_polled && !loop->is_draining) || left < 0)
            return result;
        Py_DECREF(result);
        if (!deadline)
            deadline = isinf(left) ? left : now() + left;
        if (!wait_once(loop, left * 1000 < most_ms ? (int)(left * 1000 + 0.999) : most_ms) &&
            gettid() != getpid())
            most_ms = INT_MAX - 1;
        if (PyErr_CheckSignals())
            return NULL;
        left = isinf(left) ? left : deadline - now();
    }
}

void await_stop(const struct operation *operation)
{
    while (!operation->is_done)
        wait_once(operation->item.loop, -1);
}
