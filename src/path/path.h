/* A path is a reliable pipe of bytes; a door is where paths come in.
 *
 * Neither calls its owner. It schedules the owner's task when it has come up, has failed, has
 * bytes, or has room again after a short send. */
#pragma once

#include <sys/uio.h>

#include "base/loop.h"
#include "base/network.h"
#include "base/users.h"
#include "path/direct.h"

struct vbl_path;

/* What lets a peer find out, below our application, that this end lives. */
struct vbl_beacon {
    uint64_t address, key;
};

/* Which connection a new path is for, so that it can reach its loop before it takes resources. */
struct vbl_ticket {
    uint64_t loop, id;
};

struct vbl_work {
    enum { VBL_WORK_MESSAGE, VBL_WORK_READ, VBL_WORK_WRITE } kind;
    uint32_t local_key;
    size_t size;
    struct vbl_transfer transfer;
};

struct vbl_message_ops {
    /* Where the next message goes, or NULL until a completion. Other work asks for 0 bytes. */
    uint8_t *(*room)(struct vbl_path *path, size_t size);
    /* Once it has completed, the path's `completed` is `cookie`. */
    void (*post)(struct vbl_path *path, const struct vbl_work *work, uint64_t cookie);
    int (*resize)(struct vbl_path *path, size_t size, unsigned depth, struct vbl_error *error);
    int (*pin)(struct vbl_path *path, vbl_region *region, uint32_t *local_key, uint32_t *key,
               struct vbl_error *error);
};

#define VBL_RECV_LAST 2 /* for 1, if asking again would give 0 */

struct vbl_path_ops {
    /* Copies what there is room for and returns how much. A failed path takes nothing. */
    size_t (*send)(struct vbl_path *path, const struct iovec *parts, size_t count);
    /* Lends the next bytes and returns 1 or VBL_RECV_LAST, or returns 0. Once all that arrived has
     * been lent, a failed path returns its error. */
    int (*recv)(struct vbl_path *path, struct vbl_span *bytes);
    /* Takes back what recv lent, but for the last span if `keep_last`. */
    void (*release)(struct vbl_path *path, bool keep_last);
    void (*close)(struct vbl_path *path);

    /* The rest may be NULL. */

    /* From now on, fail with -ETIMEDOUT after so much silence from the peer's host. */
    void (*watch)(struct vbl_path *path, int liveness_ms);
    /* For a raw peer: tells it that nothing more comes. */
    void (*shut)(struct vbl_path *path);
    /* For a path that `asks`. The data is for a raw peer. Closing it unanswered refuses too. */
    void (*answer)(struct vbl_path *path, bool accept, struct vbl_span data);
    /* Leaves its loop if `to` is NULL, and otherwise joins that one, on its thread. Only a path
     * for which vbl_path_can_move holds. */
    void (*move)(struct vbl_path *path, struct vbl_loop *to);
    /* Raw RDMA has these in place of send. */
    const struct vbl_message_ops *messages;

    /* Whether closing would lose nothing that was sent since `ending` was set. */
    bool (*drained)(struct vbl_path *path);
    /* Receives straight into the caller's memory. If that gives 0, recv has the reason. */
    size_t (*recv_into)(struct vbl_path *path, void *to, size_t size);
    /* Room for `size` bytes in the path's own memory, or NULL; publish sends them. */
    uint8_t *(*claim)(struct vbl_path *path, size_t size);
    void (*publish)(struct vbl_path *path, size_t size);
};

/* What a user can ask about a path, kept after it has gone. */
struct vbl_path_facts {
    enum vbl_path_kind kind;
    char local[VBL_ADDRESS_MAX], remote[VBL_ADDRESS_MAX];
    char device[64];
    const char *manager, *qp_state; /* or NULL */
    char local_record[65], remote_record[65];
    int mtu;
};

struct vbl_path {
    const struct vbl_path_ops *ops;
    const struct vbl_direct_ops *direct; /* or NULL */
    struct vbl_loop *loop;
    struct vbl_task *task; /* the owner's */
    size_t batch;          /* marked sends leave once this much has gathered */
    uint64_t doorbells;
    bool up, ending;
    bool raw; /* the peer's half-close sets `eof`, and is no failure */
    bool eof;
    bool fin;          /* TCP: what failed it was a FIN, not a reset */
    bool same_user;    /* shared memory: the peer is known to run as our user */
    bool doomed;       /* recv will fail, once it has lent what is left */
    bool replaceable;  /* the owner can go on without it, so it may fail early */
    bool blocks;       /* connecting holds a helper thread */
    size_t probe_size; /* a packet must be this long to prove that long ones get through */
    struct vbl_beacon beacon, peer_beacon;
    bool starved; /* the last send ran out of the credit that the peer grants */
    const char *stage;
    union vbl_ip local, peer;
    bool asks; /* it has come in, and waits for `answer` */
    struct vbl_ticket ticket;
    struct vbl_span note; /* what a raw peer sent with its request or its answer */
    uint64_t completed;
    bool at_work;    /* its device has yet to finish a move, or to open a window */
    bool may_read;   /* both ends allow our READs */
    bool has_device; /* raw RDMA: it has been opened */
    struct vbl_path_facts facts;
    struct vbl_error error; /* the first one; -ECONNRESET means that the peer hung up */
};

/* Where to dial or listen, and how. */
struct vbl_endpoint {
    union vbl_ip ip;
    const char *name; /* shared memory */
    bool named;       /* the user gave this address, and no listener offered it */
    bool keyed;
    const struct vbl_users *users;
    union vbl_ip source;
    bool raw;
    struct vbl_span note; /* for a raw peer */
    struct vbl_ticket ticket;
    const struct vbl_networks *networks;
    const char *device;                /* to force, or "" */
    const struct vbl_options *options; /* with defaults filled in, and VBL_OFF as 0 */
};

struct vbl_door {
    /* Returns 1 with a path, 0 if nobody waits, or an error; after -EMFILE and its like the
     * newcomer is still waiting. */
    int (*accept)(struct vbl_door *door, struct vbl_path **path, struct vbl_error *error);
    void (*close)(struct vbl_door *door);
    struct vbl_io io; /* readable while someone waits */
    struct vbl_loop *loop;
    struct vbl_task *task;
    union vbl_ip ip; /* as bound */
    bool gone;       /* with its device */
};

/* The owner sets `task` in what these return before the loop runs again. */
typedef int vbl_dial_fn(struct vbl_loop *loop, const struct vbl_endpoint *to,
                        struct vbl_path **path, struct vbl_error *error);
typedef int vbl_listen_fn(struct vbl_loop *loop, const struct vbl_endpoint *at,
                          struct vbl_door **door, struct vbl_error *error);

vbl_dial_fn vbl_tcp_dial, vbl_shm_dial, vbl_rdma_dial, vbl_oob_dial, vbl_xrc_dial;
vbl_listen_fn vbl_tcp_listen, vbl_shm_listen, vbl_rdma_listen, vbl_xrc_listen;

/* The addresses at which an RDMA door bound to `bound` can be reached. */
void vbl_rdma_addresses(struct vbl_loop *loop, const union vbl_ip *bound, struct vbl_ips *ips);

/* The same for an XRC door. Fails if there are none. */
int vbl_xrc_addresses(struct vbl_loop *loop, const union vbl_ip *bound, struct vbl_ips *ips,
                      struct vbl_error *error);

/* The same for a TCP door's, with queue pairs exchanged over it. Fails if there are none. */
int vbl_oob_addresses(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_ips *ips,
                      struct vbl_error *error);

/* Fails if this host has no device on which that could work. */
int vbl_oob_check_devices(struct vbl_error *error);

/* Whether a TCP stream that starts with this byte asks for such an exchange. */
#define VBL_OOB_FIRST_BYTE 'v'

/* These make a path of an accepted socket, which is theirs unless they fail, and of the bytes
 * that were read from it. */
typedef int vbl_take_fn(struct vbl_loop *loop, int fd, struct vbl_span bytes,
                        const struct vbl_endpoint *at, struct vbl_path **path,
                        struct vbl_error *error);
vbl_take_fn vbl_tcp_take, vbl_oob_take;

/* Takes a TCP path's socket from it. All that is left to do with the path is to close it. */
int vbl_tcp_give_up(struct vbl_path *path);

/* Binds the address to dial from, if `to` asks for one. `bind_to` fails with -1 and errno. */
int vbl_bind_source(const struct vbl_endpoint *to, int (*bind_to)(void *context, union vbl_ip *ip),
                    void *context, struct vbl_error *error);

static inline bool vbl_path_can_move(const struct vbl_path *path)
{
    return path->facts.kind != VBL_RDMA || path->asks;
}

/* Watches `fd` as the door's. */
int vbl_door_watch(struct vbl_door *door, int fd);
bool vbl_door_has_caller(const struct vbl_door *door);

static inline void vbl_path_notify(struct vbl_path *path)
{
    if (path->task)
        vbl_schedule(path->loop, path->task);
}

void vbl_path_fail(struct vbl_path *path, int code, const char *format, ...) VBL_PRINTF(3);
/* Fails with the error that a user expects for this errno from connecting or transferring. */
void vbl_path_fail_errno(struct vbl_path *path, int number);
void vbl_path_set_stage(struct vbl_path *path, const char *stage);
void vbl_path_set_ips(struct vbl_path *path, const struct sockaddr *local,
                      const struct sockaddr *remote);

/* A place in an array of buffers. */
struct vbl_gather {
    const struct iovec *part;
    size_t offset, left;
};

static inline struct vbl_gather vbl_gather_start(const struct iovec *parts, size_t count)
{
    struct vbl_gather gather = {.part = parts};
    for (size_t i = 0; i < count; i++)
        gather.left += parts[i].iov_len;
    return gather;
}

/* Takes at most `size` bytes that lie together. */
static inline struct vbl_span vbl_gather_next(struct vbl_gather *gather, size_t size)
{
    const struct iovec *part = gather->part;
    struct vbl_span span = {(const uint8_t *)part->iov_base + gather->offset,
                            VBL_MIN(size, part->iov_len - gather->offset)};
    gather->left -= span.size;
    gather->offset += span.size;
    if (gather->offset == part->iov_len) {
        gather->part++;
        gather->offset = 0;
    }
    return span;
}

static inline void vbl_gather_copy(struct vbl_gather *gather, uint8_t *to, size_t size)
{
    for (struct vbl_span span; size; to += span.size, size -= span.size) {
        span = vbl_gather_next(gather, size);
        memcpy(to, span.data, span.size);
    }
}
