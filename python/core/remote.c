/* Grants, and batches of reads and writes. */
#include "core.h"

enum column { HANDLE, LOCAL, REMOTE, SIZE, COLUMNS };

struct request {
    struct conn *conn;
    struct region *region;
    struct operation *operation;
    int rights, reads;
    bool has_started;
    unsigned long refused_at;   /* See send.c. */
    Py_buffer columns[COLUMNS]; /* Each has 64-bit numbers: one for each range, or one for all. */
    struct vbl_range *ranges;
    size_t count;
    struct vbl_batch_options options;
};

static PyObject *started(struct request *request, int code)
{
    if ((request->has_started = !code))
        operation_start(request->operation, request->conn);
    request->refused_at = request->conn->changes + 1;
    loop_leave(request->conn->item.loop);
    if (code == -EAGAIN)
        return NOT_YET;
    return code ? outcome(code) : Py_NewRef(&request->operation->item.base);
}

static bool prepare(struct request *request, bool changes)
{
    if (changes && request->region->view.readonly)
        return PyErr_Format(PyExc_TypeError, "the buffer is read-only");
    struct operation *operation = request->operation = operation_new(request->conn, NULL, 0);
    if (!operation)
        return false;
    operation->holds = Py_NewRef(&request->region->base);
    operation->memory = request->region->memory;
    operation->size = request->region->size;
    request->options.token = operation;
    return true;
}

static PyObject *try_grant(void *context)
{
    struct request *request = context;
    const struct region *region = request->region;
    PyObject *result;
    if (!conn_enter(request->conn, &result))
        return result;
    uint64_t handle = 0;
    PyThreadState *state = PyEval_SaveThread(); /* A card may take long to pin it. */
    int code = vbl_grant(request->conn->conn, region->region, region->memory, region->size,
                         request->rights, &handle);
    PyEval_RestoreThread(state);
    request->operation->handle = handle;
    return started(request, code);
}

PyObject *conn_grant(struct conn *conn, PyObject *args)
{
    struct request request = {.conn = conn};
    if (!PyArg_ParseTuple(args, "O!i", region_type, &request.region, &request.rights))
        return NULL;
    if (!prepare(&request, request.rights & VBL_REMOTE_WRITE))
        return NULL;
    PyObject *result = await(conn->item.loop, Py_None, try_grant, &request);
    Py_DECREF(&request.operation->item.base);
    return result;
}

static uint64_t cell(const struct request *request, enum column column, size_t row)
{
    const Py_buffer *view = &request->columns[column];
    uint64_t value;
    memcpy(&value, (const char *)view->buf + (view->len == sizeof value ? 0 : row * sizeof value),
           sizeof value);
    return value;
}

static int fill_ranges(const struct request *request)
{
    const struct region *region = request->region;
    for (size_t i = 0; i < request->count; i++) {
        uint64_t at = cell(request, LOCAL, i), size = cell(request, SIZE, i);
        if (at > region->size || size > region->size - at)
            return vbl_fail(-ERANGE, "range %zu: %lld bytes at %lld are not inside the local %zu",
                            i, (long long)size, (long long)at, region->size);
        request->ranges[i] = (struct vbl_range){region->region, region->memory + at, size,
                                                cell(request, HANDLE, i), cell(request, REMOTE, i)};
    }
    return 0;
}

static PyObject *try_transfer(void *context)
{
    struct request *request = context;
    PyObject *result;
    if (request->refused_at > request->conn->changes)
        return NOT_YET;
    if (!conn_enter(request->conn, &result))
        return result;
    PyThreadState *state = PyEval_SaveThread();
    int code = fill_ranges(request);
    if (!code)
        code = (request->reads ? vbl_remote_readv : vbl_remote_writev)(
            request->conn->conn, request->ranges, request->count, &request->options);
    PyEval_RestoreThread(state);
    return started(request, code);
}

static PyObject *try_whole_transfer(void *context)
{
    struct request *request = context;
    if (!request->has_started) {
        PyObject *result = try_transfer(request);
        if (!request->has_started)
            return result;
        Py_DECREF(result);
    }
    return request->operation->is_done ? PyLong_FromLong(-request->operation->status) : NOT_YET;
}

/* It is one call, so that no signal comes between its steps and leaves the transfer running. */
static PyObject *transfer_and_wait(struct request *request, PyObject *timeout)
{
    struct operation *operation = request->operation;
    PyObject *result = await(operation->item.loop, timeout, try_whole_transfer, request);
    if (!request->has_started || operation->is_done)
        return result;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (operation_stop(operation))
        await_stop(operation);
    PyErr_Restore(type, error, traceback);
    if (!result || operation->status == -ECANCELED)
        return result;
    Py_DECREF(result);
    return PyLong_FromLong(-operation->status);
}

static bool make_room(struct request *request)
{
    request->count = 1;
    for (int column = 0; column < COLUMNS; column++) {
        size_t count = (size_t)request->columns[column].len / sizeof(uint64_t);
        if (request->columns[column].len == sizeof(uint64_t))
            continue;
        if (request->count != 1 ? count != request->count : count == 1)
            return PyErr_Format(PyExc_ValueError, "the ranges' arrays have %zu and %zu items",
                                request->count, count);
        request->count = count;
    }
    request->ranges = reallocarray(NULL, request->count + 1, sizeof *request->ranges);
    return request->ranges || PyErr_NoMemory();
}

/* Returns the operation on a loop that is polled, and otherwise its errno. */
PyObject *conn_transfer(struct conn *conn, PyObject *args)
{
    struct request request = {.conn = conn, .options = VBL_INIT(request.options, )};
    Py_buffer *columns = request.columns, message;
    PyObject *timeout, *result = NULL;
    if (!PyArg_ParseTuple(args, "(O!py*y*y*y*z*)O", region_type, &request.region, &request.reads,
                          &columns[HANDLE], &columns[LOCAL], &columns[REMOTE], &columns[SIZE],
                          &message, &timeout))
        return NULL;
    request.options.message = message.buf;
    request.options.message_size = (size_t)message.len;
    if (make_room(&request) && prepare(&request, request.reads))
        result = conn->item.loop->is_polled
                     ? await(conn->item.loop, timeout, try_transfer, &request)
                     : transfer_and_wait(&request, timeout);
    Py_XDECREF((PyObject *)request.operation);
    free(request.ranges);
    for (int column = 0; column < COLUMNS; column++)
        PyBuffer_Release(&columns[column]);
    PyBuffer_Release(&message);
    return result;
}
