/* The rpcgen server that tests call, and a blocking client's side of it. */
#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

#include "rig.h"

struct service service;
static int gate[2];
static u_int tally;
static SVCXPRT *waiting;

void (*dispatcher)(struct svc_req *request, SVCXPRT *transport) = probe_2;

blob make_blob(u_int seed, u_int size, u_int count)
{
    return (blob){seed, count, {size, pattern(size, seed)}, ~seed};
}

bool is_intact(const blob *got)
{
    char *wanted = pattern(got->data.data_len, got->seed);
    bool same = got->tail == ~got->seed &&
                (!got->data.data_len || !memcmp(got->data.data_val, wanted, got->data.data_len));
    free(wanted);
    return same;
}

blob answer_to(const blob *call)
{
    if (!is_intact(call))
        fail("the server got wrong bytes in a call of %u", call->data.data_len);
    return make_blob(call->seed + 1, call->count, 0);
}

void free_blob(blob *given)
{
    xdr_free((xdrproc_t)xdr_blob, given);
}

void check_answer(blob *got, u_int seed, u_int count)
{
    EQUAL(got->seed, seed + 1);
    EQUAL(got->data.data_len, count);
    CHECK(is_intact(got));
    free_blob(got);
}

/* ---- The server ---- */

blob *swap_plain_2_svc(blob *call, struct svc_req *request)
{
    static blob result;
    (void)request;
    free_blob(&result);
    result = answer_to(call);
    return &result;
}

blob *swap_marked_2_svc(blob *call, struct svc_req *request)
{
    return swap_plain_2_svc(call, request);
}

blob *swap_at_gate_2_svc(blob *call, struct svc_req *request)
{
    wait_at_gate();
    return swap_plain_2_svc(call, request);
}

void *tally_2_svc(blob *call, struct svc_req *request)
{
    (void)request;
    CHECK(is_intact(call));
    EQUAL(call->seed, tally++);
    return NULL;
}

static char *as_text(const struct netbuf *address, char text[NI_MAXHOST + NI_MAXSERV])
{
    char name[NI_MAXHOST], port[NI_MAXSERV];
    if (((struct sockaddr *)address->buf)->sa_family == AF_UNIX)
        return "unix";
    EQUAL(getnameinfo(address->buf, address->len, name, sizeof name, port, sizeof port,
                      NI_NUMERICHOST | NI_NUMERICSERV),
          0);
    snprintf(text, NI_MAXHOST + NI_MAXSERV, strchr(name, ':') ? "[%.100s]:%s" : "%.100s:%s", name,
             port);
    return text;
}

view *look_2_svc(void *nothing, struct svc_req *request)
{
    static view result;
    static char local[NI_MAXHOST + NI_MAXSERV], remote[NI_MAXHOST + NI_MAXSERV];
    (void)nothing;
    SVCXPRT *transport = request->rq_xprt;
    const struct authunix_parms *sys = request->rq_clntcred;
    result = (view){tally, request->rq_cred.oa_flavor == AUTH_SYS ? (int)sys->aup_uid : -1,
                    as_text(&transport->xp_ltaddr, local),
                    as_text(svc_getrpccaller(transport), remote), transport->xp_netid};
    return &result;
}

u_int *answer_later_2_svc(void *nothing, struct svc_req *request)
{
    (void)nothing;
    waiting = request->rq_xprt;
    tally++;
    return NULL;
}

void *answer_now_2_svc(void *nothing, struct svc_req *request)
{
    (void)nothing;
    tally += svc_sendreply(waiting, (xdrproc_t)xdr_u_int, &(u_int){42});
    return request;
}

void *hang_up_2_svc(void *nothing, struct svc_req *request)
{
    (void)nothing;
    svc_destroy(request->rq_xprt);
    return NULL;
}

void *quit_2_svc(void *nothing, struct svc_req *request)
{
    (void)nothing;
    svc_exit();
    return request;
}

static SVCXPRT *plain_transport(void)
{
    struct sockaddr_in loopback = {.sin_family = AF_INET,
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(fd, (struct sockaddr *)&loopback, sizeof loopback) == 0 && listen(fd, 8) == 0);
    return svctcp_create(fd, 0, 0);
}

static void serve(const char *address, int report)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    SVCXPRT *ours = vbl_svc_create(address, &options), *plain = plain_transport();
    if (!ours)
        fail("%s", vbl_last_error());
    CHECK(plain && svc_reg(ours, PROBE, PROBE_2, dispatcher, NULL) &&
          svc_reg(plain, PROBE, PROBE_2, dispatcher, NULL));
    OK(vbl_svc_info(ours, &info));
    EQUAL(vbl_svc_info(plain, &(struct vbl_rpc_info){.size = sizeof info}), -EINVAL);
    if (target.bits & ON_IP)
        EQUAL(ours->xp_port, strtol(strrchr(info.address, ':') + 1, NULL, 10));
    snprintf(service.address, sizeof service.address, "%s", info.address);
    service.plain_port = plain->xp_port;
    EQUAL(write(report, &service, sizeof service), sizeof service);
    svc_run();
    svc_destroy(ours);
    svc_destroy(plain);
    _exit(0);
}

void start_service(const char *address)
{
    int report[2];
    CHECK(pipe(report) == 0 && pipe(gate) == 0);
    address = address ? address : listen_address();
    pid_t pid = fork();
    if (!pid) {
        vbl_drop_inherited();
        serve(address, report[1]);
    }
    close(report[1]);
    EQUAL(read(report[0], &service, sizeof service), sizeof service);
    service.pid = pid;
}

void open_gate(void)
{
    EQUAL(write(gate[1], "", 1), 1);
}

void wait_at_gate(void)
{
    EQUAL(read(gate[0], &(char){0}, 1), 1);
}

static int reap(void)
{
    int status;
    EQUAL(waitpid(service.pid, &status, 0), service.pid);
    service.pid = 0;
    return status;
}

void await_service(void)
{
    EQUAL(reap(), 0);
}

/* It must have lived until now. */
void kill_service(void)
{
    if (!service.pid)
        return;
    kill(service.pid, SIGKILL);
    EQUAL(reap(), SIGKILL);
}

/* ---- The client ---- */

struct vbl_rpc_info info_of(CLIENT *client)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    OK(vbl_clnt_info(client, &info));
    return info;
}

struct rpc_err error_of(CLIENT *client)
{
    struct rpc_err error;
    clnt_geterr(client, &error);
    return error;
}

enum clnt_stat ping(CLIENT *client, rpcproc_t procedure)
{
    return clnt_call(client, procedure, NULL, NULL, NULL, NULL, PATIENT);
}

u_int tally_of(CLIENT *client)
{
    view *got = look_2(NULL, client);
    CHECK(got);
    u_int tally = got->tally;
    CHECK(clnt_freeres(client, (xdrproc_t)xdr_view, (char *)got));
    return tally;
}

CLIENT *dial(void)
{
    CLIENT *client = vbl_clnt_create(service.address, PROBE, PROBE_2, &options);
    if (!client)
        fail("%s", vbl_last_error());
    /* A slow start may be on TCP. */
    for (struct vbl_conn_info about = VBL_INIT(about);;) {
        vbl_conn_info(info_of(client).conn, &about);
        if (about.path == target.path)
            return client;
        EQUAL(clnt_call(client, NULLPROC, NULL, NULL, NULL, NULL, PATIENT), RPC_SUCCESS);
    }
}

enum clnt_stat try_swap(CLIENT *client, rpcproc_t procedure, u_int size, u_int count,
                        struct timeval timeout)
{
    static u_int seeds;
    u_int seed = __atomic_add_fetch(&seeds, 2, __ATOMIC_RELAXED);
    blob call = make_blob(seed, size, count), got = {0};
    enum clnt_stat status = clnt_call(client, procedure, (xdrproc_t)xdr_blob, (char *)&call,
                                      (xdrproc_t)xdr_blob, (char *)&got, timeout);
    if (status == RPC_SUCCESS)
        check_answer(&got, seed, count);
    free_blob(&call);
    return status;
}

void swap(CLIENT *client, rpcproc_t procedure, u_int size, u_int count)
{
    if (try_swap(client, procedure, size, count, PATIENT) != RPC_SUCCESS)
        fail("%u bytes for %u: %s", size, count, vbl_last_error());
}

/* Until the client's loop has news, which nothing reads. */
static void await_news(CLIENT *client)
{
    struct pollfd news = {.events = POLLIN};
    CHECK(clnt_control(client, CLGET_FD, (char *)&news.fd));
    EQUAL(poll(&news, 1, -1), 1);
    usleep(SCALED(20000, 500000));
}

CLIENT *dial_own_port(void)
{
    if (!strcmp(host, "127.0.0.1"))
        host = "127.74.72.2"; /* where no other suite takes the port */
    start_service(NULL);
    CLIENT *client = dial();
    swap(client, SWAP_PLAIN, 5, 5);
    return client;
}

void start_service_again(CLIENT *client)
{
    char address[VBL_ADDRESS_MAX];
    snprintf(address, sizeof address, "%s", service.address);
    start_service(address);
    await_news(client);
}
