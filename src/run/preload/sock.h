/* A sock is what this process knows of one TCP socket. Its lock guards all of it, and is held in
 * every function here that takes one, unless that says otherwise. No read or write sleeps with it.
 * Only the gathering of unread bytes ever waits with it. */
#pragma once

#include <poll.h>

#include "base/system.h"
#include "run/lane.h"
#include "run/preload/pool.h"
#include "run/preload/report.h"
#include "run/preload/settings.h"
#include "run/preload/table.h"

enum flow { FLOW_WAITING, FLOW_OPEN, FLOW_OVER };

/* A link is a pair of lanes, and belongs to one process. See link.c. */
struct link {
    struct lanes *lanes; /* It is NULL without a link. */
    enum flow input, output;
    struct lane_reader in;
    struct lane_writer out;
    bool relayed;
    struct own bell;      /* The relay and this end wake each other with it. */
    bool is_held;         /* TCP has bytes or an end that the relay has not yet vouched for. */
    int no_delay, cork;   /* These are the program's options. The kernel's let a tail go at once. */
    unsigned unconfirmed; /* So many TCP segments may have no acknowledgement yet. */
    int64_t budget;       /* With --promote random, it ends after so many more bytes. */
    uint64_t put, taken;  /* These count the bytes that have gone through the lanes. */

    /* output.c uses these. */
    size_t capacity;
    uint64_t promised, in_flight;
    uint64_t checked_at, checked_records, probed_at;
    bool probes; /* The next write goes on TCP, where a peer that has died answers with a reset. */
    uint64_t progress, progress_at, trim_position;
};

struct unread_bytes {
    _Atomic uint64_t position;
    _Atomic bool resets;  /* See unread_abandon. */
    struct linger linger; /* This is then the program's value. */
    uint8_t data[];
};

/* The bytes that a link had, and that the program has yet to read before TCP's. See unread.c. */
struct unread {
    struct unread_bytes *bytes; /* It is NULL if there are none. */
    size_t size, room;
    bool is_shared;
    struct own file;
    ino_t socket;
};

/* See meet.c. */
struct meeting {
    enum { MEET_NONE, MEET_OFFERED, MEET_ASKED, MEET_ASKED_RELAY, MEET_LINKED } step;
    struct own socket;
    struct ends ends;
    uint64_t began, gap;
    uint64_t first_call; /* The first meeting began at this call. */
    unsigned looks, failures;
    bool has_waited;
};

/* All the processes that hold a socket share one. See family.c. */
struct family {
    _Atomic int holders;
    _Atomic bool barred;
};

enum chore { CHORE_MEET, CHORE_TRIM, CHORE_KINDS };

struct sock {
    pthread_mutex_t lock;
    unsigned generation; /* It changes when the socket is closed. */
    struct {
        struct sock *next;
        bool listed;
        uint64_t due;
        void (*work)(struct sock *sock);
    } chores[CHORE_KINDS];

    /* From here on it starts as zeros. */
    int fd;              /* This is one of its descriptors. */
    unsigned fd_count;   /* It is 0 for a free sock. */
    _Atomic bool active; /* The kernel alone does not know its input: see sock_settle. */
    bool dialled, nonblocking, barred;
    bool must_push;          /* Its next send is the first since a link: see link_push. */
    bool miscounted;         /* Another process may have moved bytes. */
    uint64_t sent, received; /* These count TCP's bytes. */
    uint64_t calls, next_call;
    int error; /* It is reported once the input before it has been read. */

    unsigned sleepers; /* These threads and watches wait for input, and keep the gate asleep. */
    unsigned unaware;  /* These threads read or wait, and would miss a lane that opened. */
    unsigned sending;  /* These threads are in a send on TCP. */

    struct watch *watches;
    short kernel; /* For the watches: this is what poll last said, unless `kernel_changed`. */
    bool kernel_changed;

    struct family *family;
    bool is_spawned; /* posix_spawn may copy it to another descriptor. */
    struct {
        struct own socket;
        struct guard *by;
    } swapped; /* A parcel has its descriptors meanwhile. See parcel.c. */

    struct vbl_ps_row *row; /* It may be NULL. See ps.h. */
    enum why shown_why;
    uint64_t bytes[2]; /* The program has written and read so many. */

    struct tally tally;
    struct meeting meeting;
    struct unread unread;
    struct link link;
};

/* Each of the files below uses only those that come before it. */

/* ---- sock.c ---- */

extern struct pool socks;

/* These two return it locked, or NULL. */
struct sock *sock_lock_slowly(int fd);

static inline struct sock *sock_lock(int fd)
{
    struct sock *sock = table_get(fd, TABLE_SOCKET);
    if (!sock || inside())
        return NULL;
    lock(&sock->lock);
    if (table_get(fd, TABLE_SOCKET) == sock && !sock->swapped.by)
        return sock;
    unlock(&sock->lock);
    return sock_lock_slowly(fd);
}

static inline void sock_unlock(struct sock *sock)
{
    unlock(&sock->lock);
}

/* Locks it again after a wait. Returns false, and leaves it unlocked, if it has been closed. */
static inline bool sock_relock(struct sock *sock, unsigned generation)
{
    lock(&sock->lock);
    if (sock->generation == generation)
        return true;
    sock_unlock(sock);
    return false;
}

/* Calls `visit` on each sock, which it locks. */
void sock_each(void (*visit)(struct sock *sock));

/* Whether its input can come in a lane. */
static inline bool sock_reads_lane(const struct sock *sock)
{
    return sock->link.input == FLOW_OPEN;
}

/* Whether the reader has seen the last record, after a lane_next that found none. */
static inline bool link_input_has_ended(const struct sock *sock)
{
    return sock->link.in.gate & (LANE_FINISHED | LANE_SHUT);
}

/* A waiter calls the first, checks for input once more, sleeps, and calls the second. */
void sock_sleep(struct sock *sock);
void sock_wake(struct sock *sock);
/* Notes why it is on TCP, and bars it from promotion if the reason lasts. */
void sock_note_why(struct sock *sock, enum why why);

/* ---- order.c ---- */

#define ORDER_OF_TCP ((uint64_t)1 << 62)

void order_note_lane_write(struct sock *sock);
/* It may unlock meanwhile, and returns false as sock_relock does. */
bool order_before_write(struct sock *next);
/* Returns the time of its input, or 0 if only the kernel knows its place. */
uint64_t order_of(struct sock *sock);

/* ---- chores.c: work that is due at a time, done by whichever thread calls next ---- */

extern _Atomic uint64_t chores_due[CHORE_KINDS];

void chore_at(struct sock *sock, enum chore chore, uint64_t due, void (*work)(struct sock *));
/* With no lock held, does what is due, and returns when more will be. */
uint64_t chores_run(void);

/* ---- ready.c ---- */

/* Whether there is input that takes no system call to find. */
bool input_is_waiting(struct sock *sock);
bool output_may_use_lane(const struct sock *sock);
/* Whether the writer of a full lane had better wait for the reader than send on TCP. */
bool output_is_worth_waiting(struct link *link);
/* Whether it is so, and the lane is nearly full. */
bool output_is_full(struct sock *sock);
/* Turns what poll says of the TCP socket into what it would say if all bytes went there. Sets
 * `*again` if something in `wanted` can become ready without waking a sleeper. */
short sock_ready(struct sock *sock, short kernel, short wanted, bool *again);
/* Asks the kernel, unless `kernel` is still right. */
short sock_kernel(struct sock *sock);

/* ---- watch.c, which has more in watch.h ---- */

/* Sets `active` after a change to the link, the unread bytes or the error. */
void sock_settle(struct sock *sock);

/* ---- meeting.c ---- */

#define MEET_FIRST_CALL 16 /* A shorter connection pays nothing. */
#define MEET_DOUBLINGS 16U /* Each failure doubles the calls until the next try. */

extern _Atomic unsigned meeting_count; /* These hold a descriptor. */

void meet_set_step(struct sock *sock, unsigned step);
void meet_cancel(struct sock *sock);
/* Has the next meeting come later than the last one did. */
void meet_later(struct sock *sock);
uint64_t meet_random(void);

/* ---- link.c ---- */

/* Maps the lanes. Returns false if it cannot. */
bool link_attach(struct sock *sock, int memory, bool relayed);
/* Reads SO_SNDBUF, which bounds what the lane takes. */
void link_measure(struct sock *sock);
/* These two end one direction, and the link with the second. The input must have been read. */
void link_end_output(struct sock *sock);
void link_end_input(struct sock *sock);
/* Stops the writer. Returns whether records are unread, or may yet come from a relay. */
bool link_shut_input(struct sock *sock);
void link_drop(struct sock *sock);
/* Sends at once what TCP has been given. */
void link_push(struct sock *sock);
/* Wakes the relay, if `flags` of a gate that it reads say that it sleeps. */
void link_ring(struct sock *sock, uint64_t flags);

/* ---- unread.c ---- */

bool unread_grow(struct unread *unread);
ino_t unread_inode(int fd);
/* Returns how many there are, and drops them if that is none. */
size_t unread_size(struct sock *sock);
/* Takes MSG_PEEK and MSG_TRUNC. */
void unread_take(struct sock *sock, struct vbl_gather *to, int flags);
/* Puts them where other processes can take them too. Returns their file, or 0. */
int unread_share(struct sock *sock);
bool unread_adopt(struct sock *sock, int file);
/* This process will read no more. */
void unread_abandon(struct sock *sock);
void unread_drop(struct sock *sock);
/* Ends the connection with a reset at both ends, because bytes are lost. */
void sock_reset(struct sock *sock);

/* ---- merge.c: nothing here waits, and `flags` may have MSG_PEEK and MSG_TRUNC ---- */

enum step { STEP_ON, STEP_STOP, STEP_OVER, STEP_DAMAGED, STEP_PEEKS_FAR };

/* Returns how many bytes, 0 at the end or with `error` set, or -EAGAIN. */
ssize_t merge_tcp(struct sock *sock, struct vbl_gather *to, size_t size, int flags);
/* `in` is the link's reader, or for a peek a copy. */
enum step merge(struct sock *sock, struct lane_reader *in, struct vbl_gather *to, int flags);
/* Merges from the link's reader, and ends the input or resets as the result says. */
void merge_take(struct sock *sock, struct vbl_gather *to, int flags);

/* ---- demote.c ---- */

/* Goes back to TCP, and keeps the bytes that are unread. */
void sock_demote(struct sock *sock, enum why why);
/* It takes the lock itself, and ignores a descriptor that is no sock. */
void fd_demote(int fd, enum why why);
/* Empties the bell, and resets the connection if the relay has gone. */
void link_hear_bell(struct sock *sock);

/* ---- opening.c ---- */

/* Opens each direction that can now be opened. */
void link_advance(struct sock *sock);
/* Returns whether `sent` is what the kernel has counted, or cannot be told now. It ends the output
 * of a socket that can send no more. */
bool link_saw_all_sends(struct sock *sock);

/* ---- input.c ---- */

/* Takes what has come, as merge does. Returns whether the stream has ended. */
bool input_take(struct sock *sock, struct vbl_gather *to, int flags);
/* After input_take has found nothing: returns whether TCP has news for it. */
bool input_probe(struct sock *sock);
/* What FIONREAD says. */
int input_size(struct sock *sock);

/* ---- output.c ---- */

#define OUTPUT_SLICE (200 * VBL_US) /* A writer looks this often for room in a lane. */

enum output { OUTPUT_TO_TCP, OUTPUT_FULL, OUTPUT_PUT };
/* Adds one record if the lane is to take the next bytes. Its tail is then still in `from`. */
enum output output_put(struct sock *sock, struct vbl_gather *from);
/* Returns how many bytes may now go on TCP, which output_sent must then be told. */
size_t output_promise(struct sock *sock, size_t size);
void output_sent(struct sock *sock, size_t promised, size_t sent);

/* ---- family.c ---- */

/* The program filters its system calls, so we make none that can be avoided. */
extern _Atomic bool is_filtered;

void family_start(void);
void family_before_fork(void);
void family_after_fork(bool in_child);
/* Whether no other process holds it now. */
bool family_is_alone(struct sock *sock);
void family_leave(struct sock *sock);
/* Takes that back after a failed exec. */
void family_rejoin(struct sock *sock);
/* A child of vfork shares our memory, and must not change it. */
bool in_vfork_child(void);

/* ---- meet.c ---- */

void meet_on_call(struct sock *sock);
/* Takes the next step, if the other end has. */
void meet_step(struct sock *sock);
/* With --promote now or random, lets a meeting finish. It unlocks meanwhile, and returns false as
 * sock_relock does. */
bool meet_wait(struct sock *sock);
/* Learns from a closing connection whether meetings pay. */
void meet_learn(const struct sock *sock);
/* No connection is promoted from now on. */
void meet_never(enum why why);

/* Counts a read or write, and tries a meeting if it is time. */
static inline void meet_count(struct sock *sock)
{
    if (VBL_UNLIKELY(++sock->calls >= sock->next_call))
        meet_on_call(sock);
}

/* ---- streams.c ---- */

void stdio_may_use(struct sock *sock);

/* ---- lifetime.c ---- */

/* Returns it locked, or NULL. */
struct sock *sock_open(int fd);
/* These take the lock themselves, and ignore a descriptor that is no sock. */
void fd_copied(int fd, int copy);
void fd_forget(int fd, bool is_closed);
/* Forgets a socket that has never met its peer. That is harmless even in a child of vfork, so a
 * short connection's close is spared the system call that asks. */
bool fd_forget_if_plain(int fd);

/* Makes a slice of at most `size` bytes for a system call, and returns how many parts it has. */
#define SLICE_PARTS 32
static inline size_t slice(struct vbl_gather from, size_t size, struct iovec parts[SLICE_PARTS])
{
    size_t count = 0;
    for (size = VBL_MIN(size, from.left); size && count < SLICE_PARTS;) {
        struct vbl_span span = vbl_gather_next(&from, size);
        parts[count] = (struct iovec){(void *)span.data, span.size};
        count += span.size != 0;
        size -= span.size;
    }
    return count;
}
