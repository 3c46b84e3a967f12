/* What is in the rings, and a peer that abuses them. */
#include "rig.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

/* Both ends map the same memory, so either mapping serves to play the bad peer. */
static uint32_t *find_rings(size_t *size)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512] = "", *rest;
    CHECK(maps);
    while (!strstr(line, "memfd:verbline"))
        CHECK(fgets(line, sizeof line, maps));
    fclose(maps);
    uintptr_t from = strtoull(line, &rest, 16);
    *size = strtoull(rest + 1, NULL, 16) - from;
    return (uint32_t *)from;
}

TEST_ON(ON_SHM &UNKEYED, light_use_leaves_most_of_the_rings_untouched)
{
    static unsigned char resident[2048];
    size_t size, pages = 0;
    connect_with(NULL, NULL);
    for (int i = 0; i < 2000; i++) {
        exchange(2000);
        UNTIL(!turn(&client, 0) && !turn(&server, 0));
    }
    void *rings = find_rings(&size);
    OK(mincore(rings, size, resident));
    for (size_t i = 0; i < COUNT(resident); i++)
        pages += resident[i] & 1;
    AT_MOST(pages * (size_t)getpagesize(), size / 4);
}

static int closed, damaged;

static bool touch_everything(struct end *end, struct vbl_event *event)
{
    static char copy[100000];
    (void)end;
    if (event->type == VBL_MESSAGE) {
        AT_MOST(event->size, sizeof copy);
        if (event->size)
            memcpy(copy, event->data, event->size);
    }
    closed += event->type == VBL_CLOSED;
    damaged += event->type == VBL_CLOSED && event->status == -EPROTO;
    return true;
}

/* Spoils a share of the words that are in use, as those are the ones that will be read. */
static void scribble(uint32_t *words, size_t size, uint64_t *state)
{
    uint64_t rarity = 1 + next_random(state) % 16;
    for (size_t i = 0; i < size / sizeof *words; i++)
        if (words[i] && next_random(state) % rarity == 0)
            words[i] = (uint32_t)next_random(state) >> next_random(state) % 32;
}

TEST_ON(ON_SHM, scribbled_rings_harm_only_their_connection)
{
    static const char zeros[3000];
    listen_with(OPTIONS(.max_message = 100000));
    for (uint64_t seed = 0; seed < 200; seed++) {
        uint64_t state = seed;
        size_t size;
        note("seed %d", (int)seed);
        dial_with(NULL);
        establish();
        uint32_t *words = find_rings(&size);
        client.handler = server.handler = touch_everything;
        closed = 0;
        for (int round = 0; round < 4 && !closed; round++) {
            for (int i = 0; i < 20; i++)
                vbl_send(i % 2 ? client.conn : server.conn, zeros,
                         next_random(&state) % sizeof zeros, i % 3 ? VBL_MORE : 0);
            if (round == 0)
                scribble(words, size, &state);
            turn(&client, 0);
            turn(&server, 0);
        }
        vbl_abort(client.conn);
        vbl_abort(server.conn);
        UNTIL(closed == 2);
        client.handler = server.handler = NULL;
    }
    CHECK(damaged > 0);
    dial_with(NULL);
    establish();
    exchange(100000);
}

static int offer(int memory)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "verbline/%s",
                          server.address + strlen("shm://"));
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    EQUAL(connect(fd, (struct sockaddr *)&address,
                  offsetof(struct sockaddr_un, sun_path) + 1 + length),
          0);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof memory)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){"\1", 1}, .msg_iovlen = 1};
    if (memory >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        *CMSG_FIRSTHDR(&message) =
            (struct cmsghdr){CMSG_LEN(sizeof memory), SOL_SOCKET, SCM_RIGHTS};
        memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &memory, sizeof memory);
    }
    EQUAL(sendmsg(fd, &message, 0), 1);
    return fd;
}

static int memory_of(size_t size, int seals)
{
    int memory = memfd_create("offer", MFD_ALLOW_SEALING);
    CHECK(ftruncate(memory, (off_t)size) == 0 && fcntl(memory, F_ADD_SEALS, seals) == 0);
    return memory;
}

/* Mapping any of these would let the peer cause a SIGBUS. */
TEST_ON(ON_SHM, unsafe_memory_is_refused)
{
    size_t size;
    connect_with(NULL, OPTIONS(.timeout_ms = 600000));
    find_rings(&size);
    const int offers[] = {-1, open("/dev/null", O_RDWR), memory_of(size, 0),
                          memory_of(4096, F_SEAL_SHRINK | F_SEAL_GROW)};
    int before = open_descriptors();
    for (size_t i = 0; i < COUNT(offers); i++) {
        note("offer %zu", i);
        int fd = offer(offers[i]);
        UNTIL(hung_up(fd));
        close(fd);
    }
    UNTIL(open_descriptors() == before);
    QUIET(&server);
    exchange(100);
}
