#include "base/state.h"

#include <stdarg.h>
#include <stdio.h>

void vbl_transition(struct vbl_loop *loop, const struct vbl_state *table, unsigned from,
                    unsigned to, const char *format, ...)
{
    VBL_CHECK(vbl_check_transition(table, from, to));
    if (!vbl_logs(loop, VBL_LOG_DEBUG))
        return;
    char subject[VBL_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(subject, sizeof subject, format, arguments);
    va_end(arguments);
    vbl_log(loop, VBL_LOG_DEBUG, "%s: %s -> %s", subject, table[from].name, table[to].name);
}
