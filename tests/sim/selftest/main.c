/* `verbline selftest` on the simulated fabric: sim_selftest selftest [ADDRESS] [OPTION...]
 *
 * With an address, the second host runs `bench serve :7471`. CORRUPT=send:3:4096 has the card
 * change one byte of its third SEND of 4096 bytes or more; "read" and "write" are the other kinds.
 * With CORRUPT=keys it honours a key that is gone. LOCKED_MIB limits the locked memory of each
 * process. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/utsname.h>
#include <time.h>

#include "sim/conformance/bridge.h"
#include "sim/rdma.h"

#define NOT_RUN 3 /* a status that the command never has */

int run_command(int argc, char **argv);

static int word_count, status = NOT_RUN;
static char **words;
static bool honours_any_key;

/* The linker puts the second of these in the place of the first. */
bool checks_key(const struct qp *qp, const struct ibv_pd *pd,
                const struct work *work) __asm__("__real_remote_allows");
bool takes_key(const struct qp *qp, const struct ibv_pd *pd,
               const struct work *work) __asm__("__wrap_remote_allows");

bool takes_key(const struct qp *qp, const struct ibv_pd *pd, const struct work *work)
{
    return checks_key(qp, pd, work) || honours_any_key;
}

void skip_for(const char *function)
{
    fail("%s is not simulated", function);
}

static void limit_locked_memory(void)
{
    const char *mib = getenv("LOCKED_MIB");
    if (mib)
        self->pin_limit = strtoull(mib, NULL, 10) * MIB;
}

static void *serve(void *unused)
{
    limit_locked_memory();
    char *line[] = {"verbline", "serve", ":7471", NULL};
    run_command(3, line);
    return unused;
}

static void read_corruption(const char *text)
{
    char *end;
    const char *colon = strchr(text, ':');
    REQUIRE(colon, "CORRUPT is KIND:NUMBER:SIZE");
    corruption.opcode = *text == 's'   ? IBV_WR_SEND
                        : *text == 'r' ? IBV_WR_RDMA_READ
                                       : IBV_WR_RDMA_WRITE;
    corruption.countdown = strtoull(colon + 1, &end, 10);
    corruption.least = *end ? strtoull(end + 1, NULL, 10) : 1;
}

static void run(void)
{
    const char *fault = getenv("CORRUPT");
    honours_any_key = fault && strcmp(fault, "keys") == 0;
    if (fault && !honours_any_key)
        read_corruption(fault);
    if (word_count > 2 && *words[2] != '-') {
        for (int cable = 0; cable < CABLES; cable++)
            device_fit(&devices[1][cable], card_chosen());
        process_start("server", 1, serve, NULL);
        for (uint64_t end = now + SECOND; now < end;)
            await(end);
    }
    limit_locked_memory();
    status = run_command(word_count, words);
    /* A helper thread may still be freeing what a loop held. */
    for (uint64_t end = now + 10 * SECOND; self->allocations && now < end;)
        await(now + MS);
}

static void after(void)
{
    REQUIRE(!self->allocations, "the command leaves memory behind");
    REQUIRE(!corruption.countdown, "the card never came to corrupt a byte");
}

int main(int argc, char **argv)
{
    word_count = argc;
    words = argv;
    simulate(run, after, "selftest");
    return status;
}

/* ---- What the command needs of the system, beyond what the library and the tests do ---- */

int sim_nanosleep(const struct timespec *time)
{
    for (uint64_t end = now + (uint64_t)time->tv_sec * SECOND + (uint64_t)time->tv_nsec; now < end;)
        await(end);
    return 0;
}

int sim_uname(struct utsname *host)
{
    *host = (struct utsname){.sysname = "Linux", .nodename = "first-host", .release = "6.12.0"};
    return 0;
}

/* There is no terminal and no signal, and the number of descriptors is fixed. */
NO_EFFECT(isatty)
NO_EFFECT(raise_limit)
NO_EFFECT(sigaction)
