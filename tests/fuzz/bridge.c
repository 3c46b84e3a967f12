/* A bridge of verbline run, between a far relay and a program that the input both plays. While the
 * program is honest it gets the far records in order; whatever either does, the bridge keeps inside
 * its lanes and its window. */
#include <sys/mman.h>

#include "fuzz.h"
#include "run/relay/bridge.h"

#define HEAD 16
#define LONGEST (64 * VBL_KIB)

static struct rig {
    struct bridge bridge;
    struct lane_writer out; /* These two are the program's. */
    struct lane_reader in;
    uint64_t heard, read; /* Each record's offset is its number. */
    bool honest, is_full;
} rig;

static struct lanes *lanes;
static uint8_t message[HEAD + LONGEST];

static bool is_inside(const void *data, size_t size)
{
    size_t at = (size_t)((const uint8_t *)data - (const uint8_t *)lanes);
    return at <= sizeof *lanes && size <= sizeof *lanes - at;
}

int fuzz_sendv(vbl_conn *conn, const struct vbl_part *parts, size_t count, void *context, int flags)
{
    (void)conn, (void)context, (void)flags;
    HOLDS(parts[0].size == HEAD && (count == 1 || is_inside(parts[1].data, parts[1].size)));
    return rig.is_full ? -EAGAIN : 0;
}

static size_t take_size(struct vbl_span *input)
{
    size_t high = take_byte(input);
    return high << 8 | take_byte(input);
}

static bool hear_record(size_t size)
{
    vbl_put32(message, 1);
    vbl_put64(message + 8, rig.heard++);
    return bridge_hear(&rig.bridge, message, HEAD + size);
}

static bool hear_anything(struct vbl_span *input)
{
    struct vbl_span bytes = take_bytes(input, take_byte(input) % 32);
    uint8_t *copy = exact_copy(bytes);
    rig.honest &= bytes.size < HEAD || copy[0] != 1;
    bool goes_on = bridge_hear(&rig.bridge, copy, bytes.size);
    free(copy);
    return goes_on;
}

static void program_writes(size_t size)
{
    size = VBL_MIN(size, lane_room(&rig.out, size));
    if (size)
        lane_put(&rig.out, vbl_gather_start(&(struct iovec){message, size}, 1), size, 0, false);
}

static void program_reads(void)
{
    int got = lane_next(&rig.in);
    HOLDS(got >= 0 || !rig.honest);
    if (got <= 0)
        return;
    HOLDS(is_inside(rig.in.record.bytes.data, rig.in.record.bytes.size));
    HOLDS(!rig.honest || rig.in.record.offset == rig.read++);
    rig.in.holds = false;
    lane_release(&rig.in);
}

static void scribble(struct vbl_span *input)
{
    struct vbl_ring *from = rig.bridge.from.ring.ring;
    _Atomic uint64_t *words[] = {&lanes->lanes[0].gate,
                                 &lanes->lanes[1].gate,
                                 &lanes->rings[0].released,
                                 &lanes->rings[1].released,
                                 &rig.out.lane->promised,
                                 vbl_ring_word(from, rig.bridge.from.ring.at),
                                 vbl_ring_word(from, rig.bridge.from.ring.at) + 1};
    _Atomic uint64_t *word = words[take_byte(input) % VBL_COUNT(words)];
    unsigned shift = take_byte(input) % 64;
    *word ^= (uint64_t)take_size(input) << shift;
    rig.honest = false;
}

static bool take_step(struct vbl_span *input)
{
    uint8_t step = take_byte(input);
    bool goes_on = true;
    switch (step % 8) {
    case 0:
        for (size_t size = take_size(input), left = step / 8U + 1; left && goes_on; left--)
            goes_on = hear_record(size);
        return goes_on;
    case 1:
        return hear_anything(input);
    case 2:
        program_writes(take_size(input));
        return true;
    case 3:
        program_reads();
        return true;
    case 4:
        scribble(input);
        return true;
    default:
        rig.is_full = step & 8;
        return bridge_run(&rig.bridge) < BRIDGE_DONE;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    lanes = mmap(NULL, sizeof *lanes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    HOLDS(lanes != MAP_FAILED);
    struct bridge *bridge = &rig.bridge;
    rig = (struct rig){.bridge = {.lanes = lanes, .conn = (vbl_conn *)&rig, .bell = -1},
                       .honest = true};
    vbl_list_init(&bridge->queue);
    lanes_attach(lanes, false, &bridge->to, &bridge->from);
    lanes_attach(lanes, true, &rig.out, &rig.in);
    for (struct vbl_span input = {data, size}; input.size && take_step(&input);)
        HOLDS(bridge->received - bridge->delivered <= VBL_MIB);
    bridge_unlink(bridge);
    return 0;
}
