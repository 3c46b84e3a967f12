/* Plain SENDs cannot say that a hang-up is meant, nor, on iWARP, that the receives have run out.
 * Two verbline ends find each other by a greeting in the padding of RDMA-CM's private data. It
 * names the sender's board: a few bytes that the other reads and writes, beside the messages.
 *
 * A sender reads its credit, and the receiver never writes it: on iWARP, bytes that reach an end
 * which has just closed would reset its socket, with its last messages still in it. */
#include "path/verbs/raw/raw.h"

#define LEAST_BACKOFF (VBL_MS / 10)
#define MOST_BACKOFF (500 * VBL_MS)

/* The greeting, which is the last bytes of the field. */
enum { ADDRESS = 0, KEY = 8, CREDIT = 12, READS = 13, DATA_SIZE = 14, NAME = 16, GREETING = 24 };

static const char MAGIC[8] = {'v', 'b', 'l', '+', 'r', 'a', 'w', '1'};

/* ---- Greeting ---- */

static void retry(struct vbl_alarm *alarm);

int vbl_raw_write_greeting(struct vbl_qp *qp, uint8_t *data, uint8_t *size, size_t field,
                           bool answers_reads)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (*size > field - GREETING) {
        qp->path.peer_probe_target.address = 0;
        return 0;
    }
    raw->board = vbl_slab_new(&qp->nic->pool, 1, VBL_BOARD_SIZE,
                              IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE, &qp->path.error);
    if (!raw->board)
        return qp->path.error.code;
    vbl_board(qp)[VBL_BOARD_ONE] = 1;
    vbl_raw_publish_receives(qp);
    raw->allowed = (uint8_t)qp->credit;
    raw->ask_at = raw->allowed / 2;
    qp->idle.fire = retry;

    uint8_t *greeting = data + field - GREETING;
    memset(data + *size, 0, field - *size);
    vbl_put64(greeting + ADDRESS, raw->board->buffers[0].part.addr);
    vbl_put32(greeting + KEY, raw->board->region->rkey);
    greeting[CREDIT] = vbl_board(qp)[VBL_BOARD_POSTED];
    greeting[READS] = answers_reads;
    greeting[DATA_SIZE] = *size;
    memcpy(greeting + NAME, MAGIC, sizeof MAGIC);
    *size = (uint8_t)field;
    return 0;
}

size_t vbl_raw_read_greeting(struct vbl_qp *qp, uint8_t *data, size_t size, size_t field)
{
    uint8_t *greeting = data + field - GREETING;
    if (size < field || memcmp(greeting + NAME, MAGIC, sizeof MAGIC) != 0)
        return size;
    qp->path.peer_probe_target =
        (struct vbl_probe_target){vbl_get64(greeting + ADDRESS), vbl_get32(greeting + KEY)};
    qp->credit = greeting[CREDIT];
    qp->path.may_read &= greeting[READS] != 0;
    size = VBL_MIN(greeting[DATA_SIZE], field - GREETING);
    memset(greeting, 0, GREETING);
    return size;
}

void vbl_raw_answered(struct vbl_qp *qp)
{
    if (!vbl_raw_peer_is_verbline(qp)) {
        vbl_raw_free_board(qp);
        return;
    }
    qp->raw->allowed = (uint8_t)qp->credit;
    qp->raw->ask_at = qp->raw->allowed / 2;
    if (vbl_raw_is_iwarp(qp))
        vbl_raw_set_flag(qp, VBL_BOARD_PEER_SPOKE);
}

void vbl_raw_free_board(struct vbl_qp *qp)
{
    if (qp->raw->board)
        vbl_slab_free(&qp->nic->pool, qp->raw->board);
    qp->raw->board = NULL;
}

/* ---- Credit ---- */

/* Elsewhere the device waits for a receive by itself. */
static bool needs_credit(const struct vbl_qp *qp)
{
    return vbl_raw_peer_is_verbline(qp) && vbl_raw_is_iwarp(qp) && qp->path.may_read;
}

static uint8_t credit(const struct vbl_raw_qp *raw)
{
    return (uint8_t)(raw->allowed - raw->sent);
}

void vbl_raw_publish_receives(struct vbl_qp *qp)
{
    if (qp->raw->board)
        vbl_board(qp)[VBL_BOARD_POSTED] =
            (uint8_t)(qp->raw->received + VBL_MIN(qp->posted.count, UINT8_MAX));
}

/* A change on a board raises no event, so we look again, ever more rarely. */
static void retry_later(struct vbl_qp *qp)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (qp->idle.at || raw->reading)
        return;
    raw->backoff = VBL_MIN(VBL_MAX(raw->backoff * 3 / 2, LEAST_BACKOFF), MOST_BACKOFF);
    vbl_alarm_in(qp->path.loop, &qp->idle, raw->backoff);
}

static void retry(struct vbl_alarm *alarm)
{
    struct vbl_qp *qp = CONTAINER_OF(alarm, struct vbl_qp, idle);
    if (qp->may_send && needs_credit(qp) && !credit(qp->raw) && !qp->path.error.code)
        vbl_raw_read(qp);
    else
        vbl_path_notify(&qp->path);
}

bool vbl_raw_may_send(struct vbl_qp *qp)
{
    if (qp->may_send || !vbl_raw_peer_is_verbline(qp) || !vbl_raw_is_iwarp(qp))
        return qp->may_send;
    qp->may_send = vbl_board(qp)[VBL_BOARD_PEER_SPOKE] != 0;
    if (!qp->may_send)
        retry_later(qp);
    return qp->may_send;
}

bool vbl_raw_has_credit(struct vbl_qp *qp)
{
    if (!needs_credit(qp) || credit(qp->raw))
        return true;
    retry_later(qp);
    return false;
}

void vbl_raw_spend_credit(struct vbl_qp *qp)
{
    qp->raw->sent++;
    if (needs_credit(qp) && credit(qp->raw) <= qp->raw->ask_at)
        vbl_raw_read(qp);
}

void vbl_raw_take_credit(struct vbl_qp *qp)
{
    struct vbl_raw_qp *raw = qp->raw;
    if (!credit(raw))
        vbl_path_notify(&qp->path);
    raw->allowed = vbl_board(qp)[VBL_BOARD_PEER_POSTED];
    raw->ask_at = credit(raw) / 2;
    if (credit(raw))
        raw->backoff = 0;
}

/* ---- Closing ---- */

void vbl_raw_shut(struct vbl_path *path)
{
    struct vbl_qp *qp = (struct vbl_qp *)path;
    struct vbl_raw_qp *raw = qp->raw;
    if (!raw->closing)
        raw->closing = vbl_raw_peer_is_verbline(qp) ? VBL_RAW_CLOSING : VBL_RAW_CLOSED;
    if (raw->closing == VBL_RAW_CLOSING && !raw->writing && !path->error.code &&
        vbl_raw_may_send(qp)) {
        vbl_raw_set_flag(qp, VBL_BOARD_PEER_CLOSED);
        raw->closing = needs_credit(qp) ? VBL_RAW_CLOSE_WRITTEN : VBL_RAW_CLOSED;
    }
    /* On iWARP, only the answer to a READ shows that all before it has arrived. */
    if (raw->closing == VBL_RAW_CLOSE_WRITTEN && !raw->reading && !path->error.code) {
        vbl_raw_read(qp);
        raw->closing = VBL_RAW_CLOSED;
    }
}

bool vbl_raw_drained(struct vbl_path *path)
{
    const struct vbl_qp *qp = (struct vbl_qp *)path;
    const struct vbl_raw_qp *raw = qp->raw;
    return raw && raw->closing == VBL_RAW_CLOSED && !qp->send_count && !raw->writing &&
           !raw->reading;
}
