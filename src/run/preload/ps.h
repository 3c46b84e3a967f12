/* A sock's row in the table of `verbline ps`, which it has from its first meeting on. */
#pragma once

#include "common/ps.h"
#include "run/preload/sock.h"

void ps_add(struct sock *sock);
void ps_remove(struct sock *sock);
/* Writes its path, and why that is TCP. */
void ps_write_path(struct sock *sock);
/* Whether `verbline log` has asked for what -v says. */
bool ps_asks_for_log(void);
/* Closes the table, if it has no row. */
void ps_release(void);
/* In a forked child. */
void ps_forget(bool may_close);

static inline void ps_write_counts(const struct sock *sock)
{
    sock->row->bytes_sent = sock->bytes[0];
    sock->row->bytes_received = sock->bytes[1];
    sock->row->left = sock->link.put;
    sock->row->arrived = sock->link.taken;
}

/* After the program has moved bytes. */
static inline void ps_update(struct sock *sock)
{
    if (sock->row && VBL_UNLIKELY(sock->shown_why != sock->tally.why))
        ps_write_path(sock);
    else if (sock->row)
        ps_write_counts(sock);
}
