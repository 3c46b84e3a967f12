/* A listener accepts by itself, as the kernel does for a socket, and queues the connections. Unless
 * asyncio drives it, each gets a loop of its own, so that threads do not wait for each other. */
#include "core.h"

#define BACKLOG 128 /* A connection in the queue may have a thread. */

static void refuse(vbl_conn *handle)
{
    vbl_set_user(handle, NULL);
    vbl_abort(handle);
}

static void enqueue(struct listener *listener, struct conn *conn)
{
    if (listener->listener && !PyList_Append(listener->queue, &conn->item.base)) {
        item_changed(&listener->item);
        return;
    }
    PyErr_Clear();
    conn->fate = ABORTING;
}

void listener_on_outcome(struct conn *conn)
{
    struct listener *listener = conn->listener;
    if (!listener || listener->item.loop != conn->item.loop)
        return;
    listener->connecting--;
    if (conn->is_connected)
        enqueue(listener, conn);
    else
        conn->fate = ABORTING;
}

static struct conn *adopt(struct listener *listener, struct loop *loop,
                          const struct vbl_event *event)
{
    struct conn *conn = conn_new(loop, event->size ? event->data : "", event->size);
    if (conn) {
        /* New paths come in through the listener's loop, so that must live as long. */
        conn->listener = (struct listener *)Py_NewRef(&listener->item.base);
        listener->users++;
        vbl_set_user(event->conn, conn);
    }
    return conn;
}

static bool accept_here(struct listener *listener, const struct vbl_event *event)
{
    struct conn *conn = adopt(listener, listener->item.loop, event);
    if (!conn)
        return false;
    conn->conn = event->conn;
    listener->connecting++;
    if (vbl_accept(event->conn, NULL, 0))
        vbl_abort(event->conn);
    return true;
}

/* Nothing else knows the new loop yet, and closing it runs no Python code. */
static bool accept_on_new_loop(struct listener *listener, const struct vbl_event *event)
{
    struct loop *loop;
    if (loop_open(&listener->item.loop->options, &loop))
        return false;
    loop->takes_loans = listener->item.loop->takes_loans;
    struct conn *conn = adopt(listener, loop, event);
    bool accepted = conn && !vbl_accept_on(loop->loop, event->conn, NULL, 0);
    if (accepted)
        enqueue(listener, conn);
    if (!accepted || conn->fate)
        Py_DECREF(loop_close(loop, NULL));
    Py_DECREF(&loop->base);
    return accepted;
}

void listener_on_request(struct loop *loop, const struct vbl_event *event)
{
    VBL_EACH (listener, struct listener, &loop->listeners, item.node)
        if (listener == event->user &&
            PyList_Size(listener->queue) + listener->connecting < listener->backlog &&
            (loop->is_polled ? accept_here : accept_on_new_loop)(listener, event))
            return;
    refuse(event->conn);
}

void listener_let_go(struct listener *listener)
{
    if (!--listener->users && !listener->item.loop->is_polled)
        Py_DECREF(loop_close(listener->item.loop, NULL));
}

static int start(struct listener *listener, const char *address, const struct vbl_options *options)
{
    struct loop *loop = listener->item.loop;
    if (!loop->loop)
        return vbl_fail(-EBADF, "the loop is closed");
    /* It looks the name up. */
    PyThreadState *state = PyEval_SaveThread();
    int code = vbl_listen(loop->loop, address, options, &listener->listener);
    PyEval_RestoreThread(state);
    if (code)
        return code;
    struct vbl_listener_info info = VBL_INIT(info, );
    vbl_listener_info(listener->listener, &info);
    listener->address = PyBytes_FromString(info.address);
    listener->users = 1;
    loop->takes_loans |= options->lend;
    listener->port = info.port;
    listener->backlog = options->backlog > 0 ? options->backlog : BACKLOG;
    item_keep(&listener->item, &loop->listeners);
    return 0;
}

PyObject *loop_listen(struct loop *loop, PyObject *args)
{
    const char *address;
    PyObject *dict;
    struct vbl_options options = VBL_INIT(options, );
    if (!PyArg_ParseTuple(args, "sO!", &address, &PyDict_Type, &dict) ||
        !read_options(dict, &options))
        return NULL;
    struct listener *listener = options.user = item_new(listener_type, loop);
    if (!listener)
        return PyErr_NoMemory();
    if ((listener->queue = PyList_New(0)) && loop_enter(loop)) {
        int code = start(listener, address, &options);
        loop_leave(loop);
        if (!code && listener->address)
            return &listener->item.base;
        if (code)
            outcome(code);
    }
    Py_DECREF(&listener->item.base);
    return NULL;
}

static PyObject *try_accept(void *context)
{
    const struct listener *listener = context;
    if (!listener->listener)
        return fail(-EBADF, "the listener is closed");
    if (!PyList_Size(listener->queue))
        return NOT_YET;
    PyObject *conn = Py_NewRef(PyList_GetItem(listener->queue, 0));
    if (PyList_SetSlice(listener->queue, 0, 1, NULL))
        Py_CLEAR(conn);
    return conn;
}

static PyObject *accept_one(struct listener *listener, PyObject *timeout)
{
    return await(listener->item.loop, timeout, try_accept, listener);
}

static PyObject *has_closed(void *context)
{
    const struct listener *listener = context;
    return listener->listener ? NOT_YET : outcome(0);
}

static PyObject *serve(struct listener *listener, PyObject *Py_UNUSED(unused))
{
    return await(listener->item.loop, Py_None, has_closed, listener);
}

/* Returns the connections that were never accepted, for the caller to end. */
static PyObject *close_listener(struct listener *listener, PyObject *Py_UNUSED(unused))
{
    struct loop *loop = listener->item.loop;
    PyObject *left = PyList_New(0);
    if (!left || loop->forks != forks || !loop_enter(loop))
        return left;
    bool was_open = listener->listener;
    if (was_open) {
        vbl_listener_close(listener->listener);
        listener->listener = NULL;
        item_spend(&listener->item);
    }
    PyObject *queue = listener->queue;
    listener->queue = left;
    loop_leave(loop);
    if (was_open)
        listener_let_go(listener);
    return queue;
}

static PyObject *get_address(const struct listener *listener)
{
    return text(PyBytes_AsString(listener->address));
}

static PyObject *get_port(const struct listener *listener)
{
    return PyLong_FromLong(listener->port);
}

static PyObject *get_closed(const struct listener *listener)
{
    return PyBool_FromLong(!listener->listener || listener->item.loop->forks != forks);
}

static void destroy(struct listener *listener)
{
    Py_XDECREF(listener->address);
    Py_XDECREF(listener->queue);
    item_free(&listener->item);
}

static PyMethodDef methods[] = {METHOD("accept", accept_one, METH_O),
                                METHOD("serve", serve, METH_NOARGS),
                                METHOD("close", close_listener, METH_NOARGS),
                                {0}};
static PyGetSetDef getters[] = {
    GETTER("address", get_address), GETTER("port", get_port), GETTER("closed", get_closed), {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {Py_tp_getset, getters}, {0}};
PyType_Spec listener_spec = {"verbline._core.Listener", sizeof(struct listener), 0, TYPE_FLAGS,
                             slots};
