/* The body of a control packet: tagged fields, of which a reader skips those it does not know.
 *
 * A field is a tag (16 bits), a size (16 bits) and a value. A missing field is 0 or empty. The tags
 * below 32 have 64-bit numbers, and the others have bytes.
 *
 *   1   version          the newest that the sender speaks
 *   2   oldest_version
 *   3   max_message
 *   4   window           at least 4096
 *   5   paths            1 shared memory, 2 RDMA, 4 TCP
 *   6   loop             the loop that owns the connection
 *   7   id               the connection's
 *   8   epoch
 *   9   offset           in a BYE, the last acknowledgement
 *   10  reason           enum vbl_bye, from 0
 *   11  resume_ms
 *   12  probe_address    one byte that the peer may READ, to see that this host is alive
 *   13  probe_key        the memory key of that byte
 *   14  rejoin           the dialler must drop this path, and join on a new one
 *   15  features         the bits below
 *   16  confirmed        one more than the offset up to which the program has dealt with the stream
 *   17  host             64 bits of an HMAC of the kernel's boot id and the pid namespace's inode
 *   18  pid
 *   19  rails            the most that the sender takes; 0 means 1
 *   20  rail             the number of an extra rail
 *   32  secret           32 bytes
 *   33  node             at most 64 bytes
 *   34  peer_node        the node that the dialler demands
 *   35  data             the user's, at most 1024 bytes
 *   36  offer            the name for shared memory
 *   37  offer            addresses for RDMA-CM
 *   38  why_not          why shared memory is not used
 *   39  why_not          why RDMA is not used
 *   40  text
 *   41  offer            addresses for TCP
 *   42  nonce            16 bytes
 *   43  proof            32 bytes
 *   44  padding
 *   45  offer            addresses for an exchange of queue pairs over TCP
 *   46  ends             the sender's address, and then the receiver's
 *
 * An address is 16 bytes of IPv6 or IPv4-mapped address and a port, in network order. A reader
 * keeps the first eight of a list. Of the limits (3, 4, 11 and 19), the smaller of the two holds.
 * A peer with the same host may watch the pid. A listener sends 17 and 18 only to such a dialler.
 *
 * The packets have these fields:
 *
 *   HELLO     1 to 5, 11 to 13, 15, 17 to 19, 33 to 35, 38, 39, 44, 46
 *   WELCOME   those of a HELLO except 34; and 6, 7, 14, 32 and the offers
 *   JOIN      6, 7, 12, 13, 42 to 44, 46
 *   JOINED    12, 13, 42 to 44, 46
 *   USE       8, 9, 16; from the dialler also 20, 38, 39 and 43
 *   NOTE      16; from the dialler also 38 and 39, when they have changed
 *   BYE       6, 9, 10, 16, 35, 38 to 40 */
#pragma once

#include "base/address.h"
#include "proto/key.h"
#include "proto/wire.h"

#define VBL_PROTOCOL 1
#define VBL_PACKED_IP 18
#define VBL_SHM_NAME_MAX 90 /* This fits a Unix socket's name after our prefix. */
#define VBL_KINDS 3         /* There are so many kinds of path. */
/* A kind's bit never changes, but its rank may. */
#define VBL_KIND_INDEX(kind) __builtin_ctz(kind)

/* A WELCOME says in these fields where each transport can be dialled. */
enum vbl_offer { VBL_OFFER_SHM, VBL_OFFER_RDMA_CM, VBL_OFFER_OOB, VBL_OFFER_TCP, VBL_OFFERS };

/* The reasons in a BYE. They are not errno values, which differ between machines. */
enum vbl_bye {
    VBL_BYE_DONE,
    VBL_BYE_ABORTED,
    VBL_BYE_REJECTED,
    VBL_BYE_PROTOCOL,
    VBL_BYE_WRONG_NODE,
    VBL_BYE_BUSY,
    VBL_BYE_NO_PATH,
    VBL_BYE_NOT_LISTENING,
    VBL_BYE_UNKNOWN_CONNECTION,
    VBL_BYE_TIMED_OUT,
    VBL_BYE_NO_KEY,
    VBL_BYE_BAD_PROOF,
};

/* The features that an end names in its hello. A listener without the first demands the first
 * path's choice of encryption on every other, so its dialler asks for encryption wherever the first
 * path had it. */
enum {
    VBL_ENCRYPTS_BY_PATH = 1, /* A later path need not be encrypted as the first one was. */
    /* If both ends have this, a stream with an END counts as delivered only once its reader has
     * confirmed all the bytes before that. The reader repeats it in each later USE, and its BYE. */
    VBL_CONFIRMS_EOF = 2,
    VBL_TAKES_BATCHES = 4, /* It takes lists of ranges, many grants, and one mapping for several. */
    VBL_TAKES_LOANS = 8,
};

/* The connections of one listener have the same top half in their ids. When a JOIN on TCP has a
 * predecessor's, the listener passes the socket on to that process, over a Unix socket. */
static inline uint32_t vbl_listener_tag(uint64_t id)
{
    return (uint32_t)(id >> 32);
}

/* A field that is 0 or empty is not sent. */
struct vbl_control {
    uint64_t version, oldest_version;
    uint64_t max_message, window, paths;
    uint64_t loop, id, epoch, offset;
    uint64_t reason, resume_ms, probe_address, probe_key, rejoin;
    uint64_t features, confirmed, host, pid, rails, rail;
    struct vbl_span secret, node, peer_node, data;
    struct vbl_span offers[VBL_OFFERS], ends, nonce, proof, padding, text;
    struct vbl_span why_not[VBL_KINDS]; /* These say why each kind was passed over. */
};

/* Queues it on the wire. Fails only with -ENOMEM. */
int vbl_control_write(struct vbl_wire *wire, enum vbl_packet_type type,
                      const struct vbl_control *control);
/* The spans point into the packet. Fails with -EPROTO. */
int vbl_control_read(const struct vbl_packet *packet, struct vbl_control *control);

/* Returns the errno that a user sees for a BYE. */
int vbl_bye_errno(uint64_t reason);

static inline struct vbl_span vbl_span_of(const char *text)
{
    return (struct vbl_span){(const uint8_t *)text, strlen(text)};
}

/* Copies a peer's text, made fit to print. */
void vbl_span_text(struct vbl_span span, char *to, size_t size);

struct vbl_span vbl_ips_pack(const struct vbl_ips *ips, uint8_t to[VBL_MAX_IPS * VBL_PACKED_IP]);
void vbl_ips_unpack(struct vbl_span packed, struct vbl_ips *ips);
