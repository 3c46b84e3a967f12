/* Options as they hold: the caller's, then the environment's, then the defaults, all checked. */
#pragma once

#include "base/network.h"
#include "path/path.h"
#include "proto/key.h"

/* In `options`, VBL_OFF has become 0 and the pointers to text and data are NULL. */
struct vbl_settings {
    struct vbl_options options;
    char node[VBL_NODE_MAX + 1], peer_node[VBL_NODE_MAX + 1];
    union vbl_ip source;
    unsigned program_paths; /* before the environment and the address took any away */
    enum vbl_path_kind scheme;
    bool raw, oob, xrc;
    char device[64];
    struct vbl_networks networks;
    struct vbl_users users;
    struct vbl_key key;
};

static inline void vbl_settings_wipe(struct vbl_settings *settings)
{
    explicit_bzero(&settings->key, sizeof settings->key);
}

/* For a local variable, so that no key stays behind on the stack. */
#define VBL_WIPED __attribute__((cleanup(vbl_settings_wipe)))

/* These fail as public calls do. `data` may be NULL; else it gets the caller's dial data. */
int vbl_settings_read(struct vbl_settings *settings, const struct vbl_options *given,
                      const struct vbl_address *address, struct vbl_span *data);
int vbl_loop_settings_read(struct vbl_loop_options *options, const struct vbl_loop_options *given);
int vbl_shown_level_read(enum vbl_log_level *level);

/* Why the settings rule a path out. */
const char *vbl_settings_why_not(const struct vbl_settings *settings, enum vbl_path_kind path);

/* Whether this end wants a keyed link over this path to be encrypted. */
static inline bool vbl_settings_encrypt(const struct vbl_settings *settings,
                                        const struct vbl_path *path)
{
    bool trusted = path->info.kind == VBL_SHM ? path->same_user : settings->options.trust_network;
    return settings->options.encrypt || !trusted;
}

int vbl_key_read(const char *file, struct vbl_key *key);
void vbl_keyring_read(vbl_keyring *keyring, struct vbl_key *key);
/* Whether the data fits the packet that carries it: VBL_PACKET_HELLO, WELCOME or BYE. */
int vbl_check_data(const struct vbl_settings *settings, unsigned type, const void *data,
                   size_t size);

/* The part of an endpoint that the settings tell. It points into them. */
struct vbl_endpoint vbl_settings_endpoint(const struct vbl_settings *settings);
