/* A server and a client of verbline/call.h, on the suite's target. */
#ifndef CALL_H
#define CALL_H

#include <stdatomic.h>
#include <verbline/call.h>

#include "rig.h"

#define SERVING(...) (&(struct vbl_server_options)VBL_INIT(struct vbl_server_options, __VA_ARGS__))
#define CALLING(...) (&(struct vbl_client_options)VBL_INIT(struct vbl_client_options, __VA_ARGS__))
#define TEXT_BODY(text) VBL_BODY(text, strlen(text))
#define LONG_MS 100000

/* Its handler keeps a request that is "hold" or starts with that, and sends any other back. */
struct service {
    vbl_server *server;
    char address[VBL_ADDRESS_MAX];
    atomic_int served, held_count;
    vbl_request *_Atomic held[256];
};

/* `address` and the options may be NULL. */
void serve(struct service *service, const char *address, const struct vbl_server_options *options);
vbl_client *open_client(const char *address, const struct vbl_client_options *options);
/* Returns once it is on the target's path. */
vbl_client *connect_client(const char *address, const struct vbl_client_options *options);

uint64_t start_call(vbl_client *caller, struct vbl_body body, int timeout_ms, intptr_t user);
struct vbl_outcome next_outcome(vbl_client *caller);
void check_echo(vbl_client *caller, struct vbl_body body);
void check_body(struct vbl_body body, const void *data, size_t size);
/* Runs the client for a moment, in which it must have no outcome. */
void idle(vbl_client *caller, int ms);

#define CALL_UNTIL(caller, condition)                                                              \
    for (int64_t deadline = patience(); !(condition); idle(caller, 1))                             \
    CHECK(now_ms() < deadline)

#endif
