/* This module has the pre-shared key, and the proofs that paths give. */
#pragma once

#include <verbline/verbline.h>

#include "base/error.h"

#define VBL_KEY_MIN 32
#define VBL_KEY_MAX 64
#define VBL_SECRET_SIZE 32
#define VBL_NONCE_SIZE 16
#define VBL_PROOF_SIZE 32

struct vbl_key {
    size_t size; /* It is 0 if there is no key. */
    uint8_t bytes[VBL_KEY_MAX];
};

struct vbl_keys {
    size_t count; /* It is 0 if there is no key. */
    struct vbl_key at[VBL_KEYS_MAX];
};

static inline void vbl_keys_wipe(struct vbl_keys *keys)
{
    explicit_bzero(keys, sizeof *keys);
}

/* Marks a local variable, so that no key stays behind on the stack. */
#define VBL_WIPED_KEYS __attribute__((cleanup(vbl_keys_wipe)))

/* Parses hexadecimal digits of either case, in UTF-8 or in UTF-16 with a byte-order mark, and
 * ignores white space. Fails with -EINVAL and a phrase to put after the file's name. */
int vbl_key_parse(struct vbl_span text, struct vbl_key *key, struct vbl_error *error);

/* A proof shows that a new path belongs to a connection. It is an HMAC-SHA-256 under the
 * connection's secret. Both ends add a nonce, so a proof is valid for one path only. */
struct vbl_challenge {
    uint8_t step; /* This is the type of the packet that carries the proof. */
    uint8_t dialler[VBL_NONCE_SIZE], listener[VBL_NONCE_SIZE];
    uint8_t exporter[VBL_SECRET_SIZE]; /* This is the TLS exporter secret, or zeros without TLS. */
};

/* Computes HMAC-SHA-256, and returns whether it could. */
bool vbl_hmac(const uint8_t key[VBL_SECRET_SIZE], const void *data, size_t size,
              uint8_t to[VBL_PROOF_SIZE]);

/* Makes OpenSSL's slow first call now, so that the first handshake does not pay for it. */
void vbl_proof_warm_up(void);

/* Writes the proof to `to` and returns it. The span is empty on failure. */
struct vbl_span vbl_prove(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                          unsigned step, uint8_t to[VBL_PROOF_SIZE]);
bool vbl_proof_verify(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                      unsigned step, struct vbl_span proof);
