/* The table of commands. Those that have a folder or a group bring their own rows. */
#include <string.h>

#include "main.h"

static const struct operands maybe_address = {0, 1, "[ADDRESS]", "one address at most"};
static const struct operands two_addresses = {2, 2, "LISTEN TARGET",
                                              "an address to listen on and one to connect to"};
static const struct operands file = {1, 1, "FILE", "the name of a new file"};

static const struct command core_commands[] = {
    {"listen", run_listen, LINK_OPTIONS | OPT(ECHO) | OPT(THREADS) | OPT(METRICS), &one_address,
     "take one connection, and join it to stdin and stdout",
     "It rejects other clients meanwhile, and ends when both directions have ended. If it only "
     "receives, give it </dev/null. The status is 0 only if both commands wrote all that they "
     "received.",
     "  verbline listen :7471 </dev/null >copy.iso\n"
     "  verbline listen :7471 --echo\n"},
    {"connect", run_connect, LINK_OPTIONS, &one_address,
     "make a connection, and join it to stdin and stdout",
     "It prints the path that it got, and why not a better one. It ends when both directions "
     "have ended. If it only receives, give it </dev/null. The status is 0 only if both "
     "commands wrote all that they received.",
     "  verbline connect server:7471 <disk.iso\n"
     "  tar c photos | verbline connect rdma://server:7471\n"},
    {"forward", run_forward, LINK_OPTIONS | OPT(RESTARTABLE) | OPT(METRICS), &two_addresses,
     "join each incoming connection to a new one to a target",
     "Either address may be of any kind, and keys apply to those that are not raw. "
     "Back-pressure, half-closes and aborts are passed on, but the data of a dial or an accept "
     "is not. A message is split only if it is over the other side's limit. If TARGET cannot "
     "be reached, the client is rejected with the reason, or reset if it is raw.\n"
     "Each connection to TARGET uses the key that the file then holds, or the last good one. "
     "The listening side reloads its keys on SIGHUP.",
     "  verbline forward tcp+raw://127.0.0.1:6380 server:7471\n"
     "  verbline forward :7471 tcp+raw://127.0.0.1:6379\n"},
    {"ping", run_ping, LINK_OPTIONS | OPT(COUNT) | OPT(INTERVAL) | OPT(SIZE) | OPT(JSON),
     &one_address, "time round trips to `verbline listen --echo`",
     "It checks every byte, and fails if an echo differs or takes longer than --timeout. "
     "SIGINT ends it with the summary.\n"
     "The JSON keys are path, size, round_trips, min_rtt_us, mean_rtt_us, max_rtt_us and "
     "half_rtt_us.",
     "  verbline ping server:7471\n"
     "  verbline ping rdma://server:7471 -c 60 -i 1s --size 4k\n"},
    {"keygen", run_keygen, 0, &file, "make a key for --key-file",
     "The file gets mode 0600. One that exists is never overwritten.",
     "  verbline keygen cluster.key\n"},
    {"doctor", run_doctor, LINK_OPTIONS | OPT(RAILS) | OPT(JSON), &maybe_address,
     "check this machine, and each path to another",
     "Without an address it lists the RDMA devices, their features, access to them and the "
     "limit on locked memory, with a cure for each fault. The status is 0 if RDMA can work "
     "here.\n"
     "With an address it also dials each path alone, sends 1 MiB, and says where that stopped. "
     "The status is then 0 if any path works, so name rdma:// to demand RDMA. Run `verbline "
     "listen --echo` or `verbline bench serve` at the other end, because any other server gets "
     "the test message as data.\n"
     "The JSON keys are version, devices, connection_manager, locked_memory, rdma_ready and "
     "paths. Each thing that is checked has ok and, if that is false, fault and cure or, for a "
     "path, stage and error.",
     "  verbline doctor\n"
     "  verbline doctor server:7471\n"},
    {"selftest", run_selftest, LINK_OPTIONS | OPT(TIME) | OPT(JSON), &maybe_address,
     "test each device here, or each path to another machine",
     "With an address, run `verbline bench serve` there. The report has no addresses or host "
     "names, so it can go into a bug report. The log that -v shows does have them.",
     "  verbline selftest\n"
     "  verbline selftest server:7471 --json\n"},
    {0},
};

static const struct command *const tables[] = {
#ifdef WITH_RUN
    run_commands,
#endif
    core_commands,  ps_commands, bench_commands,
#ifdef WITH_MESH
    mesh_commands,
#endif
#ifdef WITH_NINEP
    ninep_commands,
#endif
#ifdef WITH_RPC
    rpc_commands,
#endif
    NULL,
};

const struct command *all_commands(void)
{
    static struct command commands[48];
    struct command *to = commands;
    for (const struct command *const *table = tables; *table; table++)
        for (const struct command *row = *table; row->name; row++)
            *to++ = *row;
    return commands;
}

bool is_member(const struct command *command, const struct command *group)
{
    if (!group)
        return !strchr(command->name, ' ');
    size_t length = strlen(group->name);
    return !strncmp(command->name, group->name, length) && command->name[length] == ' ';
}

const struct command *find_command(char **words, int count)
{
    const struct command *found = NULL;
    for (const struct command *row = all_commands(); count && row->name; row++)
        if (is_member(row, found) && (!found || count > 1) &&
            !strcmp(found ? strchr(row->name, ' ') + 1 : row->name, words[found ? 1 : 0]))
            found = row;
    return found;
}
