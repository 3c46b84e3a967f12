#include "base/error.h"

#include <verbline/verbline.h>

static _Thread_local struct vbl_error last;
static _Thread_local const char *last_constant;

int vbl_error_set(struct vbl_error *error, int code, const char *format, ...)
{
    char text[VBL_TEXT_MAX];
    VBL_FORMAT(text, sizeof text, format);
    memcpy(error->text, text, strlen(text) + 1);
    if (error == &last)
        last_constant = NULL;
    error->from_listener = false;
    return error->code = code;
}

int vbl_fail(int error, const char *format, ...)
{
    char text[VBL_TEXT_MAX];
    VBL_FORMAT(text, sizeof text, format);
    return vbl_error_set(&last, error, "%s", text);
}

int vbl_error_errno(struct vbl_error *error, const char *doing, ...)
{
    int number = errno ? errno : EIO;
    char text[VBL_TEXT_MAX];
    VBL_FORMAT(text, sizeof text, doing);
    const char *advice = "";
    if (number == EMFILE)
        advice = " (raise the limit with ulimit -n)";
    else if (number == EADDRINUSE)
        advice = " (stop what holds the port, or choose another)";
    else if (number == EADDRNOTAVAIL)
        advice = " (use an address of this host; ip address lists them)";
    return vbl_error_set(error, -number, "cannot %s: %s%s", text, strerror(number), advice);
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
    VBL_FORMAT(to, size, format);
}

void vbl_make_printable(char *text)
{
    for (; *text; text++)
        if ((unsigned char)*text < ' ' || (unsigned char)*text > '~')
            *text = '?';
}
