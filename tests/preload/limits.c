/* Descriptors and memory, and peers that misbehave. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "rig.h"

TEST_ON(EVERYWHERE, copies_of_a_descriptor_share_the_stream)
{
    struct pair pair = pair_open();
    int copies[] = {dup(pair.b), dup2(pair.b, 40), dup3(pair.b, 41, O_CLOEXEC),
                    fcntl(pair.b, F_DUPFD, 50)};
    put_unread(pair, 400);
    close(pair.b);
    for (size_t i = 0; i < COUNT(copies); i++) {
        get(copies[i], 100 * i, 100);
        if (i % 2)
            EQUAL(close_range((unsigned)copies[i], (unsigned)copies[i], 0), 0);
        else
            EQUAL(dup2(0, copies[i]), copies[i]);
    }
    get_end(pair.a);
}

TEST_ON(EVERYWHERE, a_closed_sockets_number_is_a_file_again)
{
    struct pair pair = pair_open();
    closefrom(pair.a);
    while (memfd_create("file", 0) < pair.a)
        ;
    put(pair.a, 0, 100);
    EQUAL(lseek(pair.a, 0, SEEK_END), 100);
}

TEST_ON(EVERYWHERE, so_it_is_after_a_close_that_went_past_us)
{
    struct pair pair = pair_open();
    int (*libcs_close)(int) = (int (*)(int))dlsym(dlopen("libc.so.6", RTLD_LAZY), "close");
    int tube[2], filler = dup(0);
    EQUAL(libcs_close(pair.b), 0);
    EQUAL(pipe(tube), 0);
    EQUAL(tube[0], pair.b);
    put(tube[1], 0, 100);
    get(tube[0], 0, 100);
    get_end(pair.a);
    close(filler);
}

TEST_ON(SAME_HOST, many_sockets_keep_unread_bytes_across_forks_and_spawns)
{
    EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){120, 120}), 0);
    struct pair pairs[25];
    for (size_t i = 0; i < COUNT(pairs); i++)
        put_unread(pairs[i] = pair_open(), 100);
    EQUAL(status_of(IN_CHILD(status_of(IN_CHILD()))), 0);
    EQUAL(system("true"), 0); /* NOLINT(cert-env33-c) */
    for (size_t i = 0; i < COUNT(pairs); i++)
        get(pairs[i].b, 0, 100);
}

static int count_free_descriptors(void)
{
    int fds[1024], count = 0;
    while ((fds[count] = open("/dev/null", O_RDONLY)) >= 0)
        count++;
    EQUAL(errno, EMFILE);
    for (int i = 0; i < count; i++)
        close(fds[i]);
    return count;
}

TEST_ON(EVERYWHERE, the_program_gets_every_descriptor_of_its_limit)
{
    EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, 100}), 0);
    int before = count_free_descriptors();
    struct pair pairs[6];
    for (size_t i = 0; i < COUNT(pairs); i++)
        pairs[i] = i % 2 ? pair_open() : pair_fresh();
    put_unread(pairs[1], 100);
    EQUAL(status_of(IN_CHILD()), 0);
    EQUAL(count_free_descriptors(), before - 2 * (int)COUNT(pairs));
    get(pairs[1].b, 0, 100);
}

TEST_ON(EVERYWHERE, every_number_is_the_programs_to_take_and_to_close)
{
    EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, 100}), 0);
    struct pair pair = pair_open(), fresh = pair_fresh();
    put_unread(pair, 100);
    for (int fd = 50; fd < 100; fd++) {
        FAILS(close(fd), EBADF);
        EQUAL(dup2(0, fd), fd);
        EQUAL(close(fd), 0);
    }
    closefrom(50);
    get(pair.b, 0, 100);
    promote(fresh);
}

TEST_ON(SAME_HOST, a_limit_on_file_sizes_kills_nobody)
{
    struct pair pair = pair_open();
    put_unread(pair, 10000);
    EQUAL(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1000, 1000}), 0);
    EQUAL(status_of(IN_CHILD(get(pair.b, 0, 5000))), 0);
    get(pair.b, 5000, 5000);
    for (int i = 0; i < 50; i++)
        CHECK(!is_fast(pair.a, pair.b));
}

/* Calls `visit` for each mapping of lanes. */
static size_t each_mapping(size_t (*visit)(uint8_t *bytes, size_t size))
{
    char line[512], *rest;
    size_t sum = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (fgets(line, sizeof line, maps)) {
        uintptr_t from = strtoul(line, &rest, 16), to = strtoul(rest + 1, NULL, 16);
        sum += strstr(line, "memfd:verbline") ? visit((uint8_t *)from, to - from) : 0;
    }
    fclose(maps);
    return sum;
}

static size_t resident(uint8_t *bytes, size_t size)
{
    static uint8_t pages[2048];
    size_t sum = 0, page = (size_t)getpagesize();
    EQUAL(mincore(bytes, size, pages), 0);
    for (size_t i = 0; i < size / page; i++)
        sum += pages[i] & 1;
    return sum;
}

/* Both ends map the same pages here, so they count twice. */
TEST_ON(NOW, lanes_stay_small_in_light_use_and_shrink_after_heavy_use)
{
    struct pair pair = pair_open();
    for (int i = 0; i < 5000; i++)
        CHECK(is_fast(pair.a, pair.b) && is_fast(pair.b, pair.a));
    AT_MOST(each_mapping(resident) / 2, 7);
    for (int i = 0; i < 10; i++) {
        put(pair.a, 0, MIB / 2);
        get(pair.b, 0, MIB / 2);
    }
    CHECK(each_mapping(resident) / 2 * (size_t)getpagesize() > MIB);
    EQUAL(poll(&(struct pollfd){pair.b, POLLIN, 0}, 1, 2500), 0);
    AT_MOST(each_mapping(resident) / 2, 8);
    CHECK(is_fast(pair.a, pair.b));
}

static uint64_t noise;

static size_t scribble(uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = noise ? (uint8_t)next_random(&noise) : 0;
    return 1;
}

TEST_ON(PROMOTED, a_peer_that_scribbles_on_the_lanes_is_reset)
{
    for (int seed = 0; seed < 12; seed++) {
        note("seed %d", seed);
        struct pair pair = pair_open();
        char bytes[1000];
        put_unread(pair, 100);
        noise = (uint64_t)seed;
        EQUAL(each_mapping(scribble), 2);
        ssize_t result = seed % 2 ? read(pair.b, bytes, sizeof bytes)
                                  : send(pair.b, bytes, sizeof bytes, MSG_NOSIGNAL);
        EQUAL(result, -1);
        CHECK(errno == ECONNRESET || errno == EPIPE);
        FAILS(read(pair.a, bytes, sizeof bytes), ECONNRESET);
        close(pair.a);
        close(pair.b);
    }
}

static struct sockaddr_un meeting_place(struct pair pair, socklen_t *size)
{
    struct sockaddr_in a = {0}, b = {0};
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    EQUAL(getsockname(pair.a, (struct sockaddr *)&a, &(socklen_t){sizeof a}), 0);
    EQUAL(getsockname(pair.b, (struct sockaddr *)&b, &(socklen_t){sizeof b}), 0);
    *size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1) +
            (socklen_t)sprintf(name.sun_path + 1, "verbline-run/1/127.0.0.1:%d/127.0.0.1:%d",
                               ntohs(a.sin_port), ntohs(b.sin_port));
    return name;
}

static struct msghdr two_descriptors(int **fds)
{
    static _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
    static char byte;
    static struct iovec part = {&byte, 1};
    *(struct cmsghdr *)control =
        (struct cmsghdr){CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    *fds = (int *)CMSG_DATA((struct cmsghdr *)control);
    return (struct msghdr){.msg_iov = &part,
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = sizeof control};
}

/* The stranger takes the name first, is asked, and tries the genuine proof on lanes of its own. */
TEST_ON(LATE, a_stranger_cannot_answer_for_the_other_end)
{
    struct pair pair = pair_fresh();
    socklen_t size;
    struct sockaddr_un name = meeting_place(pair, &size);
    int box = socket(AF_UNIX, SOCK_DGRAM, 0), *fds, answers = 0;
    EQUAL(bind(box, (struct sockaddr *)&name, size), 0);
    for (int i = 0; i < 200; i++) {
        CHECK(!is_fast(pair.a, pair.b));
        struct msghdr letter = two_descriptors(&fds);
        if (recvmsg(box, &letter, MSG_DONTWAIT) < 0)
            continue;
        int asker = fds[0];
        fds[0] = memfd_create("verbline", MFD_ALLOW_SEALING);
        EQUAL(ftruncate(fds[0], 4096 + 2 * (4096 + 2 * MIB + 64 * KIB)), 0);
        EQUAL(fcntl(fds[0], F_ADD_SEALS, F_SEAL_SHRINK), 0);
        answers += sendmsg(asker, &letter, MSG_NOSIGNAL) == 1;
    }
    CHECK(answers >= 2);
    EQUAL(mappings_of_lanes(), 0);
}

TEST_ON(LATE, a_stranger_cannot_ask_for_the_other_end)
{
    struct pair pair = pair_fresh(), own = pair_fresh();
    socklen_t size;
    struct sockaddr_un name = meeting_place(pair, &size);
    for (size_t at = 0; at < 20; at++)
        put(pair.a, at, 1);
    int post = socket(AF_UNIX, SOCK_DGRAM, 0), ends[2], *fds;
    struct msghdr letter = two_descriptors(&fds);
    struct stat file;
    EQUAL(connect(post, (struct sockaddr *)&name, size), 0);
    EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends), 0);
    EQUAL(fstat(fds[0] = ends[1], &file), 0);
    fds[1] = epoll_create1(0);
    EQUAL(epoll_ctl(fds[1], EPOLL_CTL_ADD, own.b, &(struct epoll_event){.data.u64 = file.st_ino}),
          0);
    EQUAL(sendmsg(post, &letter, 0), 1);
    close(ends[1]);
    for (size_t at = 20; at < 40; at++)
        put(pair.a, at, 1);
    EQUAL(recv(ends[0], &(char){0}, 1, MSG_DONTWAIT), 0);
    get(pair.b, 0, 40);
    promote(pair);
}
