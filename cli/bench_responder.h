/* The other end of a self-test, in `bench serve` or on a thread of `selftest` itself. */
#ifndef CLI_BENCH_RESPONDER_H
#define CLI_BENCH_RESPONDER_H

#include <verbline/verbline.h>

#include "common/list.h"

struct responder {
    vbl_loop *loop;
    vbl_listener *listener;
    const struct vbl_options *options; /* the listener's */
    struct vbl_list clients;
    vbl_listener *xrc; /* open while a client that asked for it is connected */
    int xrc_users;
};

void responder_open(struct responder *responder, vbl_loop *loop, vbl_listener *listener,
                    const struct vbl_options *options);
/* Aborts its connections. */
void responder_close(struct responder *responder);

struct client;

/* For a VBL_REQUEST that carries SELFTEST_REQUEST. NULL if there is no memory. */
struct client *responder_admit(struct responder *responder, vbl_conn *conn);
/* For each later event of that connection. VBL_CLOSED frees the client. */
void responder_serve(struct client *client, const struct vbl_event *event);

#endif
