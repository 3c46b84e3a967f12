/* Sending a message. */
#include "core.h"

/* Such bytes are sent from where they lie, as they cannot change. */
#define LONG_CONSTANT (1 << 18)

struct sending {
    struct conn *conn;
    struct operation *borrower;
    struct vbl_part part;
    int flags;
    unsigned long refused_at; /* It is one more than the connection's `changes` then were. */
};

static PyObject *try_send(void *context)
{
    struct sending *send = context;
    struct conn *conn = send->conn;
    PyObject *result;
    /* Entering wakes the thread that waits, so two refused ones would keep each other awake. */
    if (send->refused_at > conn->changes)
        return NOT_YET;
    if (!conn_enter(conn, &result))
        return result;
    PyThreadState *state = send->part.size < LONG_BYTES ? NULL : PyEval_SaveThread();
    int code = send->borrower ? vbl_sendv(conn->conn, &send->part, 1, send->borrower, send->flags)
                              : vbl_send(conn->conn, send->part.data, send->part.size, send->flags);
    if (state)
        PyEval_RestoreThread(state);
    if (!code && send->borrower)
        operation_start(send->borrower, conn);
    send->refused_at = conn->changes + 1;
    conn->has_lost_bytes &= code != -EPIPE;
    loop_leave(conn->item.loop);
    if (code == -EAGAIN)
        return NOT_YET;
    return code || !send->borrower ? outcome(code) : Py_NewRef(&send->borrower->item.base);
}

/* Only a wait lets go of buffers, and a program that only sends might never make one. */
static bool reap(struct conn *conn)
{
    struct loop *loop = conn->item.loop;
    if (vbl_list_empty(&conn->operations))
        return true;
    if (!loop_enter(loop))
        return false;
    loop_run(loop, 0);
    loop_leave(loop);
    return true;
}

/* It takes the buffer, the timeout and the flags, and returns the operation if that borrows. */
PyObject *conn_send(struct conn *conn, PyObject *const *args, Py_ssize_t count)
{
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "send takes three arguments");
    struct sending send = {.conn = conn, .flags = (int)PyLong_AsLong(args[2])};
    Py_buffer view;
    if (send.flags < 0 || PyObject_GetBuffer(args[0], &view, PyBUF_SIMPLE))
        return NULL;
    send.part = (struct vbl_part){view.buf, (size_t)view.len, 0};
    if (view.len >= LONG_CONSTANT && PyBytes_CheckExact(args[0]))
        send.flags |= VBL_BORROW;
    PyObject *result = NULL;
    if (!(send.flags & VBL_BORROW) ||
        (reap(conn) && (send.borrower = operation_new(conn, args[0], PyBUF_SIMPLE))))
        result = await(conn->item.loop, args[1], try_send, &send);
    Py_XDECREF((PyObject *)send.borrower);
    PyBuffer_Release(&view);
    return result;
}
