/* What both ends say in their hello, and what they make of the other's. */
#include <limits.h>
#include <signal.h>
#include <unistd.h>

#include "base/system.h"
#include "conn/conn.h"

uint64_t vbl_host_id(void)
{
    /* It is hashed, since the boot id is nobody else's business. */
    struct vbl_pid_space space;
    uint8_t hash[VBL_PROOF_SIZE];
    memset(&space, 0, sizeof space);
    return vbl_pid_space_read(&space) && vbl_hmac((const uint8_t[VBL_SECRET_SIZE]){"verbline"},
                                                  &space, sizeof space, hash)
               ? vbl_get64(hash)
               : 0;
}

struct vbl_control vbl_hello_make(const vbl_conn *conn)
{
    const struct vbl_settings *settings = &conn->settings;
    const struct vbl_options *options = &settings->options;
    unsigned features = VBL_ENCRYPTS_BY_PATH | VBL_TAKES_BATCHES |
                        (options->confirm_eof ? VBL_CONFIRMS_EOF : 0) |
                        (options->lend && !options->stream ? VBL_TAKES_LOANS : 0);
    bool may_be_near = conn->role->dials || conn->params.peer_pid;
    return (struct vbl_control){.version = VBL_PROTOCOL,
                                .oldest_version = VBL_PROTOCOL,
                                .max_message = options->max_message,
                                .window = options->window,
                                .paths = options->paths,
                                .resume_ms = (uint64_t)options->resume_ms,
                                .features = features,
                                .rails = (uint64_t)options->rails,
                                .host = may_be_near ? vbl_conn_loop_of(conn->loop)->host_id : 0,
                                .pid = may_be_near ? (uint64_t)getpid() : 0,
                                .node = vbl_span_of(settings->node)};
}

/* Returns the peer's pid, or 0 if it is not on this host. Copies of a running virtual machine have
 * the same host id, so the process must be seen here too. */
static pid_t find_process(const vbl_conn *conn, const struct vbl_control *hello)
{
    uint64_t host = vbl_conn_loop_of(conn->loop)->host_id;
    if (!host || hello->host != host || !hello->pid || hello->pid > INT_MAX)
        return 0;
    return !kill((pid_t)hello->pid, 0) || errno == EPERM ? (pid_t)hello->pid : 0;
}

const char *vbl_hello_fault(const struct vbl_control *hello)
{
    if (hello->version < VBL_PROTOCOL || hello->oldest_version > VBL_PROTOCOL)
        return "the two ends have no protocol version in common (upgrade the older one)";
    if (!hello->max_message || hello->window < VBL_WINDOW_MIN)
        return "the hello's limits are out of range";
    return NULL;
}

void vbl_hello_agree(vbl_conn *conn, const struct vbl_control *hello)
{
    vbl_copy(conn->params.peer_node, hello->node.data, hello->node.size);
    conn->params.peer_pid = find_process(conn, hello);
    conn->params.peer_features = (unsigned)hello->features;
    conn->params.rails =
        (unsigned)VBL_MIN((uint64_t)conn->settings.options.rails, VBL_MAX(hello->rails, 1));
    int *resume_ms = &conn->settings.options.resume_ms;
    *resume_ms = (int)VBL_MIN((uint64_t)*resume_ms, hello->resume_ms);
    conn->params.max_message = (size_t)VBL_MIN(conn->params.max_message, hello->max_message);
    vbl_stream_start(&conn->stream, (size_t)VBL_MIN(conn->settings.options.window, hello->window),
                     conn->params.max_message);
    vbl_conn_log(
        conn, VBL_LOG_DEBUG,
        "agreed with node '%s': messages of %zu bytes, a window of %zu, resuming for %d ms",
        conn->params.peer_node, conn->params.max_message, (size_t)conn->stream.window, *resume_ms);
}

/* With a key, the secret is never sent: both ends take it from their TLS session. */
int vbl_hello_draw_secret(vbl_conn *conn, const struct vbl_link *link, uint64_t *last_id)
{
    struct vbl_error error;
    if (vbl_random(&conn->params.id, sizeof conn->params.id, &error) ||
        vbl_random(conn->params.secret, VBL_SECRET_SIZE, &error))
        return error.code;
    if (*last_id)
        conn->params.id = (uint64_t)vbl_listener_tag(*last_id) << 32 | (uint32_t)(*last_id + 1);
    *last_id = conn->params.id;
    if (link->keyed)
        memcpy(conn->params.secret, link->challenge.exporter, VBL_SECRET_SIZE);
    return 0;
}

void vbl_hello_take_secret(vbl_conn *conn, const struct vbl_link *link,
                           const struct vbl_control *welcome)
{
    conn->params.id = welcome->id;
    memcpy(conn->params.secret, link->keyed ? link->challenge.exporter : welcome->secret.data,
           VBL_SECRET_SIZE);
}
