/* What a stranger says to the self-test in `bench serve`. The library is played by this file, so
 * that the sanitizer sees every buffer that the server names. The server must stay inside its two
 * buffers, and free them. */
#include <errno.h>

#include "bench_responder.h"
#include "bench_round.h"
#include "fuzz.h"

static uint8_t *allocated;
static size_t region_size, expected_size;
static unsigned lent, listeners, room_in_queue;
static bool revoking, aborted;

static bool is_in_region(const void *bytes, size_t size)
{
    const uint8_t *start = bytes;
    return allocated && start >= allocated && size <= region_size - (size_t)(start - allocated);
}

int vbl_send(vbl_conn *conn, const void *data, size_t size, int flags)
{
    (void)conn;
    HOLDS(!aborted && (!flags || is_in_region(data, size)));
    if (size)
        (void)((const volatile uint8_t *)data)[size - 1];
    if (!room_in_queue)
        return -EAGAIN;
    room_in_queue--;
    lent += flags == VBL_BORROW;
    return 0;
}

int vbl_receive_into(vbl_conn *conn, void *buffer, size_t skip)
{
    (void)conn;
    HOLDS(!skip && is_in_region(buffer, expected_size));
    return 0;
}

int vbl_region_alloc(vbl_loop *loop, size_t size, int rights, void **memory, vbl_region **region)
{
    (void)loop, (void)rights;
    HOLDS(!allocated && size <= MOST_ROOM);
    *memory = *region = (void *)(allocated = malloc(region_size = size));
    return 0;
}

int vbl_region_close(vbl_region *region)
{
    free(region);
    allocated = NULL;
    return 0;
}

int vbl_grant(vbl_conn *conn, vbl_region *region, void *memory, size_t size, int rights,
              uint64_t *handle)
{
    (void)conn, (void)region, (void)rights;
    HOLDS(is_in_region(memory, size));
    *handle = 1;
    return 0;
}

int vbl_revoke(vbl_conn *conn, uint64_t handle)
{
    (void)conn;
    revoking = handle;
    return handle ? 0 : -EBADF;
}

int vbl_listen(vbl_loop *loop, const char *address, const struct vbl_options *options,
               vbl_listener **listener)
{
    (void)loop, (void)options;
    HOLDS(!listeners++ && !strcmp(address, "rdma-xrc://[::]:0"));
    *listener = (void *)&listeners;
    return 0;
}

void vbl_listener_close(vbl_listener *listener)
{
    listeners -= listener != NULL;
}

int vbl_listener_info(const vbl_listener *listener, struct vbl_listener_info *info)
{
    (void)listener;
    info->address = "[::]:7471";
    info->why_not_rdma = "";
    return 0;
}

int vbl_parse_address(const char *text, int port, struct vbl_address_info *info)
{
    (void)port;
    snprintf(info->endpoint, sizeof info->endpoint, "%s", text);
    return 0;
}

int vbl_conn_info(const vbl_conn *conn, struct vbl_conn_info *info)
{
    (void)conn;
    info->path = VBL_RDMA;
    return 0;
}

void vbl_abort(vbl_conn *conn)
{
    (void)conn;
    aborted = true;
}

void vbl_close(vbl_conn *conn)
{
    (void)conn;
}

const char *vbl_last_error(void)
{
    return "";
}

int vbl_fail(int error, const char *format, ...)
{
    (void)format;
    return error;
}

/* Two bytes reach every power of two. */
static uint32_t take_number(struct vbl_span *input)
{
    uint32_t digits = take_byte(input);
    return digits << take_byte(input) % 25;
}

static void play(struct client *client, struct vbl_span *input)
{
    static uint8_t message[MOST_ROOM + KIB];
    struct vbl_event event = {.type = VBL_MESSAGE, .data = message};
    struct order order;
    switch (take_byte(input) % 6) {
    case 0:
        order = (struct order){.verb = take_byte(input)};
        if (order.verb == PREPARE) {
            order.round.way = take_byte(input);
            order.round.to_client = take_byte(input);
            order.round.offset = take_number(input);
            order.round.count = take_number(input);
            order.round.size = take_number(input);
            order.round.growth = take_number(input);
        }
        order_swap(&order);
        event = (struct vbl_event){.type = VBL_MESSAGE, .data = &order, .size = sizeof order};
        break;
    case 1:
        event.size = take_number(input) % sizeof message;
        break;
    case 2:
        event.type = VBL_LARGE;
        event.size = expected_size = take_number(input);
        break;
    case 3:
        event.type = lent ? VBL_SENT : VBL_NONE;
        lent -= lent > 0;
        break;
    case 4:
        event.type = VBL_WRITABLE;
        room_in_queue = take_byte(input);
        break;
    default:
        event.type = revoking ? VBL_REVOKED : VBL_NONE;
        revoking = false;
    }
    responder_serve(client, &event);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vbl_span input = {data, VBL_MIN(size, 200)};
    struct responder responder;
    lent = revoking = aborted = 0;
    room_in_queue = 100;
    responder_open(&responder, NULL, NULL, NULL);
    struct client *client = responder_admit(&responder, NULL);
    while (input.size)
        play(client, &input);
    responder_serve(client, &(struct vbl_event){.type = VBL_CLOSED});
    HOLDS(!allocated && !listeners && vbl_list_empty(&responder.clients));
    return 0;
}
