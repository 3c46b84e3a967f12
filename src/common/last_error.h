/* A call that succeeds leaves vbl_last_error() as it was, although a step inside it may fail. */
#pragma once

#include <errno.h>
#include <string.h>
#include <verbline/verbline.h>

struct vbl_saved_error {
    char text[512];
};

static inline void vbl_save_error(struct vbl_saved_error *saved)
{
    const char *text = vbl_last_error();
    size_t size = strnlen(text, sizeof saved->text - 1);
    memcpy(saved->text, text, size);
    saved->text[size] = '\0';
}

static inline void vbl_restore_error(const struct vbl_saved_error *saved)
{
    if (strcmp(vbl_last_error(), saved->text) != 0)
        vbl_fail(-EIO, "%s", saved->text);
}
