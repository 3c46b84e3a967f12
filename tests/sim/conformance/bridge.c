#include "bridge.h"

#include <stdio.h>
#include <string.h>

#include "check.h"

static struct test *tests, **last_test = &tests;
static const struct test *current;
static void (*after)(void);

void skip_for(const char *function)
{
    char why[128];
    snprintf(why, sizeof why, "%s is not simulated", function);
    skip(why);
}

void sim_add_test(struct test *test)
{
    *last_test = test;
    last_test = &test->next;
}

static void run_current(void)
{
    simulate(current->run, after, current->name);
}

/* The harness knows of one test, which stands for each in turn. */
int sim_run_suite(const struct suite *suite, int *failures)
{
    static struct test proxy;
    if (!proxy.run)
        add_test(&proxy);
    struct suite outer = *suite;
    outer.after = NULL;
    after = suite->after;
    int ran = 0;
    for (current = tests; current; current = current->next) {
        proxy = (struct test){current->name, current->file, run_current, current->targets, NULL};
        ran += run_suite(&outer, failures);
    }
    return ran;
}
