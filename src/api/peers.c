#include "api/peers.h"

#include <stdlib.h>

#include "common/sized.h"
#include "listen/listener.h"

_Static_assert(sizeof(struct vbl_options) == offsetof(struct vbl_options, owner) + sizeof(void *),
               "vbl_options has grown: if by a pointer, copy it in strings_of");

/* vbl_peers_connection replaces the other pointers. */
struct strings {
    const char **at[5];
};

static struct strings strings_of(struct vbl_options *options)
{
    return (struct strings){{&options->node, &options->source, &options->users, &options->networks,
                             &options->rdma_device}};
}

static void free_table(vbl_peers *table)
{
    struct strings strings = strings_of(&table->connection);
    for (size_t i = 0; i < VBL_COUNT(strings.at); i++)
        free((void *)*strings.at[i]);
    vbl_keyring_close(table->keyring);
    free(table);
}

/* Checks the options, and fills in what follows from them. */
static int configure(vbl_peers *table, const char *key_file)
{
    struct vbl_peers_options *o = &table->options;
    VBL_WIPED struct vbl_settings settings;
    int code = key_file ? vbl_keyring_open(&table->keyring, key_file) : 0;
    if (table->keyring)
        table->connection.keyring = table->keyring;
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
    vbl_peers table = {.loop = loop};
    if (vbl_sized_in(&table.options, sizeof table.options, options) ||
        vbl_sized_in(&table.connection, sizeof table.connection, table.options.connection))
        return -EINVAL;
    /* With a keyring as well, the file stays in the options, which are then refused. */
    const char *key_file = table.connection.keyring ? NULL : table.connection.key_file;
    if (key_file)
        table.connection.key_file = NULL;

    vbl_peers *made = malloc(sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    *made = table;
    int code = 0;
    struct strings strings = strings_of(&made->connection);
    for (size_t i = 0; i < VBL_COUNT(strings.at); i++)
        if (*strings.at[i] && !(*strings.at[i] = strdup(*strings.at[i])))
            code = VBL_NO_MEMORY();
    if (code || (code = configure(made, key_file))) {
        free_table(made);
        return code;
    }
    vbl_list_init(&made->peers);
    vbl_list_add(&loop->peer_tables, &made->node);
    *peers = made;
    return 0;
}

void vbl_peers_close(vbl_peers *peers)
{
    if (!peers)
        return;
    VBL_EACH (peer, vbl_peer, &peers->peers, node)
        vbl_peer_remove(peer);
    VBL_EACH (listener, vbl_listener, &peers->loop->listeners, node) {
        if (listener->filter.context != peers)
            continue;
        listener->filter = (struct vbl_event_filter){0};
        vbl_listener_close(listener);
    }
    vbl_list_remove(&peers->node);
    free_table(peers);
}

int vbl_peers_listen(vbl_peers *peers, const char *address, vbl_listener **listener)
{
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

int vbl_peer_add(vbl_peers *peers, const char *id, void *user, vbl_peer **peer)
{
    if (!id || !*id || strlen(id) > VBL_NODE_MAX || !strcmp(id, peers->connection.node))
        return VBL_FAIL(-EINVAL, "a peer's id has 1 to %d bytes, and is not our own", VBL_NODE_MAX);
    if (vbl_peer_find(peers, id))
        return VBL_FAIL(-EEXIST, "the peer '%s' is in the table already", id);
    vbl_peer *made = malloc(sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    *made = (vbl_peer){.table = peers, .user = user};
    vbl_print(made->id, sizeof made->id, "%s", id);
    vbl_peer_init(made);
    vbl_list_add(&peers->peers, &made->node);
    if (peer)
        *peer = made;
    return 0;
}

static void free_addresses(char **addresses, size_t count)
{
    while (count)
        free(addresses[--count]);
}

void vbl_peer_remove(vbl_peer *peer)
{
    if (!peer)
        return;
    vbl_peer_stop(peer);
    free_addresses(peer->addresses, peer->count);
    vbl_list_remove(&peer->node);
    free(peer);
}

static int check_address(const vbl_peer *peer, const char *address)
{
    struct vbl_options options = vbl_peers_connection(peer->table, address, peer->id);
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    struct vbl_saved_error saved;
    vbl_save_error(&saved);
    int code = vbl_read_arguments(address, &options, &parsed, &settings, &(struct vbl_span){0});
    /* A forbidden path is passed over like any that fails. */
    if (code != -EPERM)
        return code;
    vbl_restore_error(&saved);
    return 0;
}

int vbl_peer_set_addresses(vbl_peer *peer, const char *const *addresses, size_t count)
{
    char *copies[VBL_PEER_ADDRESSES];
    if (count > VBL_PEER_ADDRESSES)
        return VBL_FAIL(-EINVAL, "a peer has at most %d addresses", VBL_PEER_ADDRESSES);
    for (size_t i = 0; i < count; i++) {
        int code = check_address(peer, addresses[i]);
        if (code || !(copies[i] = strdup(addresses[i]))) {
            free_addresses(copies, i);
            return code ? code : VBL_NO_MEMORY();
        }
    }
    bool same = count == peer->count;
    for (size_t i = 0; i < count && same; i++)
        same = !strcmp(copies[i], peer->addresses[i]);
    free_addresses(peer->addresses, peer->count);
    vbl_copy(peer->addresses, copies, count * sizeof *copies);
    peer->count = count;
    if (!same)
        vbl_peer_start_over(peer);
    return 0;
}
