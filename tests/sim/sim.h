/* The simulation's core: chance, virtual time, processes and their descriptors.
 * A function named sim_NAME, where NAME is the system's, is what the library calls in its place.
 *
 * The library's own code runs on simulated hosts, in one process. Its only switch for this turns
 * its own checks on. These files simulate what it calls:
 *
 *   run.c, process.c, proc.c   the clock, chance, /proc, processes and threads
 *   memory.c, files.c          the heap, mappings, memfd, epoll, eventfd and timerfd
 *   keys.c, inodes.c           the key file and XRC's file
 *   net.c, socket.c, tcp.c     two cables, IPv4, IPv6, names, Unix sockets and TCP
 *   rdma.h                     a RoCE or iWARP device on each cable; it lists its own files
 *   faults.c                   what goes wrong, and when
 *   scenario.h                 the workload and its checks; it lists its own files
 *
 * The folders have other workloads: calls/, cluster/, conformance/ and selftest/.
 *
 * Threads take turns, so the simulation finds no fault of memory ordering. A work request is one
 * packet. There is no subnet manager, iwpmd, fork with a loop open, or failure inside OpenSSL. The
 * main workload has no raw path, peer table or second loop in a process. The models have not been
 * compared with a real card. */
#ifndef SIM_H
#define SIM_H

#include <errno.h>
#include <sanitizer/asan_interface.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define KIB ((size_t)1024)
#define MIB (1024 * KIB)
#define US ((uint64_t)1000)
#define MS (1000 * US)
#define SECOND (1000 * MS)
#define NEVER UINT64_MAX
#define JUNK 0xa5 /* fills memory that nobody may rely on */

/* ---- A run (run.c) ---- */

extern uint64_t seed, now;
extern bool tracing;
extern bool aborts; /* on a failure, which makes libFuzzer keep the input */
/* The run fails if nothing at all happens for longer. */
extern uint64_t longest_lull;

/* Fails the next run, with its seed, if it crashes or takes too long in real time. */
void run_watch(void);
void run_begin(uint64_t new_seed);
/* Rings timers until every process has ended. Returns a digest of all that happened. */
uint64_t run_to_end(void);

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void trace_line(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))
#define TRACE(...) (tracing ? trace_line(__VA_ARGS__) : (void)0)

uint64_t below(uint64_t limit);
bool one_in(uint64_t n);
/* From `least` to `most`, with each power of two as likely as the next. */
uint64_t spread(uint64_t least, uint64_t most);

/* Memory that lasts for the run, so that a destroyed object can still be recognised. */
void *run_bytes(size_t size);
#define NEW(type) ((type *)memset(run_bytes(sizeof(type)), 0, sizeof(type)))

struct timer {
    void (*ring)(struct timer *timer);
    uint64_t at, order;
    size_t slot; /* 0 while it is not set */
};

void timer_set(struct timer *timer, uint64_t at, void (*ring)(struct timer *));
void timer_stop(struct timer *timer);

/* The linker gathers these, so one that never counted is known too. */
struct tally {
    _Alignas(32) const char *name;
    uint64_t count, calls;
    enum { MUST_HAPPEN, MAY_HAPPEN, FAILED_CALL } kind;
};

#define TALLY(text, kind)                                                                          \
    __extension__({                                                                                \
        static struct tally tally __attribute__((section("tallies"), used)) = {text, 0, 0, kind};  \
        &tally;                                                                                    \
    })
#define COUNT(text) (TALLY(text, MUST_HAPPEN)->count++, TRACE("[%s]", text))
#define NOTE(text) (TALLY(text, MAY_HAPPEN)->count++, TRACE("[%s]", text))

/* ---- Processes (process.c) ---- */

#define MAX_FDS 256

struct process {
    struct process *next;
    const char *name;
    int host, pid;
    unsigned user;
    bool ended, killed, stopped;
    bool hostile;    /* it may break the rules, and leave a mess */
    bool threadless; /* it was last refused a thread, so it has to wait itself */
    bool looping;    /* it has set itself up, and no call of its loop may be slow any more */
    bool away;       /* it is busy elsewhere, and leaves its loop to the helper thread */
    uint64_t stalled_until, busy;
    uint64_t edges; /* of all its files, which stand for those of an epoll */
    struct thread *threads;
    struct file *files[MAX_FDS];
    struct allocation *allocations;
    struct mapping *mappings;
    struct session *sessions;
    struct secret *secrets; /* that its TLS sessions have made */
    size_t heap, heap_limit, pinned, pin_limit;
    bool ignores_pin_limit; /* it has CAP_IPC_LOCK */
    /* Before Linux 5.12, ibv_fork_init has to come before anything is pinned. */
    bool old_kernel, fork_safe, has_pinned;
    bool has_memory_policy;
    int objects; /* of verbs and RDMA-CM */
    uint8_t *variables;
};

extern struct process *processes;
/* The one that runs, or NULL in the fabric's own timers. */
extern struct process *self;

/* What each simulated call takes. */
extern uint64_t call_time;

/* Whether variables and key files are the real ones. */
extern bool real_environment;

void processes_begin(void);
bool processes_live(void);
/* Whether the one that runs has more than this thread. */
bool process_has_threads(void);
struct process *process_start(const char *name, int host, void *(*body)(void *), void *argument);
/* Copies the stack and the variables, and nothing else. Returns NULL in the child. */
struct process *process_fork(void);
/* If `silent`, its host crashed, and no peer is told. */
void process_kill(struct process *process, bool silent);
/* Sleeps until `deadline`, or until one of the process's descriptors changes. */
void await(uint64_t deadline);
void process_wake(struct process *process);
/* For calls that wait for the network, which only a helper thread may make. */
void block_for(uint64_t time, const char *call);

/* The same once the process is `looping`. Until then, any thread may make it. */
void slow_call(uint64_t time, const char *call);
/* The thread is in a call for so long, in which everything else goes on. */
void take_time(uint64_t time);

/* Starts every simulated call: it takes time, in which everything else goes on. */
void enter(void);
/* The same for a call that can fail. Returns whether it must, with errno set. */
#define FAILS(number) call_fails(TALLY(__func__, FAILED_CALL), number)
bool call_fails(struct tally *tally, int number);
/* run.c: whether a timer is due. */
bool timer_due(void);

static inline int refuse(int number)
{
    errno = number;
    return -1;
}

/* Fails the run, unless the workload has put something else here. */
extern void (*not_simulated)(const char *function);

#define NOT_SIMULATED(function)                                                                    \
    void sim_##function(void)                                                                      \
    {                                                                                              \
        not_simulated(#function);                                                                  \
    }

#define NO_EFFECT(function)                                                                        \
    int sim_##function(void)                                                                       \
    {                                                                                              \
        return 0;                                                                                  \
    }

/* ---- Memory (memory.c, keys.c, inodes.c) ---- */

/* Frees what the process has; if it exited by itself, that is a leak. */
void memory_release(struct process *process);
/* The NUMA node that a mapping prefers, or -1. */
int memory_node(const void *address);
void memory_set_node(const void *address, int node);
size_t memory_mapped(const struct process *process);
void sessions_release(struct process *process);
/* Fails the run if this memory, which is being freed, has a key or a secret in it. */
void check_wiped(const void *bytes, size_t size);
/* proc.c: what a file under /proc holds, or NULL for any other name. */
const char *proc_text(const char *name);

/* What stands for a file that was opened with O_CREAT: it is the same for one host and name. */
const void *inode_of(int fd);
void inodes_begin(void);
int inode_open(const char *name);
/* Returns whether the descriptor is such a file's. */
bool is_inode(int fd);

/* ---- Descriptors (files.c) ---- */

struct file_kind {
    const char *name;
    uint32_t (*poll)(struct file *file);
    void (*close)(struct file *file);
};

struct file {
    const struct file_kind *kind;
    struct process *process;
    uint64_t edges;
    bool nonblocking;
};

int file_install(struct file *file, const struct file_kind *kind, bool nonblocking);
/* Fails the run unless the descriptor is open and, if `kind` is given, of that kind. */
struct file *file_get(int fd, const struct file_kind *kind);
int sim_close(int fd);
/* Frees the descriptor, and leaves its file open. */
void file_take(struct process *process, int fd);
void file_close(struct process *process, int fd);
/* What Linux calls a wake-up: an edge for epoll. */
void file_changed(struct file *file);
/* Sleeps until the descriptor is readable. */
void await_readable(int fd);

#endif
