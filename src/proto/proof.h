/* Proof that a new path belongs to a connection: HMAC-SHA-256 under the connection's secret. Both
 * ends add a nonce, so a proof is good for one path only. */
#pragma once

#include "base/util.h"

#define VBL_SECRET_SIZE 32
#define VBL_NONCE_SIZE 16
#define VBL_PROOF_SIZE 32

struct vbl_challenge {
    uint8_t step; /* the type of the packet that carries the proof */
    uint8_t dialler[VBL_NONCE_SIZE], listener[VBL_NONCE_SIZE];
    uint8_t exporter[VBL_SECRET_SIZE]; /* from the path's TLS session; zeros without one */
};

/* Computes HMAC-SHA-256, and returns whether it could. */
bool vbl_hmac(const uint8_t key[VBL_SECRET_SIZE], const void *data, size_t size,
              uint8_t to[VBL_PROOF_SIZE]);

/* Takes OpenSSL's slow first call out of the first handshake. */
void vbl_proof_warm_up(void);

/* Returns it in `to`; the span is empty if it could not be made. */
struct vbl_span vbl_prove(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                          unsigned step, uint8_t to[VBL_PROOF_SIZE]);
bool vbl_proof_verify(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                      unsigned step, struct vbl_span proof);
