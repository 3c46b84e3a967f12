#include "proto/proof.h"

#include "proto/hmac.h"

struct vbl_span vbl_prove(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                          unsigned step, uint8_t to[VBL_PROOF_SIZE])
{
    challenge->step = (uint8_t)step;
    bool made = vbl_hmac(secret, challenge, sizeof *challenge, to);
    return (struct vbl_span){to, made ? VBL_PROOF_SIZE : 0};
}

bool vbl_proof_holds(const uint8_t secret[VBL_SECRET_SIZE], struct vbl_challenge *challenge,
                     unsigned step, struct vbl_span proof)
{
    uint8_t right[VBL_PROOF_SIZE];
    if (proof.size != sizeof right || !vbl_prove(secret, challenge, step, right).size)
        return false;
    /* The time taken must not tell how much of it was right. */
    volatile uint8_t difference = 0;
    for (size_t i = 0; i < sizeof right; i++)
        difference |= right[i] ^ proof.data[i];
    return !difference;
}

void vbl_proof_warm_up(void)
{
    uint8_t bytes[VBL_PROOF_SIZE] = {0};
    vbl_prove(bytes, &(struct vbl_challenge){0}, 0, bytes);
}
