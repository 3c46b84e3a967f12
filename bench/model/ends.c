/* The two ends of each workload. Those on one card use only what 0.1.0 has, and large_depth if it
 * is there. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

#include "model.h"

#define ADDRESS "rdma://192.0.2.1:7471"
#define EVENTS 64

#pragma weak vbl_remote_readv
#pragma weak vbl_remote_writev

struct end {
    _Alignas(64) struct workload workload;
    bool is_client;
    vbl_loop *loop;
    vbl_conn *conn;
    uint8_t *memory;
    size_t memory_size;
    vbl_region *region;
    uint8_t *expected; /* If the card moves bodies, messages are compared with this. */
    bool may_start;
    uint64_t handle;
    struct vbl_range *ranges;
    size_t range_count;
    uint64_t started, finished, most_under_way;
};

static int must(int code)
{
    if (code < 0)
        give_up("%s", vbl_last_error());
    return code;
}

static bool is_one_sided(const struct end *end)
{
    return end->workload.way == READS || end->workload.way == WRITES;
}

static struct end *open_end(const struct workload *workload, bool is_client, size_t buffers)
{
    static struct end ends[2];
    struct end *end = &ends[is_client];
    size_t size = buffers * workload->size > WORKING_SET ? buffers * workload->size : WORKING_SET;
    *end = (struct end){*workload, is_client, .memory = make_memory(size), .memory_size = size};
    must(vbl_loop_open(&end->loop, NULL));
    int rights = is_one_sided(end) && !is_client ? VBL_REMOTE_READ | VBL_REMOTE_WRITE : 0;
    if (workload->way == REGIONS || is_one_sided(end) || (workload->way == BORROWED && is_client))
        must(vbl_region_open(end->loop, end->memory, size, rights | VBL_LOCAL_WRITE, &end->region));
    if (card.moves_bodies)
        end->expected = make_memory(size);
    return end;
}

struct end *open_server(const struct workload *workload)
{
    bool large = workload->way == REGIONS;
    /* One more buffer holds the message that is being handed over. */
    struct end *end = open_end(workload, false, large ? workload->large_depth + 1 : 1);
    struct vbl_options options = VBL_INIT(options, .large = large ? 64 * KIB : 0,
                                          .large_depth = large ? workload->large_depth : 0);
    vbl_listener *listener;
    int code = vbl_listen(end->loop, card.count > 1 ? "rdma://0.0.0.0:7471" : ADDRESS, &options,
                          &listener);
    if (code == -EINVAL && strstr(vbl_last_error(), "too old")) {
        options.large_depth = 0;
        code = vbl_listen(end->loop, ADDRESS, &options, &listener);
    }
    must(code);
    return end;
}

struct end *open_client(const struct workload *workload)
{
    struct end *end = open_end(workload, true, 1);
    struct vbl_options options = VBL_INIT(options, .rails = card.count > 1 ? card.count : 0);
    must(vbl_dial(end->loop, ADDRESS, &options, &end->conn));
    return end;
}

uint64_t most_under_way(const struct end *server)
{
    return server->most_under_way;
}

/* ---- Starting ---- */

static void send_one(struct end *end)
{
    size_t size = end->workload.size;
    bool pings = end->workload.way == PING_PONG;
    int code = vbl_send(end->conn, end->memory + (pings ? 0 : place_of(end->started, size)), size,
                        end->region ? VBL_BORROW : 0);
    end->may_start = !code && !pings;
    if (code != -EAGAIN || pings)
        end->started += !must(code);
}

/* The ranges go round the memory backwards, so that no two are merged. */
static void start_batch(struct end *end)
{
    size_t size = end->workload.size, count = end->range_count = end->workload.batch_size / size;
    if (!end->ranges) {
        end->ranges = (struct vbl_range *)make_memory(count * sizeof *end->ranges);
        for (size_t i = 0, place; i < count; i++) {
            place = place_of(count - i, size);
            end->ranges[i] =
                (struct vbl_range){end->region, end->memory + place, size, end->handle, place};
        }
    }
    must((end->workload.way == READS ? vbl_remote_readv : vbl_remote_writev)(end->conn, end->ranges,
                                                                             count, NULL));
    end->may_start = false;
}

static void transfer_one(struct end *end)
{
    size_t size = end->workload.size, place = place_of(end->started, size);
    struct vbl_transfer transfer = {end->region, end->memory + place, size, end->handle,
                                    .remote = place};
    must((end->workload.way == READS ? vbl_remote_read : vbl_remote_write)(end->conn, &transfer));
    end->may_start = ++end->started - end->finished < transfers_at_once(size);
}

/* ---- Events ---- */

static void on_connected(struct end *end)
{
    struct vbl_conn_info info = VBL_INIT(info);
    must(vbl_conn_info(end->conn, &info));
    if (info.path != VBL_RDMA || strcmp(info.device, CARD_NAME) != 0)
        give_up("the path is not the card");
    end->may_start = end->is_client && !is_one_sided(end);
    if (end->is_client || !is_one_sided(end))
        return;
    must(vbl_grant(end->conn, end->region, end->memory, end->memory_size,
                   VBL_REMOTE_READ | VBL_REMOTE_WRITE, &end->handle));
    must(vbl_send(end->conn, &end->handle, sizeof end->handle, 0));
}

static uint8_t *buffer_for(const struct end *end, uint64_t number)
{
    return end->memory + number % (end->workload.large_depth + 1) * end->workload.size;
}

static void on_large(struct end *end)
{
    must(vbl_receive_into(end->conn, buffer_for(end, end->started++), 0));
    if (end->started - end->finished > end->most_under_way)
        end->most_under_way = end->started - end->finished;
}

static void on_message(struct end *end, const struct vbl_event *event)
{
    enum way way = end->workload.way;
    if (is_one_sided(end)) {
        memcpy(&end->handle, event->data, sizeof end->handle);
        end->may_start = true;
        return;
    }
    size_t place = way == PING_PONG ? 0 : place_of(end->finished, end->workload.size);
    if (event->size != end->workload.size ||
        (way == REGIONS && event->data != buffer_for(end, end->finished)) ||
        (end->expected && memcmp(event->data, end->expected + place, event->size) != 0))
        give_up("a message differs from what was sent, or is not in its buffer");
    end->finished++;
    end->may_start = way == PING_PONG;
    if (!end->is_client)
        add_to(&arrived, way == PING_PONG ? 2 : 1);
}

static void on_event(struct end *end, const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    switch (event->status ? VBL_CLOSED : event->type) {
    case VBL_REQUEST:
        must(vbl_accept(end->conn = event->conn, NULL, 0));
        break;
    case VBL_CONNECTED:
        on_connected(end);
        break;
    case VBL_LARGE:
        on_large(end);
        break;
    case VBL_MESSAGE:
        on_message(end, event);
        break;
    case VBL_DONE:
        end->finished++;
        end->may_start = true;
        if (!end->ranges)
            add_to(&arrived, 1);
        else if (!must(vbl_conn_info(event->conn, &info)) && info.rail_count == (size_t)card.count)
            add_to(&arrived, end->range_count);
        break;
    case VBL_WRITABLE:
        end->may_start = true;
        break;
    case VBL_SENT: /* The bytes never change, so a buffer may be lent again at any time. */
        break;
    default:
        must(vbl_conn_info(event->conn, &info));
        give_up("the connection left the card: %s",
                event->type == VBL_RESUMING ? (const char *)event->data : info.error);
    }
}

int take_turn(struct end *end, int timeout_ms)
{
    while (end->may_start)
        (end->workload.batch_size ? start_batch : is_one_sided(end) ? transfer_one : send_one)(end);
    struct vbl_event events[EVENTS];
    int count = must(vbl_wait(end->loop, events, EVENTS, timeout_ms));
    for (int i = 0; i < count; i++)
        on_event(end, &events[i]);
    return count;
}
