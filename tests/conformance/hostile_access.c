/* A peer whose library does not check its reads, writes and results. */
#include "access.h"
#include "by_hand.h"

#include <sys/socket.h>

enum { GRANT = 1, READY, REVOKE, REVOKED, READ, WRITE, RESULT, OFFER, ANSWER };
enum { LAST = 8, LISTED = 32 };
enum { GOOD, BAD_HANDLE, BAD_RANGE, BAD_RIGHTS };

static uint64_t readable_part, writable_part;

static void say(unsigned kind, uint64_t handle, uint64_t offset, uint64_t size, size_t payload)
{
    control(ACCESS);
    put(kind, 8);
    put(handle, 8);
    put(offset, 8);
    put(size, 8);
    put_bytes(bytes(1, payload), payload);
    seal();
}

/* The library grants bytes 1000 to 1999 for reading, and 3000 to 3999 for writing. */
static int meet_owner(void)
{
    int fd = shake_hands(&server);
    start(&client, NULL);
    open_regions(false);
    OK(vbl_grant(server.conn, far_region, far + 1000, 1000, VBL_REMOTE_READ, &readable_part));
    OK(vbl_grant(server.conn, far_region, far + 3000, 1000, VBL_REMOTE_WRITE, &writable_part));
    return fd;
}

static void take(int fd, void *to, size_t size)
{
    for (ssize_t got; size; to = (char *)to + got, size -= (size_t)got) {
        UNTIL(readable(fd, 0));
        CHECK((got = recv(fd, to, size, 0)) > 0);
    }
}

static void expect_result(int fd, unsigned outcome, size_t payload)
{
    uint8_t head[12], body[8192] = {0};
    size_t size;
    do {
        take(fd, head, sizeof head);
        size = head[1] | head[2] << 8;
        take(fd, body, size);
    } while (head[0] != ACCESS || body[0] != RESULT);
    EQUAL(body[4], outcome);
    EQUAL(size - 32, payload);
}

TEST_ON(ON_TCP &UNKEYED, access_is_checked_by_the_owner)
{
    int fd = meet_owner();
    uint64_t revoked;
    OK(vbl_grant(server.conn, far_region, far, ROOM, BOTH, &revoked));
    OK(vbl_revoke(server.conn, revoked));
    const struct {
        unsigned kind, outcome;
        uint64_t handle, offset, size;
    } cases[] = {
        {READ, GOOD, readable_part, 990, 10},
        {READ, BAD_RANGE, readable_part, 991, 10},
        {READ, BAD_RANGE, readable_part, 1, UINT64_MAX},
        {READ, BAD_RIGHTS, writable_part, 0, 10},
        {READ, BAD_HANDLE, revoked, 0, 10},
        {WRITE, BAD_RANGE, writable_part, 991, 10},
        {WRITE, BAD_RANGE, writable_part, UINT64_MAX - 4, 10},
        {WRITE, BAD_RIGHTS, readable_part, 0, 10},
        {WRITE, BAD_HANDLE, revoked, 0, 10},
        {WRITE, BAD_HANDLE, writable_part + 4096, 0, 10},
        {WRITE, GOOD, writable_part, 990, 10},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        CHECK(untouched(0, ROOM));
        bool writes = cases[i].kind == WRITE;
        say(cases[i].kind | LAST << 8, cases[i].handle, cases[i].offset, cases[i].size,
            writes ? cases[i].size : 0);
        expect_result(flush(fd), cases[i].outcome, writes || cases[i].outcome ? 0 : cases[i].size);
    }
    CHECK(untouched(0, 3990) && !memcmp(far + 3990, bytes(1, 10), 10) && untouched(4000, ROOM));
}

TEST_ON(ON_TCP &UNKEYED, access_revocation_stops_a_write_in_mid_packet)
{
    int fd = meet_owner();
    say(WRITE | LAST << 8, writable_part, 0, 1, 1000);
    plain_send(fd, out.bytes, out.size - 500);
    UNTIL(!untouched(3400, 3500));
    OK(vbl_revoke(server.conn, writable_part));
    EXPECT(&server, VBL_REVOKED);
    plain_send(fd, out.bytes + out.size - 500, 500);
    expect_result(fd, BAD_HANDLE, 0);
    CHECK(untouched(3500, ROOM));
}

/* Starts a request with a list of `count` entries, of which the last is the one given. */
static void say_list(unsigned kind, uint32_t count, uint64_t handle, uint64_t offset, uint64_t size,
                     size_t payload)
{
    control(ACCESS);
    put(kind | (LAST | LISTED) << 8 | (uint64_t)count << 32, 8);
    put_bytes(bytes(0, 24), 24);
    for (uint32_t i = 1; i <= count; i++) {
        put(i < count ? (kind == READ ? readable_part : writable_part) : handle, 8);
        put(i < count ? 0 : offset, 8);
        put(i < count ? 1 : size, 8);
    }
    put_bytes(bytes(1, payload), payload);
    seal();
}

TEST_ON(ON_TCP &UNKEYED, access_list_is_checked_whole_by_the_owner)
{
    int fd = meet_owner();
    say_list(READ, 3, readable_part, 990, 10, 0);
    expect_result(flush(fd), GOOD, 12);
    say_list(READ, 3, readable_part, 991, 10, 0);
    expect_result(flush(fd), BAD_RANGE, 0);
    say_list(WRITE, 3, writable_part, UINT64_MAX, 10, 12);
    expect_result(flush(fd), BAD_RANGE, 0);
    say_list(WRITE, 3, readable_part, 0, 10, 12);
    expect_result(flush(fd), BAD_RIGHTS, 0);
    CHECK(untouched(0, ROOM));

    /* An empty list, a long one, an empty range, a huge one, and too few and too many bytes. */
    const uint64_t cases[][3] = {{0, 1, 0},          {257, 1, 257}, {2, 0, 1},
                                 {2, UINT64_MAX, 0}, {2, 10, 10},   {2, 10, 12}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        fd = meet_owner();
        server.handler = ignore_revoked;
        say_list(WRITE, (uint32_t)cases[i][0], writable_part, 0, cases[i][1], cases[i][2]);
        flush(fd);
        CLOSED(&server, -EPROTO);
        CHECK(untouched(0, ROOM));
    }
}

TEST_ON(ON_TCP &UNKEYED, access_out_of_turn_ends_the_connection)
{
    for (int way = 0; way < 6; way++) {
        note("way %d", way);
        int fd = meet_owner();
        server.handler = ignore_revoked;
        for (int i = 0; way == 0 && i < 65; i++)
            say(READ, readable_part, 0, 1000, 0);
        if (way == 1)
            say(RESULT | LAST << 8, 0, 0, 0, 10);
        if (way == 2)
            say(ANSWER, 0, 0, 0, 0);
        if (way == 3)
            say(OFFER, 77, 0, 1000, 0);
        if (way > 3) { /* a result that is longer, or shorter, than the read */
            say(GRANT | VBL_REMOTE_READ << 8, 5, 0, 100, 0);
            say(READY, 0, 0, 0, 0);
            data(0, 1, 1);
            flush(fd);
            EXPECT(&server, VBL_MESSAGE);
            OK(vbl_remote_read(server.conn, &(struct vbl_transfer){far_region, far, 10, 5, 0, 0}));
            say(RESULT | LAST << 8, 0, 0, 0, way == 4 ? 11 : 9);
        }
        flush(fd);
        if (way > 3)
            EQUAL(EXPECT(&server, VBL_DONE)->status, -EPROTO);
        CLOSED(&server, -EPROTO);
        CHECK(untouched(way == 5 ? 9 : 0, ROOM));
    }
}

static bool ignore_all_but_the_end(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type != VBL_CLOSED;
}

TEST_ON(ON_TCP &UNKEYED, access_at_random_stays_inside_its_grant)
{
    uint64_t state = 1;
    for (int round = 0; round < 100; round++) {
        int fd = meet_owner();
        server.handler = ignore_all_but_the_end;
        const uint64_t values[] = {
            0, 1, 5, 999, 1000, 4101, UINT64_MAX, readable_part, writable_part};
        for (int i = 0; i < 16; i++) {
            uint64_t r = next_random(&state);
            say((unsigned)(r % (round % 2 ? 20 : 7)) | (unsigned)(r >> 8 & (round % 4 ? 15 : 127))
                                                           << 8,
                values[(r >> 16) % 9], values[(r >> 24) % 7], values[(r >> 32) % 7],
                values[(r >> 40) % 5]);
        }
        control(BYE);
        flush(fd);
        CHECK(EXPECT(&server, VBL_CLOSED)->status < 0);
        CHECK(untouched(0, 3000) && untouched(4000, ROOM));
        server.handler = NULL;
        close(fd);
    }
}
