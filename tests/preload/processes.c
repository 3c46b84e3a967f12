/* Sockets that go to other processes and programs, and writers that die. */
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "rig.h"

/* The words that make this program read part of the stream. */
static char **reading(const char *how, int fd, size_t at, size_t size)
{
    static char self[4096], numbers[3][24];
    static char *words[] = {self, NULL, numbers[0], numbers[1], numbers[2], NULL};
    CHECK(realpath("/proc/self/exe", self));
    words[1] = (char *)how;
    sprintf(numbers[0], "%d", fd);
    sprintf(numbers[1], "%zu", at);
    sprintf(numbers[2], "%zu", size);
    return words;
}

static char *as_command(char **words)
{
    static char command[8192];
    sprintf(command, "%s %s %s %s %s", words[0], words[1], words[2], words[3], words[4]);
    return command;
}

TEST_ON(EVERYWHERE | LATE, parent_and_child_share_unread_bytes_and_the_last_promotes_again)
{
    struct pair pair = pair_open();
    put_unread(pair, 1000);
    get(pair.b, 0, 100);
    EQUAL(status_of(IN_CHILD(get(pair.b, 100, 400); put(pair.a, 1000, 100))), 0);
    put(pair.a, 1100, 100);
    get(pair.b, 500, 700);
    promote(pair);
}

TEST_ON(EVERYWHERE | LATE, a_worker_promotes_what_its_parent_has_closed)
{
    struct pair pair = pair_fresh();
    pid_t worker = IN_CHILD(promote(pair));
    close(pair.a);
    close(pair.b);
    EQUAL(status_of(worker), 0);
}

TEST_ON(EVERYWHERE, a_socket_that_two_processes_hold_stays_on_tcp)
{
    struct pair pair = pair_open();
    pid_t holder = IN_CHILD(pause());
    for (int i = 0; i < 100; i++)
        CHECK(!is_fast(pair.a, pair.b));
    kill(holder, SIGKILL);
}

static int exec_words(void *words)
{
    return execv(*(char **)words, words);
}

static void run_reader(int way, int fd, size_t at)
{
    char **words = reading("get", way == 3 ? 9 : fd, at, 100);
    posix_spawn_file_actions_t actions;
    pid_t pid = 0;
    if (way == 0) {
        pid = IN_CHILD(execv(*words, words));
    } else if (way == 1) {
        pid = IN_CHILD(execle(*words, *words, "get", words[2], words[3], words[4], NULL, NULL));
    } else if (way == 2) {
        /* NOLINTNEXTLINE(clang-analyzer-security.insecureAPI.vfork,cert-pos33-c) */
        if (!(pid = vfork())) {
            execv(*words, words);
            _exit(127);
        }
    } else if (way == 3) {
        EQUAL(fcntl(fd, F_SETFD, FD_CLOEXEC), 0);
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, fd, 9);
        EQUAL(posix_spawn(&pid, *words, &actions, NULL, words, environ), 0);
        posix_spawn_file_actions_destroy(&actions);
    } else if (way == 4) {
        EQUAL(system(as_command(words)), 0); /* NOLINT(cert-env33-c) */
    } else if (way == 5) {
        EQUAL(pclose(popen(as_command(words), "r")), 0); /* NOLINT(cert-env33-c) */
    } else if (way == 6) {
        static _Alignas(16) char stack[64 * KIB];
        pid = clone(exec_words, stack + sizeof stack, CLONE_VM | CLONE_VFORK | SIGCHLD, words);
    } else if (!(pid = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0))) {
        execv(*words, words);
    }
    CHECK(!pid || status_of(pid) == 0);
}

TEST_ON(EVERYWHERE, each_way_to_start_a_program_hands_it_the_unread_bytes)
{
    for (int way = 0; way < 8; way++) {
        note("way %d", way);
        struct pair pair = pair_open();
        put_unread(pair, 350);
        run_reader(way, pair.b, 0);
        get(pair.b, 100, 100);
        put(pair.a, 350, 150);
        run_reader(way, pair.b, 200);
        run_reader(way, pair.b, 300);
        get(pair.b, 400, 100);
        close(pair.a);
        get_end(pair.b);
        close(pair.b);
    }
}

TEST_ON(EVERYWHERE, a_program_reads_unread_bytes_from_its_standard_input)
{
    struct pair pair = pair_open();
    char **words = reading("stdin", 0, 0, 20000);
    put_unread(pair, 10000);
    pid_t pid = IN_CHILD(dup2(pair.b, 0); execv(*words, words));
    put(pair.a, 10000, 10000);
    EQUAL(status_of(pid), 0);
}

TEST_ON(EVERYWHERE, a_failed_exec_leaves_the_socket_as_it_was)
{
    struct pair pair = pair_open();
    put_unread(pair, 100);
    FAILS(execl("/nonexistent", "x", NULL), ENOENT);
    put(pair.a, 100, 100);
    get(pair.b, 0, 200);
    EQUAL(getsockname(pair.b, &(struct sockaddr){0}, &(socklen_t){sizeof(struct sockaddr)}), 0);
}

TEST_ON(NOW, a_program_that_cannot_get_the_unread_bytes_gets_a_reset)
{
    struct pair pair = pair_open();
    char **words = reading("get", pair.b, 0, 100);
    put_unread(pair, 100);
    /* The loader cannot find this library, as it would ignore it in a set-uid program. */
    char *variables[] = {"LD_PRELOAD=/nonexistent/libverbline-run.so", NULL};
    pid_t pid = IN_CHILD(close(2); execve(*words, words, variables));
    put(pair.a, 100, 100);
    EQUAL(WEXITSTATUS(status_of(pid)), ECONNRESET);
    get(pair.b, 0, 200);
}

TEST_ON(EVERYWHERE, a_passed_socket_brings_its_unread_bytes)
{
    int channel[2];
    EQUAL(socketpair(AF_UNIX, SOCK_STREAM, 0, channel), 0);
    pid_t receiver = IN_CHILD(int fd = take(channel[1]); get(fd, 50, 150); put(fd, 0, 100));
    struct pair pair = pair_open();
    put_unread(pair, 100);
    get(pair.b, 0, 50);
    pass(channel[0], pair.b);
    close(pair.b);
    put(pair.a, 100, 100);
    get(pair.a, 0, 100);
    EQUAL(status_of(receiver), 0);
    get_end(pair.a);
}

static void echo_once(int fd)
{
    get(fd, 0, 100);
    put(fd, 0, 100);
}

/* Returns a connection to a child, which runs `then` once the connection has left TCP. */
static int connect_to_child(void (*then)(int fd), pid_t *pid)
{
    struct pair pair = pair_fresh();
    char go;
    *pid = IN_CHILD(close(pair.a);
                    while (recv(pair.b, &go, 1, MSG_PEEK) == 1 && go != '!') echo_once(pair.b);
                    EQUAL(read(pair.b, &go, 1), 1); then(pair.b));
    close(pair.b);
    int64_t end = now_ms() + 5000;
    for (int fast = 0; fast < 3; CHECK(now_ms() < end))
        fast += is_fast(pair.a, pair.a) || !(mode & PROMOTED);
    EQUAL(write(pair.a, "!", 1), 1);
    return pair.a;
}

static void write_and_die(int fd)
{
    put(fd, 0, 300000);
    raise(SIGKILL);
}

TEST_ON(EVERYWHERE, a_killed_writers_bytes_reach_a_reader_that_then_forks_or_execs)
{
    for (int way = 0; way < 3; way++) {
        note("way %d", way);
        pid_t writer;
        int fd = connect_to_child(write_and_die, &writer);
        EQUAL(status_of(writer), SIGKILL);
        char **words = reading("get", fd, 0, 300000);
        if (way == 0)
            get(fd, 0, 300000);
        else
            EQUAL(status_of(IN_CHILD(way == 1 ? get(fd, 0, 300000) : (void)execv(*words, words))),
                  0);
        get_end(fd);
        close(fd);
    }
}

static void write_and_stop(int fd)
{
    put(fd, 0, 300000);
    raise(SIGSTOP);
}

TEST_ON(EVERYWHERE, a_stopped_writer_does_not_hold_up_a_fork)
{
    pid_t writer;
    int fd = connect_to_child(write_and_stop, &writer);
    EQUAL(waitpid(writer, NULL, WUNTRACED), writer);
    EQUAL(status_of(IN_CHILD(get(fd, 0, 300000))), 0);
}

/* Pacing holds the wake-ups back in TCP, so the fork waits for them. libc's own function sets it,
 * because a paced socket would leave its lanes. */
TEST_ON(PLAIN | NOW, a_process_that_is_stopped_during_a_fork_loses_nothing)
{
    __typeof__(setsockopt) *set = dlsym(dlopen("libc.so.6", RTLD_NOW), "setsockopt");
    int go[2];
    EQUAL(pipe(go), 0);
    pid_t stopper = IN_CHILD(close(go[1]), EQUAL(read(go[0], &(char){0}, 1), 0), usleep(200000),
                             kill(getppid(), SIGSTOP), usleep(2200000), kill(getppid(), SIGCONT));
    struct pair pair = pair_open();
    struct epoll_event event = {.events = EPOLLIN};
    int epoll = epoll_create1(0);
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.b, &event), 0);
    for (int i = 0; i < 5; i++)
        EQUAL(epoll_wait(epoll, &event, 1, 10), 0);
    int rate = mode == PLAIN ? 1000 : 1;
    EQUAL(set(pair.a, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof rate), 0);
    for (size_t at = 0; at < 2000; at += 100)
        put(pair.a, at, 100);
    close(go[1]);
    EQUAL(status_of(IN_CHILD()), 0);
    get(pair.b, 0, 2000);
    EQUAL(status_of(stopper), 0);
}

static void stop(int fd)
{
    (void)fd;
    raise(SIGSTOP);
}

TEST_ON(EVERYWHERE, writes_to_a_killed_reader_soon_fail)
{
    pid_t reader;
    int fd = connect_to_child(stop, &reader);
    EQUAL(waitpid(reader, NULL, WUNTRACED), reader);
    kill(reader, SIGKILL);
    status_of(reader);
    usleep(100000);
    put(fd, 0, 10);
    FAILS(send(fd, "xy", 2, MSG_NOSIGNAL), EPIPE);
}

TEST_ON(SAME_HOST, a_reader_that_is_killed_with_unread_bytes_resets)
{
    pid_t reader;
    int fd = connect_to_child(stop, &reader);
    EQUAL(waitpid(reader, NULL, WUNTRACED), reader);
    EQUAL(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), 0);
    put(fd, 0, 100);
    kill(reader, SIGKILL);
    FAILS(read(fd, &(char){0}, 1), ECONNRESET);
}

TEST_ON(NOW | LATE, ends_of_two_users_meet)
{
    if (geteuid())
        skip("it takes root");
    struct pair pair = pair_fresh();
    char go;
    IN_CHILD(close(pair.a); EQUAL(setuid(65534), 0);
             while (recv(pair.b, &go, 1, MSG_PEEK) == 1) echo_once(pair.b));
    close(pair.b);
    EQUAL(seteuid(1), 0);
    promote((struct pair){pair.a, pair.a});
}

TEST_ON(EVERYWHERE, after_a_system_call_filter_only_the_programs_calls_are_made)
{
    struct pair pair = pair_open(), unread = pair_open();
    int epoll = epoll_create1(0);
    EQUAL(epoll_ctl(epoll, EPOLL_CTL_ADD, pair.b, &(struct epoll_event){.events = EPOLLIN}), 0);
    put_unread(unread, 100);
#define KILL_FOR(name)                                                                             \
    BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)
    struct sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                                  KILL_FOR(memfd_create),
                                  KILL_FOR(accept4),
                                  KILL_FOR(socketpair),
#ifdef SYS_epoll_wait
                                  KILL_FOR(epoll_pwait),
#endif
                                  KILL_FOR(getpid),
                                  BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    EQUAL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    EQUAL(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}), 0);
    get(unread.b, 0, 100);
    struct pair later = pair_fresh();
    for (int i = 0; i < 50; i++)
        CHECK(!is_fast(pair.a, pair.b) && !is_fast(later.a, later.b));
    EQUAL(epoll_wait(epoll, &(struct epoll_event){0}, 1, 1), 0);
    EQUAL(close(pair.a) + close(later.a), 0);
}

TEST_ON(EVERYWHERE, io_uring_sends_everything_back_to_tcp)
{
    struct pair pair = pair_open();
    syscall(SYS_io_uring_setup, 0, NULL);
    for (int i = 0; i < 50; i++)
        CHECK(!is_fast(pair.a, pair.b));
}
