#include "api/peers.h"

#include <stdlib.h>

#include "common/sized.h"
#include "listen/listener.h"

_Static_assert(sizeof(struct vbl_options) ==
                   (offsetof(struct vbl_options, restartable) + sizeof(size_t)) / sizeof(size_t) *
                       sizeof(size_t),
               "vbl_options has grown: if by a pointer, copy it in string_at");

/* Returns where a string is, or NULL after the last. vbl_peers_connection replaces the others. */
static const char **string_at(struct vbl_options *o, size_t index)
{
    const char **at[] = {&o->node, &o->source, &o->users, &o->networks, &o->rdma_device, NULL};
    return at[index];
}

/* Checks the options, and fills in what follows from them. */
static int configure(vbl_peers *table)
{
    struct vbl_peers_options *o = &table->options;
    VBL_WIPED struct vbl_settings settings;
    /* With a keyring as well, the file stays in the options, which are then refused. */
    const char *key_file = table->connection.keyring ? NULL : table->connection.key_file;
    int code = key_file ? vbl_keyring_open(&table->keyring, key_file) : 0;
    if (table->keyring) {
        table->connection.keyring = table->keyring;
        table->connection.key_file = NULL;
    }
    if (code || (code = vbl_settings_read(&settings, &table->connection, &(struct vbl_address){0},
                                          &vbl_native_framing.rules, NULL)))
        return code;
    if (!*settings.node)
        return VBL_FAIL(-EINVAL, "a peer table needs our own id: set connection->node");
    if (o->oldest_version > o->version || o->backoff_ms < VBL_OFF || o->max_backoff_ms < VBL_OFF)
        return VBL_FAIL(-EINVAL, "oldest_version is over version, or a back-off is negative");
    o->backoff_ms = o->backoff_ms ? VBL_MAX(o->backoff_ms, 1) : 100;
    o->max_backoff_ms = VBL_MAX(o->max_backoff_ms ? o->max_backoff_ms : 5000, o->backoff_ms);
    table->max_message = settings.options.max_message;
    table->send_queue = settings.options.send_queue;
    return 0;
}

int vbl_peers_open(vbl_loop *loop, const struct vbl_peers_options *options, vbl_peers **peers)
{
    VBL_ENTER(loop);
    vbl_peers table = {.loop = loop};
    if (vbl_sized_in(&table.options, sizeof table.options, options) ||
        vbl_sized_in(&table.connection, sizeof table.connection, table.options.connection))
        return -EINVAL;
    vbl_peers *made = malloc(sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    *made = table;
    int code = 0;
    const char **text;
    for (size_t i = 0; (text = string_at(&made->connection, i)); i++)
        if (*text && !(*text = strdup(*text)))
            code = VBL_NO_MEMORY();
    vbl_list_init(&made->peers);
    if (code || (code = configure(made))) {
        vbl_peers_close(made);
        return code;
    }
    vbl_list_add(&loop->peer_tables, &made->node);
    *peers = made;
    return 0;
}

void vbl_peers_close(vbl_peers *peers)
{
    if (!peers)
        return;
    VBL_ENTER(peers->loop);
    VBL_EACH (peer, vbl_peer, &peers->peers, node)
        vbl_peer_remove(peer);
    VBL_EACH (listener, vbl_listener, &peers->loop->listeners, node) {
        if (listener->filter.context != peers)
            continue;
        listener->filter = (struct vbl_event_filter){0};
        vbl_listener_close(listener);
    }
    vbl_list_remove(&peers->node);
    for (size_t i = 0; string_at(&peers->connection, i); i++)
        free((void *)*string_at(&peers->connection, i));
    vbl_keyring_close(peers->keyring);
    free(peers);
}

struct vbl_options vbl_peers_connection(const vbl_peers *table, const char *address, const char *id)
{
    struct vbl_options options = table->connection;
    struct vbl_address parsed;
    bool has_hello = vbl_address_parse(address, false, &parsed) ||
                     vbl_framing_of(parsed.framing)->rules.has_hello;
    options.peer_node = has_hello ? id : NULL;
    options.data = NULL;
    options.data_size = 0;
    return options;
}

int vbl_peers_listen(vbl_peers *peers, const char *address, vbl_listener **listener)
{
    VBL_ENTER(peers->loop);
    struct vbl_options options = vbl_peers_connection(peers, address, NULL);
    vbl_listener *made;
    int code = vbl_listen(peers->loop, address, &options, &made);
    if (code)
        return code;
    made->filter = (struct vbl_event_filter){vbl_peer_on_request, peers};
    if (listener)
        *listener = made;
    return 0;
}

vbl_peer *vbl_peer_find(const vbl_peers *peers, const char *id)
{
    VBL_EACH (peer, vbl_peer, &peers->peers, node)
        if (id && !strcmp(peer->id, id))
            return peer;
    return NULL;
}
