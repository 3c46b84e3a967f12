/* A small test harness. Each test runs in a process of its own, under a time limit. */
#ifndef CHECK_H
#define CHECK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof(__typeof__(*(array))))

struct test {
    const char *name, *file;
    void (*run)(void);
    unsigned targets;
    struct test *next;
};

#define TEST(name) TEST_ON(~0U, name)
#define TEST_ON(targets, name)                                                                     \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        static struct test test = {#name, __FILE__, name, targets, NULL};                          \
        add_test(&test);                                                                           \
    }                                                                                              \
    static void name(void)

/* A failure or time-out names the last line of the test's own file that passed through HERE. */
#define HERE(call) (mark(__FILE__, __LINE__), call)
#define CHECK(condition) HERE((condition) ? (void)0 : fail("not so: %s", #condition))
#define EQUAL(value, wanted) HERE(check_equal(#value, (intmax_t)(value), (intmax_t)(wanted)))
#define AT_MOST(value, limit) HERE(check_at_most(#value, (intmax_t)(value), (intmax_t)(limit)))
#define SAME_TEXT(text, wanted) HERE(check_text(#text, text, wanted, true))
#define MENTIONS(text, part) HERE(check_text(#text, text, part, false))

void add_test(struct test *test);
void mark(const char *file, int line);
void check_equal(const char *what, intmax_t value, intmax_t wanted);
void check_at_most(const char *what, intmax_t value, intmax_t limit);
void check_text(const char *what, const char *text, const char *wanted, bool whole);

/* Both may be called from a process that the test forked. */
__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);
__attribute__((noreturn)) void skip(const char *why);

/* Says which case of a sweep is under way, should it fail. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/* If the test fails after the machine has kept it from running for so long in all, from now until
 * the next call, it is run again, twice at most. 0 ends that span. The time that the test itself
 * computes or sleeps is no excuse. */
void excuse_stalls_of(int ms);
int earlier_runs(void);

struct suite {
    const char *label; /* printed before each name */
    unsigned target;
    unsigned limit_s;
    void (*after)(void); /* or NULL */
    char **names;        /* patterns as the shell's, ending in NULL; none means every test */
};

/* Prints a line for each test. Returns how many ran, and adds to `failures`. */
int run_suite(const struct suite *suite, int *failures);

int64_t now_ms(void);

#endif
