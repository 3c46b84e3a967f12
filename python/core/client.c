/* A client of verbline/call.h. Only its close waits, so the GIL gives it to one thread at a time.
 */
#include "core.h"

struct client {
    PyObject base;
    vbl_client *client; /* It is NULL once it is closed. */
    PyObject *options;  /* They may have its keyring. */
    unsigned forks;
};

PyObject *client_open(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *address;
    PyObject *dict, *loop_dict;
    int no_helper;
    struct vbl_options connection = VBL_INIT(connection, );
    struct vbl_loop_options loop = VBL_INIT(loop, );
    struct vbl_client_options options = VBL_INIT(options, .connection = &connection, .loop = &loop);
    if (!PyArg_ParseTuple(args, "sO!O!pin", &address, &PyDict_Type, &dict, &PyDict_Type, &loop_dict,
                          &no_helper, &options.max_calls, &options.max_queued) ||
        !read_options(dict, &connection) || !read_loop_options(loop_dict, &loop))
        return NULL;
    connection.large = 0;
    connection.no_helper = no_helper;
    struct client *client = object_new(client_type);
    if (!client)
        return PyErr_NoMemory();
    client->options = Py_NewRef(dict);
    client->forks = forks;
    int code = vbl_client_open(&client->client, address, &options);
    if (!code)
        return &client->base;
    outcome(code);
    Py_DECREF(&client->base);
    return NULL;
}

/* Returns NULL with an exception. */
static vbl_client *handle_of(const struct client *client)
{
    if (client->forks != forks)
        return (void *)fail(-ECHILD, "the client belongs to the parent process");
    return client->client ? client->client : (void *)fail(-EBADF, "the client is closed");
}

static PyObject *start(const struct client *client, PyObject *args)
{
    Py_buffer view;
    int timeout_ms;
    Py_ssize_t token;
    uint64_t id;
    if (!PyArg_ParseTuple(args, "y*in", &view, &timeout_ms, &token))
        return NULL;
    vbl_client *handle = handle_of(client);
    int code = handle ? vbl_client_start(handle, VBL_BODY(view.buf, (size_t)view.len), timeout_ms,
                                         (void *)token, 0, &id)
                      : 0;
    PyObject *result = !handle ? NULL : code ? outcome(code) : PyLong_FromUnsignedLongLong(id);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *cancel(const struct client *client, PyObject *args)
{
    unsigned long long id;
    if (!PyArg_ParseTuple(args, "K", &id))
        return NULL;
    if (client->client)
        vbl_client_cancel(client->client, id);
    return outcome(0);
}

/* Making a tuple may run a finalizer, which may use the client. So the bytes are copied first. */
static PyObject *poll_once(const struct client *client, PyObject *Py_UNUSED(unused))
{
    struct vbl_outcome outcomes[BATCH];
    PyObject *bodies[BATCH];
    vbl_client *handle = handle_of(client);
    int count = handle ? vbl_client_wait(handle, outcomes, BATCH, 0) : 0;
    if (!handle || count < 0)
        return handle ? outcome(count) : NULL;
    for (int i = 0; i < count; i++) {
        struct vbl_outcome *each = &outcomes[i];
        if ((bodies[i] = PyBytes_FromStringAndSize(each->body.data, (Py_ssize_t)each->body.size)))
            continue;
        PyErr_Clear();
        bodies[i] = PyBytes_FromString("");
        each->status = -ENOMEM;
        each->answered = false;
    }
    PyObject *list = PyList_New(count);
    for (int i = 0; i < count; i++) {
        const struct vbl_outcome *each = &outcomes[i];
        PyObject *row = list ? Py_BuildValue("niiiO", (Py_ssize_t)each->user, -each->status,
                                             each->answered, each->may_have_run, bodies[i])
                             : NULL;
        if (!row || PyList_SetItem(list, i, row))
            Py_CLEAR(list);
        Py_DECREF(bodies[i]);
    }
    return list;
}

static PyObject *get_descriptor(const struct client *client, PyObject *Py_UNUSED(unused))
{
    vbl_client *handle = handle_of(client);
    int fd = handle ? vbl_client_fd(handle) : 0;
    return !handle ? NULL : fd < 0 ? outcome(fd) : PyLong_FromLong(fd);
}

static PyObject *get_path(const struct client *client)
{
    struct vbl_conn_info info = VBL_INIT(info, );
    const vbl_conn *conn =
        client->client && client->forks == forks ? vbl_client_conn(client->client) : NULL;
    if (conn)
        vbl_conn_info(conn, &info);
    return text(vbl_path_name(info.path));
}

static PyObject *close_client(struct client *client, PyObject *Py_UNUSED(unused))
{
    vbl_client *handle = client->client;
    client->client = NULL;
    PyThreadState *state = PyEval_SaveThread();
    vbl_client_close(handle);
    PyEval_RestoreThread(state);
    return outcome(0);
}

static void destroy(struct client *client)
{
    Py_DECREF(close_client(client, NULL));
    Py_DECREF(client->options);
    object_free(client);
}

static PyMethodDef methods[] = {
    METHOD("start", start, METH_VARARGS),       METHOD("cancel", cancel, METH_VARARGS),
    METHOD("poll", poll_once, METH_NOARGS),     METHOD("fileno", get_descriptor, METH_NOARGS),
    METHOD("close", close_client, METH_NOARGS), {0}};
static PyGetSetDef getters[] = {GETTER("path", get_path), {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {Py_tp_getset, getters}, {0}};
PyType_Spec client_spec = {"verbline._core.Client", sizeof(struct client), 0, TYPE_FLAGS, slots};
