/* doctor: this machine, then each path to an address.
 *
 * It dials each path alone, sends one message, and ends with "works" or "stops at STAGE:
 * REASON". It also lists the rails that a busy connection would get. The peer should be `listen
 * --echo` or `bench serve`, since a plain `listen` takes only the first connection.
 *
 * With --json the keys are version, devices (with ports), connection_manager, locked_memory,
 * rdma_ready and paths. Each thing checked has ok and, when that is false, fault and cure or,
 * for a path, stage and error. A port has driver, firmware and features, each with name, used,
 * amount and reason. */
#include "doctor.h"

#include <errno.h>
#include <string.h>

#include "commands.h"
#include "result.h"

#define PROBE_SIZE ((size_t)1 << 20) /* many packets and many buffers on any path */
#define RAILS_WAIT_MS 1000

struct trial {
    vbl_conn *conn;
    size_t probe_size; /* 0 until it has connected */
    bool seeks_rails;
    size_t rail_count;
    struct vbl_rail_info rails[VBL_RAILS_MAX];
    const char *error; /* if the connection's own is not the story */
};

static bool in_trial;

static bool starts_with(const char *line, const char *start)
{
    return strncmp(line, start, strlen(start)) == 0;
}

void doctor_step(const char *line)
{
    if (starts_with(line, "connection ") && strstr(line, ": "))
        line = strstr(line, ": ") + 2;
    /* The other paths are left out on purpose, and the end has a line of its own. */
    if (!in_trial || starts_with(line, "passed over ") || starts_with(line, "ended: "))
        return;
    text("  %s", line);
    json_string(NULL, line);
}

/* A close succeeds only once the peer has acknowledged everything, so no echo is needed. */
static void probe(struct trial *trial)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(trial->conn, &info);
    trial->probe_size = info.max_message < PROBE_SIZE ? info.max_message : PROBE_SIZE;
    void *room;
    if (vbl_reserve(trial->conn, trial->probe_size, &room) == 0) {
        memset(room, 'v', trial->probe_size);
        if (vbl_commit(trial->conn, trial->probe_size, 0) == 0) {
            vbl_close(trial->conn);
            return;
        }
    }
    trial->error = "the connection refused the message";
    doctor_step(vbl_last_error());
    vbl_abort(trial->conn);
}

/* A connection dials its other cards once so much has been granted. The region goes with the loop.
 */
static bool seek_rails(struct session *session, const struct trial *trial)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_region *region;
    void *zeros;
    vbl_conn_info(trial->conn, &info);
    int rails = session->args->rails;
    bool by_default = info.path == VBL_RDMA && !address_parts(session->args->address).path;
    return (rails ? rails > 1 && info.path != VBL_SHM : by_default) &&
           !vbl_region_alloc(session->loop, PROBE_SIZE, VBL_REMOTE_READ, &zeros, &region) &&
           !vbl_grant(trial->conn, region, zeros, PROBE_SIZE, VBL_REMOTE_READ, &(uint64_t){0});
}

/* Returns whether it has more than before. */
static bool take_rails(struct trial *trial)
{
    struct vbl_conn_info info = VBL_INIT(info);
    if (vbl_conn_info(trial->conn, &info) || info.rail_count <= trial->rail_count)
        return false;
    trial->rail_count = info.rail_count;
    memcpy(trial->rails, info.rails, info.rail_count * sizeof *info.rails);
    return true;
}

/* Returns the status of the connection's end. */
static int follow(struct session *session, struct trial *trial)
{
    while (!session->stopped && !session->broken) {
        const struct vbl_event *event =
            session_next(session, trial->seeks_rails ? RAILS_WAIT_MS : -1);
        if (event && event->type == VBL_CLOSED)
            return event->status;
        bool connected = event && event->type == VBL_CONNECTED;
        if (connected || (!event && trial->seeks_rails)) {
            trial->seeks_rails = connected ? seek_rails(session, trial) : take_rails(trial);
            if (!trial->seeks_rails)
                probe(trial);
        }
    }
    trial->error = "interrupted";
    return -EINTR;
}

static void show_rails(const struct trial *trial)
{
    json_open("rails", '[');
    for (const struct vbl_rail_info *rail = trial->rails; rail < trial->rails + trial->rail_count;
         rail++) {
        text("  rail%s%s: %s to %s", *rail->device ? " on " : "", rail->device, rail->local,
             rail->remote);
        json_open(NULL, '{');
        json_string("device", rail->device);
        json_string("local", rail->local);
        json_string("remote", rail->remote);
        json_close('}');
    }
    json_close(']');
}

static void show_stop(const char *stage, const char *error)
{
    text("  stops at %s: %s", stage, error);
    json_string("stage", stage);
    json_string("error", error);
}

static void show_end(const struct trial *trial, unsigned path, int status)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(trial->conn, &info);
    if (status == 0 && trial->probe_size) {
        show_rails(trial);
        text("  works%s%s: a message of %zu bytes was acknowledged", *info.device ? " on " : "",
             info.device, trial->probe_size);
        json_string("device", info.device);
        json_count("message_size", trial->probe_size);
        return;
    }
    /* That TCP is forbidden is our own doing; the news is why the other path failed. */
    const char *why_not = path == VBL_SHM ? info.why_not_shm : info.why_not_rdma;
    const char *error =
        status == -ENOPROTOOPT && (path & ~(unsigned)VBL_TCP) && *why_not ? why_not : info.error;
    show_stop(trial->probe_size ? "the full-size message" : info.stage,
              trial->error ? trial->error : error);
    if (trial->probe_size && !trial->error)
        text("  if small messages pass (verbline ping), compare the MTUs of both ends and of the "
             "switches between");
}

/* STATUS_OK if the path carried the message. */
static int try_path(struct session *session, const char *name, unsigned paths)
{
    const char *address = session->args->address;
    text("path %s to %s", name, address);
    json_open(NULL, '{');
    json_string("path", name);
    json_open("steps", '[');

    struct trial trial = {0};
    session->options.paths = paths;
    in_trial = true;
    int refusal = vbl_dial(session->loop, address, &session->options, &trial.conn);
    int status = refusal < 0 ? refusal : follow(session, &trial);
    in_trial = false;
    json_close(']');

    if (refusal < 0) {
        show_stop("the start", vbl_last_error());
    } else {
        show_end(&trial, paths, status);
        vbl_abort(trial.conn);
    }
    bool works = status == 0 && trial.probe_size;
    json_bool("ok", works);
    json_close('}');
    if (refusal == -EINVAL)
        return misuse("%s", vbl_last_error());
    return works ? STATUS_OK : STATUS_FAILED;
}

static int try_paths(struct session *session)
{
    session->options.linger_ms = session->args->timeout_ms;
    struct vbl_address_info address = address_parts(session->args->address);
    if (address.path)
        return try_path(session, address.scheme, 0);

    bool works = false;
    for (unsigned path = VBL_SHM; path <= VBL_TCP && !session->stopped; path <<= 1) {
        int status = try_path(session, vbl_path_name(path), path);
        if (status == STATUS_MISUSE)
            return status;
        works |= status == STATUS_OK;
    }
    return works && !session->stopped ? STATUS_OK : STATUS_FAILED;
}

int run_doctor(struct session *session)
{
    int status = session_keep_key(session);
    if (status != STATUS_OK)
        return status;
    json_open(NULL, '{');
    json_string("version", vbl_version());
    status = check_machine() ? STATUS_OK : STATUS_FAILED;
    if (session->args->address) {
        json_open("paths", '[');
        status = try_paths(session);
        json_close(']');
    }
    json_close('}');
    return status;
}
