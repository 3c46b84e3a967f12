/* One seed's run: its random numbers, its timers and its memory. */
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "sim.h"

#define ARENA_SIZE (2048 * MIB)
#define MAX_TIMERS 65536
#define START (1000 * SECOND)
#define LONGEST_RUN (3600 * SECOND)
#define SECONDS_PER_SEED 20

uint64_t seed, now, longest_lull;
bool tracing, aborts;

static uint64_t state, order;
static uint8_t *arena;
static size_t arena_used, timer_count;
static struct timer *heap[MAX_TIMERS]; /* from 1 */

static void print(FILE *to, const char *format, va_list arguments)
{
    fprintf(to, "%11.6f %-8s ", (double)(now - START) / SECOND, self ? self->name : "");
    vfprintf(to, format, arguments);
    fputc('\n', to);
}

void trace_line(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print(stdout, format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("FAIL seed_%" PRIu64 ": ", seed);
    print(stdout, format, arguments);
    va_end(arguments);
    fflush(stdout);
    if (aborts)
        abort();
    _exit(1);
}

static void crashed(int signal)
{
    fail("%s",
         signal == SIGALRM ? "the run does not end: a loop makes no call" : strsignal(signal));
}

static void name_seed(void)
{
    fail("the sanitizer has found a fault");
}

void run_watch(void)
{
#ifdef SANITIZED
    __sanitizer_set_death_callback(name_seed);
#else
    (void)name_seed;
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = crashed}, NULL);
    sigaction(SIGBUS, &(struct sigaction){.sa_handler = crashed}, NULL);
#endif
    sigaction(SIGABRT, &(struct sigaction){.sa_handler = crashed}, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = crashed}, NULL);
    alarm(SECONDS_PER_SEED);
}

/* One of the library's invariants, from tests/invariants.c. */
void sim_assert_fail(const char *what, const char *file, unsigned line,
                     const char *function) __asm__("sim___assert_fail");

void sim_assert_fail(const char *what, const char *file, unsigned line, const char *function)
{
    (void)file;
    fail("%s, line %u: it is not true that %s", function, line, what);
}

static void fail_as_not_simulated(const char *function)
{
    fail("%s is not simulated", function);
}

void (*not_simulated)(const char *function) = fail_as_not_simulated;

/* SplitMix64. */
uint64_t below(uint64_t limit)
{
    uint64_t mixed = state += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return (uint64_t)((unsigned __int128)(mixed ^ mixed >> 31) * limit >> 64);
}

bool one_in(uint64_t n)
{
    return n && !below(n);
}

uint64_t spread(uint64_t least, uint64_t most)
{
    int bits = __builtin_clzll(least | 1) - __builtin_clzll(most | 1);
    uint64_t top = most >> below((uint64_t)bits + 1), value = top - below(top / 2 + 1);
    return MOST(value, least);
}

void *run_bytes(size_t size)
{
    void *bytes = arena + arena_used;
    arena_used += (size + 15) & ~(size_t)15;
    REQUIRE(arena_used <= ARENA_SIZE, "the run has used up the simulation's memory");
    return bytes;
}

static bool before(const struct timer *a, const struct timer *b)
{
    return a->at != b->at ? a->at < b->at : a->order < b->order;
}

static void place(struct timer *timer, size_t slot)
{
    heap[slot] = timer;
    timer->slot = slot;
}

static void sift(struct timer *timer, size_t slot)
{
    for (; slot > 1 && before(timer, heap[slot / 2]); slot /= 2)
        place(heap[slot / 2], slot);
    for (size_t child; (child = 2 * slot) <= timer_count; slot = child) {
        child += child < timer_count && before(heap[child + 1], heap[child]);
        if (!before(heap[child], timer))
            break;
        place(heap[child], slot);
    }
    place(timer, slot);
}

void timer_set(struct timer *timer, uint64_t at, void (*ring)(struct timer *))
{
    REQUIRE(timer_count + 1 < MAX_TIMERS, "too much is under way at once");
    timer->ring = ring;
    timer->at = at;
    timer->order = order++;
    sift(timer, timer->slot ? timer->slot : ++timer_count);
}

void timer_stop(struct timer *timer)
{
    if (!timer->slot)
        return;
    struct timer *last = heap[timer_count--];
    if (last != timer)
        sift(last, timer->slot);
    timer->slot = 0;
}

bool timer_due(void)
{
    return timer_count && heap[1]->at <= now;
}

void run_begin(uint64_t new_seed)
{
    if (!arena)
        arena = mmap(NULL, ARENA_SIZE, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(arena != MAP_FAILED, "cannot map the simulation's memory");
    while (timer_count)
        timer_stop(heap[timer_count]);
    ASAN_UNPOISON_MEMORY_REGION(arena, arena_used);
    arena_used = order = 0;
    state = seed = new_seed;
    state = below(UINT64_MAX);
    now = START;
    longest_lull = NEVER;
    processes_begin();
}

uint64_t run_to_end(void)
{
    uint64_t digest = 0;
    while (processes_live()) {
        REQUIRE(timer_count, "the run does not end: everyone sleeps for good");
        struct timer *timer = heap[1];
        timer_stop(timer);
        REQUIRE(timer->at <= now || timer->at - now <= longest_lull,
                "everyone sleeps for %" PRIu64 " ms with work to do", (timer->at - now) / MS);
        now = MOST(now, timer->at);
        REQUIRE(now < START + LONGEST_RUN, "the run does not end within an hour");
        digest = digest * 31 + now + state;
        timer->ring(timer);
    }
    return digest;
}
