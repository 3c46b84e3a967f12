/* The first program on a host that names --networks starts the relay, which then runs as long as
 * any such program does. */
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "run/preload/guard.h"
#include "run/preload/process.h"
#include "run/preload/report.h"
#include "run/preload/settings.h"

/* It returns once the relay listens, or has said why it cannot. */
static void start(void)
{
    char name[PATH_MAX];
    const char *slash = strrchr(settings.library, '/');
    vbl_print(name, sizeof name, "%.*s/verbline-run/relay",
              slash ? (int)(slash - settings.library) : 0, settings.library);
    /* The relay must not load this library, and needs nothing but our own variables. */
    char *variables[64];
    size_t count = 0;
    for (char **variable = environ; *variable && count < VBL_COUNT(variables) - 1; variable++)
        if (!strncmp(*variable, "VERBLINE_", strlen("VERBLINE_")))
            variables[count++] = *variable;
    variables[count] = NULL;
    pid_t pid;
    if (REAL(posix_spawn)(&pid, name, NULL, NULL, (char *[]){"verbline-relay", NULL}, variables))
        report_say(-1, "cannot start verbline-run/relay, which belongs beside the library");
    else
        waitpid(pid, NULL, 0);
}

void relay_greet(bool may_start)
{
    if (!*settings.networks)
        return;
    struct letter_address address = relay_address(settings.port);
    struct letter hello = {.fds = {-1, -1}};
    if (letter_post(&address, &hello) == -ECONNREFUSED && may_start) {
        start();
        letter_post(&address, &hello);
    }
}
