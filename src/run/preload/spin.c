#include "run/preload/spin.h"

#include "run/preload/settings.h"

#define SLEEP_COST (10 * VBL_US) /* A spin that succeeds saves about this. */
#define MAX_CREDIT (1000 * VBL_US)
#define FIRST_REST (500 * VBL_US)
#define MAX_REST (100 * VBL_MS)

/* Successes earn credit, and failures spend it. Without credit the thread rests from spinning, for
 * twice as long each time. */
static THREAD_LOCAL struct {
    uint64_t credit, rest, rests_until;
} habit;

static void fail(struct spin *spin)
{
    uint64_t cost = spin->now - spin->began;
    spin->is_over = true;
    if (cost <= habit.credit) {
        habit.credit -= cost;
        return;
    }
    habit.credit = 0;
    habit.rest = VBL_MIN(VBL_MAX(2 * habit.rest, FIRST_REST), MAX_REST);
    habit.rests_until = spin->now + habit.rest;
}

bool spin_goes_on(struct spin *spin)
{
    if (spin->is_over)
        return false;
    spin->now = vbl_clock();
    if (!spin->began) {
        spin->began = spin->now;
        spin->end = spin->now + settings.spin;
        spin->is_over = !settings.spin || spin->now < habit.rests_until;
    } else if (spin->now >= spin->end) {
        fail(spin);
    }
    vbl_relax();
    return !spin->is_over;
}

void spin_end(struct spin *spin)
{
    if (spin->began && !spin->is_over) {
        habit.credit = VBL_MIN(habit.credit + SLEEP_COST, MAX_CREDIT);
        habit.rest = habit.credit == MAX_CREDIT ? 0 : habit.rest;
    }
    *spin = (struct spin){0};
}

bool spin_is_likely(uint64_t now)
{
    return settings.spin && now >= habit.rests_until;
}
