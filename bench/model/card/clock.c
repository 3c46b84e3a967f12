/* The card's time, in nanoseconds. */
#include <pthread.h>
#include <time.h>

#include "objects.h"

struct card_settings card = {.bytes_per_ns = 50,
                             .count = 1,
                             .last_speed = 1,
                             .round_trip_ns = 3000,
                             .control_verb_ns = 200000,
                             .read_depth = 128};
_Atomic uint64_t card_control_verbs;

static uint64_t first_tick;
static double ns_per_tick = 1;

static uint64_t system_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* Every post reads the clock, and the processor's counter takes half the time of the system's. */
static uint64_t ticks(void)
{
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return system_ns();
#endif
}

/* Reads both clocks at one moment. Of several tries, the quickest was not interrupted. */
static void read_both(uint64_t *tick, uint64_t *ns)
{
    uint64_t quickest = UINT64_MAX;
    for (int i = 0; i < 16; i++) {
        uint64_t before = ticks(), between = system_ns(), took = ticks() - before;
        if (took < quickest) {
            quickest = took;
            *tick = before;
            *ns = between;
        }
    }
}

static void calibrate(void)
{
    uint64_t first_ns = 0, last_ns = 0, last_tick = 0;
    read_both(&first_tick, &first_ns);
    nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    read_both(&last_tick, &last_ns);
    ns_per_tick = (double)(last_ns - first_ns) / (double)(last_tick - first_tick);
}

void start_clock(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!card.stepped_ns)
        pthread_once(&once, calibrate);
}

double now_ns(void)
{
    return card.stepped_ns ? *card.stepped_ns
                           : (double)(int64_t)(ticks() - first_tick) * ns_per_tick;
}

void take_control_time(void)
{
    card_control_verbs++;
    if (card.stepped_ns)
        *card.stepped_ns += card.control_verb_ns;
    else
        for (double end = now_ns() + card.control_verb_ns; now_ns() < end;)
            vbl_relax();
}
