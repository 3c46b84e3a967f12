/* What a connection says of itself, as tuples in the order of verbline/_info.py. */
#include "core.h"

static PyObject *try_info(void *context)
{
    struct conn *conn = context;
    struct vbl_conn_info info = VBL_INIT(info, );
    PyObject *result;
    if (!conn_enter(conn, &result))
        return result;
    vbl_conn_info(conn->conn, &info);
    size_t queued = vbl_queued(conn->conn);
    conn->path = info.path;
    /* The strings last only until another thread waits, and decoding can start the collector. */
    const char *strings[] = {info.local,       info.remote,       info.device, info.peer_node,
                             info.why_not_shm, info.why_not_rdma, info.error};
    PyObject *texts[sizeof strings / sizeof *strings];
    for (size_t i = 0; i < sizeof strings / sizeof *strings; i++)
        texts[i] = PyBytes_FromString(strings[i]);
    loop_leave(conn->item.loop);
    return Py_BuildValue("sNNNNNNNInnnNNN", vbl_path_name(info.path), texts[0], texts[1], texts[2],
                         texts[3], texts[4], texts[5], texts[6], info.epoch, info.max_message,
                         queued, info.rail_count ? info.rail_count : 1,
                         PyBool_FromLong(info.resuming), PyBool_FromLong(info.keyed),
                         PyBool_FromLong(info.encrypted));
}

PyObject *conn_info(struct conn *conn, PyObject *Py_UNUSED(unused))
{
    return await(conn->item.loop, Py_None, try_info, conn);
}

static PyObject *try_counters(void *context)
{
    struct conn *conn = context;
    struct vbl_counters counters = VBL_INIT(counters, );
    PyObject *result;
    if (!conn_enter(conn, &result))
        return result;
    vbl_conn_counters(conn->conn, &counters);
    loop_leave(conn->item.loop);
    return Py_BuildValue("KKKKKKK", counters.messages_sent, counters.messages_received,
                         counters.bytes_sent, counters.bytes_received, counters.transfers,
                         counters.direct_bytes, counters.lent_bytes);
}

PyObject *conn_counters(struct conn *conn, PyObject *Py_UNUSED(unused))
{
    return await(conn->item.loop, Py_None, try_counters, conn);
}
