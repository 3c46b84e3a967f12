/* What the tests need of the system, beyond what the library does. They run on the first host,
 * which has the lab's addresses.
 *
 *   SEED=7 CARD=mlx5 build/tests/sim/conformance/sim_conformance xrc@198.51.100.1 'close_*'
 *
 * That program has the conformance suite's own object files, and uses the lab's sizes. CARD names
 * a profile, and the default has every feature and no quirk. TRACE=1 prints the fabric's events.
 * Tests can use threads, pipes and signals that stop or kill, and can fork before they open a loop.
 * One that makes any other call that is not simulated is skipped, and says which. In the tests of
 * raw RDMA, a SEND waits for a receive, and a bad size or key gets the device's error. */
#include <ctype.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bridge.h"
#include "sim/faults.h"
#include "sim/rdma.h"
#include "sim/socket.h"

#define MAX_CHILDREN 64

struct pipe {
    uint8_t bytes[KIB];
    size_t size;
    int writers;
};

struct pipe_end {
    struct file file;
    struct pipe *pipe;
    bool writes;
};

/* A pid is an index here, plus one. */
static struct child {
    struct process *process, *parent;
    int status;
} children[MAX_CHILDREN];
static int child_count;
static void (*test)(void), (*after_test)(void);

static void *run_test(void *unused)
{
    test();
    after_test();
    REQUIRE(!self->objects || self->allocations, "%d RDMA objects are left", self->objects);
    for (struct process *each = processes; each; each = each->next)
        if (!each->ended && each != self)
            process_kill(each, false);
    process_kill(self, false);
    return unused;
}

void simulate(void (*run)(void), void (*after)(void), const char *name)
{
    const char *number = getenv("SEED");
    test = run;
    after_test = after;
    not_simulated = skip_for;
    real_environment = true;
    tracing = getenv("TRACE") != NULL;
    run_begin(number ? strtoull(number, NULL, 10) : 1);
    faults_reset();
    net_begin();
    sockets_begin();
    devices_begin();
    peers_are_raw = strncmp(name, "raw_", 4) == 0;
    cm_is_punctual = strncmp(name, "dial_", 5) != 0; /* others count on the order of dials */
    default_partition_works = true;
    longest_cm_delay = 10 * US; /* as in the lab, requests do not overtake by much */
    for (int cable = 0; cable < CABLES; cable++)
        device_fit(&devices[0][cable], card_chosen());
    process_start("test", 0, run_test, NULL);
    run_to_end();
}

/* ---- Pipes ---- */

static void wake_all(void)
{
    for (struct process *each = processes; each; each = each->next)
        process_wake(each);
}

static uint32_t poll_pipe(struct file *file)
{
    const struct pipe_end *end = (struct pipe_end *)file;
    return end->writes ? EPOLLOUT : end->pipe->size || !end->pipe->writers ? EPOLLIN : 0;
}

static void close_pipe(struct file *file)
{
    const struct pipe_end *end = (struct pipe_end *)file;
    end->pipe->writers -= end->writes;
    wake_all();
}

static const struct file_kind pipe_kind = {"pipe", poll_pipe, close_pipe};

static struct pipe *pipe_of(int fd)
{
    return ((struct pipe_end *)file_get(fd, &pipe_kind))->pipe;
}

int sim_test_pipe(int fds[2])
{
    struct pipe *pipe = NEW(struct pipe);
    pipe->writers = 1;
    for (int i = 0; i < 2; i++) {
        struct pipe_end *end = NEW(struct pipe_end);
        *end = (struct pipe_end){.pipe = pipe, .writes = i};
        fds[i] = file_install(&end->file, &pipe_kind, false);
    }
    return 0;
}

/* Files are real, with descriptors beyond the simulated ones. */
int sim_test_memfd_create(const char *name, unsigned flags)
{
    int low = memfd_create(name, flags), high = fcntl(low, F_DUPFD_CLOEXEC, MAX_FDS);
    close(low);
    return high;
}

int sim_test_close(int fd)
{
    return fd >= MAX_FDS ? close(fd) : sim_close(fd);
}

ssize_t sim_test_write(int fd, const void *bytes, size_t size)
{
    if (fd >= MAX_FDS)
        return write(fd, bytes, size);
    struct pipe *pipe = pipe_of(fd);
    REQUIRE(size <= sizeof pipe->bytes - pipe->size, "a pipe is full");
    memcpy(pipe->bytes + pipe->size, bytes, size);
    pipe->size += size;
    wake_all();
    return (ssize_t)size;
}

ssize_t sim_test_read(int fd, void *to, size_t size)
{
    struct pipe *pipe = pipe_of(fd);
    await_readable(fd);
    size = LEAST(size, pipe->size);
    memcpy(to, pipe->bytes, size);
    memmove(pipe->bytes, pipe->bytes + size, pipe->size -= size);
    return (ssize_t)size;
}

/* ---- Processes ---- */

pid_t sim_test_fork(void)
{
    if (self->allocations)
        skip_for("a fork with a loop open");
    REQUIRE(child_count < MAX_CHILDREN, "too many children");
    struct process *child = process_fork();
    if (!child)
        return 0;
    for (int fd = 0; fd < MAX_FDS; fd++) {
        if (!self->files[fd])
            continue;
        struct pipe_end *end = NEW(struct pipe_end);
        *end = *(struct pipe_end *)file_get(fd, &pipe_kind);
        end->file.process = child;
        end->pipe->writers += end->writes;
        child->files[fd] = &end->file;
    }
    children[child_count++] = (struct child){child, self, 0};
    return child_count;
}

/* Whoever has work for it then finds out by an error, as after a fault. */
static void end_child(struct child *child, int status)
{
    child->status = status;
    faults.struck |= child->process->objects > 0;
    process_kill(child->process, false);
}

void sim_test__exit(int status)
{
    for (struct child *each = children; each < children + child_count; each++)
        if (each->process == self)
            end_child(each, W_EXITCODE(status, 0));
    fail("the test exits");
}

int sim_test_kill(pid_t pid, int signal)
{
    struct child *child = &children[pid - 1];
    child->process->stopped = signal == SIGSTOP;
    if (signal == SIGKILL)
        end_child(child, SIGKILL);
    return 0;
}

pid_t sim_test_waitpid(pid_t pid, int *status, int options)
{
    for (enter();; await(now + MS)) {
        for (int i = 0; i < child_count; i++) {
            struct child *child = &children[i];
            bool stopped = (options & WUNTRACED) && child->process->stopped;
            if (child->parent != self || (pid > 0 && pid != i + 1) ||
                !(child->process->ended || stopped))
                continue;
            if (status)
                *status = child->status;
            child->parent = stopped ? self : NULL;
            return i + 1;
        }
        if (options & WNOHANG)
            return 0;
    }
}

pid_t sim_test_wait(int *status)
{
    return sim_test_waitpid(-1, status, 0);
}

void sim_test_pause(void)
{
    for (;;)
        await(NEVER);
}

int sim_test_setrlimit(int resource, const struct rlimit *limit)
{
    REQUIRE(resource == RLIMIT_MEMLOCK, "only the locked-memory limit can be set");
    self->pin_limit = limit->rlim_cur;
    return 0;
}

int sim_test_setuid(uid_t user)
{
    self->user = user;
    return 0;
}

/* Every file that the tests look for is there, but siw0 stands for any iWARP card. */
int sim_test_access(const char *name)
{
    return strstr(name, "/siw0") && !devices[0][0].iwarp ? refuse(ENOENT) : 0;
}

pid_t sim_test_getpid(void)
{
    return 1;
}

/* A child ends with the test. */
int sim_test_usleep(useconds_t us)
{
    take_time(us * US);
    return 0;
}

int sim_test_prctl(void)
{
    return 0;
}

int sim_test_setenv(const char *name, const char *value, int overwrite)
{
    return setenv(name, value, overwrite);
}

int sim_test_unsetenv(const char *name)
{
    return unsetenv(name);
}

char *sim_test_getenv(const char *name)
{
    return getenv(name);
}

int sim_test_toupper(int letter)
{
    return toupper(letter);
}

int sim_test_socket(int family, int type)
{
    return sim_socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC);
}

void sim_test_connect(void)
{
    skip_for("a blocking socket");
}

void sim_test_getsockopt(void)
{
    skip_for("a listening socket's TCP_INFO");
}

int sim_test_fcntl(int fd, int command, int value)
{
    if (command != F_SETFL)
        skip_for("FD_CLOEXEC");
    file_get(fd, NULL)->nonblocking = value & O_NONBLOCK;
    return 0;
}

/* ---- In place of the harness's clock, and of usage.c ---- */

int64_t sim_test_now_ms(void)
{
    enter();
    return (int64_t)(now / MS);
}

int sim_test_open_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < MAX_FDS; fd++)
        count += self->files[fd] != NULL;
    return count;
}

bool sim_test_has_other_threads(void)
{
    return process_has_threads();
}

int sim_test_kernel_queue_pairs(void)
{
    return qps_on(0, IBV_QPT_RC) + qps_on(0, IBV_QPT_XRC_SEND) + qps_on(0, IBV_QPT_XRC_RECV);
}

int sim_test_kernel_shared_queues(void)
{
    return srqs_of(self);
}

bool sim_test_is_simulated(void)
{
    return true;
}

int64_t sim_test_heap_bytes(void)
{
    return (int64_t)self->heap;
}

int64_t sim_test_mapped_bytes(void)
{
    return (int64_t)memory_mapped(self);
}

int64_t sim_test_cpu_us(void)
{
    return (int64_t)(self->busy / US);
}

void sim_test_limit_descriptors(pid_t process, size_t count)
{
    if (process || count)
        skip_for("a limit on descriptors");
}

/* ---- For fabric.h ---- */

const char *sim_test_card_name(void)
{
    return card_chosen()->name;
}

static bool is_ours(const struct qp *qp)
{
    return !qp->object.destroyed && qp->object.context->process == self;
}

unsigned sim_test_card_inline_size(void)
{
    unsigned least = UINT32_MAX;
    for (const struct qp *qp = qps; qp; qp = qp->next)
        least = is_ours(qp) ? LEAST(least, qp->cap.max_inline_data) : least;
    return least;
}

unsigned sim_test_card_send_depth(void)
{
    unsigned most = 0;
    for (const struct qp *qp = qps; qp; qp = qp->next)
        most = is_ours(qp) ? MOST(most, qp->cap.max_send_wr) : most;
    return most;
}

int sim_test_card_loopbacks(void)
{
    int count = 0;
    for (const struct qp *qp = qps; qp; qp = qp->next)
        count += is_loopback(qp);
    return count;
}

int sim_test_card_vectors_used(void)
{
    return __builtin_popcountll(vectors_used);
}

void sim_test_card_refuse_next_send(void)
{
    refuses_next_send = true;
}

void sim_test_card_remove(void)
{
    device_remove(&devices[0][0]);
}

void sim_test_card_insert(const char *name)
{
    device_fit(&devices[0][0], card_named(name));
}

size_t sim_test_memory_pinned(void)
{
    return self->pinned;
}

size_t sim_test_memory_registered(void)
{
    return regions_size(0);
}

size_t sim_test_memory_relaxed(void)
{
    return regions_size(IBV_ACCESS_RELAXED_ORDERING);
}

size_t sim_test_memory_misplaced(void)
{
    return regions_misplaced();
}

void sim_test_process_get_ipc_lock(void)
{
    self->ignores_pin_limit = true;
}

void sim_test_process_set_memory_policy(void)
{
    self->has_memory_policy = true;
}

void sim_test_process_use_old_kernel(void)
{
    self->old_kernel = true;
}

void sim_test_process_pin_something(void)
{
    self->has_pinned = true;
}

bool sim_test_process_is_fork_safe(void)
{
    return self->fork_safe;
}
