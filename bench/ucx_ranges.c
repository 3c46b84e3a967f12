/* What `verbline bench read|write --ranges` does, with UCX's ucp_get_nbx and ucp_put_nbx.
 *
 *   ucx_ranges read|write SIZE RANGES WINDOW SECONDS
 *
 * Two processes run on CPUs 0 and 1. UCX allocates the memory at both ends, so that it can map it.
 * At most WINDOW requests are under way, and a batch ends with a flush. It prints ranges a second.
 */
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define NOTE_MOST 8192

static ucp_context_h context;
static ucp_worker_h worker;
static ucp_mem_h mapped;
static ucp_ep_h endpoint;
static ucp_rkey_h key;
static char *memory;
static uint64_t remote;
static size_t size, count, window, under_way, *order;
static bool reads;

static void check(bool good, const char *doing)
{
    if (!good) {
        fprintf(stderr, "ucx_ranges: cannot %s\n", doing);
        exit(1);
    }
}

static void open_end(bool owns)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(!owns, &cpus);
    check(!sched_setaffinity(0, sizeof cpus, &cpus), "choose a CPU");
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_mem_map_params_t wanted = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .length = size * count,
                                   .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t got = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    check(!ucp_init(&params, NULL, &context) &&
              !ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) &&
              !ucp_mem_map(context, &wanted, &mapped) && !ucp_mem_query(mapped, &got),
          "start UCX");
    memory = memset(got.address, owns ? 'o' : 'c', size * count);
}

/* Sends these bytes to the other process, and returns its own. */
static void *swap(int fd, const void *bytes, size_t length)
{
    static _Alignas(8) char theirs[NOTE_MOST];
    check(write(fd, bytes, length) == (ssize_t)length && read(fd, theirs, sizeof theirs) > 0,
          "reach the other process");
    return theirs;
}

static void meet(int fd)
{
    ucp_address_t *address;
    void *packed;
    size_t length;
    check(!ucp_worker_get_address(worker, &address, &length), "get an address");
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = swap(fd, address, length)};
    check(!ucp_ep_create(worker, &params, &endpoint) &&
              !ucp_rkey_pack(context, mapped, &packed, &length) &&
              !ucp_ep_rkey_unpack(endpoint, swap(fd, packed, length), &key),
          "connect");
    remote = *(uint64_t *)swap(fd, &(uint64_t){(uintptr_t)memory}, sizeof remote);
}

static void on_done(void *request, ucs_status_t status, void *unused)
{
    (void)unused;
    check(!status, "finish a request");
    under_way--;
    ucp_request_free(request);
}

static void add(ucs_status_ptr_t request, size_t most)
{
    check(!UCS_PTR_IS_ERR(request), "start a request");
    for (under_way += request != NULL; under_way >= most;)
        ucp_worker_progress(worker);
}

static void move_batch(void)
{
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK,
                                        .cb.send = on_done};
    for (size_t i = 0; i < count; i++) {
        size_t at = order[i] * size;
        add(reads ? ucp_get_nbx(endpoint, memory + at, size, remote + at, key, &params)
                  : ucp_put_nbx(endpoint, memory + at, size, remote + at, key, &params),
            window);
    }
    add(ucp_ep_flush_nbx(endpoint, &params), 1);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double run(double seconds)
{
    double start = now(), ranges = 0;
    do {
        move_batch();
        ranges += (double)count;
    } while (now() - start < seconds);
    return ranges / (now() - start);
}

int main(int argc, char **argv)
{
    if (argc != 6 || !(size = strtoul(argv[2], NULL, 10)) ||
        !(count = strtoul(argv[3], NULL, 10)) || !(window = strtoul(argv[4], NULL, 10))) {
        fputs("usage: ucx_ranges read|write SIZE RANGES WINDOW SECONDS\n", stderr);
        return 2;
    }
    reads = strcmp(argv[1], "read") == 0;
    int fds[2];
    check(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds), "make a socket");
    pid_t owner = fork();
    check(owner >= 0 && (owner || !prctl(PR_SET_PDEATHSIG, SIGKILL)), "start a process");
    open_end(!owner);
    meet(fds[!owner]);
    if (!owner)
        for (;;)
            ucp_worker_progress(worker);

    unsigned short seed[3] = {0};
    check((order = calloc(count, sizeof *order)), "allocate");
    for (size_t i = 0; i < count; i++) {
        size_t other = (size_t)nrand48(seed) % (i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    run(0.2);
    double rate = run(strtod(argv[5], NULL));
    /* What was written is read back. */
    memset(memory, reads ? 'c' : 'o', size * count);
    char expected = reads ? 'o' : 'c';
    reads = true;
    move_batch();
    check(*memory == expected && !memcmp(memory, memory + 1, size * count - 1),
          "find the bytes moved");
    printf("%.1f\n", rate);
    kill(owner, SIGKILL);
    return waitpid(owner, NULL, 0) < 0;
}
