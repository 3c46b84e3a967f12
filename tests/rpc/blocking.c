/* CLIENT and SVCXPRT, as an rpcgen program uses them. */
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "rig.h"

TEST(payloads_from_nothing_to_4_mib)
{
    static const u_int sizes[] = {0, 1, 2, 3, 1023, 1024, 1025, 65535, 65537, MIB + 1, 4 * MIB};
    start_service(NULL);
    CLIENT *client = dial();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        swap(client, SWAP_MARKED, sizes[i], sizes[i]);
        swap(client, SWAP_PLAIN, sizes[i], sizes[i]);
    }
    struct vbl_rpc_info info = info_of(client);
    uint64_t large = target.bits & ON_CHUNKS ? 4 : 0;
    EQUAL(info.read_chunks, large);
    EQUAL(info.write_chunks, large);
    EQUAL(info.long_calls, large);
    EQUAL(info.long_replies, large);
    EQUAL(info.connections, 1);
    clnt_destroy(client);
}

/* The last size that fits is inline, and the next is not. */
static void sweep(CLIENT *client, u_int call_limit, u_int reply_limit)
{
    enum { HEADER = 28, ONE_SEGMENT = 20, BLOB = BLOB_HEAD + 4 };
    u_int call = call_limit - HEADER - ONE_SEGMENT - CALL_HEAD - BLOB;
    u_int reply = reply_limit - HEADER - ONE_SEGMENT - REPLY_HEAD - BLOB;
    for (int step = -64; step <= 64; step++) {
        note("%d bytes from the limit", step);
        struct vbl_rpc_info before = info_of(client);
        swap(client, SWAP_PLAIN, call + step, reply + step);
        EQUAL(info_of(client).long_calls - before.long_calls, step > 0);
        EQUAL(info_of(client).long_replies - before.long_replies, step > 0);
        swap(client, SWAP_MARKED, call + ONE_SEGMENT + step, 0);
        EQUAL(info_of(client).read_chunks + info_of(client).long_calls - before.read_chunks -
                  before.long_calls,
              2 * (step > 0));
    }
}

TEST_ON(ON_CHUNKS, each_size_around_the_inline_limit_takes_the_right_way)
{
    start_service(NULL);
    CLIENT *client = dial();
    sweep(client, 4096, 4096);
    clnt_destroy(client);
}

TEST_ON(ON_CHUNKS, the_smaller_inline_size_holds_in_each_direction)
{
    options.send_size = 16 * KIB;
    options.recv_size = KIB;
    start_service(NULL);
    options.send_size = 2 * KIB;
    options.recv_size = 8 * KIB;
    CLIENT *client = dial();
    EQUAL(info_of(client).send_size, KIB);
    EQUAL(info_of(client).recv_size, 8 * KIB);
    sweep(client, KIB, 8 * KIB);
    clnt_destroy(client);
}

TEST_ON(ON_CHUNKS, chunks_of_many_segments)
{
    options.segment_size = 1001;
    options.max_results = 100 * KIB;
    start_service(NULL);
    CLIENT *client = dial();
    for (u_int size = 5000; size < 100 * KIB; size = size * 2 + 1) {
        swap(client, SWAP_MARKED, size, size + 2);
        swap(client, SWAP_PLAIN, size, size + 2);
    }
    EQUAL(info_of(client).write_chunks, 5);
    EQUAL(info_of(client).long_replies, 5);
    clnt_destroy(client);
}

static bool_t xdr_two_blobs(XDR *xdr, blob *blobs)
{
    return xdr_blob(xdr, &blobs[0]) && xdr_blob(xdr, &blobs[1]);
}

TEST_ON(ON_CHUNKS, a_long_call_with_a_marked_item_too)
{
    start_service(NULL);
    CLIENT *client = dial();
    blob call[] = {make_blob(5, 20001, 7), make_blob(9, 10000, 0)}, got = {0};
    EQUAL(clnt_call(client, SWAP_MARKED, (xdrproc_t)xdr_two_blobs, (char *)call,
                    (xdrproc_t)xdr_blob, (char *)&got, PATIENT),
          RPC_SUCCESS);
    check_answer(&got, 5, 7);
    EQUAL(info_of(client).long_calls, 1);
    EQUAL(info_of(client).read_chunks, 1);
    xdr_free((xdrproc_t)xdr_two_blobs, call);
    clnt_destroy(client);
}

TEST(a_server_sees_credentials_and_addresses)
{
    start_service(NULL);
    CLIENT *client = dial();
    client->cl_auth = authunix_create("test", 4321, 100, 0, NULL);
    view *got = look_2(NULL, client);
    CHECK(got);
    EQUAL(got->uid, 4321);
    SAME_TEXT(got->netid, client->cl_netid);
    MENTIONS(got->netid, target.bits & ON_NATIVE ? "verbline" : target.name);
    struct vbl_conn_info about = VBL_INIT(about);
    vbl_conn_info(info_of(client).conn, &about);
    SAME_TEXT(got->local, target.bits & ON_IP ? about.remote : "unix");
    SAME_TEXT(got->remote, target.bits & ON_IP ? about.local : "unix");
    clnt_freeres(client, (xdrproc_t)xdr_view, (char *)got);
    auth_destroy(client->cl_auth);
    clnt_destroy(client);
}

static bool_t xdr_failure(XDR *xdr, ...)
{
    (void)xdr;
    return FALSE;
}

TEST(refusals_are_libtirpcs)
{
    start_service(NULL);
    CLIENT *client = dial();
    EQUAL(ping(client, 77), RPC_PROCUNAVAIL);
    EQUAL(ping(client, SWAP_PLAIN), RPC_CANTDECODEARGS);
    blob got = {0};
    EQUAL(clnt_call(client, NULLPROC, NULL, NULL, (xdrproc_t)xdr_blob, (char *)&got, PATIENT),
          RPC_CANTDECODERES);
    EQUAL(clnt_call(client, LOOK, xdr_failure, NULL, NULL, NULL, PATIENT), RPC_CANTENCODEARGS);
    CHECK(clnt_control(client, CLSET_VERS, (char *)&(rpcvers_t){5}));
    EQUAL(ping(client, NULLPROC), RPC_PROGVERSMISMATCH);
    EQUAL(error_of(client).re_vers.high, PROBE_2);
    CHECK(clnt_control(client, CLSET_PROG, (char *)&(rpcprog_t){PROBE + 1}));
    EQUAL(ping(client, NULLPROC), RPC_PROGUNAVAIL);
    MENTIONS(clnt_sperror(client, "probe"), "Program unavailable");
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
}

TEST(clnt_control_gets_and_sets)
{
    start_service(NULL);
    CLIENT *client = dial();
    uint32_t value = 1000;
    CHECK(clnt_control(client, CLSET_XID, (char *)&value));
    EQUAL(ping(client, NULLPROC), RPC_SUCCESS);
    CHECK(clnt_control(client, CLGET_XID, (char *)&value) && value == 1000);
    CHECK(clnt_control(client, CLGET_PROG, (char *)&value) && value == PROBE);
    CHECK(clnt_control(client, CLGET_VERS, (char *)&value) && value == PROBE_2);
    struct timeval time;
    CHECK(clnt_control(client, CLGET_TIMEOUT, (char *)&time) && time.tv_sec == PATIENT.tv_sec);
    CHECK(!clnt_control(client, CLSET_TIMEOUT, (char *)&(struct timeval){.tv_sec = -1}));
    CHECK(!clnt_control(client, CLSET_RETRY_TIMEOUT, (char *)&time));
    CHECK(!clnt_control(client, CLGET_XID, NULL) && clnt_control(client, CLSET_FD_CLOSE, NULL));
    struct sockaddr_in6 address;
    struct netbuf buffer;
    CHECK(clnt_control(client, CLGET_SERVER_ADDR, (char *)&address));
    CHECK(clnt_control(client, CLGET_SVC_ADDR, (char *)&buffer));
    CHECK(memcmp(buffer.buf, &address, sizeof(struct sockaddr)) == 0);
    if (target.bits & ON_IP)
        EQUAL(ntohs(address.sin6_port), strtol(strrchr(service.address, ':') + 1, NULL, 10));
    int fd = -1;
    CHECK(clnt_control(client, CLGET_FD, (char *)&fd) && fd > 2);
    EQUAL(ping(client, NULLPROC), RPC_SUCCESS);

    /* It overrules the call's own. */
    CHECK(clnt_control(client, CLSET_TIMEOUT, (char *)&(struct timeval){.tv_usec = 20000}));
    EQUAL(try_swap(client, SWAP_AT_GATE, 0, 0, PATIENT), RPC_TIMEDOUT);
    clnt_destroy(client);
}

TEST(a_late_reply_is_not_taken_for_the_next)
{
    /* A new server each time: one that sees the hang-up before the call leaves its gate open. */
    for (u_int count = 10; count <= 100000; count *= 10000) {
        start_service(NULL);
        CLIENT *client = dial();
        swap(client, SWAP_PLAIN, 1, 1);
        int64_t began = now_ms();
        EQUAL(try_swap(client, SWAP_AT_GATE, 8, count, (struct timeval){.tv_usec = 50000}),
              RPC_TIMEDOUT);
        CHECK(now_ms() - began >= 50);
        open_gate();
        swap(client, SWAP_MARKED, 8, count);
        EQUAL(info_of(client).connections, target.bits & ON_CHUNKS ? 2 : 1);
        clnt_destroy(client);
        kill_service();
    }
}

static void *swap_often(void *client)
{
    for (u_int i = 0; i < SCALED(300U, 30U); i++)
        swap(client, SWAP_MARKED, i * 37, i * 41);
    return NULL;
}

TEST(threads_share_a_handle_beside_libtirpcs_transport)
{
    start_service(NULL);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons(service.plain_port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    CLIENT *ours = dial();
    CLIENT *plain = clnttcp_create(&address, PROBE, PROBE_2, &(int){RPC_ANYSOCK}, 0, 0);
    CHECK(plain);
    EQUAL(vbl_clnt_info(plain, &(struct vbl_rpc_info){.size = sizeof(struct vbl_rpc_info)}),
          -EINVAL);
    pthread_t threads[2];
    for (size_t i = 0; i < COUNT(threads); i++)
        EQUAL(pthread_create(&threads[i], NULL, swap_often, ours), 0);
    swap_often(plain);
    for (size_t i = 0; i < COUNT(threads); i++)
        EQUAL(pthread_join(threads[i], NULL), 0);
    clnt_destroy(plain);
    clnt_destroy(ours);
}

TEST(svc_exit_ends_svc_run_though_clients_are_idle)
{
    start_service(NULL);
    CLIENT *client = dial(), *idle = dial();
    swap(idle, SWAP_PLAIN, 1, 1);
    CHECK(quit_2(NULL, client));
    await_service();
    CHECK(ping(idle, NULLPROC) != RPC_SUCCESS);
    clnt_destroy(client);
    clnt_destroy(idle);
}

TEST(no_call_is_served_on_a_destroyed_transport)
{
    start_service(NULL);
    CLIENT *client = dial();
    blob call = make_blob(0, 0, 0);
    struct timeval no_time = {0};
    EQUAL(ping(client, NULLPROC), RPC_SUCCESS);
    /* The gate holds the server until both calls are on the same connection. */
    EQUAL(try_swap(client, SWAP_AT_GATE, 0, 0, no_time), RPC_TIMEDOUT);
    EQUAL(clnt_call(client, HANG_UP, NULL, NULL, NULL, NULL, no_time), RPC_SUCCESS);
    EQUAL(clnt_call(client, TALLY, (xdrproc_t)xdr_blob, (char *)&call, (xdrproc_t)xdr_blob, NULL,
                    no_time),
          RPC_TIMEDOUT);
    EQUAL(info_of(client).connections, 1);
    open_gate();
    /* This call fails if it too has taken the old connection. */
    ping(client, NULLPROC);
    EQUAL(tally_of(client), 0);
    EQUAL(info_of(client).connections, 2);
    free_blob(&call);
    clnt_destroy(client);
}

TEST(messages_over_a_limit_fail_alone)
{
    options.max_message = 64 * KIB;
    start_service(NULL);
    options.max_message = 256 * KIB;
    CLIENT *client = dial();
    EQUAL(try_swap(client, SWAP_MARKED, 256 * KIB, 0, PATIENT), RPC_CANTSEND);
    EQUAL(error_of(client).re_errno, EMSGSIZE);
    MENTIONS(vbl_last_error(), "max_message");
    EQUAL(try_swap(client, SWAP_PLAIN, 0, 64 * KIB, PATIENT), RPC_SYSTEMERROR);
    u_int most = 64 * KIB - CALL_HEAD - BLOB_HEAD - 4;
    swap(client, SWAP_PLAIN, most, most + CALL_HEAD - REPLY_HEAD);
    EQUAL(info_of(client).connections, 1);
    EQUAL(try_swap(client, SWAP_PLAIN, most + 1, 0, PATIENT),
          target.bits & ON_NATIVE ? RPC_CANTSEND : RPC_CANTRECV);
    swap(client, SWAP_PLAIN, 1, 1);
    clnt_destroy(client);
}

TEST_ON(ON_CHUNKS, results_over_max_results_are_an_error_that_says_so)
{
    options.max_results = 10000;
    start_service(NULL);
    CLIENT *client = dial();
    EQUAL(try_swap(client, SWAP_PLAIN, 0, 20000, PATIENT), RPC_CANTRECV);
    EQUAL(error_of(client).re_errno, EMSGSIZE);
    MENTIONS(vbl_last_error(), "max_results");
    swap(client, SWAP_PLAIN, 0, 10000 - BLOB_HEAD - 4);
    EQUAL(info_of(client).transport_errors, 1);
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
}

TEST_ON(ON_CHUNKS, the_usual_locked_memory_limit_is_enough_for_4_mib)
{
    /* Root is exempt on most devices. */
    if (!in_lab)
        skip("it changes user");
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}), 0);
    EQUAL(setuid(65534), 0);
    start_service(NULL);
    CLIENT *client = dial();
    swap(client, SWAP_PLAIN, 4 * MIB, 100);
    swap(client, SWAP_PLAIN, 100, 4 * MIB);
    EQUAL(try_swap(client, SWAP_PLAIN, 9 * MIB, 0, PATIENT), RPC_CANTSEND);
    EQUAL(error_of(client).re_errno, ENOMEM);
    MENTIONS(vbl_last_error(), "ulimit -l");
    swap(client, SWAP_PLAIN, 100, 100);
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
}

TEST_ON(ON_CHUNKS, a_server_that_cannot_pin_says_so_and_goes_on)
{
    if (!in_lab)
        skip("it changes user");
    struct rlimit limit = {2 * MIB, RLIM_INFINITY};
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    EQUAL(setuid(65534), 0);
    start_service(NULL);
    limit.rlim_cur = RLIM_INFINITY;
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    CLIENT *client = dial();
    EQUAL(try_swap(client, SWAP_PLAIN, 2 * MIB, 0, PATIENT), RPC_SYSTEMERROR);
    EQUAL(try_swap(client, SWAP_MARKED, 0, 2 * MIB, PATIENT), RPC_SYSTEMERROR);

    /* There is room for one of these at a time. */
    struct flight flights[6];
    open_client(service.address);
    for (u_int i = 0; i < COUNT(flights); i++) {
        flights[i] = (struct flight){.arguments = make_blob(2 * i, 900 * KIB, 900 * KIB)};
        launch(&flights[i], SWAP_MARKED, 0);
    }
    clnt_destroy(client);
    for (size_t i = 0; i < COUNT(flights); i++)
        land(&flights[i]);
}

TEST(a_child_leaves_its_parents_connection_alone)
{
    start_service(NULL);
    CLIENT *client = dial();
    pid_t child = fork();
    if (!child) {
        EQUAL(ping(client, NULLPROC), RPC_CANTSEND);
        MENTIONS(vbl_last_error(), "after the fork");
        clnt_destroy(client);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    swap(client, SWAP_PLAIN, 5, 5);
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
}

static void dial_and_hang_up(void)
{
    CLIENT *client = dial();
    clnt_destroy(client);
}

static void keep_line(void *context, enum vbl_log_level level, const char *line)
{
    *(enum vbl_log_level *)context = level;
    snprintf(rig.log, sizeof rig.log, "%s", line);
}

TEST_ON(ON_NATIVE_TCP, a_handle_logs_at_the_level_given)
{
    start_service(NULL);
    enum vbl_log_level level = 0;
    options.log = keep_line;
    options.log_context = &level;
    options.log_level = VBL_LOG_WARNING;
    dial_and_hang_up();
    EQUAL(level, 0);
    options.log_level = 0;
    dial_and_hang_up();
    EQUAL(level, VBL_LOG_INFO);
}

TEST_ON(ON_RECORDS, a_transport_made_before_a_fork_says_so_in_the_child)
{
    enum vbl_log_level level = 0;
    options.log = keep_line;
    options.log_context = &level;
    SVCXPRT *transport = vbl_svc_create(listen_address(), &options);
    CHECK(transport);
    pid_t child = fork();
    if (!child) {
        svc_getreq_common(transport->xp_fd);
        EQUAL(level, VBL_LOG_ERROR);
        MENTIONS(rig.log, "after the fork");
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    svc_destroy(transport);
}

TEST_ON(ON_RECORDS, bindings_of_a_later_header_are_read)
{
    struct {
        struct vbl_rpc_binding known;
        size_t unknown;
    } later[2] = {{.known.size = sizeof *later}, {.known.size = sizeof *later}};
    start_service(NULL);
    options.bindings = &later->known;
    options.binding_count = COUNT(later);
    dial_and_hang_up();
    later[1].unknown = 1;
    CHECK(!vbl_clnt_create(service.address, PROBE, PROBE_2, &options));
    MENTIONS(vbl_last_error(), "bindings[1]: an option is set that this library is too old");
}

TEST(nobody_listening_sets_rpc_createerr)
{
    if (!strcmp(host, "127.0.0.1"))
        host = "127.74.72.1"; /* where no other suite takes the port */
    start_service(NULL);
    kill_service();
    CHECK(!vbl_clnt_create(service.address, PROBE, PROBE_2, &options));
    EQUAL(rpc_createerr.cf_stat, RPC_SYSTEMERROR);
    EQUAL(rpc_createerr.cf_error.re_errno, ECONNREFUSED);
    MENTIONS(clnt_spcreateerror("probe"), "refused");
}

static void refuses(const char *address, struct vbl_rpc_options given, const char *words)
{
    CHECK(!vbl_svc_create(address, &given) && errno == EINVAL);
    MENTIONS(vbl_last_error(), words);
    CHECK(!vbl_clnt_create(address, PROBE, PROBE_2, &given));
    MENTIONS(vbl_last_error(), words);
}

TEST_ON(ON_RECORDS, bad_addresses_and_options_are_named)
{
    struct vbl_rpc_options o;
    start_service(NULL);
    const char *good = service.address;
    refuses(NULL, options, "no port");
    refuses("tcp://127.0.0.1", options, "'tcp://127.0.0.1': it has no port");
    refuses("rdma-oob+raw://127.0.0.1:0", options, "no standard wire");
    refuses(good, (struct vbl_rpc_options){0}, "VBL_INIT");
    refuses(good, (struct vbl_rpc_options)VBL_INIT(o, .credits = 1025), "credits");
    refuses(good, (struct vbl_rpc_options)VBL_INIT(o, .send_size = 1500), "multiples of 1024");
    refuses(good, (struct vbl_rpc_options)VBL_INIT(o, .recv_size = 512), "recv_size");
    refuses(good, (struct vbl_rpc_options)VBL_INIT(o, .binding_count = 1), "bindings");
    struct vbl_rpc_binding unsized[] = {*options.bindings, {0}};
    refuses(good, (struct vbl_rpc_options)VBL_INIT(o, .bindings = unsized, .binding_count = 2),
            "bindings[1]");
    connection.backlog = -5;
    refuses(good, options, "backlog");
    connection.backlog = 0;
    connection.key_file = "key";
    refuses(good, options, "no keys");
}

TEST_ON(ON_RECORDS, a_scheme_may_be_typed_loosely)
{
    char address[VBL_ADDRESS_MAX + 8];
    start_service(" TCP://127.0.0.1:0/ ");
    snprintf(address, sizeof address, "\tTcp%s\r\n", service.address + strlen("tcp"));
    CLIENT *client = vbl_clnt_create(address, PROBE, PROBE_2, NULL);
    CHECK(client);
    SAME_TEXT(client->cl_netid, "tcp");
    swap(client, SWAP_PLAIN, 5, 5);
    clnt_destroy(client);
}
