/* A loop belongs to one thread, and drives descriptors, pollers, alarms and tasks.
 *
 * Descriptor handlers and pollers only record what happened and schedule a task. Tasks do the work,
 * and write events straight into the caller's array, so nothing is freed while it is in use. Only
 * while no task is waiting may a poller have a message written there at once. */
#pragma once

#include <stdatomic.h>
#include <sys/epoll.h>

#include "base/batch.h"
#include "base/block.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/system.h"

struct vbl_loop;

struct vbl_task {
    struct vbl_list node;
    void (*run)(struct vbl_task *task);
    /* Background tasks come in bursts, so they share one short time slice per pass, in order. */
    bool background;
};

struct vbl_alarm {
    void (*fire)(struct vbl_alarm *alarm);
    uint64_t at; /* It is 0 while the alarm is not set. */
    /* A lenient alarm times out a peer. It is postponed once, so a stalled loop can read first. */
    bool lenient, postponed;
    struct vbl_alarm *child, *sibling;
    struct vbl_alarm **link; /* This is the pointer that points to this alarm. */
};

/* See job.h. */
struct vbl_job {
    struct vbl_list node;
    struct vbl_loop *loop;
    void (*work)(struct vbl_job *job); /* It runs on a worker thread. */
    void (*done)(struct vbl_job *job); /* It has the loop to itself, and may free the job. */
};

struct vbl_io {
    int fd;
    bool polled; /* A poller covers it, so its events do not make the loop call epoll more often. */
    void (*ready)(struct vbl_io *io, uint32_t events);
};

/* A poller busy-polls a ring, a completion queue or a socket while that has recent traffic. */
struct vbl_poller {
    struct vbl_list node;
    bool busy;
    void (*poll)(struct vbl_poller *poller);
    /* Polling has stopped, so from now on a descriptor must signal new work. */
    void (*arm)(struct vbl_poller *poller);
};

/* An extension is state that a path keeps per loop. It is created on first use. */
struct vbl_extension {
    void (*destroy)(struct vbl_extension *extension);
    /* This may be NULL. It is called first, while the closing loop can still start jobs. */
    void (*finish)(struct vbl_extension *extension);
    unsigned slow; /* This counts the objects in it whose destruction would block. */
};

struct vbl_loop {
    struct vbl_batch batch;
    struct vbl_list tasks;     /* These run in the next pass. */
    struct vbl_list deferred;  /* These run once the caller is done with the last events. */
    struct vbl_list idle;      /* These run before the loop sleeps, or within a tick. */
    struct vbl_list postponed; /* These came due while the owner was away, and wait for it. */
    struct vbl_list pollers;
    struct vbl_list tasks_end, background_end; /* Each marks the end of a round in its list. */
    struct vbl_alarm *alarms;                  /* This is the earliest one, or NULL. */
    struct vbl_blocks blocks;

    struct vbl_helper *helper; /* It may be NULL. */
    bool away; /* The helper is driving. The batch is the last one, and looks full. */
    bool interrupted;
    bool active;       /* Bytes have moved since the clock was read. */
    bool must_signal;  /* The outer descriptor is not readable, so new work must signal it. */
    int quick_passes;  /* So many more passes need not read the clock or call epoll. */
    uint64_t now;      /* This is the clock as it was last read. */
    long coarse_clock; /* It shows cheaply that the caller has been away for long. */
    uint64_t active_at, epoll_called_at, epoll_event_at, ticked_at;
    uint64_t long_spin; /* A slow device is worth polling for this long. It may be 0. */
    uint64_t no_yield_until;
    bool woke_soon; /* Polling for long_spin would have avoided the last sleep. */

    int epoll_fd;
    bool epoll_has_more; /* epoll had more events, which make no edge on the outer descriptor. */
    struct {
        int epoll_fd, signal_fd, timer_fd;
        bool signalled;
        uint64_t timer_at;
    } outer; /* See vbl_loop_fd. */

    struct {
        struct vbl_alarm alarm;
        size_t freed, peak; /* These are blocks.freed at the last alarm, and its largest step. */
    } trim;

    struct vbl_list background;
    struct vbl_task background_task;

    int spares[2]; /* See vbl_spares_take. A shared-memory client needs a socket and a file. */
    size_t spare_count;

    struct vbl_io wake;
    struct vbl_task wake_task, wake_event;
    atomic_bool woken;

    pthread_mutex_t lock; /* It guards `finished` and `abandoned`. */
    struct vbl_list finished;
    bool abandoned;
    struct vbl_job last_job;
    unsigned jobs;

    uint64_t id; /* It is random. */
    unsigned fork_depth;
    struct {
        struct vbl_list node, items;
        unsigned count;
    } mail;

    struct {
        struct vbl_list due;
        struct vbl_task task;
        bool running;
    } posts;

    struct {
        struct vbl_block *blocks;
        struct vbl_task task;
    } lent; /* See vbl_loop_lend. */

    struct vbl_held_log *held_log; /* A loop with a helper and a log callback has this. */

    /* These list the objects that belong to the loop, so that vbl_loop_close can close them. */
    struct vbl_list timers, watches, listeners, peer_tables;
    struct vbl_list draining; /* These links are sending their last bytes. */

    struct vbl_extension *verbs;
    struct vbl_poller *last_socket; /* This socket was read last. */
    struct vbl_loop_options options;
    enum vbl_log_level stderr_level;     /* It comes from VERBLINE_LOG, or is 0. */
    const _Atomic uint32_t *asked_level; /* `verbline log` sets it, from another process. */
    struct vbl_counters counters;        /* These count what no live connection accounts for. */
};

/* `loop` is zeroed heap memory, which vbl_loop_destroy frees, even after this has failed. */
int vbl_loop_init(struct vbl_loop *loop, const struct vbl_loop_options *options);
/* Frees the loop now, or when its last job has ended. */
void vbl_loop_destroy(struct vbl_loop *loop);
void vbl_loop_free(struct vbl_loop *loop);

/* Returns a copy of an event's data that lasts until the next wait, or NULL. */
const void *vbl_loop_lend(struct vbl_loop *loop, const void *data, size_t size);
/* Takes a block, and keeps it for as long. */
void vbl_loop_lend_block(struct vbl_loop *loop, struct vbl_block *block);
/* Closes the program's timers and watches. */
void vbl_close_watches(struct vbl_loop *loop);
/* Runs the functions that have been posted. */
void vbl_posts_run(struct vbl_task *task);
/* Runs background tasks for one time slice. It is the callback of background_task. */
void vbl_run_background(struct vbl_task *turn);

/* Does all of the loop's work that raises no event, until there is none or `must_yield` says so.
 * Returns how many milliseconds it may then sleep on its epoll descriptor, or -1 for ever. */
int vbl_run_unattended(struct vbl_loop *loop, bool (*must_yield)(const void *context),
                       const void *context);
/* Gives the owner what that has put off: tasks that raise events, and lines for its log. */
void vbl_hand_back(struct vbl_loop *loop);

/* Sets the alarm that gives memory back to the system after a burst, if there is any to give. */
void vbl_trim_consider(struct vbl_loop *loop);
/* A loop with memory to spare looks at it this often, frees the buffers that went unused meanwhile,
 * and sleeps again when none is left to give back. */
#define VBL_TRIM_EVERY (1000 * VBL_MS)

/* Makes the outer descriptor readable. */
void vbl_loop_signal(struct vbl_loop *loop);
/* Makes it unreadable until there is work or an alarm is due. */
void vbl_loop_clear_signal(struct vbl_loop *loop);

void vbl_loop_close_outer(struct vbl_loop *loop);
/* Closes one of the library's descriptors, unless it is negative, and sets it to -1. */
void vbl_close_fd(int *fd);

/* The simulation and the sanitized builds link tests/invariants.c, which defines these. */
struct vbl_state;
void vbl_check_transition(const struct vbl_state *table, unsigned from, unsigned to);
void vbl_check_invariants(struct vbl_loop *loop);
#ifdef VBL_CHECKED
#define VBL_CHECK(call) (call)
#else
#define VBL_CHECK(call) ((void)0)
#endif

#define VBL_LOG_LINE_MAX (2 * VBL_TEXT_MAX)
extern const char *const vbl_log_levels[VBL_LOG_DEBUG + 1];

static inline bool vbl_logs(const struct vbl_loop *loop, enum vbl_log_level level)
{
    return level <= loop->stderr_level || level <= *loop->asked_level ||
           (loop->options.log && level <= loop->options.log_level);
}

struct vbl_held_log *vbl_held_log_new(void);
/* Gives the callback what the helper thread has logged. */
void vbl_held_log_pass_on(struct vbl_loop *loop);

/* Never log a secret, a key or the user's data. */
void vbl_log(struct vbl_loop *loop, enum vbl_log_level level, const char *format, ...)
    VBL_PRINTF(3);

int vbl_io_start(struct vbl_loop *loop, struct vbl_io *io, uint32_t events);
/* Does the same for a descriptor that the library owns. */
int vbl_io_adopt(struct vbl_loop *loop, struct vbl_io *io, uint32_t events);
void vbl_io_change(struct vbl_loop *loop, struct vbl_io *io, uint32_t events);
void vbl_io_stop(struct vbl_loop *loop, struct vbl_io *io);
/* Stops watching the descriptor and closes it, if there is one. */
void vbl_io_close(struct vbl_loop *loop, struct vbl_io *io);

/* Returns whether the next descriptor would be one of the last few. Those are reserved for the
 * program and for connections that have to resume. */
bool vbl_descriptors_are_short(void);

/* The program may use those up too. So a loop that listens holds spare descriptors, and releases
 * them to accept a client, read its request and refuse it with a reason. */
void vbl_spares_take(struct vbl_loop *loop);
void vbl_spares_release(struct vbl_loop *loop);

static inline void vbl_loop_enlist(struct vbl_loop *loop, struct vbl_list *list,
                                   struct vbl_list *node)
{
    if (vbl_listed(node))
        return;
    vbl_list_append(list, node);
    if (loop->must_signal)
        vbl_loop_signal(loop);
}

static inline void vbl_schedule(struct vbl_loop *loop, struct vbl_task *task)
{
    if (vbl_listed(&task->node))
        return;
    if (VBL_UNLIKELY(task->background)) {
        vbl_list_append(&loop->background, &task->node);
        task = &loop->background_task;
    }
    vbl_loop_enlist(loop, &loop->tasks, &task->node);
}

static inline void vbl_defer(struct vbl_loop *loop, struct vbl_task *task)
{
    vbl_loop_enlist(loop, &loop->deferred, &task->node);
}

static inline void vbl_schedule_idle(struct vbl_loop *loop, struct vbl_task *task)
{
    vbl_loop_enlist(loop, &loop->idle, &task->node);
}

/* A task that is about to raise an event calls this first, and returns if it has been put off. */
static inline bool vbl_postpone_if_away(struct vbl_loop *loop, struct vbl_task *task)
{
    if (loop->away)
        vbl_loop_enlist(loop, &loop->postponed, &task->node);
    return loop->away;
}

static inline void vbl_cancel(struct vbl_task *task)
{
    vbl_list_remove(&task->node);
}

/* Records traffic on the poller, which keeps it polled and keeps the loop awake. */
static inline void vbl_poller_touch(struct vbl_loop *loop, struct vbl_poller *poller)
{
    poller->busy = loop->active = true;
    vbl_loop_enlist(loop, &loop->pollers, &poller->node);
}

void vbl_alarm_at(struct vbl_loop *loop, struct vbl_alarm *alarm, uint64_t at);
void vbl_alarm_stop(struct vbl_loop *loop, struct vbl_alarm *alarm);

static inline void vbl_alarm_in(struct vbl_loop *loop, struct vbl_alarm *alarm, uint64_t delay)
{
    vbl_alarm_at(loop, alarm, vbl_clock() + delay);
}
