/* Small calls, a number in and a number out, for bench/rpc.sh.
 *
 *   rpc_bench serve ADDRESS|libtirpc             svc_run, on our transport or libtirpc's TCP
 *   rpc_bench call ADDRESS SECONDS               clnt_call, one at a time
 *   rpc_bench call-libtirpc ADDRESS SECONDS      the same with libtirpc's TCP
 *   rpc_bench pipeline ADDRESS SECONDS           DEPTH calls in flight
 *
 * A client checks every result, and prints calls per second. */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <verbline/rpc.h>

enum { PROGRAM = 0x20007473, VERSION = 1, NEXT = 1, DEPTH = 32, WARM_UP = 1000 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static struct sockaddr_in loopback(long port)
{
    return (struct sockaddr_in){.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static void dispatch(struct svc_req *request, SVCXPRT *transport)
{
    u_int number;
    if (request->rq_proc != NEXT)
        svcerr_noproc(transport);
    else if (!svc_getargs(transport, (xdrproc_t)xdr_u_int, (char *)&number))
        svcerr_decode(transport);
    else
        svc_sendreply(transport, (xdrproc_t)xdr_u_int, &(u_int){number + 1});
}

static void serve(const char *address)
{
    SVCXPRT *transport;
    if (strcmp(address, "libtirpc") == 0) {
        struct sockaddr_in any = loopback(0);
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        if (bind(fd, (struct sockaddr *)&any, sizeof any) || listen(fd, 8) ||
            !(transport = svctcp_create(fd, 0, 0)))
            err(1, "cannot listen");
        fprintf(stderr, "listening on tcp://127.0.0.1:%u\n", transport->xp_port);
    } else {
        struct vbl_rpc_info info = VBL_INIT(info);
        if (!(transport = vbl_svc_create(address, NULL)) || vbl_svc_info(transport, &info))
            errx(1, "%s", vbl_last_error());
        fprintf(stderr, "listening on %s\n", info.address);
    }
    svc_reg(transport, PROGRAM, VERSION, dispatch, NULL);
    svc_run();
}

/* With TCP_NODELAY, as clnt_create sets it. */
static CLIENT *dial_libtirpc(const char *address)
{
    const char *colon = strrchr(address, ':');
    struct sockaddr_in server = loopback(colon ? strtol(colon + 1, NULL, 10) : 0);
    if (!server.sin_port)
        errx(2, "the address has no port");
    int fd = RPC_ANYSOCK;
    CLIENT *client = clnttcp_create(&server, PROGRAM, VERSION, &fd, 0, 0);
    if (client)
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return client;
}

static void call(CLIENT *client, u_int count)
{
    for (u_int number = 0, next; number < count; number++)
        if (clnt_call(client, NEXT, (xdrproc_t)xdr_u_int, (char *)&number, (xdrproc_t)xdr_u_int,
                      (char *)&next, (struct timeval){.tv_sec = 25}) != RPC_SUCCESS ||
            next != number + 1)
            errx(1, "%s", clnt_sperror(client, "a call went wrong"));
}

static double one_at_a_time(CLIENT *client, double seconds)
{
    if (!client)
        errx(1, "%s", clnt_spcreateerror("cannot connect"));
    call(client, WARM_UP);
    double began = now();
    uint64_t calls = 0;
    for (; now() - began < seconds; calls += 100)
        call(client, 100);
    return (double)calls / (now() - began);
}

struct slot {
    u_int number, next;
};

static vbl_rpc_client *pipelined;
static u_int finished;

static void start(struct slot *slot);

static void done(void *context, const struct rpc_err *outcome)
{
    struct slot *slot = context;
    if (outcome->re_status != RPC_SUCCESS || slot->next != slot->number + 1)
        errx(1, "a call went wrong: %s", vbl_last_error());
    slot->number = ++finished;
    start(slot);
}

static void start(struct slot *slot)
{
    struct vbl_rpc_call next =
        VBL_INIT(next, .procedure = NEXT, .encode = (xdrproc_t)xdr_u_int,
                 .arguments = &slot->number, .decode = (xdrproc_t)xdr_u_int, .results = &slot->next,
                 .flags = VBL_MORE, .done = done, .context = slot);
    if (vbl_rpc_start(pipelined, &next) < 0)
        errx(1, "%s", vbl_last_error());
}

static void turn(vbl_loop *loop, vbl_rpc *rpc)
{
    struct vbl_event events[64];
    vbl_rpc_handle(rpc, events, vbl_wait(loop, events, 64, -1));
}

static double pipeline(const char *address, double seconds)
{
    static struct slot slots[DEPTH];
    vbl_loop *loop;
    vbl_rpc *rpc;
    if (vbl_loop_open(&loop, NULL) < 0)
        errx(1, "%s", vbl_last_error());
    if (vbl_rpc_open(loop, &rpc) < 0 ||
        vbl_rpc_dial(rpc, address, PROGRAM, VERSION, NULL, &pipelined) < 0)
        errx(1, "%s", vbl_last_error());
    for (size_t i = 0; i < DEPTH; i++)
        start(&slots[i]);
    while (finished < WARM_UP)
        turn(loop, rpc);
    double began = now(), before = finished;
    while (now() - began < seconds)
        turn(loop, rpc);
    return (finished - before) / (now() - began);
}

int main(int argc, char **argv)
{
    double seconds = argc == 4 ? strtod(argv[3], NULL) : 0, rate = 0;
    if (argc == 3 && strcmp(argv[1], "serve") == 0)
        serve(argv[2]);
    else if (seconds > 0 && strcmp(argv[1], "call") == 0)
        rate = one_at_a_time(vbl_clnt_create(argv[2], PROGRAM, VERSION, NULL), seconds);
    else if (seconds > 0 && strcmp(argv[1], "call-libtirpc") == 0)
        rate = one_at_a_time(dial_libtirpc(argv[2]), seconds);
    else if (seconds > 0 && strcmp(argv[1], "pipeline") == 0)
        rate = pipeline(argv[2], seconds);
    else
        errx(2, "usage: serve ADDRESS|libtirpc, or call|call-libtirpc|pipeline ADDRESS SECONDS");
    printf("%.0f\n", rate);
    return 0;
}
