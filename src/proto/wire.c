#include "proto/wire.h"

#include <stdlib.h>

/* Stands where a DATA packet has its acknowledgement and limit. */
static const char MAGIC[8] = {'v', 'e', 'r', 'b', 'l', 'i', 'n', 'e'};

int vbl_wire_next_slowly(struct vbl_wire *wire, struct vbl_packet *packet)
{
    bool had_head = wire->in_head_size == VBL_PACKET_HEAD;
    bool whole = vbl_span_fill(&wire->in, wire->in_head, &wire->in_head_size, VBL_PACKET_HEAD);
    /* As soon as it shows, for a stranger may say little and then wait. */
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
    size_t size = word >> 8;
    if (size > VBL_CONTROL_MAX)
        return -EPROTO;
    if (!had_head) {
        free(wire->control);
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
    uint8_t *said = realloc(wire->said, wire->said_size + size);
    if (!said)
        return NULL;
    wire->said = said;
    wire->said_size += size;
    return said + wire->said_size - size;
}

uint8_t *vbl_wire_say(struct vbl_wire *wire, enum vbl_packet_type type, size_t size)
{
    uint8_t *head = vbl_wire_append(wire, VBL_PACKET_HEAD + size);
    if (!head)
        return NULL;
    vbl_put32(head, (uint32_t)size << 8 | type);
    memcpy(head + 4, MAGIC, sizeof MAGIC);
    return head + VBL_PACKET_HEAD;
}

void vbl_wire_said(struct vbl_wire *wire, size_t size)
{
    wire->said_done += size;
    if (wire->said_done < wire->said_size)
        return;
    free(wire->said);
    wire->said = NULL;
    wire->said_size = wire->said_done = 0;
}

void vbl_wire_free(struct vbl_wire *wire)
{
    free(wire->control);
    free(wire->said);
}
