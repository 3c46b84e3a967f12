/* A loop's log: to the program's function, and to standard error if VERBLINE_LOG asks for it. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/loop.h"

const char *const vbl_log_levels[] = {"off", "error", "warning", "info", "debug"};

/* One write, so that threads and processes can share the file, and no SIGPIPE. */
static void write_quietly(const char *text)
{
    sigset_t broken_pipe, before, pending;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    sigpending(&pending);
    if (write(STDERR_FILENO, text, strlen(text)) < 0 && errno == EPIPE &&
        !sigismember(&pending, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void show(enum vbl_log_level level, const char *line)
{
    /* In a program that has closed it, that number may be one of our sockets by now. */
    if (vbl_owns(STDERR_FILENO))
        return;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int second = (int)(now.tv_sec % 86400);
    char text[VBL_LOG_LINE_MAX + 64];
    vbl_print(text, sizeof text, "verbline[%d] %02d:%02d:%02d.%06ldZ %s: %s\n", (int)getpid(),
              second / 3600, second / 60 % 60, second % 60, now.tv_nsec / 1000,
              vbl_log_levels[level], line);
    write_quietly(text);
}

void vbl_log(struct vbl_loop *loop, enum vbl_log_level level, const char *format, ...)
{
    if (!vbl_logs(loop, level))
        return;
    int saved = errno;
    char line[VBL_LOG_LINE_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    vbl_make_printable(line);
    if (level <= loop->shown_level)
        show(level, line);
    if (loop->options.log && level <= loop->options.log_level)
        loop->options.log(loop->options.log_context, level, line);
    errno = saved;
}
