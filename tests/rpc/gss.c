/* RPCSEC_GSS, with the realm that kerberos.sh sets up. */
#include <pthread.h>
#include <rpc/auth_gss.h>
#include <rpc/rpcsec_gss.h>

#include "rig.h"

#define PRINCIPAL "probe@localhost"

static const rpc_gss_service_t services[] = {rpcsec_gss_svc_none, rpcsec_gss_svc_integrity,
                                             rpcsec_gss_svc_privacy};
static rpc_gss_service_t wanted;

static void *answer_when_let(void *transport)
{
    wait_at_gate();
    svc_sendreply(transport, (xdrproc_t)xdr_u_int, &(u_int){42});
    return NULL;
}

static void serve_checked(struct svc_req *request, SVCXPRT *transport)
{
    rpc_gss_rawcred_t *credential;
    pthread_t thread;
    if (request->rq_proc != NULLPROC) {
        CHECK(rpc_gss_getcred(request, &credential, NULL, NULL));
        EQUAL(credential->service, wanted);
    }
    if (request->rq_proc == ANSWER_LATER)
        CHECK(!pthread_create(&thread, NULL, answer_when_let, transport) &&
              !pthread_detach(thread));
    else if (request->rq_proc == ANSWER_NOW) /* more than was asked for */
        CHECK(
            svc_sendreply(transport, (xdrproc_t)xdr_blob, &(blob){.data = {101, (char[101]){0}}}));
    else
        probe_2(request, transport);
}

static void start_with(rpc_gss_service_t kind)
{
    note("service %d", kind);
    wanted = kind;
    dispatcher = serve_checked;
    CHECK(rpc_gss_set_svc_name(PRINCIPAL, "kerberos_v5", 0, PROBE, PROBE_2));
    start_service(NULL);
}

static CLIENT *secure(CLIENT *client)
{
    CHECK(client);
    client->cl_auth = rpc_gss_seccreate(client, PRINCIPAL, "kerberos_v5", wanted, NULL, NULL, NULL);
    CHECK(client->cl_auth);
    return client;
}

static void finish(CLIENT *client)
{
    auth_destroy(client->cl_auth);
    clnt_destroy(client);
    kill_service();
}

TEST(every_service_carries_every_size)
{
    static const u_int sizes[] = {0, 1, 2, 3, 1025, 3400, 3800, 3900, 4000, 4096, 65537, MIB + 1};
    for (size_t kind = 0; kind < COUNT(services); kind++) {
        start_with(services[kind]);
        CLIENT *client = secure(dial());
        for (size_t i = 0; i < COUNT(sizes) - in_lab; i++) {
            swap(client, SWAP_MARKED, sizes[i], sizes[i]);
            swap(client, SWAP_PLAIN, sizes[i], sizes[i]);
        }
        EQUAL(ping(client, NULLPROC), RPC_SUCCESS);
        struct vbl_rpc_info info = info_of(client);
        bool places = target.bits & ON_CHUNKS && wanted == rpcsec_gss_svc_none;
        EQUAL(info.read_chunks > 0, places);
        EQUAL(info.write_chunks > 0, places);
        EQUAL(info.connections, 1);
        finish(client);
    }
}

TEST(wrapped_results_fill_the_callers_buffer_and_no_more)
{
    enum { ROOM = 100 };
    for (size_t kind = 0; kind < COUNT(services); kind++) {
        struct vbl_rpc_binding both[] = {*options.bindings, *options.bindings};
        const struct vbl_rpc_binding *usual = options.bindings;
        both[1].procedure = ANSWER_NOW;
        options.bindings = both;
        start_with(services[kind]);
        CLIENT *client = secure(dial());
        options.bindings = usual;
        char buffer[ROOM];
        blob call = make_blob(1, 0, ROOM), got = {.data.data_val = buffer};
        EQUAL(clnt_call(client, SWAP_MARKED, (xdrproc_t)xdr_blob, (char *)&call,
                        (xdrproc_t)xdr_blob, (char *)&got, PATIENT),
              RPC_SUCCESS);
        CHECK(got.data.data_val == buffer && got.data.data_len == ROOM && is_intact(&got));
        EQUAL(clnt_call(client, ANSWER_NOW, (xdrproc_t)xdr_blob, (char *)&call, (xdrproc_t)xdr_blob,
                        (char *)&got, PATIENT),
              RPC_CANTDECODERES);
        free_blob(&call);
        finish(client);
    }
}

TEST(one_way_calls_and_late_replies_are_wrapped_too)
{
    start_with(rpcsec_gss_svc_privacy);
    CLIENT *client = secure(dial());
    for (u_int i = 0; i < 3; i++) {
        blob call = make_blob(i, 9000, 0);
        EQUAL(clnt_call(client, TALLY, (xdrproc_t)xdr_blob, (char *)&call, NULL, NULL,
                        (struct timeval){0}),
              RPC_SUCCESS);
        free_blob(&call);
    }
    EQUAL(tally_of(client), 3);
    auth_destroy(client->cl_auth);
    clnt_destroy(client);
    client = secure(dial());
    open_gate();
    u_int *answer = answer_later_2(NULL, client);
    CHECK(answer && *answer == 42);
    finish(client);
}

/* A context has one transport, so nothing tells which call the reply is meant for. */
TEST(a_late_reply_is_never_sent_for_a_later_call)
{
    start_with(rpcsec_gss_svc_integrity);
    CLIENT *client = secure(dial());
    EQUAL(clnt_call(client, ANSWER_LATER, NULL, NULL, NULL, NULL, (struct timeval){0}),
          RPC_SUCCESS);
    EQUAL(tally_of(client), 0);
    open_gate();
    CHECK(!answer_later_2(NULL, client));
    finish(client);
}

/* libtirpc finds a context by its transport's address, which the next connection may be given. */
TEST(a_context_ends_with_its_connection)
{
    start_with(rpcsec_gss_svc_integrity);
    for (int i = 0; i < 4; i++) {
        CLIENT *client = secure(dial());
        swap(client, SWAP_PLAIN, 1, 1);
        AUTH *auth = client->cl_auth;
        struct authgss_private_data context;
        /* This frees it without a word to the server. */
        CHECK(authgss_get_private_data(auth, &context) && authgss_free_private_data(&context));
        auth_destroy(auth);
        clnt_destroy(client);
    }
}

static void keep_status(void *status, const struct rpc_err *outcome)
{
    *(int *)status = (int)outcome->re_status;
}

/* libtirpc checks a reply against the sequence number of the context's latest call. */
TEST_ON(ON_RECORDS, a_context_takes_one_call_at_a_time)
{
    start_with(rpcsec_gss_svc_integrity);
    CLIENT *client = secure(dial());
    int status = -1;
    struct vbl_rpc_call call =
        VBL_INIT(call, .auth = client->cl_auth, .done = keep_status, .context = &status);
    open_client(service.address);
    OK(vbl_rpc_start(rig.client, &call));
    EQUAL(vbl_rpc_start(rig.client, &call), -EBUSY);
    UNTIL(status >= 0);
    finish(client);
}

TEST_ON(ON_RECORDS, libtirpcs_own_transports_agree)
{
    for (size_t kind = 0; kind < 2 * COUNT(services); kind++) {
        start_with(services[kind / 2]);
        bool our_server = kind % 2;
        long port = strtol(strrchr(service.address, ':') + 1, NULL, 10);
        struct sockaddr_in address = {.sin_family = AF_INET,
                                      .sin_port = htons((uint16_t)port),
                                      .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        snprintf(service.address, sizeof service.address, "tcp://127.0.0.1:%d", service.plain_port);
        CLIENT *client =
            secure(our_server ? clnttcp_create(&address, PROBE, PROBE_2, &(int){RPC_ANYSOCK}, 0, 0)
                              : dial());
        /* Its own streams cannot wrap more than their buffer. */
        for (u_int size = 0; size < 30000; size = size * 3 + 1)
            swap(client, SWAP_MARKED, size, size);
        finish(client);
    }
}
