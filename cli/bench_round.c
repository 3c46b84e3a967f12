#include "bench_round.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define AMPLE_LOCKED (8 * MOST_ROOM)
#define BLOCK 4096
#define SEALED 0x5e /* what a sink's memory holds at first */

void order_swap(struct order *order)
{
    uint32_t words[sizeof *order / sizeof(uint32_t)];
    memcpy(words, order, sizeof words);
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        words[i] = htole32(words[i]);
    memcpy(order, words, sizeof words);
}

/* A region that cannot be pinned would test only the library's fallback. */
static size_t room_for(const vbl_conn *conn)
{
    struct vbl_conn_info info = VBL_INIT(info);
    struct rlimit limit;
    vbl_conn_info(conn, &info);
    bool ample = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur >= AMPLE_LOCKED;
    return ample || info.path != VBL_RDMA ? MOST_ROOM : LEAST_ROOM;
}

int side_open(struct side *side, vbl_loop *loop)
{
    void *memory;
    size_t room = room_for(side->conn);
    int error = vbl_region_alloc(loop, room, VBL_REMOTE_READ | VBL_REMOTE_WRITE | VBL_LOCAL_WRITE,
                                 &memory, &side->region);
    if (error < 0)
        return error;
    if (!(side->plain = malloc(MOST_ROOM)))
        return vbl_fail(-ENOMEM, "out of memory");
    side->registered = memory;
    side->room = room;
    return 0;
}

/* A region that is still busy goes with the loop. */
void side_close(struct side *side)
{
    vbl_region_close(side->region);
    free(side->plain);
    *side = (struct side){0};
}

/* ---- The pattern ---- */

/* No two words are alike, in one round or in two, so misplaced and stale bytes show too. */
static void draw(uint8_t *to, size_t offset, size_t size, uint32_t seed)
{
    const uint64_t odd = 0x9e3779b97f4a7c15;
    uint64_t value = (((uint64_t)seed << 32) + offset / 8) * odd;
    for (size_t skip = offset % 8; size; value += odd, skip = 0) {
        uint64_t word = htole64(value ^ value >> 32);
        size_t part = size < 8 - skip ? size : 8 - skip;
        if (part == 8)
            memcpy(to, &word, 8);
        else
            memcpy(to, (uint8_t *)&word + skip, part);
        to += part;
        size -= part;
    }
}

static uint8_t *memory_of(const struct side *side)
{
    return side->round.way <= COPIED ? side->plain : side->registered;
}

static void compare(struct side *side, size_t offset, const uint8_t *expected, size_t size)
{
    const uint8_t *found = memory_of(side) + offset;
    if (*side->fault || memcmp(found, expected, size) == 0)
        return;
    size_t at = 0;
    while (at + 1 < size && found[at] == expected[at])
        at++;
    snprintf(side->fault, sizeof side->fault, "byte %" PRId64 " is 0x%02x, not 0x%02x",
             (int64_t)(offset + at) - side->round.offset, found[at], expected[at]);
}

/* A NULL seed stands for SEALED. */
static void expect(struct side *side, size_t from, size_t end, const uint32_t *seed)
{
    uint8_t expected[BLOCK];
    memset(expected, SEALED, sizeof expected);
    for (size_t size; from < end; from += size) {
        size = end - from < BLOCK ? end - from : BLOCK;
        if (seed)
            draw(expected, from, size, *seed);
        compare(side, from, expected, size);
    }
}

/* ---- A round ---- */

uint64_t piece_offset(const struct round *round, uint32_t piece)
{
    return round->offset + (uint64_t)piece * round->size +
           (uint64_t)piece * (piece - 1) / 2 * round->growth;
}

size_t piece_size(const struct round *round, uint32_t piece)
{
    return round->size + (size_t)piece * round->growth;
}

static size_t end_of(const struct round *round)
{
    return (size_t)piece_offset(round, round->count);
}

void round_check_seal(struct side *side)
{
    expect(side, side->round.offset - GUARD, end_of(&side->round) + GUARD, NULL);
}

bool round_begin(struct side *side, const struct round *round, bool is_source)
{
    if (!side->room || side->lent || round->way >= WAYS || round->offset < GUARD || !round->count ||
        round->count > MOST_PIECES ||
        piece_offset(round, round->count) + GUARD > (round->way <= COPIED ? MOST_ROOM : side->room))
        return false;
    side->round = *round;
    side->sent = side->named = side->received = 0;
    *side->fault = '\0';
    size_t from = round->offset - GUARD;
    if (is_source)
        draw(memory_of(side) + from, from, end_of(round) + GUARD - from, round->seed);
    else
        memset(memory_of(side) + from, SEALED, end_of(round) + GUARD - from);
    return true;
}

int round_send(struct side *side, uint32_t end)
{
    const struct round *round = &side->round;
    bool borrows = round->way >= BORROWED;
    for (; side->sent < end; side->sent++, side->lent += borrows) {
        int error = vbl_send(side->conn, memory_of(side) + piece_offset(round, side->sent),
                             piece_size(round, side->sent), borrows ? VBL_BORROW : 0);
        if (error < 0)
            return error == -EAGAIN ? 0 : error;
    }
    return 0;
}

/* A message of the wrong size gets the library's buffer, and round_take reports it. */
void round_name_buffer(struct side *side, const struct vbl_event *event)
{
    const struct round *round = &side->round;
    if (round->way == OFFERED && side->named < round->count &&
        event->size == piece_size(round, side->named))
        vbl_receive_into(side->conn, side->registered + piece_offset(round, side->named++), 0);
}

void round_take(struct side *side, const struct vbl_event *event)
{
    uint32_t piece = side->received++;
    uint8_t *to = memory_of(side) + piece_offset(&side->round, piece);
    if (event->size != piece_size(&side->round, piece)) {
        if (!*side->fault)
            snprintf(side->fault, sizeof side->fault, "message %" PRIu32 " came with %zu bytes",
                     piece, event->size);
    } else if (event->size && event->data != to) {
        memmove(to, event->data, event->size);
    }
}

void round_check(struct side *side)
{
    const struct round *round = &side->round;
    size_t end = end_of(round);
    expect(side, round->offset - GUARD, round->offset, NULL);
    expect(side, round->offset, end, &round->seed);
    expect(side, end, end + GUARD, NULL);
}
