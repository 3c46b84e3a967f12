/* preload_tests MODE [NAME...] runs the tests. preload_tests get|stdin FD AT SIZE is a program that
 * they start, which reads part of the stream.
 *
 *   build/verbline run --promote now -- build/tests/preload/preload_tests now 'a_killed_*'
 *
 * Each test checks one behaviour of TCP, and uses TCP_INFO to see that the bytes went around it. */
#include "rig.h"

static int read_part(char **words)
{
    int fd = (int)strtol(words[1], NULL, 10);
    size_t at = strtoul(words[2], NULL, 10), size = strtoul(words[3], NULL, 10);
    uint8_t *bytes = malloc(size);
    size_t got = !strcmp(words[0], "stdin") ? fread(bytes, 1, size, stdin)
                                            : (size_t)recv(fd, bytes, size, MSG_WAITALL);
    int status = got == (size_t)-1 ? errno : got != size || !stream_matches(bytes, at, size);
    free(bytes);
    return status;
}

int main(int argc, char **argv)
{
    static const char *const modes[] = {"plain", "now", "random", "relayed", "late"};
    if (argc == 5 && (!strcmp(argv[1], "get") || !strcmp(argv[1], "stdin")))
        return read_part(argv + 1);
    for (size_t i = 0; argc > 1 && i < COUNT(modes); i++)
        mode |= (unsigned)!strcmp(argv[1], modes[i]) << i;
    if (!mode) {
        fputs("usage: preload_tests plain|now|random|relayed|late [NAME...]\n", stderr);
        return 2;
    }
    char label[16];
    int failures = 0;
    snprintf(label, sizeof label, "%s/", argv[1]);
    return !run_suite(&(struct suite){label, mode, 60, NULL, argv + 2}, &failures) || failures;
}
