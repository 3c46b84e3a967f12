/* selftest runs the same steps on each route: a path, and on RDMA a port and a connection manager.
 *
 *   selftest.c   the command
 *   local.c      the routes of this host, and a peer for them; remote.c has those to a server
 *   steps.c      what is tested
 *   trial.c      a route's connection, and the client's half of a round
 *   show.c       the report; redact.c takes the addresses out of it
 *   route.c      what all of these share; ../bench_round.h has what the two ends say
 *
 * The routes are shared memory, TCP, and on each active port rdma-cm, oob and xrc.
 * VERBLINE_RDMA_DEVICE keeps them to one device. With HOST:PORT they are on the one device that
 * this address gets, and an address with a scheme is the only route.
 *
 * A route is "not available" if the device cannot do it, its port is down or has no IP address,
 * one end has no RDMA, or VERBLINE_PATHS forbids it. That does not affect the exit status. It
 * has "failed" if it should work and does not. That includes a device that cannot be opened or
 * set up, and RDMA-CM on a host without rdma_ucm or librdmacm. SIGINT gives the report so far,
 * and status 1.
 *
 * `bench serve` gives each self-test two buffers of at most 16 MiB. If its address has no
 * scheme, it also listens for XRC on a free port, while a self-test that has asked for that is
 * connected. */
#ifndef CLI_SELFTEST_H
#define CLI_SELFTEST_H

#include "bench_round.h"
#include "histogram.h"
#include "report.h"
#include "session.h"

#define REASON_SIZE 512
#define MOST_STEPS 16
#define TIMED_STEPS 5
#define TRIAL_EVENTS 64

enum outcome { NOT_RUN, PASSED, FAILED, UNAVAILABLE };

struct verdict {
    enum outcome outcome;
    char reason[REASON_SIZE];
};

struct result {
    struct verdict verdict;
    uint64_t bytes, direct_bytes; /* checked, and moved with no copy through the path's buffers */
    double mib_per_s, p50_us, p99_us; /* 0 unless the step measures it */
};

/* The features that a device goes without, and for which the library rightly copies. */
struct refusals {
    bool reads, windows;
};

struct route {
    struct route *next;
    const char *name; /* "shm", "tcp", or the connection manager */
    enum vbl_path_kind path;
    char device[64]; /* on this host; "" until it is known */
    int port;        /* 0 on the way to a server */
    /* On this host, the address is the one to listen on until the peer has done so. */
    char address[320], source[64];
    int excuse; /* a dial that fails with this shows only that the route does not exist */
    struct refusals refusals;
    struct verdict verdict;
    struct result results[MOST_STEPS];
};

struct selftest {
    struct session *session;
    struct route *routes;
    int slice_ms; /* for each timed step */
};

struct trial {
    const struct selftest *test;
    struct route *route;
    struct verdict *verdict; /* where a failure goes */
    struct result *result;   /* of the step at hand */
    vbl_loop *loop;
    struct side side;
    uint64_t handle, deadline_ns;
    size_t room; /* of the smaller of the two regions */
    uint32_t seed;

    bool connected, closed, timed_out;
    int status;         /* of VBL_CLOSED */
    bool may_lose_path; /* the step brings that about */
    unsigned losses;    /* VBL_RESUMING */
    bool taking;        /* the next message is the round's */
    bool asked;         /* an answer is owed */
    struct answer answer;
    unsigned transfers;  /* under way */
    int transfer_status; /* the first error */
    uint64_t round_ns;   /* the time that the last round's bytes took */
    struct histogram round_trips_ns;
    struct vbl_event events[TRIAL_EVENTS];
};

struct step {
    const char *name;
    bool (*run)(struct trial *trial);
};

/* It ends with an empty row. */
extern const struct step steps[];

/* route.c */
/* "rdma-cm on mlx5_0 port 1". It lasts until the next call. */
const char *route_title(const struct route *route);
/* NULL, with the reason said, if there is no memory. */
struct route *route_add(struct selftest *test, const char *name, enum vbl_path_kind path);
/* False if the port is down, or its device has no reliable connections by design. */
bool should_work(const struct vbl_port_info *port);
void note_refusals(struct refusals *refusals, const struct vbl_port_info *port);
/* The first verdict stands. Returns false. */
PRINTF_LIKE(3)
bool conclude(struct verdict *verdict, enum outcome outcome, const char *format, ...);
/* A loop that logs as the command was told to. Fails as the library does. */
int open_loop(const struct selftest *test, vbl_loop **loop);
void set_warning(const char *line);
/* Appends the library's latest warning to a reason, if there has been one on this route. */
void add_warning(struct verdict *verdict);
/* The options of both ends. */
struct vbl_options options_for(const struct selftest *test, const struct route *route);

/* local.c and remote.c. The plans return an exit status. */
struct peer;

int plan_local(struct selftest *test);
/* Listens for the route, and serves on a thread. NULL if the route has its verdict. */
struct peer *peer_start(const struct selftest *test, struct route *route);
void peer_stop(struct peer *peer);
/* `scout` is to be closed once the routes have been tested. */
int plan_remote(struct selftest *test, struct trial **scout);

/* steps.c */
void run_steps(struct trial *trial);

/* trial.c. Whatever returns false has given its verdict, or has been interrupted. */
/* A loop of its own, so that nothing stays pinned from one route to the next. NULL if it fails. */
struct trial *trial_open(const struct selftest *test, struct route *route);
void trial_close(struct trial *trial);
/* Makes a new connection, in place of any that there is. */
bool trial_connect(struct trial *trial);
bool trial_hang_up(struct trial *trial);
struct vbl_conn_info trial_info(const struct trial *trial);
bool trial_is_on_route(struct trial *trial);
/* Sends an order. trial_ask waits for the answer too. */
bool trial_tell(struct trial *trial, enum verb verb);
bool trial_ask(struct trial *trial, enum verb verb);
bool trial_get_grant(struct trial *trial);
/* Waits for the answer, the transfers and the path. */
bool trial_settle(struct trial *trial);
bool trial_prepare(struct trial *trial, struct round round);
/* Starts the read or write of one piece. Fails as the library does. */
int trial_transfer(struct trial *trial, uint32_t piece);
/* A whole round. With `drops`, the path is dropped while its bytes are under way. */
bool trial_round(struct trial *trial, struct round round, bool drops);
/* Fails the step, and says in which round. */
PRINTF_LIKE(2) bool trial_fail(struct trial *trial, const char *format, ...);

/* show.c. Returns whether all passed. */
bool show_report(const struct selftest *test);

#endif
