/* The ranks meet as in a tournament: in each round every one has a single partner. A fence ends
 * each step, and whoever waits at it serves meanwhile. */
#include "mesh.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "../commands.h"
#include "../report.h"

#define DEFAULT_TIME_MS 100

/* Pairs that look slow, to be measured again. */
struct suspects {
    size_t count;
    struct pair pairs[];
};

/* Functions that return bool have said what went wrong, unless the session was stopped. */

static bool no_memory(void)
{
    fail("out of memory");
    return false;
}

static bool differs(unsigned rank)
{
    fail("rank %u runs a different verbline (start the same program on every host)", rank);
    return false;
}

/* Returns the fence's state, which is still 0 if the time has run out. */
static int serve_for(struct mesh *mesh, uint64_t ms)
{
    struct session *session = mesh->session;
    uint64_t end = now_ns() + ms * MS;
    int state;
    while (!(state = mesh->launcher.fence_state()) && now_ns() < end) {
        const struct vbl_event *event = session_next_by(session, end);
        if (event)
            probe_serve(mesh, event);
        else if (session->stopped || session->broken)
            return -1;
    }
    return state;
}

/* A launcher need not notice that a rank has died, and cannot know that one is frozen. So when a
 * fence is overdue, each rank calls on the next, and the one that gets no answer ends the job. */
static int find_missing_rank(struct mesh *mesh, uint64_t waited_ms)
{
    unsigned next = (mesh->launcher.rank + 1) % mesh->launcher.ranks;
    const struct card *card = mesh->cards[next];
    char reason[MESH_REASON];
    bool missing = card && !card->error && !probe_answers(mesh, next, reason);
    int state = serve_for(mesh, missing || !card ? 0 : 3 * waited_ms);
    if (state || mesh->session->stopped)
        return state;
    if (missing)
        fail("rank %u on %s has died or is stuck: %s", next, card->host, reason);
    else
        fail("a rank %s (see whether all ranks run, or raise --timeout)",
             card ? "has died or is stuck" : "has not joined");
    mesh->launcher.end_job();
    return -1;
}

static bool fence(struct mesh *mesh, bool share)
{
    if (!mesh->launcher.start_fence(mesh->session->loop, share))
        return false;
    uint64_t patience_ms = probe_limit_ms(mesh) + (uint64_t)mesh->session->args->timeout_ms;
    int state = serve_for(mesh, patience_ms);
    return (state ? state : find_missing_rank(mesh, patience_ms)) > 0;
}

static bool share(struct mesh *mesh, const char *key, const void *data, size_t size)
{
    return mesh->launcher.put(key, data, size) && fence(mesh, true);
}

static bool swap_cards(struct mesh *mesh)
{
    card_make(mesh);
    mesh->most_addresses = 1;
    if (!share(mesh, "verbline.card", &mesh->card, sizeof mesh->card))
        return false;
    for (unsigned rank = 0; rank < mesh->launcher.ranks; rank++) {
        size_t size;
        if (!(mesh->cards[rank] = mesh->launcher.get(rank, "verbline.card", &size)))
            return false;
        if (!card_is_sound(mesh->cards[rank], size))
            return differs(rank);
        mesh->offered |= mesh->cards[rank]->paths;
        if (mesh->cards[rank]->address_count > mesh->most_addresses)
            mesh->most_addresses = mesh->cards[rank]->address_count;
    }
    return true;
}

/* With an odd number of ranks, one is its own partner and rests. */
static unsigned partner_of(unsigned rank, unsigned ranks, unsigned round)
{
    unsigned circle = (ranks - 1) | 1;
    if (rank == circle)
        return round;
    unsigned partner = (2 * round + circle - rank) % circle;
    return partner == rank && circle < ranks ? circle : partner;
}

/* A second measurement on the same path can only improve on the first. */
static bool measure(struct mesh *mesh, unsigned to)
{
    char reason[MESH_REASON] = "";
    struct figures before = mesh->row->to[to], now = probe(mesh, to, reason);
    if (before.path && before.path == now.path) {
        if (before.p50_us < now.p50_us)
            now.p50_us = before.p50_us;
        if (before.mib_per_s > now.mib_per_s)
            now.mib_per_s = before.mib_per_s;
    }
    return row_set(&mesh->row, mesh->launcher.ranks, to, now, reason) || no_memory();
}

static bool measure_all(struct mesh *mesh)
{
    unsigned rank = mesh->launcher.rank, ranks = mesh->launcher.ranks;
    unsigned steps = 2 * ((ranks - 1) | 1);
    for (unsigned step = 0; step < steps; step++) {
        unsigned partner = partner_of(rank, ranks, step / 2);
        if (!rank)
            progress("mesh: step %u of %u", step + 1, steps);
        if ((step % 2 ? partner < rank : partner > rank) && !measure(mesh, partner))
            return false;
        if (!fence(mesh, false))
            return false;
    }
    return true;
}

/* Rank 0 gets every rank's row. PMIx does not promise to replace a value, so keys are used once. */
static bool gather(struct mesh *mesh, const char *key)
{
    if (!share(mesh, key, mesh->row, mesh->row->size))
        return false;
    if (mesh->launcher.rank)
        return true;
    for (unsigned rank = 0; rank < mesh->launcher.ranks; rank++) {
        size_t size;
        free(mesh->rows[rank]);
        if (!(mesh->rows[rank] = mesh->launcher.get(rank, key, &size)))
            return false;
        if (!row_is_sound(mesh->rows[rank], size, mesh->launcher.ranks))
            return differs(rank);
    }
    return judge_prepare(mesh) || no_memory();
}

/* As many as one bad rank would spoil, so that this at most doubles the run. */
static bool name_suspects(struct mesh *mesh)
{
    unsigned ranks = mesh->launcher.ranks;
    size_t most = 2 * (size_t)ranks, size = sizeof(struct suspects) + most * sizeof(struct pair);
    struct suspects *suspects = calloc(1, size);
    if (!suspects)
        return no_memory();
    for (struct pair pair = {0}; pair.from < ranks; pair.from++)
        for (pair.to = 0; pair.to < ranks && suspects->count < most; pair.to++)
            if (judge(mesh, pair) & MARK_SLOW)
                suspects->pairs[suspects->count++] = pair;
    bool good = mesh->launcher.put("verbline.suspects", suspects, size);
    free(suspects);
    return good;
}

/* One at a time: a pair may have been slow only because others shared its link or its cores. */
static bool measure_suspects(struct mesh *mesh)
{
    if ((!mesh->launcher.rank && !name_suspects(mesh)) || !fence(mesh, true))
        return false;
    size_t size;
    struct suspects *suspects = mesh->launcher.get(0, "verbline.suspects", &size);
    bool good = suspects != NULL;
    for (size_t i = 0; good && i < suspects->count; i++) {
        struct pair pair = suspects->pairs[i];
        if (!mesh->launcher.rank)
            progress("mesh: slow pair %zu of %zu", i + 1, suspects->count);
        good = (pair.from != mesh->launcher.rank || measure(mesh, pair.to)) && fence(mesh, false);
    }
    free(suspects);
    return good;
}

/* A fence with no time limit, since the report may be going to a pager. */
static bool await_report(struct mesh *mesh)
{
    return mesh->launcher.start_fence(mesh->session->loop, false) &&
           serve_for(mesh, UINT64_MAX / MS / 2) > 0;
}

/* Rank 0 speaks for all. The others end only after it has, or the launcher might cut it off. */
static int run(struct mesh *mesh)
{
    const struct card *card = &mesh->card;
    bool speaks = !mesh->launcher.rank;
    int status = STATUS_OK;
    if (!swap_cards(mesh))
        return STATUS_FAILED;
    if (!mesh->offered) {
        if (speaks)
            status = (card->error == -EINVAL ? misuse : fail)("%s", card->why_not_listening);
    } else if (!measure_all(mesh) || !gather(mesh, "verbline.first") || !measure_suspects(mesh) ||
               !gather(mesh, "verbline.final")) {
        return STATUS_FAILED;
    } else if (speaks) {
        status = mesh_show(mesh);
    }
    return (speaks ? fence(mesh, false) : await_report(mesh)) ? status : STATUS_FAILED;
}

static int run_with_tables(struct mesh *mesh)
{
    unsigned ranks = mesh->launcher.ranks;
    mesh->cards = calloc(ranks, sizeof(struct card *));
    mesh->rows = calloc(ranks, sizeof(struct row *));
    mesh->row = row_new(ranks);
    bool made = mesh->cards && mesh->rows && mesh->row;
    int status = made ? run(mesh) : fail("out of memory");
    for (unsigned rank = 0; made && rank < ranks; rank++) {
        free(mesh->cards[rank]);
        free(mesh->rows[rank]);
    }
    free(mesh->cards);
    free(mesh->rows);
    free(mesh->row);
    return status;
}

static int run_mesh(struct session *session)
{
    const struct args *args = session->args;
    struct mesh mesh = {.session = session,
                        .time_ms = args->given & OPT(TIME) ? args->time_ms : DEFAULT_TIME_MS};
    if (args->address && address_parts(args->address).raw)
        return misuse("mesh takes no raw address");
    if (!launcher_join(&mesh.launcher))
        return STATUS_FAILED;
    int status = mesh.launcher.ranks < 2 ? misuse("mesh needs two ranks or more (try -n 2)")
                                         : run_with_tables(&mesh);
    mesh.launcher.leave();
    return session->stopped ? session_cut_short(session) : status;
}

static const struct operands listen_address = {0, 1, "[ADDRESS]", "one address at most"};

const struct command mesh_commands[] = {
    {"mesh", run_mesh, LINK_OPTIONS | OPT(TIME) | OPT(JSON), &listen_address,
     "measure every pair of ranks, under mpirun or srun",
     "Each rank listens on ADDRESS. To measure RDMA within a host too, set "
     "VERBLINE_PATHS=rdma,tcp.",
     "  mpirun -n 4 verbline mesh\n"
     "  srun --mpi=pmix -N 16 verbline mesh rdma://:0 --json\n"},
    {0},
};
