/* Starting other programs. */
#include "run/calls/calls.h"

#include <alloca.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "run/preload/parcel.h"

#define PRELOAD "LD_PRELOAD="

static size_t length_of(char *const *list)
{
    size_t count = 0;
    while (list && list[count])
        count++;
    return count;
}

/* Only this library can open parcels, so a program that gets some must have it. */
static char *const *with_library(char *const *variables, char **room, char *line, size_t size)
{
    const char *others = "";
    char **end = room;
    for (size_t i = 0; i < length_of(variables); i++)
        if (!strncmp(variables[i], PRELOAD, strlen(PRELOAD)))
            others = variables[i] + strlen(PRELOAD);
        else
            *end++ = variables[i];
    if (strstr(others, "libverbline-run") ||
        (size_t)snprintf(line, size, PRELOAD "%s %s", others, settings.library) >= size)
        return variables;
    *end++ = line;
    *end = NULL;
    return room;
}

#define VARIABLES(variables, has_parcels)                                                          \
    ((has_parcels) ? with_library(variables, alloca((length_of(variables) + 2) * sizeof(char *)),  \
                                  alloca(PATH_MAX), PATH_MAX)                                      \
                   : (variables))

static int failed(int result)
{
    process_after_failed_exec();
    return result;
}

EXPORT int execve(const char *path, char *const argv[], char *const envp[])
{
    char *const *variables = VARIABLES(envp, process_before_exec());
    return failed(REAL(execve)(path, argv, variables));
}

EXPORT int execvpe(const char *file, char *const argv[], char *const envp[])
{
    char *const *variables = VARIABLES(envp, process_before_exec());
    return failed(REAL(execvpe)(file, argv, variables));
}

EXPORT int fexecve(int fd, char *const argv[], char *const envp[])
{
    char *const *variables = VARIABLES(envp, process_before_exec());
    return failed(REAL(fexecve)(fd, argv, variables));
}

EXPORT int execveat(int fd, const char *path, char *const argv[], char *const envp[], int flags)
{
    char *const *variables = VARIABLES(envp, process_before_exec());
    return failed(REAL(execveat)(fd, path, argv, variables, flags));
}

EXPORT int execv(const char *path, char *const argv[])
{
    return execve(path, argv, environ);
}

EXPORT int execvp(const char *file, char *const argv[])
{
    return execvpe(file, argv, environ);
}

/* Calls `exec` with the arguments up to the null pointer, and if `has_variables` those after it. */
static int exec_list(__typeof__(&execve) exec, const char *name, const char *first, va_list rest,
                     bool has_variables)
{
    va_list counted;
    va_copy(counted, rest);
    size_t count = 1;
    for (const char *word = first; word; word = va_arg(counted, char *))
        count++;
    va_end(counted);
    char *words[count];
    for (size_t i = 0; i < count; i++)
        words[i] = i ? va_arg(rest, char *) : (char *)first;
    return exec(name, words, has_variables ? va_arg(rest, char **) : environ);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): a declared name cannot have any */
#define EXEC_LIST(function, exec, name, has_variables)                                             \
    EXPORT int function(const char *name, const char *arg, ...)                                    \
    {                                                                                              \
        va_list rest;                                                                              \
        va_start(rest, arg);                                                                       \
        int result = exec_list(exec, name, arg, rest, has_variables);                              \
        va_end(rest);                                                                              \
        return result;                                                                             \
    }

EXEC_LIST(execl, execve, path, false)
EXEC_LIST(execle, execve, path, true)
EXEC_LIST(execlp, execvpe, file, false)

/* ---- In these the child's calls are libc's own, and we see none of them ---- */

EXPORT int posix_spawn_file_actions_adddup2(posix_spawn_file_actions_t *file_actions, int fd,
                                            int newfd)
{
    struct sock *sock = sock_lock(fd);
    if (sock) {
        sock->is_spawned = true;
        sock_unlock(sock);
    }
    return REAL(posix_spawn_file_actions_adddup2)(file_actions, fd, newfd);
}

#define SPAWN(function, name)                                                                      \
    EXPORT int function(pid_t *pid, const char *name,                                              \
                        const posix_spawn_file_actions_t *file_actions,                            \
                        const posix_spawnattr_t *attrp, char *const argv[], char *const envp[])    \
    {                                                                                              \
        bool has_parcels = parcels_swap_in();                                                      \
        char *const *variables = VARIABLES(envp, has_parcels);                                     \
        int result = REAL(function)(pid, name, file_actions, attrp, argv, variables);              \
        if (has_parcels)                                                                           \
            parcels_swap_back();                                                                   \
        return result;                                                                             \
    }

SPAWN(posix_spawn, path)
SPAWN(posix_spawnp, file)
/* NOLINTEND(bugprone-macro-parentheses) */

EXPORT FILE *popen(const char *command, const char *modes)
{
    bool has_parcels = parcels_swap_in();
    FILE *stream = REAL(popen)(command, modes);
    if (has_parcels)
        parcels_swap_back();
    return stream;
}

/* libc's would leave the parcels in place until the command has ended. */
static int run_shell(const char *command)
{
    struct sigaction ignore = {.sa_handler = SIG_IGN}, interrupt, quit;
    sigset_t child, mask, defaults;
    sigemptyset(&child);
    sigemptyset(&defaults);
    sigaddset(&child, SIGCHLD);
    sigaction(SIGINT, &ignore, &interrupt);
    sigaction(SIGQUIT, &ignore, &quit);
    pthread_sigmask(SIG_BLOCK, &child, &mask);
    if (interrupt.sa_handler != SIG_IGN)
        sigaddset(&defaults, SIGINT);
    if (quit.sa_handler != SIG_IGN)
        sigaddset(&defaults, SIGQUIT);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &mask);
    posix_spawnattr_setsigdefault(&attributes, &defaults);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    pid_t pid;
    int status = W_EXITCODE(127, 0);
    if (!posix_spawn(&pid, "/bin/sh", NULL, &attributes,
                     (char *[]){"sh", "-c", (char *)command, NULL}, environ) &&
        TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0)
        status = -1;
    sigaction(SIGINT, &interrupt, NULL);
    sigaction(SIGQUIT, &quit, NULL);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    return status;
}

EXPORT int system(const char *command)
{
    if (!command || !parcels_swap_in())
        return REAL(system)(command);
    return run_shell(command);
}
