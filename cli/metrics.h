/* --metrics. Another thread talks to the scrapers; a loop is only asked for its counters. */
#ifndef CLI_METRICS_H
#define CLI_METRICS_H

#include "session.h"

/* For counters that are not a session's. It runs on that other thread, and returns 0 or an error.
 */
typedef int metrics_source(void *context, vbl_metrics *page);

/* If --metrics was given, serves the counters of `source`, or else those of the session and of its
 * workers. Returns an exit status. */
int metrics_start(struct session *session, metrics_source *source, void *context);
/* Before any of those goes. It may be called again. */
void metrics_stop(void);

#endif
