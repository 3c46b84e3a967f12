/* The options in force: the caller's, overridden by the environment, completed by the defaults, and
 * all checked. */
#pragma once

#include "proto/key.h"
#include "transport/transport.h"

/* The defaults and limits that depend on the framing. */
struct vbl_option_rules {
    bool has_hello; /* Without one there is no key, node id, VBL_LARGE or resuming. */
    int rdma_retries, rdma_read_depth, min_recv_depth;
    int rdma_send_depth, rdma_recv_depth; /* With 0, the path chooses. */
    size_t max_message;                   /* If it is 0, the default is rdma_recv_size. */
};

struct vbl_settings {
    struct vbl_options options; /* VBL_OFF has become 0, and text and data have become NULL. */
    const struct vbl_transport *transport; /* It is NULL for HOST:PORT. */
    enum vbl_framing_id framing;
    const struct vbl_option_rules *rules;
    char node[VBL_NODE_MAX + 1], peer_node[VBL_NODE_MAX + 1];
    union vbl_ip source;
    unsigned program_paths; /* The environment and the address may have taken some of these away. */
    char device[64];
    struct vbl_networks networks;
    struct vbl_users users;
    struct vbl_key key;   /* It had this one, or dialled with it, when it was made. */
    vbl_keyring *keyring; /* It may be NULL. Only a copy counts as its user. */
};

static inline void vbl_settings_wipe(struct vbl_settings *settings)
{
    explicit_bzero(&settings->key, sizeof settings->key);
}

/* Marks a local variable, so that no key stays behind on the stack. */
#define VBL_WIPED __attribute__((cleanup(vbl_settings_wipe)))

/* These fail as public calls do. `data` may be NULL, and otherwise gets the caller's dial data. */
int vbl_settings_read(struct vbl_settings *settings, const struct vbl_options *given,
                      const struct vbl_address *address, const struct vbl_option_rules *rules,
                      struct vbl_span *data);
int vbl_loop_settings_read(struct vbl_loop_options *options, const struct vbl_loop_options *given,
                           enum vbl_log_level *shown);
int vbl_check_data(const struct vbl_settings *settings, enum vbl_data_use use, const void *data,
                   size_t size);
int vbl_key_read(const char *file, struct vbl_key *key, struct vbl_error *error);

/* keyring.c. The first returns its argument, which may be NULL, and takes a vbl_keyring_close. */
vbl_keyring *vbl_keyring_share(vbl_keyring *keyring);
/* Opens one for a file that has been read already. It fails as a public call does. */
int vbl_keyring_of(const char *file, const struct vbl_key *key, vbl_keyring **keyring);
/* These give the key to dial with, and those to accept. */
void vbl_keyring_read(vbl_keyring *keyring, struct vbl_key *key);
void vbl_keyring_keys(vbl_keyring *keyring, struct vbl_keys *keys);
int vbl_keyring_refresh(vbl_keyring *keyring, struct vbl_error *error);

static inline void vbl_settings_copy(struct vbl_settings *to, const struct vbl_settings *from)
{
    *to = *from;
    vbl_keyring_share(to->keyring);
}

static inline void vbl_settings_drop_copy(struct vbl_settings *settings)
{
    vbl_keyring_close(settings->keyring);
    vbl_settings_wipe(settings);
}

/* Gives the keyring's keys as they are now, if that is asked for and there is one. */
static inline void vbl_settings_keys(const struct vbl_settings *settings, bool newest,
                                     struct vbl_keys *keys)
{
    keys->count = settings->key.size > 0;
    *keys->at = settings->key;
    if (newest && settings->keyring)
        vbl_keyring_keys(settings->keyring, keys);
}

/* Says why the settings rule a kind of path out. */
const char *vbl_settings_why_not(const struct vbl_settings *settings, enum vbl_path_kind path);
/* Returns the part of an endpoint that follows from the settings. It points into them. */
struct vbl_endpoint vbl_settings_endpoint(const struct vbl_settings *settings);

static inline bool vbl_settings_allow(const struct vbl_settings *settings,
                                      const struct vbl_transport *transport)
{
    return (settings->options.paths & transport->kind) &&
           (settings->transport ? settings->transport == transport : transport->automatic);
}

/* Returns whether this end wants a keyed link over this path to be encrypted. */
static inline bool vbl_settings_encrypt(const struct vbl_settings *settings,
                                        const struct vbl_path *path)
{
    bool local = vbl_transport_of(path->info.kind)->same_host;
    return settings->options.encrypt ||
           !(local ? path->same_user : settings->options.trust_network);
}
