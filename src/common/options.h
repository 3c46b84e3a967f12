/* Options for something that dials again later, when the caller's memory may be gone. */
#pragma once

#include <stdlib.h>

#include "common/sized.h"

_Static_assert(sizeof(struct vbl_options) ==
                   (offsetof(struct vbl_options, restartable) / sizeof(size_t) + 1) *
                       sizeof(size_t),
               "vbl_options has grown: if by a pointer, copy it in vbl_options_keep");

/* It has what a copy of the options points to. Zeroed, it has nothing. */
struct vbl_kept_options {
    char *bytes;
    size_t size;
    vbl_keyring *keyring;
};

/* Points the options at copies. With `keyring`, a key file becomes one: it may be a pipe, or out of
 * reach by the next dial. Beside a keyring it stays, for the dial to refuse. */
static inline int vbl_options_keep(struct vbl_kept_options *kept, struct vbl_options *options,
                                   bool keyring)
{
    if (keyring && options->key_file && !options->keyring) {
        int code = vbl_keyring_open(&kept->keyring, options->key_file);
        if (code)
            return code;
        options->key_file = NULL;
        options->keyring = kept->keyring;
    }
    const char **texts[] = {
        &options->node,        &options->peer_node, &options->source, &options->key_file,
        &options->rdma_device, &options->networks,  &options->users,  NULL};
    /* Longer data is left for the dial to refuse, which does not read it. */
    size_t data_size = options->data && options->data_size <= VBL_DATA_MAX ? options->data_size : 0;
    size_t size = data_size + 1;
    for (const char ***text = texts; *text; text++)
        size += **text ? strlen(**text) + 1 : 0;
    char *to = kept->bytes = malloc(size);
    if (!to)
        return vbl_fail(-ENOMEM, "out of memory");
    kept->size = size;
    if (options->data)
        options->data = memcpy(to, options->data, data_size);
    to += data_size;
    for (const char ***text = texts; *text; text++) {
        size = **text ? strlen(**text) + 1 : 0;
        **text = size ? memcpy(to, **text, size) : NULL;
        to += size;
    }
    return 0;
}

static inline void vbl_options_let_go(struct vbl_kept_options *kept)
{
    vbl_keyring_close(kept->keyring);
    if (kept->bytes)
        explicit_bzero(kept->bytes, kept->size); /* The hello's data may be a token. */
    free(kept->bytes);
}

/* Gives a limit its default, and checks it. */
static inline int vbl_option_size(const char *name, size_t *value, size_t usual, size_t least,
                                  size_t most)
{
    *value = *value ? *value : usual;
    if (*value < least || *value > most)
        return vbl_fail(-EINVAL, "%s must be from %zu to %zu bytes", name, least, most);
    return 0;
}

static inline int vbl_option_count(const char *name, int *value, int usual, int most)
{
    *value = *value ? *value : usual;
    if (*value < 1 || *value > most)
        return vbl_fail(-EINVAL, "%s must be a number from 1 to %d", name, most);
    return 0;
}
