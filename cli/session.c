#include "session.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "metrics.h"
#include "report.h"

static void on_log(void *context, enum vbl_log_level level, const char *line)
{
    const struct session *session = context;
    (void)level;
    if (session->step)
        session->step(line);
    else
        say("verbline: %s", line);
}

static int pin(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET((size_t)cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set) < 0)
        return fail("cannot run on processor %d: it is missing, or not allowed to this process",
                    cpu);
    return STATUS_OK;
}

/* To the library, 0 means the default. */
static int time_option(option_set given, int ms)
{
    return given && !ms ? VBL_OFF : ms;
}

int session_open_loop(struct session *session)
{
    struct vbl_loop_options options = VBL_INIT(
        options, .log = on_log, .log_context = session,
        .log_level = session->args->verbose || session->step ? VBL_LOG_DEBUG : VBL_LOG_WARNING);
    /* The library then prints its log itself. */
    const char *shown = secure_getenv("VERBLINE_LOG");
    if (shown && *shown && options.log_level == VBL_LOG_WARNING)
        options.log = NULL;
    if (vbl_loop_open(&session->loop, &options) < 0)
        return fail("%s", vbl_last_error());
    return STATUS_OK;
}

int session_open(struct session *session, const struct args *args, void (*step)(const char *))
{
    *session = (struct session){
        .args = args,
        .address = args->address,
        .step = step,
        .options = VBL_INIT(
            session->options, .timeout_ms = args->timeout_ms, .lend = args->lend,
            .rails = args->rails, .tcp_rails = args->rails, .key_file = args->key_file,
            .encrypt = args->encrypt, .trust_network = args->trust_network, .users = args->users,
            .restartable = args->restartable, .ack_deadline_ms = args->ack_deadline_ms,
            .liveness_ms = time_option(args->given & OPT(LIVENESS), args->liveness_ms),
            .resume_ms = time_option(args->given & OPT(RESUME), args->resume_ms)),
    };
    if ((args->given & OPT(CPU)) && pin(args->cpu) != STATUS_OK)
        return STATUS_FAILED;
    if (session_open_loop(session) != STATUS_OK)
        return STATUS_FAILED;
    catch_signals(session->loop);
    return STATUS_OK;
}

void session_close(struct session *session)
{
    catch_signals(NULL);
    metrics_stop();
    progress_clear();
    vbl_loop_close(session->loop);
    vbl_keyring_close(session->keyring);
}

static int refused(int error)
{
    return error == -EINVAL ? misuse("%s", vbl_last_error()) : fail("%s", vbl_last_error());
}

int session_keep_key(struct session *session)
{
    const struct values *files = &session->args->key_files;
    if (session->keyring || !files->count)
        return STATUS_OK;
    int error = vbl_keyring_open(&session->keyring, *files->at);
    for (int i = 1; i < files->count && !error; i++)
        error = vbl_keyring_add(session->keyring, files->at[i]);
    if (error < 0)
        return refused(error);
    session->options.key_file = NULL;
    session->options.keyring = session->keyring;
    return STATUS_OK;
}

void session_become_server(const struct session *session)
{
    if (session->keyring && !session->serves_once)
        catch_hang_ups();
    if (vbl_notify("READY=1") < 0)
        fail("%s", vbl_last_error());
}

static void reload_keys(const struct session *session)
{
    if (vbl_keyring_reload(session->keyring) < 0)
        fail("%s", vbl_last_error());
    else
        say("reloaded the keys");
}

struct vbl_address_info address_parts(const char *address)
{
    struct vbl_address_info parts = VBL_INIT(parts);
    vbl_parse_address(address, 0, &parts);
    return parts;
}

static bool names_its_path(const struct session *session)
{
    return address_parts(session->address).path != 0;
}

int session_listen(struct session *session)
{
    int status = session_keep_key(session);
    if (status != STATUS_OK)
        return status;
    int error = vbl_listen(session->loop, session->address, &session->options, &session->listener);
    if (error < 0)
        return refused(error);
    if ((status = metrics_start(session, NULL, NULL)) != STATUS_OK)
        return status;
    session_become_server(session);
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener_info(session->listener, &info);
    say("listening on %s", info.address);
    if (names_its_path(session))
        return STATUS_OK;
    if (*info.why_not_shm)
        say("  without shm: %s", info.why_not_shm);
    if (*info.why_not_rdma)
        say("  without rdma: %s", info.why_not_rdma);
    return STATUS_OK;
}

int session_dial(struct session *session, vbl_conn **conn)
{
    int status = session_keep_key(session);
    if (status != STATUS_OK)
        return status;
    int error = vbl_dial(session->loop, session->address, &session->options, conn);
    return error < 0 ? refused(error) : STATUS_OK;
}

void turn_down(vbl_conn *conn, const char *reason)
{
    if (vbl_reject(conn, reason, strnlen(reason, VBL_DATA_MAX)) < 0)
        vbl_abort(conn);
}

void session_say_path(struct session *session, const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(event->conn, &info);
    if (event->type == VBL_RESUMING) {
        say("resuming the connection to %s", info.remote);
        return;
    }
    say("%sconnected via %s to %s%s%s%s", event->type == VBL_PATH ? "now " : "",
        vbl_path_name(info.path), info.remote, *info.device ? " on " : "", info.device,
        info.encrypted ? ", encrypted"
        : info.keyed   ? ", keyed"
                       : "");
    if (names_its_path(session))
        return;
    if (*info.why_not_shm)
        say("  not shm: %s", info.why_not_shm);
    *session->why_not_rdma = 0;
    session_say_late_reason(session, event->conn);
}

void session_say_late_reason(struct session *session, const vbl_conn *conn)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    char *said = session->why_not_rdma;
    if (names_its_path(session) || !*info.why_not_rdma ||
        strncmp(said, info.why_not_rdma, sizeof session->why_not_rdma - 1) == 0)
        return;
    snprintf(said, sizeof session->why_not_rdma, "%s", info.why_not_rdma);
    say("  not rdma: %s", said);
}

bool session_refill(struct session *session, int timeout_ms)
{
    int count = 0;
    if (!caught_signal() && !session->broken)
        count = vbl_wait(session->loop, session->events, SESSION_EVENTS, timeout_ms);
    session->stopped = caught_signal();
    if (take_hang_up())
        reload_keys(session);
    if (count < 0) {
        fail("%s", vbl_last_error());
        session->broken = true;
    }
    session->next = 0;
    session->count = count > 0 ? count : 0;
    return count > 0;
}

struct vbl_event *session_next_by(struct session *session, uint64_t end_ns)
{
    uint64_t now = now_ns(), ms = now < end_ns ? (end_ns - now + 999999) / 1000000 : 0;
    return session_next(session, ms < INT_MAX ? (int)ms : INT_MAX);
}

struct vbl_event *session_await(struct session *session, enum vbl_event_type type, int timeout_ms)
{
    struct vbl_event *event;
    while ((event = session_next(session, timeout_ms)) && event->type != type) {
        if (event->type == VBL_PATH || event->type == VBL_RESUMING)
            session_say_path(session, event);
        if (event->type == VBL_CLOSED) {
            fail_closed(event);
            session->broken = true;
            return NULL;
        }
    }
    return event;
}

bool session_send(struct session *session, vbl_conn *conn, const void *data, size_t size, int flags)
{
    int error;
    while ((error = vbl_send(conn, data, size, flags)) < 0) {
        if (error != -EAGAIN && error != -EPIPE) {
            fail("%s", vbl_last_error());
            session->broken = true;
            return false;
        }
        /* After -EPIPE this runs into VBL_CLOSED, which has the reason. */
        if (!session_await(session, VBL_WRITABLE, -1))
            return false;
    }
    return true;
}

int session_hang_up(struct session *session, vbl_conn *conn)
{
    vbl_close(conn);
    const struct vbl_event *event = session_await(session, VBL_CLOSED, -1);
    if (!event) {
        vbl_abort(conn);
        return session_cut_short(session);
    }
    return event->status < 0 ? fail_closed(event) : STATUS_OK;
}

int session_cut_short(const struct session *session)
{
    /* ssh ends its ProxyCommand with SIGHUP after every session, which is no news. */
    return session->broken || caught_signal() == SIGHUP ? STATUS_FAILED : fail("interrupted");
}

void *message_for(const vbl_conn *conn, size_t size)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    if (size > info.max_message) {
        fail("a message of %zu bytes is too long: the connection takes %zu", size,
             info.max_message);
        return NULL;
    }
    void *message = malloc(size);
    if (!message) {
        fail("out of memory");
        return NULL;
    }
    return memset(message, 'v', size);
}

bool may_yet_rise(const vbl_conn *conn)
{
    static const char pending[] = "still being tried";
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    return strstr(info.why_not_shm, pending) || strstr(info.why_not_rdma, pending);
}

const char *path_of(const vbl_conn *conn)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(conn, &info);
    return vbl_path_name(info.path);
}
