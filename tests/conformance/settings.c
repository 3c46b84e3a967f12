/* Counters, the log, struct sizes and the environment. */
#include "rig.h"

#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>

TEST(counters_count_payload)
{
    connect_with(NULL, NULL);
    exchange(1000);
    SEND(&client, 1, 0);
    SEND(&client, 2, 200000);
    RECEIVE(&server, 1, 0);
    RECEIVE(&server, 2, 200000);
    struct vbl_counters dialler = counters_of(client.conn), listener = counters_of(server.conn);
    CHECK(dialler.messages_sent == 3 && dialler.bytes_sent == 201000);
    CHECK(dialler.messages_received == 1 && dialler.bytes_received == 1000);
    CHECK(listener.messages_received == 3 && listener.bytes_received == 201000);
    CHECK(listener.messages_sent == 1 && listener.bytes_sent == 1000);
    CHECK(dialler.doorbells >= 3 && dialler.handshake_errors == 0);
    EQUAL(dialler.queue_pairs, target.path == VBL_RDMA);
    UNTIL(totals_of(&client).queue_pairs == (target.path == VBL_RDMA));
    EQUAL(totals_of(&client).pinned_bytes > 0, target.path == VBL_RDMA);
}

TEST(counters_count_each_message_of_a_batch)
{
    enum { MESSAGES = 300, BYTES = MESSAGES * (MESSAGES - 1) / 2 };
    connect_with(NULL, NULL);
    for (size_t i = 0; i < MESSAGES; i++)
        OK(vbl_send(client.conn, bytes(i, i), i, VBL_MORE));
    for (size_t i = 0; i < MESSAGES; i++)
        RECEIVE(&server, i, i);
    struct vbl_counters dialler = counters_of(client.conn), listener = counters_of(server.conn);
    CHECK(dialler.messages_sent == MESSAGES && dialler.bytes_sent == BYTES);
    CHECK(listener.messages_received == MESSAGES && listener.bytes_received == BYTES);
}

TEST(loop_totals_include_ended_connections)
{
    connect_with(NULL, NULL);
    exchange(1000);
    hang_up();
    dial_with(NULL);
    establish();
    exchange(500);
    struct vbl_counters totals = totals_of(&server);
    CHECK(totals.messages_sent == 2 && totals.bytes_sent == 1500);
    CHECK(totals.messages_received == 2 && totals.bytes_received == 1500);
    CHECK(totals.doorbells > counters_of(server.conn).doorbells);
    EQUAL(totals.connections, 1);
}

static void count_line(void *context, enum vbl_log_level level, const char *line)
{
    CHECK(level >= VBL_LOG_ERROR && level <= VBL_LOG_DEBUG && line[0] && !strchr(line, '\n'));
    ((int *)context)[level]++;
}

TEST(log_passes_on_the_chosen_levels)
{
    static int usual[VBL_LOG_DEBUG + 1], terse[VBL_LOG_DEBUG + 1];
    start(&client, LOOP_OPTIONS(.log = count_line, .log_context = usual));
    start(&server,
          LOOP_OPTIONS(.log = count_line, .log_context = terse, .log_level = VBL_LOG_ERROR));
    connect_with(NULL, NULL);
    hang_up();
    CHECK(usual[VBL_LOG_INFO] > 0);
    EQUAL(usual[VBL_LOG_ERROR] + usual[VBL_LOG_DEBUG], 0);
    EQUAL(terse[VBL_LOG_WARNING] + terse[VBL_LOG_INFO] + terse[VBL_LOG_DEBUG], 0);
}

TEST(library_prints_nothing)
{
    int output = memfd_create("output", 0);
    CHECK(output >= 0);
    int saved = dup(2);
    dup2(output, 1);
    dup2(output, 2);
    connect_with(NULL, NULL);
    vbl_abort(server.conn);
    CLOSED(&client, -ECONNRESET);
    finish_both();
    fflush(NULL);
    dup2(saved, 2);
    EQUAL(lseek(output, 0, SEEK_END), 0);
    close(output);
}

TEST_ON(ONCE, structs_of_older_programs_are_not_overrun)
{
    struct vbl_options options;
    memset(&options, 0x7f, sizeof options);
    options.size = offsetof(struct vbl_options, paths);
    listen_with(NULL);
    start(&client, NULL);
    OK(vbl_dial(client.loop, server.address, &options, &client.conn));
    establish();

    struct vbl_conn_info info = {.size = offsetof(struct vbl_conn_info, local), .local = "kept"};
    OK(vbl_conn_info(client.conn, &info));
    EQUAL(info.path, target.path);
    SAME_TEXT(info.local, "kept");
    struct vbl_counters counters = {offsetof(struct vbl_counters, doorbells), .doorbells = 99};
    OK(vbl_conn_counters(client.conn, &counters));
    OK(vbl_loop_counters(client.loop, &counters));
    EQUAL(counters.doorbells, 99);
}

TEST_ON(ONCE, bad_environment_is_named)
{
    static const char *const of_loops[] = {"VERBLINE_PINNED_BUDGET", "VERBLINE_SPIN_US"};
    static const char *const of_dials[] = {"VERBLINE_PATHS",
                                           "VERBLINE_SOURCE",
                                           "VERBLINE_TOS",
                                           "VERBLINE_RDMA_ACK_TIMEOUT",
                                           "VERBLINE_RDMA_RETRIES",
                                           "VERBLINE_RDMA_RNR_RETRIES",
                                           "VERBLINE_RDMA_SEND_DEPTH",
                                           "VERBLINE_RDMA_RECV_DEPTH"};
    listen_with(NULL);
    for (size_t i = 0; i < COUNT(of_loops) + COUNT(of_dials); i++) {
        const char *name = i < COUNT(of_loops) ? of_loops[i] : of_dials[i - COUNT(of_loops)];
        note("%s", name);
        setenv(name, "bogus", 1);
        FAILS(i < COUNT(of_loops) ? vbl_loop_open(&client.loop, NULL)
                                  : vbl_dial(server.loop, server.address, NULL, &client.conn),
              EINVAL);
        MENTIONS(vbl_last_error(), name);
        unsetenv(name);
    }
}

TEST_ON(ON_TCP, source_address_is_used)
{
    connect_with(OPTIONS(.source = "127.0.0.2"), NULL);
    MENTIONS(info_of(server.conn).remote, "127.0.0.2:");
    setenv("VERBLINE_SOURCE", "127.0.0.3", 1);
    connect_with(OPTIONS(.source = "127.0.0.2"), NULL);
    MENTIONS(info_of(server.conn).remote, "127.0.0.3:");
}

static int sockets_with_tos(int wanted)
{
    int count = 0;
    for (int fd = 3; fd < 100; fd++) {
        int tos, listening;
        socklen_t size = sizeof tos;
        if (getsockopt(fd, IPPROTO_IP, IP_TOS, &tos, &size) == 0 &&
            getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) == 0)
            count += tos == wanted && !listening;
    }
    return count;
}

TEST_ON(ON_TCP, type_of_service_is_set_on_both_ends)
{
    connect_with(OPTIONS(.tos = 32), OPTIONS(.tos = 32));
    EQUAL(sockets_with_tos(32), 2);
    setenv("VERBLINE_TOS", "96", 1);
    connect_with(OPTIONS(.tos = 32), OPTIONS(.tos = 32));
    EQUAL(sockets_with_tos(96), 2);
}

static int64_t cpu_of_a_wait(const struct vbl_loop_options *options)
{
    start(&server, NULL);
    start(&client, options);
    connect_with(NULL, NULL);
    exchange(10);
    int64_t before = begin_cpu_count();
    EQUAL(turn(&client, 300), 0);
    int64_t used = cpu_us() - before;
    finish_both();
    return used;
}

static void check_wait_sleeps(const struct vbl_loop_options *options)
{
    AT_MOST(cpu_of_a_wait(options), 5000);
}

TEST_ON(ON_SHM, spin_time_is_settable)
{
    check_wait_sleeps(LOOP_OPTIONS(.spin_us = VBL_OFF));
    setenv("VERBLINE_SPIN_US", "0", 1);
    check_wait_sleeps(LOOP_OPTIONS(.spin_us = 250000));
}
