/* The whole library, on the simulated fabric, against a stranger who says the input: hellos,
 * frames, acknowledgements and RDMA credit. Every connection must end with one VBL_CLOSED, within
 * bounded memory, with nothing leaked and no rule of the hardware broken, and its error must be
 * printable. */
#include <verbline/verbline.h>

#include "fuzz.h"
#include "sim/faults.h"
#include "sim/rdma.h"
#include "sim/socket.h"
#include "stranger.h"

#define MAX_MESSAGE (128 * KIB)
#define HEAP_MOST (2 * MIB)
#define TEXT(number) #number
#define ADDRESS(scheme, port) scheme LISTENER_IP ":" TEXT(port)

enum {
    DIALS = 1,
    RDMA = 2,
    STREAM = 4,
    LARGE = 8,
    PAUSES = 16,
    CLOSES = 32,
    LINGERS = 64,
    KEYED = 128,
};

static struct {
    unsigned flags;
    size_t may_get; /* no more can arrive than the stranger said */
    int open;
    vbl_conn *paused;
    struct process *stranger;
} user;

static void take_bytes_from(vbl_conn *conn, const void *data, size_t size)
{
    HOLDS(size <= user.may_get && size <= MAX_MESSAGE);
    user.may_get -= size;
    int code = vbl_send(conn, data, size, 0);
    HOLDS(!code || code == -EAGAIN || code == -EPIPE || code == -EMSGSIZE);
}

static void take_closed(const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    HOLDS(!vbl_conn_info(event->conn, &info) && user.open-- > 0);
    HOLDS(event->status <= 0 && !event->status == !*info.error);
    HOLDS(is_printable(info.error) && is_printable(info.why_not_shm) &&
          is_printable(info.why_not_rdma));
    HOLDS(event->status || !vbl_queued(event->conn));
    user.paused = NULL;
    vbl_close(event->conn);
}

static void handle(struct vbl_event *event)
{
    uint8_t bytes[100];
    if (event->type == VBL_REQUEST) {
        HOLDS(event->size <= VBL_DATA_MAX);
        user.open++;
        vbl_accept(event->conn, event->data, event->size);
    } else if (event->type == VBL_MESSAGE && (user.flags & PAUSES) && one_in(2)) {
        HOLDS(!vbl_pause(event->conn, event));
        user.paused = event->conn;
    } else if (event->type == VBL_MESSAGE) {
        take_bytes_from(event->conn, event->data, event->size);
    } else if (event->type == VBL_READABLE) {
        ssize_t got = vbl_read(event->conn, bytes, sizeof bytes);
        take_bytes_from(event->conn, bytes, got > 0 ? (size_t)got : 0);
    } else if (event->type == VBL_LARGE) {
        HOLDS(event->size <= MAX_MESSAGE);
    } else if (event->type == VBL_EOF && (user.flags & CLOSES)) {
        vbl_close(event->conn);
    } else if (event->type == VBL_CLOSED) {
        take_closed(event);
    }
}

static void start(vbl_loop *loop)
{
    struct vbl_options options =
        VBL_INIT(options, .max_message = MAX_MESSAGE, .window = 4 * KIB, .send_queue = 4 * KIB,
                 .stream = user.flags & STREAM, .large = user.flags & LARGE ? VBL_HEAD_SIZE : 0,
                 .resume_ms = 1000, .key_file = user.flags & KEYED ? "key" : NULL);
    vbl_listener *listener;
    vbl_conn *conn;
    if (user.flags & DIALS) {
        await(now + 5 * MS);
        HOLDS(!vbl_dial(loop, ADDRESS("", PORT), &options, &conn));
        HOLDS(!vbl_send(conn, "first", 5, 0));
        user.open++;
    } else {
        HOLDS(!vbl_listen(loop, user.flags & RDMA ? ADDRESS("rdma://", PORT) : ADDRESS("", PORT),
                          &options, &listener));
    }
}

static void *use_library(void *unused)
{
    vbl_loop *loop;
    struct vbl_loop_options options = VBL_INIT(options, .spin_us = VBL_OFF, .pinned_budget = MIB);
    self->heap_limit = HEAP_MOST;
    HOLDS(!vbl_loop_open(&loop, &options));
    start(loop);
    while (user.open || !user.stranger->ended) {
        struct vbl_event events[4];
        int count = vbl_wait(loop, events, LENGTH(events), user.paused ? 2 : 4000);
        if (!count && user.paused) {
            vbl_unpause(user.paused);
            user.paused = NULL;
        }
        for (int i = 0; i < count; i++)
            handle(&events[i]);
    }
    vbl_loop_close(loop);
    return unused;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vbl_span input = {data, size};
    unsigned flags = take_byte(&input);
    struct script script = {input, flags & LINGERS};
    aborts = true;
    run_begin(1);
    call_time = 20 * US; /* so that polling for a millisecond is cheap */
    faults_reset();
    net_begin();
    sockets_begin();
    devices_begin();
    for (int host = 0; host < host_count; host++)
        device_fit(&devices[host][0], card_named("plain"));

    bool dials = flags & DIALS;
    memset(&user, 0, sizeof user);
    user.flags = flags;
    user.may_get = size;
    user.stranger = process_start("stranger", !dials,
                                  dials          ? stranger_listens_tcp
                                  : flags & RDMA ? stranger_dials_rdma
                                                 : stranger_dials_tcp,
                                  &script);
    user.stranger->hostile = true;
    process_start("user", dials, use_library, NULL);
    run_to_end();
    return 0;
}
