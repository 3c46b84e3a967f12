/* HMAC (RFC 2104) and SHA-256 (FIPS 180-4), for a build without OpenSSL. */
#include "proto/hmac.h"

#define BLOCK 64

/* The fractions of the square roots and of the cube roots of the first primes. */
static const uint32_t START[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                  0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
static const uint32_t ROUNDS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

struct hash {
    uint32_t state[8], words[64];
    size_t size;
};

static uint32_t turn(uint32_t word, int bits)
{
    return word >> bits | word << (32 - bits);
}

static void mix(struct hash *hash)
{
    uint32_t *w = hash->words, s[8];
    for (int i = 16; i < 64; i++)
        w[i] = w[i - 16] + (turn(w[i - 15], 7) ^ turn(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
               (turn(w[i - 2], 17) ^ turn(w[i - 2], 19) ^ w[i - 2] >> 10);
    memcpy(s, hash->state, sizeof s);
    for (int i = 0; i < 64; i++) {
        uint32_t choice = (s[4] & s[5]) ^ (~s[4] & s[6]);
        uint32_t majority = (s[0] & s[1]) ^ (s[0] & s[2]) ^ (s[1] & s[2]);
        uint32_t sum =
            s[7] + (turn(s[4], 6) ^ turn(s[4], 11) ^ turn(s[4], 25)) + choice + ROUNDS[i] + w[i];
        memmove(s + 1, s, 7 * sizeof *s);
        s[0] = sum + (turn(s[1], 2) ^ turn(s[1], 13) ^ turn(s[1], 22)) + majority;
        s[4] += sum;
    }
    for (int i = 0; i < 8; i++)
        hash->state[i] += s[i];
}

static void add(struct hash *hash, uint8_t byte)
{
    uint32_t *word = &hash->words[hash->size % BLOCK / 4];
    *word = *word << 8 | byte;
    if (++hash->size % BLOCK == 0)
        mix(hash);
}

/* The hash of the padded key and the data. */
static void hash_keyed(const uint8_t *key, uint8_t pad, const uint8_t *data, size_t size,
                       uint8_t *to)
{
    struct hash hash = {0};
    memcpy(hash.state, START, sizeof START);
    for (size_t i = 0; i < BLOCK; i++)
        add(&hash, i < VBL_HMAC_SIZE ? key[i] ^ pad : pad);
    for (size_t i = 0; i < size; i++)
        add(&hash, data[i]);
    uint64_t bits = 8 * (uint64_t)hash.size;
    add(&hash, 0x80);
    while (hash.size % BLOCK != BLOCK - sizeof bits)
        add(&hash, 0);
    for (int shift = 56; shift >= 0; shift -= 8)
        add(&hash, (uint8_t)(bits >> shift));
    for (size_t i = 0; i < VBL_HMAC_SIZE; i++)
        to[i] = (uint8_t)(hash.state[i / 4] >> (24 - i % 4 * 8));
    explicit_bzero(&hash, sizeof hash);
}

bool vbl_hmac(const uint8_t key[VBL_HMAC_SIZE], const void *data, size_t size,
              uint8_t to[VBL_HMAC_SIZE])
{
    uint8_t inner[VBL_HMAC_SIZE];
    hash_keyed(key, 0x36, data, size, inner);
    hash_keyed(key, 0x5c, inner, sizeof inner, to);
    return true;
}
