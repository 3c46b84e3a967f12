#include "ps.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "commands.h"
#include "report.h"

#define PS_INTERVAL_MS 250
#define TOP_INTERVAL_MS 1000

static int read_pid(const char *text)
{
    char *end;
    long pid = strtol(text, &end, 10);
    return *end || pid < 1 || pid > INT_MAX ? 0 : (int)pid;
}

static void ignore(void *context, int pid, int fd)
{
    (void)context, (void)pid, (void)fd;
}

/* Returns what tables_each does, and says why if that is an error. */
static int reach(const char *operand, int mode, void (*visit)(void *, int, int), void *context)
{
    int count = tables_each(read_pid(operand), mode, visit, context);
    if (count == -ENOENT)
        fail("there is no process %s", operand);
    else if (count < 0)
        fail("cannot inspect process %s: %s (run as its user, or as root)", operand,
             strerror(-count));
    return count;
}

static int check_pids(char **operands, int count)
{
    for (int i = 0; i < count; i++) {
        if (!read_pid(operands[i]))
            return misuse("'%s' is no process id", operands[i]);
        if (reach(operands[i], O_RDONLY, ignore, NULL) < 0)
            return STATUS_FAILED;
    }
    return STATUS_OK;
}

/* ---- ps and top ---- */

static bool is_wanted(const struct args *args, int pid)
{
    for (int i = 0; i < args->operand_count; i++)
        if (read_pid(args->operands[i]) == pid)
            return true;
    return !args->operand_count;
}

/* Every process is read, since any may have the other end. */
static int take(struct sample *sample)
{
    if (sample_take(sample) != STATUS_OK)
        return STATUS_FAILED;
    return sockets_add(sample) && waiting_pair(sample) ? STATUS_OK : fail("out of memory");
}

static int show(const struct args *args, const struct sample *sample, bool live)
{
    const struct entry **wanted = calloc(sample->count + 1, sizeof(struct entry *));
    struct winsize screen;
    size_t count = 0;
    if (!wanted)
        return fail("out of memory");
    for (size_t i = 0; i < sample->count; i++)
        if (is_wanted(args, sample->entries[i].pid))
            wanted[count++] = &sample->entries[i];
    if (live && !args->json && !ioctl(STDOUT_FILENO, TIOCGWINSZ, &screen) && screen.ws_row > 1) {
        fputs("\033[H\033[J", stdout);
        show_entries(wanted, count, true, screen.ws_row - 1U, screen.ws_col);
    } else {
        show_entries(wanted, count, live, SIZE_MAX, INT_MAX);
    }
    free(wanted);
    if (sample->is_cut_short)
        say("verbline: only %zu connections are listed", sample->count);
    return STATUS_OK;
}

static int watch(struct session *session, bool live)
{
    const struct args *args = session->args;
    int interval_ms = args->given & OPT(INTERVAL) ? args->interval_ms
                      : live                      ? TOP_INTERVAL_MS
                                                  : PS_INTERVAL_MS;
    uint64_t rounds = !live ? 1 : args->given & OPT(COUNT) ? (uint64_t)args->count : UINT64_MAX;
    struct sample samples[2] = {0};
    if (!interval_ms)
        return misuse("--interval takes a time above zero");
    int status = check_pids(args->operands, args->operand_count);
    if (status == STATUS_OK)
        status = take(&samples[0]);
    for (uint64_t round = 0; round < rounds && status == STATUS_OK && !ferror(stdout); round++) {
        struct sample *before = &samples[round % 2], *now = &samples[1 - round % 2];
        while (session_next_by(session, before->at + (uint64_t)interval_ms * 1000000))
            ;
        if (session->stopped || session->broken) {
            status = live && !session->broken ? STATUS_OK : session_cut_short(session);
            break;
        }
        if ((status = take(now)) != STATUS_OK)
            break;
        waiting_judge(now, before);
        status = show(args, now, live);
    }
    free(samples[0].entries);
    free(samples[1].entries);
    return status;
}

static int run_ps(struct session *session)
{
    return watch(session, false);
}

static int run_top(struct session *session)
{
    return watch(session, true);
}

/* ---- log ---- */

struct order {
    uint32_t level;
    int error;
};

static void set_level(void *context, int pid, int fd)
{
    struct order *order = context;
    (void)pid;
    if (pwrite(fd, &order->level, sizeof order->level, offsetof(struct vbl_ps_head, log_level)) < 0)
        order->error = errno;
}

static int run_log(struct session *session)
{
    static const char *const levels[] = {"off", "error", "warning", "info", "debug"};
    char **operands = session->args->operands;
    struct order order = {0};
    while (order.level <= VBL_LOG_DEBUG && strcasecmp(operands[1], levels[order.level]) != 0)
        order.level++;
    if (order.level > VBL_LOG_DEBUG)
        return misuse("a level is error, warning, info, debug or off, not '%s'", operands[1]);
    int status = check_pids(operands, 1);
    if (status != STATUS_OK)
        return status;
    int count = reach(operands[0], O_RDWR, set_level, &order);
    if (!count)
        return fail("process %s is not using verbline, or may not be inspected", operands[0]);
    if (order.error)
        return fail("cannot tell process %s: %s", operands[0], strerror(order.error));
    return count < 0 ? STATUS_FAILED : STATUS_OK;
}

static const struct operands pids = {0, INT_MAX, "[PID...]", "process ids"};
static const struct operands pid_and_level = {2, 2, "PID LEVEL", "a process id and a level"};

const struct command ps_commands[] = {
    {"ps", run_ps, OPT(INTERVAL) | OPT(JSON), &pids,
     "list connections, and what each is waiting for",
     "It shows every process that you may inspect, or those that you name, even if they are "
     "stuck or stopped. It never shows data or keys.\n"
     "The JSON keys include pid, path, local, remote, state, queued and waiting_for.",
     "  verbline ps\n"
     "  verbline ps --json 4121\n"},
    {"top", run_top, OPT(INTERVAL) | OPT(COUNT) | OPT(JSON), &pids,
     "show connections live, with their rates", NULL, "  verbline top\n"},
    {"log", run_log, 0, &pid_and_level, "raise a running process's log level",
     "LEVEL is error, warning, info or debug, and off goes back to what the process chose. "
     "Under `verbline run`, info and debug turn on what -v prints.",
     "  verbline log 4121 debug\n"
     "  verbline log 4121 off\n"},
    {0},
};
