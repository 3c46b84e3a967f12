/* rpc ping: calls procedure 0 of a program, as rpcinfo -t does, and times it. */
#include <ctype.h>
#include <errno.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/rpc.h>

#include "../commands.h"
#include "../result.h"

struct ping {
    struct session *session;
    vbl_rpc *rpc;
    vbl_rpc_client *client;
    uint32_t program, version;
    const char *path;
    bool answered;
    int status, replies;
    uint64_t began_ns;
    double min_us, max_us, total_us;
};

/* Decimal, or hexadecimal after 0x. */
static bool parse_number(const char *text, uint32_t *number)
{
    char *end;
    unsigned long long value = strtoull(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);
    *number = (uint32_t)value;
    return isdigit((unsigned char)*text) && !*end && value <= UINT32_MAX;
}

static bool parse_program(const char *text, uint32_t *number)
{
    /* For a machine without /etc/rpc. */
    static const struct {
        const char *name;
        uint32_t number;
    } known[] = {{"portmapper", 100000}, {"rpcbind", 100000}, {"nfs", 100003},
                 {"mountd", 100005},     {"mount", 100005},   {"rquotad", 100011},
                 {"nlockmgr", 100021},   {"status", 100024},  {"nfs_acl", 100227}};
    if (parse_number(text, number))
        return true;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        *number = known[i].number;
        if (strcasecmp(text, known[i].name) == 0)
            return true;
    }
    const struct rpcent *entry = getrpcbyname(text);
    *number = entry ? (uint32_t)entry->r_number : 0;
    return entry != NULL;
}

/* False once the session is stopped or broken. */
static bool turn(struct ping *ping, int timeout_ms)
{
    struct session *session = ping->session;
    session_refill(session, timeout_ms);
    vbl_rpc_handle(ping->rpc, session->events, session->count);
    return !session->stopped && !session->broken;
}

static int await_connection(struct ping *ping)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    while (!info.conn && !info.status) {
        if (!turn(ping, -1))
            return session_cut_short(ping->session);
        vbl_rpc_client_info(ping->client, &info);
    }
    if (!info.conn)
        return fail("%s", info.error);
    ping->path = path_of(info.conn);
    return STATUS_OK;
}

static void done(void *context, const struct rpc_err *outcome)
{
    struct ping *ping = context;
    double us = (double)(now_ns() - ping->began_ns) / 1e3;
    ping->answered = true;
    if (outcome->re_status == RPC_INTR)
        return;
    if (outcome->re_status != RPC_SUCCESS) {
        ping->status = fail("program %u version %u is not available: %s", ping->program,
                            ping->version, vbl_last_error());
        return;
    }
    if (!ping->replies++ || us < ping->min_us)
        ping->min_us = us;
    if (us > ping->max_us)
        ping->max_us = us;
    ping->total_us += us;
    text("program %u version %u ready and waiting via %s: time=%.1f us", ping->program,
         ping->version, ping->path, us);
}

static bool round_trip(struct ping *ping)
{
    struct vbl_rpc_call call = VBL_INIT(call, .procedure = NULLPROC, .done = done, .context = ping,
                                        .timeout_ms = ping->session->args->timeout_ms);
    ping->answered = false;
    ping->began_ns = now_ns();
    if (vbl_rpc_start(ping->client, &call) < 0)
        ping->status = fail("%s", vbl_last_error());
    while (ping->status == STATUS_OK && !ping->answered)
        if (!turn(ping, -1))
            return false;
    return ping->status == STATUS_OK;
}

static bool rest(struct ping *ping)
{
    uint64_t end = now_ns() + (uint64_t)ping->session->args->interval_ms * 1000000;
    for (uint64_t now; (now = now_ns()) < end;)
        if (!turn(ping, (int)((end - now + 999999) / 1000000)))
            return false;
    return true;
}

static void summarise(const struct ping *ping)
{
    double mean_us = ping->total_us / ping->replies;
    if (ping->replies > 1)
        text("%d round trips: min %.1f us, mean %.1f us, max %.1f us", ping->replies, ping->min_us,
             mean_us, ping->max_us);
    json_open(NULL, '{');
    json_string("path", ping->path);
    json_count("program", ping->program);
    json_count("version", ping->version);
    json_count("round_trips", (uint64_t)ping->replies);
    json_number("min_rtt_us", ping->min_us);
    json_number("mean_rtt_us", mean_us);
    json_number("max_rtt_us", ping->max_us);
    json_close('}');
}

static int measure(struct ping *ping)
{
    struct session *session = ping->session;
    struct vbl_rpc_options options = VBL_INIT(options, .connection = &session->options);
    int error = vbl_rpc_dial(ping->rpc, session->address, ping->program, ping->version, &options,
                             &ping->client);
    if (error < 0)
        return error == -EINVAL ? misuse("%s", vbl_last_error()) : fail("%s", vbl_last_error());
    if (await_connection(ping) != STATUS_OK)
        return STATUS_FAILED;
    int count = session->args->given & OPT(COUNT) ? session->args->count : 1;
    while (round_trip(ping) && ping->replies < count && !ferror(stdout) && rest(ping))
        ;
    if (ping->status != STATUS_OK)
        return ping->status;
    if (session->broken || !ping->replies)
        return session_cut_short(session);
    summarise(ping);
    return STATUS_OK;
}

static int run_rpc_ping(struct session *session)
{
    struct ping ping = {.session = session};
    char *const *operands = session->args->operands;
    if (!parse_program(operands[1], &ping.program))
        return misuse("unknown program '%s' (give its number, or a name from /etc/rpc)",
                      operands[1]);
    if (!parse_number(operands[2], &ping.version))
        return misuse("the version is a number, not '%s'", operands[2]);
    if (vbl_rpc_open(session->loop, &ping.rpc) < 0)
        return fail("%s", vbl_last_error());
    int status = measure(&ping);
    vbl_rpc_close(ping.rpc);
    return status;
}

static const struct operands ping_operands = {3, 3, "ADDRESS PROGRAM VERSION",
                                              "an address, a program and its version, such as "
                                              "rdma://server:20049 nfs 3"};

const struct command rpc_commands[] = {
    {"rpc", NULL, 0, NULL, "call an ONC RPC server, such as NFS",
     "Here tcp:// and rdma:// are RPC's standard transports, and HOST:PORT is verbline's own.",
     "  verbline rpc ping rdma://server:20049 nfs 3\n"},
    {"rpc ping", run_rpc_ping, LINK_OPTIONS | OPT(COUNT) | OPT(INTERVAL) | OPT(JSON),
     &ping_operands, "time a call to an ONC RPC program",
     "PROGRAM is a number, or a name such as nfs.",
     "  verbline rpc ping rdma://server:20049 nfs 3\n"
     "  verbline rpc ping tcp://server:111 100000 4 -c 10\n"},
    {0},
};
