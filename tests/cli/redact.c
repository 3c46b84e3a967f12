/* Prints standard input as the self-test's report would. The arguments are host names. */
#include <stdio.h>

#include "selftest/redact.h"

int main(int argc, char **argv)
{
    char line[1024];
    for (int i = 1; i < argc; i++)
        redact_name(argv[i]);
    while (fgets(line, sizeof line, stdin))
        fputs(redact(line), stdout);
    return 0;
}
