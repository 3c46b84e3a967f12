/* What both ends say in their hello, and what they make of the other's. */
#include "conn/conn.h"

struct vbl_control vbl_conn_hello(const struct vbl_settings *settings)
{
    return (struct vbl_control){.version = VBL_PROTOCOL,
                                .oldest_version = VBL_PROTOCOL,
                                .max_message = settings->options.max_message,
                                .window = settings->options.window,
                                .paths = settings->options.paths,
                                .resume_ms = (uint64_t)settings->options.resume_ms,
                                .node = vbl_span_of(settings->node)};
}

const char *vbl_hello_fault(const struct vbl_control *hello)
{
    if (hello->version < VBL_PROTOCOL || hello->oldest_version > VBL_PROTOCOL)
        return "the two ends have no protocol version in common (upgrade the older one)";
    if (!hello->max_message || hello->window < VBL_WINDOW_LEAST)
        return "the hello's limits are out of range";
    return NULL;
}

void vbl_conn_agree(vbl_conn *conn, const struct vbl_control *hello)
{
    vbl_copy(conn->peer_node, hello->node.data, hello->node.size);
    int *resume_ms = &conn->settings.options.resume_ms;
    *resume_ms = (int)VBL_MIN((uint64_t)*resume_ms, hello->resume_ms);
    conn->max_message = (size_t)VBL_MIN(conn->max_message, hello->max_message);
    vbl_stream_start(&conn->stream, (size_t)VBL_MIN(conn->settings.options.window, hello->window),
                     conn->max_message);
    vbl_conn_log(
        conn, VBL_LOG_DEBUG,
        "agreed with node '%s': messages of %zu bytes, a window of %zu, resuming for %d ms",
        conn->peer_node, conn->max_message, (size_t)conn->stream.window, *resume_ms);
}

void vbl_conn_log_reason(vbl_conn *conn, enum vbl_path_kind path)
{
    if (conn->link && path < conn->facts.kind && !conn->settings.scheme)
        vbl_conn_log(conn, VBL_LOG_INFO, "passed over %s: %s", vbl_path_name(path),
                     vbl_conn_why_not(conn, path));
}

static void take_reason(vbl_conn *conn, enum vbl_path_kind path, struct vbl_span reason)
{
    char text[VBL_TEXT_MAX];
    vbl_span_text(reason, text, sizeof text);
    if (!*text || !strcmp(text, vbl_conn_why_not(conn, path)))
        return;
    memcpy(vbl_conn_why_not(conn, path), text, strlen(text) + 1);
    vbl_conn_log_reason(conn, path);
}

void vbl_conn_take_reasons(vbl_conn *conn, const struct vbl_control *control)
{
    take_reason(conn, VBL_SHM, control->why_not_shm);
    take_reason(conn, VBL_RDMA, control->why_not_rdma);
}
