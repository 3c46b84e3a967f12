/* A connection's start and end. Its loop keeps it until it has been closed and has ended. */
#include "core.h"

struct conn *conn_new(struct loop *loop, const void *data, size_t size)
{
    PyObject *bytes = data ? PyBytes_FromStringAndSize(data, (Py_ssize_t)size) : NULL;
    struct conn *conn = bytes || !data ? item_new(conn_type, loop) : NULL;
    if (!conn) {
        PyErr_Clear();
        Py_XDECREF(bytes);
        return NULL;
    }
    conn->data = bytes;
    vbl_list_init(&conn->operations);
    vbl_list_init(&conn->revoking);
    item_keep(&conn->item, &loop->conns);
    Py_DECREF(&conn->item.base);
    return conn;
}

PyObject *loop_dial(struct loop *loop, PyObject *args)
{
    const char *address;
    PyObject *dict;
    struct vbl_options options = VBL_INIT(options, );
    if (!PyArg_ParseTuple(args, "sO!", &address, &PyDict_Type, &dict) ||
        !read_options(dict, &options) || !loop_enter(loop))
        return NULL;
    struct conn *conn = options.user = loop->loop ? conn_new(loop, NULL, 0) : NULL;
    vbl_conn *handle = NULL;
    loop->takes_loans |= options.lend;
    /* It reads the key file, which may be a pipe. */
    PyThreadState *state = PyEval_SaveThread();
    int code = conn ? vbl_dial(loop->loop, address, &options, &handle)
                    : vbl_fail(-EBADF, "the loop is closed, or memory is short");
    PyEval_RestoreThread(state);
    if (conn && !code) {
        conn->conn = handle;
        Py_INCREF(&conn->item.base);
    } else if (conn) {
        conn_forget(conn);
    }
    loop_leave(loop);
    return code ? outcome(code) : &conn->item.base;
}

PyObject *conn_fail(struct conn *conn)
{
    conn->has_lost_bytes = false; /* The program has been told. */
    if (conn->fate && (!conn->status || conn->status == -ECANCELED))
        return fail(-EBADF, "the connection is closed");
    return conn->status ? fail(conn->status, conn->error)
                        : fail(-EPIPE, "the peer has closed the connection");
}

bool conn_enter(struct conn *conn, PyObject **result)
{
    *result = NULL;
    if (!loop_enter(conn->item.loop))
        return false;
    if (conn->conn && !conn->fate)
        return true;
    loop_leave(conn->item.loop);
    *result = conn->fate ? conn_fail(conn) : NOT_YET;
    return false;
}

static PyObject *has_connected(void *context)
{
    struct conn *conn = context;
    if (conn->is_connected)
        return outcome(0);
    return conn->has_ended || conn->fate ? conn_fail(conn) : NOT_YET;
}

static PyObject *await_connected(struct conn *conn, PyObject *timeout)
{
    return await(conn->item.loop, timeout, has_connected, conn);
}

static PyObject *try_shutdown(void *context)
{
    struct conn *conn = context;
    PyObject *result;
    if (!conn_enter(conn, &result))
        return result;
    int code = vbl_shutdown(conn->conn);
    loop_leave(conn->item.loop);
    return outcome(code);
}

static PyObject *shut_down(struct conn *conn, PyObject *Py_UNUSED(unused))
{
    return await(conn->item.loop, Py_None, try_shutdown, conn);
}

static PyObject *end(struct conn *conn, PyObject *aborts)
{
    struct loop *loop = conn->item.loop;
    if (loop->forks != forks) {
        conn->fate = ABORTING;
    } else if (conn->fate != ABORTING && loop_enter(loop)) {
        conn->fate = aborts == Py_True || conn->fate == ABORTING ? ABORTING : CLOSING;
        conn->changes++;
        conn_apply_fate(conn);
        item_changed(&conn->item);
        loop_leave(loop);
    }
    return outcome(0);
}

static PyObject *has_closed(void *context)
{
    struct conn *conn = context;
    if (!conn->has_ended)
        return NOT_YET;
    return conn->has_lost_bytes && conn->status != -ECANCELED ? conn_fail(conn) : outcome(0);
}

static PyObject *await_closed(struct conn *conn, PyObject *timeout)
{
    struct loop *loop = conn->item.loop;
    return loop->forks == forks ? await(loop, timeout, has_closed, conn) : outcome(0);
}

static PyObject *get_loop(const struct conn *conn)
{
    return Py_NewRef(&conn->item.loop->base);
}

static PyObject *get_data(const struct conn *conn)
{
    return conn->data ? Py_NewRef(conn->data) : PyBytes_FromString("");
}

static PyObject *get_last_path(const struct conn *conn)
{
    return text(vbl_path_name(conn->path));
}

static PyObject *get_error(const struct conn *conn)
{
    return text(conn->error);
}

static PyObject *get_closed(const struct conn *conn)
{
    return PyBool_FromLong(conn->fate || conn->item.loop->forks != forks);
}

static PyObject *get_at_end(const struct conn *conn)
{
    return PyBool_FromLong(conn->fate || ((conn->has_eof || conn->has_ended) && !conn->count &&
                                          (!conn->landing || conn->landing->status)));
}

static PyObject *get_refused_writes(const struct conn *conn)
{
    return PyLong_FromUnsignedLong(conn->refused_writes);
}

static void destroy(struct conn *conn)
{
    while (conn->count--)
        Py_DECREF(conn->queue[conn->first++ % QUEUE_SIZE]);
    Py_XDECREF((PyObject *)conn->landing);
    Py_XDECREF(conn->data);
    item_free(&conn->item);
}

static PyMethodDef methods[] = {METHOD("await_connected", await_connected, METH_O),
                                METHOD("send", conn_send, METH_FASTCALL),
                                METHOD("receive", conn_receive, METH_FASTCALL),
                                METHOD("await_landing", conn_await_landing, METH_VARARGS),
                                METHOD("take_back", conn_take_back, METH_O),
                                METHOD("grant", conn_grant, METH_VARARGS),
                                METHOD("transfer", conn_transfer, METH_VARARGS),
                                METHOD("info", conn_info, METH_NOARGS),
                                METHOD("counters", conn_counters, METH_NOARGS),
                                METHOD("shutdown", shut_down, METH_NOARGS),
                                METHOD("end", end, METH_O),
                                METHOD("await_closed", await_closed, METH_O),
                                {0}};
static PyGetSetDef getters[] = {GETTER("loop", get_loop),
                                GETTER("data", get_data),
                                GETTER("last_path", get_last_path),
                                GETTER("error", get_error),
                                GETTER("closed", get_closed),
                                GETTER("at_end", get_at_end),
                                GETTER("refused_writes", get_refused_writes),
                                {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {Py_tp_getset, getters}, {0}};
PyType_Spec conn_spec = {"verbline._core.Conn", sizeof(struct conn), 0, TYPE_FLAGS, slots};
