/* When something runs out, the newcomer stays on TCP or is told why, and nobody else notices. */
#include "proxy.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define MOST 200
/* A queue pair that RDMA-CM made needs no descriptor. */
#define ON_SOCKETS (ON_TCP | ON_SHM | ON_BEST_SHM | ON_OOB)

static vbl_conn *conns[MOST];
static size_t count;

static const char *why_not(void)
{
    struct vbl_conn_info info = info_of(client.conn);
    return target.path == VBL_SHM ? info.why_not_shm : info.why_not_rdma;
}

/* Dials until one does not get the target's path, and returns why. `error` is a named scheme's. */
static const char *dial_until_denied(int error)
{
    for (;; conns[count++] = client.conn) {
        AT_MOST(count + 1, MOST);
        dial_with(OPTIONS(.timeout_ms = 60000));
        UNTIL(client.first);
        if (client.first->event.type == VBL_CLOSED) {
            CLOSED(&client, -error);
            return info_of(client.conn).error;
        }
        EXPECT(&client, VBL_CONNECTED);
        UNTIL(!strstr(why_not(), "still being tried"));
        exchange(100);
        if (info_of(client.conn).path != target.path)
            return why_not();
    }
}

static void check_the_others_are_unharmed(void)
{
    CHECK(count > 0);
    for (size_t i = 0; i < count; i++) {
        client.conn = conns[i];
        exchange(i ? 100 : 100000);
        EQUAL(info_of(client.conn).path, target.path);
        AT_MOST(info_of(client.conn).epoch, 1 + !*target.scheme);
    }
}

static bool drop_closed(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type == VBL_CLOSED;
}

/* The listener frees what they held a moment after they have closed. */
static void check_recovery(void)
{
    client.handler = drop_closed;
    while (count)
        vbl_close(conns[--count]);
    for (int64_t deadline = patience(); !client.first; run_for(20)) {
        CHECK(now_ms() < deadline);
        dial_with(NULL);
        UNTIL(client.first || *info_of(client.conn).error);
    }
    await_connected(target.path);
    exchange(100);
}

/* ---- Descriptors ---- */

TEST_ON(ON_SOCKETS, scale_listener_out_of_descriptors_says_so)
{
    limit_descriptors(spawn_echo_server(NULL), SCALED(64, 40));
    MENTIONS(dial_until_denied(EBUSY), "the listener is out of descriptors (raise");
    for (int i = 0; i < 3; i++) {
        dial_with(NULL);
        CLOSED(&client, -EBUSY);
        MENTIONS(info_of(client.conn).error, "ulimit -n");
    }
    check_the_others_are_unharmed();
    check_recovery();
}

/* Its tries are 0.5, 1 and 2 s apart, and the last of those is not made. */
TEST_ON(ON_BEST_SHM &UNKEYED, scale_idle_connection_on_tcp_rises_only_when_used)
{
    pid_t listener = spawn_echo_server(NULL);
    limit_descriptors(listener, 32);
    MENTIONS(dial_until_denied(EBUSY), "ulimit -n");
    EQUAL(info_of(client.conn).path, VBL_TCP);
    for (int64_t deadline = patience(); readable(vbl_loop_fd(client.loop), 2200); pump(0))
        CHECK(now_ms() < deadline);
    limit_descriptors(listener, 0);
    exchange(100);
    await_path(client.conn, VBL_SHM);
    exchange(100); /* so that the listener has moved too */
}

static void fill_the_listener(void)
{
    limit_descriptors(0, 0);
    MENTIONS(dial_until_denied(EBUSY), "ulimit -n");
    pause();
}

TEST_ON(ON_TCP | ON_SHM, scale_newcomers_leave_descriptors_to_the_program)
{
    server.handler = echo;
    pid_t child = spawn_client(fill_the_listener, NULL);
    limit_descriptors(0, 80);
    UNTIL(totals_of(&server).handshake_errors);
    for (int i = 0; i < 12; i++)
        CHECK(dup(STDERR_FILENO) >= 0);
    kill(child, SIGKILL);
}

static void use_up_descriptors(void)
{
    limit_descriptors(0, 100);
    while (dup(STDERR_FILENO) >= 0)
        continue;
}

static void be_refused_thrice(void)
{
    for (int i = 0; i < 3; i++) {
        dial_with(NULL);
        CLOSED(&client, -EBUSY);
        MENTIONS(info_of(client.conn).error, "the listener is out of descriptors");
    }
}

TEST_ON(ON_TCP_PORT | ON_SHM, scale_listener_says_so_with_no_descriptor_left)
{
    pid_t child = spawn_client(be_refused_thrice, NULL);
    OK(vbl_loop_fd(server.loop));
    use_up_descriptors();
    await_exit(child);
    limit_descriptors(0, 0);
    QUIET(&server);
}

/* With the limit lowered, even the descriptor that its lost path frees is one of the last. */
TEST_ON(ON_TCP, scale_connection_resumes_at_a_listener_out_of_descriptors)
{
    paths_may_fail = true;
    pid_t listener = spawn_echo_server(NULL);
    char direct[VBL_ADDRESS_MAX];
    memcpy(direct, server.address, sizeof direct);
    limit_descriptors(listener, 64);
    MENTIONS(dial_until_denied(EBUSY), "ulimit -n");
    limit_descriptors(listener, 0);

    listen_with(NULL); /* a proxy starts in front of one of ours */
    const char *roundabout = start_proxy();
    proxy.target_port = (int)strtol(strrchr(direct, ':') + 1, NULL, 10);
    dial_to(roundabout, NULL);
    await_connected(VBL_TCP);
    exchange(100);
    limit_descriptors(listener, 64);
    cut();
    UNTIL(info_of(client.conn).epoch == 2);
    exchange(100000);
    dial_to(direct, NULL);
    CLOSED(&client, -EBUSY);
}

/* With a key, it is the call that fails: it cannot read the file. */
TEST_ON(ON_SOCKETS &UNKEYED, scale_dialler_out_of_descriptors_says_so)
{
    spawn_echo_server(NULL);
    dial_with(NULL);
    await_connected(target.path);
    conns[count++] = client.conn;
    limit_descriptors(0, (size_t)open_descriptors() + 8);
    MENTIONS(dial_until_denied(EMFILE), "ulimit -n");
    check_the_others_are_unharmed();
    check_recovery();
    limit_descriptors(0, 0);
}

/* ---- Locked memory ---- */

static void use_up_locked_memory(void)
{
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}), 0);
    const char *why = dial_until_denied(ENOMEM);
    MENTIONS(why, "listener: ");
    MENTIONS(why, "ulimit -l");
    check_the_others_are_unharmed();
    check_recovery();
    finish_both();
}

TEST_ON(ON_VERBS, scale_listener_out_of_locked_memory_says_so)
{
    if (!in_lab)
        skip("it needs root, to become another user");
    EQUAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){320 * KIB, 8 * MIB}), 0);
    EQUAL(setuid(65534), 0);
    server.handler = echo;
    await_exit(spawn_client(use_up_locked_memory, NULL));
}

/* ---- Queue pairs ---- */

static void write_file(int folder, const char *name, const char *line)
{
    int fd = openat(folder, name, O_WRONLY);
    CHECK(fd >= 0);
    EQUAL(write(fd, line, strlen(line)), strlen(line));
    close(fd);
}

/* Puts the process in a control group that allows it only so many more objects on the device. The
 * file system is attached nowhere. */
static void limit_device_objects(pid_t process, const char *device, int most)
{
    int system = fsopen("cgroup2", 0);
    EQUAL(fsconfig(system, FSCONFIG_CMD_CREATE, NULL, NULL, 0), 0);
    int top = fsmount(system, 0, 0);
    write_file(top, "cgroup.subtree_control", "+rdma");
    EQUAL(mkdirat(top, text("test-%d", process), 0700), 0);
    write_file(top, text("test-%d/rdma.max", process), text("%s hca_object=%d", device, most));
    write_file(top, text("test-%d/cgroup.procs", process), text("%d", process));
    close(top);
    close(system);
}

static void run_out_of_queue_pairs(bool at_listener)
{
    if (!in_lab)
        skip("it needs the lab's control groups");
    pid_t listener = spawn_echo_server(NULL);
    dial_with(NULL);
    await_connected(target.path);
    conns[count++] = client.conn;
    /* A refusal may give the pool and the SRQ back, so the limit must fit a first connection. */
    limit_device_objects(at_listener ? listener : getpid(), info_of(client.conn).device, 6);
    const char *why = dial_until_denied(ENOMEM);
    MENTIONS(why, "queue pair");
    EQUAL(strstr(why, "listener: ") != NULL, at_listener);
    check_the_others_are_unharmed();
    check_recovery();
}

TEST_ON(ON_VERBS, scale_listener_out_of_queue_pairs_says_so)
{
    run_out_of_queue_pairs(true);
}

TEST_ON(ON_NAMED_RDMA, scale_dialler_out_of_queue_pairs_says_so)
{
    run_out_of_queue_pairs(false);
}
