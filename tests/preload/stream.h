/* A stream in which each byte depends on its offset, and the connections that carry it. */
#ifndef STREAM_H
#define STREAM_H

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

static inline uint8_t byte_at(size_t at)
{
    return (uint8_t)(at * 7 + (at >> 8) * 13 + (at >> 16) * 29);
}

static inline void stream_fill(uint8_t *to, size_t at, size_t size)
{
    for (size_t i = 0; i < size; i++)
        to[i] = byte_at(at + i);
}

static inline bool stream_matches(const uint8_t *bytes, size_t at, size_t size)
{
    uint8_t wrong = 0;
    for (size_t i = 0; i < size; i++)
        wrong |= bytes[i] ^ byte_at(at + i);
    return !wrong;
}

/* The first end dials. */
static inline bool connect_ends(int ends[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *any = (struct sockaddr *)&address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    bool connected = !bind(listener, any, sizeof address) && !listen(listener, 1) &&
                     !getsockname(listener, any, &(socklen_t){sizeof address}) &&
                     !connect(ends[0], any, sizeof address) &&
                     (ends[1] = accept(listener, NULL, NULL)) >= 0;
    close(listener);
    return connected;
}

static inline uint32_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(*state >> 33);
}

#endif
