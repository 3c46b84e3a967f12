/* Record marking, against a peer that the tests speak for. */
#include "rig.h"

#define LAST 0x80000000U

static void put_record(struct words *to, const struct words *message)
{
    PUT(to, LAST | (uint32_t)message->size);
    put_bytes(to, message->bytes, message->size);
}

static void send_record(const struct words *message)
{
    struct words record = {0};
    put_record(&record, message);
    raw_send(&record);
}

#define GETS(...)                                                                                  \
    do {                                                                                           \
        struct words wanted = {0};                                                                 \
        PUT(&wanted, __VA_ARGS__);                                                                 \
        UNTIL(raw.size >= 4 + wanted.size);                                                        \
        EQUAL(raw_word(0), LAST | wanted.size);                                                    \
        CHECK(memcmp(raw.bytes + 4, wanted.bytes, wanted.size) == 0);                              \
        raw.size = 0;                                                                              \
    } while (0)

TEST_ON(ON_RECORDS, fragments_of_any_size_make_one_call)
{
    open_server();
    raw_dial(NULL, 0);
    struct words call = {0};
    blob arguments = make_blob(3, 21, 0);
    put_call_head(&call, 7, SWAP_PLAIN);
    put_blob(&call, &arguments);
    for (size_t step = 1; step <= call.size; step += 7) {
        struct words stream = {0};
        for (size_t at = 0; at < call.size; at += step) {
            uint32_t size = (uint32_t)(call.size - at < step ? call.size - at : step);
            PUT(&stream, 0, size);
            put_bytes(&stream, call.bytes + at, size);
        }
        PUT(&stream, LAST);
        for (size_t at = 0; at < stream.size; at++) {
            OK(vbl_send(raw.conn, stream.bytes + at, 1, 0));
            turn(0);
        }
        GETS(7, REPLY, MSG_ACCEPTED, AUTH_NONE, 0, SUCCESS, 4, 0, 0, ~4U);
    }
}

TEST_ON(ON_RECORDS, bad_calls_get_the_rfcs_errors)
{
    open_server();
    raw_dial(NULL, 0);
    struct words call = {0};
    send_record(&call);
    PUT(&call, 1, REPLY, 0, 0, 0, 0);
    send_record(&call);
    call.size = 0;
    PUT(&call, 2, CALL, 3, PROBE, PROBE_2, 0, 0, 0, 0, 0);
    send_record(&call);
    GETS(2, REPLY, MSG_DENIED, RPC_MISMATCH, 2, 2);
    static const uint32_t credentials[][3] = {
        {AUTH_SYS, 401, AUTH_BADCRED}, {AUTH_SYS, 0, AUTH_BADCRED}, {99, 0, AUTH_REJECTEDCRED}};
    for (size_t i = 0; i < COUNT(credentials); i++) {
        call.size = 0;
        PUT(&call, 3, CALL, 2, PROBE, PROBE_2, 0, credentials[i][0], credentials[i][1], 0, 0);
        send_record(&call);
        GETS(3, REPLY, MSG_DENIED, AUTH_ERROR, credentials[i][2]);
    }
    EQUAL(rig.served, 0);
}

TEST_ON(ON_RECORDS, a_record_over_the_limit_ends_only_its_connection)
{
    open_pair();
    raw_dial(NULL, 0);
    struct words stream = {0};
    put_bytes(&stream, "GET / HTTP/1.1\r\n", 16);
    raw_send(&stream);
    UNTIL(raw.closed);
    MENTIONS(rig.log, "max_message");
    struct flight flight = {.arguments = make_blob(1, 1, 1)};
    launch(&flight, SWAP_PLAIN, 0);
    land(&flight);
}

TEST_ON(ON_RECORDS, a_client_that_half_closes_gets_its_reply)
{
    open_server();
    raw_dial(NULL, 0);
    rig.holds = true;
    struct words call = {0};
    blob arguments = make_blob(3, 0, 0);
    put_call_head(&call, 7, SWAP_PLAIN);
    put_blob(&call, &arguments);
    send_record(&call);
    OK(vbl_shutdown(raw.conn));
    UNTIL(rig.held_count);
    settle();
    OK(release(0));
    GETS(7, REPLY, MSG_ACCEPTED, AUTH_NONE, 0, SUCCESS, 4, 0, 0, ~4U);
    UNTIL(raw.closed);
}

TEST_ON(ON_RECORDS, a_client_that_does_not_read_is_held_back)
{
    enum { CALLS = 100, SIZE = 1 << 20 };
    open_server();
    raw_dial(NULL, 0);
    OK(vbl_pause(raw.conn, NULL));
    for (u_int i = 0; i < CALLS; i++) {
        struct words call = {0};
        blob arguments = make_blob(i, 0, SIZE);
        put_call_head(&call, i, SWAP_PLAIN);
        put_blob(&call, &arguments);
        send_record(&call);
    }
    UNTIL(rig.served);
    settle();
    AT_MOST(rig.served, CALLS / 2);
    vbl_unpause(raw.conn);
    UNTIL(raw.total == (size_t)CALLS * (4 + REPLY_HEAD + BLOB_HEAD + SIZE + 4));
}

TEST_ON(ON_RECORDS, a_client_passes_over_what_answers_no_call)
{
    open_client(raw_listen(NULL, 0));
    struct flight flight = {.arguments = make_blob(1, 0, 0)};
    launch(&flight, SWAP_PLAIN, 0);
    UNTIL(raw.size >= 8);
    uint32_t xid = raw_word(1);
    struct words stream = {0};
    PUT(&stream, LAST, LAST | 8, xid + 1, REPLY, LAST | 8, xid, CALL);
    PUT(&stream, 8, xid, REPLY, LAST | 32, MSG_ACCEPTED, AUTH_NONE, 0, SUCCESS, 2, 0, 0, ~2U);
    raw_send(&stream);
    land(&flight);
}
