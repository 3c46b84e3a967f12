/* Moves batches until SIGTERM, and checks every byte of each: striped own|use ADDRESS
 *
 * The user writes a batch with a message. The owner checks it, stores other bytes and answers. The
 * user reads those. No two turns have the same bytes, so a slice that lands late is seen. */
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <verbline/verbline.h>

enum { RANGES = 256, RANGE_WORDS = 2048, WORDS = RANGES * RANGE_WORDS, STRIDE = 77 };

static vbl_loop *loop;
static vbl_conn *conn;
static vbl_region *region;
static uint64_t words[WORDS];
static volatile sig_atomic_t stops;

static void stop(int signal)
{
    stops = signal;
}

static void must(int result)
{
    if (result < 0)
        errx(1, "%s", vbl_last_error());
}

/* Returns the next event of this type, or the connection's clean end. */
static struct vbl_event await(enum vbl_event_type type)
{
    for (struct vbl_event event;;) {
        must(vbl_wait(loop, &event, 1, -1));
        if (event.type == VBL_REFUSED || event.status < 0)
            errx(1, "event %d came with status %d", event.type, event.status);
        if (event.type == type || event.type == VBL_CLOSED)
            return event;
    }
}

/* Returns where the user's word lies at the owner. */
static size_t scattered(size_t index)
{
    return index / RANGE_WORDS * STRIDE % RANGES * RANGE_WORDS + index % RANGE_WORDS;
}

static void fill(uint64_t turn, bool at_owner)
{
    for (size_t i = 0; i < WORDS; i++)
        words[at_owner ? scattered(i) : i] = turn << 32 | i;
}

static void check(uint64_t turn, bool at_owner)
{
    for (size_t i = 0; i < WORDS; i++)
        if (words[at_owner ? scattered(i) : i] != (turn << 32 | i))
            errx(1, "word %zu of turn %llu is wrong", i, (unsigned long long)turn);
}

static void own(const char *address)
{
    vbl_listener *listener;
    uint64_t handle;
    must(vbl_listen(loop, address, NULL, &listener));
    warnx("listening on %s", address);
    must(vbl_accept(conn = await(VBL_REQUEST).conn, NULL, 0));
    await(VBL_CONNECTED);
    must(vbl_grant(conn, region, words, sizeof words, VBL_REMOTE_READ | VBL_REMOTE_WRITE, &handle));
    must(vbl_send(conn, &handle, sizeof handle, 0));
    for (uint64_t turn = 0; await(VBL_MESSAGE).type == VBL_MESSAGE; turn += 2) {
        check(turn, true);
        fill(turn + 1, true);
        must(vbl_send(conn, "", 0, 0));
    }
}

static struct vbl_counters counters(void)
{
    struct vbl_counters now = VBL_INIT(now);
    vbl_conn_counters(conn, &now);
    return now;
}

static void use(const char *address)
{
    static struct vbl_range ranges[RANGES];
    uint64_t handle;
    must(vbl_dial(loop, address, NULL, &conn));
    memcpy(&handle, await(VBL_MESSAGE).data, sizeof handle);
    for (size_t i = 0; i < RANGES; i++)
        ranges[i] = (struct vbl_range){region, &words[i * RANGE_WORDS], RANGE_WORDS * sizeof *words,
                                       handle, scattered(i * RANGE_WORDS) * sizeof *words};
    for (uint64_t turn = 0; !stops; turn += 2) {
        struct vbl_counters before = counters();
        struct vbl_batch_options options = VBL_INIT(options, .message = "");
        fill(turn, false);
        must(vbl_remote_writev(conn, ranges, RANGES, &options));
        await(VBL_MESSAGE);
        must(vbl_remote_readv(conn, ranges, RANGES, NULL));
        await(VBL_DONE);
        check(turn + 1, false);
        struct vbl_counters after = counters();
        warnx("whole, %s%s", after.rail_bytes > before.rail_bytes ? "striped" : "on one rail",
              after.rails_lost > before.rails_lost ? ", and a rail was lost" : "");
    }
    vbl_close(conn);
    await(VBL_CLOSED);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: striped own|use ADDRESS");
    (void)signal(SIGTERM, stop);
    must(vbl_loop_open(&loop, NULL));
    must(vbl_region_open(loop, words, sizeof words,
                         VBL_REMOTE_READ | VBL_REMOTE_WRITE | VBL_LOCAL_WRITE, &region));
    (strcmp(argv[1], "own") ? use : own)(argv[2]);
    vbl_loop_close(loop);
    return 0;
}
