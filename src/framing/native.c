/* verbline's own protocol on an active link: DATA packets with acknowledgements and windows, ACCESS
 * packets and control packets. dial/handshake.c and listen/handshake.c have its handshake. */
#include "dial/dialler.h"
#include "framing/framing.h"
#include "listen/listener.h"

/* The limit keeps a peer that reads our memory without end from holding the loop. */
#define BYTES_PER_TURN (8 * VBL_MIB)
/* From this size on, a read straight into the message is worth a system call of its own. */
#define MIN_IN_PLACE (16 * VBL_KIB)

/* ---- Sending ---- */

static void on_link(vbl_conn *conn, const struct vbl_control *use)
{
    if (conn->loop->helper)
        vbl_stream_copy_out(&conn->stream);
    vbl_link_queue(conn->links.active, VBL_PACKET_USE, use);
}

static size_t send_output(struct vbl_link *link, const struct vbl_output *output)
{
    if (!output->has_sources || !vbl_link_has_device(link))
        return vbl_link_send(link, output->parts, output->count);
    return link->path->direct->send_in_place(link->path, output->parts, output->sources,
                                             output->count);
}

static void transmit(vbl_conn *conn, bool ack)
{
    struct vbl_stream *stream = &conn->stream;
    struct vbl_link *link = conn->links.active;
    struct vbl_output output;
    if (link->tls)
        vbl_secure_flush(link);
    for (size_t total = 0;; total += output.size) {
        bool streams_turn = conn->rma && vbl_rma_transmit(conn->rma);
        if (!vbl_stream_output(stream, &link->wire, ack || streams_turn, &output))
            break;
        if (conn->rma && total >= BYTES_PER_TURN) {
            vbl_conn_schedule(conn);
            break;
        }
        size_t taken = send_output(link, &output);
        vbl_stream_wrote(stream, &link->wire, &output, taken);
        if (taken < output.size)
            break;
    }
    /* The device may have let go of bytes that were acknowledged before. */
    if (conn->rma && stream->acked > stream->queue.base)
        vbl_stream_trim(stream);
}

static void send_bye(vbl_conn *conn, enum vbl_bye reason)
{
    struct vbl_link *link = conn->links.active;
    const struct vbl_error *error = &conn->status.error;
    if (vbl_stream_detach(&conn->stream, &link->wire))
        return;
    vbl_path_drain(link->path);
    struct vbl_control bye = {.reason = reason,
                              .offset = vbl_stream_taken(&conn->stream),
                              .confirmed = conn->confirm.ours,
                              .text = vbl_span_of(error->code == -ECANCELED ? "" : error->text)};
    vbl_link_queue(link, VBL_PACKET_BYE, &bye);
    vbl_link_flush(link);
}

/* ---- Receiving ---- */

static void on_bye(vbl_conn *conn, const struct vbl_control *bye)
{
    char text[VBL_TEXT_MAX];
    vbl_span_text(bye->text, text, sizeof text);
    (void)vbl_stream_on_ack(&conn->stream, bye->offset);
    struct vbl_error *error = &conn->links.active->error;
    if (bye->reason == VBL_BYE_DONE)
        vbl_error_set(error, -ECONNRESET, "the peer closed the connection");
    else
        vbl_error_set(error, -ECONNRESET, "the peer aborted the connection%s%s", *text ? ": " : "",
                      text);
    vbl_failover_on_link_error(conn);
}

static int on_control(vbl_conn *conn, const struct vbl_packet *packet)
{
    struct vbl_control control;
    if (packet->type > VBL_PACKET_BYE)
        return 0;
    if (vbl_control_read(packet, &control))
        return -EPROTO;
    vbl_confirm_take(conn, &control);
    switch (packet->type) {
    case VBL_PACKET_USE:
        vbl_links_retire_superseded(conn);
        if (conn->rma || conn->settings.options.tcp_rails > 1)
            vbl_schedule(conn->loop, &conn->tasks.rails);
        return control.epoch == conn->links.epoch ? vbl_stream_expect(&conn->stream, control.offset)
                                                  : -EPROTO;
    case VBL_PACKET_NOTE:
        vbl_diag_take_reasons(conn, &control);
        return 0;
    case VBL_PACKET_BYE:
        on_bye(conn, &control);
        return 0;
    default:
        return -EPROTO;
    }
}

static int parse(vbl_conn *conn)
{
    struct vbl_wire *wire = &conn->links.active->wire;
    if (wire->in_rma)
        return vbl_rma_on_payload(&conn->rma->main);
    if (!wire->in_body) {
        struct vbl_packet packet;
        int got = vbl_wire_next(wire, &packet);
        if (got <= 0)
            return got;
        if (packet.type == VBL_PACKET_ACCESS && !conn->stream.synced)
            return -EPROTO;
        if (packet.type == VBL_PACKET_ACCESS)
            return vbl_conn_rma(conn) ? vbl_rma_on_header(&conn->rma->main, &packet) : -ENOMEM;
        if (packet.type != VBL_PACKET_DATA)
            return on_control(conn, &packet);
        if (vbl_stream_on_data_header(&conn->stream, &packet))
            return -EPROTO;
    }
    if (conn->stream.duplicates && conn->rma && !conn->stream.skips)
        vbl_pulls_refill(conn->rma,
                         (struct vbl_span){wire->in.data, VBL_MIN(wire->in.size, wire->in_body)});
    return vbl_stream_on_data(&conn->stream, wire);
}

static bool read_in_place(vbl_conn *conn, struct vbl_link *link)
{
    struct vbl_stream *stream = &conn->stream;
    struct vbl_inbox *inbox = &stream->inbox;
    size_t size = VBL_MIN(link->wire.in_body, inbox->left);
    if (size < MIN_IN_PLACE || inbox->state != VBL_INBOX_BODY || vbl_inbox_stalled(inbox) ||
        inbox->discard || stream->duplicates || stream->skips)
        return false;
    size = vbl_link_recv_into(link, &(struct iovec){inbox->to, size}, 1);
    vbl_inbox_filled(inbox, size);
    link->wire.in_body -= size;
    stream->received += size;
    return size > 0;
}

/* A path that fails, as by a reset or by silence, reports that here, after its last bytes. */
static bool read_link(vbl_conn *conn)
{
    struct vbl_link *link = conn->links.active;
    if (link->wire.in_rma ? vbl_rail_read_in_place(&conn->rma->main)
                          : vbl_link_reads_in_place(link) && read_in_place(conn, link))
        return true;
    int got = vbl_link_recv(link);
    if (got < 0)
        vbl_failover_on_link_error(conn);
    return got > 0;
}

static void ack_now(vbl_conn *conn)
{
    /* What has been read from the path is set aside, so that one acknowledgement covers it all. */
    struct vbl_inbox *inbox = &conn->stream.inbox;
    bool paused = inbox->paused;
    int code = 0;
    inbox->paused = true;
    while (!code && conn->links.active && conn->links.active->wire.in.size && !conn->rma)
        code = parse(conn);
    inbox->paused = paused;
    if (code)
        vbl_rx_fail(conn, code);
    if (vbl_stream_owes_ack(&conn->stream))
        vbl_tx_transmit(conn, true);
}

const struct vbl_framing vbl_native_framing = {
    .rules = {.has_hello = true,
              .rdma_retries = 7,
              .rdma_read_depth = UINT8_MAX,
              .min_recv_depth = 2,
              .max_message = 64 * VBL_MIB},
    .has_grants = true,
    .sends_in_place = true,
    .dial = vbl_dial_handshake,
    .serve = vbl_listen_handshake,
    .welcome = vbl_listen_queue_welcome,
    .accept = vbl_listen_send_welcome,
    .refuse = vbl_link_refuse,
    .on_link = on_link,
    .transmit = transmit,
    .read = read_link,
    .parse = parse,
    .acknowledge = ack_now,
    .finish = send_bye,
};
