/* A daemon that accepts on its own port, and gives verbline the clients that speak it. */
#include "rig.h"

#include <fcntl.h>
#include <sys/socket.h>

static int front, front_port;

static void open_front(const struct vbl_options *options)
{
    listen_with(options);
    front = plain_listen(&front_port);
}

static size_t peek(int fd, char *buffer, size_t size)
{
    UNTIL(readable(fd, 0));
    ssize_t got = recv(fd, buffer, size, MSG_PEEK);
    CHECK(got > 0);
    return (size_t)got;
}

/* Reads a byte at a time until vbl_sniff can tell. */
static int sniff(int fd, char *first, size_t *size)
{
    int verdict;
    for (*size = 0; (verdict = vbl_sniff(first, *size)) == -EAGAIN; ++*size) {
        CHECK(*size < 12);
        UNTIL(readable(fd, 0));
        EQUAL(read(fd, first + *size, 1), 1);
    }
    return verdict;
}

/* Hands over the next client with `split` bytes read. Returns how many it had sent by then. */
static size_t adopt_at(size_t split, const struct vbl_options *options)
{
    char first[4096];
    dial_to(address_of(host, front_port), options);
    int fd = plain_accept(front);
    size_t size = peek(fd, first, sizeof first);
    split = split < size ? split : size;
    int verdict = vbl_sniff(first, split);
    CHECK(verdict == 1 || (verdict == -EAGAIN && split < 12));
    EQUAL(recv(fd, first, split, MSG_DONTWAIT), split);
    OK(vbl_adopt(server.listener, fd, first, split));
    memset(first, 0, split);
    EQUAL(fcntl(fd, F_GETFD), FD_CLOEXEC);
    establish();
    exchange(20000);
    hang_up();
    return size;
}

static void adopt_at_every_split(const struct vbl_options *options)
{
    open_front(options);
    size_t size = adopt_at(SIZE_MAX, options);
    /* What follows the first bytes is the same for every path, and the lab is slow. */
    for (size_t split = 0; split < size; split += SCALED(1, split < 13 ? 4 : 100)) {
        note("%zu of %zu bytes", split, size);
        adopt_at(split, options);
    }
}

TEST_ON(ON_TCP_PORT &UNKEYED, adopt_takes_any_part_of_the_hello)
{
    adopt_at_every_split(NULL);
}

TEST_ON(ON_TCP_PORT &UNKEYED, adopt_takes_any_part_of_a_keyed_hello)
{
    adopt_at_every_split(OPTIONS(.key_file = key_of('1'), .encrypt = true));
}

TEST_ON(ON_TCP_PORT, adopt_lets_old_and_new_clients_share_a_port)
{
    static const char *const greetings[] = {"GET / HTTP/1.1\r\n", "ceph v2\n\x10\1\1\1\1",
                                            "*1\r\n$4\r\nPING\r\n", "SSH-2.0-OpenSSH\r\n"};
    char first[12], rest[32];
    size_t size;
    open_front(NULL);
    for (size_t i = 0; i < COUNT(greetings); i++) {
        int old = plain_dial(front_port), fd = plain_accept(front);
        plain_send(old, greetings[i], strlen(greetings[i]));
        EQUAL(sniff(fd, first, &size), 0);
        int kept = fd;

        dial_to(address_of(host, front_port), NULL);
        size_t taken = size;
        fd = plain_accept(front);
        EQUAL(sniff(fd, first, &size), 1);
        OK(vbl_adopt(server.listener, fd, first, size));
        establish();
        exchange(20000);
        EQUAL(read(kept, rest, sizeof rest), strlen(greetings[i]) - taken);
    }
}

TEST_ON(ONCE, adopt_gives_a_raw_listener_the_bytes_that_were_read)
{
    char got[64 * KIB + 4];
    size_t size = 0;
    listen_at(text("tcp+raw://%s:0", host), OPTIONS(.stream = true));
    front = plain_listen(&front_port);
    int old = plain_dial(front_port), fd = plain_accept(front);
    plain_send(old, "rest", 4);
    OK(vbl_adopt(server.listener, fd, bytes(1, 64 * KIB), 64 * KIB));
    accept_request();
    EXPECT(&server, VBL_CONNECTED);
    while (size < sizeof got) {
        ssize_t more;
        UNTIL((more = vbl_read(server.conn, got + size, sizeof got - size)) != -EAGAIN);
        CHECK(more > 0);
        size += (size_t)more;
    }
    CHECK(!memcmp(got, bytes(1, 64 * KIB), 64 * KIB) && !memcmp(got + 64 * KIB, "rest", 4));
}

TEST_ON(ON_TCP_PORT, adopt_hangs_up_on_silence_and_rubbish)
{
    open_front(OPTIONS(.timeout_ms = 200));
    for (size_t size = 0; size <= 100; size += 100) {
        int old = plain_dial(front_port);
        OK(vbl_adopt(server.listener, plain_accept(front), bytes(1, size), size));
        UNTIL(hung_up(old));
    }
    QUIET(&server);
    EQUAL(totals_of(&server).handshake_errors, 2);
}

TEST_ON(ONCE, adopt_leaves_the_socket_with_the_caller_when_it_fails)
{
    int not_a_socket[2];
    char byte;
    open_front(NULL);
    int old = plain_dial(front_port), fd = plain_accept(front);
    EQUAL(pipe(not_a_socket), 0);
    CHECK(vbl_adopt(server.listener, fd, bytes(0, 65 * KIB), 64 * KIB + 1) < 0);
    CHECK(vbl_adopt(server.listener, -1, NULL, 0) < 0);
    CHECK(vbl_adopt(server.listener, not_a_socket[0], NULL, 0) < 0);
    CHECK(vbl_adopt(server.listener, front, NULL, 0) < 0);
    listen_at(text("shm://adopt-%d", getpid()), NULL);
    CHECK(vbl_adopt(server.listener, fd, NULL, 0) < 0);
    QUIET(&server);
    plain_send(old, "x", 1);
    UNTIL(readable(fd, 0));
    EQUAL(read(fd, &byte, 1), 1);
    CHECK(close(not_a_socket[0]) == 0 && close(front) == 0);
}
