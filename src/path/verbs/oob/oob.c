/* The exchange has three messages, each of which is a record (see oob.h):
 *  1. The dialler takes its queue pair to INIT, posts receives, and sends its record with a peer
 *     QPN of 0.
 *  2. The listener goes to INIT, RTR and RTS, and answers with the dialler's QPN as the peer's.
 *  3. The dialler goes to RTR and RTS, and sends its record again with the listener's QPN. The
 *     listener sends no data before that.
 *
 * The socket then stays open and silent, and its end is the path's. On rdma-oob+raw:// it carries
 * nothing else. Between native peers, each end's first record follows a greeting and its MTU, and
 * they use the smaller MTU.
 *
 * A record that arrives in pieces is put together, and a repeated one is ignored up to MAX_REPEATS
 * times. One that is later than timeout_ms gives -ETIMEDOUT, and one that is malformed or for
 * another queue pair gives -EPROTO. Data that overtakes the last record is kept and delivered. */
#include "path/verbs/oob/oob.h"

#include <sys/socket.h>
#include <unistd.h>

#include "base/system.h"
#include "base/units.h"
#include "path/tcp/socket.h"
#include "path/verbs/raw/raw.h"

#define PREAMBLE (VBL_QP_GREETING_SIZE + 4)
#define MAX_REPEATS 8
#define MAX_JOBS 16    /* Clients can keep a loop's helpers busy with so many. */
#define ACK_TIMEOUT 18 /* This means 1 s, and applies unless the option is set. */
#define HOP_LIMIT 64
#define EVENTS (EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET)

static void send_message(struct vbl_oob *oob, const void *bytes, size_t size)
{
    /* Ceph needs it in one piece. The socket's buffer is far larger than all that we send. */
    if (send(oob->io.fd, bytes, size, MSG_NOSIGNAL | MSG_DONTWAIT) != (ssize_t)size)
        vbl_path_fail_errno(&oob->qp.path, ECONNRESET);
}

static void send_record(struct vbl_oob *oob, bool first)
{
    struct vbl_path *path = &oob->qp.path;
    uint8_t bytes[PREAMBLE + VBL_OOB_RECORD_SIZE];
    size_t start = first && !path->raw ? 0 : PREAMBLE;
    if (!start) {
        vbl_qp_write_greeting(&oob->qp, bytes);
        vbl_put32(bytes + VBL_QP_GREETING_SIZE, (uint32_t)vbl_mtu_bytes(oob->port.mtu));
    }
    oob->ours.peer_qpn = oob->theirs.qpn;
    vbl_oob_record_write(&oob->ours, path->info.local_record);
    memcpy(bytes + PREAMBLE, path->info.local_record, VBL_OOB_RECORD_SIZE);
    send_message(oob, bytes + start, sizeof bytes - start);
}

/* A raw peer tells an orderly end from any other by whether the socket is closed or reset. */
static void reset_on_close(const struct vbl_oob *oob, bool resets)
{
    (void)setsockopt(oob->io.fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = resets},
                     sizeof(struct linger));
}

static int open_qp(struct vbl_oob *oob)
{
    struct vbl_path *path = &oob->qp.path;
    if (!oob->dialler)
        vbl_path_set_stage(path, VBL_STAGE_CREATE_QP);
    if (vbl_random(&oob->ours.psn, sizeof oob->ours.psn, &path->error) || vbl_oob_open_qp(oob)) {
        vbl_path_notify(path);
        return path->error.code;
    }
    if (path->raw)
        reset_on_close(oob, true);
    oob->ours.psn &= 0xffffff;
    oob->ours.lid = oob->port.lid;
    oob->ours.qpn = oob->qp.verbs->qp_num;
    memcpy(oob->ours.gid, oob->port.entry.gid.raw, sizeof oob->ours.gid);
    vbl_path_set_stage(path, VBL_STAGE_EXCHANGE_RECORDS);
    return 0;
}

static void come_up(struct vbl_oob *oob)
{
    oob->step = VBL_OOB_DONE;
    oob->qp.may_send = true;
    vbl_path_set_state(&oob->qp.path, VBL_PATH_UP);
    vbl_alarm_stop(oob->qp.path.loop, &oob->deadline);
    vbl_path_notify(&oob->qp.path);
}

/* The peer must learn of it even if a forked child still has the descriptor. */
static void hang_up(struct vbl_oob *oob)
{
    struct vbl_qp *qp = &oob->qp;
    if (qp->raw && !vbl_raw_drained(&qp->path)) {
        (void)connect(oob->io.fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
                      sizeof(struct sockaddr));
        return;
    }
    if (qp->raw)
        reset_on_close(oob, false);
    shutdown(oob->io.fd, SHUT_WR);
}

static void oob_close(struct vbl_qp *qp)
{
    struct vbl_oob *oob = (struct vbl_oob *)qp;
    vbl_cancel(&oob->task);
    vbl_list_remove(&oob->waiting);
    vbl_alarm_stop(qp->path.loop, &oob->deadline);
    if (oob->io.fd >= 0)
        hang_up(oob);
    vbl_io_close(qp->path.loop, &oob->io);
    if (oob->in_job)
        return;
    vbl_qp_close(qp);
    free(oob->early);
    free(oob);
}

/* ---- Through INIT and RTR to RTS ---- */

static void refuse(struct vbl_oob *oob)
{
    char refusal[VBL_REFUSAL_SIZE];
    vbl_write_refusal(refusal, &oob->qp.path.error);
    if (!oob->dialler && !oob->qp.path.raw && oob->qp.path.error.code)
        send_message(oob, refusal, sizeof refusal);
}

static int create_qp(struct vbl_qp *qp, struct ibv_qp_init_attr *attributes)
{
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT,
                               .port_num = qp->path.device_port,
                               .pkey_index = ((struct vbl_oob *)qp)->port.pkey_index,
                               .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    qp->verbs = ibv_create_qp(qp->device->pd, attributes);
    if (!qp->verbs || (errno = ibv_modify_qp(qp->verbs, &init, mask)))
        return -1;
    qp->path.info.qp_state = "INIT";
    return 0;
}

/* This may block, to find the peer on the link. */
static void go_to_rtr(struct vbl_job *job)
{
    struct vbl_oob *oob = CONTAINER_OF(job, struct vbl_oob, job);
    const struct vbl_qp *qp = &oob->qp;
    /* The records do not say how many READs the peer will have under way. */
    int responses = qp->device->limits.max_qp_rd_atom;
    if (qp->path.raw)
        responses = VBL_MIN(responses, qp->options.rdma_responder_depth);
    struct ibv_qp_attr rtr = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = oob->port.mtu,
        .dest_qp_num = oob->theirs.qpn,
        .rq_psn = oob->theirs.psn,
        .max_dest_rd_atomic = (uint8_t)VBL_MIN(responses, UINT8_MAX),
        .min_rnr_timer = VBL_MIN_RNR_TIMER,
        .ah_attr = {.is_global = 1,
                    .grh = {.sgid_index = (uint8_t)oob->port.entry.gid_index,
                            .hop_limit = HOP_LIMIT,
                            .traffic_class = oob->port.traffic_class},
                    .dlid = (uint16_t)oob->theirs.lid,
                    .sl = oob->port.service_level,
                    .port_num = qp->path.device_port},
    };
    memcpy(rtr.ah_attr.grh.dgid.raw, oob->theirs.gid, sizeof oob->theirs.gid);
    int mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    oob->rtr_errno = ibv_modify_qp(qp->verbs, &rtr, mask);
}

static void go_to_rts(struct vbl_job *job)
{
    struct vbl_oob *oob = CONTAINER_OF(job, struct vbl_oob, job);
    struct vbl_path *path = &oob->qp.path;
    oob->in_job = false;
    if (oob->io.fd < 0) { /* It was closed meanwhile. */
        oob_close(&oob->qp);
        return;
    }
    const struct vbl_options *options = &oob->qp.options;
    /* The records do not say how many READs the peer takes, but every card takes 16. */
    int reads = path->raw ? options->rdma_read_depth : VBL_MIN(options->rdma_read_depth, 16);
    struct ibv_qp_attr rts = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = oob->ours.psn,
        .timeout = (uint8_t)(options->rdma_ack_timeout ? options->rdma_ack_timeout : ACK_TIMEOUT),
        .retry_cnt = (uint8_t)options->rdma_retries,
        .rnr_retry = (uint8_t)options->rdma_rnr_retries,
        .max_rd_atomic = (uint8_t)VBL_MIN(reads, oob->qp.device->limits.max_qp_init_rd_atom),
    };
    int mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
               IBV_QP_MAX_QP_RD_ATOMIC;
    if (!oob->rtr_errno)
        path->info.qp_state = "RTR";
    int number = oob->rtr_errno ? oob->rtr_errno : ibv_modify_qp(oob->qp.verbs, &rts, mask);
    if (number) {
        vbl_path_fail(path, -EHOSTUNREACH,
                      "the queue pair on %s cannot go to %s for %s: %s (check that both ends' GIDs "
                      "are on one fabric)",
                      path->info.device, oob->rtr_errno ? "RTR" : "RTS", path->info.remote,
                      strerror(number));
        refuse(oob);
        return;
    }
    path->info.qp_state = "RTS";
    path->info.mtu = vbl_mtu_bytes(oob->port.mtu);
    send_record(oob, !oob->dialler);
    oob->step = VBL_OOB_AWAITS_ACK;
    if (oob->dialler)
        come_up(oob);
    vbl_schedule(path->loop, &oob->task);
}

static void connect_qp(struct vbl_oob *oob)
{
    struct vbl_path *path = &oob->qp.path;
    oob->port.mtu = VBL_MIN(oob->port.mtu, oob->peer_mtu);
    oob->step = VBL_OOB_BUSY;
    union vbl_ip gid = {.v6.sin6_family = AF_INET6};
    memcpy(&gid.v6.sin6_addr, oob->theirs.gid, sizeof oob->theirs.gid);
    gid = vbl_ip_from(&gid.any);
    /* On RoCE a GID is an IP address. The kernel knows the way to the host that we are talking to;
     * finding any other may take a second. */
    if (oob->port.lid || vbl_ip_same_host(&gid, &path->peer)) {
        go_to_rtr(&oob->job);
        go_to_rts(&oob->job);
        return;
    }
    if (!oob->dialler && path->loop->jobs >= MAX_JOBS)
        vbl_path_fail(path, -EBUSY, "too many queue pairs are being connected (try again)");
    else if (vbl_networks_check(&oob->networks, &gid, &path->error))
        vbl_path_notify(path);
    else if (!(oob->in_job = !vbl_job_start(path->loop, &oob->job)))
        vbl_path_fail_errno(path, errno);
    refuse(oob);
}

static void answer(struct vbl_qp *qp, bool accept, struct vbl_span data)
{
    (void)data;
    struct vbl_oob *oob = (struct vbl_oob *)qp;
    if (!accept || open_qp(oob)) {
        refuse(oob);
        return;
    }
    vbl_alarm_in(qp->path.loop, &oob->deadline, vbl_ms(qp->options.timeout_ms));
    connect_qp(oob);
}

static void find_port(struct vbl_oob *oob)
{
    oob->step = VBL_OOB_AWAITS_PORT;
    vbl_oob_find_port(oob);
}

/* A listener knows its port before it is asked, so that its answer need not wait. */
static void found_port(struct vbl_oob *oob)
{
    struct vbl_path *path = &oob->qp.path;
    oob->step = VBL_OOB_BUSY;
    if (path->error.code) {
        refuse(oob);
    } else if (!oob->dialler) {
        vbl_path_set_state(path, VBL_PATH_REQUESTED);
    } else if (!open_qp(oob)) {
        oob->step = VBL_OOB_AWAITS_REPLY;
        send_record(oob, true);
    }
    vbl_path_notify(path);
}

/* ---- Records ---- */

/* These return what is wrong, or NULL. */

static const char *take_first(struct vbl_oob *oob, const struct vbl_oob_record *record)
{
    struct vbl_path *path = &oob->qp.path;
    bool greeted = oob->in_size > VBL_OOB_RECORD_SIZE;
    if (!path->raw && !(greeted && vbl_qp_read_greeting(&oob->qp, oob->in, PREAMBLE)))
        return "a record without verbline's greeting (for such a peer, use rdma-oob+raw://)";
    if (!path->raw)
        oob->peer_mtu = vbl_mtu_within(vbl_get32(oob->in + VBL_QP_GREETING_SIZE));
    /* Early Ceph answers with 0 there. */
    if (record->peer_qpn && record->peer_qpn != oob->ours.qpn)
        return "a record for another queue pair";
    oob->theirs = *record;
    if (oob->dialler)
        connect_qp(oob);
    else
        find_port(oob);
    return NULL;
}

static const char *take_record(struct vbl_oob *oob)
{
    const char *text = (const char *)oob->in + oob->in_size - VBL_OOB_RECORD_SIZE;
    struct vbl_oob_record record;
    if (!vbl_oob_record_read(text, &record))
        return "a malformed record";
    bool first = oob->step == VBL_OOB_AWAITS_SYN || oob->step == VBL_OOB_AWAITS_REPLY;
    if (first || record.peer_qpn)
        memcpy(oob->qp.path.info.remote_record, text, VBL_OOB_RECORD_SIZE);
    if (first)
        return take_first(oob, &record);

    bool acknowledges = record.peer_qpn == oob->ours.qpn;
    if (record.qpn != oob->theirs.qpn || (record.peer_qpn && !acknowledges))
        return "a record for another queue pair";
    if (oob->step == VBL_OOB_AWAITS_ACK && acknowledges)
        come_up(oob);
    else if (++oob->duplicates > MAX_REPEATS)
        return "the same record again and again";
    return NULL;
}

/* Returns the size of what has begun to come: a record, one with a preamble, or a refusal. */
static size_t wanted_size(const struct vbl_oob *oob)
{
    if (oob->in_size < 2)
        return 2;
    if (oob->qp.path.raw || oob->in[0] != VBL_OOB_FIRST_BYTE)
        return VBL_OOB_RECORD_SIZE;
    return oob->in[1] == 'b' ? VBL_REFUSAL_SIZE : PREAMBLE + VBL_OOB_RECORD_SIZE;
}

/* Returns whether more came. */
static bool read_more(struct vbl_oob *oob)
{
    struct vbl_path *path = &oob->qp.path;
    if (oob->early && oob->early->span.size) {
        vbl_span_fill(&oob->early->span, oob->in, &oob->in_size, wanted_size(oob));
        return true;
    }
    ssize_t got =
        recv(oob->io.fd, oob->in + oob->in_size, wanted_size(oob) - oob->in_size, MSG_DONTWAIT);
    if (got > 0)
        oob->in_size += (size_t)got;
    else if ((got == 0 || errno != EAGAIN) && oob->step == VBL_OOB_AWAITS_REPLY)
        vbl_path_fail(path, path->raw ? -EACCES : -ECONNRESET,
                      "the peer at %s hung up in place of sending its record (it refused, or takes "
                      "no rdma-oob)",
                      path->info.remote);
    else if (got < 0 && errno == ECONNRESET && path->raw && vbl_path_is_up(path))
        vbl_path_fail(path, -ECONNABORTED,
                      "the connection with %s ended without a close (it died or aborted)",
                      path->info.remote);
    else if (got == 0 || errno != EAGAIN)
        vbl_path_fail_errno(path, got ? errno : ECONNRESET);
    return got > 0;
}

/* A listener reads on during a search, so that diallers that have given up do not pile up. */
static bool may_read(const struct vbl_oob *oob)
{
    return oob->step != VBL_OOB_BUSY && !(oob->step == VBL_OOB_AWAITS_PORT && oob->dialler);
}

static void run(struct vbl_task *task)
{
    struct vbl_oob *oob = CONTAINER_OF(task, struct vbl_oob, task);
    struct vbl_path *path = &oob->qp.path;
    if (oob->step == VBL_OOB_AWAITS_PORT && !vbl_listed(&oob->waiting))
        found_port(oob);
    if (oob->step == VBL_OOB_CONNECTING && !path->error.code &&
        vbl_tcp_connected(path, oob->io.fd)) {
        vbl_path_set_stage(path, VBL_STAGE_CREATE_QP);
        find_port(oob);
    }
    while (!path->error.code && may_read(oob) && read_more(oob)) {
        /* A client may send little and then wait. */
        const char *wrong = strchr("v0123456789abcdefABCDEF", oob->in[0]) ? NULL : "something else";
        if (!wrong && oob->in_size < wanted_size(oob))
            continue;
        if (!wrong && oob->dialler && vbl_read_refusal(oob->in, oob->in_size, &path->error))
            vbl_path_notify(path);
        else if (wrong || (wrong = take_record(oob)))
            vbl_path_fail(path, -EPROTO,
                          "the peer at %s does not exchange queue pairs as expected: it sent %s",
                          path->info.remote, wrong);
        oob->in_size = 0;
    }
}

/* ---- The path ---- */

static void ready(struct vbl_io *io, uint32_t events)
{
    (void)events;
    struct vbl_oob *oob = CONTAINER_OF(io, struct vbl_oob, io);
    vbl_schedule(oob->qp.path.loop, &oob->task);
}

static void time_out(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = &CONTAINER_OF(alarm, struct vbl_oob, deadline)->qp;
    vbl_path_fail(&qp->path, -ETIMEDOUT, "%s did not send its last record within %s",
                  qp->path.info.remote, vbl_time_text(qp->options.timeout_ms).text);
}

static void destroy_qp(struct vbl_qp *qp)
{
    if (vbl_path_is_up(&qp->path) || !((struct vbl_oob *)qp)->dialler)
        vbl_qp_quiesce(qp);
    ibv_destroy_qp(qp->verbs);
}

static void migrate(struct vbl_qp *qp, struct vbl_loop *to)
{
    struct vbl_oob *oob = (struct vbl_oob *)qp;
    vbl_cancel(&oob->task);
    if (!to)
        vbl_io_stop(qp->path.loop, &oob->io);
    else if (vbl_io_start(to, &oob->io, EVENTS))
        vbl_path_fail_errno(&qp->path, errno);
}

static void monitor(struct vbl_qp *qp, int liveness_ms)
{
    vbl_tcp_keep_alive(((struct vbl_oob *)qp)->io.fd, liveness_ms);
}

static const struct vbl_manager manager = {
    .name = "oob",
    .create = create_qp,
    .destroy = destroy_qp,
    .close = oob_close,
    .answer = answer,
    .migrate = migrate,
    .monitor = monitor,
};

/* Takes the socket, and closes it after a failure. */
static struct vbl_oob *new_path(struct vbl_loop *loop, int fd, struct vbl_span bytes,
                                const struct vbl_endpoint *end, struct vbl_error *error)
{
    struct vbl_oob *oob = malloc(sizeof *oob);
    if (oob)
        *oob = (struct vbl_oob){.io = {.fd = fd, .ready = ready},
                                .task.run = run,
                                .job = {.work = go_to_rtr, .done = go_to_rts},
                                .deadline = {.fire = time_out, .lenient = true},
                                .peer_mtu = IBV_MTU_4096,
                                .networks = *end->networks,
                                .early = vbl_block_copy(bytes)};
    if (!oob || !oob->early || vbl_io_adopt(loop, &oob->io, EVENTS)) {
        vbl_error_errno(error, "set up an RDMA path");
        free(oob ? oob->early : NULL);
        free(oob);
        close(fd);
        return NULL;
    }
    vbl_qp_init(&oob->qp, loop, &manager, end->raw ? &vbl_raw_mode : &vbl_credit_mode, end);
    oob->qp.path.info.qp_state = "RESET";
    oob->qp.path.info.changes = true;
    vbl_print(oob->device, sizeof oob->device, "%s", end->device);
    return oob;
}

int vbl_oob_dial(struct vbl_loop *loop, const struct vbl_endpoint *to, struct vbl_path **path,
                 struct vbl_error *error)
{
    if (vbl_oob_check_devices(error))
        return error->code;
    int number = 0, fd = vbl_tcp_connect(to, &number, error);
    if (fd < 0)
        return fd;
    struct vbl_oob *oob = new_path(loop, fd, (struct vbl_span){0}, to, error);
    if (!oob)
        return error->code;
    oob->dialler = true;
    *path = &oob->qp.path;
    vbl_path_set_ips(*path, NULL, &to->ip.any);
    vbl_path_set_stage(*path, VBL_STAGE_CONNECT);
    if (number)
        vbl_path_fail_errno(*path, number);
    return 0;
}

int vbl_oob_take_over(struct vbl_path **path, struct vbl_span bytes, const struct vbl_endpoint *at,
                      struct vbl_error *error)
{
    struct vbl_path *tcp = *path;
    int fd = vbl_tcp_detach(tcp);
    struct vbl_oob *oob = new_path(tcp->loop, fd, bytes, at, error);
    if (!oob)
        return error->code;
    oob->step = VBL_OOB_AWAITS_SYN;
    *path = &oob->qp.path;
    vbl_tcp_connected(*path, fd);
    vbl_schedule(tcp->loop, &oob->task);
    (*path)->task = tcp->task;
    tcp->ops->close(tcp);
    return 0;
}
