/* Either end of rdma-core's rping, on the raw API: rping_peer listen|dial ADDRESS ROUNDS SIZE
 *
 * In each round the client offers a buffer with a string, which the server READs, and then a
 * second buffer, to which the server WRITEs the string. The server answers each offer with any 16
 * bytes once it has acted on it. */
#include "peer.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

struct offer {
    uint64_t address; /* all big-endian */
    uint32_t key, size;
};

static char buffers[2][65536];

static struct offer take_offer(void)
{
    struct offer offer;
    struct vbl_event event = await(VBL_MESSAGE);
    if (event.size != sizeof offer)
        die("got a message of %zu bytes", event.size);
    memcpy(&offer, event.data, sizeof offer);
    return offer;
}

static void serve_offer(vbl_region *region, size_t size,
                        int (*move)(vbl_conn *, const struct vbl_transfer *))
{
    struct offer offer = take_offer();
    if (be32toh(offer.size) != size)
        die("was offered %u bytes", be32toh(offer.size));
    must(move(conn, &(struct vbl_transfer){region, buffers[0], size, be32toh(offer.key),
                                           be64toh(offer.address), NULL}));
    await(VBL_DONE);
    must(vbl_send(conn, &offer, sizeof offer, 0));
}

/* rping hangs up as soon as it has the last answer, which can be before its device has acknowledged
 * that. Then only rping knows that the answer arrived. */
static void await_hang_up(void)
{
    struct vbl_event event;
    must(vbl_wait(loop, &event, 1, -1));
    if (event.type != VBL_CLOSED || (event.status && event.status != -EPIPE))
        die("got event %d with status %d, not a hang-up", event.type, event.status);
    if (event.status)
        puts("the last answer was not acknowledged");
}

static void serve(int rounds, size_t size)
{
    vbl_region *region;
    must(vbl_region_open(loop, buffers[0], size, VBL_LOCAL_WRITE, &region));
    for (int i = 0; i < rounds; i++) {
        serve_offer(region, size, vbl_remote_read);
        serve_offer(region, size, vbl_remote_write);
    }
    must(vbl_region_close(region));
    await_hang_up();
}

/* The key is good for this one offer. */
static void lend(char *buffer, size_t size, int rights)
{
    vbl_region *region;
    uint32_t key;
    must(vbl_region_open(loop, buffer, size, rights, &region));
    must(vbl_region_key(conn, region, &key));
    struct offer offer = {htobe64((uintptr_t)buffer), htobe32(key), htobe32((uint32_t)size)};
    must(vbl_send(conn, &offer, sizeof offer, 0));
    take_offer();
    must(vbl_region_close(region));
}

static void ping(int rounds, size_t size)
{
    for (int i = 0; i < rounds; i++) {
        for (size_t at = 0; at < size - 1; at++)
            buffers[0][at] = (char)('a' + (at + at / 26 + (size_t)i) % 26);
        lend(buffers[0], size, VBL_REMOTE_READ);
        lend(buffers[1], size, VBL_REMOTE_WRITE);
        if (memcmp(buffers[0], buffers[1], size) != 0)
            die("round %d came back changed", i);
    }
}

int main(int argc, char **argv)
{
    size_t rounds, size;
    if (argc != 5 || vbl_parse_size(argv[3], &rounds) < 0 || vbl_parse_size(argv[4], &size) < 0 ||
        size < 1 || size > sizeof buffers[0])
        die("usage: rping_peer listen|dial ADDRESS ROUNDS SIZE");
    bool listening = strcmp(argv[1], "listen") == 0;
    meet(listening, argv[2], (struct vbl_options)VBL_INIT(struct vbl_options));
    (listening ? serve : ping)((int)rounds, size);
    leave();
    printf("%zu rounds\n", rounds);
    return 0;
}
