/* What a connection's tasks need of send.c after every batch, where a call would show. */
#pragma once

#include "conn/conn.h"

static inline void vbl_send_drop_reservation(vbl_conn *conn)
{
    conn->send.reserved = 0;
}
