#include "proto/hmac.h"

#include <openssl/hmac.h>

bool vbl_hmac(const uint8_t key[VBL_HMAC_SIZE], const void *data, size_t size,
              uint8_t to[VBL_HMAC_SIZE])
{
    return HMAC(EVP_sha256(), key, VBL_HMAC_SIZE, data, size, to, NULL) != NULL;
}
