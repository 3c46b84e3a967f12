/* A loop logs to the program's callback, and to standard error if VERBLINE_LOG is set.
 *
 * A write to standard error may block for ever, and O_NONBLOCK would affect every process that
 * shares it. So lines are queued for a writer thread, which exits when the queue is empty.
 *
 * A line has the process id, the time in UTC and the level. Bytes that are not printable ASCII
 * become '?'. A caller waits at most LINE_TIMEOUT for its line to be written. Past MAX_QUEUED,
 * lines are dropped until the queue is empty, and one line then says how many. Lines that fail
 * to be written, as on a full disk, are counted too. At exit, a reader has EXIT_TIMEOUT to make
 * room. */
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/loop.h"
#include "base/thread.h"

#define MAX_QUEUED (256 * VBL_KIB)
#define MAX_HELD 256
#define LINE_TIMEOUT (100 * VBL_MS)
#define EXIT_TIMEOUT (1000 * VBL_MS)
#define TEXT_MAX (VBL_LOG_LINE_MAX + 64)

const char *const vbl_log_levels[] = {"off", "error", "warning", "info", "debug"};

struct line {
    struct vbl_list node;
    char text[];
};

static struct {
    struct vbl_list lines;
    size_t size;
    uint64_t refused; /* These lines found the queue full. It takes none until it is empty. */
    uint64_t lost; /* Only the writer uses this count of dropped lines that it has yet to report. */
    atomic_bool writing;
    pthread_cond_t written;
} queue = {.lines = {&queue.lines, &queue.lines}, .written = PTHREAD_COND_INITIALIZER};

static void reset_in_child(void)
{
    queue = (__typeof__(queue)){.lines = {&queue.lines, &queue.lines},
                                .written = PTHREAD_COND_INITIALIZER};
}

VBL_GLOBAL(guard, reset_in_child);

static void format_line(char text[TEXT_MAX], enum vbl_log_level level, const char *line)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int second = (int)(now.tv_sec % 86400);
    vbl_print(text, TEXT_MAX, "verbline[%d] %02d:%02d:%02d.%06ldZ %s: %s\n", (int)getpid(),
              second / 3600, second / 60 % 60, second % 60, now.tv_nsec / 1000,
              vbl_log_levels[level], line);
}

static bool has_room(int timeout_ms)
{
    return poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, timeout_ms) > 0;
}

/* Uses one write per line, so that processes can share the file. Signals are blocked here. */
static bool write_line(const char *text)
{
    /* If the program has closed standard error, that number may be one of our sockets by now. */
    while (*text && !vbl_owns(STDERR_FILENO)) {
        ssize_t size = write(STDERR_FILENO, text, strlen(text));
        if (size > 0)
            text += size;
        else if (!size || errno != EAGAIN || !has_room(-1))
            break;
    }
    return !*text;
}

static void report_loss(void)
{
    char message[80], text[TEXT_MAX];
    vbl_print(message, sizeof message, "dropped %" PRIu64 " lines that standard error did not take",
              queue.lost);
    format_line(text, VBL_LOG_WARNING, message);
    if (write_line(text))
        queue.lost = 0;
}

static void *write_queue(void *unused)
{
    pthread_mutex_lock(&guard.lock);
    for (struct line *line; (line = VBL_POP(struct line, &queue.lines, node)) || queue.refused;) {
        if (line) {
            queue.size -= strlen(line->text);
        } else {
            queue.lost += queue.refused;
            queue.refused = 0;
        }
        pthread_mutex_unlock(&guard.lock);
        if (queue.lost)
            report_loss();
        if (line && !write_line(line->text))
            queue.lost++;
        free(line);
        pthread_mutex_lock(&guard.lock);
    }
    queue.writing = false;
    pthread_cond_broadcast(&queue.written);
    pthread_mutex_unlock(&guard.lock);
    return unused;
}

static void await_writer(uint64_t timeout)
{
    uint64_t end = vbl_clock() + timeout, second = 1000 * VBL_MS;
    struct timespec deadline = {(time_t)(end / second), (long)(end % second)};
    pthread_mutex_lock(&guard.lock);
    while (queue.writing &&
           !pthread_cond_clockwait(&queue.written, &guard.lock, CLOCK_MONOTONIC, &deadline))
        ;
    pthread_mutex_unlock(&guard.lock);
}

/* Flushes at exit. If standard error has room, only the writer is slow, so this waits longer. */
__attribute__((destructor)) static void finish_writing(void)
{
    for (int round = 0; round < 10 && queue.writing && (!round || has_room(0)); round++)
        await_writer(EXIT_TIMEOUT);
}

/* Writes on this thread if no other can be started, and keeps SIGPIPE from reaching the program. */
static void write_queue_here(void)
{
    sigset_t broken_pipe, pending;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    sigpending(&pending);
    write_queue(NULL);
    if (queue.lost && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
}

/* While standard error has room, the caller waits until the line is written. So the line stays in
 * order with the program's own output, and a crash does not lose it. */
static void start_writer(void)
{
    bool room = has_room(0);
    if (vbl_spawn(write_queue, room ? write_queue_here : NULL) && !room)
        queue.writing = false; /* The next line tries again. */
    if (room)
        await_writer(LINE_TIMEOUT);
}

static void queue_line(enum vbl_log_level level, const char *message)
{
    char text[TEXT_MAX];
    format_line(text, level, message);
    size_t size = strlen(text);
    pthread_mutex_lock(&guard.lock);
    bool fits = !queue.refused && queue.size + size <= MAX_QUEUED;
    struct line *line = fits ? malloc(sizeof *line + size + 1) : NULL;
    if (line) {
        memcpy(line->text, text, size + 1);
        vbl_list_append(&queue.lines, &line->node);
        queue.size += size;
    } else {
        queue.refused++;
    }
    bool idle = !atomic_exchange(&queue.writing, true);
    pthread_mutex_unlock(&guard.lock);
    if (idle)
        start_writer();
}

/* The helper thread calls nothing of the program's, so its lines wait here. */
struct vbl_held_log {
    size_t count;
    struct {
        enum vbl_log_level level;
        char text[VBL_LOG_LINE_MAX];
    } lines[MAX_HELD];
};

struct vbl_held_log *vbl_held_log_new(void)
{
    struct vbl_held_log *held = malloc(sizeof *held);
    if (held)
        held->count = 0;
    return held;
}

void vbl_held_log_pass_on(struct vbl_loop *loop)
{
    struct vbl_held_log *held = loop->held_log;
    for (size_t i = 0; i < VBL_MIN(held->count, MAX_HELD); i++)
        loop->options.log(loop->options.log_context, held->lines[i].level, held->lines[i].text);
    if (held->count > MAX_HELD)
        vbl_log(loop, VBL_LOG_WARNING, "dropped %zu lines that the helper thread logged",
                held->count - MAX_HELD);
    held->count = 0;
}

static void hold(struct vbl_held_log *held, enum vbl_log_level level, const char *line)
{
    if (held->count++ >= MAX_HELD)
        return;
    held->lines[held->count - 1].level = level;
    vbl_print(held->lines[held->count - 1].text, VBL_LOG_LINE_MAX, "%s", line);
}

void vbl_log(struct vbl_loop *loop, enum vbl_log_level level, const char *format, ...)
{
    if (!vbl_logs(loop, level))
        return;
    int saved = errno;
    char line[VBL_LOG_LINE_MAX];
    VBL_FORMAT(line, sizeof line, format);
    vbl_make_printable(line);
    bool is_asked = level <= *loop->asked_level;
    if (level <= loop->stderr_level || (is_asked && !loop->options.log))
        queue_line(level, line);
    bool passes_on = loop->options.log && (level <= loop->options.log_level || is_asked);
    if (passes_on && loop->away)
        hold(loop->held_log, level, line);
    else if (passes_on)
        loop->options.log(loop->options.log_context, level, line);
    errno = saved;
}
