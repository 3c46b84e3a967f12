/* Removing the temporary file of a copy that was killed, or that lost its connection. 9P cannot ask
 * a server to do that, so a child process waits for the copy's end, and then dials for itself.
 *
 * If the child cannot reach the server, it prints the file's name, and the next copy to the same
 * target removes the file. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../log.h"
#include "copy.h"

#define CLEAN_SECONDS 10
#define USUAL_RESUME_MS 30000
#define RETRY_MS 100

/* In memory that both processes share. */
struct cleaner {
    pid_t pid;
    int alive; /* the copy's end of a pipe */
    atomic_bool armed;
    bool is_unique;
    char name[TEMPORARY_SIZE];
    char target[PATH_MAX + TREE_DEPTH_MAX * (NAME_MAX + 1)];
};

/* The server holds the file's lock until it has noticed that the old connection is gone. */
static int remove_left(struct copy *copy, const char *above)
{
    const struct cleaner *cleaner = copy->cleaner;
    int code = copy->to->find_path(&copy->remote, *above ? above : ".", true, &copy->root);
    if (code)
        return code;
    while ((code = remove_abandoned(copy, &copy->root, cleaner->name, cleaner->is_unique)) ==
               -EAGAIN &&
           !remote_is_over(&copy->remote))
        poll(NULL, 0, RETRY_MS);
    return code;
}

/* A server that has no proof of the copy's death waits for it to resume. */
static unsigned resume_seconds(const struct session *session)
{
    const char *variable = getenv("VERBLINE_RESUME");
    int ms = session->options.resume_ms ? session->options.resume_ms : USUAL_RESUME_MS;
    if (variable && *variable)
        vbl_parse_time(variable, &ms);
    return vbl_9p_is_standard(session->address) || ms < 0 ? 0 : (unsigned)ms / 1000;
}

static void clean(struct copy *copy, const struct session *session)
{
    char *above = path_above(copy->cleaner->target);
    int code = -ENOTCONN;
    if (above && (copy->to == &local_side || remote_open(&copy->remote, session) == STATUS_OK)) {
        alarm(CLEAN_SECONDS + resume_seconds(session));
        code = remove_left(copy, above);
        vbl_9p_client_close(copy->remote.client);
    }
    if (code && code != -ENOENT)
        say_left(copy->cleaner->target, copy->cleaner->name);
    free(above);
}

void cleaner_start(struct copy *copy, const struct session *session)
{
    int ends[2];
    struct cleaner *cleaner =
        mmap(NULL, sizeof *cleaner, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (cleaner == MAP_FAILED || pipe2(ends, O_CLOEXEC))
        return;
    copy->cleaner = cleaner;
    pid_t pid = fork();
    if (!pid) {
        setsid(); /* out of reach of a signal to the copy's process group */
        close(ends[1]);
        while (read(ends[0], &(char){0}, 1) < 0 && errno == EINTR)
            ;
        if (cleaner->armed)
            clean(copy, session);
        log_finish();
        _exit(0);
    }
    close(ends[0]);
    cleaner->pid = pid;
    cleaner->alive = ends[1];
}

void cleaner_arm(struct copy *copy, const struct target *to, const char *name, bool is_unique)
{
    struct cleaner *cleaner = copy->cleaner;
    if (!cleaner)
        return;
    cleaner->armed = false;
    cleaner->is_unique = is_unique;
    snprintf(cleaner->name, sizeof cleaner->name, "%s", name);
    snprintf(cleaner->target, sizeof cleaner->target, "%s", to->path);
    cleaner->armed = strlen(to->path) < sizeof cleaner->target;
}

void cleaner_disarm(struct copy *copy)
{
    if (copy->cleaner && (copy->to == &local_side || !remote_is_cut_off(&copy->remote)))
        copy->cleaner->armed = false;
}

void cleaner_finish(struct copy *copy)
{
    if (!copy->cleaner)
        return;
    close(copy->cleaner->alive);
    if (copy->cleaner->pid > 0)
        waitpid(copy->cleaner->pid, NULL, 0); /* one more signal ends the wait */
    munmap(copy->cleaner, sizeof *copy->cleaner);
}
