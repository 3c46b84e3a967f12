#include "check.h"

#include <fcntl.h>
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

enum { SKIPPED = 77, MOST_RUNS = 3, TICK_MS = 20 };

static struct test *tests, **last_test = &tests;
static const struct test *current;

/* Shared with the test's processes, so that it outlives a crash. */
static struct {
    int line, earlier_runs;
    bool excused;
    int stall_limit_ms;
    int64_t late_ms;    /* how much the harness has overslept, as when the whole machine stops */
    int64_t stall_from; /* stalled_ms() when that limit was set */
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

/* That, and how long the test has waited for a processor. */
static int64_t stalled_ms(pid_t test)
{
    char name[64], line[128] = "", *rest;
    snprintf(name, sizeof name, "/proc/%d/schedstat", test);
    int fd = open(name, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        (void)!read(fd, line, sizeof line - 1);
        close(fd);
    }
    (void)strtoll(line, &rest, 10);
    return report->late_ms + strtoll(rest, NULL, 10) / 1000000;
}

static void check_stalls(pid_t test)
{
    if (report->stall_limit_ms && stalled_ms(test) - report->stall_from >= report->stall_limit_ms)
        report->excused = true;
}

void excuse_stalls_of(int ms)
{
    check_stalls(getpid());
    report->stall_from = stalled_ms(getpid());
    report->stall_limit_ms = ms;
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

/* Returns once the test has ended, and before it is waited for. SIGCHLD is blocked. */
static void watch_for_stalls(pid_t test, const sigset_t *child_ended)
{
    siginfo_t info = {0};
    for (int64_t last = now_ms();
         !waitid(P_PID, (id_t)test, &info, WEXITED | WNOHANG | WNOWAIT) && !info.si_pid;) {
        sigtimedwait(child_ended, NULL, &(struct timespec){0, TICK_MS * 1000000L});
        int64_t now = now_ms();
        if (now - last > TICK_MS + 2)
            report->late_ms += now - last - TICK_MS;
        last = now;
    }
    check_stalls(test);
}

static int run_in_child(const struct suite *suite)
{
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child_ended, NULL);
    pid_t child = fork();
    if (child == 0) {
        sigprocmask(SIG_UNBLOCK, &child_ended, NULL);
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
        watch_for_stalls(child, &child_ended);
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
