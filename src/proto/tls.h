/* This module runs OpenSSL's TLS 1.3 with an external pre-shared key, over memory buffers. */
#pragma once

#include "base/block.h"
#include "proto/key.h"

#define VBL_TLS_RECORD (16 * VBL_KIB) /* A record holds at most this much plaintext. */

struct vbl_tls {
    struct ssl_st *ssl;
    struct vbl_span in;    /* These are the peer's bytes. Only what a record needs is consumed. */
    struct vbl_block *out; /* These bytes wait to be sent. It may be NULL. */
    struct vbl_blocks *cache;
    struct vbl_keys keys; /* The first is in use. They are wiped when the handshake is done. */
    /* A listener with several keys keeps the peer's hello, to try each on it. */
    struct vbl_block *hello;
    struct vbl_span replay;
    bool done;        /* The handshake is complete. */
    bool encrypt;     /* We want encryption or, after the handshake, either end does. */
    uint8_t start[2]; /* These are the first bytes that the peer sent. */
    size_t start_size;
    unsigned records;
};

/* Fails if OpenSSL cannot be set up. The first call is slow. */
int vbl_tls_prepare(struct vbl_error *error);

struct vbl_tls *vbl_tls_open(const struct vbl_keys *keys, bool encrypt, bool dialler,
                             struct vbl_blocks *cache);
void vbl_tls_close(struct vbl_tls *tls);

/* A dialler that joins names its listener in the clear, as the server's name, so that a successor
 * can pass the socket on although the JOIN is hidden. The name is the tag in eight hexadecimal
 * digits, and then ".listener.verbline". The second finds that tag in a hello. */
void vbl_tls_name_listener(struct vbl_tls *tls, uint32_t tag);
bool vbl_tls_find_listener(struct vbl_span hello, uint32_t *tag);

/* Continues the handshake, and fills `exporter` when it is done. Returns 0, -ENOKEY if the peer
 * speaks verbline in the clear, -EKEYREJECTED, -EPROTO or -ENOMEM. */
int vbl_tls_handshake(struct vbl_tls *tls, uint8_t exporter[VBL_SECRET_SIZE]);

/* Returns whether `out` has room for another record. */
bool vbl_tls_has_room(const struct vbl_tls *tls);
/* Encrypts one record into `out`. Fails with -ENOMEM. */
int vbl_tls_seal(struct vbl_tls *tls, const void *data, size_t size);
/* Records that `size` bytes of `out` have been sent. */
void vbl_tls_sent(struct vbl_tls *tls, size_t size);
/* Decrypts `in` and appends it to the block. Fails with -EBADMSG, or with -ECONNABORTED if the peer
 * sent an alert. */
int vbl_tls_unseal(struct vbl_tls *tls, struct vbl_block *block);

enum { VBL_TLS_ALERT = 21, VBL_TLS_HANDSHAKE = 22 };

static inline bool vbl_is_tls(const uint8_t start[2])
{
    return (start[0] == VBL_TLS_ALERT || start[0] == VBL_TLS_HANDSHAKE) && start[1] == 3;
}
