#include "proto/proof.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

bool vbl_hmac(const uint8_t key[VBL_SECRET_SIZE], const void *data, size_t size,
              uint8_t to[VBL_PROOF_SIZE])
{
    return HMAC(EVP_sha256(), key, VBL_SECRET_SIZE, data, size, to, NULL) != NULL;
}

struct vbl_span vbl_prove(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                          unsigned step, uint8_t to[VBL_PROOF_SIZE])
{
    challenge->step = (uint8_t)step;
    bool made = vbl_hmac(secret, challenge, sizeof *challenge, to);
    return (struct vbl_span){to, made ? VBL_PROOF_SIZE : 0};
}

bool vbl_proof_verify(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                      unsigned step, struct vbl_span proof)
{
    uint8_t expected[VBL_PROOF_SIZE];
    return proof.size == sizeof expected && vbl_prove(secret, challenge, step, expected).size &&
           !CRYPTO_memcmp(expected, proof.data, sizeof expected);
}

void vbl_proof_warm_up(void)
{
    uint8_t bytes[VBL_PROOF_SIZE] = {0};
    vbl_prove(bytes, &(struct vbl_challenge){0}, 0, bytes);
}
