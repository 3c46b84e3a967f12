/* Processes and their threads, as coroutines that can lose the CPU in any simulated call. */
#include <pthread.h>
#include <sanitizer/common_interface_defs.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "faults.h"
#include "rdma.h"

#define STACK_SIZE (256 * KIB)
#define MAX_THREADS 256
#define MAX_CALLS 20000000
#define BELOW_FRAME KIB /* more than a function that switches threads has on the stack */

#ifdef SANITIZED
#define LEAVE_STACK(bottom, size) __sanitizer_start_switch_fiber(NULL, bottom, size)
#define REACH_STACK(bottom, size) __sanitizer_finish_switch_fiber(NULL, bottom, size)
#else
#define LEAVE_STACK(bottom, size) ((void)(bottom), (void)(size))
#define REACH_STACK(bottom, size) ((void)0)
#endif

struct thread {
    struct thread *next;
    struct process *process; /* NULL while the slot is free */
    void *(*body)(void *);
    void *argument;
    bool helper, started, awaits;
    bool *ended;
    struct timer timer;
    jmp_buf context;
    /* A forked child has its parent's stack, on which they take turns. */
    size_t stack, depth;
    uint8_t *saved;
};

/* From isolate.sh: the offset and size of each. */
extern const unsigned long library_variables[][2];
extern uint8_t library_state[] __asm__("__start_library_state");

struct process *processes, *self;
uint64_t call_time;
bool real_environment;

static struct thread threads[MAX_THREADS], *occupants[MAX_THREADS], *running;
static _Alignas(64) uint8_t stacks[MAX_THREADS][STACK_SIZE];
static jmp_buf scheduler;
static const void *scheduler_stack;
static size_t scheduler_stack_size;
static struct process *loaded; /* whose variables are in place */
static uint8_t pristine[128 * KIB];
static size_t variables_size;
static uint64_t calls;
static int live;

/* Clang counts a variable's red zone as part of it. */
__attribute__((no_sanitize("address"))) static void copy_bytes(void *to, const void *from,
                                                               size_t size)
{
#ifdef SANITIZED
    for (; size >= 8 && ((uintptr_t)to | (uintptr_t)from | size) % 8 == 0; size -= 8)
        ((volatile uint64_t *)to)[size / 8 - 1] = ((const uint64_t *)from)[size / 8 - 1];
    while (size--)
        ((volatile uint8_t *)to)[size] = ((const uint8_t *)from)[size];
#else
    memcpy(to, from, size);
#endif
}

static size_t move_variables(uint8_t *copy, bool save)
{
    size_t done = 0;
    for (size_t i = 0; library_variables[i][1]; i++) {
        uint8_t *variable = library_state + library_variables[i][0];
        /* The library's large ones have a bit for each descriptor, and ours are few. */
        size_t size = library_variables[i][1] < 8 * KIB ? library_variables[i][1] : MAX_FDS / 8;
        REQUIRE(done + size <= sizeof pristine, "the library has too many variables");
        copy_bytes(save ? copy + done : variable, save ? variable : copy + done, size);
        done += (size + 7) / 8 * 8;
    }
    return done;
}

void processes_begin(void)
{
    if (!variables_size)
        variables_size = move_variables(pristine, true);
    processes = loaded = NULL;
    calls = 0;
    call_time = spread(200, 8 * US);
}

bool processes_live(void)
{
    return live > 0;
}

bool process_has_threads(void)
{
    return self->threads->next;
}

static void end_process(struct process *process, bool silent)
{
    TRACE("%s has ended", process->name);
    process->ended = true;
    live--;
    REQUIRE(process->killed || !process->objects, "%s leaks %d RDMA objects", process->name,
            process->objects);
    rdma_release(process, silent);
    for (int fd = 0; fd < MAX_FDS; fd++)
        if (process->files[fd])
            file_close(process, fd);
    sessions_release(process);
    memory_release(process);
}

static void leave_thread(void)
{
    LEAVE_STACK(scheduler_stack, scheduler_stack_size);
    _longjmp(scheduler, 1);
}

static void begin_thread(void)
{
    REACH_STACK(&scheduler_stack, &scheduler_stack_size);
    running->body(running->argument);
    struct thread **link = &self->threads;
    while (*link != running)
        link = &(*link)->next;
    *link = running->next;
    running->process = NULL;
    *running->ended = true;
    leave_thread();
}

static uint8_t *stack_top(const struct thread *thread)
{
    return stacks[thread->stack] + STACK_SIZE;
}

static void save_stack(struct thread *thread)
{
    thread->saved = thread->saved ? thread->saved : run_bytes(STACK_SIZE);
    copy_bytes(thread->saved, stack_top(thread) - thread->depth, thread->depth);
}

static void occupy_stack(struct thread *thread)
{
    struct thread *other = occupants[thread->stack];
    if (other == thread)
        return;
    if (other && other->process && other->stack == thread->stack)
        save_stack(other);
    occupants[thread->stack] = thread;
    ASAN_UNPOISON_MEMORY_REGION(stacks[thread->stack], STACK_SIZE);
    if (thread->saved)
        copy_bytes(stack_top(thread) - thread->depth, thread->saved, thread->depth);
}

#define DEPTH() ((size_t)(stack_top(running) - (uint8_t *)__builtin_frame_address(0)) + BELOW_FRAME)

/* Only the first entry goes through ucontext, which makes a system call at every switch. */
static void enter_thread(struct thread *thread)
{
    static ucontext_t context;
    uint8_t *stack = stacks[thread->stack];
    occupy_stack(thread);
    if (thread->started) {
        LEAVE_STACK(stack, STACK_SIZE);
        _longjmp(thread->context, 1);
    }
    thread->started = true;
    ASAN_UNPOISON_MEMORY_REGION(stack, STACK_SIZE);
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_SIZE};
    makecontext(&context, begin_thread, 0);
    LEAVE_STACK(stack, STACK_SIZE);
    setcontext(&context);
}

static void resume(struct timer *timer)
{
    struct thread *thread = OWNER(timer, struct thread, timer);
    if (thread->process->stopped)
        thread->process->stalled_until = now + MS;
    if (thread->process->stalled_until > now) {
        thread->awaits = false;
        timer_set(timer, thread->process->stalled_until, resume);
        return;
    }
    running = thread;
    self = thread->process;
    if (loaded != self) {
        if (loaded)
            move_variables(loaded->variables, true);
        move_variables(self->variables, false);
        loaded = self;
    }
    if (!_setjmp(scheduler))
        enter_thread(running);
    REACH_STACK(NULL, NULL);
    self->killed |= self->hostile && !self->threads;
    if (!self->threads)
        end_process(self, false);
    self = NULL;
}

static void sleep_until(uint64_t deadline, bool awaits)
{
    int saved = errno;
    running->awaits = awaits;
    running->depth = DEPTH();
    if (deadline != NEVER)
        timer_set(&running->timer, deadline, resume);
    if (!_setjmp(running->context))
        leave_thread();
    REACH_STACK(NULL, NULL);
    running->awaits = false;
    errno = saved;
}

void await(uint64_t deadline)
{
    sleep_until(deadline, true);
}

void block_for(uint64_t time, const char *call)
{
    REQUIRE(running->helper || self->threadless, "%s waits for the network on the loop's thread",
            call);
    take_time(time);
}

void slow_call(uint64_t time, const char *call)
{
    if (self->looping)
        block_for(time, call);
    else
        take_time(time);
}

void take_time(uint64_t time)
{
    sleep_until(now + time, false);
}

void process_wake(struct process *process)
{
    for (struct thread *thread = process->threads; thread; thread = thread->next) {
        if (thread->awaits)
            timer_set(&thread->timer, now + below(8 * call_time), resume);
        thread->awaits = false;
    }
}

void enter(void)
{
    REQUIRE(++calls < MAX_CALLS, "the run does not end: %s spins", self->name);
    now += call_time;
    self->busy += call_time;
    if (timer_due())
        sleep_until(now, false);
}

bool call_fails(struct tally *tally, int number)
{
    enter();
    tally->calls++;
    if (!faults_fail_call(tally->name))
        return false;
    TRACE("[%s fails]", tally->name);
    tally->count++;
    errno = number;
    return true;
}

static void start_thread(struct process *process, void *(*body)(void *), void *argument)
{
    struct thread *thread = threads;
    while (thread->process)
        REQUIRE(++thread < threads + MAX_THREADS, "too many threads");
    for (size_t i = 0; thread->started && i < MAX_THREADS; i++)
        occupants[i] = occupants[i] == thread ? NULL : occupants[i];
    *thread = (struct thread){.next = process->threads,
                              .process = process,
                              .body = body,
                              .argument = argument,
                              .helper = process == self,
                              .ended = NEW(bool),
                              .stack = (size_t)(thread - threads)};
    process->threads = thread;
    timer_set(&thread->timer, now + spread(US, 200 * US), resume);
}

struct process *process_start(const char *name, int host, void *(*body)(void *), void *argument)
{
    struct process *process = NEW(struct process);
    process->next = processes;
    process->name = name;
    process->host = host;
    process->pid = processes ? processes->pid + 1 : 1;
    process->heap_limit = process->pin_limit = SIZE_MAX;
    process->variables = memcpy(run_bytes(variables_size), pristine, variables_size);
    start_thread(process, body, argument);
    live++;
    return processes = process;
}

struct process *process_fork(void)
{
    struct process *child = process_start("child", self->host, NULL, NULL);
    struct thread *thread = child->threads;
    child->user = self->user;
    move_variables(child->variables, true);
    thread->started = true;
    thread->stack = running->stack;
    thread->depth = DEPTH();
    if (_setjmp(thread->context)) {
        REACH_STACK(NULL, NULL);
        return NULL;
    }
    save_stack(thread);
    return child;
}

void process_kill(struct process *process, bool silent)
{
    process->killed = true;
    for (; process->threads; process->threads = process->threads->next) {
        timer_stop(&process->threads->timer);
        process->threads->process = NULL;
    }
    if (process == self)
        leave_thread();
    if (silent)
        tcp_forget(process);
    end_process(process, silent);
}

/* ---- What the library calls ---- */

int sim_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                       void *argument)
{
    (void)attributes;
    self->threadless = FAILS(EAGAIN);
    if (self->threadless)
        return EAGAIN;
    start_thread(self, body, argument);
    *thread = (pthread_t)self->threads->ended;
    return 0;
}

int sim_pthread_join(const bool *ended)
{
    while (!*ended)
        sleep_until(now + 100 * US, false);
    return 0;
}

pthread_t sim_pthread_self(void)
{
    return (pthread_t)running->ended;
}

struct mutex {
    bool locked, awaited;
};

int sim_pthread_mutex_init(struct mutex *mutex)
{
    *mutex = (struct mutex){0};
    return 0;
}

int sim_pthread_mutex_destroy(const struct mutex *mutex)
{
    REQUIRE(!mutex->locked, "a locked mutex is destroyed");
    return 0;
}

int sim_pthread_mutex_lock(struct mutex *mutex)
{
    for (enter(); mutex->locked; enter()) {
        mutex->awaited = true;
        await(NEVER);
    }
    mutex->locked = true;
    return 0;
}

int sim_pthread_mutex_unlock(struct mutex *mutex)
{
    REQUIRE(mutex->locked, "a mutex is unlocked twice");
    if (mutex->awaited)
        process_wake(self);
    *mutex = (struct mutex){0};
    return 0;
}

int sim_pthread_once(pthread_once_t *done, void (*body)(void))
{
    if (!*done) {
        *done = 1;
        body();
    }
    return 0;
}

/* There are no signals and no forks. */
NO_EFFECT(pthread_detach)
NO_EFFECT(pthread_sigmask)
NO_EFFECT(pthread_atfork)
NO_EFFECT(atexit)
NO_EFFECT(malloc_trim)
NO_EFFECT(sigemptyset)
NO_EFFECT(sigaddset)
NO_EFFECT(sigismember)
NO_EFFECT(sigpending)
NO_EFFECT(sigtimedwait)

uid_t sim_geteuid(void)
{
    return self->user;
}

int sim_clock_gettime(clockid_t clock, struct timespec *time)
{
    enter();
    uint64_t value = clock == CLOCK_MONOTONIC_COARSE ? now - now % (4 * MS) : now;
    *time = (struct timespec){(time_t)(value / SECOND), (long)(value % SECOND)};
    return 0;
}

int sim_sched_yield(void)
{
    enter();
    return 0;
}

ssize_t sim_getrandom(uint8_t *to, size_t size)
{
    if (FAILS(ENOSYS))
        return -1;
    for (size_t i = 0; i < size; i++)
        to[i] = (uint8_t)below(256);
    return (ssize_t)size;
}

char *sim_secure_getenv(const char *name)
{
    return real_environment ? getenv(name) : NULL;
}

long sim_sysconf(int name)
{
    return name == _SC_PAGESIZE ? 4096 : 2; /* or processors */
}
