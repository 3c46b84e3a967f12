/* HMAC-SHA-256, from OpenSSL (hmac.c) or, in a build without it, from hmac_own.c. */
#ifndef VBL_HMAC_H
#define VBL_HMAC_H

#include "base/util.h"

#define VBL_HMAC_SIZE 32 /* of the key and of the result */

/* False if it could not be made. */
bool vbl_hmac(const uint8_t key[VBL_HMAC_SIZE], const void *data, size_t size,
              uint8_t to[VBL_HMAC_SIZE]);

#endif
