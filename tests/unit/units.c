/* Sizes and times as people write them. */
#include "check.h"

#include <errno.h>
#include <verbline/verbline.h>

TEST(sizes_are_powers_of_1024)
{
    static const struct {
        const char *text;
        size_t bytes;
    } cases[] = {{"0", 0},     {"64", 64},       {"4k", 4 * KIB},           {"4K", 4 * KIB},
                 {"1m", MIB},  {"1MiB", MIB},    {"64KiB", 64 * KIB},       {"8G", 8192 * MIB},
                 {"1Mi", MIB}, {"4Ki", 4 * KIB}, {" 1.5 Gi\n", 1536 * MIB}, {"64 bytes", 64}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        size_t bytes = 1;
        note("%s", cases[i].text);
        EQUAL(vbl_parse_size(cases[i].text, &bytes), 0);
        EQUAL(bytes, cases[i].bytes);
    }
}

TEST(bad_sizes_are_refused)
{
    static const char *const cases[] = {"",
                                        "k",
                                        "-1",
                                        "4x",
                                        "4kk",
                                        "1 2",
                                        "1M 4k",
                                        "1i",
                                        "off",
                                        "nan",
                                        "inf",
                                        "99999999999999999999",
                                        "99999999999999G"};
    for (size_t i = 0; i < COUNT(cases); i++) {
        size_t bytes;
        note("%s", cases[i]);
        EQUAL(vbl_parse_size(cases[i], &bytes), -EINVAL);
        MENTIONS(vbl_last_error(), cases[i]);
    }
}

TEST(times_are_read_as_people_write_them)
{
    static const struct {
        const char *text;
        int ms;
    } cases[] = {{"0", 0},
                 {"3", 3000},
                 {"500ms", 500},
                 {"2s", 2000},
                 {"1m", 60000},
                 {"5sec", 5000},
                 {"5 Seconds", 5000},
                 {"1m30s", 90000},
                 {"1h 2min 3.5s 4ms", 3723504},
                 {"off", 0},
                 {" OFF\r\n", 0}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        int ms = -1;
        note("%s", cases[i].text);
        EQUAL(vbl_parse_time(cases[i].text, &ms), 0);
        EQUAL(ms, cases[i].ms);
    }
}

TEST(bad_times_are_refused)
{
    static const char *const cases[] = {"",     "s",         "-1s",     "5x",    "2ss",  "nan",
                                        "inf",  "99999999s", "1m30",    "30s1m", "1s1s", "1.2.3",
                                        "offf", "0.5ms",     "596h32m", "1se"};
    for (size_t i = 0; i < COUNT(cases); i++) {
        int ms;
        note("%s", cases[i]);
        EQUAL(vbl_parse_time(cases[i], &ms), -EINVAL);
        MENTIONS(vbl_last_error(), cases[i]);
    }
}
