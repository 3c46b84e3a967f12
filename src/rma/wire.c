/* The payloads of a rail's packets, on their way between the link and the program's memory. */
#include "rma/rma.h"

/* For so many bytes, a read straight into place is worth a system call of its own. */
#define MIN_IN_PLACE (16 * VBL_KIB)
/* Shorter parts cost the kernel more than our own copy does. */
#define MIN_PART VBL_KIB

bool vbl_rail_flush(struct vbl_rail *rail)
{
    struct vbl_link *link = rail->link;
    struct vbl_output output;
    if (link->tls)
        vbl_secure_flush(link);
    while (!vbl_rail_is_free(rail)) {
        vbl_stream_output(rail->rma->stream, &link->wire, false, &output);
        size_t taken = vbl_link_send(link, output.parts, output.count);
        vbl_stream_wrote(rail->rma->stream, &link->wire, &output, taken);
        if (taken < output.size)
            return false;
    }
    return true;
}

void vbl_rail_stop_sending(struct vbl_rail *rail)
{
    struct vbl_link *link = rail->link;
    if (!link->wire.out_payload.left || !vbl_stream_detach(rail->rma->stream, &link->wire))
        return;
    /* A failed path takes nothing more, so the packet can be left as it is. */
    vbl_path_fail(link->path, -ENOMEM, "out of memory");
    link->wire.out_payload.left = link->wire.out_body = link->wire.out_head_left = 0;
}

void vbl_rails_stop_sending(struct vbl_rma *rma, const uint8_t *bytes, size_t size)
{
    if (!rma->main.link)
        return;
    VBL_EACH_RAIL(rail, rma, 0)
    {
        bool overlaps = false;
        for (struct vbl_gather rest = rail->link->wire.out_payload; rest.left && !overlaps;) {
            struct vbl_span part = vbl_gather_next(&rest, rest.left);
            overlaps = (uintptr_t)part.data < (uintptr_t)bytes + size &&
                       (uintptr_t)bytes < (uintptr_t)part.data + part.size;
        }
        if (overlaps)
            vbl_rail_stop_sending(rail);
    }
}

static void count_as_taken(struct vbl_rail *rail, size_t size)
{
    rail->link->wire.in_body -= size;
    rail->rma->progress += rail->header.kind == VBL_RMA_RESULT;
}

/* It leaves the last byte to the usual way, which finishes the packet. */
bool vbl_rail_read_in_place(struct vbl_rail *rail)
{
    struct vbl_link *link = rail->link;
    size_t size = VBL_MIN(link->wire.in_body, rail->to.left), wanted = 0, count = 0;
    if (!link->wire.in_rma || rail->in_list || size <= MIN_IN_PLACE ||
        !vbl_link_reads_in_place(link))
        return false;
    struct iovec parts[VBL_OUTPUT_PARTS];
    for (struct vbl_gather rest = rail->to; wanted < size - 1 && count < VBL_COUNT(parts);) {
        struct vbl_span part = vbl_gather_next(&rest, size - 1 - wanted);
        parts[count++] = (struct iovec){(void *)part.data, part.size};
        wanted += part.size;
    }
    if (wanted < count * MIN_PART || !(size = vbl_link_recv_into(link, parts, count)))
        return false;
    vbl_gather_skip(&rail->to, size);
    count_as_taken(rail, size);
    return true;
}

void vbl_rail_take_payload(struct vbl_rail *rail)
{
    struct vbl_wire *wire = &rail->link->wire;
    size_t size = VBL_MIN(wire->in.size, rail->in_list ? rail->to.left : wire->in_body);
    if (!size)
        return;
    vbl_gather_fill(&rail->to, wire->in.data, VBL_MIN(size, rail->to.left));
    vbl_span_skip(&wire->in, size);
    count_as_taken(rail, size);
}
