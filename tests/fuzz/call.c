/* What a client of verbline/call.h sends, and when a handler answers. Whatever they do, a client
 * keeps inside its credit, each request lasts until its answer, and nothing is left. */
#include "call/server.h"
#include "fuzz.h"

#define MAX_REQUESTS 4
#define MAX_BYTES (200 * VBL_KIB)

static struct rig {
    vbl_request *held[MAX_REQUESTS];
    size_t count, sums[MAX_REQUESTS];
    void *into;
    bool is_full;
} rig;

int fuzz_send(vbl_conn *conn, const void *data, size_t size, int flags)
{
    (void)conn, (void)data, (void)size, (void)flags;
    return rig.is_full ? -EAGAIN : 0;
}

int fuzz_sendv(vbl_conn *conn, const struct vbl_part *parts, size_t count, void *token, int flags)
{
    (void)count, (void)token;
    return parts->flags & VBL_BORROW ? -EMSGSIZE : fuzz_send(conn, NULL, 0, flags);
}

int fuzz_receive_into(vbl_conn *conn, void *buffer, size_t skip)
{
    (void)conn, (void)skip;
    rig.into = buffer;
    return 0;
}

int fuzz_pause(vbl_conn *conn, struct vbl_event *from)
{
    (void)conn, (void)from;
    return 0;
}

void fuzz_ignore(vbl_conn *conn)
{
    (void)conn;
}

static size_t sum_of(struct vbl_body body)
{
    const uint8_t *bytes = body.data;
    return body.size ? body.size + bytes[0] + bytes[body.size - 1] : 0;
}

static void hold(void *context, vbl_request *request)
{
    (void)context;
    HOLDS(rig.count < MAX_REQUESTS);
    rig.sums[rig.count] = sum_of(request->body);
    rig.held[rig.count++] = request;
}

static void answer(size_t index)
{
    vbl_request *request = rig.held[index];
    HOLDS(sum_of(request->body) == rig.sums[index]);
    rig.held[index] = rig.held[--rig.count];
    rig.sums[index] = rig.sums[rig.count];
    vbl_reply(request, 0, request->body);
}

/* A long message is announced first, unless it is lent. */
static int hear(struct vbl_caller *caller, struct vbl_span *input, uint8_t step)
{
    struct vbl_span start = take_bytes(input, take_byte(input) % 24);
    size_t size =
        step & 4 ? start.size : VBL_LARGE_BODY - 8 + (size_t)take_byte(input) * (step / 16);
    struct vbl_event event = {.type = VBL_LARGE, .size = size};
    rig.into = NULL;
    int code = size >= VBL_LARGE_BODY && (step & 8) ? vbl_requests_hear(caller, &event) : 0;
    if (code || (rig.into && (step & 16)))
        return code;
    uint8_t *own = rig.into ? NULL : malloc(size + !size), *bytes = own ? own : rig.into;
    HOLDS(bytes);
    vbl_copy(memset(bytes, step, size), start.data, start.size);
    event = (struct vbl_event){.type = VBL_MESSAGE, .data = bytes, .size = size};
    code = vbl_requests_hear(caller, &event);
    free(own);
    return code;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    vbl_server server = {.options.handler = hold};
    struct vbl_worker worker = {.server = &server, .own_id = pthread_self()};
    struct vbl_caller caller = {
        .worker = &worker, .wire.conn = (vbl_conn *)&rig, .limit = {MAX_REQUESTS, MAX_BYTES}};
    rig = (struct rig){0};
    vbl_list_init(&worker.spare);
    vbl_list_init(&caller.unanswered);
    vbl_list_init(&caller.replies[0]);
    vbl_list_init(&caller.replies[1]);
    for (struct vbl_span input = {data, size}; input.size;) {
        uint8_t step = take_byte(&input);
        if (step % 4 < 2 && hear(&caller, &input, step))
            break;
        if (step % 4 == 2 && rig.count)
            answer(step / 4 % rig.count);
        if (step % 4 == 3 && !(rig.is_full = step & 4))
            vbl_requests_flush(&caller);
        HOLDS(caller.used.requests <= MAX_REQUESTS && caller.used.bytes <= MAX_BYTES &&
              caller.wire.arriving_bytes <= 2 * MAX_BYTES);
    }
    vbl_requests_abandon(&caller);
    while (rig.count)
        answer(0);
    HOLDS(!caller.used.requests && !caller.used.bytes && !caller.reply_bytes);
    vbl_wire_close(&caller.wire);
    VBL_EACH (held, struct vbl_held_request, &worker.spare, node)
        free(held);
    return 0;
}
