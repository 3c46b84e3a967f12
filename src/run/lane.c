#include "run/lane.h"

#include <sys/mman.h>

#include "base/system.h"

/* Short records wrap around here, so a connection in light use touches two pages of its ring. */
#define FIRST_LAP (7 * VBL_KIB)
#define SHORT_RECORD (2 * VBL_KIB)
/* An honest reader cannot change the gate so often while one record is added. */
#define MAX_TRIES 1000

int lanes_create(void)
{
    return vbl_memfd_open("run", sizeof(struct lanes), &(struct vbl_error){0});
}

void lanes_attach(struct lanes *lanes, bool dialled, struct lane_writer *out,
                  struct lane_reader *in)
{
    *out = (struct lane_writer){.lane = &lanes->lanes[!dialled],
                                .ring = {.ring = &lanes->rings[!dialled], .limit = VBL_RING_SIZE}};
    *in = (struct lane_reader){.lane = &lanes->lanes[dialled], .ring.ring = &lanes->rings[dialled]};
}

struct lanes *lanes_map(int memory, bool dialled, struct lane_writer *out, struct lane_reader *in)
{
    if (vbl_memfd_safe_size(memory) != sizeof(struct lanes))
        return NULL;
    struct lanes *lanes = mmap(NULL, sizeof *lanes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (lanes == MAP_FAILED)
        return NULL;
    /* A huge page or a core dump would fill in the part that is never touched. */
    madvise(lanes, sizeof *lanes, MADV_NOHUGEPAGE);
    madvise(lanes, sizeof *lanes, MADV_DONTDUMP);
    lanes_attach(lanes, dialled, out, in);
    return lanes;
}

void lanes_unmap(struct lanes *lanes)
{
    munmap(lanes, sizeof *lanes);
}

void lanes_leave(struct lanes *lanes, const struct lane_writer *out, const struct lane_reader *in)
{
    out->lane->gate |= LANE_FINISHED;
    in->lane->gate |= LANE_SHUT;
    lanes_unmap(lanes);
}

static void publish(struct lane_writer *out, size_t size)
{
    size_t stride = vbl_ring_stride(size), end = out->ring.at % VBL_RING_SIZE + stride;
    bool wraps = size <= SHORT_RECORD && end >= FIRST_LAP && end < VBL_RING_SIZE && !lane_used(out);
    out->ring.gap = wraps ? VBL_RING_SIZE - end : 0;
    vbl_ring_publish(&out->ring, size);
    out->written += stride;
    if (wraps) {
        out->wrapped_at = out->ring.at;
        out->written = lane_has_grown(out) ? out->written : 0;
    }
}

int lane_put(struct lane_writer *out, struct vbl_gather from, size_t size, uint64_t offset,
             bool tails)
{
    uint8_t *place = vbl_ring_place(&out->ring);
    vbl_copier_copy(&out->copier, out->ring.at % VBL_RING_SIZE, place + LANE_HEADER, &from, size);
    publish(out, LANE_HEADER + size);
    uint64_t gate = atomic_load_explicit(&out->lane->gate, memory_order_relaxed);
    for (int tries = 0; tries < MAX_TRIES && gate / LANE_RECORD == out->records; tries++) {
        if (gate & LANE_SHUT)
            return LANE_SHUT;
        vbl_put64(place, offset << 1 | (tails && (gate & LANE_ASLEEP)));
        if (atomic_compare_exchange_strong(&out->lane->gate, &gate, gate + LANE_RECORD)) {
            out->records++;
            return (int)(gate % LANE_RECORD);
        }
    }
    return -EPROTO;
}

void lane_trim(struct lane_writer *out)
{
    out->written = lane_used(out);
    vbl_ring_trim(&out->ring);
}

int lane_next(struct lane_reader *in)
{
    if (in->holds)
        return 1;
    /* In this order, no record that is missed can belong before a byte that is promised. */
    in->promised = atomic_load_explicit(&in->lane->promised, memory_order_acquire);
    in->gate = atomic_load_explicit(&in->lane->gate, memory_order_acquire);
    if (in->gate / LANE_RECORD == in->records)
        return 0;
    struct vbl_span bytes;
    if (in->gate / LANE_RECORD < in->records || vbl_ring_read(&in->ring, &bytes) <= 0 ||
        bytes.size <= LANE_HEADER)
        return -EPROTO;
    uint64_t header = vbl_get64(bytes.data);
    vbl_span_skip(&bytes, LANE_HEADER);
    bytes.size -= header & 1;
    in->record = (struct lane_record){bytes, header >> 1, header & 1};
    in->records++;
    in->holds = true;
    return 1;
}
