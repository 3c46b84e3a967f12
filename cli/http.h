/* Serves /metrics with libmicrohttpd, on a thread of its own. It uses plain sockets, so that
 * VERBLINE_PATHS and the like do not apply to it, and it is not counted in what it shows. */
#ifndef CLI_HTTP_H
#define CLI_HTTP_H

#include <stdbool.h>

/* Runs on that thread. Returns text to free(), or NULL if there is none just now. */
typedef char *http_page(void);

struct http;

/* Says where it listens. Returns an exit status, and has said what went wrong.
 * With `shares_port`, a predecessor may still have the address. */
int http_start(struct http **made, const char *address, bool shares_port, http_page *page);
void http_stop(struct http *http);

#endif
