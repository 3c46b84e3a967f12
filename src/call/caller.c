/* How long a server's clients and workers last. */
#include "call/server.h"

struct vbl_caller *vbl_caller_new(struct vbl_worker *worker, const vbl_conn *conn)
{
    const struct vbl_server_options *options = &worker->server->options;
    struct vbl_conn_info info = VBL_INIT(info, );
    struct vbl_caller *caller = calloc(1, sizeof *caller);
    if (!caller)
        return NULL;
    caller->worker = worker;
    caller->limit = (struct vbl_credit){(size_t)options->max_requests, options->max_bytes};
    caller->wire.buffer_flags = worker->server->settings.connection.lend ? VBL_LENDABLE : 0;
    vbl_list_init(&caller->unanswered);
    vbl_list_init(&caller->replies[0]);
    vbl_list_init(&caller->replies[1]);
    vbl_conn_info(conn, &info);
    vbl_print(caller->remote, sizeof caller->remote, "%s", info.remote);
    vbl_print(caller->peer_node, sizeof caller->peer_node, "%s", info.peer_node);
    worker->server->clients++;
    pthread_mutex_lock(&worker->lock);
    vbl_list_append(&worker->callers, &caller->node);
    pthread_mutex_unlock(&worker->lock);
    return caller;
}

void vbl_caller_put(struct vbl_caller *caller)
{
    struct vbl_worker *worker = caller->worker;
    if (caller->wire.conn || caller->used.requests)
        return;
    pthread_mutex_lock(&worker->lock);
    vbl_list_unlink(&caller->node);
    pthread_mutex_unlock(&worker->lock);
    free(caller);
    if (!--worker->server->clients && worker->server->must_drain)
        vbl_wake(worker->server->loop);
}

void vbl_worker_put(struct vbl_worker *worker)
{
    VBL_EACH (caller, struct vbl_caller, &worker->callers, node) {
        if (!caller->used.requests) {
            vbl_list_unlink(&caller->node);
            free(caller);
        }
    }
    bool is_used = worker->has_server || !vbl_list_empty(&worker->callers);
    pthread_mutex_unlock(&worker->lock);
    if (is_used)
        return;
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}
