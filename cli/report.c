#include "report.h"

#include <ctype.h>
#include <errno.h>
#include <unistd.h>

static _Thread_local bool progress_shown;

/* One write, so that two commands can share a log. Some of the text is the peer's, and must not
 * steer the terminal. */
void put_line(FILE *out, const char *before, const char *format, va_list values, const char *after)
{
    char text[2048];
    vsnprintf(text, sizeof text, format, values);
    for (char *c = text; *c; c++)
        if (iscntrl((unsigned char)*c))
            *c = '?';
    progress_clear();
    fprintf(out, "%s%s%s", before, text, after);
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
    put_line(stderr, "verbline: ", format, values, "\nTry 'verbline --help'.\n");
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
        fputs("\r\033[K", stderr);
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
