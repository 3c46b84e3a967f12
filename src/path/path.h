/* A path is a reliable pipe of bytes, and paths come in at a listening socket. The folders beside
 * this file implement both, and transport/transport.c lists them.
 *
 * A path schedules its owner's task when it has come up, has failed, has bytes, or has room again
 * after a short send. It never calls the owner, but for `take`. */
#pragma once

#include "base/allow.h"
#include "base/gather.h"
#include "base/loop.h"
#include "path/direct.h"

/* A path can fail in any state. It then has an error, and its state says how far it got. */
enum vbl_path_state {
    VBL_PATH_CONNECTING,
    VBL_PATH_REQUESTED, /* It has come in, and takes no resources until `answer`. */
    VBL_PATH_UP,
    VBL_PATH_DRAINING, /* Its connection is over, and its last bytes are leaving. */
};

/* The steps of connecting. Errors, the log and vbl_conn_info only show them. */
enum vbl_stage {
    VBL_STAGE_HELLO,
    VBL_STAGE_LOOK_UP_NAME,
    VBL_STAGE_OPEN_DEVICE,
    VBL_STAGE_RESOLVE_ADDRESS,
    VBL_STAGE_RESOLVE_ROUTE,
    VBL_STAGE_CREATE_QP,
    VBL_STAGE_EXCHANGE_RECORDS,
    VBL_STAGE_WAIT_FOR_SHARED_QP,
    VBL_STAGE_CONNECT,
    VBL_STAGE_RECIPROCAL_CONNECT,
    VBL_STAGE_CHOOSE_PATH,
    VBL_STAGE_CONNECTED,
    VBL_STAGE_RESUME,
};

extern const char *const vbl_stage_names[];

/* A byte that the peer's device can read, to learn that this host is alive. */
struct vbl_probe_target {
    uint64_t address, key;
};

/* Names the connection that a new path is for, so that the path can go to that one's loop. */
struct vbl_conn_ref {
    uint64_t loop, id;
};

struct vbl_work {
    enum { VBL_WORK_MESSAGE, VBL_WORK_READ, VBL_WORK_WRITE } kind;
    uint32_t local_key;
    size_t size;
    struct vbl_transfer transfer;
};

/* A raw RDMA path takes work requests in place of bytes. */
struct vbl_message_ops {
    /* Returns where the next message goes, or NULL until a completion. Other work takes 0 bytes. */
    uint8_t *(*room)(struct vbl_path *path, size_t size);
    /* Once the work has completed, the path's `completed` is `cookie`. */
    void (*post)(struct vbl_path *path, const struct vbl_work *work, uint64_t cookie);
    int (*resize)(struct vbl_path *path, size_t size, unsigned depth, struct vbl_error *error);
    int (*pin)(struct vbl_path *path, vbl_region *region, uint32_t *local_key, uint32_t *key,
               struct vbl_error *error);
};

#define VBL_RECV_LAST 2 /* recv has lent bytes, and knows that there are no more. */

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

    /* From now on, the path fails with -ETIMEDOUT after so much silence from the peer's host. */
    void (*monitor)(struct vbl_path *path, int liveness_ms);
    /* Tells a raw peer that nothing more comes. */
    void (*shut)(struct vbl_path *path);
    /* Answers a REQUESTED path, with private data for a raw peer. Closing it refuses too. */
    void (*answer)(struct vbl_path *path, bool accept, struct vbl_span data);
    /* Leaves the path's loop if `to` is NULL, and otherwise joins that one, on its thread. */
    void (*migrate)(struct vbl_path *path, struct vbl_loop *to);
    const struct vbl_message_ops *messages;

    /* Returns whether closing would lose nothing that was sent while the path was DRAINING. */
    bool (*drained)(struct vbl_path *path);
    /* Receives straight into the caller's buffers. If that gives 0, recv has the reason. */
    size_t (*recv_into)(struct vbl_path *path, const struct iovec *parts, size_t count);
    /* Returns room for `size` bytes in the path's own memory, or NULL. publish sends them. */
    uint8_t *(*claim)(struct vbl_path *path, size_t size);
    void (*publish)(struct vbl_path *path, size_t size);
};

/* What a program can ask about a path. The connection keeps a copy after the path has gone. */
struct vbl_path_info {
    enum vbl_path_kind kind;
    bool changes; /* It changes while the path connects, so a copy has to be renewed. */
    const char *name;
    char local[VBL_ADDRESS_MAX], remote[VBL_ADDRESS_MAX];
    char device[64];
    const char *manager, *qp_state; /* These may be NULL. */
    char local_record[65], remote_record[65];
    int mtu;
};

struct vbl_path {
    const struct vbl_path_ops *ops;
    const struct vbl_direct_ops *direct; /* It may be NULL. */
    struct vbl_loop *loop;
    enum vbl_path_state state;
    enum vbl_stage stage;

    /* The owner sets these. */
    struct vbl_task *task;
    /* While this is set, a path that has lent all before may lend bytes to it as they arrive, in
     * place of scheduling the task. It does not call the path. */
    void (*take)(struct vbl_task *task, const uint8_t *bytes, size_t size);
    bool replaceable;    /* The owner can go on without the path, so a port going down fails it. */
    bool reuses_imports; /* The peer keeps a region's mapping for as long as any export needs it. */
    struct vbl_probe_target peer_probe_target;

    /* What kind of path it is. */
    bool raw;             /* The peer is not verbline, and its half-close sets `half_closed`. */
    bool closes_with_fin; /* Only a connection that is over ends with a FIN, and not a reset. */
    bool bound_to_loop;   /* Once it has been answered, it cannot migrate. */
    bool same_user;       /* The peer is known to run as our user. */
    bool may_read;        /* Both ends allow our READs. */
    size_t flush_size;    /* Sends with VBL_MORE leave once this much has gathered. */
    size_t hello_size;    /* A hello of this size proves that long packets get through. */
    size_t min_offer;     /* Fewer bytes than this are not worth an export. */
    uint8_t device_port;
    union vbl_ip local, peer;
    struct vbl_probe_target probe_target;
    struct vbl_conn_ref conn_ref;
    struct vbl_span private_data; /* A raw peer sent it with its request or its answer. */

    /* What it has to report. */
    bool half_closed;
    bool got_fin;        /* What failed it was a FIN. */
    bool error_pending;  /* recv will fail, once it has lent what is left. */
    bool connect_blocks; /* Connecting cannot be called off, so attempts must not pile up. */
    bool try_again;      /* It was refused for a reason that a new path will not meet. */
    bool has_device;     /* Its device has been opened. */
    bool out_of_credit;  /* The last send used up the credit that the peer grants. */
    bool transferring;   /* Its device has yet to finish a transfer or an export. */
    uint64_t completed, doorbells;
    struct vbl_path_info info;
    struct vbl_error error; /* This is the first one. -ECONNRESET means that the peer hung up. */
};

/* Where to dial or listen, and how. */
struct vbl_endpoint {
    union vbl_ip ip, source;
    const char *name; /* A transport within the host has this in place of an IP address. */
    bool named;       /* The program gave this address, and no listener offered it. */
    bool may_block;   /* The caller is vbl_listen. */
    bool keyed, raw;
    const struct vbl_users *users;
    struct vbl_span private_data;
    struct vbl_conn_ref conn_ref;
    const struct vbl_networks *networks;
    const struct vbl_ips *known_ips;   /* Another transport of this kind is reached there. */
    const char *device;                /* It is "" unless one is forced. */
    const struct vbl_options *options; /* Defaults are filled in, and VBL_OFF is 0. */
};

struct vbl_listen_socket {
    /* Returns 1 with a path, 0 if nobody waits, or an error. After -EMFILE and its like, the client
     * is still waiting. */
    int (*accept)(struct vbl_listen_socket *listening, struct vbl_path **path,
                  struct vbl_error *error);
    void (*close)(struct vbl_listen_socket *listening);
    struct vbl_io io; /* It is readable while a client waits. */
    struct vbl_loop *loop;
    struct vbl_task *task;
    union vbl_ip ip; /* This is where it is bound. */
    bool gone;       /* Its device has gone. */
};

/* A transport's entry points. The owner sets `task` in what they return before the loop runs. */
typedef int vbl_dial_fn(struct vbl_loop *loop, const struct vbl_endpoint *to,
                        struct vbl_path **path, struct vbl_error *error);
typedef int vbl_listen_fn(struct vbl_loop *loop, const struct vbl_endpoint *at,
                          struct vbl_listen_socket **listening, struct vbl_error *error);
/* Finds the addresses at which a socket that is bound to `at` can be reached. Fails if none. */
typedef int vbl_addresses_fn(struct vbl_loop *loop, const struct vbl_endpoint *at,
                             struct vbl_ips *ips, struct vbl_error *error);
/* Makes a path of an accepted socket, which it takes unless it fails, and of the bytes that have
 * been read from that. */
typedef int vbl_adopt_fn(struct vbl_loop *loop, int fd, struct vbl_span bytes,
                         const struct vbl_endpoint *at, struct vbl_path **path,
                         struct vbl_error *error);
/* Replaces an accepted path, from which these bytes have been read, by one that runs over it. */
typedef int vbl_take_over_fn(struct vbl_path **path, struct vbl_span bytes,
                             const struct vbl_endpoint *at, struct vbl_error *error);

void vbl_path_set_state(struct vbl_path *path, enum vbl_path_state state);
void vbl_path_set_stage(struct vbl_path *path, enum vbl_stage stage);
void vbl_path_set_ips(struct vbl_path *path, const struct sockaddr *local,
                      const struct sockaddr *remote);
void vbl_path_fail(struct vbl_path *path, int code, const char *format, ...) VBL_PRINTF(3);
/* Fails with the error that a user expects for this errno from connecting or transferring. */
void vbl_path_fail_errno(struct vbl_path *path, int number);

static inline bool vbl_path_is_up(const struct vbl_path *path)
{
    return path->state >= VBL_PATH_UP;
}

static inline void vbl_path_drain(struct vbl_path *path)
{
    if (path->state == VBL_PATH_UP)
        vbl_path_set_state(path, VBL_PATH_DRAINING);
}

static inline bool vbl_path_can_migrate(const struct vbl_path *path)
{
    return !path->bound_to_loop || path->state == VBL_PATH_REQUESTED;
}

static inline void vbl_path_notify(struct vbl_path *path)
{
    if (path->task)
        vbl_schedule(path->loop, path->task);
}

/* Has the loop watch `fd` as the listening socket's. */
int vbl_listen_socket_start(struct vbl_listen_socket *listening, int fd);
bool vbl_listen_socket_has_client(const struct vbl_listen_socket *listening);
/* Listens on a bound stream socket, or closes it. What `at` points to must outlive it. */
int vbl_socket_listen(struct vbl_loop *loop, int fd, const struct vbl_endpoint *at,
                      vbl_adopt_fn *adopt, struct vbl_listen_socket **listening,
                      struct vbl_error *error);

/* Binds the address to dial from, if `to` asks for one. `bind_to` fails with -1 and errno. */
int vbl_bind_source(const struct vbl_endpoint *to, int (*bind_to)(void *context, union vbl_ip *ip),
                    void *context, struct vbl_error *error);
