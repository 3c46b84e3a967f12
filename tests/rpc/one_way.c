/* Calls that do not wait for a reply. */
#include <sys/wait.h>

#include "rig.h"

static const struct timeval no_time;

static void send_tallies(CLIENT *client, u_int from, u_int to, xdrproc_t decode)
{
    for (u_int i = from; i < to; i++) {
        blob call = make_blob(i, i % 10 ? i : SCALED(200000, 20000), 0);
        EQUAL(clnt_call(client, TALLY, (xdrproc_t)xdr_blob, (char *)&call, decode, NULL,
                        (struct timeval){0}),
              decode ? RPC_TIMEDOUT : RPC_SUCCESS);
        free_blob(&call);
    }
}

TEST(calls_without_replies_all_run_in_order)
{
    u_int count = SCALED(400, 100);
    start_service(NULL);
    CLIENT *client = dial(), *watcher = dial();
    send_tallies(client, 0, count, NULL);
    EQUAL(tally_of(client), count);

    /* These leave without a later call. */
    send_tallies(client, count, count + 11, (xdrproc_t)xdr_u_int);
    while (HERE(tally_of(watcher)) != count + 11)
        ;
    send_tallies(client, count + 11, 2 * count, NULL);
    clnt_destroy(client);
    while (HERE(tally_of(watcher)) != 2 * count)
        ;
    clnt_destroy(watcher);
}

/* Takes its time, so that the calls back up. */
static void serve_slowly(struct svc_req *request, SVCXPRT *transport)
{
    usleep(2000);
    probe_2(request, transport);
}

/* Answers each call, and still counts it. */
static void serve_and_answer(struct svc_req *request, SVCXPRT *transport)
{
    serve_slowly(request, transport);
    if (request->rq_proc == TALLY)
        svcerr_noproc(transport);
}

static enum clnt_stat send_tally(CLIENT *client, u_int seed, u_int size)
{
    blob call = make_blob(seed, size, 0);
    enum clnt_stat status = clnt_call(client, TALLY, (xdrproc_t)xdr_blob, (char *)&call,
                                      (xdrproc_t)xdr_u_int, (char *)&(u_int){0}, PATIENT);
    free_blob(&call);
    return status;
}

/* More than the queues and the kernel hold. */
#define FLOOD SCALED(100U, 50U)

static CLIENT *flood(struct timeval timeout)
{
    CLIENT *client = dial();
    CHECK(clnt_control(client, CLSET_TIMEOUT, (char *)&timeout));
    for (u_int i = 0; i < FLOOD;) {
        enum clnt_stat status = send_tally(client, i, SCALED(256 * KIB, 16 * KIB));
        /* A short timeout gives up on a machine that stalls, but says that it did. */
        if (timerisset(&timeout) && status == RPC_CANTSEND)
            continue;
        EQUAL(status, RPC_TIMEDOUT);
        i++;
    }
    return client;
}

static void all_have_run(CLIENT *client)
{
    CHECK(clnt_control(client, CLSET_TIMEOUT, (char *)&PATIENT));
    EQUAL(tally_of(client), FLOOD);
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
}

TEST(one_way_calls_by_clset_timeout_all_run)
{
    dispatcher = serve_slowly;
    start_service(NULL);
    all_have_run(flood(no_time));
}

TEST_ON(ON_RECORDS | ON_NATIVE, one_way_calls_by_a_tiny_timeout_all_run)
{
    dispatcher = serve_slowly;
    start_service(NULL);
    all_have_run(flood((struct timeval){.tv_usec = 1}));
}

static void all_run_after_the_end_of(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CLIENT *watcher = dial();
    while (HERE(tally_of(watcher)) != FLOOD)
        ;
    clnt_destroy(watcher);
}

TEST(one_way_calls_outlive_the_process_that_made_them)
{
    dispatcher = serve_and_answer;
    for (int destroys = 0; destroys < 2; destroys++) {
        note("%s clnt_destroy", destroys ? "with" : "without");
        start_service(NULL);
        pid_t child = fork();
        if (!child) {
            static CLIENT *client;
            client = flood(no_time);
            if (destroys)
                clnt_destroy(client);
            exit(0);
        }
        all_run_after_the_end_of(child);
        kill_service();
    }
}

/* The kernel has them, as it would libtirpc's. */
TEST_ON(ON_RECORDS, one_way_calls_outlive_a_process_that_runs_no_exit_handler)
{
    dispatcher = serve_slowly;
    start_service(NULL);
    pid_t child = fork();
    if (!child) {
        flood(no_time);
        _exit(0);
    }
    all_run_after_the_end_of(child);
}

TEST_ON(ON_RECORDS | ON_NATIVE, one_way_calls_that_are_refused_never_run)
{
    const struct timeval brief = {.tv_usec = 1000};
    start_service(NULL);
    CLIENT *client = dial();
    EQUAL(try_swap(client, SWAP_AT_GATE, 0, 0, no_time), RPC_TIMEDOUT);
    CHECK(clnt_control(client, CLSET_TIMEOUT, (char *)&brief));
    u_int taken = 0;
    enum clnt_stat status;
    while ((status = send_tally(client, taken, 15 * MIB)) == RPC_TIMEDOUT)
        AT_MOST(++taken, 8);
    EQUAL(status, RPC_CANTSEND);
    EQUAL(error_of(client).re_errno, ETIMEDOUT);
    open_gate();
    CHECK(clnt_control(client, CLSET_TIMEOUT, (char *)&PATIENT));
    EQUAL(tally_of(client), taken);
    clnt_destroy(client);
}
