/* Both ways of copying into a ring, and the choice between them. */
#include "path/shm/copier.h"
#include "check.h"

enum { LATE = 1 << 20, MOST = 5000, GUARD = 128 };

TEST(copier_keeps_every_byte_at_every_alignment)
{
    static _Alignas(64) uint8_t from[MOST + GUARD], to[MOST + 2 * GUARD];
    for (size_t i = 0; i < sizeof from; i++)
        from[i] = (uint8_t)(i % 251 + 1);
    for (size_t turn = 0; turn < (size_t)2 * 64 * 64; turn++) {
        struct vbl_copier copier = {.bypasses = turn % 2};
        size_t start = turn / 2 % 64, size = MOST - turn / 128, cut = turn * 37 % size;
        struct iovec parts[] = {{from + 3, cut}, {from + 3 + cut, size - cut + 9}};
        struct vbl_gather gather = vbl_gather_start(parts, COUNT(parts));
        memset(to, 0, sizeof to);
        vbl_copier_copy(&copier, LATE, to + start, &gather, size);
        note("turn %zu", turn);
        CHECK(memcmp(to + start, from + 3, size) == 0);
        CHECK((!start || !to[start - 1]) && !to[start + size]);
        EQUAL(gather.left, 9);
        EQUAL(copier.bypasses, turn % 2);
    }
}

static bool bypasses_after(uint64_t cached_ns, uint64_t bypassed_ns)
{
    static uint8_t from[MOST], to[MOST];
    struct vbl_copier copier = {.ns = {cached_ns, bypassed_ns}, .bytes = {MOST, MOST}};
    struct iovec part = {from, MOST};
    struct vbl_gather gather = vbl_gather_start(&part, 1);
    vbl_copier_copy(&copier, LATE, to, &gather, MOST);
    return copier.bypasses;
}

TEST(copier_bypasses_the_cache_only_for_a_clear_gain)
{
    CHECK(bypasses_after(5000, 1000));
    CHECK(!bypasses_after(1500, 1000));
    CHECK(!bypasses_after(1000, 3000));
}
