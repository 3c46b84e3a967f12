/* Fills the library's option structs from keywords. */
#include "core.h"

enum kind { FLAG, NUMBER, SIZE, TEXT, PATHS, DATA, KEYRING };

struct option {
    const char *name;
    enum kind kind;
    size_t offset;
};

/* clang-format off */
#define CONN(name, kind) {#name, kind, offsetof(struct vbl_options, name)}
#define LOOP(name, kind) {#name, kind, offsetof(struct vbl_loop_options, name)}

static const struct option conn_options[] = {
    CONN(paths, PATHS), CONN(data, DATA),
    CONN(max_message, SIZE), CONN(send_queue, SIZE), CONN(window, SIZE), CONN(rdma_recv_size, SIZE),
    CONN(node, TEXT), CONN(peer_node, TEXT), CONN(source, TEXT), CONN(key_file, TEXT),
    CONN(networks, TEXT), CONN(users, TEXT), CONN(rdma_device, TEXT),
    CONN(encrypt, FLAG), CONN(trust_network, FLAG), CONN(privileged_port, FLAG), CONN(framed, FLAG),
    CONN(lend, FLAG), CONN(restartable, FLAG), CONN(keyring, KEYRING),
    CONN(timeout_ms, NUMBER), CONN(linger_ms, NUMBER), CONN(liveness_ms, NUMBER),
    CONN(resume_ms, NUMBER), CONN(ack_deadline_ms, NUMBER), CONN(backlog, NUMBER),
    CONN(max_pending, NUMBER), CONN(tos, NUMBER), CONN(rails, NUMBER), CONN(tcp_rails, NUMBER),
    CONN(rdma_ack_timeout, NUMBER), CONN(rdma_retries, NUMBER), CONN(rdma_rnr_retries, NUMBER),
    CONN(rdma_send_depth, NUMBER), CONN(rdma_recv_depth, NUMBER), CONN(rdma_device_port, NUMBER),
    CONN(rdma_gid_index, NUMBER), CONN(rdma_service_level, NUMBER), CONN(rdma_mtu, NUMBER),
    CONN(rdma_read_depth, NUMBER), CONN(rdma_responder_depth, NUMBER),
    {0}};

static const struct option loop_options[] = {
    LOOP(pinned_budget, SIZE), LOOP(reassembly_budget, SIZE), LOOP(reassembly_timeout_ms, NUMBER),
    LOOP(spin_us, NUMBER),
    {0}};
/* clang-format on */

static const char *const expected[] = {[FLAG] = "True or False",
                                       [NUMBER] = "a whole number from 0",
                                       [SIZE] = "a size above 0, such as 4096 or '4MiB'",
                                       [TEXT] = "a string without NUL",
                                       [PATHS] = "some of shm, rdma and tcp",
                                       [DATA] = "bytes",
                                       [KEYRING] = "a verbline.Keyring"};

static bool read_size(PyObject *value, size_t *size)
{
    if (PyBytes_Check(value))
        return !vbl_parse_size(PyBytes_AsString(value), size) && *size;
    Py_ssize_t number = PyNumber_AsSsize_t(value, PyExc_OverflowError);
    *size = (size_t)number;
    return number > 0;
}

/* Python has turned strings into bytes, and the paths into their bits. */
static bool read_value(PyObject *value, enum kind kind, void *field)
{
    Py_ssize_t number = 0;
    switch (kind) {
    case FLAG:
        *(bool *)field = value == Py_True;
        return PyBool_Check(value);
    case SIZE:
        return read_size(value, field);
    case TEXT:
        return !PyBytes_AsStringAndSize(value, field, NULL);
    case DATA:
        return !PyBytes_AsStringAndSize(value, field, &number);
    case KEYRING:
        if (Py_IS_TYPE(value, keyring_type))
            *(vbl_keyring **)field = ((struct keyring *)value)->keyring;
        return Py_IS_TYPE(value, keyring_type);
    default:
        number = PyNumber_AsSsize_t(value, PyExc_OverflowError);
        *(int *)field = number ? (int)number : VBL_OFF;
        return number >= (kind == PATHS) && number <= INT_MAX;
    }
}

static bool read_all(PyObject *dict, const struct option *options, void *to)
{
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &value);) {
        const struct option *option = options;
        while (option->name && PyUnicode_CompareWithASCIIString(name, option->name))
            option++;
        if (!option->name)
            return PyErr_Format(PyExc_TypeError, "verbline has no option %R", name);
        if (!read_value(value, option->kind, (char *)to + option->offset)) {
            bool is_type = PyErr_ExceptionMatches(PyExc_TypeError) || option->kind == FLAG ||
                           option->kind == KEYRING;
            PyErr_Clear();
            return PyErr_Format(is_type ? PyExc_TypeError : PyExc_ValueError, "%s takes %s",
                                option->name, expected[option->kind]);
        }
    }
    return true;
}

bool read_options(PyObject *dict, struct vbl_options *options)
{
    if (!read_all(dict, conn_options, options))
        return false;
    if (options->data)
        options->data_size = (size_t)PyBytes_Size(PyDict_GetItemString(dict, "data"));
    options->large = LONG_BYTES;
    return true;
}

bool read_loop_options(PyObject *dict, struct vbl_loop_options *options)
{
    return read_all(dict, loop_options, options);
}
