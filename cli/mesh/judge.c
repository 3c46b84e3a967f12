/* A pair is slow beside its like: those on the same path, and within or between hosts as it is. */
#include <stdlib.h>
#include <string.h>

#include "mesh.h"

/* By whether on one host, where figures also vary with the cores that the two ranks got. */
static const double latency_factor[2] = {3, 4}, bandwidth_factor[2] = {2, 4};

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The better quartile. One bad rank of four spoils half the pairs, and with them the median. */
static struct figures find_typical(const struct mesh *mesh, enum vbl_path_kind path, bool near,
                                   double *latencies, double *bandwidths)
{
    size_t count = 0;
    for (struct pair pair = {0}; pair.from < mesh->launcher.ranks; pair.from++)
        for (pair.to = 0; pair.to < mesh->launcher.ranks; pair.to++) {
            const struct figures *figures = figures_of(mesh, pair);
            if (figures->path != path || on_one_host(mesh, pair) != near)
                continue;
            latencies[count] = figures->p50_us;
            bandwidths[count++] = figures->mib_per_s;
        }
    if (!count)
        return (struct figures){0};
    qsort(latencies, count, sizeof *latencies, ascending);
    qsort(bandwidths, count, sizeof *bandwidths, ascending);
    return (struct figures){.p50_us = latencies[count / 4],
                            .mib_per_s = bandwidths[count - 1 - count / 4]};
}

bool judge_prepare(struct mesh *mesh)
{
    size_t most = (size_t)mesh->launcher.ranks * mesh->launcher.ranks;
    double *room = calloc(2 * most, sizeof *room);
    if (!room)
        return false;
    for (unsigned path = VBL_SHM; path <= VBL_TCP; path <<= 1)
        for (int near = 0; near < 2; near++)
            mesh->typical[path][near] = find_typical(mesh, path, near, room, room + most);
    free(room);
    return true;
}

static const char *reason_of(const struct mesh *mesh, struct pair pair)
{
    return (const char *)mesh->rows[pair.from] + figures_of(mesh, pair)->reason_at;
}

unsigned judge(const struct mesh *mesh, struct pair pair)
{
    const struct figures *figures = figures_of(mesh, pair);
    if (pair.from == pair.to)
        return 0;
    if (!figures->path)
        return MARK_FAILED;
    bool near = on_one_host(mesh, pair);
    const struct figures *typical = &mesh->typical[figures->path][near];
    unsigned marks = *reason_of(mesh, pair) ? MARK_FELL_BACK : 0;
    if (figures->p50_us > typical->p50_us * latency_factor[near])
        marks |= MARK_LATENCY;
    if (figures->mib_per_s < typical->mib_per_s / bandwidth_factor[near])
        marks |= MARK_BANDWIDTH;
    return marks;
}

void judge_explain(const struct mesh *mesh, struct pair pair, unsigned marks, char *to, size_t size)
{
    const struct figures *figures = figures_of(mesh, pair);
    bool near = on_one_host(mesh, pair);
    const struct figures *typical = &mesh->typical[figures->path][near];
    const char *path = vbl_path_name(figures->path), *where = near ? "in a host" : "between hosts";
    snprintf(to, size, "%s", marks & (MARK_FAILED | MARK_FELL_BACK) ? reason_of(mesh, pair) : "");
    size_t used = strlen(to);
    if (marks & MARK_LATENCY)
        snprintf(to + used, size - used, "%slatency is over %.0f times the %.2f us of %s %s",
                 used ? "; " : "", latency_factor[near], typical->p50_us, path, where);
    used = strlen(to);
    if (marks & MARK_BANDWIDTH)
        snprintf(to + used, size - used, "%sbandwidth is under 1/%.0f of the %.1f MiB/s of %s %s",
                 used ? "; " : "", bandwidth_factor[near], typical->mib_per_s, path, where);
}
