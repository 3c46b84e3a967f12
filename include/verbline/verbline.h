/* verbline: RDMA connections that behave like sockets.
 *
 * Terms.  A loop is the event loop that runs one thread's connections. A path is what carries a
 * connection: shared memory, RDMA or TCP. The dialler is the end that connects, and the listener is
 * the end that accepts. A raw address is one whose peer does not speak verbline's protocol.
 *
 * Errors.  A call that fails returns a negative errno, and vbl_last_error() then returns a sentence
 * with the cause and the cure. A failed call raises no event and keeps none of its arguments.
 *
 * Threads.  A loop and everything made from it belong to one thread at a time. Other threads may
 * call only vbl_wake and vbl_loop_post on it, or name it in vbl_accept_on. Regions belong to the
 * process, and any thread may use or close one.
 *
 * Forks.  Loops stay with the parent. The child may exit, exec, or open loops of its own. On an
 * inherited loop it may call only vbl_loop_close, which does nothing there. Every descriptor of the
 * library's is close-on-exec.
 *
 * Handles.  A call that creates a handle returns it through its last argument, or through its first
 * if it takes no other handle. A call that closes, aborts or removes a handle ignores NULL.
 *
 * Structs.  A struct whose first field is `size` may grow in later versions, so declare it with
 * VBL_INIT. The other structs never change, and VBL_INIT is not for them. An option that is 0 has
 * its default, and so does every option if the struct is NULL. To set an int option to zero or
 * none, use VBL_OFF. In C++, write `struct` before a name that a function shares, such as
 * vbl_conn_info.
 *
 * Linking.  The library loads rdma-core when it first needs it, from the usual places, including
 * LD_LIBRARY_PATH. A program need not link rdma-core, but may if it uses verbs itself. */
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

/* Sets a struct's size and the fields given, and zeroes the rest. Strict C11 needs the comma even
 * if no field follows. C++17 has no designated initialisers, so use the last form there.
 *   struct vbl_options options = VBL_INIT(options, .stream = true);
 *   struct vbl_conn_info info = VBL_INIT(info, );
 *   struct vbl_conn_info info{}; info.size = sizeof info; */
#define VBL_INIT(name, ...)                                                                        \
    {                                                                                              \
        .size = sizeof(name), __VA_ARGS__                                                          \
    }

#define VBL_OFF (-1)        /* Sets an option to zero or none. */
#define VBL_SPIN (-2)       /* As a timeout, makes vbl_wait poll but never sleep. */
#define VBL_DATA_MAX 1024   /* The most bytes that a dial, an accept or a reject carries. */
#define VBL_NODE_MAX 64     /* The most bytes in a node id. */
#define VBL_ADDRESS_MAX 128 /* The most bytes in an address as text, with its NUL. */
#define VBL_HEAD_SIZE 256   /* How many bytes of a message VBL_LARGE shows. */
#define VBL_KEYS_MAX 4      /* The most keys in a keyring. */
#define VBL_RAILS_MAX 8     /* The most paths that one connection uses at once. */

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

/* Returns the version of the library that is running, such as "0.2.0". */
const char *vbl_version(void);

/* Returns a sentence that says why this thread's last failed call failed. It is valid until the
 * thread's next failure. */
const char *vbl_last_error(void);

/* Sets the sentence that vbl_last_error returns, formatted as by printf, and returns `error`. It is
 * for libraries that are built on this one. The arguments may include vbl_last_error(). */
int vbl_fail(int error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Parses a size as the environment and the command write it, such as "64", "4k", "1Mi" or "1MiB".
 * Every unit is a power of 1024. Fails with -EINVAL if the text is not a size. */
int vbl_parse_size(const char *text, size_t *bytes);

/* Parses a time such as "500ms", "2s", "5sec" or "1m30s" into milliseconds. A bare number is in
 * seconds, and "off" is a time of 0. Fails with -EINVAL if the text is not a time. */
int vbl_parse_time(const char *text, int *ms);

/* ---- The loop ---- */

enum vbl_event_type {
    VBL_NONE, /* Skip this event: vbl_pause has put its message back. */
    /* Someone has dialled, and `data` is what they sent with the dial. Answer with vbl_accept or
     * vbl_reject, now or later. */
    VBL_REQUEST,
    /* The path has been chosen. Both ends get this, and the dialler's has the accept's data. */
    VBL_CONNECTED,
    VBL_MESSAGE, /* A message has arrived, in `data` and `size`. */
    /* A message of `size` bytes has begun to arrive, and `data` has its first VBL_HEAD_SIZE bytes.
     * See vbl_receive_into. */
    VBL_LARGE,
    /* In stream mode, vbl_read has bytes. This repeats until you read them or pause. */
    VBL_READABLE,
    VBL_EOF, /* The peer has called vbl_shutdown, and all that it sent has been delivered. */
    /* This comes once after a refused send, which would no longer fail with -EAGAIN. */
    VBL_WRITABLE,
    /* The buffers of a VBL_BORROW send may be reused, and `data` is its token. A negative status
     * means that the connection has ended. */
    VBL_SENT,
    VBL_PATH,   /* The connection has moved to another path. */
    VBL_CLOSED, /* This is the last event of every connection. See vbl_close. */
    VBL_TIMER,  /* A timer has fired, and `user` is the timer's. */
    VBL_READY,  /* A watch is ready. `user` is the watch's, and `status` has VBL_IN and VBL_OUT. */
    VBL_WAKE,   /* vbl_wake has been called, once or more. */
    /* A remote read or write is over, and `data` is its token. A negative status says why it
     * failed. See vbl_remote_cancel. */
    VBL_DONE,
    VBL_REVOKED, /* The peer has lost its grant of `size` bytes at `data`. See vbl_revoke. */
    VBL_PEER_UP, /* A peer is up. `user` is the peer's, and `conn` is its connection. */
    /* A peer is down. `status` is the errno, `data` is a sentence with the cause, and `size` counts
     * the queued bytes that may have been lost. */
    VBL_PEER_DOWN,
    /* The path is lost, and `data` is a sentence with the cause. VBL_PATH or VBL_CLOSED follows. */
    VBL_RESUMING,
    /* With the option confirm_eof: the peer has all that was sent, and our vbl_shutdown too. */
    VBL_SHUTDOWN,
    /* The peer has tried to write to a revoked grant. `data` points to the handle. */
    VBL_REFUSED,
    /* Another listener has taken over a restartable listener's address. `user` is the one in the
     * old listener's options. */
    VBL_REPLACED,
};

/* data is lent to the program: it is valid only until the next vbl_wait. It has no particular
 * alignment. */
struct vbl_event {
    enum vbl_event_type type;
    int status;
    vbl_conn *conn;
    void *user;
    const void *data;
    size_t size;
};

/* If VERBLINE_LOG is error, warning, info or debug in the environment, every loop also writes its
 * log to standard error. If it is unset or off, the library prints nothing. Any other value makes
 * vbl_loop_open fail with -EINVAL. */
enum vbl_log_level { VBL_LOG_ERROR = 1, VBL_LOG_WARNING, VBL_LOG_INFO, VBL_LOG_DEBUG };

/* These are a loop's flags.
 *
 * With VBL_HELPER, a helper thread runs the loop once the program has stayed away from vbl_wait for
 * 5 to 10 ms, and steps aside for any call. It serves the peers' reads and writes, receives and
 * acknowledges messages up to the window, and resumes connections. New clients, events and posted
 * functions wait for the program. The data of the last events stays valid until the program's next
 * wait, even across a resume.
 *
 * The helper blocks all signals and calls no function of the program's. It keeps up to 256 lines
 * for the `log` callback until the next wait, and counts the rest. It does not run between
 * vbl_reserve and vbl_commit. It ends with its loop, so close the loop before the program's last
 * thread calls pthread_exit.
 *
 * With a helper, each call takes a lock, and short messages are copied out of the path's buffers. A
 * loop without one takes no lock. */
enum {
    VBL_INTERRUPTIBLE = 1, /* A signal ends a wait. See vbl_wait. */
    VBL_HELPER = 2,        /* The loop has a helper thread. [VERBLINE_HELPER] */
};

/* An environment variable that is named in brackets overrides its field. */
struct vbl_loop_options {
    size_t size;
    /* The most memory that the loop pins for RDMA buffers. RDMA needs at least 128 KiB, and an idle
     * connection pins 24 KiB. Default: 256 MiB. [VERBLINE_PINNED_BUDGET] */
    size_t pinned_budget;
    /* The most memory for large messages that are still arriving. Default: 256 MiB. */
    size_t reassembly_budget;
    /* How long one message may hold that memory while others wait for it. Default: 30 s. */
    int reassembly_timeout_ms;
    /* How long a wait polls before it sleeps. Unless this is off, a slow RDMA device may be polled
     * for up to 1 ms. Default: 50 us, or none on a machine with one CPU. [VERBLINE_SPIN_US] */
    int spin_us;
    /* This callback gets each line of the log, on the loop's thread, whatever VERBLINE_LOG says. It
     * must not call the library. Default: none. */
    void (*log)(void *context, enum vbl_log_level level, const char *line);
    void *log_context; /* The first argument of `log`. */
    /* The most detailed level that `log` gets. Default: VBL_LOG_INFO. */
    enum vbl_log_level log_level;
    uint64_t flags; /* VBL_INTERRUPTIBLE, VBL_HELPER or both. Default: neither. */
};

/* Creates a loop, which runs one thread's listeners, connections, timers and watches. */
int vbl_loop_open(vbl_loop **loop, const struct vbl_loop_options *options);

/* Frees the loop and everything made from it. Connections that are closing may finish first, which
 * can take their linger_ms, and all others are aborted. The call also waits for peers to release
 * lent messages, unless those lie in memory that vbl_region_alloc made for this loop. */
void vbl_loop_close(vbl_loop *loop);

/* Does the loop's work, stores up to `max` events, and returns how many. It returns 0 after
 * timeout_ms, and a timeout of -1 waits for ever. With VBL_SPIN it polls for spin_us, and returns
 * where another wait would go to sleep.
 *
 * A signal does not end the wait, unless the loop has VBL_INTERRUPTIBLE. On such a loop, a signal
 * that interrupts the sleep gives -EINTR if there is no event to return, as in epoll_wait(2). So
 * does being stopped and continued. A signal that is handled while the loop is awake goes
 * unnoticed, so a handler that must never be missed should call vbl_wake. */
int vbl_wait(vbl_loop *loop, struct vbl_event *events, int max, int timeout_ms);

/* Returns a descriptor that is readable whenever vbl_wait(..., 0) has work to do, timers included.
 * Watch it level-triggered, or call vbl_wait until that returns 0. The descriptor belongs to the
 * loop. The first call creates it, and so can fail. */
int vbl_loop_fd(vbl_loop *loop);

/* Raises VBL_WAKE. Any thread or signal handler may call it. The loop must stay open during the
 * call. */
void vbl_wake(vbl_loop *loop);

/* Makes the loop's thread call `function` once, inside vbl_wait or vbl_loop_close. Any thread may
 * post, but a signal handler may not, and the loop must stay open during the call. Fails with
 * -ESHUTDOWN if the loop is closing.
 *
 * Functions run in the order in which they were posted, and before the VBL_WAKE of a later
 * vbl_wake. They may call anything but vbl_wait and vbl_loop_close on this loop. The wait continues
 * afterwards. */
int vbl_loop_post(vbl_loop *loop, void (*function)(void *context), void *context);

/* Closes the library's descriptors that a child has inherited through fork(), so that the child
 * keeps none of the parent's ports or connections open. Call it in a child that neither exits nor
 * execs, before you close any descriptor yourself. It leaves librdmacm's own two descriptors for
 * each RDMA device, which hold no port or connection. */
void vbl_drop_inherited(void);

/* Creates a timer, which is stopped at first. When it fires, it raises VBL_TIMER with `user`. */
int vbl_timer_open(vbl_loop *loop, void *user, vbl_timer **timer);

/* Makes the timer fire after delay_ms, and then every repeat_ms if that is positive. A delay of
 * VBL_OFF stops it. */
void vbl_timer_set(vbl_timer *timer, int delay_ms, int repeat_ms);

/* Frees the timer. Events that vbl_wait has already returned are not withdrawn. */
void vbl_timer_close(vbl_timer *timer);

enum { VBL_IN = 1, VBL_OUT = 2 };

/* Raises VBL_READY with `user` while `fd` is ready for `events`, which is VBL_IN, VBL_OUT or both.
 * An error or a hang-up counts as ready, and a regular file is always ready. A descriptor can have
 * only one watch. */
int vbl_watch_open(vbl_loop *loop, int fd, int events, void *user, vbl_watch **watch);

/* Changes the events to watch for. With 0, it watches for none. */
int vbl_watch_set(vbl_watch *watch, int events);

/* Frees the watch. The descriptor stays the caller's, who should close it only after this call.
 * Events that vbl_wait has already returned are not withdrawn. */
void vbl_watch_close(vbl_watch *watch);

/* ---- Listening and dialling ---- */

enum vbl_path_kind { VBL_SHM = 1, VBL_RDMA = 2, VBL_TCP = 4 };

/* Returns "shm", "rdma", "tcp" or "none". */
const char *vbl_path_name(enum vbl_path_kind path);

/* These are the options of a dial or a listener. A listener's options apply to its connections too.
 * The library copies the strings and the data. An environment variable that is named in brackets
 * overrides its field. A bad value fails the call with -EINVAL and a sentence that names it. */
struct vbl_options {
    size_t size;
    void *user; /* The connection's first user pointer. Default: NULL. */
    /* The paths that may carry data, such as VBL_SHM | VBL_TCP. The variable can only take paths
     * away. Default: all three. [VERBLINE_PATHS] */
    unsigned paths;
    bool stream; /* This end receives bytes with vbl_read, and not messages. Default: false. */
    /* How long a dial or an incoming connection may take to be made, from 1 ms. Default: 5 s. */
    int timeout_ms;
    int linger_ms; /* How long a close may go without progress, or VBL_OFF. Default: 30 s. */

    /* The longest message, from 1 byte to 1 GiB. The smaller of the two ends' values applies.
     * Default: 64 MiB, or rdma_recv_size on raw RDMA, where it is the longest SEND of ours. */
    size_t max_message;
    /* Sends are refused once this many bytes are unacknowledged. See vbl_send. Default: 4 MiB. */
    size_t send_queue;
    /* How many bytes the peer may send ahead of the reader, from 4 KiB to 1 GiB. The smaller of the
     * two ends' values applies. Default: 4 MiB. */
    size_t window;
    /* A message of this size or more raises VBL_LARGE first. A size under 256 counts as 256.
     * Default: no message does. */
    size_t large;

    /* This end's id, of up to VBL_NODE_MAX bytes, which the peer can see. Default: none. */
    const char *node;
    /* A dial fails with -ESTALE unless the listener has this id. Default: any id will do. */
    const char *peer_node;
    /* A dial carries these bytes, at most VBL_DATA_MAX, to the VBL_REQUEST. Default: none. */
    const void *data;
    size_t data_size;
    /* The local IP address to dial from. Default: the route's. [VERBLINE_SOURCE] */
    const char *source;

    int backlog; /* The length of a listener's queue in the kernel. Default: 1024. */
    /* How many handshakes a listener has under way on each kind of path. Further clients wait in
     * the kernel's backlog. As many requests may be unanswered, 16 times as many accepted
     * connections may be choosing a path, and 256 times as many in the process may be resuming.
     * Past that, new clients get -EBUSY. Default: 256. */
    int max_pending;

    /* The type of service or traffic class, from 0 to 255. Default: 0, or on RoCE the port's
     * default_roce_tos. [VERBLINE_TOS] */
    int tos;
    /* A device waits 4.096 us times 2^n for an acknowledgement, where n is this number, from 1 to
     * 31. Default: the kernel's, or 18 without RDMA-CM. [VERBLINE_RDMA_ACK_TIMEOUT] */
    int rdma_ack_timeout;
    /* How often a device retries after that timeout (retry_count), from 0 to 7. On Soft-RoCE, 7
     * means for ever. A raw listener uses its own value, and not the dialler's. Default: 7, or 6 on
     * a raw path. [VERBLINE_RDMA_RETRIES] */
    int rdma_retries;
    /* How often a device retries when the peer has no receive posted (rnr_retry_count), from 0 to
     * 7, where 7 means for ever. With fewer, a busy raw peer is taken for dead. Default: 7.
     * [VERBLINE_RDMA_RNR_RETRIES] */
    int rdma_rnr_retries;
    /* The depth of the queue pair's send queue (max_send_wr), from 2. It is clamped to the device's
     * limit. Default: 256 for a loop's first 64 queue pairs on a device, but for at most one in
     * each 4 MiB that the loop may pin, and 64 for the others and on raw paths.
     * [VERBLINE_RDMA_SEND_DEPTH] */
    int rdma_send_depth;
    /* The depth of its receive queue (max_recv_wr), from 2, or from 1 on a raw path. It is clamped
     * likewise. Default: 32 on a raw path, and otherwise as for rdma_send_depth, but a peer gets
     * more than 64 receives only if the wire would otherwise be idle. [VERBLINE_RDMA_RECV_DEPTH] */
    int rdma_recv_depth;

    /* A path counts as lost after this much silence. VBL_OFF turns the check off. Default: 5 s.
     * [VERBLINE_LIVENESS] */
    int liveness_ms;
    /* How long a connection looks for another path after a loss. VBL_OFF turns resuming off. The
     * smaller of the two ends' values applies. Default: 30 s. [VERBLINE_RESUME] */
    int resume_ms;
    /* The connection ends if the peer acknowledges nothing for this long. Default: no limit. */
    int ack_deadline_ms;

    /* The file with a key that both ends must hold, and that encrypts TCP and RDMA. Each vbl_listen
     * and vbl_dial reads it. See vbl_keygen. Default: no key. */
    const char *key_file;
    /* With a key, encrypt shared memory too. Either end can ask for this. Default: false. */
    bool encrypt;

    /* Both ends' addresses must be in these networks, such as "10.0.0.0/8, fd00::/8". There may be
     * up to 16. Dialling to or from another address fails with -EPERM, though the other addresses
     * of a name or a peer are still tried. So does listening on one, but a wildcard is allowed. An
     * incoming connection with either end outside them is turned away, and counted in
     * handshake_errors. Default: any network. [VERBLINE_NETWORKS] */
    const char *networks;
    /* Dial from a port between 665 and 1023, which needs CAP_NET_BIND_SERVICE. Default: false. */
    bool privileged_port;

    /* The next five options apply where queue pairs are exchanged over TCP. A device, a port or a
     * GID that does not exist gives -ENODEV. */

    /* The device's name. Default: the one with the socket's local address.
     * [VERBLINE_RDMA_DEVICE] */
    const char *rdma_device;
    /* Its port, from 1 to 255. Default: the one with that address. [VERBLINE_RDMA_DEVICE_PORT] */
    int rdma_device_port;
    /* The GID's index, up to 255. VBL_OFF selects index 0. Default: the GID with that address.
     * [VERBLINE_RDMA_GID_INDEX] */
    int rdma_gid_index;
    /* The service level, from 0 to 15. The option tos sets the traffic class. Default: 0, or on
     * RoCE the priority that RDMA-CM gives to tos. [VERBLINE_RDMA_SERVICE_LEVEL] */
    int rdma_service_level;
    /* The MTU is 256, 512, 1024, 2048 or 4096, and never more than the port's. Default: the port's,
     * or 1024 on a raw path. [VERBLINE_RDMA_MTU] */
    int rdma_mtu;

    /* The size of each receive on raw RDMA, from 1 byte to 1 GiB. A longer SEND ends the
     * connection. A raw connection pins its receives, and a send buffer of twice max_message or at
     * least 256 KiB. Default: 128 KiB. */
    size_t rdma_recv_size;
    /* How many of our READs may be in flight (initiator_depth), up to 255. Unless the path is raw,
     * it is at most half of the send depth, and at most 16 on rdma-oob://. Default: what both
     * devices allow, or 1 on a raw path. */
    int rdma_read_depth;
    /* How many of the peer's READs may be in flight (responder_resources), with the same limits.
     * Unless the path is raw, an iWARP listener answers as many as its dialler asks for.
     * Default: as for rdma_read_depth. */
    int rdma_responder_depth;

    /* The other local users that may be peers on shared memory: up to 16 names or ids, such as
     * "alice, 1001", or "any". Without this, shm:// takes another user only with a key. A user that
     * this user namespace does not map appears as 65534, and is never taken for ours or for a named
     * one. Default: our own user alone. [VERBLINE_USERS] */
    const char *users;
    vbl_keyring *keyring; /* The keys to use in place of key_file. Default: none. */
    /* With a key, leave TCP and RDMA unencrypted if both ends set this. Default: false. */
    bool trust_network;
    /* A half-close succeeds only once the peer's program has confirmed it. See vbl_confirm_eof.
     * Default: false. */
    bool confirm_eof;
    /* Set this on tcp+raw:// if the protocol can tell by itself that a stream was cut short. If the
     * process then ends without a close, the kernel delivers what it has and sends a FIN, where it
     * would otherwise reset the connection. Default: false. */
    bool framed;
    void *owner; /* What vbl_event_owner returns for the connection's events. Default: NULL. */
    /* How many large messages may be on their way into the program's buffers at once, from 1 to 64.
     * See vbl_receive_into. Default: 1. */
    size_t large_depth;

    /* Reads, writes and large messages spread over at most this many paths, called rails, from 1 to
     * 8. The smaller of the two ends' values applies. Shared memory, raw paths and a peer that runs
     * 0.1.0 have one rail. Default: 8, or 1 for a dial of an RDMA scheme. [VERBLINE_RAILS] */
    int rails;
    /* How many TCP connections a dial spreads over, from 1 to 8 and at most `rails`. Default: 1.
     * [VERBLINE_TCP_RAILS] */
    int tcp_rails;
    /* Lend messages on shared memory in place of copying them, if the peer sets this too. See
     * vbl_send. Default: false. */
    bool lend;
    /* Give a vbl_sock, a vbl_client or an RPC handle no helper thread. Default: false. */
    bool no_helper;
    /* A listener takes over the address from an earlier one of the same user that set this too, and
     * hands it to the next in turn. No client is refused meanwhile. The earlier listener gets
     * VBL_REPLACED, or continues if the new one fails to listen. An RDMA listener cannot be handed
     * over. So on rdma://, clients have to dial again for a moment, and the earlier listener's
     * connections cannot resume. On HOST:PORT they resume over TCP. Default: false. */
    bool restartable;
};

struct vbl_address_info {
    size_t size;
    char scheme[32];         /* In lower case, such as "rdma+raw". It is "" for HOST:PORT. */
    enum vbl_path_kind path; /* The path that the scheme names, or 0. */
    bool raw;                /* Whether the scheme ends in +raw. */
    /* The host without brackets, or "" for every address. On shm:// it is the name. */
    char host[256];
    int port;           /* It is 0 on shm://. */
    char endpoint[272]; /* What follows the scheme, such as "[::1]:564". */
};

/* Parses an address as vbl_listen and vbl_dial do, and looks no name up. An address without a port
 * gets `default_port`, or is refused if that is VBL_OFF. Fails with -EINVAL for a bad address.
 *
 * A scheme may be in either letter case. Space around the address and a trailing slash are ignored.
 * The NAME of shm://NAME has at most 90 bytes, and no space. */
int vbl_parse_address(const char *text, int default_port, struct vbl_address_info *info);

/* Listens at an address. Each dialler then raises VBL_REQUEST.
 *
 * HOST:PORT takes shared memory, RDMA and TCP. An address with a scheme takes one kind of path:
 * rdma://HOST:PORT uses RDMA-CM, rdma-oob://HOST:PORT exchanges queue pairs over TCP,
 * rdma-xrc://HOST:PORT uses XRC (or fails with -ENOTSUP on a device without it), tcp://HOST:PORT
 * uses TCP, and shm://NAME uses shared memory.
 *
 * The host 0.0.0.0 means every IPv4 address, and [::], * or no host means every address. Port 0
 * picks a free port. A host name is looked up before the call returns, and the listener takes the
 * first of its addresses that it can bind. If systemd has passed a socket for the address, the
 * listener uses that. A listener that has an RDMA interface announces that interface's addresses,
 * so TCP and RDMA may use different networks.
 *
 * A connection takes one descriptor on TCP, shared memory or rdma-oob://, and none on rdma://. A
 * listener leaves the process's last 16 descriptors to the program and to connections that resume,
 * and refuses new clients with -EBUSY. The library never raises a limit.
 *
 * On iWARP, RDMA cannot share a port with TCP. If an iWARP device has any of a HOST:PORT listener's
 * addresses, now or later, the listener takes a second port for all its RDMA and announces it to
 * diallers. Elsewhere, rdma://HOST:PORT reaches such a listener too. A listener on rdma:// fails
 * with -EADDRINUSE on iWARP if TCP has the port. Nothing stops a later TCP listener from binding a
 * port that an iWARP card listens on, and the card then gets its traffic.
 *
 * Add a Soft-iWARP device before a HOST:PORT listener starts on every address. Otherwise the kernel
 * cannot listen on the new device at TCP's port, and RDMA-CM does not work on that device until it
 * is added again.
 *
 * tcp+raw://HOST:PORT is plain TCP, for peers that are not verbline. Messages are sent back to
 * back, and arrive in pieces of any size. Bytes count as acknowledged once the kernel has them.
 * There is no handshake, no key and no resuming.
 *
 * On rdma+raw:// and rdma-oob+raw://, each message is one SEND, which the device acknowledges. A
 * receive is posted again at the next vbl_wait after its message. With the option `stream`, an
 * empty SEND marks the end of the stream. On rdma+raw://, the data of a dial (at most 56 bytes), an
 * accept (196) and a reject (148) travels as RDMA-CM's private data, and may arrive padded with
 * zeros.
 *
 * On raw RDMA, a message may be empty. VBL_REQUEST comes before the listener answers, so vbl_reject
 * refuses the connection itself. The dialler then gets -EACCES, or on an erdma card -ECONNREFUSED
 * unless the reject has data. The listener's VBL_CONNECTED follows the accept at once, before the
 * dialler has confirmed. */
int vbl_listen(vbl_loop *loop, const char *address, const struct vbl_options *options,
               vbl_listener **listener);

/* Stops taking connections. Those that VBL_REQUEST has already announced continue. The address
 * stays bound so that they can change path, until they end or until the same user listens on it
 * again. The new listener then passes their new TCP paths on to this one. */
void vbl_listener_close(vbl_listener *listener);

/* Tells systemd the service's state, such as "READY=1" or "STOPPING=1". It does nothing unless
 * systemd has asked to be told. */
int vbl_notify(const char *state);

/* Tells whether a TCP client's first bytes come from a verbline dialler. Returns 1 if they do, 0 if
 * they do not, and -EAGAIN if it needs more of them. 12 bytes are always enough. Any TLS hello
 * counts as verbline's, because a dialler with a key starts with one. */
int vbl_sniff(const void *data, size_t size);

/* Gives the listener a TCP socket that the caller has accepted, with the bytes (at most 64 KiB)
 * that the caller has already read from it. Unless the call fails, the library then owns the
 * socket. The client raises VBL_REQUEST, and can move to shared memory or RDMA if the listener
 * offers them. */
int vbl_adopt(vbl_listener *listener, int fd, const void *data, size_t size);

struct vbl_listener_info {
    size_t size;
    const char *address; /* The bound address, in a form that vbl_dial takes. */
    int port;            /* It is 0 on shm://. */
    int rdma_port;       /* It is 0 without RDMA, and differs from `port` on iWARP. */
    unsigned paths;      /* The paths that the listener can offer. */
    const char *why_not_shm, *why_not_rdma; /* Why that path is not offered, or "" if it is. */
};

/* Says where the listener is bound and which paths it offers. The strings last as long as the
 * listener does. */
int vbl_listener_info(const vbl_listener *listener, struct vbl_listener_info *info);

/* Starts to connect. Sends are queued meanwhile, and vbl_abort cancels the dial. Dials begin in the
 * order of the calls. Each tries up to eight addresses of a host name, and an address with no host
 * means 127.0.0.1.
 *
 * HOST:PORT makes its handshake over TCP, even if TCP may not carry data. If no better path is up
 * 250 ms after the listener's answer, the connection starts on TCP and moves later. A listener that
 * had no RDMA to offer in the handshake is not asked again for this connection. Shared memory needs
 * both ends in one network namespace. It counts as a file, and takes a little over 4 MiB of the
 * dialler's ulimit -f. RDMA needs at least 136 KiB of ulimit -l, and a card needs more for its
 * queues. Under lower limits, HOST:PORT takes the next path and vbl_conn_info says why. It also
 * stays on TCP if either end runs out of pinned_budget or queue pairs, or of descriptors once TCP
 * is up. Established connections continue.
 *
 * The call fails at once only for a bad address or option (-EINVAL), a forbidden path (-EPERM) or
 * lack of memory. Otherwise VBL_CONNECTED follows, or VBL_CLOSED with one of these:
 *   -ENXIO         The host name is unknown.
 *   -ENODEV        No RDMA device has the address.
 *   -EHOSTUNREACH  There is no route to the host.
 *   -ETIMEDOUT     No answer came within timeout_ms.
 *   -ECONNREFUSED  Nobody is listening.
 *   -EACCES        The listener called vbl_reject, and the event has its data.
 *   -EPROTO        The peer is not verbline.
 *   -ESTALE        The listener's id is not the option peer_node.
 *   -EBUSY         The listener is overloaded.
 *   -ENOMEM        Memory cannot be pinned, or an end has run out of queue pairs.
 *   -EMFILE        This process has run out of descriptors.
 *   -ENOPROTOOPT   TCP is forbidden, and no other path came up.
 *   -ENOKEY        Only one end has a key.
 *   -EKEYREJECTED  The two ends have different keys.
 *   -EPERM         The shm:// name is another user's, or an address is outside `networks`.
 *   -EFBIG         The limit of ulimit -f is too low for shm://.
 *   -EMSGSIZE      A send or write that was queued meanwhile is over the listener's max_message. */
int vbl_dial(vbl_loop *loop, const char *address, const struct vbl_options *options,
             vbl_conn **conn);

/* Accepts a VBL_REQUEST. The dialler gets `data` with its VBL_CONNECTED. You may send at once. A
 * request that is still unanswered after timeout_ms ends with -ETIMEDOUT. */
int vbl_accept(vbl_conn *conn, const void *data, size_t size);

/* Refuses a VBL_REQUEST. The dialler gets `data` with -EACCES. The call counts as vbl_close, and
 * this end's VBL_CLOSED has -ECANCELED. */
int vbl_reject(vbl_conn *conn, const void *data, size_t size);

/* Accepts a VBL_REQUEST on behalf of another loop, which may be running on another thread and must
 * stay open during the call. It works on every path, raw ones included.
 *
 * After a success the request's data is gone, and nobody may use the handle until its first event
 * on that loop, which is VBL_CONNECTED or VBL_CLOSED. So set its user pointer before the call.
 *
 * The connection's new paths come in through the listener, so the listener's loop has to keep
 * running. The loops may close in any order: a connection that outlives the listener's loop keeps
 * its path, but cannot get another. A queue pair cannot change loops, so on rdma:// the dialler
 * connects a second time before VBL_CONNECTED. */
int vbl_accept_on(vbl_loop *loop, vbl_conn *conn, const void *data, size_t size);

/* Writes a random key to a new file with mode 0600. Fails with -EEXIST if the file exists.
 *
 * A key file holds 64 to 128 hexadecimal digits. It may also have comments, which run from # to the
 * end of a line. Letter case, white space, CRLF and a byte-order mark (UTF-8 or UTF-16) make no
 * difference. The library wipes keys from memory when it frees them. */
int vbl_keygen(const char *file);

/* Reads a key file into a keyring, for a program that will dial again later or will change its key.
 * Each dial that names the keyring uses the key that the file holds at that time. If the file has
 * gone, is damaged or was a pipe, the dial uses the last good key. A change of working directory
 * makes no difference. Any thread may use a keyring. */
int vbl_keyring_open(vbl_keyring **keyring, const char *file);

/* Adds a key that listeners accept too. Dials always use the first key. Fails with -ENOSPC if the
 * keyring already has VBL_KEYS_MAX. */
int vbl_keyring_add(vbl_keyring *keyring, const char *file);

/* Reads the keyring's files again, except for pipes. Its listeners then accept only these keys. Its
 * connections continue, and can resume with them. If any file is bad, the call fails and all the
 * old keys stay. vbl_listen reloads the keyring too, and ignores a failure. */
int vbl_keyring_reload(vbl_keyring *keyring);

/* Releases the keyring. Connections and listeners keep it for as long as they need it, but a peer
 * table or anything else that dials by itself must be closed first. */
void vbl_keyring_close(vbl_keyring *keyring);

/* ---- Sending ---- */

enum {
    /* More messages follow. This one may wait for them, at most until the next vbl_wait. */
    VBL_MORE = 1,
    /* The message is not copied, so its buffer must stay unchanged until VBL_SENT. */
    VBL_BORROW = 2,
};

/* Queues one whole message, or none of it. With VBL_BORROW, the token of its VBL_SENT is `data`.
 *   -EAGAIN    The send queue is full. VBL_WRITABLE follows.
 *   -EMSGSIZE  The message is longer than max_message.
 *   -EPIPE     The connection is shut down or closed, or has ended.
 *   -ENOTCONN  The request has not been accepted yet.
 *
 * After VBL_WRITABLE, room is kept for one message that is about as long as the longest that was
 * refused, or longer. An empty queue takes a message of any allowed size.
 *
 * Copies.  On RDMA without encryption or XRC, a message is normally copied twice: into the send
 * queue, from which the device sends, and into the receiver's message. A third copy is made unless
 * the message has 8 KiB to 8 MiB, the device can gather, and the loop can pin that part of the
 * queue. It pins up to 32 MiB for this, and at most a quarter of what it may pin, while the process
 * has locked memory to spare. A VBL_BORROW of 8 KiB or more from a region is copied only by the
 * receiver, and vbl_receive_into can avoid that copy too.
 *
 * Lending.  If both ends set the option `lend`, belong to one user and share memory without
 * encryption, a VBL_BORROW message is lent: the receiver's VBL_MESSAGE points into the sender's
 * region, and no VBL_LARGE comes. The message must be in one part, have 16 KiB or more, and lie in
 * a region that the peer can map (see vbl_region_alloc and vbl_region_map). Any other message is
 * copied. The receiver maps the whole region, and sees any change to the message.
 *
 * The receiver releases a lent message at its next vbl_wait, unless vbl_pause has put it back.
 * VBL_SENT comes only once the receiver has released it or has died. That holds after an abort too,
 * so a stopped receiver delays the sender's VBL_CLOSED. A connection lends at most 1024 messages at
 * a time, and later sends wait. It lends from at most 64 regions at a time, and copies from
 * others. */
int vbl_send(vbl_conn *conn, const void *data, size_t size, int flags);

struct vbl_part {
    const void *data;
    size_t size;
    int flags; /* 0 or VBL_BORROW. */
};

/* Sends one message that is gathered from several buffers. VBL_BORROW in `flags` borrows them all.
 * If any part is borrowed, one VBL_SENT with `token` follows. It fails as vbl_send does. */
int vbl_sendv(vbl_conn *conn, const struct vbl_part *parts, size_t count, void *token, int flags);

/* Reserves `size` bytes of the send queue to build a message in, or fails as vbl_send does. Any
 * call on the connection or its loop other than vbl_commit drops the reservation. */
int vbl_reserve(vbl_conn *conn, size_t size, void **room);

/* Sends the first `size` bytes of the reserved room as one message. `flags` is 0 or VBL_MORE. */
int vbl_commit(vbl_conn *conn, size_t size, int flags);

/* Copies as many bytes as the send queue takes and returns how many, or fails as vbl_send does.
 * VBL_WRITABLE follows a short write too. `flags` is 0 or VBL_MORE. */
ssize_t vbl_write(vbl_conn *conn, const void *data, size_t size, int flags);

/* Returns how many bytes are not yet acknowledged, including 4 of framing for each message. */
size_t vbl_queued(const vbl_conn *conn);

/* ---- Receiving ---- */

/* Reads from a connection that has the option `stream`. Returns the number of bytes copied, 0 at
 * the end of the stream, -EAGAIN if there are none yet, or the error that ended the connection. */
ssize_t vbl_read(vbl_conn *conn, void *buffer, size_t size);

/* Answers a VBL_LARGE with the buffer that is to receive the message, without its first `skip`
 * bytes (at most VBL_HEAD_SIZE). The library owns the buffer until the VBL_MESSAGE that points to
 * it, or until VBL_CLOSED. Call this before the next vbl_wait, or pause the connection until you
 * do. Otherwise the library finds a buffer itself.
 *
 * With a large_depth above 1, VBL_LARGE may come while up to large_depth - 1 earlier messages are
 * still on their way, so each needs a buffer of its own. Messages still arrive in order. To keep
 * several under way, the sender needs a send_queue with room for at least two.
 *
 * On RDMA without encryption or XRC, the device reads a VBL_BORROW message from the sender's region
 * straight into a buffer that lies in a region with VBL_LOCAL_WRITE. Only the first VBL_HEAD_SIZE
 * bytes are copied. The message needs 64 KiB or more. A card without memory windows has to register
 * each message, so there it needs 4 MiB. On Soft-iWARP it needs 256 KiB, and an iWARP card never
 * reads in place. The receiver can read only the message, and only until the sender's VBL_SENT.
 *
 * If the receiver names no such buffer, the message is copied one round trip later. For the next
 * 4 MiB of the stream, the sender then copies messages under 256 KiB without asking.
 *
 * A VBL_BORROW message is spread over the rails only if it gets a buffer from this call. It needs
 * 256 KiB where it is read in place, and 1 MiB elsewhere. All other messages take the main rail. */
int vbl_receive_into(vbl_conn *conn, void *buffer, size_t skip);

/* Stops delivering the connection's data, which in time stops the sender too. `from` is NULL, or
 * points into the array that the last vbl_wait filled. In that case, this message and the
 * connection's later ones in the array are put back, and their events become VBL_NONE.
 *
 * A paused connection that has undelivered data holds its VBL_CLOSED back. A refused send still
 * gets its VBL_WRITABLE when the connection ends. */
int vbl_pause(vbl_conn *conn, struct vbl_event *from);

/* Continues delivery, starting with the messages that were put back. */
void vbl_unpause(vbl_conn *conn);

/* Acknowledges what has arrived, as the loop does before it sleeps. Call it if the program may not
 * call vbl_wait again for a long time, or the peer cannot finish a close meanwhile. */
void vbl_acknowledge(vbl_conn *conn);

/* ---- Reading and writing a peer's memory ----
 * A region is memory that is registered with the library. Its owner grants a range of it to one
 * connection, and the peer then reads or writes that range by the grant's handle. Each read or
 * write is called a transfer.
 *
 * Order.  Transfers finish in order unless they are cancelled, each with one VBL_DONE. After a
 * write's VBL_DONE, its bytes are in the peer's memory. A read sees every earlier write and no
 * later one. A message arrives after every earlier write has landed, or has been refused or
 * cancelled, but it can overtake a read. A transfer can overtake earlier messages, and its own
 * bytes land in no set order. vbl_close lets transfers finish. After vbl_shutdown, no new transfer
 * or grant can be made.
 *
 * Paths.  On RDMA the devices move the bytes. On shared memory, a peer of the same user maps the
 * region if it can, and copies them itself. It reads other memory with process_vm_readv while the
 * owner sleeps, if the kernel allows that, for up to 256 KiB in a row. Everything else, including
 * XRC and every encrypted path, travels in packets that the owner's loop checks and serves. Those
 * packets pass a paused reader, and do not count against the window. If a device cannot pin a
 * region, the library logs a warning and uses packets. It does the same past 4096 mapped regions or
 * 4 TiB on one connection. The grants of one region share a mapping.
 *
 * Resuming.  Handles stay valid across a change of path. Transfers move in slices of at most 1 MiB,
 * and unfinished slices start again. A repeated read returns what the memory holds the second time.
 * A repeated write stores the same bytes again, so an owner that watches the memory may see an
 * older write's bytes return for a moment, and its own changes there may be overwritten. A write is
 * never repeated once a later message has reached the owner. */

/* These are a region's rights. A grant takes the first two, if its region has them. The source of
 * our own writes needs no right, on raw RDMA too. */
enum {
    VBL_REMOTE_READ = 1,  /* A peer may read the memory. */
    VBL_REMOTE_WRITE = 2, /* A peer may write to it. */
    VBL_LOCAL_WRITE = 4,  /* Our own reads may land in it. */
    VBL_UNLISTED = 8,     /* Only calls that name the region use it, so no message does. */
};

/* Registers the caller's memory as a region, which the connections of any loop may use. Each device
 * pins it once, when it first uses it. The region is closed with `loop`, or only by
 * vbl_region_close if that is NULL. A forked child cannot use its parent's regions.
 *
 * On RDMA, a VBL_BORROW message from a region is sent from where it lies. See vbl_send and
 * vbl_receive_into. */
int vbl_region_open(vbl_loop *loop, void *memory, size_t size, int rights, vbl_region **region);

/* Works as vbl_region_open does, but allocates zeroed, page-aligned memory that is freed with the
 * region. A peer on shared memory can map it, and then needs no help from this loop. The memory
 * counts as a file, so the call fails with -EFBIG if `size` is over ulimit -f. */
int vbl_region_alloc(vbl_loop *loop, size_t size, int rights, void **memory, vbl_region **region);

/* Works as vbl_region_alloc does, but maps the first `size` bytes of a memfd. Fails with -EINVAL
 * unless that is sealed with F_SEAL_SHRINK. The descriptor stays the caller's, and may be closed. A
 * peer cannot map a memfd that has huge pages. */
int vbl_region_map(vbl_loop *loop, int fd, size_t size, int rights, void **memory,
                   vbl_region **region);

/* Closes the region. Once the call has returned 0, no device touches the memory again. It fails
 * with -EBUSY until the region's grants and transfers have had their events. Messages that borrow
 * the region or are received into it must be over too. */
int vbl_region_close(vbl_region *region);

/* Lets the peer read or write `size` bytes of the region, starting at `memory`. Send the peer the
 * handle in a later message. A handle is never 0, and is valid on this connection alone, on any
 * path. Fails with -ENOSPC past 131,072 grants, or past 4096 while dialling or with a peer that
 * runs 0.1.0.
 *
 * On RDMA, each grant takes a memory window or a registration on each card, and the loop waits
 * while the card creates or frees those. So prefer a few large grants.
 *
 * Enforcement.  With packets, the owner checks the handle, the connection, the range, the rights
 * and the revocation. A device with type 2B memory windows does the same. On other devices, and for
 * a grant over 2 GiB, a peer that learns or guesses the device's key of another connection's grant
 * can use it. With mapped memory nothing is enforced: the peer's library keeps the rules, but its
 * process has the whole region, and could debug the owner anyway. Closing the region ends that
 * access, except that a memfd that was given to vbl_region_map stays shared as a whole. */
int vbl_grant(vbl_conn *conn, vbl_region *region, void *memory, size_t size, int rights,
              uint64_t *handle);

/* Takes a grant back. Every grant ends with one VBL_REVOKED, either after this call or before
 * VBL_CLOSED, and from then on the peer cannot touch the memory. There is one exception: if we end
 * a connection while its peer is copying memory that it has mapped, the status is -EBUSY, and that
 * copy may still finish.
 *
 * With packets, VBL_REVOKED comes at once. With mapped memory, it waits for any step of at most
 * 1 MiB that the peer is copying, however long the peer is stopped. On RDMA it comes when the
 * peer's loop confirms that its device is done, or after 1 s. A peer that misses that second and
 * still uses the handle costs the connection its path, because a device fails the path on a key
 * that is gone. The connection then resumes and the transfer fails with -EBADF, or it ends if
 * resuming is off. Soft-iWARP may still finish answering a READ of at most 1 MiB that it had
 * already begun.
 *
 * A write that the revocation stops raises VBL_REFUSED here, before any message that the peer sent
 * after that write. A batch raises it once, for the first handle that is refused, and stops there,
 * so its ranges in other grants may be missing too. A message with no VBL_REFUSED before it
 * therefore shows that the earlier writes have landed, unless the peer cancelled them. A peer that
 * runs 0.1.0 does not report the writes that it drops. */
int vbl_revoke(vbl_conn *conn, uint64_t handle);

struct vbl_transfer {
    vbl_region *region;
    void *local;     /* This end's bytes, which lie inside the region. */
    size_t size;     /* At most 1 GiB. */
    uint64_t handle; /* The grant's handle, or on raw RDMA the peer's key. */
    uint64_t remote; /* The offset in the grant, or on raw RDMA the peer's address. */
    void *token;     /* The `data` of the transfer's VBL_DONE. */
};

/* Starts to copy from the peer's memory to `local`, whose region needs VBL_LOCAL_WRITE. One
 * VBL_DONE follows. Each of these errors fails only this call:
 *   -EBADF   The handle is unknown, revoked or another connection's.
 *   -ERANGE  The bytes are outside the grant.
 *   -EACCES  The grant lacks the right.
 *   -EAGAIN  1024 transfers are under way. Try again after a VBL_DONE.
 *
 * A transfer that meets a revocation on its way gets -EBADF in its VBL_DONE. It may have moved any
 * part of its bytes, or all of them, and so may one that the connection's end cuts short.
 *
 * On raw RDMA, transfers are queued and refused as sends are, and a wrong key, range or right ends
 * the connection. A read fails there with -EINVAL if the connection is known to allow no READs. */
int vbl_remote_read(vbl_conn *conn, const struct vbl_transfer *transfer);

/* Starts to copy from `local` to the peer's memory, with the errors of vbl_remote_read. A message
 * that is sent after a write arrives after the write has landed, unless that is cancelled. */
int vbl_remote_write(vbl_conn *conn, const struct vbl_transfer *transfer);

struct vbl_range {
    vbl_region *region;
    void *local; /* This end's bytes, which lie inside the region. */
    size_t size;
    uint64_t handle;
    uint64_t remote; /* The offset in the grant. */
};

struct vbl_batch_options {
    size_t size;
    void *token; /* The `data` of the batch's VBL_DONE. Default: NULL. */
    /* After this time the batch ends as if cancelled, but with -ETIMEDOUT. Default: no limit. */
    int timeout_ms;
    /* The owner gets this message once every range has landed, and not otherwise. It is copied. It
     * keeps its place among the sends, so later ones wait for the batch. Default: none. */
    const void *message;
    size_t message_size;
    size_t *bad_range; /* Receives the index of a range that fails the call. Default: NULL. */
};

/* Reads a batch of ranges, which may be of any number and size, and lie in any regions and grants.
 * The batch counts as one transfer and has one VBL_DONE. Its ranges land in no set order. The
 * library copies the list, and merges neighbouring ranges.
 *
 * The call fails as vbl_remote_read would for any range, or as vbl_send would for the message, and
 * nothing moves then. vbl_last_error gives the index of a bad range. On a raw path it fails with
 * -ENOTSUP. */
int vbl_remote_readv(vbl_conn *conn, const struct vbl_range *ranges, size_t count,
                     const struct vbl_batch_options *options);

/* Writes a batch, by the rules of vbl_remote_readv. */
int vbl_remote_writev(vbl_conn *conn, const struct vbl_range *ranges, size_t count,
                      const struct vbl_batch_options *options);

/* Stops the unfinished transfers that have this token, or fails with -ENOENT if there is none. Any
 * part of them may have moved. Their VBL_DONE may overtake earlier ones, and nothing touches the
 * local memory after it, whatever its status. A status of 0 means that everything had already
 * landed.
 *   -ECANCELED    Nothing more lands at the owner.
 *   -ETIMEDOUT    A batch's deadline has passed, and nothing more lands at the owner.
 *   -EINPROGRESS  The outcome is unknown: a write may still land until its grant is revoked.
 *
 * -EINPROGRESS means that the owner did not confirm the stop within a second, or within two if
 * there are several rails. With any other error, and with any after vbl_abort, the transfer was
 * refused or the connection has ended, and what is on its way may still land. If a cancelled
 * transfer makes no progress for a second on a device or an extra rail, that path is closed.
 *
 * The owner gets no event for a cancel, and later messages still arrive. So only a batch's own
 * message shows the owner that a batch which may be stopped has landed. */
int vbl_remote_cancel(vbl_conn *conn, void *token);

/* ---- Raw RDMA ----
 * On other paths, and while dialling, these calls fail with -ENOTSUP. */

/* Sets the size and the number of the receives that are posted from now on. Those already posted
 * keep their size. `depth` is at most the rdma_recv_depth that the connection was made with. Before
 * vbl_accept, it sets the first receives. */
int vbl_resize_receives(vbl_conn *conn, size_t size, int depth);

/* Opens the whole region to raw peers on the connection's device. They reach it with this key and
 * its address in this process. vbl_region_close revokes the key. */
int vbl_region_key(vbl_conn *conn, vbl_region *region, uint32_t *key);

/* ---- Ending ---- */

/* Half-closes the connection: this end sends nothing more, and the peer gets VBL_EOF. On raw RDMA
 * it fails with -ENOTSUP without the option `stream`. With that option, this call and vbl_close
 * send an empty SEND. */
int vbl_shutdown(vbl_conn *conn);

/* Tells the peer that this program has dealt with all that the peer sent, for example by writing it
 * to a file. Fails with -EINVAL until the end of the stream has been read. From then on vbl_close
 * confirms too. It also confirms earlier, if all of the peer's messages came before the last
 * vbl_wait. A program that could not deal with them should call vbl_abort.
 *
 * With the option confirm_eof, VBL_SHUTDOWN follows vbl_shutdown. If the peer has that option too,
 * the event comes once the peer's program has confirmed, and the connection cannot end with status
 * 0 before that. With any other peer, it comes once everything is acknowledged. */
int vbl_confirm_eof(vbl_conn *conn);

/* Delivers what is queued, drops what has not been read, and ends the connection.
 *
 * Every connection gets one VBL_CLOSED, whoever ended it, and vbl_conn_info then has a sentence
 * with the cause. The status is 0 if the end was orderly and everything sent was acknowledged.
 * Otherwise it is one of vbl_dial's errors, or one of these:
 *   -ETIMEDOUT   linger_ms or ack_deadline_ms ran out, and delivery is unknown.
 *   -EPIPE       The peer closed before it had taken or confirmed everything.
 *   -ECONNRESET  The peer aborted, died or could not be reached again.
 *   -EBADMSG     Encrypted data was changed on the way. Both ends get this, and do not resume.
 *   -ECANCELED   This end called vbl_abort or vbl_reject.
 *
 * On raw RDMA a close is a hang-up, and the other end's status is 0. It is -ECONNRESET if a
 * verbline peer aborted or died, if part of a message had arrived, if a stream lacks its empty
 * SEND, or if a peer that is not verbline went beyond rdma_recv_depth on iWARP.
 *
 * The handle is freed by the first vbl_wait after both VBL_CLOSED and a call to vbl_close or
 * vbl_abort. Until then either may be called again, so `case VBL_CLOSED: vbl_close(conn)` is always
 * right. */
void vbl_close(vbl_conn *conn);

/* Ends the connection at once, at any stage. If a device is reading or writing a region, the queue
 * pair stops before the peer can be told, so the peer tries to resume before it reports the end. */
void vbl_abort(vbl_conn *conn);

/* Makes the path in use fail, so that a program can test resuming. It destroys the queue pair or
 * resets the socket, with whatever is on its way. That needs no privilege, and touches no other
 * connection. Fails with -ENOTCONN if there is no path, and with -ENOTSUP if the connection cannot
 * resume. */
int vbl_drop_path(vbl_conn *conn);

/* ---- Asking ---- */

/* Sets the `user` of the connection's events, including those that the last vbl_wait returned. If
 * it returned any, their array must still exist. */
void vbl_set_user(vbl_conn *conn, void *user);

/* Returns the option `owner` of the event's connection, or NULL if the event has no connection on
 * this loop. A library that shares a loop with its program sets that option, and can then pick its
 * own events out of those that the last vbl_wait returned. */
void *vbl_event_owner(const vbl_loop *loop, const struct vbl_event *event);

struct vbl_rail_info {
    char device[64]; /* The RDMA device, or "". */
    char local[VBL_ADDRESS_MAX], remote[VBL_ADDRESS_MAX];
    uint64_t bytes; /* Moved by our reads and writes, and in large messages that we fetched. */
};

struct vbl_conn_info {
    size_t size;
    enum vbl_path_kind path; /* The path in use or last used, or 0 before there is one. */
    unsigned epoch;          /* How many paths have carried the connection. */
    const char *local, *remote;
    const char *device; /* The RDMA device, or "". */
    const char *peer_node;
    /* Why that path is not in use. Each is "" unless its path is better than `path`. */
    const char *why_not_shm, *why_not_rdma;
    const char *stage; /* The step that a dial has reached, or stopped at. */
    const char *error; /* Why the connection ended, or "". */
    size_t max_message;
    uint64_t acknowledged; /* How many bytes the peer has acknowledged, counted as in vbl_queued. */
    bool resuming;         /* The path is lost, and the connection is looking for another. */
    bool keyed, encrypted;
    const char *manager; /* How an RDMA path was set up: "rdma-cm", "oob" or "xrc". Otherwise "". */

    /* The next four are "" or 0 unless the manager is "oob". */
    const char *qp_state;                     /* "RESET", "INIT", "RTR" or "RTS". */
    const char *local_record, *remote_record; /* Each is LID:QPN:PSN:PEER_QPN:GID. */
    int mtu;

    /* While the connection has several rails, this lists them, with the main one first. */
    const struct vbl_rail_info *rails;
    size_t rail_count;
};

/* Says which path the connection has, and why it has no better one. No string is NULL, and all last
 * until the next vbl_wait. */
int vbl_conn_info(const vbl_conn *conn, struct vbl_conn_info *info);

struct vbl_counters {
    size_t size;
    uint64_t messages_sent, messages_received;
    uint64_t bytes_sent, bytes_received; /* These count payload only. */
    uint64_t doorbells;     /* How often data was handed to a device, a socket or a ring buffer. */
    uint64_t credit_stalls; /* How often data had to wait for the peer's credit. */
    uint64_t handshake_errors; /* Paths that failed to come up or were turned away. */
    uint64_t queue_pairs;      /* Queue pairs that exist now. On XRC it counts paths. */
    uint64_t transfers;        /* Our reads and writes that succeeded, except on raw paths. */
    /* Bytes of those transfers and of large messages that bypassed the path's buffers. */
    uint64_t direct_bytes;
    uint64_t connections;  /* For a loop only: connection handles that exist now. */
    uint64_t pinned_bytes; /* For a loop only: bytes that are registered now. */
    uint64_t extra_rails;  /* Rails that exist now, besides the main paths. */
    uint64_t rails_lost;   /* Extra rails that have been lost. */
    uint64_t rail_bytes;   /* Bytes that this end has read or written on extra rails. */
    uint64_t lent_bytes;   /* Bytes of the messages that this end has lent. */
};

/* Gets the counters of one connection. */
int vbl_conn_counters(const vbl_conn *conn, struct vbl_counters *counters);

/* Gets the loop's totals, which include the connections that have ended. */
int vbl_loop_counters(const vbl_loop *loop, struct vbl_counters *counters);

/* Starts a page of metrics in Prometheus's text format, for any number of loops. Add each loop
 * once, take the text, and close the page. It may be passed from thread to thread, so that each
 * adds its own loop. */
int vbl_metrics_open(vbl_metrics **metrics);

/* Adds the loop's counters as they are now, and its open connections by peer, for at most 256
 * peers. */
void vbl_metrics_add(vbl_metrics *metrics, const vbl_loop *loop);

/* Adds `value` to a series of the program's own. `type` is "counter", "gauge" or "histogram", and
 * `series` is what follows the name, such as "" or "_sum{op=\"get\"}". Nothing is escaped. */
void vbl_metrics_put(vbl_metrics *metrics, const char *name, const char *type, const char *help,
                     const char *series, double value);

/* Renders all that has been added. The text lasts until the next call on `metrics`. In the
 * library's own labels, a byte that is not printable ASCII is written as \xNN. */
int vbl_metrics_text(vbl_metrics *metrics, const char **text);

/* Frees the page and its text. */
void vbl_metrics_close(vbl_metrics *metrics);

struct vbl_gid_info {
    int index;
    char address[48];
    char type[16];      /* "RoCE v2", "RoCE v1", "InfiniBand" or "iWARP". */
    char interface[16]; /* The network interface, or "". */
};

struct vbl_feature_info {
    const char *name;   /* inline, gather, srq, windows, xrc, read_depth or relaxed_ordering. */
    const char *reason; /* Why the feature is refused, or how it is known to work. */
    unsigned amount;    /* 0 if it is refused. Otherwise 1, or a number of bytes, parts or READs. */
};

struct vbl_port_info {
    size_t size;
    const char *device;
    const char *transport; /* "RoCE", "InfiniBand", "iWARP" or "other". */
    const char *file;      /* The device file. */
    /* A negative errno if the device cannot be opened. The fields below are then 0. */
    int error;
    int port;
    bool active;
    const char *state;
    int mtu, max_mtu;
    const struct vbl_gid_info *gids;
    size_t gid_count;
    const char *driver, *firmware;
    /* Why the device can carry no connection, in which case it has no features. Otherwise "". */
    const char *why_not;
    const struct vbl_feature_info *features;
    size_t feature_count;
};

/* Tries out the features of each RDMA device, and calls `visit` for each of its ports. `port` and
 * all that it points to last until `visit` returns. Returns how many calls it made. */
int vbl_survey(void (*visit)(void *context, const struct vbl_port_info *port), void *context);

/* ---- The peer table ----
 * A peer table keeps one connection to each of a cluster's nodes, which it knows by id. It dials,
 * redials and closes those connections itself. A table belongs to its loop's thread.
 *
 * A peer starts idle, and the first send or vbl_peer_dial dials it. It is down when its connection
 * has ended, or when none of its addresses could be reached, and the table then keeps dialling.
 * Each peer is dialled on its own, so a dead one delays no other. A lost path does not take a peer
 * down while its connection can still resume.
 *
 * VBL_PEER_UP and VBL_PEER_DOWN replace the connection's VBL_CONNECTED and VBL_CLOSED. They
 * alternate, and either can come first. The connection's other events come as usual, with the
 * peer's user pointer. While the peer is up, any call but vbl_close and vbl_set_user may be made on
 * its connection, and vbl_abort forces a new one. Nothing is sent again on the next connection.
 *
 * If two peers dial each other at once, both keep the same connection, and no message is lost or
 * duplicated. A peer that has restarted replaces its old connection, so it goes down and then
 * up. */

struct vbl_peers_options {
    size_t size;
    /* The options of every connection. Their `node` is our own id, and must be set. */
    const struct vbl_options *connection;
    /* The newest and the oldest version of the caller's protocol that this end speaks. The two
     * ends' ranges must overlap. Default: 0 and 0. */
    uint32_t version, oldest_version;
    /* The pause between rounds of dialling doubles from the first of these to the second, with
     * jitter. Default: 100 ms and 5 s. */
    int backoff_ms, max_backoff_ms;
};

/* Creates an empty table. Fails with -EINVAL if the options have no node id. With a key_file, each
 * dial uses the key that the file holds at that time. */
int vbl_peers_open(vbl_loop *loop, const struct vbl_peers_options *options, vbl_peers **peers);

/* Removes every peer, and closes the table's listeners. */
void vbl_peers_close(vbl_peers *peers);

/* Listens for the peers in the table, and accepts the connections that their tables dial. Any other
 * dialler raises VBL_REQUEST, so clients can share the port. `listener` may be NULL. */
int vbl_peers_listen(vbl_peers *peers, const char *address, vbl_listener **listener);

/* Adds a peer. It has no address yet, but it can already dial in. `peer` may be NULL. Fails with
 * -EEXIST if the id is in the table. */
int vbl_peer_add(vbl_peers *peers, const char *id, void *user, vbl_peer **peer);

/* Returns the peer that has this id, or NULL. */
vbl_peer *vbl_peer_find(const vbl_peers *peers, const char *id);

/* Closes the peer's connection in good order, and frees the peer. Of its events, only VBL_SENT,
 * VBL_DONE and VBL_REVOKED can still come. */
void vbl_peer_remove(vbl_peer *peer);

/* Replaces the peer's addresses, of which there may be up to 16. It may be called at any time, and
 * a connection that is up stays.
 *
 * The addresses are tried in turn, each for up to timeout_ms. One fails with -ESTALE if another id
 * answers there, and with -EPROTO if the versions do not overlap. Raw addresses, such as
 * rdma+raw://db:9000 followed by tcp+raw://db:9000, give another protocol the same fallback and
 * redialling. They have no handshake, so the id and the version are not checked, and raw TCP does
 * not keep message boundaries. */
int vbl_peer_set_addresses(vbl_peer *peer, const char *const *addresses, size_t count);

/* Dials an idle peer without waiting for the first send. */
void vbl_peer_dial(vbl_peer *peer);

/* Sends as vbl_send does, but does not take VBL_BORROW. While an idle peer is being dialled, up to
 * send_queue bytes wait. Past that the call fails with -EAGAIN: try again after VBL_PEER_UP. It
 * fails with -EHOSTDOWN while the peer is down. */
int vbl_peer_send(vbl_peer *peer, const void *data, size_t size, int flags);

/* Returns the peer's connection, or NULL unless the peer is up. */
vbl_conn *vbl_peer_conn(const vbl_peer *peer);

/* ---- Blocking clients ----
 * A vbl_sock is one connection with a loop of its own. That loop has VBL_HELPER unless the option
 * no_helper is set. A timeout_ms of -1 means no limit. After -ETIMEDOUT the connection is still
 * usable. */

/* Connects, and returns once the path is chosen. It fails with the errors of vbl_dial. */
int vbl_sock_dial(vbl_sock **sock, const char *address, const struct vbl_options *options);

/* Sends a message, and returns once all of it has left. -ETIMEDOUT means that none of it was
 * queued. If it was queued but has not all left in time, the result is 0, and later calls send the
 * rest. */
int vbl_sock_send(vbl_sock *sock, const void *data, size_t size, int timeout_ms);

/* Waits for a message. Returns 1 with a message that is valid until the next call on `sock`, or 0
 * if the peer will send no more. */
int vbl_sock_recv(vbl_sock *sock, const void **data, size_t *size, int timeout_ms);

/* Returns the connection, for use with vbl_conn_info, vbl_conn_counters and vbl_shutdown. */
vbl_conn *vbl_sock_conn(vbl_sock *sock);

/* Waits until everything is acknowledged, frees `sock`, and returns the status of its
 * VBL_CLOSED. */
int vbl_sock_close(vbl_sock *sock);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
