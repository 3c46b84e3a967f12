/* Opening and closing a loop. */
#include "conn/hub.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/sized.h"
#include "conn/conn.h"
#include "conn/listener.h"

const char *vbl_version(void)
{
    return VBL_VERSION;
}

int vbl_loop_open(vbl_loop **loop, const struct vbl_loop_options *options)
{
    struct vbl_loop_options settings;
    int code = vbl_loop_settings_read(&settings, options);
    if (code)
        return code;
    struct vbl_hub *hub = calloc(1, sizeof *hub);
    if (!hub)
        return VBL_NO_MEMORY();
    struct vbl_list *lists[] = {&hub->conns,         &hub->listeners, &hub->timers,
                                &hub->watches,       &hub->leaving,   &hub->budget.holders,
                                &hub->budget.waiters};
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        vbl_list_init(lists[i]);
    for (size_t i = 0; i < VBL_ID_BUCKETS; i++)
        vbl_list_init(&hub->by_id[i]);
    code = vbl_loop_init(&hub->loop, &settings);
    if (!code)
        code = vbl_random(&hub->id, sizeof hub->id, vbl_thread_error());
    if (code)
        vbl_loop_destroy(&hub->loop);
    else
        *loop = &hub->loop;
    return code;
}

void vbl_loop_close(vbl_loop *loop)
{
    if (!loop)
        return;
    struct vbl_hub *hub = vbl_hub_of(loop);
    vbl_hub_close_watches(hub);
    VBL_EACH (node, &hub->conns) {
        vbl_conn *conn = VBL_OWNER(node, vbl_conn, node);
        if (!conn->released)
            vbl_abort(conn);
    }
    VBL_EACH (node, &hub->listeners)
        vbl_listener_close(VBL_OWNER(node, vbl_listener, node));

    /* Everything left ends by itself, with a deadline, and not always with an event. */
    struct vbl_event events[64];
    for (int timeout_ms = 0; !vbl_list_empty(&hub->conns) || !vbl_list_empty(&hub->leaving);)
        timeout_ms = vbl_wait(loop, events, (int)VBL_COUNT(events), timeout_ms) ? 0 : 2;
    vbl_loop_destroy(loop);
}

int vbl_loop_counters(const vbl_loop *loop, struct vbl_counters *counters)
{
    const struct vbl_hub *hub = (const struct vbl_hub *)loop;
    struct vbl_counters sum = loop->counters;
    VBL_EACH (node, &hub->conns) {
        vbl_conn_add_traffic(VBL_OWNER(node, vbl_conn, node), &sum);
        sum.connections++;
    }
    return vbl_sized_out(counters, &sum, sizeof sum);
}
