/* The listening rank echoes short messages and drops long ones. So an echo also says that all
 * that went before it has arrived. */
#include <errno.h>
#include <string.h>

#include "../histogram.h"
#include "../report.h"
#include "mesh.h"

#define SHORT_SIZE 64
#define LONG_SIZE ((size_t)256 << 10)
#define LEAST_SAMPLES 5
#define WARM_UP_SHARE 4 /* a quarter of the measuring time */

/* Never freed: a connection may borrow it until its last event. */
static char message[LONG_SIZE];

struct probe {
    struct mesh *mesh;
    vbl_conn *conn;
    int error;
    char *reason;
    uint64_t deadline;
};

void probe_serve(struct mesh *mesh, const struct vbl_event *event)
{
    const char *token = mesh->card.token;
    if (event->type == VBL_REQUEST) {
        if (event->size == strlen(token) && memcmp(event->data, token, event->size) == 0)
            vbl_accept(event->conn, NULL, 0);
        else
            turn_down(event->conn, "it is a rank of another job's verbline mesh");
    } else if (event->type == VBL_MESSAGE && event->size <= SHORT_SIZE) {
        if (vbl_send(event->conn, event->data, event->size, 0) < 0)
            vbl_abort(event->conn);
    } else if (event->type == VBL_RESUMING) {
        session_say_path(mesh->session, event);
    } else if (event->type == VBL_CLOSED) {
        vbl_close(event->conn);
    }
}

static bool give_up(struct probe *probe, int error, const char *why)
{
    probe->error = error;
    snprintf(probe->reason, MESH_REASON, "%s", why);
    return false;
}

static struct vbl_conn_info info_of(const struct probe *probe)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(probe->conn, &info);
    return info;
}

/* NULL if the time runs out, and with probe->error if the connection or the session ends. */
static const struct vbl_event *next_of(struct probe *probe, enum vbl_event_type type, int ms)
{
    struct session *session = probe->mesh->session;
    uint64_t now = now_ns(), end = now + (uint64_t)ms * MS;
    if (ms < 0 || end > probe->deadline)
        end = probe->deadline;
    for (const struct vbl_event *event; now < end && (event = session_next_by(session, end));) {
        if (event->conn != probe->conn || event->type == VBL_RESUMING) {
            probe_serve(probe->mesh, event);
        } else if (event->type == VBL_CLOSED) {
            give_up(probe, event->status ? event->status : -EPIPE,
                    event->status ? info_of(probe).error : "the peer closed the connection early");
            return NULL;
        } else if (event->type == type) {
            return event;
        }
    }
    if (session->stopped || session->broken)
        give_up(probe, -EINTR, "interrupted");
    else if (end == probe->deadline)
        give_up(probe, -ETIMEDOUT, "the measurement took too long (raise --timeout)");
    return NULL;
}

/* Waits for as long as the peer takes more of what was sent. */
static const struct vbl_event *await(struct probe *probe, enum vbl_event_type type)
{
    for (size_t queued = SIZE_MAX; vbl_queued(probe->conn) < queued;) {
        queued = vbl_queued(probe->conn);
        const struct vbl_event *event =
            next_of(probe, type, probe->mesh->session->args->timeout_ms);
        if (event || probe->error)
            return event;
    }
    give_up(probe, -ETIMEDOUT, "the peer stopped answering (look at its host, or raise --timeout)");
    return NULL;
}

static bool send_one(struct probe *probe, size_t size, int flags)
{
    int error;
    /* After -EPIPE this runs into VBL_CLOSED, which has the reason. */
    while ((error = vbl_send(probe->conn, message, size, flags)) == -EAGAIN || error == -EPIPE)
        if (!await(probe, VBL_WRITABLE))
            return false;
    return !error || give_up(probe, error, vbl_last_error());
}

static bool round_trip(struct probe *probe)
{
    const struct vbl_event *echo =
        send_one(probe, SHORT_SIZE, 0) ? await(probe, VBL_MESSAGE) : NULL;
    if (echo && (echo->size != SHORT_SIZE || memcmp(echo->data, message, SHORT_SIZE) != 0))
        return give_up(probe, -EBADMSG, "the echo differs from what was sent");
    return echo != NULL;
}

static bool time_latency(struct probe *probe, uint64_t ns, struct figures *figures)
{
    struct histogram round_trips = {0};
    for (uint64_t last = now_ns(), end = last + ns;
         last < end || round_trips.count < LEAST_SAMPLES;) {
        if (!round_trip(probe))
            return false;
        uint64_t now = now_ns();
        histogram_add(&round_trips, now - last);
        last = now;
    }
    figures->p50_us = histogram_percentile(&round_trips, 50) / 2e3;
    return true;
}

static bool time_bandwidth(struct probe *probe, uint64_t ns, struct figures *figures)
{
    uint64_t start = now_ns(), bytes = 0;
    do {
        if (!send_one(probe, LONG_SIZE, VBL_BORROW))
            return false;
        bytes += LONG_SIZE;
    } while (now_ns() - start < ns);
    if (!round_trip(probe))
        return false;
    figures->mib_per_s = (double)bytes / MIB * 1e9 / (double)(now_ns() - start);
    return true;
}

static bool dial(struct probe *probe, const struct card *card, const char *address)
{
    struct vbl_options options = probe->mesh->session->options;
    options.data = card->token;
    options.data_size = strlen(card->token);
    probe->conn = NULL;
    probe->error = vbl_dial(probe->mesh->session->loop, address, &options, &probe->conn);
    if (probe->error)
        return give_up(probe, probe->error, vbl_last_error());
    if (next_of(probe, VBL_CONNECTED, -1))
        return true;
    vbl_abort(probe->conn);
    probe->conn = NULL;
    return false;
}

/* Such an address was never meant for us, and another's error tells more. */
static bool says_little(int error)
{
    return error == -ENODEV || error == -EHOSTUNREACH || error == -EPERM;
}

/* Hosts of a cluster are alike, so the place in the list that worked last goes first. */
static bool reach(struct probe *probe, const struct card *card)
{
    char reason[MESH_REASON];
    struct probe attempt = {.mesh = probe->mesh, .reason = reason, .deadline = probe->deadline};
    for (unsigned i = 0; i < card->address_count && attempt.error != -EINTR; i++) {
        unsigned place = (probe->mesh->likeliest + i) % card->address_count;
        if (dial(&attempt, card, card->addresses[place])) {
            probe->mesh->likeliest = place;
            probe->conn = attempt.conn;
            probe->error = 0;
            return true;
        }
        if (!probe->error || (says_little(probe->error) && !says_little(attempt.error)))
            give_up(probe, attempt.error, reason);
    }
    return false;
}

/* A better path that is merely slow to come up is no fall back. */
static bool settle(struct probe *probe)
{
    uint64_t end = now_ns() + (uint64_t)probe->mesh->session->args->timeout_ms * MS;
    while (!probe->error && may_yet_rise(probe->conn) && now_ns() < end)
        next_of(probe, VBL_PATH, 10);
    return !probe->error;
}

static bool measure(struct probe *probe, struct figures *figures)
{
    uint64_t ns = (uint64_t)probe->mesh->time_ms * MS;
    unsigned epoch = info_of(probe).epoch;
    if (!time_latency(probe, ns / WARM_UP_SHARE, figures) || !time_latency(probe, ns, figures) ||
        !time_bandwidth(probe, ns / WARM_UP_SHARE, figures) || !time_bandwidth(probe, ns, figures))
        return false;
    figures->path = info_of(probe).epoch == epoch ? info_of(probe).path : 0;
    return true;
}

static void explain_path(const struct probe *probe, unsigned to)
{
    const struct mesh *mesh = probe->mesh;
    struct vbl_conn_info info = info_of(probe);
    /* Shared memory is missed only where it could be had, and some rank wants it. */
    bool shm = !mesh->names_path && info.path > VBL_SHM && (mesh->offered & VBL_SHM) &&
               on_one_host(mesh, (struct pair){mesh->launcher.rank, to});
    bool rdma = !mesh->names_path && info.path > VBL_RDMA;
    snprintf(probe->reason, MESH_REASON, "%s%s%s%s%s", shm ? "not shm: " : "",
             shm ? info.why_not_shm : "", shm && rdma ? "; " : "", rdma ? "not rdma: " : "",
             rdma ? info.why_not_rdma : "");
}

/* A dial to each address, and two tries that each wait for a better path and for an answer. */
uint64_t probe_limit_ms(const struct mesh *mesh)
{
    return (mesh->most_addresses + 4) * (uint64_t)mesh->session->args->timeout_ms +
           5 * (uint64_t)mesh->time_ms;
}

static struct probe begin(struct mesh *mesh, char *reason)
{
    return (struct probe){
        .mesh = mesh, .reason = reason, .deadline = now_ns() + probe_limit_ms(mesh) * MS};
}

bool probe_answers(struct mesh *mesh, unsigned to, char reason[MESH_REASON])
{
    struct probe probe = begin(mesh, reason);
    bool answers = reach(&probe, mesh->cards[to]);
    vbl_close(probe.conn);
    return answers;
}

struct figures probe(struct mesh *mesh, unsigned to, char reason[MESH_REASON])
{
    const struct card *card = mesh->cards[to];
    struct probe probe = begin(mesh, reason);
    struct figures figures = {0};
    if (card->error) {
        snprintf(reason, MESH_REASON, "rank %u cannot listen: %s", to, card->why_not_listening);
        return figures;
    }
    if (!reach(&probe, card))
        return figures;
    memset(message, 'm', sizeof message);
    /* Figures from two paths would describe neither, so a move earns a second try. */
    for (int tries = 0; tries < 2 && !figures.path && settle(&probe);)
        tries += measure(&probe, &figures);
    if (!figures.path) {
        if (!probe.error)
            give_up(&probe, -ENETRESET, "the path keeps failing (run with -v to see why)");
        vbl_abort(probe.conn);
        return (struct figures){0};
    }
    explain_path(&probe, to);
    vbl_close(probe.conn);
    return figures;
}
