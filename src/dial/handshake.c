/* vbl_dial: the name, the hello and the listener's answer. seek.c makes the paths. */
#include "dial/dialler.h"

#include <stdlib.h>

#include "base/job.h"
#include "base/units.h"

struct vbl_lookup {
    struct vbl_job job;
    struct vbl_dialler *dialler; /* NULL once nobody cares */
    struct vbl_address address;
    struct vbl_ips ips;
    struct vbl_error error;
};

void vbl_dial_keep_answer(vbl_conn *conn, struct vbl_span data)
{
    free(conn->answer);
    conn->answer = vbl_block_copy(data);
}

/* ---- The listener's answer ---- */

void vbl_dial_say_hello(struct vbl_dialler *dialler, struct vbl_link *link)
{
    vbl_conn *conn = dialler->conn;
    struct vbl_control hello = vbl_conn_hello(conn);
    hello.peer_node = vbl_span_of(conn->settings.peer_node);
    hello.data = dialler->data->span;
    hello.why_not_shm = vbl_span_of(conn->why_not_shm);
    hello.why_not_rdma = vbl_span_of(conn->why_not_rdma);
    vbl_link_greet(link, VBL_PACKET_HELLO, &hello);
}

void vbl_dial_refused(struct vbl_dialler *dialler, const struct vbl_control *bye)
{
    vbl_conn *conn = dialler->conn;
    char text[VBL_TEXT_MAX];
    vbl_span_text(bye->text, text, sizeof text);
    vbl_conn_take_reasons(conn, bye);
    vbl_dial_keep_answer(conn, bye->data);
    if (bye->reason == VBL_BYE_NO_PATH)
        vbl_dial_fail_for_paths(conn);
    else
        vbl_conn_end(conn, VBL_BYE_ABORTED, vbl_bye_errno(bye->reason), "%s refused: %s",
                     conn->info.remote, *text ? text : "it aborted the connection");
}

void vbl_dial_fail_for_paths(vbl_conn *conn)
{
    unsigned paths = conn->settings.options.paths;
    bool shm = paths & VBL_SHM, rdma = paths & VBL_RDMA;
    vbl_conn_end(conn, VBL_BYE_NO_PATH, -ENOPROTOOPT, "%s forbids tcp%s%s%s%s",
                 paths & VBL_TCP ? "the listener" : "the dialler", rdma ? "; no rdma: " : "",
                 rdma ? conn->why_not_rdma : "", shm ? "; no shm: " : "",
                 shm ? conn->why_not_shm : "");
}

static bool has_endpoint(const struct vbl_ips *ips, const union vbl_ip *ip)
{
    return vbl_ips_have(ips, ip) && vbl_ip_port(&ips->at[0]) == vbl_ip_port(ip);
}

/* The address that we reached is the likeliest to work, so it goes first. */
static void add_announced(struct vbl_dialler *dialler, enum vbl_path_kind kind, bool oob,
                          struct vbl_span packed)
{
    const union vbl_ip *reached = &dialler->first->path->peer;
    struct vbl_ips ips;
    vbl_ips_unpack(packed, &ips);
    /* Where we came by a proxy, a NAT or loopback, its own addresses are not meant for us. */
    if (kind == dialler->first->path->info.kind && !has_endpoint(&ips, reached))
        return;
    for (size_t i = 0; i < ips.count; i++) {
        union vbl_ip ip = *reached; /* which has the scope */
        vbl_ip_set_port(&ip, vbl_ip_port(&ips.at[i]));
        if (vbl_ip_same_host(&ips.at[i], reached))
            vbl_seek_add(dialler, kind, oob, &ip);
    }
    for (size_t i = 0; i < ips.count; i++)
        if (!vbl_ip_same_host(&ips.at[i], reached) && !vbl_ip_is_link_local(&ips.at[i]))
            vbl_seek_add(dialler, kind, oob, &ips.at[i]);
}

static void add_offers(struct vbl_dialler *dialler, const struct vbl_control *welcome)
{
    vbl_conn *conn = dialler->conn;
    bool rises = !dialler->address.scheme;
    vbl_conn_take_reasons(conn, welcome);
    if (rises && (dialler->paths & VBL_SHM)) {
        vbl_span_text(welcome->shm_name, dialler->shm_name, sizeof dialler->shm_name);
        vbl_seek_add(dialler, VBL_SHM, false, NULL);
    }
    if (rises && (dialler->paths & VBL_RDMA))
        vbl_print(conn->why_not_rdma, VBL_TEXT_MAX,
                  "dialler: none of the listener's RDMA addresses can be dialled from here");
    if ((dialler->paths & VBL_RDMA) && !conn->settings.oob)
        add_announced(dialler, VBL_RDMA, false, welcome->rdma_ips);
    if ((dialler->paths & VBL_RDMA) && (rises || conn->settings.oob))
        add_announced(dialler, VBL_RDMA, true, welcome->oob_ips);
    if (dialler->paths & VBL_TCP)
        add_announced(dialler, VBL_TCP, false, welcome->tcp_ips);
}

void vbl_dial_welcomed(struct vbl_dialler *dialler, struct vbl_link *link,
                       const struct vbl_control *welcome)
{
    vbl_conn *conn = dialler->conn;
    dialler->first = link;
    const char *fault = vbl_hello_fault(welcome);
    if (fault || (!link->keyed && welcome->secret.size != sizeof conn->secret)) {
        vbl_conn_end(conn, VBL_BYE_PROTOCOL, -EPROTO, "%s", fault ? fault : "the hello is damaged");
        return;
    }
    vbl_conn_log(conn, VBL_LOG_DEBUG, "accepted by %s", conn->info.remote);
    vbl_conn_agree(conn, welcome);
    const char *wanted = conn->settings.peer_node;
    vbl_dial_keep_answer(conn, welcome->data);
    if (!conn->answer) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, -ENOMEM, "out of memory");
    } else if (*wanted && strcmp(wanted, conn->peer_node) != 0) {
        vbl_conn_end(conn, VBL_BYE_WRONG_NODE, -ESTALE, "%s is not the node '%s'",
                     conn->info.remote, wanted);
    } else if (conn->longest_sent > conn->max_message) {
        vbl_conn_end(conn, VBL_BYE_ABORTED, -EMSGSIZE,
                     "a queued message of %zu bytes is over the listener's limit of %s",
                     conn->longest_sent, vbl_size_text(conn->max_message).text);
    } else {
        conn->id = welcome->id;
        conn->encrypted = link->tls != NULL;
        memcpy(conn->secret, link->keyed ? link->challenge.exporter : welcome->secret.data,
               sizeof conn->secret);
        conn->stage = VBL_STAGE_CHOOSE_PATH;
        dialler->listener_loop = welcome->loop;
        dialler->paths = (unsigned)(welcome->paths & conn->settings.options.paths);
        dialler->welcomed_at = vbl_clock();
        add_offers(dialler, welcome);
        /* The connection is another loop's over there, and this link cannot follow it. */
        if (welcome->rejoin) {
            dialler->first = NULL;
            vbl_link_close(link);
            vbl_schedule(conn->loop, &dialler->step);
        }
    }
}

/* ---- The name ---- */

static void look_up(struct vbl_job *job)
{
    struct vbl_lookup *lookup = (struct vbl_lookup *)job;
    vbl_resolve(lookup->address.host, lookup->address.port, false, &lookup->ips, &lookup->error);
}

static void looked_up(struct vbl_job *job)
{
    struct vbl_lookup *lookup = (struct vbl_lookup *)job;
    struct vbl_dialler *dialler = lookup->dialler;
    if (dialler) {
        dialler->lookup = NULL;
        vbl_conn_log(dialler->conn, VBL_LOG_DEBUG, "looked up %s: %zu found", lookup->address.host,
                     lookup->ips.count);
        if (!dialler->count && lookup->error.code)
            dialler->error = lookup->error;
        dialler->looked_up_at = vbl_clock();
        if (lookup->ips.count)
            vbl_seek_rename(dialler, &lookup->ips);
        vbl_schedule(dialler->conn->loop, &dialler->step);
    }
    free(lookup);
}

/* Fails with -1 and errno. */
static int start_lookup(struct vbl_dialler *dialler)
{
    struct vbl_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return -1;
    *lookup = (struct vbl_lookup){.job = {.work = look_up, .done = looked_up},
                                  .dialler = dialler,
                                  .address = dialler->address};
    if (vbl_job_start(dialler->conn->loop, &lookup->job)) {
        free(lookup);
        return -1;
    }
    dialler->lookup = lookup;
    return 0;
}

static int find_addresses(struct vbl_dialler *dialler)
{
    struct vbl_address *address = &dialler->address;
    struct vbl_ips ips;
    struct vbl_error not_numeric;
    if (address->scheme == VBL_SHM) {
        memcpy(dialler->shm_name, address->host, sizeof dialler->shm_name);
        vbl_seek_add(dialler, VBL_SHM, false, NULL);
        return 0;
    }
    if (!vbl_resolve(*address->host ? address->host : "127.0.0.1", address->port, true, &ips,
                     &not_numeric)) {
        vbl_seek_rename(dialler, &ips);
        return 0;
    }
    dialler->conn->stage = VBL_STAGE_LOOK_UP_NAME;
    dialler->has_name = true;
    return start_lookup(dialler) ? vbl_error_errno(vbl_thread_error(), "start to look up the name")
                                 : 0;
}

void vbl_dial_refresh(struct vbl_dialler *dialler)
{
    if (dialler->has_name && !dialler->lookup && start_lookup(dialler))
        dialler->looked_up_at = vbl_clock();
}

/* ---- The dial ---- */

static void time_out(struct vbl_alarm *alarm)
{
    vbl_conn *conn = CONTAINER_OF(alarm, vbl_conn, deadline);
    struct vbl_dialler *dialler = conn->dialler;
    if (dialler->first && (dialler->paths & dialler->first->path->info.kind)) {
        /* No time is left to wait for a better path. */
        dialler->welcomed_at = 1;
        vbl_schedule(conn->loop, &dialler->step);
        return;
    }
    for (size_t i = 0; i < dialler->count; i++)
        if (dialler->candidates[i]->attempts[0])
            conn->stage = dialler->candidates[i]->attempts[0]->path->stage;
    conn->counters.handshake_errors++;
    vbl_conn_end(conn, VBL_BYE_TIMED_OUT, -ETIMEDOUT,
                 "no answer from %s within %s, at the step '%s' (check that it is up and that no "
                 "firewall is in the way)",
                 *conn->info.remote ? conn->info.remote : dialler->address.host,
                 vbl_time_text(conn->settings.options.timeout_ms).text,
                 vbl_stage_names[conn->stage]);
}

void vbl_dialler_free(struct vbl_dialler *dialler)
{
    vbl_seek_stop(dialler);
    if (dialler->lookup)
        dialler->lookup->dialler = NULL;
    if (dialler->first)
        vbl_link_refuse(dialler->first, VBL_BYE_ABORTED, dialler->conn->error.text,
                        (struct vbl_span){0});
    dialler->conn->dialler = NULL;
    free(dialler->data);
    free(dialler);
}

static int start(vbl_conn *conn, const struct vbl_address *address, struct vbl_span data)
{
    struct vbl_dialler *dialler = calloc(1, sizeof *dialler);
    if (!dialler)
        return VBL_NO_MEMORY();
    conn->dialler = dialler;
    dialler->conn = conn;
    dialler->address = *address;
    dialler->data = vbl_block_copy(data);
    vbl_seek_init(dialler);
    for (unsigned path = VBL_SHM; path < VBL_TCP; path <<= 1)
        if (!(conn->settings.options.paths & path))
            vbl_print(vbl_conn_why_not(conn, path), VBL_TEXT_MAX, "dialler: %s",
                      vbl_settings_why_not(&conn->settings, path));
    int code = dialler->data ? find_addresses(dialler) : VBL_NO_MEMORY();
    if (code)
        vbl_dialler_free(dialler);
    return code;
}

int vbl_dial(vbl_loop *loop, const char *address, const struct vbl_options *options,
             vbl_conn **conn)
{
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    struct vbl_span data;
    struct vbl_error error;
    if (vbl_address_parse_remote(address, &parsed, &error))
        return VBL_FAIL(error.code, "%s", error.text);
    int code = vbl_settings_read(&settings, options, &parsed, &data);
    if (code)
        return code;
    vbl_conn *made = vbl_conn_new(loop, &settings);
    if (!made)
        return VBL_NO_MEMORY();
    vbl_conn_log(made, VBL_LOG_DEBUG, "dialling %s", address);
    code = start(made, &parsed, data);
    if (code) {
        vbl_conn_free(made);
        return code;
    }
    made->may_send = true;
    made->deadline.fire = time_out;
    vbl_alarm_in(loop, &made->deadline, vbl_ms(settings.options.timeout_ms));
    *conn = made;
    return 0;
}
