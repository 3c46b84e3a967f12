/* The opening of Ceph's msgr2 protocol: ceph_peer listen|dial ADDRESS
 *
 * Each end sends a banner, and a HELLO frame once it has read the other's. */
#include "peer.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { BANNER_SIZE = 26, FIXED_PART = 10, PREAMBLE_SIZE = 32, HELLO = 1 };

/* Then two sets of features: we support revision 2.1, and require nothing. */
static const char banner[BANNER_SIZE] = "ceph v2\n\x10\0\1";

static void read_all(uint8_t *to, size_t size)
{
    while (size) {
        ssize_t got = vbl_read(conn, to, size);
        if (got == -EAGAIN) {
            next_event();
            continue;
        }
        must(got);
        if (got == 0)
            die("the stream ended %zu bytes early", size);
        to += got;
        size -= (size_t)got;
    }
}

static uint32_t little_endian(const uint8_t *bytes)
{
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* CRC-32C from zero, and not inverted at the end. */
static uint32_t checksum(const uint8_t *bytes, size_t size)
{
    uint32_t sum = 0;
    for (size_t i = 0; i < size; i++) {
        sum ^= bytes[i];
        for (int bit = 0; bit < 8; bit++)
            sum = sum >> 1 ^ (sum & 1 ? 0x82f63b78 : 0);
    }
    return sum;
}

int main(int argc, char **argv)
{
    uint8_t theirs[BANNER_SIZE], preamble[PREAMBLE_SIZE], entity;
    if (argc != 3)
        die("usage: ceph_peer listen|dial ADDRESS");
    meet(strcmp(argv[1], "listen") == 0, argv[2],
         (struct vbl_options)VBL_INIT(struct vbl_options, .stream = true));

    read_all(theirs, sizeof theirs);
    if (memcmp(theirs, banner, FIXED_PART) != 0)
        die("that is not Ceph's banner");
    printf("banner %.7s\n", theirs);
    must(vbl_send(conn, banner, sizeof banner, 0));

    read_all(preamble, sizeof preamble);
    if (preamble[0] != HELLO || checksum(preamble, 28) != little_endian(preamble + 28))
        die("the next frame is not a sound HELLO: its tag is %d", preamble[0]);
    read_all(&entity, 1);
    printf("hello from %s\n", entity == 1 ? "a monitor" : entity == 8 ? "a client" : "a stranger");
    leave();
    return 0;
}
