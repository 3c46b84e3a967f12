/* Opening and closing a loop. */
#include <stdlib.h>

#include "api/peers.h"
#include "common/sized.h"
#include "listen/listener.h"

const char *vbl_version(void)
{
    return VBL_VERSION;
}

int vbl_loop_open(vbl_loop **loop, const struct vbl_loop_options *options)
{
    struct vbl_loop_options settings;
    enum vbl_log_level stderr_level;
    if (vbl_loop_settings_read(&settings, options, &stderr_level))
        return -EINVAL;
    struct vbl_conn_loop *shared = calloc(1, sizeof *shared);
    if (!shared)
        return VBL_NO_MEMORY();
    vbl_list_init(&shared->conns);
    vbl_list_init(&shared->reassembly.holders);
    vbl_list_init(&shared->reassembly.paused);
    vbl_list_init(&shared->reassembly.waiters);
    for (size_t i = 0; i < VBL_ID_BUCKETS; i++)
        vbl_list_init(&shared->by_id[i]);
    shared->loop.stderr_level = stderr_level;
    shared->host_id = vbl_host_id();
    int code = vbl_loop_init(&shared->loop, &settings);
    if (code) {
        vbl_loop_destroy(&shared->loop);
        return code;
    }
    vbl_mailbox_open(&shared->loop);
    if (settings.flags & VBL_HELPER) {
        vbl_proof_warm_up(); /* OpenSSL's exit handler has to run after the helper's. */
        if ((code = vbl_helper_start(&shared->loop))) {
            vbl_loop_close(&shared->loop);
            return code;
        }
    }
    *loop = &shared->loop;
    return 0;
}

void vbl_loop_close(vbl_loop *loop)
{
    if (!loop || loop->fork_depth != vbl_fork_depth || loop->posts.running)
        return;
    struct vbl_conn_loop *shared = vbl_conn_loop_of(loop);
    vbl_helper_stop(loop);
    vbl_mailbox_close(loop);
    loop->batch.count = 0; /* The program's array may be gone. */
    vbl_posts_run(&loop->posts.task);
    vbl_close_watches(loop);
    VBL_EACH (conn, vbl_conn, &shared->conns, node)
        if (!conn->status.disowned)
            vbl_abort(conn);
    VBL_EACH (peers, vbl_peers, &loop->peer_tables, node)
        vbl_peers_close(peers);
    VBL_EACH (listener, vbl_listener, &loop->listeners, node)
        vbl_listener_close(listener);

    /* Everything left ends by itself, with a deadline, and not always with an event. */
    struct vbl_event events[64];
    for (int timeout_ms = 0; !vbl_list_empty(&shared->conns) || !vbl_list_empty(&loop->draining);) {
        timeout_ms = vbl_wait(loop, events, (int)VBL_COUNT(events), timeout_ms)
                         ? 0
                         : VBL_MIN(timeout_ms + 2, 250);
        if (timeout_ms)
            VBL_EACH (conn, vbl_conn, &shared->conns, node)
                vbl_links_write_off_loans(conn);
    }
    /* These are those that other loops' connections still count on. */
    VBL_EACH (listener, vbl_listener, &loop->listeners, node)
        vbl_listener_free(listener);
    vbl_regions_close(loop);
    vbl_loop_destroy(loop);
}

int vbl_loop_counters(const vbl_loop *loop, struct vbl_counters *counters)
{
    VBL_ENTER(loop);
    struct vbl_counters sum = loop->counters;
    VBL_EACH (conn, vbl_conn, &vbl_conn_loop_of(loop)->conns, node) {
        vbl_conn_add_traffic(conn, &sum);
        sum.connections++;
    }
    return vbl_sized_out(counters, &sum, sizeof sum);
}
