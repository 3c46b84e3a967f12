#include "run/preload/report.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "run/preload/ps.h"

static const struct {
    const char *name, *sentence;
} reasons[WHY_COUNT] = {
    [WHY_SHORT] = {"short", "it was too short to gain"},
    [WHY_NO_PEER] = {"no_peer", "the other end has not answered (is it under verbline run?)"},
    [WHY_FORK] = {"fork", "two processes hold it since a fork"},
    [WHY_RESOURCES] = {"resources", "descriptors or memory are short"},
    [WHY_UNPROVED] = {"unproved", "the other end's proof failed (this needs /proc and sock_diag)"},
    [WHY_PEER_LEFT] = {"peer_left", "the other end has gone back to TCP"},
    [WHY_PEEK] = {"peek", "the program peeked far ahead"},
    [WHY_RANDOM] = {"random", "--promote random chose that"},
    [WHY_NO_RELAY] = {"no_relay", "no relay of this user's or root's answers (try another --port)"},
    [WHY_NO_RDMA] = {"no_rdma", "RDMA does not reach the other host (try verbline doctor)"},
    [WHY_EXEC] = {"exec", "another program inherits it"},
    [WHY_OTHER_HOST] = {"other_host", "the other end is on a host outside --networks"},
    [WHY_PASSED] = {"passed", "it was sent to another process"},
    [WHY_STDIO] = {"stdio", "stdio may use it"},
    [WHY_OPTION] = {"option", "it has a socket option that needs TCP"},
    [WHY_CALL] = {"call", "the program made a call that needs TCP"},
    [WHY_EPOLL] = {"epoll", "its epoll is nested, inherited or exclusive"},
    [WHY_BYPASSED] = {"bypassed", "it was read or written without libc"},
    [WHY_IO_URING] = {"io_uring", "the program uses io_uring"},
    [WHY_SECCOMP] = {"seccomp", "the program filters its system calls"},
    [WHY_DAMAGED] = {"reset", "its bytes could not be delivered, so it was reset"},
};

static struct totals {
    _Atomic uint64_t connections, promoted, bytes_fast, bytes_tcp, why[WHY_COUNT];
} totals;

static char name[PATH_MAX];
static pthread_mutex_t file_lock = PTHREAD_MUTEX_INITIALIZER;
static struct own file;

static int open_file(void)
{
    return open(name, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0666);
}

/* It is opened now, because the program may change its user or its root. */
void report_open(const char *given)
{
    if (!*given)
        return;
    (void)snprintf(name, sizeof name, "%s", given);
    lock(&file_lock);
    if (!own_adopt(&file, open_file(), &file_lock))
        report_say(-1, "cannot open the file for --report");
    unlock(&file_lock);
}

void report_release(void)
{
    lock(&file_lock);
    own_close(&file);
    unlock(&file_lock);
}

void report_add(int socket, struct tally *tally)
{
    if (tally->used && !tally->promoted && tally->why == WHY_SHORT)
        report_say_why(socket, WHY_SHORT);
    if (tally->used && *name) {
        totals.connections++;
        (*(tally->promoted ? &totals.promoted : &totals.why[tally->why]))++;
        totals.bytes_fast += tally->bytes_fast;
        totals.bytes_tcp += tally->bytes_tcp;
    }
    *tally = (struct tally){.why = tally->why};
}

void report_write(bool even_if_empty)
{
    if (!*name || !(totals.connections || even_if_empty))
        return;
    char line[1024];
    int size =
        sprintf(line,
                "{\"pid\": %d, \"connections\": %" PRIu64 ", \"promoted\": %" PRIu64
                ", \"bytes_fast\": %" PRIu64 ", \"bytes_tcp\": %" PRIu64 ", \"why_not\": {",
                getpid(), totals.connections, totals.promoted, totals.bytes_fast, totals.bytes_tcp);
    for (int why = 0, first = size; why < WHY_COUNT; why++)
        if (totals.why[why])
            size += sprintf(line + size, "%s\"%s\": %" PRIu64, size == first ? "" : ", ",
                            reasons[why].name, totals.why[why]);
    size += sprintf(line + size, "}}\n");
    totals = (struct totals){0};
    lock(&file_lock);
    int fd = file.fd ? file.fd : open_file();
    (void)!write(fd, line, (size_t)size);
    if (!file.fd)
        close(fd);
    unlock(&file_lock);
}

void report_forget(void)
{
    totals = (struct totals){0};
    pthread_mutex_init(&file_lock, NULL);
}

const char *report_sentence(enum why why)
{
    return reasons[why].sentence;
}

static void say(int socket, const char *what, const char *more)
{
    /* A line must never land in a connection. */
    if (!(settings.verbose || ps_asks_for_log()) || table_get(STDERR_FILENO, TABLE_SOCKET))
        return;
    char line[512], subject[200] = "";
    struct ends ends;
    enter();
    if (socket >= 0 && ends_read(socket, &ends))
        (void)snprintf(subject, sizeof subject, "%s to %s ", vbl_ip_text(&ends.local).text,
                       vbl_ip_text(&ends.remote).text);
    else if (socket >= 0)
        (void)snprintf(subject, sizeof subject, "descriptor %d ", socket);
    (void)snprintf(line, sizeof line, "verbline run[%d]: %s%s%s\n", getpid(), subject, what, more);
    (void)!write(STDERR_FILENO, line, strlen(line));
    leave();
}

void report_say(int socket, const char *what)
{
    say(socket, what, "");
}

void report_say_why(int socket, enum why why)
{
    say(socket, socket < 0 ? "every connection is on TCP: " : "is on TCP: ", reasons[why].sentence);
}
