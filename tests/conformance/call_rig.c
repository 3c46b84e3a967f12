#include "call.h"

static void handle(void *context, vbl_request *request)
{
    struct service *service = context;
    service->served++;
    if (request->body.size < 4 || memcmp(request->body.data, "hold", 4) != 0) {
        vbl_reply(request, 0, request->body);
        return;
    }
    service->held[service->held_count] = request;
    service->held_count++;
}

void serve(struct service *service, const char *address, const struct vbl_server_options *options)
{
    struct vbl_server_options full = options ? *options : *SERVING();
    struct vbl_options connection = for_target(full.connection);
    memset(service, 0, sizeof *service);
    full.connection = &connection;
    full.handler = full.handler ? full.handler : handle;
    full.context = service;
    OK(vbl_server_open(&service->server, address ? address : fresh_address(), &full));
    snprintf(service->address, sizeof service->address, "%s", vbl_server_address(service->server));
}

vbl_client *open_client(const char *address, const struct vbl_client_options *options)
{
    struct vbl_client_options full = options ? *options : *CALLING();
    struct vbl_options connection = for_target(full.connection);
    vbl_client *caller;
    full.connection = &connection;
    OK(vbl_client_open(&caller, address, &full));
    return caller;
}

vbl_client *connect_client(const char *address, const struct vbl_client_options *options)
{
    vbl_client *caller = open_client(address, options);
    CALL_UNTIL(caller,
               vbl_client_conn(caller) && info_of(vbl_client_conn(caller)).path == target.path);
    return caller;
}

uint64_t start_call(vbl_client *caller, struct vbl_body body, int timeout_ms, intptr_t user)
{
    uint64_t id;
    OK(vbl_client_start(caller, body, timeout_ms, (void *)user, 0, &id));
    return id;
}

struct vbl_outcome next_outcome(vbl_client *caller)
{
    struct vbl_outcome outcome;
    EQUAL(vbl_client_wait(caller, &outcome, 1, LONG_MS), 1);
    return outcome;
}

void check_body(struct vbl_body body, const void *data, size_t size)
{
    EQUAL(body.size, size);
    CHECK(!size || !memcmp(body.data, data, size));
}

void check_echo(vbl_client *caller, struct vbl_body body)
{
    struct vbl_outcome outcome;
    OK(vbl_client_call(caller, body, LONG_MS, &outcome));
    CHECK(outcome.answered && outcome.may_have_run);
    check_body(outcome.body, body.data, body.size);
}

void idle(vbl_client *caller, int ms)
{
    EQUAL(vbl_client_wait(caller, &(struct vbl_outcome){0}, 1, ms), 0);
}
