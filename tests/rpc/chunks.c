/* RPC-over-RDMA on the wire, against a peer that the tests speak for. */
#include <sys/mman.h>

#include "rig.h"

enum { MSG, NOMSG, MSGP, DONE, ERROR };
enum { ERR_VERS = 1, ERR_CHUNK };
enum { XID = 77, CREDITS = 32, CANARY = 0x5a };

static const unsigned char greeting[] = {0xf6, 0xab, 0x0e, 0x18, 1, 0, 3, 3};

/* The raw peer's memory. */
static char *arena;
static vbl_region *region;
static uint32_t key;

#define ARENA (256 * KIB)
#define SEGMENT(at, length)                                                                        \
    key, (uint32_t)(length), (uint32_t)((uint64_t)(uintptr_t)(arena + (at)) >> 32),                \
        (uint32_t)(uintptr_t)(arena + (at))

static void open_arena(void)
{
    static char bytes[ARENA];
    arena = memset(bytes, CANARY, ARENA);
    OK(vbl_region_open(rig.loop, arena, ARENA, VBL_REMOTE_READ | VBL_REMOTE_WRITE | VBL_LOCAL_WRITE,
                       &region));
    OK(vbl_region_key(raw.conn, region, &key));
}

static bool is_canary(const char *bytes, size_t size)
{
    while (size && bytes[size - 1] == CANARY)
        size--;
    return !size;
}

static void exchange(struct words *message)
{
    size_t before = raw.messages;
    raw_send(message);
    message->size = 0;
    UNTIL(raw.messages > before || raw.closed);
    CHECK(!raw.closed);
}

#define GOT(...)                                                                                   \
    do {                                                                                           \
        struct words wanted = {0};                                                                 \
        PUT(&wanted, __VA_ARGS__);                                                                 \
        EQUAL(raw.size, wanted.size);                                                              \
        CHECK(memcmp(raw.bytes, wanted.bytes, wanted.size) == 0);                                  \
    } while (0)
#define ACCEPTED XID, REPLY, MSG_ACCEPTED, AUTH_NONE, 0, SUCCESS

/* ---- Our server ---- */

static void meet_server(void)
{
    open_server();
    raw_dial(greeting, sizeof greeting);
    CHECK(raw.size >= sizeof greeting && memcmp(raw.bytes, greeting, sizeof greeting) == 0);
    open_arena();
}

static void null_call_works(uint32_t credits)
{
    struct words message = {0};
    PUT(&message, XID, 1, credits, MSG, 0, 0, 0);
    put_call_head(&message, XID, NULLPROC);
    exchange(&message);
    GOT(XID, 1, CREDITS, MSG, 0, 0, 0, ACCEPTED);
}

static void is_refused(struct words *message, uint32_t xid)
{
    put_call_head(message, xid, NULLPROC);
    exchange(message);
    GOT(XID, 1, CREDITS, ERROR, ERR_CHUNK);
}

#define REFUSED(...) (PUT(&message, XID, 1, 1, __VA_ARGS__), HERE(is_refused(&message, XID)))

TEST_ON(ON_CHUNKS, a_server_grants_its_credits_whatever_is_asked)
{
    meet_server();
    null_call_works(0);
    null_call_works(UINT32_MAX);
}

TEST_ON(ON_CHUNKS, bad_headers_get_the_rfcs_errors_and_the_server_goes_on)
{
    meet_server();
    struct words message = {0};
    PUT(&message, XID, 2, 1, MSG, 0, 0, 0);
    exchange(&message);
    GOT(XID, 2, CREDITS, ERROR, ERR_VERS, 1, 1);

    REFUSED(MSGP, 0, 0, 0);
    REFUSED(9, 0, 0, 0);
    REFUSED(MSG, 2, 0, 0);
    REFUSED(NOMSG, 0, 0, 0);
    REFUSED(MSG, 1, 0, SEGMENT(0, 40), 0, 0, 0);
    REFUSED(MSG, 1, 38, SEGMENT(0, 8), 0, 0, 0);
    REFUSED(MSG, 1, 44, SEGMENT(0, 8), 0, 0, 0);
    REFUSED(MSG, 1, 20, SEGMENT(0, 8), 1, 24, SEGMENT(8, 8), 0, 0, 0);
    REFUSED(MSG, 1, 40, key, 16, UINT32_MAX, UINT32_MAX, 0, 0, 0);
    REFUSED(MSG, 1, 40, SEGMENT(0, UINT32_MAX), 1, 40, SEGMENT(0, 2), 0, 0, 0);
    MENTIONS(rig.log, "max_message");
    REFUSED(MSG, 0, 1, UINT32_MAX, SEGMENT(0, 8), 0, 0);
    REFUSED(MSG, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 0, 0);
    PUT(&message, XID, 1, 1, MSG, 0, 0, 1, 129);
    for (int i = 0; i < 129; i++)
        PUT(&message, SEGMENT(0, 8));
    is_refused(&message, XID);
    PUT(&message, XID, 1, 1, MSG, 0, 0, 0);
    is_refused(&message, XID + 1);

    /* These get no answer. */
    size_t before = raw.messages;
    PUT(&message, XID, 1, 1, MSG, 0, 0);
    raw_send(&message);
    for (uint32_t type = DONE; type <= ERROR; type++) {
        message.size = 0;
        PUT(&message, XID, 1, 1, type, ERR_CHUNK, 0, 0);
        raw_send(&message);
    }
    null_call_works(1);
    EQUAL(raw.messages, before + 1);
    EQUAL(rig.served, 1);
    EQUAL(server_info().transport_errors, 15);
}

TEST_ON(ON_CHUNKS, uneven_segments_are_read_and_written_in_order)
{
    meet_server();
    char *sent = pattern(5001, 3), *wanted = pattern(3001, 4);
    memcpy(arena + 9000, sent, 7);
    memcpy(arena, sent + 7, 4994);
    struct words message = {0};
    /* The read chunk has its padding, and the write chunk a segment for it, as Linux's has. */
    enum { AT = CALL_HEAD + BLOB_HEAD };
    PUT(&message, XID, 1, 1, MSG, 1, AT, SEGMENT(9000, 7), 1, AT, SEGMENT(0, 0), 1, AT,
        SEGMENT(0, 4997), 0);
    PUT(&message, 1, 4, SEGMENT(30000, 5), SEGMENT(0, 0), SEGMENT(20000, 2996), SEGMENT(40000, 3));
    PUT(&message, 1, 1, SEGMENT(50000, 100), 0, 1, 1, SEGMENT(60000, 100));
    put_call_head(&message, XID, SWAP_MARKED);
    PUT(&message, 3, 3001, 5001, ~3U);
    exchange(&message);
    GOT(XID, 1, CREDITS, MSG, 0, 1, 4, SEGMENT(30000, 5), SEGMENT(0, 0), SEGMENT(20000, 2996),
        SEGMENT(40000, 0), 1, 1, SEGMENT(50000, 0), 0, 1, 1, SEGMENT(60000, 0), ACCEPTED, 4, 0,
        3001, ~4U);
    CHECK(memcmp(arena + 30000, wanted, 5) == 0 && memcmp(arena + 20000, wanted + 5, 2996) == 0);
    CHECK(is_canary(arena + 22996, 7004) && is_canary(arena + 30005, ARENA - 30005));
    free(sent);
    free(wanted);
}

TEST_ON(ON_CHUNKS, a_call_with_an_empty_read_chunk_is_answered)
{
    meet_server();
    struct words message = {0};
    PUT(&message, XID, 1, 1, MSG, 1, CALL_HEAD + BLOB_HEAD, SEGMENT(0, 0), 0, 0, 0);
    put_call_head(&message, XID, SWAP_MARKED);
    PUT(&message, 3, 0, 0, ~3U);
    exchange(&message);
    GOT(XID, 1, CREDITS, MSG, 0, 0, 0, ACCEPTED, 4, 0, 0, ~4U);
}

TEST_ON(ON_CHUNKS, a_long_call_and_reply_in_128_segments)
{
    enum { HALF = 64, IN = 100, OUT = 90, REPLY_AT = 100000, COUNT_BACK = 5003 };
    meet_server();
    struct words call = {0}, reply = {0}, message = {0};
    blob arguments = make_blob(3, HALF * IN - CALL_HEAD - BLOB_HEAD - 4, COUNT_BACK);
    blob results = answer_to(&arguments);
    put_call_head(&call, XID, SWAP_PLAIN);
    put_blob(&call, &arguments);
    PUT(&reply, ACCEPTED);
    put_blob(&reply, &results);

    PUT(&message, XID, 1, 1, NOMSG);
    for (size_t i = 0; i < HALF; i++) {
        memcpy(arena + (HALF - i) * 2 * IN, call.bytes + i * IN, IN);
        PUT(&message, 1, 0, SEGMENT((HALF - i) * 2 * IN, IN));
    }
    PUT(&message, 0, 0, 1, HALF);
    for (size_t i = 0; i < HALF; i++)
        PUT(&message, SEGMENT(REPLY_AT + i * 2 * OUT, OUT));
    exchange(&message);
    EQUAL(raw.size, 32 + 16 * HALF);
    EQUAL(raw_word(3), NOMSG);
    for (size_t i = 0, at = 0; i < HALF; i++) {
        size_t size = reply.size - at < OUT ? reply.size - at : OUT;
        const char *segment = arena + REPLY_AT + i * 2 * OUT;
        EQUAL(raw_word(8 + 4 * i + 1), size);
        CHECK(memcmp(segment, reply.bytes + at, size) == 0);
        CHECK(is_canary(segment + size, 2 * OUT - size));
        at += size;
    }
}

static void ask_for(struct words *message, rpcproc_t procedure, u_int count)
{
    put_call_head(message, XID, procedure);
    PUT(message, 3, count, 0, ~3U);
    exchange(message);
}

TEST_ON(ON_CHUNKS, reply_chunks_too_large_or_too_small_do_no_harm)
{
    meet_server();
    struct words message = {0};
    PUT(&message, XID, 1, 1, MSG, 0, 0, 1, 1, SEGMENT(0, 5000));
    ask_for(&message, SWAP_PLAIN, 5000);
    GOT(XID, 1, CREDITS, ERROR, ERR_CHUNK);
    PUT(&message, XID, 1, 1, MSG, 0, 1, 1, SEGMENT(0, 4999), 0, 0);
    ask_for(&message, SWAP_MARKED, 5000);
    GOT(XID, 1, CREDITS, ERROR, ERR_CHUNK);
    CHECK(is_canary(arena, ARENA));

    PUT(&message, XID, 1, 1, MSG, 0, 0, 1, 2, SEGMENT(0, UINT32_MAX), SEGMENT(0, UINT32_MAX));
    ask_for(&message, SWAP_PLAIN, 5000);
    GOT(XID, 1, CREDITS, NOMSG, 0, 0, 1, 2, SEGMENT(0, REPLY_HEAD + BLOB_HEAD + 5004),
        SEGMENT(0, 0));
}

TEST_ON(ON_CHUNKS, a_client_without_private_data_gets_1024_bytes)
{
    enum { FITS = 1024 - 28 - REPLY_HEAD - BLOB_HEAD - 4 };
    open_server();
    raw_dial(NULL, 0);
    struct words message = {0};
    PUT(&message, XID, 1, 1, MSG, 0, 0, 0);
    ask_for(&message, SWAP_PLAIN, FITS);
    EQUAL(raw.size, 1024);
    PUT(&message, XID, 1, 1, MSG, 0, 0, 0);
    ask_for(&message, SWAP_PLAIN, FITS + 1);
    GOT(XID, 1, CREDITS, ERROR, ERR_CHUNK);
}

/* Linux fails a call with EIO if it gets an RDMA_NOMSG without a reply chunk. */
TEST_ON(ON_CHUNKS, a_dropped_call_of_another_client_gets_nothing)
{
    meet_server();
    struct words message = {0};
    PUT(&message, XID + 1, 1, CREDITS, MSG, 0, 0, 0);
    put_call_head(&message, XID + 1, TALLY);
    PUT(&message, 3, 0, 0, ~3U);
    raw_send(&message);
    null_call_works(CREDITS);
    EQUAL(rig.served, 2);
    EQUAL(raw.messages, 1);
}

static void others_are_served(void)
{
    rig.holds = false;
    open_client(server_info().address);
    struct flight flight = {.arguments = make_blob(1, 9000, 9000)};
    launch(&flight, SWAP_MARKED, 0);
    land(&flight);
}

TEST_ON(ON_CHUNKS, a_call_whose_chunk_cannot_be_read_does_not_run)
{
    meet_server();
    struct words message = {0};
    PUT(&message, XID, 1, 1, MSG, 1, CALL_HEAD, SEGMENT(0, 8), 1, CALL_HEAD, SEGMENT(ARENA - 4, 8),
        0, 0, 0);
    put_call_head(&message, XID, NULLPROC);
    raw_send(&message);
    UNTIL(raw.closed);
    others_are_served();
    EQUAL(rig.served, 1);
}

TEST_ON(ON_CHUNKS, a_client_far_past_its_credits_is_cut_off)
{
    options.credits = 2;
    meet_server();
    rig.holds = true;
    struct words message = {0};
    PUT(&message, XID, 1, 1, MSG, 0, 0, 0);
    put_call_head(&message, XID, SWAP_PLAIN);
    PUT(&message, 3, 0, 0, ~3U);
    for (int i = 0; i < 5; i++)
        raw_send(&message);
    UNTIL(raw.closed);
    MENTIONS(rig.log, "credits");
    EQUAL(rig.held_count, 2);
    EQUAL(release(0), -EPIPE);
    EQUAL(release(1), -EPIPE);
    others_are_served();
}

/* ---- Our client ---- */

static void meet_client(void)
{
    open_client(raw_listen(greeting, sizeof greeting));
    UNTIL(raw.up && client_info().conn);
    CHECK(raw.size >= sizeof greeting && memcmp(raw.bytes, greeting, sizeof greeting) == 0);
    open_arena();
}

/* Returns the call's xid. */
static uint32_t await_call(struct flight *flight, rpcproc_t procedure, int timeout_ms)
{
    size_t before = raw.messages;
    launch(flight, procedure, timeout_ms);
    UNTIL(raw.messages != before && raw.messages);
    return raw_word(0);
}

#define EMPTY_ANSWER(xid) xid, REPLY, MSG_ACCEPTED, AUTH_NONE, 0, SUCCESS, 2, 0, 0, ~2U

TEST_ON(ON_CHUNKS, a_client_keeps_between_one_credit_and_its_own)
{
    static const uint32_t grants[][2] = {{0, 1}, {5, 5}, {UINT32_MAX, CREDITS}, {0, 1}};
    meet_client();
    for (size_t i = 0; i < COUNT(grants); i++) {
        struct flight flight = {.arguments = make_blob(1, 0, 0)};
        struct words message = {0};
        uint32_t xid = await_call(&flight, SWAP_MARKED, 0);
        EQUAL(raw_word(2), CREDITS);
        PUT(&message, xid, 1, grants[i][0], MSG, 0, 0, 0, EMPTY_ANSWER(xid));
        raw_send(&message);
        land(&flight);
        EQUAL(client_info().credits, grants[i][1]);
    }
}

TEST_ON(ON_CHUNKS, a_client_drops_bad_replies_and_reports_errors)
{
    meet_client();
    struct flight flight = {.arguments = make_blob(1, 0, 0)};
    uint32_t xid = await_call(&flight, SWAP_MARKED, 0);
    const uint32_t heads[][5] = {
        {xid, 2, 1, MSG}, {xid, 1, 1, 9}, {xid, 1, 1, MSG, 7}, {xid + 1, 1, 1, MSG}};
    struct words message = {0};
    for (size_t i = 0; i < COUNT(heads); i++, message.size = 0) {
        put_words(&message, heads[i], 5);
        PUT(&message, 0, 0, EMPTY_ANSWER(xid));
        raw_send(&message);
    }
    PUT(&message, xid, 1, 1, ERROR, ERR_VERS, 2, 3);
    raw_send(&message);
    ended_with(&flight, RPC_CANTRECV);
    EQUAL(flight.outcome.re_errno, EPROTONOSUPPORT);
}

/* Each reply echoes the reply chunk with one word changed. */
TEST_ON(ON_CHUNKS, a_client_believes_only_the_chunks_that_it_offered)
{
    static const uint32_t lies[][2] = {{8, 1}, {9, 1}, {11, 4}, {3, MSG - NOMSG}};
    options.max_results = 8000;
    meet_client();
    for (size_t i = 0; i < COUNT(lies); i++) {
        note("lie %zu", i);
        struct flight flight = {.arguments = make_blob(1, 0, 0)};
        raw.messages = 0;
        await_call(&flight, SWAP_PLAIN, 0);
        uint32_t words[12];
        for (size_t at = 0; at < COUNT(words); at++)
            words[at] = at == 3 ? NOMSG : raw_word(at);
        words[lies[i][0]] += lies[i][1];
        struct words message = {0};
        put_words(&message, words, COUNT(words));
        raw_send(&message);
        ended_with(&flight, RPC_CANTDECODERES);
        MENTIONS(vbl_last_error(), "not those that the call offered");
    }
}

/* ---- Memory that has been given back ---- */

/* Uses the segment that starts at a word of the last call. */
static struct vbl_transfer transfer_at(size_t word)
{
    return (struct vbl_transfer){.region = region,
                                 .local = arena,
                                 .size = raw_word(word + 1),
                                 .handle = raw_word(word),
                                 .remote = (uint64_t)raw_word(word + 2) << 32 | raw_word(word + 3)};
}

/* Another call keeps the connection open, so only the revoked key stands in the server's way. */
static void time_out_beside(struct flight *patient, struct flight *brief)
{
    struct words message = {0};
    meet_client();
    *patient = (struct flight){.arguments = make_blob(1, 0, 0)};
    uint32_t xid = await_call(patient, SWAP_MARKED, 0);
    PUT(&message, xid, 1, 2, MSG, 0, 0, 0, EMPTY_ANSWER(xid));
    raw_send(&message);
    land(patient);
    *patient = (struct flight){.arguments = make_blob(1, 0, 0)};
    await_call(patient, SWAP_MARKED, 0);
    await_call(brief, SWAP_MARKED, 50);
    UNTIL(brief->order);
    EQUAL(brief->outcome.re_status, RPC_TIMEDOUT);
    CHECK(!raw.closed);
}

TEST_ON(ON_CHUNKS, stale_dma_a_late_write_misses_the_returned_buffer)
{
    enum { SIZE = 64 * KIB };
    char *buffer = malloc(SIZE);
    struct flight patient,
        brief = {.arguments = make_blob(1, 0, SIZE), .results.data.data_val = buffer};
    time_out_beside(&patient, &brief);
    struct vbl_transfer late = transfer_at(7);
    EQUAL(late.remote, (uintptr_t)buffer);
    memset(buffer, CANARY, SIZE);
    memset(arena, ~CANARY, SIZE);
    OK(vbl_remote_write(raw.conn, &late));
    ended_with(&patient, RPC_CANTRECV);
    CHECK(is_canary(buffer, SIZE));
    free_blob(&brief.arguments);
    free(buffer);
}

TEST_ON(ON_CHUNKS, stale_dma_a_late_read_misses_the_returned_buffer)
{
    enum { SIZE = 64 * KIB };
    struct flight patient, brief = {.arguments = make_blob(1, SIZE, 0)};
    time_out_beside(&patient, &brief);
    struct vbl_transfer late = transfer_at(6);
    EQUAL(late.remote, (uintptr_t)brief.arguments.data.data_val);
    OK(vbl_remote_read(raw.conn, &late));
    UNTIL(raw.transfers);
    ended_with(&patient, RPC_CANTRECV);
    CHECK(is_canary(arena, SIZE));
    free_blob(&brief.arguments);
}

TEST_ON(ON_CHUNKS, stale_dma_a_stalled_server_misses_a_blocking_clients_buffer)
{
    enum { SIZE = 64 * KIB };
    start_service(NULL);
    CLIENT *client = dial();
    blob call = make_blob(1, 0, SIZE), got = {.data.data_val = malloc(SIZE)};
    EQUAL(clnt_call(client, SWAP_AT_GATE, (xdrproc_t)xdr_blob, (char *)&call, (xdrproc_t)xdr_blob,
                    (char *)&got, (struct timeval){.tv_usec = 300000}),
          RPC_TIMEDOUT);
    memset(got.data.data_val, CANARY, SIZE);
    open_gate();
    swap(client, SWAP_MARKED, SIZE, SIZE);
    CHECK(is_canary(got.data.data_val, SIZE));
    free_blob(&call);
    free_blob(&got);
    clnt_destroy(client);
}

TEST_ON(ON_CHUNKS, stale_dma_new_pages_at_an_old_address_are_the_ones_used)
{
    enum { SIZE = 64 * KIB };
    open_pair();
    char *pages = NULL;
    for (u_int seed = 0; seed < 6; seed += 2) {
        pages = mmap(pages, 2 * SIZE, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | (pages ? MAP_FIXED : 0), -1, 0);
        CHECK(pages != MAP_FAILED);
        struct flight flight = {.arguments = make_blob(seed, SIZE, SIZE),
                                .results.data.data_val = pages + SIZE};
        memcpy(pages, flight.arguments.data.data_val, SIZE);
        free(flight.arguments.data.data_val);
        flight.arguments.data.data_val = pages;
        launch(&flight, SWAP_MARKED, 0);
        UNTIL(flight.order);
        EQUAL(flight.outcome.re_status, RPC_SUCCESS);
        CHECK(flight.results.seed == seed + 1 && flight.results.data.data_len == SIZE);
        CHECK(is_intact(&flight.results));
    }
    EQUAL(client_info().write_chunks, 3);
    EQUAL(client_info().read_chunks, 3);
}
