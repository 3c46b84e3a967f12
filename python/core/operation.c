/* An operation keeps its memory alive until the library has let go, whoever else has. */
#include "core.h"

struct operation *operation_new(struct conn *conn, PyObject *buffer, int flags)
{
    struct operation *operation = item_new(operation_type, conn->item.loop);
    if (!operation)
        return (void *)PyErr_NoMemory();
    if (buffer && PyObject_GetBuffer(buffer, &operation->view, flags)) {
        Py_DECREF(&operation->item.base);
        return NULL;
    }
    return operation;
}

/* The connection is in its loop's list for longer than this is in its own. */
void operation_start(struct operation *operation, struct conn *conn)
{
    operation->conn = conn;
    item_keep(&operation->item, &conn->operations);
}

void operation_finish(struct operation *operation, int status)
{
    operation->status = status;
    operation->is_done = true;
    operation->conn = NULL;
    item_spend(&operation->item);
}

static PyObject *has_finished(void *context)
{
    const struct operation *operation = context;
    return operation->is_done ? PyLong_FromLong(-operation->status) : NOT_YET;
}

static PyObject *wait_for(struct operation *operation, PyObject *timeout)
{
    return await(operation->item.loop, timeout, has_finished, operation);
}

static void revoke_grant(struct operation *grant, struct conn *conn)
{
    /* At a connection's end every grant is revoked, and the events may have come already. */
    if (conn->grants_have_ended) {
        grant->is_done = true;
    } else if (!vbl_revoke(conn->conn, grant->handle)) {
        grant->is_revoking = true;
        grant->conn = NULL;
        vbl_list_move(&conn->revoking, &grant->item.node);
    }
}

bool operation_stop(struct operation *operation)
{
    if (!loop_enter(operation->item.loop))
        return false;
    struct conn *conn = operation->conn;
    if (conn && operation->handle)
        revoke_grant(operation, conn);
    else if (conn)
        vbl_remote_cancel(conn->conn, operation);
    loop_leave(operation->item.loop);
    return true;
}

static PyObject *stop(struct operation *operation, PyObject *Py_UNUSED(unused))
{
    return operation_stop(operation) ? outcome(0) : NULL;
}

static PyObject *get_handle(const struct operation *operation)
{
    return PyLong_FromUnsignedLongLong(operation->handle);
}

static void destroy(struct operation *operation)
{
    PyBuffer_Release(&operation->view);
    Py_XDECREF(operation->holds);
    item_free(&operation->item);
}

static PyMethodDef methods[] = {
    METHOD("wait", wait_for, METH_O), METHOD("stop", stop, METH_NOARGS), {0}};
static PyGetSetDef getters[] = {GETTER("handle", get_handle), {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {Py_tp_getset, getters}, {0}};
PyType_Spec operation_spec = {"verbline._core.Operation", sizeof(struct operation), 0, TYPE_FLAGS,
                              slots};
