/* The module's functions, and its start. verbline/_core.pyi lists what it has. */
#include "core.h"

#include <pthread.h>

static PyObject *keygen(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *file;
    return PyArg_ParseTuple(args, "y", &file) ? outcome(vbl_keygen(file)) : NULL;
}

static PyObject *notify(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *state;
    return PyArg_ParseTuple(args, "s", &state) ? outcome(vbl_notify(state)) : NULL;
}

static PyObject *begin_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    exiting_thread = PyThread_get_thread_ident();
    return outcome(0);
}

/* A child must not keep its parent's ports and connections open. */
static void after_fork(void)
{
    forks++;
    vbl_drop_inherited();
}

static bool add_type(PyObject *module, PyTypeObject **type, PyType_Spec *spec)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && !PyModule_AddType(module, *type);
}

PyMODINIT_FUNC PyInit__core(void)
{
    static PyMethodDef functions[] = {METHOD("open_loop", loop_new, METH_VARARGS),
                                      METHOD("register", region_register, METH_O),
                                      METHOD("allocate", region_allocate, METH_O),
                                      METHOD("keygen", keygen, METH_VARARGS),
                                      METHOD("notify", notify, METH_VARARGS),
                                      METHOD("open_keyring", keyring_open, METH_VARARGS),
                                      METHOD("open_client", client_open, METH_VARARGS),
                                      METHOD("open_server", server_open, METH_VARARGS),
                                      METHOD("begin_exit", begin_exit, METH_NOARGS),
                                      {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "verbline._core",
                                     .m_size = -1, .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    if (module && add_type(module, &loop_type, &loop_spec) &&
        add_type(module, &conn_type, &conn_spec) &&
        add_type(module, &listener_type, &listener_spec) &&
        add_type(module, &operation_type, &operation_spec) &&
        add_type(module, &region_type, &region_spec) &&
        add_type(module, &keyring_type, &keyring_spec) &&
        add_type(module, &client_type, &client_spec) &&
        add_type(module, &server_type, &server_spec) &&
        add_type(module, &request_type, &request_spec) &&
        !PyModule_AddStringConstant(module, "VERSION", vbl_version()) &&
        !PyModule_AddIntConstant(module, "MORE", VBL_MORE) &&
        !PyModule_AddIntConstant(module, "BORROW", VBL_BORROW) &&
        (!pthread_atfork(NULL, NULL, after_fork) || PyErr_NoMemory()))
        return module;
    Py_XDECREF(module);
    return NULL;
}
