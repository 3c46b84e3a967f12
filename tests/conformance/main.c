/* conformance TARGET[,TARGET...][@IP] [NAME...]
 *
 * The same tests run on every target, through the public API alone. The targets best-shm and
 * best-rdma dial HOST:PORT, the second with shared memory forbidden. The tests in raw_rdma*.c run
 * with rdma and oob, on the matching raw scheme. After a target, +key gives both ends a key with
 * trust_network, and +encrypt gives them one with encrypt.
 *
 * Tests of the faults that are common in RDMA software are named for their kind: addressing_*,
 * teardown_*, handshake_*, queues_*, memory_*, fallback_* and wakeups_*. */
#include "rig.h"

static const struct target targets[] = {
    {"tcp", ON_TCP, "tcp://", VBL_TCP, 0},
    {"shm", ON_SHM, "shm://", VBL_SHM, 0},
    {"rdma", ON_RDMA, "rdma://", VBL_RDMA, 0},
    {"oob", ON_OOB, "rdma-oob://", VBL_RDMA, 0},
    {"xrc", ON_XRC, "rdma-xrc://", VBL_RDMA, 0},
    {"best-shm", ON_BEST_SHM, "", VBL_SHM, 0},
    {"best-rdma", ON_BEST_RDMA, "", VBL_RDMA, VBL_RDMA | VBL_TCP},
};

struct target target;
const char *suite_key;
bool suite_encrypts;
const char *host = "127.0.0.1";
bool in_lab;

static int usage(void)
{
    fputs("usage: conformance TARGET[,TARGET...][@IP] [NAME...]\n"
          "TARGET is tcp, shm, rdma, oob, xrc, best-shm or best-rdma,\n"
          "perhaps with +key or +encrypt.\n"
          "IP is one of this machine's, in brackets if IPv6.\n"
          "NAME is a test, or a pattern such as 'close_*'.\n",
          stderr);
    return 2;
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return usage();
    char *ip = argv[1], *list = strsep(&ip, "@");
    if (ip)
        host = ip;
    in_lab = access("/run/lab/boot", F_OK) == 0;

    int ran = 0, failures = 0;
    const char *key = key_of('7');
    for (char *word; (word = strsep(&list, ","));) {
        char label[32];
        snprintf(label, sizeof label, "%s/", word);
        const char *name = strsep(&word, "+");
        suite_key = word ? key : NULL;
        suite_encrypts = word && strcmp(word, "encrypt") == 0;
        size_t i = 0;
        while (i < COUNT(targets) && strcmp(targets[i].name, name) != 0)
            i++;
        if (i == COUNT(targets) || (word && !suite_encrypts && strcmp(word, "key") != 0))
            return usage();
        target = targets[i];
        struct suite suite = {label, target.bit & (word ? ~UNKEYED : UNKEYED), in_lab ? 480 : 180,
                              finish_both, argv + 2};
        ran += run_suite(&suite, &failures);
    }
    return ran == 0 ? usage() : failures > 0;
}
