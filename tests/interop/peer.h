/* What the programs here share: one connection, taken one event at a time. */
#ifndef PEER_H
#define PEER_H

#include <verbline/verbline.h>

extern vbl_loop *loop;
extern vbl_conn *conn;

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);
void must(ssize_t result);

/* Dials, or listens and takes the first caller. Returns once the connection is up. */
void meet(bool listening, const char *address, struct vbl_options options);
struct vbl_event next_event(void);
struct vbl_event await(enum vbl_event_type type);
void leave(void);

#endif
