/* A blocking client between its calls, and the connections that it makes. */
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

#include "rig.h"

TEST(the_call_after_a_lost_connection_dials_again)
{
    start_service(NULL);
    CLIENT *client = dial();
    CHECK(clnt_control(client, CLSET_TIMEOUT, (char *)&PATIENT));
    EQUAL(ping(client, HANG_UP), RPC_CANTRECV);
    EQUAL(error_of(client).re_errno, ECONNRESET);
    swap(client, SWAP_PLAIN, 5, 5);
    EQUAL(info_of(client).connections, 2);
    clnt_destroy(client);
}

static void stop_service(void)
{
    CLIENT *other = dial();
    CHECK(quit_2(NULL, other));
    clnt_destroy(other);
    await_service();
}

TEST(idle_the_first_call_after_the_servers_close_works)
{
    CLIENT *client = dial_own_port();
    stop_service();
    start_service_again(client);
    vbl_fail(-EIO, "an earlier failure");
    EQUAL(ping(client, NULLPROC), RPC_SUCCESS);
    SAME_TEXT(vbl_last_error(), "an earlier failure");
    EQUAL(info_of(client).connections, 2);
    clnt_destroy(client);
}

TEST(idle_the_first_call_after_the_servers_death_works)
{
    CLIENT *client = dial_own_port();
    kill_service();
    start_service_again(client);
    swap(client, SWAP_PLAIN, 5, 5);
    EQUAL(info_of(client).connections, 2);
    clnt_destroy(client);
}

static enum clnt_stat tally_one_way(CLIENT *client, xdrproc_t decode)
{
    blob call = make_blob(0, 0, 0);
    enum clnt_stat status = clnt_call(client, TALLY, (xdrproc_t)xdr_blob, (char *)&call, decode,
                                      NULL, (struct timeval){0});
    free_blob(&call);
    return status;
}

TEST(idle_one_way_calls_go_on_after_the_servers_close)
{
    CLIENT *client = dial_own_port(), *watcher = dial();
    EQUAL(tally_one_way(client, (xdrproc_t)xdr_u_int), RPC_TIMEDOUT);
    while (!tally_of(watcher))
        ;
    clnt_destroy(watcher);
    stop_service();
    start_service_again(client);
    EQUAL(tally_one_way(client, (xdrproc_t)xdr_u_int), RPC_TIMEDOUT);
    EQUAL(tally_of(client), 1);
    clnt_destroy(client);
}

/* Its success would say that the batch before it has run. */
TEST(idle_the_call_that_ends_a_lost_batch_fails)
{
    CLIENT *client = dial_own_port();
    kill(service.pid, SIGSTOP);
    EQUAL(waitpid(service.pid, NULL, WUNTRACED), service.pid);
    EQUAL(tally_one_way(client, NULL), RPC_SUCCESS);
    kill_service();
    start_service_again(client);
    CHECK(ping(client, NULLPROC) != RPC_SUCCESS);
    EQUAL(tally_of(client), 0);
    clnt_destroy(client);
}

TEST_ON(ON_NATIVE, idle_a_client_has_acknowledged_its_last_reply)
{
    connection.linger_ms = 600000;
    start_service(NULL);
    CLIENT *client = dial();
    swap(client, SWAP_PLAIN, 5, 5);
    stop_service();
    clnt_destroy(client);
}

static uint64_t epoch_of(CLIENT *client)
{
    struct vbl_conn_info about = VBL_INIT(about);
    vbl_conn_info(info_of(client).conn, &about);
    return about.epoch;
}

TEST_ON(ON_NATIVE_TCP, idle_across_a_reset_the_helper_resumes)
{
    start_service(NULL);
    CLIENT *client = dial();
    swap(client, SWAP_PLAIN, 5, 5);
    cut();
    for (int ms = 0; ms < 20000 && epoch_of(client) < 2; ms += 20)
        usleep(20000);
    EQUAL(epoch_of(client), 2);
    swap(client, SWAP_PLAIN, 5, 5);
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
}

TEST_ON(ON_NATIVE_TCP, idle_across_a_reset_with_no_helper_the_next_call_resumes)
{
    connection.no_helper = true;
    start_service(NULL);
    CLIENT *client = dial();
    swap(client, SWAP_PLAIN, 5, 5);
    cut();
    usleep(2500000);
    EQUAL(epoch_of(client), 1);
    swap(client, SWAP_PLAIN, 5, 5);
    EQUAL(epoch_of(client), 2);
    EQUAL(info_of(client).connections, 1);
    clnt_destroy(client);
}

TEST_ON(ON_NATIVE_TCP, idle_past_the_resume_window_the_call_takes_a_new_connection)
{
    connection.resume_ms = 100;
    connection.no_helper = true;
    start_service(NULL);
    CLIENT *client = dial();
    swap(client, SWAP_PLAIN, 5, 5);
    cut();
    usleep(400000);
    swap(client, SWAP_PLAIN, 5, 5);
    clnt_destroy(client);
}

/* ---- Reserved ports ---- */

static long port_seen_by_the_server(void)
{
    CLIENT *client = dial();
    view *got = look_2(NULL, client);
    CHECK(got);
    long port = strtol(strrchr(got->remote, ':') + 1, NULL, 10);
    clnt_freeres(client, (xdrproc_t)xdr_view, (char *)got);
    clnt_destroy(client);
    return port;
}

/* Returns the socket, or -1. */
static int take_port(uint16_t port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (!bind(fd, (struct sockaddr *)&address, sizeof address))
        return fd;
    close(fd);
    return -1;
}

/* One with loopback alone, where the reserved ports are all free, and are root's. */
static void enter_own_network(void)
{
    if (geteuid() || unshare(CLONE_NEWNET))
        skip("it needs root and a network namespace");
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    EQUAL(ioctl(fd, SIOCSIFFLAGS, &loopback), 0);
    close(fd);
}

TEST_ON(ON_RECORDS | ON_CHUNKS, root_dials_from_a_reserved_port_and_others_from_any)
{
    if (target.bits & ON_RECORDS)
        enter_own_network();
    else if (!in_lab)
        skip("it changes user");
    start_service(NULL);
    AT_MOST(port_seen_by_the_server(), 1023);
    EQUAL(seteuid(65534), 0);
    CHECK(port_seen_by_the_server() > 1023);
    connection.privileged_port = true;
    CHECK(!vbl_clnt_create(service.address, PROBE, PROBE_2, &options));
    MENTIONS(vbl_last_error(), "CAP_NET_BIND_SERVICE");
    EQUAL(seteuid(0), 0);
}

TEST_ON(ON_RECORDS, root_leaves_the_ports_of_known_services_alone)
{
    enter_own_network();
    start_service(NULL);
    for (uint16_t port = 994; port < 1024; port++)
        CHECK(port == 995 || take_port(port) >= 0);
    EQUAL(port_seen_by_the_server(), 992);
}

TEST_ON(ON_RECORDS, root_dials_from_any_port_when_the_reserved_ones_are_taken)
{
    enter_own_network();
    start_service(NULL);
    for (uint16_t port = 600; port < 1024; port++)
        CHECK(take_port(port) >= 0);
    CHECK(port_seen_by_the_server() > 1023);
}

/* ---- The last error ---- */

TEST(calls_that_succeed_leave_the_last_error_alone)
{
    struct flight flights[6];
    options.max_connections = 1;
    open_pair();
    vbl_fail(-EIO, "an earlier failure");
    /* These find the queue full, and so do their replies. */
    for (u_int i = 0; i < COUNT(flights); i++) {
        u_int size = SCALED(3 * MIB, 9000);
        flights[i] = (struct flight){.arguments = make_blob(2 * i, size, size)};
        launch(&flights[i], SWAP_MARKED, 0);
    }
    SAME_TEXT(vbl_last_error(), "an earlier failure");
    for (size_t i = 0; i < COUNT(flights); i++)
        land(&flights[i]);
    SAME_TEXT(vbl_last_error(), "an earlier failure");
    open_client(server_info().address);
    UNTIL(client_info().status);
    SAME_TEXT(vbl_last_error(), "an earlier failure");
}

TEST(a_clients_whole_life_brings_no_older_error_back)
{
    start_service(NULL);
    vbl_fail(-EIO, "an older failure");
    vbl_keyring *none;
    EQUAL(vbl_keyring_open(&none, NULL), -EINVAL);
    CLIENT *client = dial();
    swap(client, SWAP_MARKED, 9000, 9000);
    EQUAL(tally_one_way(client, NULL), RPC_SUCCESS);
    clnt_destroy(client);
    MENTIONS(vbl_last_error(), "a keyring takes");
}
