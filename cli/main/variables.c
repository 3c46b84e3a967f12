/* The library cannot tell a mistyped variable from one that is not set, so the command does. */
#include <string.h>
#include <unistd.h>

#include "main.h"
#include "report.h"
#include "spelling.h"

#define PREFIX "VERBLINE_"

static const char *const names[] = {"PATHS",
                                    "NETWORKS",
                                    "SOURCE",
                                    "USERS",
                                    "LIVENESS",
                                    "RESUME",
                                    "RAILS",
                                    "TCP_RAILS",
                                    "TOS",
                                    "RDMA_SEND_DEPTH",
                                    "RDMA_RECV_DEPTH",
                                    "RDMA_ACK_TIMEOUT",
                                    "RDMA_RETRIES",
                                    "RDMA_RNR_RETRIES",
                                    "RDMA_DEVICE",
                                    "RDMA_DEVICE_PORT",
                                    "RDMA_GID_INDEX",
                                    "RDMA_SERVICE_LEVEL",
                                    "RDMA_MTU",
                                    "SPIN_US",
                                    "PINNED_BUDGET",
                                    "HELPER",
                                    "LOG",
                                    "XRC_FILE",
                                    "RUN_REPORT",
                                    "RUN_VERBOSE",
                                    "RUN_NETWORKS",
                                    "RUN_KEY_FILE",
                                    "RUN_KEY_FILE_2",
                                    "RUN_KEY_FILE_3",
                                    "RUN_KEY_FILE_4",
                                    "RUN_TRUST_NETWORK",
                                    "RUN_PORT",
                                    "RUN_PROMOTE",
                                    "RUN_SEED",
                                    "RUN_RELAY_ALL",
                                    NULL};

void check_variables(void)
{
    for (char **variable = environ; *variable; variable++) {
        if (strncmp(*variable, PREFIX, strlen(PREFIX)) != 0)
            continue;
        const char *typed = *variable + strlen(PREFIX);
        struct guess guess = {.typed = typed, .length = strcspn(typed, "=")};
        for (const char *const *name = names; *name; name++) {
            guess_consider(&guess, *name, *name);
            if (!strncmp(*name, "RDMA_", strlen("RDMA_")))
                guess_consider(&guess, *name + strlen("RDMA_"), *name);
        }
        if (!guess.best || strlen(guess.best) != guess.length ||
            strncmp(guess.best, typed, guess.length) != 0)
            say("verbline: ignoring the unknown variable " PREFIX "%.*s%s", (int)guess.length,
                typed, guess_text(&guess, PREFIX));
    }
}
