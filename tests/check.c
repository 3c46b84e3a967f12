#include "check.h"

#include <fnmatch.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SKIPPED = 77, MOST_RUNS = 3 };

static struct test *tests, **last_test = &tests;
static const struct test *current;

/* Shared with the test's processes, so that it outlives a crash. */
static struct {
    int line, earlier_runs;
    bool excused;
    char note[128], why[1024];
} * report;

int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void add_test(struct test *test)
{
    *last_test = test;
    last_test = &test->next;
}

void mark(const char *file, int line)
{
    if (strcmp(file, current->file) == 0)
        report->line = line;
}

void note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(report->note, sizeof report->note, format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!report->why[0]) /* a second process's failure is usually the first one's echo */
        vsnprintf(report->why, sizeof report->why, format, arguments);
    va_end(arguments);
    _exit(1);
}

void skip(const char *why)
{
    snprintf(report->why, sizeof report->why, "%s", why);
    _exit(SKIPPED);
}

void excuse(void)
{
    report->excused = true;
}

int earlier_runs(void)
{
    return report->earlier_runs;
}

void check_equal(const char *what, intmax_t value, intmax_t wanted)
{
    if (value != wanted)
        fail("%s is %jd, not %jd", what, value, wanted);
}

void check_at_most(const char *what, intmax_t value, intmax_t limit)
{
    if (value > limit)
        fail("%s is %jd, more than %jd", what, value, limit);
}

void check_text(const char *what, const char *text, const char *wanted, bool whole)
{
    if (!text || (whole ? strcmp(text, wanted) != 0 : !strstr(text, wanted)))
        fail("%s is \"%s\", %s \"%s\"", what, text ? text : "(null)", whole ? "not" : "without",
             wanted);
}

static int run_in_child(const struct suite *suite)
{
    pid_t child = fork();
    if (child == 0) {
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(suite->limit_s);
        current->run();
        if (suite->after)
            suite->after();
        exit(0); /* not _exit: LeakSanitizer looks now */
    }
    int status = -1;
    if (child > 0) {
        waitpid(child, &status, 0);
        kill(-child, SIGKILL);
    }
    return status;
}

static int run_until_it_counts(const struct suite *suite)
{
    for (int runs = 1;; runs++) {
        memset(report, 0, sizeof *report);
        report->earlier_runs = runs - 1;
        int status = run_in_child(suite);
        if (!report->excused || !report->why[0] || runs == MOST_RUNS)
            return status;
        printf("again %s%s: the machine was too slow, and then: %s\n", suite->label, current->name,
               report->why);
        fflush(stdout);
    }
}

static bool passes(const struct suite *suite)
{
    int64_t began = now_ms();
    int status = run_until_it_counts(suite);
    double took = (double)(now_ms() - began) / 1000;

    if (status == 0 && !report->why[0]) {
        printf(took < 2 ? "ok %s%s\n" : "ok %s%s (%.0f s)\n", suite->label, current->name, took);
        return true;
    }
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED) {
        printf("skip %s%s: %s\n", suite->label, current->name, report->why);
        return true;
    }
    const char *why = report->why[0]                ? report->why
                      : !WIFSIGNALED(status)        ? "it exited with an error"
                      : WTERMSIG(status) == SIGALRM ? "out of time"
                                                    : strsignal(WTERMSIG(status));
    printf("FAIL %s%s: %s:%d: %s%s%s\n", suite->label, current->name, basename(current->file),
           report->line, report->note, report->note[0] ? ": " : "", why);
    return false;
}

static bool chosen(char **names)
{
    for (char **name = names; *name; name++)
        if (fnmatch(*name, current->name, FNM_EXTMATCH) == 0)
            return true;
    return !*names;
}

int run_suite(const struct suite *suite, int *failures)
{
    report = mmap(NULL, sizeof *report, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (report == MAP_FAILED)
        return 0;
    int ran = 0;
    for (current = tests; current; current = current->next) {
        if (!(current->targets & suite->target) || !chosen(suite->names))
            continue;
        *failures += !passes(suite);
        fflush(stdout);
        ran++;
    }
    munmap(report, sizeof *report);
    return ran;
}
