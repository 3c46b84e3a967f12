/* Two ends with a loop each, driven by one thread. A loop gets a turn only when its descriptor is
 * readable, so a lost wake-up fails whichever test meets it.
 *
 * A test asserts no speed, and must survive a stall of 3 s at any instant. So it waits with UNTIL,
 * and handshakes get 15 s, or 30 s in the lab. proxy.h has a TCP proxy that records, damages and
 * resets. */
#ifndef RIG_H
#define RIG_H

#include "check.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <verbline/verbline.h>

/* Each target has two bits: for a run without a key, and for one with. */
enum {
    UNKEYED = 0xff, /* ON_TCP & UNKEYED, for a test that writes the wire or brings its own keys */
    ON_TCP = 0x101,
    ON_SHM = 0x202,
    ON_RDMA = 0x404,
    ON_BEST_SHM = 0x808, /* HOST:PORT, which must rise to shared memory */
    ON_BEST_RDMA = 0x1010,
    ON_OOB = 0x2020,
    ON_XRC = 0x4040,
    ON_BEST = ON_BEST_SHM | ON_BEST_RDMA,
    ON_NAMED_RDMA = ON_RDMA | ON_OOB | ON_XRC,
    ON_VERBS = ON_NAMED_RDMA | ON_BEST_RDMA,
    ON_TCP_PORT = ON_TCP | ON_BEST,
    ON_IP = ON_TCP_PORT | ON_NAMED_RDMA,
    ONCE = ON_TCP & UNKEYED, /* for tests that use no path */
};

struct target {
    const char *name;
    unsigned bit;
    const char *scheme;
    enum vbl_path_kind path; /* the one that every connection must get */
    unsigned paths;          /* options.paths, unless the test sets it */
};

extern struct target target;
extern const char *suite_key; /* options.key_file, unless the test sets it */
extern bool suite_encrypts;
extern const char *host;
extern bool in_lab;

/* The lab is some 30 times slower than its host. */
#define SCALED(on_host, on_lab) (in_lab ? (on_lab) : (on_host))

/* A call that takes this long has waited for the network, however slow the machine. */
#define BLOCKED_MS 4500

#define OPTIONS(...) (&(struct vbl_options)VBL_INIT(struct vbl_options, __VA_ARGS__))
#define LOOP_OPTIONS(...) (&(struct vbl_loop_options)VBL_INIT(struct vbl_loop_options, __VA_ARGS__))

/* An event that waits for EXPECT. A message's data is a copy. */
struct seen {
    struct vbl_event event;
    struct vbl_event *slot; /* the original, until the end's next turn */
    struct seen *next;
    char copy[];
};

struct end {
    const char *name;
    vbl_loop *loop;
    vbl_listener *listener;
    vbl_conn *conn; /* the latest */
    char address[VBL_ADDRESS_MAX];
    bool stopped;   /* gets no turns */
    int batch;      /* events to a turn; 0 for all that fit */
    int moves;      /* VBL_PATH is only counted, if it is a rise or `paths_may_fail` is set */
    int losses;     /* likewise VBL_RESUMING */
    unsigned epoch; /* as of the latest VBL_CONNECTED or VBL_PATH */
    /* Returns whether it has dealt with the event, which otherwise waits for EXPECT. */
    bool (*handler)(struct end *end, struct vbl_event *event);
    struct vbl_event events[64];
    struct seen *first, *last, *taken;
};

extern struct end client, server;

/* Unless a test sets this, losing a path fails it. Resuming would hide many a fault. */
extern bool paths_may_fail;

/* A third party, such as a proxy, that runs whenever its descriptor is readable. */
extern struct bystander {
    int fd;
    void (*run)(void);
} bystander;

/* ---- Driving (rig.c) ---- */

void start(struct end *end, const struct vbl_loop_options *options); /* implied by first use */
void finish(struct end *end);
void finish_both(void);
int turn(struct end *end, int timeout_ms);
bool pump(int timeout_ms); /* returns whether anyone had work */
void run_for(int ms);      /* and then until the work that a stall has held up is done */
int64_t patience(void);
void pump_before(int64_t deadline, const char *awaited);
struct vbl_event *expect(struct end *end, enum vbl_event_type type);
void expect_closed(struct end *end, int status);
void expect_quiet(struct end *end);
const char *describe(const struct vbl_event *event);

#define OK(call) HERE(check_ok(#call, call))
#define FAILS(call, error) (EQUAL(call, -(error)), CHECK(vbl_last_error()[0]))
#define EXPECT(end, type) HERE(expect(end, type))
#define CLOSED(end, status) HERE(expect_closed(end, status))
#define QUIET(end) HERE(expect_quiet(end))
#define UNTIL(condition)                                                                           \
    for (int64_t deadline = HERE(patience()); !(condition);)                                       \
    pump_before(deadline, #condition)

void check_ok(const char *call, ssize_t result);

/* ---- Short times that must not run out (rig.c) ----
 * Where neither waiting nor a longer time will do, the test says what it needs of the machine, and
 * is run again if it fails after the machine, and not the library, took that time away. */

/* Returns `ms`, or more in a later run. What comes before end_hurry must take less. */
int hurry(int ms);
void end_hurry(void);
/* From here on, the rig must never be held up for so long. */
void need_no_stall_of(int ms);
/* Returns cpu_us(). A virtual machine charges the time that it loses to whoever was running, so any
 * stall from here on earns another run. */
int64_t begin_cpu_count(void);

/* ---- Connecting and talking (talk.c) ---- */

/* These rotate through a few buffers. */
__attribute__((format(printf, 1, 2))) const char *text(const char *format, ...);
const char *address_of(const char *ip, int port);
const char *fresh_address(void);

struct vbl_options for_target(const struct vbl_options *options);
void listen_at(const char *address, const struct vbl_options *options);
void listen_with(const struct vbl_options *options);
void dial_to(const char *address, const struct vbl_options *options);
void dial_with(const struct vbl_options *options);
void accept_request(void);
void await_path(vbl_conn *conn, enum vbl_path_kind path);
void await_connected(enum vbl_path_kind path);
void establish(void); /* accept_request, then await_connected on the target's path */
void connect_with(const struct vbl_options *dialling, const struct vbl_options *listening);
void hang_up(void);

struct vbl_conn_info info_of(const vbl_conn *conn);
struct vbl_listener_info listener_info(void);
/* Whether the client's connection is on a device with a driver or a used feature of this name. */
bool device_has(const char *name);
struct vbl_counters counters_of(const vbl_conn *conn);
struct vbl_counters totals_of(const struct end *end);

uint64_t next_random(uint64_t *state);
/* Up to 65 MiB that depend on `seed`, and stay valid. */
const char *bytes(size_t seed, size_t size);
void check_bytes(const struct vbl_event *event, size_t seed, size_t size);
void send_bytes(struct end *end, size_t seed, size_t size);
/* Sends messages with seeds from 0 until the path takes no more. Returns how many. */
size_t send_until_full(struct end *end, size_t size);
void exchange(size_t size);

/* Returns the next message as the library has lent it, and gives the end no more turns. */
struct vbl_event *receive_and_leave(struct end *end);

#define SEND(end, seed, size) HERE(send_bytes(end, seed, size))
#define RECEIVE(end, seed, size) HERE(check_bytes(expect(end, VBL_MESSAGE), seed, size))

/* Handlers. */
bool echo(struct end *end, struct vbl_event *event);
bool ignore_writable(struct end *end, struct vbl_event *event);

/* ---- Other processes and plain sockets (outside.c) ---- */

/* Both come before this process's first loop. The child of the first listens, and echoes with a
 * blocking vbl_wait; with the second it is this process that listens. */
pid_t spawn_echo_server(const struct vbl_options *options);
pid_t spawn_client(void (*run)(void), const struct vbl_options *listening);
void await_exit(pid_t child);

/* Moves this process to a network with nothing but loopback. */
void isolate(void);
/* The name of a file that lasts as long as the process. */
const char *file_with(const void *data, size_t size);
/* A key file for each digit. */
const char *key_of(char digit);
/* Of the target's kind. Nobody listens there unless the test does, and no other process can take it
 * when the test lets go. Lasts as text() does. */
const char *dead_address(void);

int plain_listen(int *port);
int plain_listen_at(const char *ip, int port);
int plain_accept(int listener);
int plain_dial(int port);
void plain_send(int fd, const void *data, size_t size);
bool readable(int fd, int timeout_ms);
void plain_reset(int fd);
/* Discards what has come, and says whether the other side has closed. */
bool hung_up(int fd);

/* ---- What the process holds (usage.c) ---- */

int open_descriptors(void);
/* As /proc has it: "S (sleeping)", say. Lasts as text() does. */
const char *state_of(pid_t process);
/* What a closed loop held may be freed by a helper thread, a little later. */
bool has_other_threads(void);
/* On the simulated fabric, which stands in for the lab. */
bool is_simulated(void);
int kernel_queue_pairs(void);
int kernel_shared_queues(void);
int64_t heap_bytes(void);
int64_t mapped_bytes(void);
int64_t private_bytes(void); /* these two count what is resident */
int64_t shared_bytes(void);
int64_t cpu_us(void);
/* 0 is this process, and the highest limit allowed. */
void limit_descriptors(pid_t process, size_t count);
/* Listens, and then runs the cycle many times (teardown.c). */
void check_nothing_stays_after(void (*cycle)(int number), int count);

#endif
