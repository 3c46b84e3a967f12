#include "metrics.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "http.h"
#include "report.h"

#define PATIENCE_S 3 /* then a scrape gets status 503 from loops that are held up */

/* A process serves one address. */
static struct {
    struct http *http;
    metrics_source *source;
    void *context;
    pthread_mutex_t lock;
    pthread_cond_t answered;
    const struct session *asked; /* it has yet to add to the page */
    vbl_metrics *page;
    bool stopping;
} metrics = {.lock = PTHREAD_MUTEX_INITIALIZER, .answered = PTHREAD_COND_INITIALIZER};

/* Runs on the loop's thread, perhaps after the scrape that posted it has given up. */
static void add_session(void *context)
{
    const struct session *session = context;
    pthread_mutex_lock(&metrics.lock);
    if (metrics.asked == session) {
        vbl_metrics_add(metrics.page, session->loop);
        if (session->add_metrics)
            session->add_metrics(session->metrics_context, metrics.page);
        metrics.asked = NULL;
    }
    pthread_mutex_unlock(&metrics.lock);
    pthread_cond_signal(&metrics.answered);
}

/* One at a time, so that no loop waits for another. */
static int ask_sessions(void *first, vbl_metrics *page)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += PATIENCE_S;
    bool late = false;
    pthread_mutex_lock(&metrics.lock);
    metrics.page = page;
    for (struct session *session = first; session && !late; session = session->next_worker) {
        metrics.asked = session;
        late = vbl_loop_post(session->loop, add_session, session) < 0;
        while (metrics.asked && !late)
            late = metrics.stopping || pthread_cond_clockwait(&metrics.answered, &metrics.lock,
                                                              CLOCK_MONOTONIC, &deadline);
    }
    metrics.asked = NULL;
    pthread_mutex_unlock(&metrics.lock);
    return late ? -ETIMEDOUT : 0;
}

static char *make_page(void)
{
    vbl_metrics *page;
    const char *text;
    if (vbl_metrics_open(&page) < 0)
        return NULL;
    bool made = metrics.source(metrics.context, page) == 0 && vbl_metrics_text(page, &text) == 0;
    char *copy = made ? strdup(text) : NULL;
    vbl_metrics_close(page);
    return copy;
}

int metrics_start(struct session *session, metrics_source *source, void *context)
{
    if (!session->args->metrics)
        return STATUS_OK;
    metrics.source = source ? source : ask_sessions;
    metrics.context = source ? context : session;
    return http_start(&metrics.http, session->args->metrics, session->args->restartable, make_page);
}

void metrics_stop(void)
{
    if (!metrics.http)
        return;
    pthread_mutex_lock(&metrics.lock);
    metrics.stopping = true;
    pthread_mutex_unlock(&metrics.lock);
    pthread_cond_signal(&metrics.answered);
    http_stop(metrics.http);
    metrics.http = NULL;
}
