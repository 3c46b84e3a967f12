#include <limits.h>

#include "../commands.h"
#include "remote.h"

#define CLIENT_OPTIONS (LINK_OPTIONS | OPT(ANAME) | OPT(MSIZE))

static const struct operands directory = {1, 1, "DIRECTORY", "a directory to export"};
static const struct operands maybe_paths = {1, INT_MAX, "ADDRESS [PATH...]",
                                            "an address, such as tcp://server:564"};
static const struct operands paths = {2, INT_MAX, "ADDRESS PATH...", "an address and a path"};

const struct command ninep_commands[] = {
    {"9p serve", run_9p_serve,
     LINK_OPTIONS | OPT(LISTEN) | OPT(READ_ONLY) | OPT(USER) | OPT(MULTI_USER) | OPT(ALLOW) |
         OPT(ATOMIC_APPEND) | OPT(MSIZE) | OPT(THREADS) | OPT(METRICS),
     &directory, "export a directory over 9P, for Linux to mount",
     "  verbline 9p serve /srv/data --listen rdma://0.0.0.0:5640 --listen tcp://0.0.0.0:564\n"},
    {"9p ls", run_9p_ls, CLIENT_OPTIONS | OPT(LONG) | OPT(RECURSIVE), &maybe_paths,
     "list a 9P server's files", "  verbline 9p ls -l tcp://server:564 /photos\n"},
    {"9p cat", run_9p_cat, CLIENT_OPTIONS, &paths, "write its files to stdout",
     "  verbline 9p cat rdma://server:5640 /notes.txt\n"},
    {"9p get", run_9p_get, CLIENT_OPTIONS | OPT(RECURSIVE), &paths,
     "copy from it; the last of several paths is the target",
     "  verbline 9p get tcp://server:564 /photos /notes.txt backup/\n"},
    {"9p put", run_9p_put, CLIENT_OPTIONS | OPT(RECURSIVE), &paths, "copy to it, likewise",
     "  verbline 9p put tcp://server:564 report.pdf /documents/\n"},
    {0},
};
