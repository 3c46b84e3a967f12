/* The shared-memory ring, driven by the input. While both ends are honest it is a queue; once the
 * input scribbles on it, neither end may leave the ring's memory or stand still. */
#include "path/shm/ring.h"
#include "fuzz.h"

#define MAX_RECORDS 4096

struct rig {
    struct vbl_ring_writer writer;
    struct vbl_ring_reader reader;
    struct vbl_span sent[MAX_RECORDS]; /* in the input; each is the start of its record */
    size_t sizes[MAX_RECORDS];
    size_t written, read;
    struct vbl_span lent;
    bool honest;
};

static struct vbl_ring ring;

static bool is_inside(const uint8_t *data, size_t size)
{
    return data >= ring.bytes && size <= (size_t)(ring.bytes + sizeof ring.bytes - data);
}

static size_t take_size(struct vbl_span *input)
{
    size_t high = take_byte(input);
    return high << 8 | take_byte(input);
}

static void write_record(struct rig *rig, struct vbl_span *input, bool forges)
{
    size_t size = take_size(input) + 1, room = vbl_ring_room(&rig->writer, size);
    uint8_t *to = vbl_ring_place(&rig->writer);
    HOLDS(room < VBL_RING_RECORD && is_inside(to, room));
    HOLDS(room || !rig->honest || rig->writer.at != ring.released);
    size = VBL_MIN(size, room);
    if (!size || rig->written == MAX_RECORDS)
        return;
    /* Honest payload that looks like the words of the next lap. */
    for (size_t at = VBL_RING_LINE; forges && at <= size; at += VBL_RING_LINE)
        memcpy(to + at - VBL_RING_WORD,
               &(uint64_t){(uint64_t)vbl_ring_tag(rig->writer.at + at + VBL_RING_SIZE) << 32 | 1},
               VBL_RING_WORD);
    struct vbl_span start = take_bytes(input, VBL_MIN(size, 2));
    vbl_copy(to, start.data, start.size);
    rig->sent[rig->written] = start;
    rig->sizes[rig->written++] = size;
    vbl_ring_publish(&rig->writer, size);
}

static void check_lent(const struct rig *rig)
{
    if (!rig->honest || !rig->lent.size)
        return;
    struct vbl_span sent = rig->sent[rig->read - 1];
    HOLDS(rig->lent.size == rig->sizes[rig->read - 1]);
    HOLDS(same_bytes(sent, (struct vbl_span){rig->lent.data, sent.size}));
}

static void read_record(struct rig *rig)
{
    uint64_t before = rig->reader.at;
    bool has_record = vbl_ring_has_record(&rig->reader);
    int got = vbl_ring_read(&rig->reader, &rig->lent);
    HOLDS(has_record == (got != 0));
    HOLDS(!rig->honest || got == (rig->read < rig->written));
    if (got <= 0)
        return;
    HOLDS(rig->lent.size && is_inside(rig->lent.data, rig->lent.size));
    uint64_t step = rig->reader.at - before; /* positions wrap around */
    HOLDS(step && step < VBL_RING_SIZE + VBL_RING_RECORD && step % VBL_RING_LINE == 0);
    rig->read++;
}

static void scribble(struct rig *rig, struct vbl_span *input, uint8_t where)
{
    uint64_t word = 0;
    struct vbl_span bytes = take_bytes(input, where % 2 ? 4 : 8);
    vbl_copy(&word, bytes.data, bytes.size);
    rig->honest = false;
    if (where == 0)
        ring.released = word;
    else if (where == 1)
        ring.released = rig->writer.at - (uint64_t)(int32_t)word;
    else if (where == 2)
        *vbl_ring_word(&ring, rig->writer.at) = word;
    else
        *vbl_ring_word(&ring, rig->reader.at) = (uint64_t)vbl_ring_tag(rig->reader.at) << 32 | word;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct rig rig;
    struct vbl_span input = {data, size};
    /* Start near the end of a lap, and at times where the tags or the positions wrap around. */
    uint64_t start = (VBL_RING_SIZE << take_byte(&input) % 45) - take_byte(&input) * VBL_RING_LINE;
    memset(&ring, 0, sizeof ring);
    ring.released = start;
    rig.writer =
        (struct vbl_ring_writer){.ring = &ring, .at = start, .limit = start + VBL_RING_SIZE};
    rig.reader = (struct vbl_ring_reader){&ring, start, start};
    rig.written = rig.read = rig.lent.size = 0;
    rig.honest = true;
    while (input.size) {
        uint8_t step = take_byte(&input);
        if (step >= 252) {
            scribble(&rig, &input, step % 4);
        } else if (step % 4 < 2) {
            rig.writer.paused = step & 4;
            rig.writer.gap = step / 8U * 3 * VBL_RING_LINE;
            write_record(&rig, &input, step % 4);
        } else if (step % 4 == 2) {
            read_record(&rig);
        } else {
            rig.lent.size = step & 4 ? rig.lent.size : 0;
            vbl_ring_release(&rig.reader, rig.lent.size > 0);
        }
        check_lent(&rig);
    }
    return 0;
}
