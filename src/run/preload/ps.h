/* A sock's row in the table of `verbline ps`, which it has from its first meeting on. */
#pragma once

#include "common/ps.h"
#include "run/preload/sock.h"

void ps_add(struct sock *sock);
void ps_remove(struct sock *sock);
/* Writes its path, and why that is TCP. */
void ps_write_path(struct sock *sock);
/* Closes the table, if it has no row. */
void ps_release(void);
/* In a forked child, whose socks have let go of their rows. */
void ps_forget(void);

static inline void ps_write_counts(struct sock *sock)
{
    struct vbl_ps_row *row = sock->row;
    if (!row)
        return;
    row->bytes_sent = sock->bytes[0];
    row->bytes_received = sock->bytes[1];
    row->left = sock->link.put;
    row->arrived = sock->link.taken;
    if (VBL_UNLIKELY(sock->shown_why != sock->tally.why))
        ps_write_path(sock);
}
