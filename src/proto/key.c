#include "proto/key.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>

static bool skip_prefix(struct vbl_span *text, const char *prefix)
{
    size_t size = strlen(prefix);
    bool found = text->size >= size && !memcmp(text->data, prefix, size);
    if (found)
        vbl_span_skip(text, size);
    return found;
}

int vbl_key_parse(struct vbl_span text, struct vbl_key *key, struct vbl_error *error)
{
    bool little = skip_prefix(&text, "\xff\xfe"), big = !little && skip_prefix(&text, "\xfe\xff");
    size_t width = little || big ? 2 : 1, digits = 0;
    if (width == 1)
        skip_prefix(&text, "\xef\xbb\xbf");
    *key = (struct vbl_key){0};
    for (bool comment = false; text.size; vbl_span_skip(&text, VBL_MIN(width, text.size))) {
        bool ascii = width == 1 || (text.size >= 2 && !text.data[little]);
        uint8_t character = ascii ? text.data[big] : 0;
        comment = character == '#' || (comment && character != '\n' && character != '\r');
        if (comment)
            continue;
        if (character && strchr(" \t\r\n", character))
            continue;
        int value = OPENSSL_hexchar2int(character);
        if (value < 0)
            return vbl_error_set(error, -EINVAL,
                                 "has something other than a hexadecimal digit after %zu digits",
                                 digits);
        if (digits / 2 == VBL_KEY_MAX)
            return vbl_error_set(error, -EINVAL,
                                 "is too long: a key has at most %d hexadecimal digits",
                                 2 * VBL_KEY_MAX);
        key->bytes[digits / 2] |= (uint8_t)(digits % 2 ? value : value << 4);
        digits++;
    }
    if (digits / 2 < VBL_KEY_MIN)
        return vbl_error_set(error, -EINVAL,
                             "is too short: it has %zu hexadecimal digits, and a key needs %d",
                             digits, 2 * VBL_KEY_MIN);
    if (digits % 2)
        return vbl_error_set(error, -EINVAL, "has an odd number of hexadecimal digits");
    key->size = digits / 2;
    return 0;
}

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
