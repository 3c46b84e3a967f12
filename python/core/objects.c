/* Errors, and what all the types share. */
#include "core.h"

PyTypeObject *loop_type, *conn_type, *listener_type, *operation_type, *region_type;
PyTypeObject *keyring_type, *client_type, *server_type, *request_type;
unsigned long exiting_thread;
unsigned forks;

PyObject *text(const char *string)
{
    return PyUnicode_DecodeUTF8(string, (Py_ssize_t)strlen(string), "backslashreplace");
}

PyObject *fail(int code, const char *sentence)
{
    /* A daemon thread whose connection is closed under it then ends without a traceback. */
    if (exiting_thread && exiting_thread != PyThread_get_thread_ident())
        return PyErr_Format(PyExc_SystemExit, "%s", sentence);
    /* OSError chooses its subclass by the number. */
    PyObject *error = PyObject_CallFunction(PyExc_OSError, "iN", -code, text(sentence));
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *outcome(int code)
{
    return code < 0 ? fail(code, vbl_last_error()) : Py_NewRef(Py_None);
}

void *object_new(PyTypeObject *type)
{
    PyObject *object = PyType_GenericAlloc(type, 0);
    if (!object)
        PyErr_Clear();
    return object;
}

void object_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}

void *item_new(PyTypeObject *type, struct loop *loop)
{
    struct item *item = object_new(type);
    if (item)
        item->loop = (struct loop *)Py_NewRef(&loop->base);
    return item;
}

void item_free(struct item *item)
{
    Py_DECREF(&item->loop->base);
    object_free(item);
}

void item_changed(struct item *item)
{
    if (!item->loop->is_polled || item->is_news)
        return;
    Py_INCREF(&item->base);
    item->is_news = true;
    item->next_news = item->loop->news;
    item->loop->news = item;
}

void item_keep(struct item *item, struct vbl_list *list)
{
    Py_INCREF(&item->base);
    vbl_list_append(list, &item->node);
}

void item_spend(struct item *item)
{
    item_changed(item);
    vbl_list_move(&item->loop->spent, &item->node);
}
