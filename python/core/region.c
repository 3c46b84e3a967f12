/* A region is a buffer that is registered, or shared memory, which it offers as a buffer. Each use
 * of it has a reference, so it is closed only once the library has let go. */
#include "core.h"

#include <sys/mman.h>

#define ALL_RIGHTS (VBL_REMOTE_READ | VBL_REMOTE_WRITE | VBL_LOCAL_WRITE)

static struct vbl_list shared = {&shared, &shared};

static struct region *make(void)
{
    struct region *region = object_new(region_type);
    if (!region)
        return (void *)PyErr_NoMemory();
    region->forks = forks;
    return region;
}

static PyObject *finish(struct region *region, int code)
{
    if (!code)
        return &region->base;
    outcome(code);
    Py_DECREF(&region->base);
    return NULL;
}

PyObject *region_allocate(PyObject *Py_UNUSED(module), PyObject *size)
{
    size_t bytes = PyLong_AsSize_t(size);
    struct region *region = PyErr_Occurred() ? NULL : make();
    if (!region)
        return NULL;
    void *memory;
    int code = vbl_region_alloc(NULL, bytes, ALL_RIGHTS, &memory, &region->region);
    if (!code) {
        /* An array that a forked child has inherited must not crash it. */
        madvise(memory, bytes, MADV_DOFORK);
        region->memory = memory;
        region->size = bytes;
        vbl_list_append(&shared, &region->node);
    }
    return finish(region, code);
}

PyObject *region_register(PyObject *Py_UNUSED(module), PyObject *buffer)
{
    struct region *region = make();
    if (!region || PyObject_GetBuffer(buffer, &region->view, PyBUF_SIMPLE)) {
        Py_XDECREF((PyObject *)region);
        return NULL;
    }
    region->memory = region->view.buf;
    region->size = (size_t)region->view.len;
    VBL_EACH (whole, struct region, &shared, node) {
        size_t at = (uintptr_t)region->memory - (uintptr_t)whole->memory;
        if (whole->forks == forks && at < whole->size && region->size <= whole->size - at) {
            region->whole = (struct region *)Py_NewRef(&whole->base);
            region->region = whole->region;
            return &region->base;
        }
    }
    /* A message that found it by address would use it without a reference. */
    int rights = (region->view.readonly ? VBL_REMOTE_READ : ALL_RIGHTS) | VBL_UNLISTED;
    return finish(region,
                  vbl_region_open(NULL, region->memory, region->size, rights, &region->region));
}

static int get_buffer(struct region *region, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, &region->base, region->memory, (Py_ssize_t)region->size,
                             region->view.readonly, flags);
}

static PyObject *get_size(const struct region *region)
{
    return PyLong_FromSize_t(region->size);
}

static void destroy(struct region *region)
{
    if (vbl_listed(&region->node))
        vbl_list_remove(&region->node);
    /* If it is still in use, keeping the memory for good is the lesser harm. */
    if (region->whole || !vbl_region_close(region->region))
        PyBuffer_Release(&region->view);
    Py_XDECREF((PyObject *)region->whole);
    object_free(region);
}

static PyGetSetDef getters[] = {GETTER("size", get_size), {0}};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, destroy}, {Py_bf_getbuffer, get_buffer}, {Py_tp_getset, getters}, {0}};
PyType_Spec region_spec = {"verbline._core.Region", sizeof(struct region), 0, TYPE_FLAGS, slots};
