/* Opening, polling and closing a loop. */
#include "core.h"

#define LONGEST_POLL_MS 2 /* A busy peer keeps a poll from asyncio's other work for so long. */

int loop_open(const struct vbl_loop_options *options, struct loop **made)
{
    vbl_loop *handle;
    int code = vbl_loop_open(&handle, options);
    if (code)
        return code;
    struct loop *loop = *made = object_new(loop_type);
    if (!loop) {
        vbl_loop_close(handle);
        return vbl_fail(-ENOMEM, "out of memory");
    }
    loop->loop = handle;
    loop->options = *options;
    loop->forks = forks;
    vbl_list_init(&loop->conns);
    vbl_list_init(&loop->listeners);
    vbl_list_init(&loop->spent);
    return 0;
}

PyObject *loop_new(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dict;
    int has_helper, is_polled;
    struct vbl_loop_options options = VBL_INIT(options, );
    if (!PyArg_ParseTuple(args, "O!pp", &PyDict_Type, &dict, &has_helper, &is_polled) ||
        !read_loop_options(dict, &options))
        return NULL;
    options.flags = VBL_INTERRUPTIBLE | (has_helper ? VBL_HELPER : 0);
    struct loop *loop;
    int code = loop_open(&options, &loop);
    if (code)
        return outcome(code);
    loop->is_polled = is_polled;
    if (is_polled && (code = vbl_timer_open(loop->loop, NULL, &loop->timer))) {
        outcome(code);
        Py_DECREF(&loop->base);
        return NULL;
    }
    return &loop->base;
}

static PyObject *get_descriptor(struct loop *loop, PyObject *Py_UNUSED(unused))
{
    if (!loop_enter(loop))
        return NULL;
    int fd = loop->loop ? vbl_loop_fd(loop->loop) : vbl_fail(-EBADF, "the loop is closed");
    loop_leave(loop);
    return fd < 0 ? outcome(fd) : PyLong_FromLong(fd);
}

/* `list` may be NULL. */
static PyObject *leave_with_news(struct loop *loop, PyObject *list)
{
    struct item *news = loop->news;
    loop->news = NULL;
    loop_leave(loop);
    for (struct item *item; (item = news);) {
        news = item->next_news;
        item->is_news = false;
        if (list && PyList_Append(list, &item->base))
            Py_CLEAR(list);
        Py_DECREF(&item->base);
    }
    return list;
}

static void set_timer(struct loop *loop, bool runs)
{
    if (loop->loop && loop->timer_runs != runs)
        vbl_timer_set(loop->timer, runs ? LONGEST_POLL_MS : VBL_OFF, 0);
    loop->timer_runs = runs;
}

static PyObject *poll_once(struct loop *loop, PyObject *may_spin)
{
    PyObject *list = PyList_New(0);
    if (!list || !loop_enter(loop)) {
        Py_XDECREF(list);
        return NULL;
    }
    bool spins = may_spin == Py_True && loop->timer && !loop->news;
    if (spins)
        set_timer(loop, true);
    if (!loop_run(loop, spins ? VBL_SPIN : 0) && loop->timer_runs) {
        /* Only a wait tells the loop's descriptor that the timer has stopped. */
        set_timer(loop, false);
        loop_run(loop, 0);
    }
    return leave_with_news(loop, list);
}

static void close_handle(struct loop *loop)
{
    vbl_loop *handle = loop->loop;
    loop->loop = NULL;
    PyThreadState *state = PyEval_SaveThread();
    vbl_loop_close(handle);
    PyEval_RestoreThread(state);
}

PyObject *loop_close(struct loop *loop, PyObject *Py_UNUSED(unused))
{
    if (loop->forks != forks || !loop_enter(loop))
        return outcome(0);
    VBL_EACH (conn, struct conn, &loop->conns, item.node)
        vbl_abort(conn->conn);
    close_handle(loop);
    VBL_EACH (listener, struct listener, &loop->listeners, item.node) {
        listener->listener = NULL;
        item_spend(&listener->item);
    }
    VBL_EACH (conn, struct conn, &loop->conns, item.node) {
        conn->fate = ABORTING;
        conn_forget(conn);
    }
    leave_with_news(loop, NULL);
    return outcome(0);
}

static PyObject *is_drained(void *context)
{
    struct loop *loop = context;
    VBL_EACH (conn, struct conn, &loop->conns, item.node)
        if (conn->fate == CLOSING)
            return NOT_YET;
    return outcome(0);
}

/* Closes each connection in good order, and waits for that without asyncio. */
static PyObject *drain(struct loop *loop, PyObject *Py_UNUSED(unused))
{
    if (loop->forks != forks || !loop_enter(loop))
        return outcome(0);
    VBL_EACH (conn, struct conn, &loop->conns, item.node) {
        conn->fate = conn->fate ? conn->fate : CLOSING;
        conn_apply_fate(conn);
    }
    loop->is_draining = true;
    loop_leave(loop);
    return await(loop, Py_None, is_drained, loop);
}

/* Each connection and listener has a reference, so none is left. */
static void destroy(struct loop *loop)
{
    close_handle(loop);
    object_free(loop);
}

static PyMethodDef methods[] = {METHOD("dial", loop_dial, METH_VARARGS),
                                METHOD("listen", loop_listen, METH_VARARGS),
                                METHOD("fileno", get_descriptor, METH_NOARGS),
                                METHOD("poll", poll_once, METH_O),
                                METHOD("drain", drain, METH_NOARGS),
                                METHOD("close", loop_close, METH_NOARGS),
                                {0}};
static PyType_Slot slots[] = {{Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
PyType_Spec loop_spec = {"verbline._core.Loop", sizeof(struct loop), 0, TYPE_FLAGS, slots};
