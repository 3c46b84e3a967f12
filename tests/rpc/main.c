/* rpc_tests TARGET[,TARGET...][@IP] [NAME...] */
#include "rig.h"

static const struct target targets[] = {
    {"tcp", ON_RECORDS | ON_IP, "tcp://", VBL_TCP, 0},
    {"rdma", ON_CHUNKS | ON_IP, "rdma://", VBL_RDMA, 0},
    {"shm", ON_NATIVE_OTHER, "shm://", VBL_SHM, 0},
    {"oob", ON_NATIVE_OTHER | ON_IP, "rdma-oob://", VBL_RDMA, 0},
    {"best-shm", ON_NATIVE_OTHER | ON_IP, "", VBL_SHM, 0},
    {"best-tcp", ON_NATIVE_TCP | ON_IP, "", VBL_TCP, VBL_TCP},
};

static const struct vbl_rpc_binding bindings[] = {
    VBL_INIT(struct vbl_rpc_binding, PROBE, PROBE_2, SWAP_MARKED, VBL_RPC_MARK(blob, data.data_val),
             VBL_RPC_MARK(blob, data.data_val), VBL_RPC_MARK(blob, count), .max_results = 16),
    VBL_INIT(struct vbl_rpc_binding, PROBE, PROBE_2, SWAP_AT_GATE,
             VBL_RPC_MARK(blob, data.data_val), VBL_RPC_MARK(blob, data.data_val),
             VBL_RPC_MARK(blob, count), .max_results = 16),
};

struct target target;
const char *host = "127.0.0.1";
bool in_lab;
struct vbl_options connection = VBL_INIT(connection);
struct vbl_rpc_options options = VBL_INIT(options, .connection = &connection, .bindings = bindings,
                                          .binding_count = COUNT(bindings));

const char *listen_address(void)
{
    static char address[VBL_ADDRESS_MAX];
    if (target.bits & ON_IP)
        snprintf(address, sizeof address, "%s%s:0", target.scheme, host);
    else
        snprintf(address, sizeof address, "shm://verbline-rpc-test-%d", getpid());
    return address;
}

static void finish(void)
{
    close_rig();
    kill_service();
}

static int usage(void)
{
    fputs("usage: rpc_tests TARGET[,TARGET...][@IP] [NAME...]\n"
          "TARGET is tcp, rdma, shm, oob, best-shm or best-tcp.\n",
          stderr);
    return 2;
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return usage();
    char *ip = argv[1], *list = strsep(&ip, "@");
    host = ip ? ip : host;
    in_lab = access("/run/lab/boot", F_OK) == 0;

    int ran = 0, failures = 0;
    for (char *name; (name = strsep(&list, ","));) {
        size_t i = 0;
        while (i < COUNT(targets) && strcmp(targets[i].name, name) != 0)
            i++;
        if (i == COUNT(targets))
            return usage();
        target = targets[i];
        connection.paths = target.paths;
        connection.timeout_ms = 60000;
        char label[32];
        snprintf(label, sizeof label, "%s/", name);
        struct suite suite = {label, target.bits, SCALED(60, 180), finish, argv + 2};
        ran += run_suite(&suite, &failures);
    }
    return ran == 0 ? usage() : failures > 0;
}
