/* listen --echo --threads N: this thread listens, and deals the requests out to N others. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "commands.h"
#include "echo.h"
#include "metrics.h"
#include "report.h"

struct worker {
    struct session session;
    pthread_t thread;
    atomic_bool stop;
};

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct session *session = &worker->session;
    while (!worker->stop) {
        session->count = vbl_wait(session->loop, session->events, SESSION_EVENTS, -1);
        if (session->count < 0) {
            fail("%s", vbl_last_error());
            session->broken = true;
            kill(getpid(), SIGTERM);
            break;
        }
        for (session->next = 0; session->next < session->count;) {
            struct vbl_event *event = &session->events[session->next++];
            if (is_news_of_path(event))
                session_say_path(session, event);
            else
                echo(session, event);
        }
    }
    return NULL;
}

static int start(struct worker *worker, const struct session *listening)
{
    worker->session = *listening;
    if (session_open_loop(&worker->session) != STATUS_OK)
        return STATUS_FAILED;
    int error = start_thread(&worker->thread, work, worker);
    if (!error)
        return STATUS_OK;
    vbl_loop_close(worker->session.loop);
    return fail("cannot start a thread: %s (ask for fewer with --threads)", strerror(error));
}

/* Returns whether it had broken. */
static bool stop(struct worker *worker)
{
    worker->stop = true;
    vbl_wake(worker->session.loop);
    pthread_join(worker->thread, NULL);
    vbl_loop_close(worker->session.loop);
    return worker->session.broken;
}

static int deal(struct session *session, struct worker *workers, size_t count)
{
    int status = session_listen(session);
    if (status != STATUS_OK)
        return status;
    size_t dealt = 0;
    for (struct vbl_event *event; (event = session_next(session, -1));) {
        if (event->type == VBL_CLOSED)
            vbl_close(event->conn);
        else if (event->type == VBL_REQUEST &&
                 vbl_accept_on(workers[dealt++ % count].session.loop, event->conn, NULL, 0) < 0)
            vbl_abort(event->conn);
    }
    return session->broken ? STATUS_FAILED : STATUS_OK;
}

int run_echo_threads(struct session *session)
{
    if (!session->args->echo)
        return misuse("--threads needs --echo");
    size_t count = (size_t)session->args->threads, started = 0;
    struct worker *workers = calloc(count, sizeof *workers);
    if (!workers)
        return fail("out of memory");
    while (started < count && start(&workers[started], session) == STATUS_OK)
        session->next_worker = &workers[started++].session;
    int status = started == count ? deal(session, workers, count) : STATUS_FAILED;
    metrics_stop();
    while (started > 0)
        if (stop(&workers[--started]))
            status = STATUS_FAILED;
    free(workers);
    return status;
}
