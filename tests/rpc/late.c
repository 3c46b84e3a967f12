/* Replies that are made after the dispatcher has returned, or by another thread or process. */
#include <pthread.h>
#include <sys/wait.h>

#include "rig.h"

static void *ask_for_later(void *client)
{
    u_int *answer = answer_later_2(NULL, client);
    CHECK(answer && *answer == 42);
    return NULL;
}

TEST(a_reply_may_follow_its_dispatcher)
{
    start_service(NULL);
    CLIENT *first = dial(), *second = dial();
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, ask_for_later, first), 0);
    while (!tally_of(second))
        ;
    CHECK(answer_now_2(NULL, second));
    EQUAL(pthread_join(thread, NULL), 0);
    CHECK(answer_now_2(NULL, second));
    EQUAL(tally_of(second), 2); /* only once */
    clnt_destroy(first);
    clnt_destroy(second);
}

/* ---- In the server ---- */

struct job {
    SVCXPRT *transport;
    blob arguments;
    bool gated;
};

static enum { IN_DISPATCHER, IN_WORKER } decodes;
static bool joins;
static u_int started, refused;

static void *work(void *given)
{
    struct job *job = given;
    if (job->gated)
        wait_at_gate();
    if (decodes == IN_WORKER)
        CHECK(svc_getargs(job->transport, (xdrproc_t)xdr_blob, (char *)&job->arguments));
    blob results = answer_to(&job->arguments);
    bool sent = svc_sendreply(job->transport, (xdrproc_t)xdr_blob, &results);
    if (!sent) {
        CHECK(*vbl_last_error());
        svcerr_systemerr(job->transport);
    }
    CHECK(svc_freeargs(job->transport, (xdrproc_t)xdr_blob, (char *)&job->arguments));
    free_blob(&results);
    free(job);
    __atomic_add_fetch(&refused, !sent, __ATOMIC_SEQ_CST);
    return NULL;
}

/* A thread for each swap. ANSWER_LATER tells how many there were, and ANSWER_NOW how many failed.
 */
static void serve_in_threads(struct svc_req *request, SVCXPRT *transport)
{
    if (request->rq_proc == ANSWER_LATER || request->rq_proc == ANSWER_NOW) {
        u_int count =
            __atomic_load_n(request->rq_proc == ANSWER_NOW ? &refused : &started, __ATOMIC_SEQ_CST);
        CHECK(svc_sendreply(transport, (xdrproc_t)xdr_u_int, &count));
        return;
    }
    if (request->rq_proc == NULLPROC || request->rq_proc > SWAP_AT_GATE) {
        probe_2(request, transport);
        return;
    }
    struct job *job = malloc(sizeof *job);
    *job = (struct job){transport, .gated = request->rq_proc == SWAP_AT_GATE};
    if (decodes == IN_DISPATCHER)
        CHECK(svc_getargs(transport, (xdrproc_t)xdr_blob, (char *)&job->arguments));
    started++;
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, work, job), 0);
    EQUAL(joins ? pthread_join(thread, NULL) : pthread_detach(thread), 0);
}

/* ---- In the test ---- */

static u_int count_of(CLIENT *client, rpcproc_t procedure)
{
    u_int count;
    EQUAL(clnt_call(client, procedure, NULL, NULL, (xdrproc_t)xdr_u_int, (char *)&count, PATIENT),
          RPC_SUCCESS);
    return count;
}

static void *swap_often(void *unused)
{
    CLIENT *client = dial();
    for (u_int i = 0; i < SCALED(200U, 12U); i++)
        swap(client, i % 2 ? SWAP_MARKED : SWAP_PLAIN, i % 12 * 997, i % 11 * 1009);
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
    return unused;
}

static void swap_from_three_clients(void)
{
    dispatcher = serve_in_threads;
    start_service(NULL);
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++)
        EQUAL(pthread_create(&threads[i], NULL, swap_often, NULL), 0);
    for (size_t i = 0; i < COUNT(threads); i++)
        EQUAL(pthread_join(threads[i], NULL), 0);
}

TEST(workers_reply)
{
    swap_from_three_clients();
}

TEST(workers_decode_and_reply)
{
    decodes = IN_WORKER;
    swap_from_three_clients();
}

TEST(workers_reply_while_the_dispatcher_waits)
{
    joins = true;
    swap_from_three_clients();
}

static struct flight flights[70];

/* Returns once `count` calls of one connection have a worker that waits at the gate. */
static CLIENT *gather_workers(u_int count)
{
    dispatcher = serve_in_threads;
    start_service(NULL);
    CLIENT *watcher = dial();
    open_client(service.address);
    flights[0].arguments = make_blob(1, 0, 0);
    launch(&flights[0], SWAP_MARKED, 0);
    land(&flights[0]);
    for (u_int i = 0; i < count; i++) {
        flights[i] = (struct flight){.arguments = make_blob(2 * i, i * 301, i * 307)};
        launch(&flights[i], SWAP_AT_GATE, 0);
    }
    UNTIL(count_of(watcher, ANSWER_LATER) == count + 1);
    return watcher;
}

TEST(workers_each_answer_their_own_call)
{
    decodes = IN_WORKER;
    CLIENT *watcher = gather_workers(32);
    clnt_destroy(watcher);
    for (size_t i = 0; i < 32; i++)
        open_gate();
    for (size_t i = 0; i < 32; i++)
        land(&flights[i]);
}

TEST_ON(ON_RECORDS | ON_NATIVE, workers_past_the_limit_get_errors_and_answer_no_other_call)
{
    CLIENT *watcher = gather_workers(COUNT(flights));
    for (size_t i = 0; i < COUNT(flights); i++)
        open_gate();
    for (size_t i = 0; i < COUNT(flights); i++) {
        UNTIL(flights[i].order);
        if (flights[i].outcome.re_status == RPC_SUCCESS)
            land(&flights[i]);
        else
            ended_with(&flights[i], RPC_CANTRECV);
    }
    UNTIL(count_of(watcher, ANSWER_NOW) >= COUNT(flights) - 64);
    clnt_destroy(watcher);
}

TEST(workers_whose_client_has_gone_get_errors)
{
    CLIENT *watcher = gather_workers(3);
    vbl_rpc_client_close(rig.client);
    for (size_t i = 0; i < 3; i++)
        ended_with(&flights[i], RPC_INTR);
    close_rig();
    /* Time for the server to hear of it, and newcomers that could be given the same memory. */
    for (int i = 0; i < 3; i++) {
        CLIENT *client = dial();
        swap(client, SWAP_PLAIN, 1, 1);
        clnt_destroy(client);
    }
    for (size_t i = 0; i < 3; i++)
        open_gate();
    while (HERE(count_of(watcher, ANSWER_NOW)) != 3)
        ;
    clnt_destroy(watcher);
}

static void send_batch(CLIENT *client, u_int from, u_int to)
{
    for (u_int i = from; i < to; i++) {
        blob call = make_blob(i, 0, 0);
        EQUAL(clnt_call(client, TALLY, (xdrproc_t)xdr_blob, (char *)&call, NULL, NULL,
                        (struct timeval){0}),
              RPC_SUCCESS);
        free_blob(&call);
    }
    EQUAL(tally_of(client), to);
}

TEST(workers_answer_their_own_call_amid_calls_that_have_no_reply)
{
    options.credits = 4;
    CLIENT *watcher = gather_workers(0);
    for (u_int i = 0; i < 40; i++) {
        if (i % 20 == 0) {
            flights[i] = (struct flight){.arguments = make_blob(2 * i, 5, 5)};
            launch(&flights[i], SWAP_AT_GATE, 0);
        }
        blob given = make_blob(i, 0, 0);
        struct vbl_rpc_call call =
            VBL_INIT(call, .procedure = TALLY, .encode = (xdrproc_t)xdr_blob, .arguments = &given);
        OK(vbl_rpc_start(rig.client, &call));
        free_blob(&given);
    }
    UNTIL(tally_of(watcher) == 40);
    open_gate();
    open_gate();
    land(&flights[0]);
    land(&flights[20]);
    clnt_destroy(watcher);
}

TEST_ON(ON_RECORDS, workers_outlast_any_number_of_other_clients)
{
    options.credits = 1024;
    CLIENT *watcher = gather_workers(2);
    open_gate();
    UNTIL(flights[0].order || flights[1].order);
    close_rig();
    for (u_int i = 0; i < 6; i++) {
        CLIENT *client = dial();
        send_batch(client, i * 2000, (i + 1) * 2000);
        clnt_destroy(client);
    }
    open_gate();
    while (HERE(count_of(watcher, ANSWER_NOW)) != 1)
        ;
    clnt_destroy(watcher);
    for (size_t i = 0; i < 2; i++) {
        free_blob(&flights[i].arguments);
        free_blob(&flights[i].results);
    }
}

static SVCXPRT *unanswered;

static void keep_and_stop(struct svc_req *request, SVCXPRT *transport)
{
    (void)request;
    unanswered = transport;
    svc_exit();
}

static void *ping_in_vain(void *unused)
{
    CLIENT *client = dial();
    EQUAL(ping(client, ANSWER_LATER), RPC_CANTRECV);
    clnt_destroy(client);
    return unused;
}

TEST(a_reply_after_the_servers_end_gets_an_error)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    SVCXPRT *listener = vbl_svc_create(listen_address(), &options);
    CHECK(listener && svc_reg(listener, PROBE, PROBE_2, keep_and_stop, NULL));
    OK(vbl_svc_info(listener, &info));
    snprintf(service.address, sizeof service.address, "%s", info.address);
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, ping_in_vain, NULL), 0);
    svc_run();
    svc_destroy(listener);
    EQUAL(pthread_join(thread, NULL), 0);
    CHECK(!svc_sendreply(unanswered, (xdrproc_t)xdr_u_int, &(u_int){42}));
    MENTIONS(vbl_last_error(), "has gone");
    EQUAL(vbl_svc_info(unanswered, &info), -EPIPE);
}

/* The child goes on as if it were the server, and then the parent answers. */
static void serve_in_a_child(struct svc_req *request, SVCXPRT *transport)
{
    pid_t child = request->rq_proc == SWAP_PLAIN ? fork() : -1;
    if (!child) {
        blob arguments = {0};
        if (svc_getargs(transport, (xdrproc_t)xdr_blob, (char *)&arguments))
            CHECK(is_intact(&arguments));
        else
            EQUAL(target.path, VBL_RDMA);
        CHECK(!svc_sendreply(transport, (xdrproc_t)xdr_blob, &arguments));
        MENTIONS(vbl_last_error(), "parent process");
        svc_destroy(transport);
        svc_exit();
        return;
    }
    int status;
    CHECK(child < 0 || (waitpid(child, &status, 0) == child && status == 0));
    probe_2(request, transport);
}

TEST(a_forked_childs_reply_fails_and_harms_nothing)
{
    dispatcher = serve_in_a_child;
    start_service(NULL);
    open_client(service.address);
    for (u_int i = 0; i < 6; i++) {
        flights[i] = (struct flight){.arguments = make_blob(2 * i, 100, 200)};
        launch(&flights[i], SWAP_PLAIN, 0);
    }
    for (size_t i = 0; i < 6; i++)
        land(&flights[i]);
    EQUAL(client_info().connections, 1);
}

TEST(a_forked_child_cannot_use_the_parents_requests_or_clients)
{
    open_pair();
    rig.holds = true;
    flights[0].arguments = make_blob(1, 5, 5);
    launch(&flights[0], SWAP_PLAIN, 0);
    UNTIL(rig.held_count);
    pid_t child = fork();
    if (!child) {
        EQUAL(release(0), -ECHILD);
        struct vbl_rpc_call call = VBL_INIT(call);
        EQUAL(vbl_rpc_start(rig.client, &call), -ECHILD);
        vbl_rpc_drop(rig.held[0].request);
        vbl_rpc_client_close(rig.client);
        vbl_rpc_server_close(rig.server);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(release(0));
    land(&flights[0]);
}
