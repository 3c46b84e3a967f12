/* The exchange of records on rdma-oob+raw://, with a peer that is not verbline. */
#include "oob_foreign.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

static uint32_t foreign_qpn;

static bool accept_requests(struct end *end, struct vbl_event *event)
{
    if (event->type == VBL_REQUEST)
        OK(vbl_accept(end->conn = event->conn, NULL, 0));
    return event->type == VBL_REQUEST;
}

static void listen_for_foreigner(const struct vbl_options *options)
{
    go_raw();
    foreign_qpn = foreign_open();
    listen_with(options);
    server.handler = accept_requests;
}

/* Returns the foreigner's socket, once it has read the first record. */
static int dial_foreigner(const struct vbl_options *options, uint32_t *qpn)
{
    int port, listener = plain_listen(&port);
    go_raw();
    if (!foreign_qpn)
        foreign_qpn = foreign_open();
    dial_to(address_of(host, port), options);
    int fd = plain_accept(listener);
    close(listener);
    *qpn = foreign_read_record(fd, 0);
    return fd;
}

/* Each piece is read before the next is sent. */
static void send_record(int fd, struct record record, size_t piece)
{
    EQUAL(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
    for (size_t at = 0; at < RECORD_SIZE; at += piece) {
        if (at)
            run_for(10);
        plain_send(fd, record.text + at, piece < RECORD_SIZE - at ? piece : RECORD_SIZE - at);
    }
}

static void send_two(int fd, struct record first, struct record second)
{
    plain_send(fd, (struct record[]){first, second}, 2 * sizeof first);
}

static int foreigner_dials(size_t piece)
{
    int fd = plain_dial(listener_info().port);
    send_record(fd, foreign_record(0), piece);
    send_record(fd, foreign_record(foreign_read_record(fd, foreign_qpn)), piece);
    EXPECT(&server, VBL_CONNECTED);
    return fd;
}

/* Ceph takes anything more on the socket for a fault. */
static void talk(struct end *end, int fd)
{
    static const size_t sizes[] = {26, 0, 128 * KIB, 1025};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        OK(vbl_send(end->conn, bytes(i, sizes[i]), sizes[i], VBL_MORE));
        foreign_send(i + 10, sizes[i]);
    }
    for (size_t i = 0; i < COUNT(sizes); i++) {
        foreign_receive(i, sizes[i]);
        RECEIVE(end, i + 10, sizes[i]);
    }
    QUIET(end);
    CHECK(!readable(fd, 0));
    SAME_TEXT(info_of(end->conn).qp_state, "RTS");
    MENTIONS(info_of(end->conn).remote_record, text(":%08x:%08x:", foreign_qpn, FOREIGN_PSN));
}

TEST_ON(ON_RAW_OOB, oob_listener_takes_whole_records)
{
    listen_for_foreigner(NULL);
    talk(&server, foreigner_dials(RECORD_SIZE));
}

TEST_ON(ON_RAW_OOB, oob_listener_takes_split_records)
{
    listen_for_foreigner(OPTIONS(.timeout_ms = 60000));
    talk(&server, foreigner_dials(1));
}

TEST_ON(ON_RAW_OOB, oob_listener_takes_doubled_records)
{
    listen_for_foreigner(NULL);
    int fd = plain_dial(listener_info().port);
    send_two(fd, foreign_record(0), foreign_record(0));
    struct record last = foreign_record(foreign_read_record(fd, foreign_qpn));
    send_two(fd, last, last);
    EXPECT(&server, VBL_CONNECTED);
    talk(&server, fd);
}

TEST_ON(ON_RAW_OOB, oob_data_may_overtake_the_last_record)
{
    listen_for_foreigner(OPTIONS(.timeout_ms = 60000));
    int fd = plain_dial(listener_info().port);
    send_record(fd, foreign_record(0), RECORD_SIZE);
    uint32_t qpn = foreign_read_record(fd, foreign_qpn);
    foreign_send(1, 5000);
    foreign_send(2, 10);
    run_for(300);
    send_record(fd, foreign_record(qpn), RECORD_SIZE);
    EXPECT(&server, VBL_CONNECTED);
    RECEIVE(&server, 1, 5000);
    RECEIVE(&server, 2, 10);
    talk(&server, fd);
}

/* The foreigner's queue pair would drop what came before it had read the answer. */
TEST_ON(ON_RAW_OOB, oob_listener_sends_nothing_before_the_last_record)
{
    listen_for_foreigner(OPTIONS(.timeout_ms = 60000));
    int fd = plain_dial(listener_info().port);
    send_record(fd, foreign_record(0), RECORD_SIZE);
    uint32_t qpn = foreign_read_record(fd, foreign_qpn);
    SEND(&server, 1, 100);
    EXPECT(&server, VBL_CONNECTED);
    QUIET(&server);
    EQUAL(counters_of(server.conn).doorbells, 0);
    send_record(fd, foreign_record(qpn), RECORD_SIZE);
    foreign_receive(1, 100);
}

TEST_ON(ON_RAW_OOB, oob_dialler_takes_a_split_record)
{
    uint32_t qpn;
    int fd = dial_foreigner(OPTIONS(.timeout_ms = 60000), &qpn);
    UNTIL(strcmp(info_of(client.conn).qp_state, "INIT") == 0);
    SAME_TEXT(info_of(client.conn).remote_record, "");
    send_record(fd, foreign_record(qpn), 7);
    EQUAL(foreign_read_record(fd, foreign_qpn), qpn);
    EXPECT(&client, VBL_CONNECTED);
    talk(&client, fd);
}

TEST_ON(ON_RAW_OOB, oob_dialler_takes_a_doubled_record)
{
    uint32_t qpn;
    int fd = dial_foreigner(NULL, &qpn);
    send_two(fd, foreign_record(qpn), foreign_record(qpn));
    EQUAL(foreign_read_record(fd, foreign_qpn), qpn);
    EXPECT(&client, VBL_CONNECTED);
    talk(&client, fd);
}

TEST_ON(ON_RAW_OOB, oob_late_answer_times_the_dial_out)
{
    uint32_t qpn;
    foreign_qpn = foreign_open();
    connect_raw(NULL, NULL); /* so that opening the device is not on the clock */
    int fd = dial_foreigner(OPTIONS(.timeout_ms = hurry(3000)), &qpn);
    end_hurry();
    struct record answer = foreign_record(qpn);
    plain_send(fd, answer.text, RECORD_SIZE - 1);
    CLOSED(&client, -ETIMEDOUT);
    plain_send(fd, "", 1);
    UNTIL(hung_up(fd));
    QUIET(&client);
    UNTIL(totals_of(&client).queue_pairs == 1);
}

static bool accept_and_close(struct end *end, struct vbl_event *event)
{
    CHECK(event->type != VBL_MESSAGE && (event->type != VBL_CLOSED || event->status < 0));
    return echo(end, event);
}

static void expect_dropped(int fd)
{
    server.handler = accept_and_close;
    UNTIL(hung_up(fd));
    close(fd);
    UNTIL(totals_of(&server).queue_pairs == 0);
}

TEST_ON(ON_RAW_OOB, oob_late_records_are_not_waited_for)
{
    listen_for_foreigner(OPTIONS(.timeout_ms = 500));
    struct record first = foreign_record(0);
    static const size_t sizes[] = {0, RECORD_SIZE - 1, RECORD_SIZE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        int fd = plain_dial(listener_info().port);
        plain_send(fd, first.text, sizes[i]);
        expect_dropped(fd);
    }
}

static const struct {
    size_t at;
    const char *text;
} faults[] = {{0, "GET / HTTP/1.1\r\n"},
              {4, "0"},
              {5, "01"},
              {5, "00000000"},
              {6, " "},
              {14, "-"},
              {14, "0x"},
              {23, "00fffffe"},
              {31, ";"},
              {63, "g"},
              {64, "0"}};

static struct record spoilt(struct record record, size_t fault)
{
    note("\"%.8s\" at %zu", faults[fault].text, faults[fault].at);
    memcpy(record.text + faults[fault].at, faults[fault].text, strlen(faults[fault].text));
    return record;
}

TEST_ON(ON_RAW_OOB, oob_listener_drops_malformed_records)
{
    listen_for_foreigner(OPTIONS(.timeout_ms = 600000));
    for (size_t i = 0; i < COUNT(faults); i++) {
        int fd = plain_dial(listener_info().port);
        send_record(fd, spoilt(foreign_record(0), i), RECORD_SIZE);
        expect_dropped(fd);
    }
    for (size_t i = 0; i < COUNT(faults); i++) {
        int fd = plain_dial(listener_info().port);
        send_record(fd, foreign_record(0), RECORD_SIZE);
        send_record(fd, spoilt(foreign_record(foreign_read_record(fd, foreign_qpn)), i),
                    RECORD_SIZE);
        expect_dropped(fd);
    }
    QUIET(&server);
    server.handler = NULL;
    dial_with(NULL);
    establish();
    exchange(100);
}

TEST_ON(ON_RAW_OOB, oob_dialler_refuses_malformed_records)
{
    for (size_t i = 0; i < COUNT(faults); i++) {
        uint32_t qpn;
        int fd = dial_foreigner(OPTIONS(.timeout_ms = 600000), &qpn);
        send_record(fd, spoilt(foreign_record(qpn), i), RECORD_SIZE);
        CLOSED(&client, -EPROTO);
        UNTIL(hung_up(fd));
    }
    UNTIL(totals_of(&client).queue_pairs == 0);
}

TEST_ON(ON_RAW_OOB, oob_new_record_ends_a_connection)
{
    listen_for_foreigner(NULL);
    int fd = foreigner_dials(RECORD_SIZE);
    send_record(fd, foreign_record(0xfffffe), RECORD_SIZE);
    CLOSED(&server, -EPROTO);
    UNTIL(hung_up(fd));
}

TEST_ON(ON_RAW_OOB, oob_stream_ends_with_an_empty_send_and_then_the_socket)
{
    char buffer[100];
    listen_for_foreigner(OPTIONS(.stream = true));
    int fd = foreigner_dials(RECORD_SIZE);
    EQUAL(vbl_write(server.conn, bytes(1, 300), 300, 0), 300);
    OK(vbl_shutdown(server.conn));
    foreign_receive(1, 300);
    foreign_receive(0, 0);
    QUIET(&server);
    CHECK(!readable(fd, 0));

    foreign_send(2, 26);
    foreign_send(0, 0);
    EXPECT(&server, VBL_READABLE);
    EQUAL(vbl_read(server.conn, buffer, sizeof buffer), 26);
    CHECK(memcmp(buffer, bytes(2, 26), 26) == 0);
    UNTIL(vbl_read(server.conn, buffer, sizeof buffer) == 0);
    vbl_close(server.conn);
    UNTIL(hung_up(fd));
}
