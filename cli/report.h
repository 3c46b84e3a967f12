/* Everything that goes to standard error. */
#ifndef CLI_REPORT_H
#define CLI_REPORT_H

#include <stdarg.h>
#include <stdio.h>
#include <verbline/verbline.h>

#define PRINTF_LIKE(index) __attribute__((format(printf, (index), (index) + 1)))
#define MIB (1024.0 * 1024.0)
#define PROGRESS_MS 250

enum status { STATUS_OK, STATUS_FAILED, STATUS_MISUSE };

/* misuse then points to that command's help. */
void report_name_command(const char *name);

/* For a command that others depend on: lines are dropped sooner than waited for. */
void report_never_wait(void);

__attribute__((format(printf, 3, 0))) void
put_line(FILE *out, const char *before, const char *format, va_list values, const char *after);

/* Each prints one line. The last two return STATUS_FAILED and STATUS_MISUSE. */
PRINTF_LIKE(1) void say(const char *format, ...);
PRINTF_LIKE(1) int fail(const char *format, ...);
PRINTF_LIKE(1) int misuse(const char *format, ...);

/* A line that the next one replaces. Shown only on a terminal. */
PRINTF_LIKE(1) void progress(const char *format, ...);
void progress_clear(void);

/* Says why a VBL_CLOSED came, with the peer's words if it rejected us. Returns STATUS_FAILED. */
int fail_closed(const struct vbl_event *event);

#endif
