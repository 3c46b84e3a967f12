#include <limits.h>

#include "../commands.h"
#include "remote.h"

#define CLIENT_OPTIONS (LINK_OPTIONS | OPT(ANAME) | OPT(MSIZE))

static const struct operands directory = {1, 1, "DIRECTORY", "a directory to export"};
static const struct operands maybe_paths = {1, INT_MAX, "ADDRESS [PATH...]",
                                            "an address, such as tcp://server:564"};
static const struct operands paths = {2, INT_MAX, "ADDRESS PATH...", "an address and a path"};

const struct command ninep_commands[] = {
    {"9p", NULL, 0, NULL, "export a directory for Linux to mount, or copy files over 9P",
     "Here tcp:// and rdma:// are 9P's standard transports, which Linux and diod speak. "
     "HOST:PORT is verbline's own, with its choice of path, resuming and keys.",
     "  verbline 9p serve /srv/data --listen tcp://127.0.0.1:5640\n"
     "  verbline 9p ls -l tcp://127.0.0.1:5640\n"
     "  verbline help 9p serve\n"},
    {"9p serve", run_9p_serve,
     LINK_OPTIONS | OPT(LISTEN) | OPT(READ_ONLY) | OPT(USER) | OPT(MULTI_USER) | OPT(ALLOW) |
         OPT(ATOMIC_APPEND) | OPT(MSIZE) | OPT(THREADS) | OPT(METRICS),
     &directory, "export a directory over 9P, for Linux to mount",
     "Give at least one --listen. Linux mounts tcp:// and rdma://, which have no keys, so "
     "anyone who reaches those ports can use the files unless --allow keeps them out.",
     "  verbline 9p serve /srv/data --listen tcp://127.0.0.1:5640\n"
     "  verbline 9p serve /srv/data --listen rdma://0.0.0.0:5640 --allow 10.0.0.0/8\n"},
    {"9p ls", run_9p_ls, CLIENT_OPTIONS | OPT(LONG) | OPT(RECURSIVE), &maybe_paths,
     "list a 9P server's files", NULL, "  verbline 9p ls -l tcp://server:564 /photos\n"},
    {"9p cat", run_9p_cat, CLIENT_OPTIONS, &paths, "write a 9P server's files to stdout", NULL,
     "  verbline 9p cat rdma://server:5640 /notes.txt\n"},
    {"9p get", run_9p_get, CLIENT_OPTIONS | OPT(RECURSIVE), &paths,
     "copy files from a 9P server, as cp -a does",
     "The last of several paths is the target. With one path, the target is the current "
     "directory.",
     "  verbline 9p get tcp://server:564 /photos /notes.txt backup/\n"},
    {"9p put", run_9p_put, CLIENT_OPTIONS | OPT(RECURSIVE), &paths,
     "copy files to a 9P server, as cp -a does",
     "The last of several paths is the target. With one path, the target is the top of the "
     "export.",
     "  verbline 9p put tcp://server:564 report.pdf /documents/\n"},
    {0},
};
