/* A keyring, for the option of that name. */
#include "core.h"

PyObject *keyring_open(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *files[VBL_KEYS_MAX + 1] = {0};
    if (!PyArg_ParseTuple(args, "y|yyy", &files[0], &files[1], &files[2], &files[3]))
        return NULL;
    struct keyring *keyring = object_new(keyring_type);
    if (!keyring)
        return PyErr_NoMemory();
    PyThreadState *state = PyEval_SaveThread();
    int code = vbl_keyring_open(&keyring->keyring, *files);
    for (const char **file = files + 1; *file && !code; file++)
        code = vbl_keyring_add(keyring->keyring, *file);
    PyEval_RestoreThread(state);
    if (!code)
        return &keyring->base;
    outcome(code);
    Py_DECREF(&keyring->base);
    return NULL;
}

static PyObject *reload(const struct keyring *keyring, PyObject *Py_UNUSED(unused))
{
    PyThreadState *state = PyEval_SaveThread();
    int code = vbl_keyring_reload(keyring->keyring);
    PyEval_RestoreThread(state);
    return outcome(code);
}

static void destroy(struct keyring *keyring)
{
    vbl_keyring_close(keyring->keyring);
    object_free(keyring);
}

static PyMethodDef methods[] = {METHOD("reload", reload, METH_NOARGS), {0}};
static PyType_Slot slots[] = {{Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0}};
PyType_Spec keyring_spec = {"verbline._core.Keyring", sizeof(struct keyring), 0, TYPE_FLAGS, slots};
