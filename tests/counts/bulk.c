/* What bulk data costs on the timed card (bench/model). Both ends take turns on one thread, and
 * the clock moves only between turns, so the machine's speed and load make no difference. */
#include <malloc.h>
#include <sched.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../bench/model/model.h"
#include "check.h"

#define TURN_NS 100
#define WARM_UP (32 * MIB)
#define VOLUME (256 * MIB)
#define LARGE_DEPTH 16

static double clock_ns = 1e9;
static struct end *server, *client;
static uint64_t allocations;

/* The library goes by the card's clock. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    if (!card.stepped_ns)
        return (int)syscall(SYS_clock_gettime, clock, time);
    int64_t ns = (int64_t)*card.stepped_ns;
    *time = (struct timespec){ns / 1000000000, ns % 1000000000};
    return 0;
}

/* The library yields while it waits for the card within one call, as when it tries a feature. */
int sched_yield(void)
{
    clock_ns += TURN_NS;
    return 0;
}

void *malloc(size_t size)
{
    allocations++;
    return memalign(_Alignof(max_align_t), size);
}

struct cost {
    double copies;       /* This is for each byte. */
    double wire_percent; /* The wire carried messages for so much of the time. */
    uint64_t control_verbs;
};

static struct cost move(size_t volume, size_t size)
{
    static struct counter bytes_copied;
    copied = &bytes_copied;
    bytes_copied.value = arrived.value = card_control_verbs = allocations = 0;
    double began = clock_ns;
    while (arrived.value * size < volume) {
        take_turn(client, 0);
        take_turn(server, 0);
        clock_ns += TURN_NS;
        if (clock_ns - began > 2e8)
            fail("the stream has all but stopped");
    }
    double bytes = (double)(arrived.value * size);
    return (struct cost){(double)bytes_copied.value / bytes,
                         100 * bytes / card.bytes_per_ns / (clock_ns - began), card_control_verbs};
}

static struct cost cost_of(enum way way, size_t size, size_t large_depth)
{
    card.stepped_ns = &clock_ns;
    struct workload workload = {.way = way, .size = size, .large_depth = large_depth};
    server = open_server(&workload);
    client = open_client(&workload);
    move(WARM_UP, size);
    CHECK(card_control_verbs > 0);
    struct cost cost = move(VOLUME, size);
    note("%.3f copies, %.1f%% of the wire", cost.copies, cost.wire_percent);
    return cost;
}

/* The leeway is for heads, and for the 4 MiB that may be under way at either end of the count. */
static void check_way(enum way way, size_t size, int copies)
{
    struct cost cost = cost_of(way, size, LARGE_DEPTH);
    CHECK(cost.copies > copies - 0.03 && cost.copies < copies + 0.03);
    EQUAL(cost.control_verbs, 0);
    CHECK(cost.wire_percent < 103);
    if (!copies)
        CHECK(cost.wire_percent >= 90);
}

/* Here every byte is moved and compared, so no copy is saved by leaving bytes out. */
static void check_messages(enum way way, size_t size, int copies)
{
    card.moves_bodies = true;
    check_way(way, size, copies);
}

TEST(messages_of_64_kib_between_regions_overlap_with_no_copy_or_control_verb)
{
    check_messages(REGIONS, 64 * KIB, 0);
    CHECK(most_under_way(server) > 2);
}

TEST(messages_of_1_mib_between_regions_overlap_with_no_copy_or_control_verb)
{
    check_messages(REGIONS, MIB, 0);
    CHECK(most_under_way(server) > 1);
}

/* This shows that the two tests above would notice a stall. */
TEST(messages_between_regions_leave_the_wire_idle_one_at_a_time)
{
    CHECK(cost_of(REGIONS, 64 * KIB, 1).wire_percent < 50);
    EQUAL(most_under_way(server), 1);
}

TEST(reads_of_16_kib_fill_a_long_wire_with_no_copy_or_control_verb)
{
    card.round_trip_ns = 20000;
    check_way(READS, 16 * KIB, 0);
}

TEST(writes_of_16_kib_fill_a_long_wire_with_no_copy_or_control_verb)
{
    card.round_trip_ns = 20000;
    check_way(WRITES, 16 * KIB, 0);
}

TEST(a_stream_of_reads_allocates_nothing)
{
    cost_of(READS, 16 * KIB, LARGE_DEPTH);
    EQUAL(allocations, 0);
}

TEST(borrowed_messages_of_64_kib_take_one_copy_and_no_control_verb)
{
    check_messages(BORROWED, 64 * KIB, 1);
}

TEST(borrowed_messages_of_1_mib_take_one_copy_and_no_control_verb)
{
    check_messages(BORROWED, MIB, 1);
}

TEST(plain_messages_of_64_kib_take_two_copies_and_no_control_verb)
{
    check_messages(PLAIN, 64 * KIB, 2);
}

TEST(plain_messages_of_1_mib_take_two_copies_and_no_control_verb)
{
    check_messages(PLAIN, MIB, 2);
}

/* With an odd size, heads fall across the ends of SENDs. */
TEST(the_card_follows_a_stream_whose_bodies_it_skips)
{
    check_way(PLAIN, 9 * KIB + 1, 2);
}

TEST(the_card_follows_a_stream_past_what_is_read_in_place)
{
    check_way(REGIONS, 100 * KIB + 1, 0);
}
