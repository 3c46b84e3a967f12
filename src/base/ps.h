/* The library's table for `verbline ps`, which is there while the process has a loop. */
#pragma once

#include "base/ps_file.h"

extern const _Atomic uint32_t vbl_ps_no_level;

/* Each loop calls these. The first returns the log level that `verbline log` has asked for. */
const _Atomic uint32_t *vbl_ps_join(void);
void vbl_ps_leave(void);

/* The first may return NULL, which the second ignores. */
struct vbl_ps_row *vbl_ps_take(void);
void vbl_ps_give(struct vbl_ps_row *row);
