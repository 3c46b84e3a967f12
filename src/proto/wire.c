#include "proto/wire.h"

#include <stdlib.h>

/* Other packets have this where a DATA packet has its acknowledgement and limit. */
static const char MAGIC[8] = {'v', 'e', 'r', 'b', 'l', 'i', 'n', 'e'};

/* A control packet may hold the connection's secret. */
static void wipe_and_free(uint8_t *bytes, size_t size)
{
    if (bytes)
        explicit_bzero(bytes, size);
    free(bytes);
}

static int begin_access(struct vbl_wire *wire, struct vbl_packet *packet)
{
    size_t size = vbl_get32(wire->in_head) >> 8;
    if (size < VBL_RMA_HEADER_SIZE)
        return -EPROTO;
    if (!vbl_span_fill(&wire->in, wire->in_head, &wire->in_head_size, sizeof wire->in_head))
        return 0;
    wire->in_head_size = 0;
    wire->in_body = size - VBL_RMA_HEADER_SIZE;
    wire->in_rma = true;
    *packet = (struct vbl_packet){
        .type = VBL_PACKET_ACCESS, .size = wire->in_body, .body = wire->in_head + VBL_PACKET_HEAD};
    return 1;
}

int vbl_wire_next_slowly(struct vbl_wire *wire, struct vbl_packet *packet)
{
    if (wire->in_head_size > VBL_PACKET_HEAD)
        return begin_access(wire, packet);
    bool had_head = wire->in_head_size == VBL_PACKET_HEAD;
    bool whole = vbl_span_fill(&wire->in, wire->in_head, &wire->in_head_size, VBL_PACKET_HEAD);
    /* The magic is checked as it arrives, as a foreign client may send little and then wait. */
    if (wire->in_head_size > 4 && wire->in_head[0] != VBL_PACKET_DATA &&
        memcmp(wire->in_head + 4, MAGIC, wire->in_head_size - 4) != 0)
        return -EPROTO;
    if (!whole)
        return 0;
    uint32_t word = vbl_get32(wire->in_head);
    if ((uint8_t)word == VBL_PACKET_DATA) {
        wire->in_head_size = 0;
        vbl_wire_begin_data(wire, word, wire->in_head, packet);
        return 1;
    }
    if ((uint8_t)word == VBL_PACKET_ACCESS)
        return begin_access(wire, packet);
    size_t size = word >> 8;
    if (size > VBL_CONTROL_MAX)
        return -EPROTO;
    if (!had_head) {
        wipe_and_free(wire->control, wire->control_size);
        wire->control = malloc(size + 1);
        wire->control_size = 0;
    }
    if (!wire->control)
        return -ENOMEM;
    if (!vbl_span_fill(&wire->in, wire->control, &wire->control_size, size))
        return 0;
    wire->in_head_size = 0;
    *packet = (struct vbl_packet){.type = (uint8_t)word, .size = size, .body = wire->control};
    return 1;
}

uint8_t *vbl_wire_append(struct vbl_wire *wire, size_t size)
{
    uint8_t *control_out = malloc(wire->control_out_size + size);
    if (!control_out)
        return NULL;
    vbl_copy(control_out, wire->control_out, wire->control_out_size);
    wipe_and_free(wire->control_out, wire->control_out_size);
    wire->control_out = control_out;
    wire->control_out_size += size;
    return control_out + wire->control_out_size - size;
}

void vbl_control_head(uint8_t *to, enum vbl_packet_type type, size_t size)
{
    vbl_put32(to, (uint32_t)size << 8 | type);
    memcpy(to + 4, MAGIC, sizeof MAGIC);
}

static void write_rma_head(uint8_t *to, const struct vbl_rma_header *header, size_t payload)
{
    vbl_control_head(to, VBL_PACKET_ACCESS, VBL_RMA_HEADER_SIZE + payload);
    vbl_rma_header_write(to + VBL_PACKET_HEAD, header);
}

void vbl_wire_start_rma(struct vbl_wire *wire, const struct vbl_rma_header *header,
                        const struct iovec *payload, size_t count)
{
    wire->out_payload = vbl_gather_start(payload, count);
    wire->out_head_left = sizeof wire->out_head;
    wire->out_body = wire->out_payload.left;
    write_rma_head(wire->out_head, header, wire->out_body);
}

int vbl_wire_queue_rma(struct vbl_wire *wire, const struct vbl_rma_header *header)
{
    uint8_t *head = vbl_wire_append(wire, sizeof wire->out_head);
    if (head)
        write_rma_head(head, header, 0);
    return head ? 0 : -ENOMEM;
}

void vbl_wire_control_sent(struct vbl_wire *wire, size_t size)
{
    wire->control_out_sent += size;
    if (wire->control_out_sent < wire->control_out_size)
        return;
    wipe_and_free(wire->control_out, wire->control_out_size);
    wire->control_out = NULL;
    wire->control_out_size = wire->control_out_sent = 0;
}

void vbl_wire_free(struct vbl_wire *wire)
{
    wipe_and_free(wire->control, wire->control_size);
    wipe_and_free(wire->control_out, wire->control_out_size);
}
