/* verbline: RDMA connections that behave like sockets.
 *
 * Errors.  A call that fails returns a negative errno, and vbl_last_error() has a sentence with
 * the cause and the cure. A failed call raises no event and keeps none of its arguments.
 *
 * Threads.  A loop and everything made from it belong to one thread at a time. Only vbl_wake and
 * vbl_loop_post may be called from elsewhere, and vbl_accept_on may name another thread's loop.
 * Regions belong to the process, and any thread may use or close one.
 *
 * Forks.  Loops stay with the parent. The child may exit, exec, or open loops of its own; with the
 * inherited ones it may only call vbl_loop_close, which does nothing there.
 *
 * Handles.  A call that makes one returns it through its last argument, or through its first if it
 * takes no other handle. A call that closes, aborts or removes one ignores NULL.
 *
 * Structs.  One whose first field is `size` may grow: declare it with VBL_INIT. The others never
 * change, and VBL_INIT is not for them. In options, 0 (or a NULL struct) means the default, and
 * VBL_OFF means zero or none. An option's comment ends with its default. */
#ifndef VERBLINE_H
#define VERBLINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Sets a struct's size and the fields given, and zeroes the rest. Strict C11 wants the comma even
 * with no field. C++17 has no such initialisers, and writes the last line instead.
 *   struct vbl_options options = VBL_INIT(options, .stream = true);
 *   struct vbl_conn_info info = VBL_INIT(info, );
 *   struct vbl_conn_info info{}; info.size = sizeof info; */
#define VBL_INIT(name, ...)                                                                        \
    {                                                                                              \
        .size = sizeof(name), __VA_ARGS__                                                          \
    }

#define VBL_OFF (-1)        /* in an option: zero or none */
#define VBL_SPIN (-2)       /* a timeout for vbl_wait */
#define VBL_DATA_MAX 1024   /* bytes that a dial, an accept or a reject carries */
#define VBL_NODE_MAX 64     /* bytes in a node id */
#define VBL_ADDRESS_MAX 128 /* an address as text, with its NUL */
#define VBL_HEAD_SIZE 256   /* bytes that VBL_LARGE shows */
#define VBL_KEYS_MAX 4      /* keys in a keyring */
#define VBL_RAILS_MAX 8     /* paths that one connection spreads over */

typedef struct vbl_loop vbl_loop;
typedef struct vbl_listener vbl_listener;
typedef struct vbl_conn vbl_conn;
typedef struct vbl_timer vbl_timer;
typedef struct vbl_watch vbl_watch;
typedef struct vbl_sock vbl_sock;
typedef struct vbl_region vbl_region;
typedef struct vbl_peers vbl_peers;
typedef struct vbl_peer vbl_peer;
typedef struct vbl_metrics vbl_metrics;
typedef struct vbl_keyring vbl_keyring;

/* The version of the library that is running, such as "0.1.0". */
const char *vbl_version(void);

/* Why this thread's last failed call failed. Valid until its next failure. */
const char *vbl_last_error(void);

/* For a library on top of this one: sets that sentence, as printf would, and returns `error`. The
 * arguments may include vbl_last_error(). */
int vbl_fail(int error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Reads "64", "4k" or "1MiB" (all powers of 1024), as the environment and the command spell a size.
 * -EINVAL otherwise. */
int vbl_parse_size(const char *text, size_t *bytes);

/* Reads "500ms", "2s" or "1m"; a bare number is seconds. -EINVAL otherwise. */
int vbl_parse_time(const char *text, int *ms);

/* ---- The loop ---- */

enum vbl_event_type {
    VBL_NONE,      /* skip it: vbl_pause put this message back */
    VBL_REQUEST,   /* someone dialled; data is theirs. Answer, now or later: vbl_accept/reject */
    VBL_CONNECTED, /* on both ends: the path is chosen. The dialler gets the accept's data */
    VBL_MESSAGE,   /* data and size */
    VBL_LARGE,     /* a message of `size` bytes begins; data has its first VBL_HEAD_SIZE */
    VBL_READABLE,  /* stream mode: vbl_read has bytes. Repeats until they are read or paused */
    VBL_EOF,       /* the peer called vbl_shutdown, and all that it sent has been delivered */
    VBL_WRITABLE,  /* once after a refused send: it would not be refused with -EAGAIN now */
    VBL_SENT,      /* borrowed buffers are free; data is the token. status < 0: connection ended */
    VBL_PATH,      /* the connection moved to another path */
    VBL_CLOSED,    /* the last event of every connection; see vbl_close */
    VBL_TIMER,     /* user is the timer's */
    VBL_READY,     /* user is the watch's; status has VBL_IN and VBL_OUT */
    VBL_WAKE,      /* vbl_wake was called, once or more */
    VBL_DONE,      /* a remote read or write is over; data is its token. status as for VBL_SENT */
    VBL_REVOKED,   /* the peer has lost its grant of `size` bytes at data: see vbl_revoke */
    VBL_PEER_UP,   /* user is the peer's, and conn its connection */
    VBL_PEER_DOWN, /* status and data (a sentence) say why; `size` queued bytes may be lost */
    VBL_RESUMING,  /* the path is lost; data (a sentence) says why. VBL_PATH or CLOSED follows */
    VBL_SHUTDOWN,  /* with confirm_eof: the peer has all that was sent, and our vbl_shutdown */
    VBL_REFUSED,   /* a write of the peer's met a revoked grant; data points to its handle */
    VBL_REPLACED,  /* a successor has a restartable listener's address; user is its option's */
};

/* data is lent until the next vbl_wait and has no particular alignment. */
struct vbl_event {
    enum vbl_event_type type;
    int status;
    vbl_conn *conn;
    void *user;
    const void *data;
    size_t size;
};

/* With VERBLINE_LOG=error, warning, info or debug in the environment, every loop also writes its
 * log to standard error. Otherwise the library prints nothing. */
enum vbl_log_level { VBL_LOG_ERROR = 1, VBL_LOG_WARNING, VBL_LOG_INFO, VBL_LOG_DEBUG };

enum {
    VBL_INTERRUPTIBLE = 1, /* a signal ends a wait: see vbl_wait */
    /* While the program stays away from vbl_wait, a thread serves reads and writes, acknowledges
     * and resumes. It raises no event, and calls nothing of the program's [VERBLINE_HELPER] */
    VBL_HELPER = 2,
};

struct vbl_loop_options {
    size_t size;
    size_t pinned_budget;      /* RDMA buffers; 256 MiB [VERBLINE_PINNED_BUDGET] */
    size_t reassembly_budget;  /* large messages being received; 256 MiB */
    int reassembly_timeout_ms; /* how long one may hold that budget while others wait; 30 s */
    int spin_us;               /* how long to poll before sleeping; 50 [VERBLINE_SPIN_US] */
    /* Called on the loop's thread with one line. It must not call the library. */
    void (*log)(void *context, enum vbl_log_level level, const char *line);
    void *log_context;
    enum vbl_log_level log_level; /* the most detailed level to pass on; VBL_LOG_INFO */
    uint64_t flags;               /* VBL_INTERRUPTIBLE, VBL_HELPER, both or 0 */
};

/* Makes a loop: the engine for one thread's listeners, connections, timers and watches. */
int vbl_loop_open(vbl_loop **loop, const struct vbl_loop_options *options);

/* Lets connections that are closing finish (so it may wait for their linger), aborts the others,
 * and frees the loop with everything made from it. It also waits for peers to let go of lent
 * messages, unless those lie in memory that vbl_region_alloc made for this loop. */
void vbl_loop_close(vbl_loop *loop);

/* Does the loop's work and returns up to `max` events: 0 after timeout_ms (-1 waits for ever).
 * VBL_SPIN polls for spin_us, and returns where another wait would sleep.
 *
 * A signal does not end the wait, unless the loop is VBL_INTERRUPTIBLE. Then one that interrupts
 * the sleep gives -EINTR if there is no event to return, as in epoll_wait(2), and so does being
 * stopped and continued. One that is handled while the loop is awake goes unnoticed, so a handler
 * that must never be missed calls vbl_wake. */
int vbl_wait(vbl_loop *loop, struct vbl_event *events, int max, int timeout_ms);

/* A descriptor that is readable whenever vbl_wait(..., 0) has work, timers included. Watch it
 * level-triggered, or call vbl_wait until it returns 0. It is the loop's, and is made by the first
 * call, which can fail. */
int vbl_loop_fd(vbl_loop *loop);

/* Raises VBL_WAKE, from any thread or a signal handler. The loop must stay open meanwhile. */
void vbl_wake(vbl_loop *loop);

/* Has the loop's thread call `function` once, inside vbl_wait or vbl_loop_close. Any thread may
 * post, but not a signal handler, and the loop must stay open meanwhile. Functions run in the order
 * in which they were posted, and before the VBL_WAKE of a later vbl_wake. They may call anything
 * but vbl_wait and vbl_loop_close on this loop, and the wait goes on afterwards. -ESHUTDOWN if the
 * loop is closing. */
int vbl_loop_post(vbl_loop *loop, void (*function)(void *context), void *context);

/* For a child that lives on after fork(): closes the library's descriptors that it inherited, so
 * that it keeps no port or connection of the parent's open. Call it before closing any yourself. */
void vbl_drop_inherited(void);

/* Makes a timer, which is stopped. It raises VBL_TIMER with `user`. */
int vbl_timer_open(vbl_loop *loop, void *user, vbl_timer **timer);

/* Fires after delay_ms, then every repeat_ms if that is positive. VBL_OFF as delay stops it. */
void vbl_timer_set(vbl_timer *timer, int delay_ms, int repeat_ms);

/* Frees the timer. That does not take back events that vbl_wait has already returned. */
void vbl_timer_close(vbl_timer *timer);

enum { VBL_IN = 1, VBL_OUT = 2 };

/* Raises VBL_READY with `user` while `fd` is ready for `events`: VBL_IN, VBL_OUT or both. An error
 * or hang-up counts as ready, and a regular file is always ready. One watch per descriptor. */
int vbl_watch_open(vbl_loop *loop, int fd, int events, void *user, vbl_watch **watch);

/* Changes the events to watch for; 0 is none. */
int vbl_watch_set(vbl_watch *watch, int events);

/* Frees the watch. The descriptor stays the caller's, to be closed after this. Events that vbl_wait
 * has already returned are not taken back. */
void vbl_watch_close(vbl_watch *watch);

/* ---- Listening and dialling ---- */

enum vbl_path_kind { VBL_SHM = 1, VBL_RDMA = 2, VBL_TCP = 4 };

/* "shm", "rdma", "tcp", or "none". */
const char *vbl_path_name(enum vbl_path_kind path);

/* A [VARIABLE] in the environment overrides its field, except that VERBLINE_PATHS can only take
 * paths away. Strings and data are copied. A listener's options are its connections' too. */
struct vbl_options {
    size_t size;
    void *user;     /* the connection's first user pointer */
    unsigned paths; /* those that may carry data, as VBL_SHM | ...; all [VERBLINE_PATHS] */
    bool stream;    /* this end receives with vbl_read, not as messages */
    int timeout_ms; /* for a dial, or for an incoming connection to be made; 5 s */
    int linger_ms;  /* how long a close may go without progress; 30 s */

    size_t max_message; /* the smaller of the two ends' holds; 64 MiB, at most 1 GiB */
    size_t send_queue;  /* unacknowledged bytes past which sends are refused; 4 MiB */
    size_t window;      /* bytes that the peer may send ahead of the reader; 4 MiB, 4 KiB least */
    size_t large;       /* messages this long or longer raise VBL_LARGE first; never */

    const char *node;      /* this end's id, shown to the peer */
    const char *peer_node; /* dial: fail with -ESTALE unless the listener has this id */
    const void *data;      /* dial: shown in VBL_REQUEST */
    size_t data_size;
    const char *source; /* dial: local IP address to dial from [VERBLINE_SOURCE] */

    int backlog;     /* listen: the kernel's queue; 1024 */
    int max_pending; /* listen: half-made connections; 256 (16 times that once accepted) */

    int tos;              /* type of service, 0 to 255 [VERBLINE_TOS] */
    int rdma_ack_timeout; /* 4.096 us * 2^n, n from 1 to 31 [VERBLINE_RDMA_ACK_TIMEOUT] */
    int rdma_retries;     /* 7; on a raw path 6 [VERBLINE_RDMA_RETRIES] */
    int rdma_rnr_retries; /* 7 [VERBLINE_RDMA_RNR_RETRIES] */
    int rdma_send_depth;  /* from 2 to the device's limit; 64 or 256 [VERBLINE_RDMA_SEND_DEPTH] */
    int rdma_recv_depth;  /* likewise [VERBLINE_RDMA_RECV_DEPTH] */

    int liveness_ms;     /* silence after which a path counts as lost; 5 s [VERBLINE_LIVENESS] */
    int resume_ms;       /* time to find another; the smaller holds; 30 s [VERBLINE_RESUME] */
    int ack_deadline_ms; /* give up on a peer that acknowledges nothing for so long; never */

    const char *key_file; /* both ends must hold this key, which encrypts; read by the call */
    bool encrypt;         /* with a key: encrypt shared memory too. Either end can ask for it */

    const char *networks; /* only such addresses: "10.0.0.0/8, fd00::/8"; any [VERBLINE_NETWORKS] */
    bool privileged_port; /* dial from a port below 1024 */

    /* Where queue pairs are exchanged over TCP. The defaults follow from its local address. */
    const char *rdma_device; /* [VERBLINE_RDMA_DEVICE] */
    int rdma_device_port;    /* [VERBLINE_RDMA_DEVICE_PORT] */
    int rdma_gid_index;      /* VBL_OFF is index 0 [VERBLINE_RDMA_GID_INDEX] */
    int rdma_service_level;  /* 0 to 15; tos is the traffic class [VERBLINE_RDMA_SERVICE_LEVEL] */
    int rdma_mtu;            /* 256 to 4096; the port's, or 1024 if raw [VERBLINE_RDMA_MTU] */

    /* Raw RDMA. There, max_message is the longest SEND of ours, and defaults to rdma_recv_size. */
    size_t rdma_recv_size;    /* of each of the rdma_recv_depth (here 32) receives; 128 KiB */
    int rdma_read_depth;      /* our READs in flight; 1, or if not raw what the devices take */
    int rdma_responder_depth; /* the peer's; likewise */

    /* The other local users that shared memory takes as peers: names and ids such as "alice, 1001",
     * or "any". Without it, shm:// takes another user only with a key [VERBLINE_USERS] */
    const char *users;
    vbl_keyring *keyring; /* in place of key_file */
    bool trust_network;   /* with a key: leave TCP and RDMA unencrypted, if both ends say so */
    bool confirm_eof;     /* see vbl_confirm_eof */
    /* tcp+raw: the protocol shows by itself what is cut short. So if the process ends without a
     * close, the kernel delivers what it has, where it would otherwise reset the connection. */
    bool framed;
    void *owner;        /* see vbl_event_owner */
    size_t large_depth; /* see vbl_receive_into; 1, at most 64 */

    /* Transfers and large messages spread over at most so many paths, or rails. The smaller of the
     * two ends' holds; 8, but 1 for a dial of an RDMA scheme [VERBLINE_RAILS] */
    int rails;
    int tcp_rails; /* dial: TCP connections to spread over, within `rails`; 1 [VERBLINE_TCP_RAILS]
                    */
    /* On shared memory, with a peer of the same user that sets it too: a VBL_BORROW of 16 KiB or
     * more, in one part and from vbl_region_alloc or vbl_region_map, is lent where it lies. It
     * raises no VBL_LARGE. Its VBL_SENT comes once the receiver has let go of it or has died. */
    bool lend;
    bool no_helper; /* a vbl_sock, a vbl_client or an RPC handle: leave VBL_HELPER off */
    /* listen: take the address from a listener of this user that set this too, and give it to the
     * next. No client is refused meanwhile, and the earlier one gets VBL_REPLACED. */
    bool restartable;
};

struct vbl_address_info {
    size_t size;
    char scheme[32];         /* in lower case, such as "rdma+raw"; "" for HOST:PORT */
    enum vbl_path_kind path; /* the one that the scheme names, or 0 */
    bool raw;                /* the scheme ends in +raw */
    char host[256];          /* without brackets; "" for every address; on shm:// the name */
    int port;                /* 0 on shm:// */
    char endpoint[272];      /* what follows the scheme, such as "[::1]:564" */
};

/* Takes an address apart as vbl_listen and vbl_dial do, and looks nothing up. One without a port
 * gets `default_port`, or is refused if that is VBL_OFF. -EINVAL for a bad address. */
int vbl_parse_address(const char *text, int default_port, struct vbl_address_info *info);

/* Listens; each dialler raises VBL_REQUEST.
 *
 * HOST:PORT takes shared memory, RDMA and TCP; rdma://HOST:PORT (RDMA-CM),
 * rdma-oob://HOST:PORT (queue pairs exchanged over TCP), rdma-xrc://HOST:PORT (XRC; -ENOTSUP on a
 * device without it), tcp://HOST:PORT and shm://NAME take one.
 * 0.0.0.0 is every IPv4 address; [::], * or no host is every address. A host name is looked up
 * before the call returns. If systemd has passed a socket for the address, that is used.
 *
 * tcp+raw://HOST:PORT is plain TCP, for peers that are not verbline. Messages are sent back to
 * back and arrive in pieces of any size, bytes count as acknowledged once the kernel has them, and
 * there is no hello, key or resuming.
 *
 * On rdma+raw:// and rdma-oob+raw:// one message is one SEND, acknowledged by the device, and a
 * receive is posted again at the next vbl_wait after its message. With the stream option, an empty
 * SEND is the end of the stream. On rdma+raw:// the data of a dial (at most 56 bytes), an accept
 * (196) and a reject (148) is RDMA-CM's private data, which may arrive padded with zeros. */
int vbl_listen(vbl_loop *loop, const char *address, const struct vbl_options *options,
               vbl_listener **listener);

/* Takes no more connections. Those already announced by VBL_REQUEST go on, and the address stays
 * bound for their changes of path until they end, or until this user listens on it again. That
 * listener then passes their new TCP paths on to this one. */
void vbl_listener_close(vbl_listener *listener);

/* Tells systemd of a service's state, such as "READY=1" or "STOPPING=1". It does nothing unless
 * that has asked for it. */
int vbl_notify(const char *state);

/* Whether a TCP client's first bytes are a verbline dialler's: 1, 0, or -EAGAIN if it takes more
 * to tell (12 always do). Any TLS hello counts, because a dialler with a key starts with one. */
int vbl_sniff(const void *data, size_t size);

/* Gives the listener a TCP socket that the caller accepted, with the bytes (at most 64 KiB) that
 * it has read from it. Unless the call fails, the socket is the library's. */
int vbl_adopt(vbl_listener *listener, int fd, const void *data, size_t size);

struct vbl_listener_info {
    size_t size;
    const char *address;                    /* as bound, in a form that vbl_dial takes */
    int port;                               /* 0 for shm:// */
    int rdma_port;                          /* 0 without RDMA; differs from port on iWARP */
    unsigned paths;                         /* those it can offer */
    const char *why_not_shm, *why_not_rdma; /* "" if offered */
};

/* Says where the listener is bound and what it offers. The strings last as long as it does. */
int vbl_listener_info(const vbl_listener *listener, struct vbl_listener_info *info);

/* Starts to connect; sends are queued meanwhile, and vbl_abort cancels. Fails at once only for a
 * bad address or option (-EINVAL), a forbidden path (-EPERM) or lack of memory. Otherwise
 * VBL_CONNECTED follows, or VBL_CLOSED with:
 *   -ENXIO         the name is unknown         -ENODEV     no RDMA device for the address
 *   -EHOSTUNREACH  no route                    -ETIMEDOUT  no answer within timeout_ms
 *   -ECONNREFUSED  nobody is listening         -EACCES     rejected; the event has the data
 *   -EPROTO        the peer is not verbline    -ESTALE     it is not options.peer_node
 *   -EBUSY         the listener is overloaded  -ENOMEM     memory cannot be pinned
 *   -ENOPROTOOPT   TCP is forbidden, and no other path could be had
 *   -ENOKEY        only one end has a key      -EKEYREJECTED  the keys differ
 *   -EPERM         shm:// is another user's    -EFBIG      ulimit -f is too low for shm://
 *   -EMSGSIZE      a send or write made meanwhile is over the listener's max_message */
int vbl_dial(vbl_loop *loop, const char *address, const struct vbl_options *options,
             vbl_conn **conn);

/* Answers a VBL_REQUEST; `data` reaches the dialler with its VBL_CONNECTED. Sends may follow at
 * once. A request that is unanswered after timeout_ms ends with -ETIMEDOUT. */
int vbl_accept(vbl_conn *conn, const void *data, size_t size);

/* Turns a VBL_REQUEST away; the dialler gets `data` with -EACCES. It counts as vbl_close, and the
 * VBL_CLOSED here has -ECANCELED. */
int vbl_reject(vbl_conn *conn, const void *data, size_t size);

/* Accepts for another loop, which may be running on another thread, and must stay open during the
 * call. On success the request's data is gone, and nobody may use the handle until its first event
 * on that loop, VBL_CONNECTED or VBL_CLOSED: set its user pointer before. New paths for it come in
 * through this loop's listener, so this loop has to keep running. */
int vbl_accept_on(vbl_loop *loop, vbl_conn *conn, const void *data, size_t size);

/* Writes a new random key to a new file with mode 0600. -EEXIST if there is one. */
int vbl_keygen(const char *file);

/* Reads a key file for a program that will dial again later, or will change its key. Each dial that
 * names the keyring gets the key that the file holds then, or the last good one if the file has
 * gone, is damaged, or was a pipe. A change of directory makes no difference. Any thread may use
 * it. */
int vbl_keyring_open(vbl_keyring **keyring, const char *file);

/* Adds a key that listeners accept too. Dials keep to the first. -ENOSPC past VBL_KEYS_MAX. */
int vbl_keyring_add(vbl_keyring *keyring, const char *file);

/* Reads its files again, but for pipes. Its listeners then accept just these keys, and its
 * connections go on and can resume with them. If any file is bad, it fails and the old keys stay.
 * A listen reloads it too, and ignores a failure. */
int vbl_keyring_reload(vbl_keyring *keyring);

/* Lets go of it. Connections and listeners keep it for as long as they need it, but a peer table
 * or anything else that dials by itself must be closed first. */
void vbl_keyring_close(vbl_keyring *keyring);

/* ---- Sending ---- */

enum {
    VBL_MORE = 1,   /* more follow: this may wait for them, at most until the next vbl_wait */
    VBL_BORROW = 2, /* do not copy: leave the buffer alone until VBL_SENT */
};

/* Queues one whole message, or none of it:
 *   -EAGAIN    the queue is full; VBL_WRITABLE follows, and room is then kept for one message
 *              about as long as the longest that was refused, or longer. An empty queue takes any
 *              allowed size
 *   -EMSGSIZE  longer than max_message
 *   -EPIPE     the connection is shut down, closed or has ended
 *   -ENOTCONN  the request has not been accepted yet
 * With VBL_BORROW, the token of its VBL_SENT is `data`. */
int vbl_send(vbl_conn *conn, const void *data, size_t size, int flags);

struct vbl_part {
    const void *data;
    size_t size;
    int flags; /* 0 or VBL_BORROW */
};

/* One message from several buffers; VBL_BORROW in `flags` borrows them all. If any is borrowed, one
 * VBL_SENT with `token` follows. It fails as vbl_send does. */
int vbl_sendv(vbl_conn *conn, const struct vbl_part *parts, size_t count, void *token, int flags);

/* Lends `size` bytes of the send queue to build a message in, or fails as vbl_send does. Any call
 * on the connection or its loop but vbl_commit drops the reservation. */
int vbl_reserve(vbl_conn *conn, size_t size, void **room);

/* Sends the first `size` bytes of the reserved room as one message. `flags` is 0 or VBL_MORE. */
int vbl_commit(vbl_conn *conn, size_t size, int flags);

/* Copies as much as the queue takes and returns how much, or fails as vbl_send does. VBL_WRITABLE
 * follows a short write too. `flags` is 0 or VBL_MORE. */
ssize_t vbl_write(vbl_conn *conn, const void *data, size_t size, int flags);

/* Bytes not yet acknowledged, counting 4 of framing for each message. */
size_t vbl_queued(const vbl_conn *conn);

/* ---- Receiving ---- */

/* Stream mode: returns the bytes copied, 0 at the end of the stream, -EAGAIN if there are none
 * yet, or the error that ended the connection. */
ssize_t vbl_read(vbl_conn *conn, void *buffer, size_t size);

/* After VBL_LARGE: the message, less its first `skip` bytes (at most VBL_HEAD_SIZE), goes to
 * `buffer`, which is the library's until the VBL_MESSAGE that points to it, or VBL_CLOSED. Call
 * it before the next vbl_wait, or pause until then; otherwise the library finds a buffer.
 *
 * With a large_depth above 1, VBL_LARGE may come while up to large_depth - 1 earlier messages are
 * still on their way, so each needs a buffer of its own. Messages still arrive in order. */
int vbl_receive_into(vbl_conn *conn, void *buffer, size_t skip);

/* Stops delivery, and in time the sender. `from` is NULL, or points into the array that the last
 * vbl_wait filled: that message and the connection's later ones in the array are put back, and
 * their events become VBL_NONE. A paused connection with undelivered data holds VBL_CLOSED back;
 * a refused send still gets its VBL_WRITABLE when the connection ends. */
int vbl_pause(vbl_conn *conn, struct vbl_event *from);

/* Lets delivery go on, starting with what was put back. */
void vbl_unpause(vbl_conn *conn);

/* Acknowledges what has arrived, as the loop does before it sleeps. A program that may not call
 * vbl_wait again for long needs this, or its peer cannot close meanwhile. */
void vbl_acknowledge(vbl_conn *conn);

/* ---- Reading and writing a peer's memory ---- */

enum {
    VBL_REMOTE_READ = 1,
    VBL_REMOTE_WRITE = 2,
    VBL_LOCAL_WRITE = 4, /* the sink of a read */
    VBL_UNLISTED = 8,    /* only calls that name the region use it, and so no message does */
};

/* Sets memory aside for the connections of any loop. A device pins it once, at its first use there.
 * The region is closed with `loop`, or if that is NULL only by vbl_region_close.
 *
 * On RDMA, a VBL_BORROW from a region is sent from where it lies. One of 64 KiB or more need not be
 * copied at all if vbl_receive_into names a buffer in a region with VBL_LOCAL_WRITE. */
int vbl_region_open(vbl_loop *loop, void *memory, size_t size, int rights, vbl_region **region);

/* As vbl_region_open, with zeroed, page-aligned memory that goes with the region. A peer on shared
 * memory can use it without this loop's help. */
int vbl_region_alloc(vbl_loop *loop, size_t size, int rights, void **memory, vbl_region **region);

/* As vbl_region_alloc, but it maps the first `size` bytes of a memfd that is sealed against
 * shrinking (-EINVAL otherwise). The descriptor stays the caller's, and may be closed. */
int vbl_region_map(vbl_loop *loop, int fd, size_t size, int rights, void **memory,
                   vbl_region **region);

/* When it returns 0, no device touches the memory again. -EBUSY until its grants and transfers have
 * had their events. Messages that borrow it or are received into it must be over too. */
int vbl_region_close(vbl_region *region);

/* Lets the peer read or write `size` bytes of the region, from `memory` on. Send it the handle,
 * which is never 0, in a later message. It holds on this connection alone, on any path. -ENOSPC
 * past 131,072, or past 4096 while dialling or with a peer that runs 0.1.0. */
int vbl_grant(vbl_conn *conn, vbl_region *region, void *memory, size_t size, int rights,
              uint64_t *handle);

/* Every grant ends with one VBL_REVOKED, after this call or before VBL_CLOSED. From then on the
 * peer cannot touch the memory. Only if we end a connection while its peer is copying memory that
 * it has mapped is the status -EBUSY: that copy may still finish.
 *
 * A write that the revocation stops raises VBL_REFUSED here, before any message that the peer sent
 * after that write; a batch raises one, for the first handle that is refused. So a message with no
 * VBL_REFUSED before it vouches for the earlier writes that the peer has not cancelled. */
int vbl_revoke(vbl_conn *conn, uint64_t handle);

struct vbl_transfer {
    vbl_region *region;
    void *local;     /* inside the region */
    size_t size;     /* at most 1 GiB */
    uint64_t handle; /* on raw RDMA, the peer's key */
    uint64_t remote; /* the offset in the grant; on raw RDMA, the peer's address */
    void *token;
};

/* Copies from the peer's memory to `local`. Reads and writes finish in order, each with one
 * VBL_DONE. A change of path repeats the part that was unfinished.
 *   -EBADF   the handle is unknown, another connection's or revoked; VBL_DONE can say so too
 *   -ERANGE  the bytes are outside the grant      -EACCES  it lacks the right
 *   -EAGAIN  1024 are under way; try again after a VBL_DONE
 * On raw RDMA they queue and are refused as sends are, and a wrong key, range or right ends the
 * connection. A read fails there with -EINVAL if the connection is known to allow no READs. */
int vbl_remote_read(vbl_conn *conn, const struct vbl_transfer *transfer);

/* Copies from `local` to the peer's memory, with the order and the errors of vbl_remote_read. A
 * message that is sent after a write arrives after that has landed, unless it is cancelled. */
int vbl_remote_write(vbl_conn *conn, const struct vbl_transfer *transfer);

struct vbl_range {
    vbl_region *region;
    void *local; /* inside the region */
    size_t size;
    uint64_t handle;
    uint64_t remote; /* the offset in the grant */
};

struct vbl_batch_options {
    size_t size;
    void *token;
    int timeout_ms; /* then the batch ends as if cancelled, but with -ETIMEDOUT; never */
    /* Unless this is NULL, the owner gets it as a message if, and after, every range has landed.
     * It is copied. It keeps its place among the sends, so later ones wait for the batch. */
    const void *message;
    size_t message_size;
    size_t *bad_range; /* unless NULL, gets the index of a range that fails the call */
};

/* Reads a batch of any number of ranges, with one VBL_DONE. It counts as one transfer, and its
 * ranges land in no set order. The list is copied, and neighbouring ranges are merged. Nothing
 * moves if the call fails, as vbl_remote_read would for any range, or as vbl_send would for the
 * message. -ENOTSUP on a raw path. */
int vbl_remote_readv(vbl_conn *conn, const struct vbl_range *ranges, size_t count,
                     const struct vbl_batch_options *options);

/* Writes a batch in the same way. */
int vbl_remote_writev(vbl_conn *conn, const struct vbl_range *ranges, size_t count,
                      const struct vbl_batch_options *options);

/* Stops the unfinished reads and writes that have this token; -ENOENT if there is none. Any part of
 * one may have moved. Its VBL_DONE may overtake earlier ones, and nothing touches the local memory
 * after it. With -ECANCELED, nothing more lands at the owner either. With -EINPROGRESS the outcome
 * is unknown: the owner has not confirmed that in time, so a write may still land.
 * Later messages go on, so only a batch's own message shows that a batch with a deadline landed. */
int vbl_remote_cancel(vbl_conn *conn, void *token);

/* ---- Raw RDMA ----
 * On other paths, and while dialling, these fail with -ENOTSUP. */

/* Receives that are posted from now on have this size, and there are this many: at most the
 * rdma_recv_depth that the connection was made with. Before vbl_accept, it sets the first ones. */
int vbl_resize_receives(vbl_conn *conn, size_t size, int depth);

/* Opens the whole region to raw peers on the connection's device, which address it by its address
 * here and this key. vbl_region_close revokes the key. */
int vbl_region_key(vbl_conn *conn, vbl_region *region, uint32_t *key);

/* ---- Ending ---- */

/* Half-close: nothing more will be sent, and the peer gets VBL_EOF. */
int vbl_shutdown(vbl_conn *conn);

/* Tells the peer that this program has dealt with all that it sent, as by writing it to a file.
 * -EINVAL until the end of the stream has been read. After that vbl_close confirms it too, and so
 * it does earlier if all of the peer's messages came before the last vbl_wait. A program that could
 * not deal with them calls vbl_abort.
 *
 * With the confirm_eof option, VBL_SHUTDOWN follows vbl_shutdown. If the peer has that option too,
 * the event comes once the peer's program has confirmed, and the connection cannot end with status
 * 0 before that. With any other peer it comes once everything is acknowledged. */
int vbl_confirm_eof(vbl_conn *conn);

/* Delivers what is queued, drops what has not been read, and ends the connection.
 *
 * Every connection gets one VBL_CLOSED, whoever ended it. Its status is 0 if the end was orderly
 * and everything sent was acknowledged, -ETIMEDOUT if the linger ran out with delivery unknown,
 * -EPIPE if the peer closed before it took or confirmed everything, -ECONNRESET if the peer
 * aborted, died or could not be reached again, -EBADMSG if encrypted data was changed on the way,
 * -ECANCELED after vbl_abort, or a dial's error. Missing ack_deadline_ms is -ETIMEDOUT too.
 * vbl_conn_info has the sentence.
 *
 * The handle is freed by the first vbl_wait after both VBL_CLOSED and a call to vbl_close or
 * vbl_abort. Until then either may be called again, so `case VBL_CLOSED: vbl_close(conn)` is
 * always right. */
void vbl_close(vbl_conn *conn);

/* Ends the connection at once, at any stage. */
void vbl_abort(vbl_conn *conn);

/* Fails the path in use, to test resuming. -ENOTCONN with none; -ENOTSUP if it cannot resume. */
int vbl_drop_path(vbl_conn *conn);

/* ---- Asking ---- */

/* Sets the `user` of the connection's events, also of those that the last vbl_wait returned. If
 * that returned any, their array must still exist. */
void vbl_set_user(vbl_conn *conn, void *user);

/* The `owner` option of the event's connection, or NULL if it has no connection on this loop. A
 * library that shares a loop with its program sets that option, and so can pick out its own events
 * from those that the last vbl_wait returned. */
void *vbl_event_owner(const vbl_loop *loop, const struct vbl_event *event);

struct vbl_rail_info {
    char device[64]; /* or "" */
    char local[VBL_ADDRESS_MAX], remote[VBL_ADDRESS_MAX];
    uint64_t bytes; /* of our reads and writes, and of the large messages that we have fetched */
};

struct vbl_conn_info {
    size_t size;
    enum vbl_path_kind path; /* the one in use or last used; 0 before there is any */
    unsigned epoch;          /* how many paths have carried the connection */
    const char *local, *remote;
    const char *device; /* the RDMA device, or "" */
    const char *peer_node;
    const char *why_not_shm, *why_not_rdma; /* "" unless that path is better than `path` */
    const char *stage;                      /* the step that a dial is at, or stopped at */
    const char *error;                      /* why it ended, or "" */
    size_t max_message;
    uint64_t acknowledged; /* bytes of all that was sent, counted as vbl_queued does */
    bool resuming;         /* the path is lost, and another is being sought */
    bool keyed, encrypted;
    const char *manager; /* of an RDMA path: "rdma-cm", "oob" or "xrc"; else "" */
    /* For "oob", else "" and 0: */
    const char *qp_state;                     /* "RESET", "INIT", "RTR" or "RTS" */
    const char *local_record, *remote_record; /* LID:QPN:PSN:PEER_QPN:GID */
    int mtu;
    const struct vbl_rail_info *rails; /* while it spreads over several: those, the main first */
    size_t rail_count;
};

/* Says which path the connection has, and why not a better one. No string is NULL. They last until
 * the next vbl_wait. */
int vbl_conn_info(const vbl_conn *conn, struct vbl_conn_info *info);

struct vbl_counters {
    size_t size;
    uint64_t messages_sent, messages_received;
    uint64_t bytes_sent, bytes_received; /* payload only */
    uint64_t doorbells;                  /* transfers handed to a device, a socket or a ring */
    uint64_t credit_stalls;              /* times that data had to wait for the peer's credit */
    uint64_t handshake_errors;           /* paths that failed to come up or were turned away */
    uint64_t queue_pairs;                /* live now; on XRC, paths */
    uint64_t transfers;                  /* our reads and writes that succeeded, raw ones apart */
    uint64_t direct_bytes; /* of those and of large messages, moved without the path's buffers */
    uint64_t connections;  /* loop only: handles live now */
    uint64_t pinned_bytes; /* loop only: registered now */
    uint64_t extra_rails;  /* live now, beside the main paths */
    uint64_t rails_lost;   /* of those */
    uint64_t rail_bytes;   /* that this end has read or written on those */
    uint64_t lent_bytes;   /* of messages that this end has lent */
};

/* What one connection has done so far. */
int vbl_conn_counters(const vbl_conn *conn, struct vbl_counters *counters);

/* The loop's totals, with the connections that have ended. */
int vbl_loop_counters(const vbl_loop *loop, struct vbl_counters *counters);

/* The counters of any number of loops as one text in Prometheus's format. Open, add each loop once,
 * take the text, and close. It may go from thread to thread, so that each adds its own loop. */
int vbl_metrics_open(vbl_metrics **metrics);

/* Adds the loop's counters as they are now, and its open connections by peer (256 peers at
 * most). */
void vbl_metrics_add(vbl_metrics *metrics, const vbl_loop *loop);

/* Adds `value` to a series of the program's own. `type` is "counter", "gauge" or "histogram", and
 * `series` is what follows the name, such as "" or "_sum{op=\"get\"}". Nothing is escaped. */
void vbl_metrics_put(vbl_metrics *metrics, const char *name, const char *type, const char *help,
                     const char *series, double value);

/* Renders all that was added. The text lasts until the next call on `metrics`. */
int vbl_metrics_text(vbl_metrics *metrics, const char **text);

/* Frees it, with its text. */
void vbl_metrics_close(vbl_metrics *metrics);

struct vbl_gid_info {
    int index;
    char address[48];
    char type[16];      /* "RoCE v2", "RoCE v1", "InfiniBand" or "iWARP" */
    char interface[16]; /* or "" */
};

struct vbl_feature_info {
    const char *name;   /* inline, gather, srq, windows, xrc, read_depth or relaxed_ordering */
    const char *reason; /* why it is refused, or how it is known to work */
    unsigned amount;    /* 0 if it is refused; else bytes, parts or READs, or 1 */
};

struct vbl_port_info {
    size_t size;
    const char *device;
    const char *transport; /* "RoCE", "InfiniBand", "iWARP" or "other" */
    const char *file;      /* the device file */
    int error;             /* negative errno if the device cannot be opened; the rest is then 0 */
    int port;
    bool active;
    const char *state;
    int mtu, max_mtu;
    const struct vbl_gid_info *gids;
    size_t gid_count;
    const char *driver, *firmware;
    const char *why_not; /* "" unless the device can carry no connection; it then has no features */
    const struct vbl_feature_info *features;
    size_t feature_count;
};

/* Calls `visit` for each port of each RDMA device, whose features it tries out. `port` and all that
 * it points to last until that returns. Returns how many calls it made. */
int vbl_survey(void (*visit)(void *context, const struct vbl_port_info *port), void *context);

/* ---- The peer table ----
 * Peers by id, each with one connection that the table dials, redials and closes.
 *
 * A peer starts idle, and the first send or vbl_peer_dial dials it. VBL_PEER_UP and VBL_PEER_DOWN
 * stand for that connection's VBL_CONNECTED and VBL_CLOSED; its other events come as usual, with
 * the peer's user pointer. Between the two, any call but vbl_close and vbl_set_user may be made on
 * it. A peer is down when its connection has ended, or when no address could be reached; the table
 * then keeps dialling. */

struct vbl_peers_options {
    size_t size;
    const struct vbl_options *connection; /* for all of them; `node`, our id, must be set */
    uint32_t version, oldest_version;     /* of the caller's protocol; the ranges must overlap */
    int backoff_ms, max_backoff_ms;       /* between rounds of dialling, jittered; 100 ms, 5 s */
};

/* Makes an empty table. -EINVAL without a node id of our own. */
int vbl_peers_open(vbl_loop *loop, const struct vbl_peers_options *options, vbl_peers **peers);

/* Removes every peer and closes the table's listeners. */
void vbl_peers_close(vbl_peers *peers);

/* Takes the connections of peers in the table. Any other dialler raises VBL_REQUEST. `listener`
 * may be NULL. */
int vbl_peers_listen(vbl_peers *peers, const char *address, vbl_listener **listener);

/* Adds a peer, which has no address yet. `peer` may be NULL. -EEXIST if the id is in the table. */
int vbl_peer_add(vbl_peers *peers, const char *id, void *user, vbl_peer **peer);

/* The peer with this id, or NULL. */
vbl_peer *vbl_peer_find(const vbl_peers *peers, const char *id);

/* Closes its connection in good order and frees it. Only VBL_SENT, VBL_DONE and VBL_REVOKED can
 * still come. */
void vbl_peer_remove(vbl_peer *peer);

/* Replaces the addresses (at most 16), which are tried in turn. A connection that is up stays.
 * A raw address has no hello, so the id and version are not checked there. */
int vbl_peer_set_addresses(vbl_peer *peer, const char *const *addresses, size_t count);

/* Dials an idle peer without waiting for the first send. */
void vbl_peer_dial(vbl_peer *peer);

/* As vbl_send, without VBL_BORROW. Messages wait while an idle peer is dialled; if that queue is
 * full (-EAGAIN), try again after VBL_PEER_UP. A peer that is down refuses with -EHOSTDOWN. */
int vbl_peer_send(vbl_peer *peer, const void *data, size_t size, int flags);

/* The peer's connection, or NULL unless it is up. */
vbl_conn *vbl_peer_conn(const vbl_peer *peer);

/* ---- Blocking clients ----
 * One connection with a loop of its own, which has VBL_HELPER unless the option no_helper is set.
 * timeout_ms is -1 for no limit. After -ETIMEDOUT the connection is still good. */

/* Connects, and returns once the path is chosen. It fails as vbl_dial does. */
int vbl_sock_dial(vbl_sock **sock, const char *address, const struct vbl_options *options);

/* Returns once the whole message has left. After -ETIMEDOUT none of it was queued; if it was
 * queued but has not all left by then, the result is 0 and later calls send the rest. */
int vbl_sock_send(vbl_sock *sock, const void *data, size_t size, int timeout_ms);

/* Returns 1 with a message that is lent until the next call on `sock`, or 0 at the end. */
int vbl_sock_recv(vbl_sock *sock, const void **data, size_t *size, int timeout_ms);

/* For vbl_conn_info, vbl_conn_counters and vbl_shutdown. */
vbl_conn *vbl_sock_conn(vbl_sock *sock);

/* Waits until everything is acknowledged, frees `sock`, and returns VBL_CLOSED's status. */
int vbl_sock_close(vbl_sock *sock);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
