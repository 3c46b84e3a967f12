/* Opening and closing a loop. */
#include "conn/table.h"

#include <stdlib.h>

#include "api/peers.h"
#include "base/mail.h"
#include "common/sized.h"
#include "conn/conn.h"
#include "listen/listener.h"

const char *vbl_version(void)
{
    return VBL_VERSION;
}

static void tidy(struct vbl_task *task)
{
    struct vbl_hub *hub = CONTAINER_OF(task, struct vbl_hub, tidy);
    vbl_block_put_all(&hub->loop.blocks, &hub->texts);
}

const void *vbl_hub_lend(struct vbl_hub *hub, const void *data, size_t size)
{
    struct vbl_block *block = vbl_block_copy((struct vbl_span){data, size});
    if (!block)
        return NULL;
    block->next = hub->texts;
    hub->texts = block;
    hub->tidy.run = tidy;
    vbl_defer(&hub->loop, &hub->tidy);
    return block->bytes;
}

int vbl_loop_open(vbl_loop **loop, const struct vbl_loop_options *options)
{
    struct vbl_loop_options settings;
    enum vbl_log_level shown_level;
    if (vbl_loop_settings_read(&settings, options) || vbl_shown_level_read(&shown_level))
        return -EINVAL;
    struct vbl_hub *hub = calloc(1, sizeof *hub);
    if (!hub)
        return VBL_NO_MEMORY();
    struct vbl_list *lists[] = {&hub->conns,         &hub->listeners,      &hub->leaving,
                                &hub->tables,        &hub->budget.holders, &hub->budget.paused,
                                &hub->budget.waiters};
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        vbl_list_init(lists[i]);
    for (size_t i = 0; i < VBL_ID_BUCKETS; i++)
        vbl_list_init(&hub->by_id[i]);
    hub->loop.shown_level = shown_level;
    hub->host = vbl_host_id();
    int code = vbl_loop_init(&hub->loop, &settings);
    if (code) {
        vbl_loop_destroy(&hub->loop);
        return code;
    }
    vbl_mailbox_open(&hub->loop);
    *loop = &hub->loop;
    return 0;
}

void vbl_loop_close(vbl_loop *loop)
{
    if (!loop || loop->fork_depth != vbl_fork_depth || loop->posts.running)
        return;
    struct vbl_hub *hub = vbl_hub_of(loop);
    vbl_mailbox_close(loop);
    vbl_posts_run(&loop->posts.task);
    vbl_close_watches(loop);
    VBL_EACH (conn, vbl_conn, &hub->conns, node) {
        if (!conn->released)
            vbl_abort(conn);
    }
    VBL_EACH (table, vbl_peers, &hub->tables, node)
        vbl_peers_close(table);
    VBL_EACH (listener, vbl_listener, &hub->listeners, node)
        vbl_listener_close(listener);

    /* Everything left ends by itself, with a deadline, and not always with an event. */
    struct vbl_event events[64];
    for (int timeout_ms = 0; !vbl_list_empty(&hub->conns) || !vbl_list_empty(&hub->leaving);)
        timeout_ms = vbl_wait(loop, events, (int)VBL_COUNT(events), timeout_ms)
                         ? 0
                         : VBL_MIN(timeout_ms + 2, 250);
    /* Those that other loops' connections still count on. */
    VBL_EACH (listener, vbl_listener, &hub->listeners, node)
        vbl_listener_free(listener);
    VBL_EACH (region, vbl_region, &loop->regions, node)
        vbl_region_close(region);
    tidy(&hub->tidy);
    vbl_loop_destroy(loop);
}

int vbl_loop_counters(const vbl_loop *loop, struct vbl_counters *counters)
{
    const struct vbl_hub *hub = (const struct vbl_hub *)loop;
    struct vbl_counters sum = loop->counters;
    VBL_EACH (conn, vbl_conn, &hub->conns, node) {
        vbl_conn_add_traffic(conn, &sum);
        sum.connections++;
    }
    return vbl_sized_out(counters, &sum, sizeof sum);
}
