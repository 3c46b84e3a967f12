/* Threads, flushes, limits and clients that break the rules. */
#include <pthread.h>
#include <sys/socket.h>

#include "rig.h"

#define RW VBL_9P_O_RDWR

static uint32_t open_new(void)
{
    put_file("f", "text");
    return open_path("f", RW);
}

static int raw_with_file(void)
{
    int fd = raw_open(false);
    raw_send(fd, REQUEST(WALK, .tag = 1, .fid2 = 1, .count = 1, .names = {"f"}));
    raw_send(fd, REQUEST(OPEN, .tag = 2, .fid = 1, .flags = RW));
    CHECK(raw_receive(fd) && raw_receive(fd) && reply.type == VBL_9P_OPEN + 1);
    return fd;
}

/* The next reply on the socket has this tag and answers this type. */
#define NEXT_IS(fd, number, kind)                                                                  \
    CHECK(raw_receive(fd) && reply.tag == (number) && reply.type == VBL_9P_##kind + 1)

TEST(speed_slow_operations_hold_nobody_up)
{
    SERVE(.threads = 8);
    uint32_t fid = open_new();
    int slow[6];
    for (int i = 0; i < 3; i++)
        slow[i] = SEND(READ, .fid = fid, .offset = SLOW, .count = 1);
    SAME_TEXT(read_text(fid), "text");
    for (int i = 3; i < 6; i++)
        slow[i] = SEND(READ, .fid = fid, .offset = SLOW, .count = 1);
    EVENTUALLY(at_gate == 4);

    vbl_9p_client *first = client;
    client = connect_again();
    SAME_TEXT(read_text(open_path("f", 0)), "text");
    vbl_9p_client_close(client);
    client = first;
    EQUAL(at_gate, 4); /* half of the threads */
    gate_is_open = true;
    for (int i = 0; i < 6; i++)
        EQUAL(receive(slow[i]), 0);
}

static atomic_int hand_offs;

static int getattr_noting_thread(struct vbl_9p_call *call, void *file, struct vbl_9p_attr *attr)
{
    static _Atomic pthread_t last;
    hand_offs += !pthread_equal(atomic_exchange(&last, pthread_self()), pthread_self());
    return vbl_9p_directory_operations()->getattr(call, file, attr);
}

TEST(speed_quick_operations_stay_on_one_thread)
{
    operations.getattr = getattr_noting_thread;
    SERVE();
    /* One that is preempted looks slow, so a busy machine can spoil a round. */
    int rounds = 0;
    do {
        hand_offs = 0;
        for (int i = 0; i < 1000; i++)
            DO(GETATTR, .fid = VBL_9P_ROOT);
    } while (hand_offs > 100 && ++rounds < 5);
    AT_MOST(hand_offs, 100);
}

/* ---- Flushing ---- */

TEST_ON(ON_TCP, flush_of_a_stuck_read_is_answered_at_once_and_the_read_never)
{
    SERVE();
    open_new();
    int fd = raw_with_file(), before = files_alive;
    raw_send(fd, REQUEST(READ, .tag = 5, .fid = 1, .offset = SLOW, .count = 1));
    EVENTUALLY(at_gate);
    raw_send(fd, REQUEST(FLUSH, .tag = 6, .old_tag = 5));
    NEXT_IS(fd, 6, FLUSH);
    raw_send(fd, REQUEST(CLUNK, .tag = 5, .fid = 1));
    NEXT_IS(fd, 5, CLUNK);
    raw_send(fd, REQUEST(WALK, .tag = 5, .fid2 = 1));
    NEXT_IS(fd, 5, WALK);
    EQUAL(files_alive, before + 1);
    gate_is_open = true;
    EVENTUALLY(files_alive == before);
    raw_send(fd, REQUEST(GETATTR, .tag = 7));
    NEXT_IS(fd, 7, GETATTR);
}

TEST_ON(ON_TCP, flush_reports_a_change_that_happened_and_drops_one_that_did_not)
{
    SERVE();
    open_new();
    int fd = raw_with_file();
    raw_send(fd, REQUEST(WRITE, .tag = 1, .fid = 1, .offset = SLOW, .count = 1, .data = "x"));
    EVENTUALLY(at_gate);
    raw_send(fd, REQUEST(XATTRCREATE, .tag = 2, .fid = 1, .name = "user.x")); /* waits its turn */
    raw_send(fd, REQUEST(CLUNK, .tag = 3, .fid = 1));
    raw_send(fd, REQUEST(FLUSH, .tag = 4, .old_tag = 1));
    raw_send(fd, REQUEST(FLUSH, .tag = 5, .old_tag = 4));
    raw_send(fd, REQUEST(FLUSH, .tag = 6, .old_tag = 3));
    raw_send(fd, REQUEST(FLUSH, .tag = 7, .old_tag = 2));
    raw_send(fd, REQUEST(FLUSH, .tag = 8, .old_tag = 99));
    raw_send(fd, REQUEST(FLUSH, .tag = 9, .old_tag = 9));
    for (int tag = 7; tag <= 9; tag++)
        NEXT_IS(fd, tag, FLUSH);
    gate_is_open = true;
    NEXT_IS(fd, 1, WRITE);
    NEXT_IS(fd, 4, FLUSH);
    NEXT_IS(fd, 5, FLUSH);
    NEXT_IS(fd, 3, CLUNK);
    NEXT_IS(fd, 6, FLUSH);
}

static struct vbl_9p_operations ungated;

static void wait_if_slow(const char *name)
{
    if (!name || !strstr(name, "slow"))
        return;
    at_gate++;
    while (!gate_is_open)
        usleep(500);
    at_gate--;
}

static int gated_attach(struct vbl_9p_call *call, const char *name, void **file,
                        struct vbl_9p_qid *qid)
{
    wait_if_slow(name);
    return ungated.attach(call, "", file, qid);
}

static int gated_walk(struct vbl_9p_call *call, void *from, const char *name, void **file,
                      struct vbl_9p_qid *qid)
{
    wait_if_slow(name);
    return ungated.walk(call, from, name, file, qid);
}

static ssize_t gated_getxattr(struct vbl_9p_call *call, void *file, const char *name, void *to,
                              size_t size)
{
    wait_if_slow(name);
    return ungated.getxattr(call, file, "", to, size);
}

/* Linux gives the number to its next fid, so one that was made after all would fail every walk. */
TEST_ON(ON_TCP, flush_of_a_request_that_makes_a_fid_makes_none)
{
    ungated = operations;
    operations.attach = gated_attach;
    operations.walk = gated_walk;
    operations.getxattr = gated_getxattr;
    SERVE();
    put_file("slow", "");
    const struct vbl_9p_message *makers[] = {
        REQUEST(WALK, .tag = 1, .fid2 = 7, .count = 1, .names = {"slow"}),
        REQUEST(ATTACH, .tag = 1, .fid = 7, .fid2 = VBL_9P_NONE, .name = "slow"),
        REQUEST(XATTRWALK, .tag = 1, .fid2 = 7, .name = "slow")};
    int fd = raw_open(false), before = files_alive;
    for (size_t i = 0; i < COUNT(makers); i++) {
        note("request %zu", i);
        gate_is_open = false;
        raw_send(fd, makers[i]);
        EVENTUALLY(at_gate);
        raw_send(fd, REQUEST(FLUSH, .tag = 2, .old_tag = 1));
        raw_send(fd, REQUEST(GETATTR, .tag = 3));
        NEXT_IS(fd, 2, FLUSH);
        NEXT_IS(fd, 3, GETATTR);
        raw_send(fd, REQUEST(WALK, .tag = 1, .fid2 = 7));
        NEXT_IS(fd, 1, WALK);
        gate_is_open = true;
        EVENTUALLY(!at_gate);
        raw_send(fd, REQUEST(CLUNK, .tag = 4, .fid = 7));
        NEXT_IS(fd, 4, CLUNK);
        EVENTUALLY(files_alive == before);
    }
}

static atomic_int interruptions;

static void count_interruption(void *tree)
{
    (void)tree;
    interruptions++;
}

TEST(flush_interrupts_a_tree_that_waits)
{
    operations.interrupt = count_interruption;
    SERVE();
    uint32_t fid = open_new();
    int tag = SEND(WRITE, .fid = fid, .offset = SLOW, .count = 1, .data = "x");
    EVENTUALLY(at_gate);
    EQUAL(vbl_9p_recv(client, tag, &reply, 0), -ETIMEDOUT);
    vbl_9p_client_interrupt(client);
    EQUAL(vbl_9p_recv(client, tag, &reply, -1), -EINTR);
    DO(FLUSH, .old_tag = (uint16_t)tag);
    EQUAL(receive(tag), EINTR);
    CHECK(interruptions == 1 && !at_gate);
    SAME_TEXT(read_text(fid), "text");
}

/* ---- Ends ---- */

TEST_ON(ON_TCP, version_starts_afresh)
{
    SERVE(.msize = 65536);
    open_new();
    int before = files_alive, fd = raw_with_file();
    raw_send(fd, REQUEST(READ, .tag = 5, .fid = 1, .offset = SLOW, .count = 1));
    EVENTUALLY(at_gate);
    raw_send(fd, REQUEST(VERSION, .tag = 0xffff, .count = 1 << 30, .text = "9P2000.L"));
    EVENTUALLY(files_alive == before + 1);
    gate_is_open = true;
    NEXT_IS(fd, 0xffff, VERSION);
    CHECK(reply.count == 65536 && files_alive == before);
    raw_send(fd, REQUEST(VERSION, .tag = 0xffff, .count = 4095, .text = "9P2000.L"));
    CHECK(raw_receive(fd) && reply.error == EINVAL);
    raw_send(fd, REQUEST(VERSION, .tag = 0xffff, .count = 8192, .text = "9P2000.u"));
    NEXT_IS(fd, 0xffff, VERSION);
    SAME_TEXT(reply.text, "unknown");
    raw_send(fd, REQUEST(ATTACH, .fid2 = VBL_9P_NONE));
    CHECK(!raw_receive(fd));
}

TEST_ON(ON_TCP, a_malformed_message_ends_only_its_connection)
{
#define BYTES(text)                                                                                \
    {                                                                                              \
        text, sizeof(text) - 1                                                                     \
    }
    static const struct {
        const char *bytes;
        size_t size;
    } cases[] = {
        BYTES("GET / HTTP/1.0\r\n\r\n"),
        BYTES("\x06\0\0\0\x78\0"),
        BYTES("\x01\0\x10\0"),                                       /* over the msize */
        BYTES("\x09\0\0\0\x78\0\0\0\0"),                             /* half a fid */
        BYTES("\x0c\0\0\0\x78\0\0\0\0\0\0\0"),                       /* a byte too many */
        BYTES("\x07\0\0\0\x79\0\0"),                                 /* a reply */
        BYTES("\x11\0\0\0\x6e\0\0\0\0\0\0\1\0\0\0\x11\0"),           /* 17 names */
        BYTES("\x14\0\0\0\x6e\0\0\0\0\0\0\1\0\0\0\1\0\1\0\0"),       /* a NUL in a name */
        BYTES("\x17\0\0\0\x76\0\0\0\0\0\0\0\0\0\0\0\0\0\0\1\0\0\0"), /* missing data */
    };
    SERVE();
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        int fd = raw_open(false);
        EQUAL(write(fd, cases[i].bytes, cases[i].size), cases[i].size);
        CHECK(!raw_receive(fd));
        close(fd);
        DO(GETATTR, .fid = VBL_9P_ROOT);
    }
    int fd = raw_open(false);
    for (const char *byte = "\x08\0\0\0\x70\1\0\0", *end = byte + 8; byte < end; byte++)
        EQUAL(write(fd, byte, 1), 1);
    CHECK(raw_receive(fd) && reply.tag == 1 && reply.error == EOPNOTSUPP);
}

TEST_ON(ON_TCP, a_vanished_client_leaves_nothing_even_with_a_request_stuck)
{
    SERVE();
    uint32_t fid = open_new();
    int files = files_alive, before = descriptors(), fd = raw_with_file();
    raw_send(fd, REQUEST(WALK, .tag = 1, .fid = 1, .fid2 = 2));
    raw_send(fd, REQUEST(OPEN, .tag = 2, .fid = 2, .flags = RW));
    raw_send(fd, REQUEST(LOCK, .tag = 3, .fid = 2, .lock.type = VBL_9P_WRITE_LOCK));
    CHECK(raw_receive(fd) && raw_receive(fd) && raw_receive(fd) && reply.type == VBL_9P_LOCK + 1);
    raw_send(fd, REQUEST(READ, .fid = 1, .offset = SLOW, .count = 1));
    EVENTUALLY(at_gate);
    CHECK(!CALL(LOCK, .fid = fid) && reply.status == VBL_9P_LOCK_BLOCKED);
    close(fd);
    EVENTUALLY(!CALL(LOCK, .fid = fid) && reply.status == VBL_9P_LOCK_DONE);
    DO(LOCK, .fid = fid, .lock.type = VBL_9P_UNLOCK);
    gate_is_open = true;
    EVENTUALLY(files_alive == files && descriptors() == before);
}

static void *shut_down(void *unused)
{
    vbl_9p_server_shutdown(server);
    return unused;
}

TEST(shutting_down_answers_what_has_begun)
{
    SERVE();
    int tag = SEND(WRITE, .fid = open_new(), .offset = SLOW, .count = 1, .data = "x");
    EVENTUALLY(at_gate);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, shut_down, NULL));
    EVENTUALLY(files_alive == 1);
    gate_is_open = true;
    CHECK(!receive(tag) && reply.count == 1);
    CHECK(CALL(GETATTR, .fid = VBL_9P_ROOT) < 0 && *vbl_last_error());
    pthread_join(thread, NULL);
    CHECK(!connect_with((struct vbl_9p_client_options){0}));
}

static int failing_fsync(struct vbl_9p_call *call, void *file, bool data_only)
{
    (void)call;
    (void)file;
    return data_only ? -ENOSPC : -EIO;
}

TEST_ON(ON_TCP, a_failed_fsync_is_not_acknowledged)
{
    operations.fsync = failing_fsync;
    SERVE();
    EQUAL(CALL(FSYNC, .fid = open_new()), -EIO);
    EQUAL(CALL(FSYNC, .fid = open_new(), .flags = 1), -ENOSPC);
}

/* ---- Limits ---- */

TEST(fids_and_clients_have_limits)
{
    SERVE(.max_fids = 100, .max_clients = 1);
    for (uint32_t fid = 1; fid < 100; fid++)
        DO(WALK, .fid2 = fid);
    EQUAL(CALL(WALK, .fid2 = 100), -EMFILE);
    DO(CLUNK, .fid = 50);
    DO(WALK, .fid2 = 100);
    CHECK(!connect_with((struct vbl_9p_client_options){0}));
}

TEST(requests_past_the_limit_wait_and_none_is_lost)
{
    SERVE();
    uint32_t fid = open_new();
    for (int i = 0; i < 1000; i++)
        CHECK(vbl_9p_send(client, REQUEST(READ, .fid = fid, .offset = i < 4 ? SLOW : 0, .count = 9),
                          i < 999 ? VBL_MORE : 0) >= 0);
    EVENTUALLY(at_gate == 4);
    gate_is_open = true;
    size_t bytes = 0;
    for (int i = 0; i < 1000; i++, bytes += reply.count)
        EQUAL(receive(VBL_9P_ANY), 0);
    EQUAL(bytes, 996 * 4);
}

static atomic_int reads;

static ssize_t read_anything(struct vbl_9p_call *call, void *file, void *to, size_t size,
                             uint64_t offset)
{
    (void)call;
    (void)file;
    reads++;
    memset(to, (int)offset, size);
    return (ssize_t)size;
}

TEST_ON(ON_TCP, a_client_that_does_not_read_holds_bounded_memory)
{
    operations.read = read_anything;
    SERVE();
    open_new();
    int fd = raw_with_file();
    for (uint16_t i = 0; i < 200; i++)
        raw_send(fd, REQUEST(READ, .tag = i, .fid = 1, .offset = i, .count = 1000000));
    for (int i = 0; i < 500; i++)
        DO(GETATTR, .fid = VBL_9P_ROOT);
    AT_MOST(reads, 17 + 16); /* the limit, and what the sockets can hold */
    for (int i = 0; i < 200; i++)
        CHECK(raw_receive(fd) && ((const uint8_t *)reply.data)[999999] == reply.tag);
}

TEST(only_allowed_networks_get_in)
{
    SERVE(.allow = "10.0.0.0/8, 127.0.0.2, 127.0.0.128/25 fd00::/8");
    CHECK(!connect_with((struct vbl_9p_client_options){0}));
    snprintf(address, VBL_ADDRESS_MAX, " TCP://127.0.0.1:%d/ ", port);
    const char *const sources[] = {"127.0.0.2", "127.0.0.3", "127.0.0.200", "127.0.0.127"};
    for (size_t i = 0; i < COUNT(sources); i++) {
        struct vbl_options from = VBL_INIT(from, .source = sources[i]);
        struct vbl_9p_client_options options = VBL_INIT(options, .connection = &from);
        vbl_9p_client *made = NULL;
        EQUAL(vbl_9p_client_open(&made, address, &options) == 0, i % 2 == 0);
        vbl_9p_client_close(made);
    }
}

TEST_ON(ON_TCP, bad_options_are_explained)
{
    const struct vbl_9p_server_options cases[] = {{.allow = "10.0.0.0/33"},
                                                  {.allow = "10.0.0.0/"},
                                                  {.allow = ""},
                                                  {.allow = "example.org"},
                                                  {.msize = 100},
                                                  {.threads = -1},
                                                  {.user = "no such user"},
                                                  {.multi_user = true, .user = "root"}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        note("case %zu", i);
        struct vbl_9p_server_options options = cases[i];
        options.size = sizeof options;
        options.operations = &operations;
        CHECK(vbl_9p_server_open(&server, &options) < 0 && *vbl_last_error());
    }
    EQUAL(vbl_9p_server_open(&server, NULL), -EINVAL);
}

TEST(a_request_that_is_given_up_frees_its_tag_when_it_is_answered)
{
    SERVE();
    vbl_9p_client_close(client);
    client = connect_with((struct vbl_9p_client_options){.depth = 2});
    uint32_t fid = open_new();
    const struct vbl_9p_message *slow = REQUEST(READ, .fid = fid, .offset = SLOW, .count = 1);
    EQUAL(vbl_9p_request(client, slow, NULL, 1), -ETIMEDOUT);
    vbl_9p_client_interrupt(client);
    EQUAL(vbl_9p_request(client, slow, NULL, -1), -EINTR);
    EQUAL(CALL(GETATTR, .fid = fid), -EAGAIN);
    EQUAL(vbl_9p_recv(client, VBL_9P_ANY, &reply, 0), -EINVAL);
    gate_is_open = true;
    EVENTUALLY(CALL(GETATTR, .fid = fid) != -EAGAIN);
    EVENTUALLY(vbl_9p_send(client, slow, 0) >= 0);
    EVENTUALLY(vbl_9p_send(client, slow, 0) >= 0);
}

TEST(a_server_counts_for_other_threads)
{
    SERVE();
    uint32_t fid = open_new();
    EQUAL(CALL(CLUNK, .fid = 99), -EBADF);
    SEND(READ, .fid = fid, .offset = SLOW, .count = 1);
    EVENTUALLY(at_gate);
    struct vbl_9p_server_info info = VBL_INIT(info);
    EQUAL(vbl_9p_server_info(server, &info), 0);
    CHECK(info.clients == 1 && info.fids == 2 && info.requests == 6 && info.errors == 1);
    vbl_metrics *metrics;
    const char *text;
    CHECK(!vbl_metrics_open(&metrics) && !vbl_9p_server_metrics(server, metrics));
    CHECK(vbl_metrics_text(metrics, &text) >= 0 && strstr(text, "\nverbline_connections 1\n"));
    vbl_metrics_close(metrics);
    gate_is_open = true;
    vbl_9p_client_close(client);
    client = NULL;
    vbl_9p_server_shutdown(server);
    EQUAL(vbl_9p_server_info(server, &info), -ESHUTDOWN);
}

static void *reject_rudely(void *loop)
{
    struct vbl_event event;
    while (vbl_wait(loop, &event, 1, -1) >= 0 && event.type != VBL_CLOSED)
        if (event.type == VBL_REQUEST)
            vbl_reject(event.conn, "no\033[2J\x9b", 7);
    return NULL;
}

TEST_ON(ON_TCP, a_servers_refusal_cannot_steer_a_terminal)
{
    vbl_loop *loop;
    vbl_listener *listener;
    pthread_t thread;
    struct vbl_listener_info info = VBL_INIT(info);
    CHECK(!vbl_loop_open(&loop, NULL) && !vbl_listen(loop, "127.0.0.1:0", NULL, &listener));
    CHECK(!vbl_listener_info(listener, &info) &&
          !pthread_create(&thread, NULL, reject_rudely, loop));
    EQUAL(vbl_9p_client_open(&client, info.address, NULL), -EACCES);
    MENTIONS(vbl_last_error(), ": no?[2J?");
    CHECK(!strchr(vbl_last_error(), '\033'));
    pthread_join(thread, NULL);
    vbl_loop_close(loop);
}
