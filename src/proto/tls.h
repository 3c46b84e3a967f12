/* TLS 1.3 with an external pre-shared key, from OpenSSL, over buffers. */
#pragma once

#include "base/block.h"
#include "proto/key.h"
#include "proto/proof.h"

#define VBL_TLS_RECORD (16 * VBL_KIB) /* of plaintext */

struct vbl_tls {
    struct ssl_st *ssl;
    struct vbl_span in;    /* the peer's bytes; no more is taken than a record needs */
    struct vbl_block *out; /* ours to send, or NULL */
    struct vbl_blocks *cache;
    struct vbl_key key;
    bool done;        /* with the handshake */
    bool encrypt;     /* wanted by us, and once done, by either end */
    uint8_t start[2]; /* of what the peer sent */
    size_t start_size;
    unsigned records;
};

/* Fails if OpenSSL cannot be set up. The first call is slow. */
int vbl_tls_prepare(struct vbl_error *error);

struct vbl_tls *vbl_tls_open(const struct vbl_key *key, bool encrypt, bool dialler,
                             struct vbl_blocks *cache);
void vbl_tls_close(struct vbl_tls *tls);

/* Goes on with the handshake, and fills `bond` when it is done. Returns 0, -ENOKEY if the peer
 * speaks verbline in the clear, -EKEYREJECTED, -EPROTO or -ENOMEM. */
int vbl_tls_handshake(struct vbl_tls *tls, uint8_t exporter[VBL_SECRET_SIZE]);

/* Whether `out` takes another record. */
bool vbl_tls_has_room(const struct vbl_tls *tls);
/* Adds one record to `out`. Fails with -ENOMEM. */
int vbl_tls_seal(struct vbl_tls *tls, const void *data, size_t size);
/* So many bytes of `out` have been sent. */
void vbl_tls_sent(struct vbl_tls *tls, size_t size);
/* Appends what `in` holds to the block. Fails with -EBADMSG, or with -ECONNABORTED if it was the
 * peer that found a fault. */
int vbl_tls_unseal(struct vbl_tls *tls, struct vbl_block *block);

enum { VBL_TLS_ALERT = 21, VBL_TLS_HANDSHAKE = 22 };

static inline bool vbl_is_tls(const uint8_t start[2])
{
    return (start[0] == VBL_TLS_ALERT || start[0] == VBL_TLS_HANDSHAKE) && start[1] == 3;
}
