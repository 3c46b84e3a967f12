/* Buffers, which are counted. Large ones lie in regions, and are used again. */
#pragma once

#include <verbline/call.h>

#include "base/util.h"

/* From this size on, a body is a message of its own, and the layer does not copy it. */
#define VBL_LARGE_BODY (64 * VBL_KIB)
#define VBL_SMALL_BODY 256 /* Up to this size, it needs no buffer. */
#define VBL_MAX_BODY (1024 * VBL_MIB)

/* Each client and each server calls these. Free buffers are kept only while there is one. */
void vbl_buffers_join(void);
void vbl_buffers_leave(void);

/* Copies a body that has no buffer into a new one, which is made with these flags. */
int vbl_body_copy(struct vbl_body *body, int flags);

/* For a body that has to wait: shares its buffer only if that may not change. */
static inline int vbl_body_hold(struct vbl_body *body)
{
    if (body->size < VBL_LARGE_BODY)
        body->buffer = NULL;
    return vbl_body_keep(body);
}

/* Lets go of one, or of NULL. */
void vbl_buffer_put(vbl_buffer *buffer);
