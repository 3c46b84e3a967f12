/* Receiving a message. Short ones wait in the connection's queue as bytes. A long one is only
 * announced, and lands in its buffer once a program asks for it. */
#include "core.h"

#include <sys/mman.h>

#define HUGE_PAGE ((uintptr_t)1 << 21)

struct receiving {
    struct conn *conn;
    PyObject *buffer; /* It is NULL to get bytes. */
    Py_buffer view;
    bool lands_there; /* A long message may go straight to the buffer. */
};

static bool too_small(const struct receiving *receive, size_t size)
{
    if (!receive->buffer || size <= (size_t)receive->view.len)
        return false;
    char sentence[160];
    snprintf(sentence, sizeof sentence,
             "the message has %zu bytes, and the buffer only %zd (it is kept for the next call)",
             size, receive->view.len);
    return !fail(-EMSGSIZE, sentence);
}

/* It takes the reference to the message. */
static PyObject *deliver(const struct receiving *receive, PyObject *message)
{
    if (!receive->buffer)
        return message;
    const char *bytes = PyBytes_AsString(message);
    size_t size = (size_t)PyBytes_Size(message);
    PyThreadState *state = size < LONG_BYTES ? NULL : PyEval_SaveThread();
    if (size)
        memcpy(receive->view.buf, bytes, size);
    if (state)
        PyEval_RestoreThread(state);
    /* Ctrl-C would otherwise strike as the call returns, and the message would be gone. */
    if (state && PyErr_CheckSignals()) {
        struct conn *conn = receive->conn;
        conn->queue[--conn->first % QUEUE_SIZE] = message;
        conn->count++;
        conn->queued_bytes += size;
        return NULL;
    }
    Py_DECREF(message);
    return PyLong_FromSize_t(size);
}

static PyObject *take_queued(const struct receiving *receive)
{
    struct conn *conn = receive->conn;
    PyObject *message = conn->queue[conn->first % QUEUE_SIZE];
    if (too_small(receive, (size_t)PyBytes_Size(message)))
        return NULL;
    conn->first++;
    conn->count--;
    conn->queued_bytes -= (size_t)PyBytes_Size(message);
    return deliver(receive, message);
}

static PyObject *take_landed(const struct receiving *receive)
{
    struct conn *conn = receive->conn;
    struct operation *landing = conn->landing;
    if (landing->status)
        return conn_fail(conn);
    if (!landing->is_done || (!landing->holds && landing->view.obj != receive->buffer))
        return NOT_YET;
    if (too_small(receive, landing->size))
        return NULL;
    conn->landing = NULL;
    /* Others may be waiting behind it. */
    item_changed(&conn->item);
    if (conn->item.loop->is_busy || conn->item.loop->is_polled)
        loop_wake(conn->item.loop);
    PyObject *message = landing->holds;
    size_t size = landing->size;
    landing->holds = NULL;
    Py_DECREF(&landing->item.base);
    return message ? deliver(receive, message) : PyLong_FromSize_t(size);
}

static PyObject *new_bytes(size_t size)
{
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    /* Otherwise page faults take longer than the copy. */
    if (bytes && size >= 2 * HUGE_PAGE) {
        char *start = PyBytes_AsString(bytes);
        size_t before = -(uintptr_t)start % HUGE_PAGE;
        madvise(start + before, (size - before) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    }
    return bytes;
}

static struct operation *make_landing(const struct receiving *receive, size_t size)
{
    struct operation *landing =
        operation_new(receive->conn, receive->lands_there ? receive->buffer : NULL, PyBUF_WRITABLE);
    if (!landing)
        return NULL;
    landing->is_landing = true;
    landing->size = size;
    if (receive->lands_there || (landing->holds = new_bytes(size)))
        return landing;
    Py_DECREF(&landing->item.base);
    return NULL;
}

/* Lets delivery go on, with a buffer if one is due. Another thread may have got there first. */
static bool go_on(const struct receiving *receive)
{
    struct conn *conn = receive->conn;
    size_t size = conn->announced;
    struct operation *landing = NULL;
    if (too_small(receive, size) || (size && !(landing = make_landing(receive, size))))
        return false;
    bool entered = loop_enter(conn->item.loop);
    if (entered && conn->conn && !conn->fate && !conn->landing && !conn->count &&
        conn->announced == size) {
        if (landing) {
            void *to = landing->holds ? PyBytes_AsString(landing->holds) : landing->view.buf;
            operation_start(conn->landing = landing, conn);
            landing = NULL;
            conn->announced = 0;
            if (vbl_receive_into(conn->conn, to, 0))
                conn_give_up(conn, -EPROTO, vbl_last_error());
        }
        conn->is_paused = false;
        if (conn->conn)
            vbl_unpause(conn->conn);
    }
    if (entered)
        loop_leave(conn->item.loop);
    Py_XDECREF((PyObject *)landing);
    return entered;
}

static PyObject *try_receive(void *context)
{
    const struct receiving *receive = context;
    struct conn *conn = receive->conn;
    while (!conn->fate) {
        if (conn->landing)
            return take_landed(receive);
        if (conn->count)
            return take_queued(receive);
        if (conn->has_eof || (conn->has_ended && !conn->status))
            return outcome(0);
        if (conn->has_ended)
            break;
        if (!conn->is_paused)
            return NOT_YET;
        if (!go_on(receive))
            return NULL;
    }
    return conn_fail(conn);
}

/* It takes the timeout, and perhaps a memoryview and whether a message may land there. If one may,
 * and the call does not return it, take_back must follow. */
PyObject *conn_receive(struct conn *conn, PyObject *const *args, Py_ssize_t count)
{
    if (count != 1 && count != 3)
        return PyErr_Format(PyExc_TypeError, "receive takes one argument or three");
    struct receiving receive = {.conn = conn};
    if (count == 3) {
        receive.buffer = args[1];
        receive.lands_there = args[2] == Py_True;
        if (PyObject_GetBuffer(receive.buffer, &receive.view, PyBUF_WRITABLE))
            return NULL;
    }
    PyObject *result = await(conn->item.loop, args[0], try_receive, &receive);
    PyBuffer_Release(&receive.view);
    return result;
}

static bool lands_in(const struct conn *conn, const PyObject *buffer)
{
    return conn->landing && !conn->landing->holds && conn->landing->view.obj == buffer;
}

static PyObject *has_landed(void *context)
{
    const struct receiving *receive = context;
    const struct conn *conn = receive->conn;
    return lands_in(conn, receive->buffer) && !conn->landing->is_done && !conn->fate ? NOT_YET
                                                                                     : outcome(0);
}

PyObject *conn_await_landing(struct conn *conn, PyObject *args)
{
    struct receiving receive = {.conn = conn};
    PyObject *timeout;
    if (!PyArg_ParseTuple(args, "OO", &receive.buffer, &timeout))
        return NULL;
    return await(conn->item.loop, timeout, has_landed, &receive);
}

/* A message that has landed is copied for the next call. One that is on its way cannot be turned
 * aside, and would be written over whatever the program puts there next. */
PyObject *conn_take_back(struct conn *conn, PyObject *buffer)
{
    if (!lands_in(conn, buffer))
        return outcome(0);
    if (!loop_enter(conn->item.loop))
        return NULL;
    struct operation *landing = conn->landing;
    Py_buffer view = {0};
    if (landing->is_done && !landing->status &&
        (landing->holds =
             PyBytes_FromStringAndSize(landing->view.buf, (Py_ssize_t)landing->size))) {
        view = landing->view;
        landing->view.obj = NULL;
    } else if (!landing->status && !conn->fate) {
        conn_give_up(conn, -ECONNABORTED,
                     "recv_into was interrupted in the middle of a message, and the rest did not "
                     "come in time");
    }
    PyErr_Clear();
    item_changed(&conn->item);
    loop_leave(conn->item.loop);
    PyBuffer_Release(&view);
    return outcome(0);
}
