/* A server of verbline/call.h. Its thread only queues requests for Python's, and never needs the
 * GIL. */
#include "core.h"

#include <pthread.h>

struct server {
    PyObject base;
    vbl_server *server; /* It is NULL once it is closed. */
    PyObject *options;  /* They may have its keyring. */
    unsigned forks;

    pthread_mutex_t lock; /* It guards the rest. */
    pthread_cond_t changed;
    vbl_request *first, *last; /* Each has the next as its user pointer. */
    bool is_closed;
};

struct request {
    PyObject base;
    vbl_request *request; /* It is NULL once it is answered. */
};

/* ---- Requests ---- */

static void turn_away(vbl_request *request, int status, const char *why)
{
    vbl_reply(request, status, VBL_BODY(why, strlen(why)));
}

static PyObject *reply(struct request *request, PyObject *args)
{
    Py_buffer view;
    int number;
    if (!PyArg_ParseTuple(args, "iy*", &number, &view))
        return NULL;
    vbl_request *handle = request->request;
    request->request = NULL;
    if (handle)
        vbl_reply(handle, number < 0 ? -EIO : -number, VBL_BODY(view.buf, (size_t)view.len));
    PyBuffer_Release(&view);
    return PyBool_FromLong(handle != NULL);
}

static PyObject *get_abandoned(const struct request *request)
{
    return PyBool_FromLong(request->request && vbl_request_abandoned(request->request));
}

static void destroy_request(struct request *request)
{
    if (request->request)
        turn_away(request->request, -EIO, "the handler dropped the request without a reply");
    object_free(request);
}

static PyMethodDef request_methods[] = {METHOD("reply", reply, METH_VARARGS), {0}};
static PyGetSetDef request_getters[] = {GETTER("abandoned", get_abandoned), {0}};
static PyType_Slot request_slots[] = {{Py_tp_dealloc, destroy_request},
                                      {Py_tp_methods, request_methods},
                                      {Py_tp_getset, request_getters},
                                      {0}};
PyType_Spec request_spec = {"verbline._core.Request", sizeof(struct request), 0, TYPE_FLAGS,
                            request_slots};

/* ---- The server ---- */

static void enqueue(void *context, vbl_request *request)
{
    struct server *server = context;
    pthread_mutex_lock(&server->lock);
    if (server->first)
        server->last->user = request;
    else
        server->first = request;
    server->last = request;
    pthread_mutex_unlock(&server->lock);
    pthread_cond_signal(&server->changed);
}

/* Waits for one, and returns NULL if the server is closed and has none left. */
static vbl_request *dequeue(struct server *server)
{
    pthread_mutex_lock(&server->lock);
    while (!server->first && !server->is_closed)
        pthread_cond_wait(&server->changed, &server->lock);
    vbl_request *request = server->first;
    server->first = request ? request->user : NULL;
    pthread_mutex_unlock(&server->lock);
    return request;
}

PyObject *server_open(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *address;
    PyObject *dict, *loop_dict;
    struct vbl_options connection = VBL_INIT(connection, );
    struct vbl_loop_options loop = VBL_INIT(loop, );
    struct vbl_server_options options =
        VBL_INIT(options, .handler = enqueue, .connection = &connection, .loop = &loop);
    if (!PyArg_ParseTuple(args, "sO!O!iini", &address, &PyDict_Type, &dict, &PyDict_Type,
                          &loop_dict, &options.max_clients, &options.max_requests,
                          &options.max_bytes, &options.drain_ms) ||
        !read_options(dict, &connection) || !read_loop_options(loop_dict, &loop))
        return NULL;
    connection.large = 0;
    struct server *server = options.context = object_new(server_type);
    if (!server)
        return PyErr_NoMemory();
    server->options = Py_NewRef(dict);
    server->forks = forks;
    pthread_mutex_init(&server->lock, NULL);
    pthread_cond_init(&server->changed, NULL);
    PyThreadState *state = PyEval_SaveThread();
    int code = vbl_server_open(&server->server, address, &options);
    PyEval_RestoreThread(state);
    if (!code)
        return &server->base;
    outcome(code);
    Py_DECREF(&server->base);
    return NULL;
}

static PyObject *take(struct server *server, PyObject *Py_UNUSED(unused))
{
    if (server->forks != forks)
        return outcome(0);
    PyThreadState *state = PyEval_SaveThread();
    vbl_request *handle = dequeue(server);
    PyEval_RestoreThread(state);
    if (!handle)
        return outcome(0);
    struct request *request = object_new(request_type);
    if (!request) {
        turn_away(handle, -ENOMEM, "the server is out of memory");
        return PyErr_NoMemory();
    }
    request->request = handle;
    return Py_BuildValue(
        "NNNN", request,
        PyBytes_FromStringAndSize(handle->body.data, (Py_ssize_t)handle->body.size),
        text(handle->remote), text(handle->peer_node));
}

static PyObject *drain(const struct server *server, PyObject *Py_UNUSED(unused))
{
    if (server->server)
        vbl_server_drain(server->server);
    return outcome(0);
}

static PyObject *get_drained(const struct server *server)
{
    return PyBool_FromLong(!server->server || server->forks != forks ||
                           !vbl_server_wait(server->server, 0));
}

static PyObject *get_address(const struct server *server)
{
    return text(server->server ? vbl_server_address(server->server) : "");
}

static PyObject *close_server(struct server *server, PyObject *Py_UNUSED(unused))
{
    vbl_server *handle = server->server;
    if (!handle || server->forks != forks)
        return outcome(0);
    server->server = NULL;
    PyThreadState *state = PyEval_SaveThread();
    vbl_server_close(handle);
    pthread_mutex_lock(&server->lock);
    server->is_closed = true;
    pthread_mutex_unlock(&server->lock);
    pthread_cond_broadcast(&server->changed);
    for (vbl_request *request; (request = dequeue(server));)
        turn_away(request, -ESHUTDOWN, "");
    PyEval_RestoreThread(state);
    return outcome(0);
}

static void destroy(struct server *server)
{
    Py_DECREF(close_server(server, NULL));
    Py_DECREF(server->options);
    object_free(server);
}

static PyMethodDef methods[] = {METHOD("take", take, METH_NOARGS),
                                METHOD("drain", drain, METH_NOARGS),
                                METHOD("close", close_server, METH_NOARGS),
                                {0}};
static PyGetSetDef getters[] = {
    GETTER("address", get_address), GETTER("drained", get_drained), {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {Py_tp_getset, getters}, {0}};
PyType_Spec server_spec = {"verbline._core.Server", sizeof(struct server), 0, TYPE_FLAGS, slots};
