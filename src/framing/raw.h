/* What the two raw framings share. A connection to a peer that is not verbline has the same queue
 * and inbox as any other, but the records' words stay on our side, and the path's own flow control
 * stands in for credit. It has no handshake beyond the path's. */
#pragma once

#include "framing/framing.h"

int vbl_raw_dial(struct vbl_candidate *candidate, struct vbl_link *link);
void vbl_raw_serve(vbl_listener *listener, struct vbl_link *link);
void vbl_raw_accept(vbl_conn *conn, struct vbl_link *link, struct vbl_span data);
void vbl_raw_refuse(struct vbl_link *link, const struct vbl_control *bye);
void vbl_raw_init(vbl_conn *conn);
int vbl_raw_parse(vbl_conn *conn);

#define VBL_RAW_FRAMING                                                                            \
    .always_transmits = true, .dial = vbl_raw_dial, .serve = vbl_raw_serve,                        \
    .accept = vbl_raw_accept, .refuse = vbl_raw_refuse, .init = vbl_raw_init,                      \
    .parse = vbl_raw_parse

void vbl_raw_acknowledge(vbl_conn *conn, uint64_t acked);
/* Returns whether so much is waiting for the program that the link is not to be read. */
bool vbl_raw_is_full(const vbl_conn *conn);
/* Takes what the link's recv returned, and returns that, or 1 at the end of the peer's stream. */
int vbl_raw_take(vbl_conn *conn, int got);
/* Gives the inbox a mark, or an empty message for 0. */
void vbl_raw_feed(vbl_conn *conn, uint32_t mark);
