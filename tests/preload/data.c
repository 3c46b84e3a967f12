/* Reads, writes and their flags. */
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "rig.h"

static void *get_much(void *fd)
{
    for (size_t at = 0; at < 64 * MIB; at += MIB)
        get((int)(intptr_t)fd, at, MIB);
    return NULL;
}

TEST_ON(EVERYWHERE | LATE, one_long_write_arrives_whole_and_leaves_tcp)
{
    struct pair pair = pair_fresh();
    pthread_t reader = start(get_much, pair.b);
    put(pair.a, 0, 64 * MIB);
    join(reader);
    promote(pair);
}

TEST_ON(LATE, a_short_connection_is_left_alone)
{
    struct pair pair = pair_fresh();
    size_t before = open_descriptors();
    for (int i = 0; i < 7; i++)
        CHECK(!is_fast(pair.a, pair.b) && !is_fast(pair.b, pair.a));
    EQUAL(open_descriptors(), before);
    EQUAL(mappings_of_lanes(), 0);
    promote(pair);
    EQUAL(open_descriptors(), before + 1); /* The process has one table for verbline ps. */
    pair = pair_fresh();
    before = open_descriptors();
    promote(pair);
    EQUAL(open_descriptors(), before);
}

TEST_ON(EVERYWHERE, every_form_of_read_and_write_keeps_the_order)
{
    struct pair pair = pair_open();
    uint8_t out[900], in[900];
    stream_fill(out, 0, sizeof out);
    struct iovec parts[] = {{out + 100, 50},  {NULL, 0},        {out + 150, 50}, {out + 400, 100},
                            {out + 500, 100}, {out + 600, 100}, {out + 800, 100}};
    struct mmsghdr two[] = {{.msg_hdr = {.msg_iov = parts + 4, .msg_iovlen = 1}},
                            {.msg_hdr = {.msg_iov = parts + 5, .msg_iovlen = 1}}};
    EQUAL(write(pair.a, out, 100), 100);
    EQUAL(writev(pair.a, parts, 3), 100);
    EQUAL(send(pair.a, out + 200, 100, MSG_NOSIGNAL), 100);
    EQUAL(sendto(pair.a, out + 300, 100, 0, NULL, 0), 100);
    EQUAL(sendmsg(pair.a, &(struct msghdr){.msg_iov = parts + 3, .msg_iovlen = 1}, 0), 100);
    EQUAL(sendmmsg(pair.a, two, 2, 0), 2);
    EQUAL(syscall(SYS_write, pair.a, out + 700, 100), 100);
    EQUAL(pwritev2(pair.a, parts + 6, 1, -1, 0), 100);
    EQUAL(recv(pair.b, in, sizeof in, MSG_PEEK | MSG_WAITALL), sizeof in);
    CHECK(stream_matches(in, 0, sizeof in));

    memset(in, 0, sizeof in);
    for (size_t i = 0; i < COUNT(parts); i++)
        parts[i].iov_base = parts[i].iov_len ? in + ((uint8_t *)parts[i].iov_base - out) : NULL;
    struct sockaddr_in from;
    socklen_t size = sizeof from;
    EQUAL(read(pair.b, in, 100), 100);
    EQUAL(readv(pair.b, parts, 3), 100);
    EQUAL(recv(pair.b, in + 200, 100, 0), 100);
    EQUAL(recvfrom(pair.b, in + 300, 100, 0, (struct sockaddr *)&from, &size), 100);
    EQUAL(size, 0);
    EQUAL(recvmsg(pair.b, &(struct msghdr){.msg_iov = parts + 3, .msg_iovlen = 1}, 0), 100);
    EQUAL(recvmmsg(pair.b, two, 2, 0, NULL), 2);
    EQUAL(syscall(SYS_read, pair.b, in + 700, 100), 100);
    EQUAL(preadv2(pair.b, parts + 6, 1, -1, 0), 100);
    CHECK(stream_matches(in, 0, sizeof in));
    promote(pair);
}

TEST_ON(SAME_HOST, peek_truncate_and_fionread_see_a_lane)
{
    struct pair pair = pair_open();
    uint8_t in[300];
    int size;
    put_unread(pair, 200);
    EQUAL(ioctl(pair.b, FIONREAD, &size), 0);
    EQUAL(size, 200);
    EQUAL(recv(pair.b, in, sizeof in, MSG_PEEK), 200);
    EQUAL(read(pair.b, in, 0), 0);
    EQUAL(recv(pair.b, NULL, 50, MSG_TRUNC), 50);
    get(pair.b, 50, 150);
    FAILS(recv(pair.b, in, 1, MSG_DONTWAIT), EAGAIN);
    FAILS(recv(pair.b, in, 1, MSG_OOB), EINVAL);
    errno = EDOM;
    EQUAL(write(pair.a, "x", 1) + read(pair.b, in, 1), 2);
    EQUAL(errno, EDOM);
}

static void *put_slowly(void *fd)
{
    for (size_t at = 0; at < 500; at += 100) {
        usleep(5000);
        put((int)(intptr_t)fd, at, 100);
    }
    return NULL;
}

TEST_ON(EVERYWHERE, waitall_waits_also_with_a_peek)
{
    for (int flags = 0; flags <= MSG_PEEK; flags += MSG_PEEK) {
        struct pair pair = pair_open();
        uint8_t in[500];
        pthread_t writer = start(put_slowly, pair.a);
        EQUAL(recv(pair.b, in, sizeof in, MSG_WAITALL | flags), sizeof in);
        CHECK(stream_matches(in, 0, sizeof in));
        join(writer);
    }
}

TEST_ON(EVERYWHERE, a_sleeping_reader_gets_each_write_whole)
{
    struct pair pair = pair_open();
    uint8_t in[500];
    pthread_t writer = start(put_slowly, pair.a);
    for (size_t at = 0; at < sizeof in;) {
        ssize_t got = read(pair.b, in + at, sizeof in - at);
        CHECK(got > 0 && got % 100 == 0);
        at += (size_t)got;
    }
    CHECK(stream_matches(in, 0, sizeof in));
    join(writer);
}

TEST_ON(EVERYWHERE, timeouts_end_reads_and_writes)
{
    struct pair pair = pair_open();
    struct timeval time = {.tv_usec = 30000};
    EQUAL(setsockopt(pair.b, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time), 0);
    EQUAL(setsockopt(pair.a, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof time), 0);
    int64_t began = now_ms();
    FAILS(read(pair.b, &(char){0}, 1), EAGAIN);
    CHECK(now_ms() - began >= 25);
    uint8_t *bytes = malloc(64 * MIB);
    stream_fill(bytes, 0, 64 * MIB);
    ssize_t sent = write(pair.a, bytes, 64 * MIB);
    CHECK(sent > 0 && sent < (ssize_t)(64 * MIB));
    get(pair.b, 0, (size_t)sent);
    free(bytes);
}

static void *trickle(void *fd)
{
    for (size_t at = 0; at < 100; at += 2) {
        put((int)(intptr_t)fd, at, 2);
        usleep(20000);
    }
    return NULL;
}

TEST_ON(EVERYWHERE, one_timeout_covers_all_of_a_waitall)
{
    struct pair pair = pair_open();
    struct timeval time = {.tv_usec = 100000};
    EQUAL(setsockopt(pair.b, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time), 0);
    pthread_t writer = start(trickle, pair.a);
    excuse_stalls_of(400);
    AT_MOST(recv(pair.b, (char[100]){0}, 100, MSG_WAITALL), 90);
    join(writer);
}

TEST_ON(EVERYWHERE, a_full_connection_refuses_and_then_takes_more)
{
    struct pair pair = pair_open();
    size_t size = fill(pair.a);
    AT_MOST(size, 32 * MIB);
    EQUAL(events_now(pair.a, POLLOUT), 0);
    get(pair.b, 0, size);
    EQUAL(await(pair.a, POLLOUT), POLLOUT);
    put(pair.a, 0, MIB / 2);
    get(pair.b, 0, MIB / 2);
    promote(pair);
}

TEST_ON(SAME_HOST, a_small_send_buffer_still_holds_a_writer_back)
{
    struct pair pair = pair_open();
    EQUAL(setsockopt(pair.a, SOL_SOCKET, SO_SNDBUF, &(int){8192}, sizeof(int)), 0);
    size_t size = fill(pair.a);
    AT_MOST(size, 512 * KIB);
    get(pair.b, 0, size);
}

TEST_ON(EVERYWHERE, a_half_close_comes_after_the_bytes_and_leaves_the_way_back)
{
    struct pair pair = pair_open();
    put_unread(pair, 5000);
    EQUAL(shutdown(pair.a, SHUT_WR), 0);
    EQUAL(await(pair.b, POLLRDHUP), POLLRDHUP);
    get(pair.b, 0, 5000);
    get_end(pair.b);
    FAILS(send(pair.a, "x", 1, MSG_NOSIGNAL), EPIPE);
    put(pair.b, 0, 100000);
    get(pair.a, 0, 100000);
    close(pair.b);
    get_end(pair.a);
    close(pair.a);
    EQUAL(mappings_of_lanes(), 0);
}

TEST_ON(SAME_HOST, a_close_with_unread_bytes_is_a_reset)
{
    struct pair pair = pair_open();
    put_unread(pair, 100);
    put(pair.b, 0, 50);
    close(pair.b);
    get(pair.a, 0, 50);
    FAILS(read(pair.a, &(char){0}, 1), ECONNRESET);
}

TEST_ON(EVERYWHERE, a_linger_of_zero_is_a_reset)
{
    struct pair pair = pair_open();
    EQUAL(setsockopt(pair.a, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)),
          0);
    close(pair.a);
    CHECK(await(pair.b, POLLIN) & POLLERR);
    FAILS(read(pair.b, &(char){0}, 1), ECONNRESET);
}

TEST_ON(SAME_HOST, the_second_write_to_a_closed_peer_raises_sigpipe)
{
    struct pair pair = pair_open();
    count_signal(SIGPIPE, 0);
    close(pair.b);
    put(pair.a, 0, 100);
    FAILS(write(pair.a, "xy", 2), EPIPE);
    EQUAL(signals, 1);
    FAILS(send(pair.a, "xy", 2, MSG_NOSIGNAL), EPIPE);
    EQUAL(signals, 1);
}

static int tcp_option(int fd, int name)
{
    int value;
    EQUAL(getsockopt(fd, IPPROTO_TCP, name, &value, &(socklen_t){sizeof value}), 0);
    return value;
}

TEST_ON(EVERYWHERE, options_read_back_as_the_program_set_them)
{
    struct pair pair = pair_open();
    EQUAL(tcp_option(pair.a, TCP_NODELAY), 0);
    EQUAL(setsockopt(pair.a, IPPROTO_TCP, TCP_CORK, &(int){1}, sizeof(int)), 0);
    EQUAL(tcp_option(pair.a, TCP_CORK), 1);
    EQUAL(status_of(IN_CHILD(EQUAL(tcp_option(pair.a, TCP_CORK), 1))), 0);
    EQUAL(tcp_option(pair.a, TCP_NODELAY), 0);
    EQUAL(tcp_option(pair.a, TCP_CORK), 1);
}

TEST_ON(SAME_HOST, a_low_water_mark_holds)
{
    struct pair pair = pair_open();
    EQUAL(setsockopt(pair.b, SOL_SOCKET, SO_RCVLOWAT, &(int){50}, sizeof(int)), 0);
    put(pair.a, 0, 10);
    EQUAL(events_now(pair.b, POLLIN), 0);
    put(pair.a, 10, 40);
    await(pair.b, POLLIN);
    get(pair.b, 0, 50);
}

TEST_ON(EVERYWHERE, urgent_data_comes_at_its_mark)
{
    struct pair pair = pair_open();
    char byte;
    put_unread(pair, 100);
    EQUAL(send(pair.a, "!", 1, MSG_OOB), 1);
    await(pair.b, POLLPRI);
    await(pair.b, POLLIN);
    EQUAL(sockatmark(pair.b), 0);
    get(pair.b, 0, 100);
    EQUAL(sockatmark(pair.b), 1);
    EQUAL(recv(pair.b, &byte, 1, MSG_OOB), 1);
    EQUAL(byte, '!');
}

TEST_ON(EVERYWHERE, sendfile_moves_a_file_and_its_offset)
{
    struct pair pair = pair_open();
    int file = memfd_create("file", 0);
    put(file, 0, 300000);
    off_t at = 100;
    put(pair.a, 0, 100);
    EQUAL(sendfile(pair.a, file, &at, 200000), 200000);
    EQUAL(at, 200100);
    EQUAL(lseek(file, at, SEEK_SET), at);
    EQUAL(sendfile(pair.a, file, NULL, MIB), 99900);
    EQUAL(sendfile(pair.a, file, NULL, MIB), 0);
    FAILS(sendfile(pair.a, -1, NULL, 1), EBADF);
    get(pair.b, 0, 300000);
}

TEST_ON(EVERYWHERE, splice_takes_unread_bytes_and_follows_written_ones)
{
    struct pair pair = pair_open();
    int tube[2];
    EQUAL(pipe(tube), 0);
    put_unread(pair, 10000);
    put(tube[1], 10000, 100);
    EQUAL(splice(tube[0], NULL, pair.a, NULL, 100, 0), 100);
    for (ssize_t left = 10100, moved; left; left -= moved)
        CHECK((moved = splice(pair.b, NULL, tube[1], NULL, (size_t)left, 0)) > 0);
    get(tube[0], 0, 10100);
}

TEST_ON(EVERYWHERE, stdio_reads_unread_bytes_and_writes_after_earlier_ones)
{
    struct pair pair = pair_open();
    char line[16];
    EQUAL(write(pair.a, "one\n", 4), 4);
    EQUAL(dprintf(pair.a, "%s\n", "two"), 4);
    FILE *in = fdopen(pair.b, "r"), *out = fdopen(pair.a, "w");
    fputs("three\n", out);
    fclose(out);
    SAME_TEXT(fgets(line, sizeof line, in), "one\n");
    SAME_TEXT(fgets(line, sizeof line, in), "two\n");
    SAME_TEXT(fgets(line, sizeof line, in), "three\n");
    CHECK(!fgets(line, sizeof line, in) && feof(in));
    fclose(in);
}

#ifdef __x86_64__
static long unseen_write(int fd, const void *data, size_t size)
{
    long result = SYS_write;
    __asm__ volatile("syscall"
                     : "+a"(result)
                     : "D"(fd), "S"(data), "d"(size)
                     : "rcx", "r11", "memory");
    return result;
}

TEST_ON(PLAIN | LATE, a_socket_that_is_written_without_libc_stays_on_tcp)
{
    struct pair pair = pair_fresh();
    uint8_t bytes[10];
    for (size_t at = 0; at < 2000; at += 20) {
        stream_fill(bytes, at, sizeof bytes);
        EQUAL(unseen_write(pair.a, bytes, sizeof bytes), sizeof bytes);
        put(pair.a, at + 10, 10);
        get(pair.b, at, 20);
    }
    CHECK(!is_fast(pair.a, pair.b));
}

TEST_ON(SAME_HOST, a_late_write_without_libc_is_delivered)
{
    struct pair pair = pair_open();
    uint8_t bytes[10];
    put_unread(pair, 100);
    stream_fill(bytes, 100, sizeof bytes);
    EQUAL(unseen_write(pair.a, bytes, sizeof bytes), sizeof bytes);
    get(pair.b, 0, 110);
    put(pair.b, 0, 100);
    get(pair.a, 0, 100);
}

/* The writer counts once in each tick of the kernel's, and cannot tell which write came first. */
TEST_ON(NOW, a_late_write_without_libc_beside_others_resets_the_connection)
{
    struct pair pair = pair_open();
    put_unread(pair, 100);
    EQUAL(unseen_write(pair.a, "unseen", 6), 6);
    usleep(30000);
    FAILS(send(pair.a, "next", 4, MSG_NOSIGNAL), ECONNRESET);
}
#endif
