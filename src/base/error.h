/* An error is a negative errno and a sentence. */
#pragma once

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/util.h"

#define VBL_TEXT_MAX 320

struct vbl_error {
    int code;
    bool from_listener; /* The listener sent the sentence, and the text says so. */
    char text[VBL_TEXT_MAX];
};

/* Returns `code`. The arguments may point into `error`. */
int vbl_error_set(struct vbl_error *error, int code, const char *format, ...) VBL_PRINTF(3);

/* Reports a failed system call as "cannot DOING: errno's text", with advice if there is any. */
int vbl_error_errno(struct vbl_error *error, const char *doing, ...) VBL_PRINTF(2);

/* Returns the error that vbl_last_error() reports on this thread. */
struct vbl_error *vbl_thread_error(void);

#define VBL_FAIL(code, ...) (vbl_error_set(vbl_thread_error(), code, __VA_ARGS__), (code))
#define VBL_NO_MEMORY() (vbl_fail_const(-ENOMEM, "out of memory"), -ENOMEM)

/* Sets the thread's error to a constant string, which is cheap enough for every -EAGAIN. The
 * previous text is not overwritten, so passing it here restores it. */
int vbl_fail_const(int code, const char *text);

/* Prints the calling function's variable arguments, which follow its parameter `format`. */
#define VBL_FORMAT(to, size, format)                                                               \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        (void)vsnprintf(to, size, format, arguments);                                              \
        va_end(arguments);                                                                         \
    } while (0)

/* Works like snprintf, for callers that intend to truncate. */
void vbl_print(char *to, size_t size, const char *format, ...) VBL_PRINTF(3);

/* Replaces unprintable characters, because text from a peer ends up on terminals and in logs. */
void vbl_make_printable(char *text);
