#include "report.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <unistd.h>

#include "log.h"
#include "process.h"

static _Thread_local bool progress_shown;
static bool never_waits;
static char advice[64] = "\nTry 'verbline --help'.\n";

void report_name_command(const char *name)
{
    snprintf(advice, sizeof advice, "\nTry 'verbline %s --help'.\n", name);
}

void report_never_wait(void)
{
    never_waits = true;
}

/* A signal ends this wait, where it would only restart a write. Any that is caught means stop. */
static bool await_room(int fd)
{
    static atomic_bool interrupted;
    struct pollfd output = {.fd = fd, .events = POLLOUT};
    int ready;
    while ((ready = poll(&output, 1, interrupted || caught_signal() ? 0 : -1)) < 0 &&
           errno == EINTR)
        interrupted = true;
    return ready != 0;
}

/* Some of the text is the peer's, and must not steer the terminal. */
void put_line(FILE *out, const char *before, const char *format, va_list values, const char *after)
{
    char text[2048], line[sizeof text + 128];
    vsnprintf(text, sizeof text, format, values);
    for (char *c = text; *c; c++)
        if (iscntrl((unsigned char)*c))
            *c = '?';
    progress_clear();
    snprintf(line, sizeof line, "%s%s%s", before, text, after);
    bool room = never_waits || await_room(fileno(out));
    if (out == stderr)
        log_write(line);
    else if (room)
        fputs(line, out);
}

void say(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    put_line(stderr, "", format, values, "\n");
    va_end(values);
}

int fail(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    put_line(stderr, "verbline: ", format, values, "\n");
    va_end(values);
    return STATUS_FAILED;
}

int misuse(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    put_line(stderr, "verbline: ", format, values, advice);
    va_end(values);
    return STATUS_MISUSE;
}

void progress(const char *format, ...)
{
    if (!isatty(STDERR_FILENO))
        return;
    va_list values;
    va_start(values, format);
    put_line(stderr, "", format, values, "");
    va_end(values);
    progress_shown = true;
}

void progress_clear(void)
{
    if (progress_shown)
        log_write("\r\033[K");
    progress_shown = false;
}

int fail_closed(const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(event->conn, &info);
    if (event->status == -EACCES && event->size)
        return fail("%s: %.*s", info.error, (int)event->size, (const char *)event->data);
    return fail("%s", event->status ? info.error : "the peer closed the connection early");
}
