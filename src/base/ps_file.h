/* The writer's side of the table in common/ps.h. It takes no lock and calls no malloc, because
 * `verbline run` uses it too. */
#pragma once

#include "base/util.h"
#include "common/ps.h"

struct vbl_ps_file {
    struct vbl_ps_table *table; /* It is NULL while the file is not open. */
    int seals;
    uint32_t used, room;
    uint32_t free; /* This is one more than the index of a free row, or 0. */
};

/* Returns its descriptor, or -1. */
int vbl_ps_file_open(struct vbl_ps_file *file);
/* The caller closes the descriptor. */
void vbl_ps_file_close(struct vbl_ps_file *file);
/* Returns a zeroed row, or NULL if the file cannot grow. */
struct vbl_ps_row *vbl_ps_file_take(struct vbl_ps_file *file, int fd);
void vbl_ps_file_give(struct vbl_ps_file *file, struct vbl_ps_row *row);

/* Copies as much of a text as fits in a row's field. */
#define VBL_PS_TEXT(field, text) vbl_ps_copy_text(field, sizeof(field), text)

static inline void vbl_ps_copy_text(char *to, size_t room, const char *text)
{
    size_t size = VBL_MIN(strlen(text), room - 1);
    memcpy(to, text, size);
    to[size] = 0;
}
