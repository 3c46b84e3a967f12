#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <verbline/verbline.h>

static _Thread_local struct vbl_error last;
static _Thread_local const char *last_constant;

static void set_text(struct vbl_error *error, const char *format, va_list arguments)
{
    char text[VBL_TEXT_MAX];
    (void)vsnprintf(text, sizeof text, format, arguments);
    memcpy(error->text, text, strlen(text) + 1);
    if (error == &last)
        last_constant = NULL;
}

int vbl_error_set(struct vbl_error *error, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_text(error, format, arguments);
    va_end(arguments);
    error->from_listener = false;
    return error->code = code;
}

int vbl_fail(int error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_text(vbl_thread_error(), format, arguments);
    va_end(arguments);
    return last.code = error;
}

static const char *advice(int number)
{
    switch (number) {
    case EMFILE:
        return " (raise the limit with ulimit -n)";
    case EADDRINUSE:
        return " (stop what holds the port, or choose another)";
    case EADDRNOTAVAIL:
        return " (use an address of this host; ip address lists them)";
    default:
        return "";
    }
}

int vbl_error_errno(struct vbl_error *error, const char *doing, ...)
{
    int number = errno ? errno : EIO;
    char text[VBL_TEXT_MAX];
    va_list arguments;
    va_start(arguments, doing);
    (void)vsnprintf(text, sizeof text, doing, arguments);
    va_end(arguments);
    return vbl_error_set(error, -number, "cannot %s: %s%s", text, strerror(number), advice(number));
}

struct vbl_error *vbl_thread_error(void)
{
    return &last;
}

int vbl_fail_const(int code, const char *text)
{
    last_constant = text;
    return code;
}

const char *vbl_last_error(void)
{
    return last_constant ? last_constant : last.text;
}

void vbl_print(char *to, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(to, size, format, arguments);
    va_end(arguments);
}

void vbl_make_printable(char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || (unsigned char)*text > '~')
            *text = '?';
}
