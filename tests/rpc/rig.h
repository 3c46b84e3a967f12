/* What the tests of libverbline-rpc share. They use its public header alone. */
#ifndef RPC_RIG_H
#define RPC_RIG_H

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <verbline/rpc.h>

#include "pattern.h"
#include "probe.h"

enum {
    ON_RECORDS = 1,
    ON_CHUNKS = 2,
    ON_NATIVE_TCP = 4,
    ON_NATIVE_OTHER = 8,
    ON_NATIVE = ON_NATIVE_TCP | ON_NATIVE_OTHER,
    ON_IP = 16,
};

extern struct target {
    const char *name;
    unsigned bits;
    const char *scheme;
    enum vbl_path_kind path;
    unsigned paths;
} target;

extern const char *host;
extern bool in_lab;

#define SCALED(here, lab) (in_lab ? (lab) : (here))
#define OK(call) HERE((call) < 0 ? fail("%s: %s", #call, vbl_last_error()) : (void)0)
#define PATIENT ((struct timeval){.tv_sec = 100})

/* For both ends, unless a test changes them in between. */
extern struct vbl_rpc_options options;
extern struct vbl_options connection;

const char *listen_address(void);

/* Resets every TCP connection of this process. */
void cut(void);

/* ---- Blobs ---- */

blob make_blob(u_int seed, u_int size, u_int count);
bool is_intact(const blob *got);
blob answer_to(const blob *call);
/* Checks the reply to make_blob(seed, any, count), and frees it. */
void check_answer(blob *got, u_int seed, u_int count);
void free_blob(blob *given);

/* ---- An rpcgen server in a process of its own ---- */

extern struct service {
    pid_t pid;
    char address[VBL_ADDRESS_MAX];
    unsigned short plain_port; /* of libtirpc's own TCP transport, in the same svc_run */
} service;

/* rpcgen's, which is the service's unless a test puts its own in front. */
void probe_2(struct svc_req *request, SVCXPRT *transport);
extern void (*dispatcher)(struct svc_req *request, SVCXPRT *transport);

/* NULL for listen_address(). */
void start_service(const char *address);
void open_gate(void);
void wait_at_gate(void);
/* Waits until it has ended by itself, and well. */
void await_service(void);
void kill_service(void);

/* Connects to the service, on the target's path. */
CLIENT *dial(void);
/* Starts the service where it can start again, and returns a client that has made a call. */
CLIENT *dial_own_port(void);
void start_service_again(CLIENT *client);
struct vbl_rpc_info info_of(CLIENT *client);
struct rpc_err error_of(CLIENT *client);
enum clnt_stat ping(CLIENT *client, rpcproc_t procedure);
u_int tally_of(CLIENT *client);
enum clnt_stat try_swap(CLIENT *client, rpcproc_t procedure, u_int size, u_int count,
                        struct timeval timeout);
void swap(CLIENT *client, rpcproc_t procedure, u_int size, u_int count);

/* ---- Both ends on one loop ---- */

#define MOST_HELD 2048

extern struct rig {
    vbl_loop *loop;
    vbl_rpc *rpc;
    vbl_rpc_server *server;
    vbl_rpc_client *client;
    bool holds; /* the server keeps its requests for release() */
    struct held {
        struct vbl_rpc_request *request;
        blob arguments;
    } held[MOST_HELD];
    size_t held_count, served, finished;
    char log[1024];                               /* the server's last line */
    void (*other)(const struct vbl_event *event); /* gets the events that are not the library's */
} rig;

/* A call and what came of it. */
struct flight {
    blob arguments, results;
    struct rpc_err outcome;
    size_t order; /* in which it finished, from 1 */
};

void open_rig(void);
void open_server(void);
void open_client(const char *address);
/* A server, and a client that has made one call on the target's path. */
void open_pair(void);
void close_rig(void);
void turn(int timeout_ms);
#define UNTIL(condition)                                                                           \
    while (HERE(!(condition)))                                                                     \
    turn(5)
/* Until nothing has happened for a while. */
void settle(void);

/* Sends the flight's arguments; the results may name a buffer. */
void launch(struct flight *flight, rpcproc_t procedure, int timeout_ms);
/* Waits for it, checks the answer and frees both. */
void land(struct flight *flight);
void ended_with(struct flight *flight, enum clnt_stat status);
int release(size_t index);
struct vbl_rpc_info client_info(void);
struct vbl_rpc_info server_info(void);

/* ---- A peer that the test speaks for, word by word, on the same loop ---- */

extern struct raw {
    vbl_conn *conn;
    bool up, closed;
    size_t size, messages, transfers;
    unsigned char bytes[16 * KIB]; /* on RDMA the last message, on TCP all so far */
    size_t total;
} raw;

void raw_dial(const void *greeting, size_t size);
/* Returns the address for a client. */
const char *raw_listen(const void *greeting, size_t size);
uint32_t raw_word(size_t index);

struct words {
    size_t size;
    unsigned char bytes[16 * KIB];
};

#define PUT(to, ...)                                                                               \
    put_words(to, (const uint32_t[]){__VA_ARGS__}, COUNT(((const uint32_t[]){__VA_ARGS__})))
void put_words(struct words *to, const uint32_t *words, size_t count);
void put_bytes(struct words *to, const void *bytes, size_t size);
void put_call_head(struct words *to, uint32_t xid, rpcproc_t procedure);
void put_blob(struct words *to, blob *given);
void raw_send(const struct words *words);

#define CALL_HEAD 40
#define REPLY_HEAD 24
#define BLOB_HEAD 12

#endif
