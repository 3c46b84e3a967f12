/* A peer that is newer, broken or malicious. */
#include "by_hand.h"

#include <openssl/hmac.h>
#include <sys/socket.h>

TEST_ON(ON_TCP &UNKEYED, newer_peer_is_understood)
{
    int fd = meet(&server, NULL);
    hello(HELLO);
    number(VERSION, 7);
    field(999, bytes(0, 3001), 3001);
    field(NODE, "future", 6);
    number(31, 5);
    flush(fd);
    accept_request();
    SAME_TEXT(info_of(server.conn).peer_node, "future");
    use(0);
    control(200);
    field(1, "?", 1);
    data(0, LIMIT, LIMIT);
    for (size_t i = 0; i < out.size; i++) { /* so that every possible split is met */
        plain_send(fd, out.bytes + i, 1);
        turn(&server, 0);
    }
    EXPECT(&server, VBL_CONNECTED);
    RECEIVE(&server, 1, LIMIT);
}

static void spoil_hello(int way)
{
    switch (way) {
    case 0:
        number(OLDEST, 2);
        break;
    case 1:
        number(VERSION, 0);
        break;
    case 2:
        number(WINDOW, 1);
        break;
    case 3:
        number(MAX_MESSAGE, 0);
        break;
    case 4:
        field(WINDOW, "abc", 3);
        break;
    case 5:
        field(NODE, bytes(0, VBL_NODE_MAX + 1), VBL_NODE_MAX + 1);
        break;
    case 6:
        put(NODE | 50 << 16, 4); /* a field that runs past the packet */
        seal();
        break;
    case 7:
        field(999, bytes(0, 9000), 9000);
        break;
    default:
        out.bytes[out.start] = JOINED;
    }
}

TEST_ON(ON_TCP &UNKEYED, bad_hello_is_refused)
{
    for (int way = 0; way < 9; way++) {
        note("way %d", way);
        int fd = meet(&server, OPTIONS(.timeout_ms = 600000));
        hello(HELLO);
        spoil_hello(way);
        flush(fd);
        UNTIL(hung_up(fd));
        CHECK(!server.first);
        EQUAL(totals_of(&server).handshake_errors, way + 1);

        fd = meet(&client, NULL);
        hello(WELCOME);
        spoil_hello(way);
        flush(fd);
        CLOSED(&client, -EPROTO);
        if (way < 2)
            MENTIONS(info_of(client.conn).error, "version");
    }
}

TEST_ON(ON_TCP &UNKEYED, data_before_the_accept_is_not_delivered)
{
    int fd = meet(&server, NULL);
    hello(HELLO);
    use(0);
    data(0, 10, 10);
    flush(fd);
    EXPECT(&server, VBL_REQUEST);
    CHECK(EXPECT(&server, VBL_CLOSED)->status < 0);
}

static void break_the_rules(struct end *end, int way)
{
    switch (way) {
    case 0: /* over the limit */
        data(0, LIMIT + 1, 10);
        break;
    case 1: /* no such mark */
        data(0, 0xffffffff, 0);
        break;
    case 2: /* acknowledges what was never sent */
        data(1, 10, 10);
        break;
    case 3: /* overruns the window */
        OK(vbl_pause(end->conn, NULL));
        for (int i = 0; i <= SPAN / LIMIT; i++)
            data(0, LIMIT, LIMIT);
        break;
    case 4:
        hello(HELLO);
        break;
    case 5: /* skips ahead */
        use(100);
        break;
    default: /* a message after the end mark */
        data(0, 0x80000001, 0);
        data(0, 10, 10);
    }
}

/* What came before the offence may still be delivered. */
static bool ignore_the_lawful(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type == VBL_EOF || (event->type == VBL_MESSAGE && event->size == LIMIT);
}

TEST_ON(ON_TCP &UNKEYED, broken_rules_end_the_connection)
{
    client.handler = server.handler = ignore_the_lawful;
    for (int i = 0; i < 2 * 7; i++) {
        struct end *end = i % 2 ? &server : &client;
        note("way %d against the %s", i / 2, end->name);
        int fd = shake_hands(end);
        break_the_rules(end, i / 2);
        flush(fd);
        UNTIL(hung_up(fd));
        close(fd);
        vbl_unpause(end->conn);
        CLOSED(end, -EPROTO);
        CHECK(info_of(end->conn).error[0]);
    }
}

TEST_ON(ON_TCP &UNKEYED, half_a_message_is_never_delivered)
{
    int fd = shake_hands(&server);
    data(0, 10, 10);
    data(0, LIMIT, LIMIT - 1);
    shutdown(flush(fd), SHUT_WR);
    RECEIVE(&server, 1, 10);
    CLOSED(&server, -ECONNRESET);
}

/* Copies the value of a field from the next control packet, which it leaves in the socket. */
static void overhear(int fd, unsigned tag, uint8_t *value, size_t size)
{
    uint8_t packet[4096], head[] = {(uint8_t)tag, 0, (uint8_t)size, 0};
    UNTIL(readable(fd, 0));
    ssize_t got = recv(fd, packet, sizeof packet, MSG_PEEK);
    for (ssize_t at = 12; at + 4 <= got; at += 4 + packet[at + 2] + 256 * packet[at + 3])
        if (memcmp(packet + at, head, sizeof head) == 0) {
            memcpy(value, packet + at + 4, size);
            return;
        }
    fail("no field %u", tag);
}

struct ticket {
    uint8_t loop[8], id[8], secret[32];
};

/* Adds the proof for a packet of this type. `theirs` is the listener's nonce. */
static void prove(const struct ticket *ticket, uint8_t type, const uint8_t theirs[16], size_t size)
{
    uint8_t challenge[65] = {type}, proof[32];
    memcpy(challenge + 1, bytes(7, 16), 16);
    memcpy(challenge + 17, theirs, 16);
    CHECK(HMAC(EVP_sha256(), ticket->secret, 32, challenge, sizeof challenge, proof, NULL));
    field(PROOF, proof, size);
}

static int join(const struct ticket *ticket, size_t proof_size, uint8_t wanted)
{
    uint8_t answer;
    control(JOIN);
    field(LOOP, ticket->loop, sizeof ticket->loop);
    field(ID, ticket->id, sizeof ticket->id);
    field(NONCE, bytes(7, 16), 16);
    prove(ticket, JOIN, (uint8_t[16]){0}, proof_size);
    int fd = flush(plain_dial(listener_info().port));
    UNTIL(readable(fd, 0));
    EQUAL(recv(fd, &answer, 1, MSG_PEEK), 1);
    EQUAL(answer, wanted);
    return fd;
}

TEST_ON(ON_TCP &UNKEYED, joining_takes_a_fresh_proof_of_the_secret)
{
    struct ticket ticket;
    paths_may_fail = true;
    int fd = shake_hands(&server);
    overhear(fd, LOOP, ticket.loop, sizeof ticket.loop);
    overhear(fd, ID, ticket.id, sizeof ticket.id);
    overhear(fd, SECRET, ticket.secret, sizeof ticket.secret);
    for (size_t size = 0; size < 32; size++)
        close(join(&ticket, size, BYE));
    struct ticket forged = ticket;
    forged.secret[31] ^= 1;
    close(join(&forged, 32, BYE));

    /* The same two packets, on the path that they were made for and on another. */
    uint8_t nonce[16];
    int genuine = join(&ticket, 32, JOINED), replayed = join(&ticket, 32, JOINED);
    overhear(genuine, NONCE, nonce, sizeof nonce);
    control(USE);
    number(EPOCH, 2);
    prove(&ticket, USE, nonce, 32);
    data(0, 10, 10);
    plain_send(replayed, out.bytes, out.size);
    UNTIL(hung_up(replayed));
    QUIET(&server);
    EQUAL(info_of(server.conn).epoch, 1);
    flush(genuine);
    RECEIVE(&server, 1, 10);
    EQUAL(info_of(server.conn).epoch, 2);
}

TEST_ON(ON_TCP &UNKEYED, mangled_conversations_harm_nobody)
{
    uint64_t state = 1;
    listen_with(NULL);
    server.handler = echo;
    for (int round = 0; round < 1000; round++) {
        note("round %d", round);
        hello(HELLO);
        size_t hello_size = out.size;
        use(0);
        for (uint32_t size = 0; size < 40; size += 10)
            data(0, size, size);
        control(round % 2 ? NOTE : BYE);
        field(38, "why", 3);
        data(0, 0x80000002, 0);
        for (int i = 0; i <= round % 3; i++)
            out.bytes[next_random(&state) % out.size] ^= (uint8_t)(1 << next_random(&state) % 8);

        int fd = plain_dial(listener_info().port);
        plain_send(fd, out.bytes, hello_size);
        while (turn(&server, 0) > 0)
            continue;
        plain_send(fd, out.bytes + hello_size, out.size - hello_size);
        out.size = 0;
        shutdown(fd, SHUT_WR);
        while (turn(&server, 0) > 0)
            continue;
        close(fd);
    }
    UNTIL((turn(&server, 0), totals_of(&server).connections == 0));
    CHECK(totals_of(&server).messages_received > 0);
    dial_with(NULL);
    await_connected(VBL_TCP);
    exchange(100000);
}
