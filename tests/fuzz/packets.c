/* Packets and their fields. How the bytes are cut up must not matter, and whatever is read must
 * come back the same when it is said again. */
#include "fuzz.h"
#include "path/verbs/qp/refusal.h"
#include "proto/control.h"

static uint64_t mix(uint64_t digest, const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        digest = (digest ^ ((const uint8_t *)data)[i]) * 0x100000001b3;
    return digest;
}

static void check_ips(struct vbl_span packed)
{
    struct vbl_ips ips, again;
    uint8_t bytes[VBL_MAX_IPS * VBL_PACKED_IP];
    vbl_ips_unpack(packed, &ips);
    HOLDS(ips.count <= VBL_MAX_IPS && ips.count <= packed.size / VBL_PACKED_IP);
    HOLDS(ips.count || packed.size < VBL_PACKED_IP);
    vbl_ips_unpack(vbl_ips_pack(&ips, bytes), &again);
    HOLDS(again.count == ips.count);
    for (size_t i = 0; i < ips.count; i++)
        HOLDS(vbl_ip_same_host(&ips.at[i], &again.at[i]) &&
              vbl_ip_port(&ips.at[i]) == vbl_ip_port(&again.at[i]));
}

/* These are copied into arrays of a fixed size, or printed. */
static void check_fields(const struct vbl_control *control)
{
    HOLDS(control->secret.size <= VBL_SECRET_SIZE && control->nonce.size <= VBL_NONCE_SIZE);
    HOLDS(control->node.size <= VBL_NODE_MAX && control->peer_node.size <= VBL_NODE_MAX);
    HOLDS(control->data.size <= VBL_DATA_MAX &&
          control->offers[VBL_OFFER_SHM].size <= VBL_SHM_NAME_MAX);
    HOLDS(vbl_bye_errno(control->reason) < 0);
    char text[VBL_TEXT_MAX];
    vbl_span_text(control->text, text, sizeof text);
    HOLDS(is_printable(text));
    check_ips(control->offers[VBL_OFFER_RDMA_CM]);
    check_ips(control->offers[VBL_OFFER_TCP]);
    check_ips(control->offers[VBL_OFFER_OOB]);
}

static void check_control(const struct vbl_packet *packet)
{
    struct vbl_control control, again;
    if (vbl_control_read(packet, &control))
        return;
    check_fields(&control);
    struct vbl_wire first = {0}, second = {0};
    struct vbl_packet heard;
    HOLDS(!vbl_control_write(&first, packet->type, &control));
    first.in = (struct vbl_span){first.control_out, first.control_out_size};
    HOLDS(vbl_wire_next(&first, &heard) == 1 && !first.in.size);
    HOLDS(heard.type == packet->type && heard.size <= packet->size);
    HOLDS(!vbl_control_read(&heard, &again));
    HOLDS(again.id == control.id && again.offset == control.offset &&
          same_bytes(again.data, control.data));
    HOLDS(!vbl_control_write(&second, packet->type, &again));
    HOLDS(same_bytes((struct vbl_span){first.control_out, first.control_out_size},
                     (struct vbl_span){second.control_out, second.control_out_size}));
    vbl_wire_free(&first);
    vbl_wire_free(&second);
}

/* Returns an error, or 0 once `wire->in` is used up. */
static int parse_piece(struct vbl_wire *wire, uint64_t *digest)
{
    while (wire->in.size) {
        struct vbl_span body = take_bytes(&wire->in, wire->in_body);
        *digest = mix(*digest, body.data, body.size);
        wire->in_body -= body.size;
        struct vbl_packet packet;
        int got = wire->in_body ? 0 : vbl_wire_next(wire, &packet);
        HOLDS(got == 1 || got == -EPROTO || !wire->in.size);
        if (got <= 0)
            return got;
        *digest = (*digest * 31 + packet.type) * 31 + packet.size;
        *digest = (*digest * 31 + packet.ack) * 31 + packet.limit;
        if (packet.type == VBL_PACKET_DATA)
            continue;
        if (packet.type == VBL_PACKET_ACCESS) {
            *digest = mix(*digest, packet.body, VBL_RMA_HEADER_SIZE);
            continue;
        }
        HOLDS(packet.size <= VBL_CONTROL_MAX);
        *digest = mix(*digest, packet.body, packet.size);
        check_control(&packet);
    }
    return 0;
}

static uint64_t parse(struct vbl_span input, size_t piece_size)
{
    struct vbl_wire wire = {0};
    uint64_t digest = 1;
    int code = 0;
    while (input.size && !code) {
        struct vbl_span piece = take_bytes(&input, piece_size);
        uint8_t *copy = exact_copy(piece);
        wire.in = (struct vbl_span){copy, piece.size};
        code = parse_piece(&wire, &digest);
        free(copy);
    }
    vbl_wire_free(&wire);
    return digest * 31 + (uint64_t)code;
}

/* Once it can tell, more bytes must not change its mind. */
static void check_sniffing(struct vbl_span input)
{
    int verdict = -EAGAIN;
    for (size_t size = 0; size <= VBL_MIN(input.size, 2 * VBL_PACKET_HEAD); size++) {
        uint8_t *copy = exact_copy((struct vbl_span){input.data, size});
        int next = vbl_sniff(copy, size);
        HOLDS(next == verdict || (verdict == -EAGAIN && (next == 0 || next == 1)));
        HOLDS(next != -EAGAIN || size < VBL_PACKET_HEAD);
        verdict = next;
        free(copy);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vbl_span input = {data, size};
    size_t piece_size = take_byte(&input) + 1U;
    HOLDS(parse(input, piece_size) == parse(input, SIZE_MAX));

    check_sniffing(input);

    struct vbl_error error;
    if (vbl_read_refusal(input.data, VBL_MIN(input.size, UINT8_MAX), &error))
        HOLDS(error.code < 0 && is_printable(error.text));
    return 0;
}
