/* The server's parts.
 *
 *   server.c    the public calls
 *   lead.c      the loop, and which thread a request gets
 *   clients.c   clients coming, falling silent and going
 *   session.c   one client's requests coming in and replies going out; version and flush
 *   schedule.c  which request may start, and the fids that it holds meanwhile
 *   perform.c   what each request does
 *
 * Only perform.c runs outside the leader, and it touches nothing but its request and its fids. */
#ifndef VBL_9P_SERVER_H
#define VBL_9P_SERVER_H

#include "address.h"
#include "allow.h"
#include "crew.h"
#include "fids.h"
#include "framer.h"
#include "tally.h"

/* For each client. */
#define REQUESTS_MAX 256
#define REQUEST_BYTES_MAX (16 * MIB)
#define REPLY_BYTES_MAX (16 * MIB)
#define XATTRS_MAX 128

/* The core posts a receive again only at the next wait, and a reply may leave before that. */
#define SPARE_RECEIVES 8
#define RECEIVES (KERNEL_DEPTH + SPARE_RECEIVES)

enum request_state { WAITING, RUNNING, FLUSHING };

struct request {
    struct job job;
    struct vbl_9p_call call;
    struct session *session;
    const struct rule *rule;
    struct fid *fid, *fid2; /* a sweep has a list in `fid` */
    struct buffer *bytes;   /* the message */
    struct buffer *room;    /* for the data of the reply */
    atomic_bool interrupted;
    bool slow; /* by how long it took */

    /* The leader's. */
    struct vbl_list node;
    enum request_state state;
    bool aside;             /* it runs on another thread */
    bool abandoned;         /* it gets no reply, and its tag is free */
    bool forsakes;          /* it is counted in its fid's `forsaken` */
    bool flushed;           /* a flush waits for it */
    struct request *target; /* of such a flush */
    uint64_t arrived_at;

    struct vbl_9p_message in, out;
};

enum {
    USES_FID = 1,
    USES_FID2 = 2,
    MAKES_FID = 4,
    MAKES_FID2 = 8,
    ALONE = 16,     /* it has its fid to itself */
    CHANGES = 32,   /* the tree */
    HARMLESS = 64,  /* a flush need not wait for it */
    HAS_DATA = 128, /* in its reply */
    ON_XATTR = 256, /* its fid may be an attribute's */
    HAS_GID = 512,
};

struct rule {
    int (*perform)(struct request *request);
    unsigned flags;
};

struct door {
    struct door *next;
    vbl_listener *listener;
    enum wire wire;
    int liveness_ms;
};

struct session {
    vbl_9p_server *server;
    const struct door *door;
    vbl_conn *conn; /* NULL after VBL_CLOSED */
    uint64_t id;
    struct vbl_list node;
    struct vbl_list ready_node;

    struct framer framer;
    size_t taken; /* of a piece that was put back */
    size_t msize; /* 0 until a version is agreed */
    size_t receive_size;
    bool paused, at_eof;
    bool resetting; /* nothing starts until every fid has been released */
    bool ending;

    struct vbl_list open, unsent;
    size_t requests, request_bytes, reply_bytes, xattrs;
    int waiting, running, aside;
    uint64_t slow_types, suspect_types, searches;
    struct fids fids;
    struct fid *orphans;  /* for the next sweep */
    struct request sweep; /* releases fids; WAITING while it is not in use */

    uint64_t batch; /* the last one with messages of ours, and how many */
    int arrivals;
    int quiet_s;
    bool probing;
    bool doubted; /* since it last spoke, there has been a reason to ask whether it lives */
};

struct vbl_9p_server {
    struct vbl_9p_server_options options;
    struct vbl_9p_operations operations;
    struct vbl_loop_options loop_options;
    struct allowed allowed;
    struct identity *identity; /* to act as, unless that is the process's own */
    uid_t uid;
    bool leader_abstains; /* from operations, because it must not change its user */

    vbl_loop *loop;
    vbl_timer *timer;
    vbl_region *probe; /* the source of empty WRITEs */
    struct door *doors;
    struct crew crew;
    bool started, stopped;
    atomic_bool stopping;
    pthread_mutex_t asking; /* for `started` and `stopped`, and held during a question */

    struct buffers buffers;
    struct vbl_list sessions;
    struct vbl_list ready;
    int session_count, aside;
    uint64_t last_id, batch, requests, errors;
    struct tallies tallies;
};

/* lead.c */
bool vbl_9p_lead(struct crew *crew, struct job *left);

/* clients.c */
void vbl_9p_hear_dial(vbl_9p_server *server, const struct vbl_event *event);
void vbl_9p_hear_closed(struct session *session, const struct vbl_event *event);
void vbl_9p_forget(struct session *session);
void vbl_9p_tick(vbl_9p_server *server);
void vbl_9p_stop(vbl_9p_server *server);

/* session.c */
__attribute__((format(printf, 3, 4))) void
vbl_9p_log(const struct session *session, enum vbl_log_level level, const char *format, ...);
void vbl_9p_make_ready(struct session *session);
/* For when the server has run short of something that dead clients may hold. */
void vbl_9p_doubt_all(vbl_9p_server *server);
void vbl_9p_hear(struct session *session, struct vbl_event *event);
void vbl_9p_answer(struct request *request);
void vbl_9p_conclude(struct request *request); /* answers one that has run, and its flushes */
void vbl_9p_send_unsent(struct session *session);
void vbl_9p_return_room(struct session *session, struct buffer *room);
void vbl_9p_end_session(struct session *session, bool gracefully);
void vbl_9p_hear_eof(struct session *session);

/* schedule.c */
/* Starts a request and returns it for a thread to run, or NULL if none can start now. */
struct request *vbl_9p_next_request(struct session *session);
void vbl_9p_finish(struct request *request);

/* perform.c */
const struct rule *vbl_9p_rule(uint8_t type); /* NULL unless the type is a request's */
extern const struct rule vbl_9p_sweep_rule;
void vbl_9p_perform(struct job *job);

static inline void vbl_9p_refuse(struct request *request, int code)
{
    request->out.type = VBL_9P_ERROR;
    request->out.error = (uint32_t)-code;
}

static inline uint64_t vbl_9p_type_bit(uint8_t type)
{
    return (uint64_t)1 << (type / 2 % 64);
}

#endif
