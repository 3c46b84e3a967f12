/* unit [NAME...] */
#include "check.h"

int main(int argc, char **argv)
{
    struct suite suite = {.label = "", .target = 1, .limit_s = 30, .names = argv + (argc > 0)};
    int failures = 0;
    return run_suite(&suite, &failures) == 0 || failures > 0;
}
