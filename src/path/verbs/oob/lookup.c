/* A search opens devices and asks their firmware, so a helper thread makes it. The paths of a loop
 * that want the same share one search, and for a short time its result.
 *
 * So on a host without RDMA-CM, a HOST:PORT listener offers a new device or address only from the
 * second hello after it has appeared. */
#include "path/verbs/oob/oob.h"

#define FRESH_FOR (1000 * VBL_MS)

struct lookup {
    struct vbl_list node; /* This is first, so that the list's owner can free it. */
    struct vbl_rdma *rdma;
    struct vbl_job job;
    struct vbl_list waiters;
    uint64_t done_at; /* Until this is set, the search is the helper's. */
    bool keeps_success;
    struct vbl_oob_search search;
};

static bool same_query(const struct vbl_oob_query *a, const struct vbl_oob_query *b)
{
    return vbl_ip_same_host(&a->ip, &b->ip) && !strcmp(a->device, b->device) &&
           a->port == b->port && a->gid_index == b->gid_index && a->tos == b->tos &&
           a->listens == b->listens;
}

static struct vbl_oob_query query_for(const union vbl_ip *ip, const char *device,
                                      const struct vbl_options *options)
{
    struct vbl_oob_query query = {.ip = *ip,
                                  .port = options->rdma_device_port,
                                  .gid_index = options->rdma_gid_index,
                                  .tos = options->tos};
    vbl_print(query.device, sizeof query.device, "%s", device);
    return query;
}

static struct lookup *find(struct vbl_rdma *rdma, const struct vbl_oob_query *query, bool done)
{
    VBL_EACH (each, struct lookup, &rdma->lookups, node)
        if (same_query(&each->search.query, query) && (each->done_at != 0) == done)
            return each;
    return NULL;
}

static void forget(struct lookup *lookup)
{
    if (lookup)
        vbl_list_remove(&lookup->node);
    free(lookup);
}

static void hand_over(const struct lookup *lookup, struct vbl_oob *oob)
{
    oob->port = lookup->search.port;
    if (!oob->qp.path.error.code)
        oob->qp.path.error = lookup->search.error;
    vbl_schedule(oob->qp.path.loop, &oob->task);
}

static void search(struct vbl_job *job)
{
    vbl_oob_search(&CONTAINER_OF(job, struct lookup, job)->search);
}

static void search_returned(struct vbl_job *job)
{
    struct lookup *lookup = CONTAINER_OF(job, struct lookup, job);
    const struct vbl_oob_query *query = &lookup->search.query;
    for (struct vbl_oob *oob; (oob = VBL_POP(struct vbl_oob, &lookup->waiters, waiting));)
        hand_over(lookup, oob);
    if (lookup->search.error.code && lookup->keeps_success) {
        forget(lookup);
        return;
    }
    forget(find(lookup->rdma, query, true));
    lookup->done_at = vbl_clock();
}

static struct lookup *add(struct vbl_rdma *rdma, const struct vbl_oob_query *query,
                          bool keeps_success, struct vbl_error *error)
{
    struct lookup *lookup = vbl_allocated(malloc(sizeof *lookup), error);
    if (!lookup)
        return NULL;
    *lookup = (struct lookup){.rdma = rdma,
                              .job = {.work = search, .done = search_returned},
                              .keeps_success = keeps_success,
                              .search.query = *query};
    vbl_list_init(&lookup->waiters);
    vbl_list_add(&rdma->lookups, &lookup->node);
    return lookup;
}

static void start(struct lookup *lookup, bool may_block)
{
    if (may_block || vbl_job_start(lookup->rdma->loop, &lookup->job)) {
        search(&lookup->job);
        search_returned(&lookup->job);
    }
}

void vbl_oob_find_port(struct vbl_oob *oob)
{
    struct vbl_path *path = &oob->qp.path;
    struct vbl_oob_query query = query_for(&path->local, oob->device, &oob->qp.options);
    struct vbl_rdma *rdma = vbl_rdma_get(path->loop, &path->error);
    struct lookup *lookup = rdma ? find(rdma, &query, true) : NULL;
    if (lookup && vbl_clock() - lookup->done_at < FRESH_FOR) {
        hand_over(lookup, oob);
    } else if (rdma && (lookup = find(rdma, &query, false))) {
        vbl_list_add(&lookup->waiters, &oob->waiting);
    } else if (rdma && (lookup = add(rdma, &query, true, &path->error))) {
        rdma->called_cm = true;
        vbl_list_add(&lookup->waiters, &oob->waiting);
        start(lookup, false);
    } else {
        vbl_schedule(path->loop, &oob->task);
    }
}

/* An open listener gets the last search's result, and starts the next. One on rdma-oob:// has
 * nothing else to offer, so it keeps its addresses and leaves it to each path to fail. */
static const struct vbl_ips *searched_ips(struct vbl_loop *loop, const struct vbl_endpoint *at,
                                          struct vbl_error *error)
{
    struct vbl_oob_query query = query_for(&at->ip, at->device, at->options);
    query.listens = true;
    struct vbl_rdma *rdma = vbl_rdma_get(loop, error);
    if (!rdma)
        return NULL;
    if (at->may_block || !find(rdma, &query, false)) {
        struct lookup *next = add(rdma, &query, at->named && !at->may_block, error);
        if (!next)
            return NULL;
        start(next, at->may_block);
    }
    const struct lookup *last = find(rdma, &query, true);
    if (last && !last->search.error.code)
        return &last->search.ips;
    if (last)
        *error = last->search.error;
    else
        vbl_no_device_for(error, &at->ip);
    return NULL;
}

int vbl_oob_addresses(struct vbl_loop *loop, const struct vbl_endpoint *at, struct vbl_ips *ips,
                      struct vbl_error *error)
{
    ips->count = 0;
    if (vbl_oob_check_devices(error))
        return error->code;
    /* If RDMA-CM has found them, they are the same. */
    const struct vbl_ips *found = at->known_ips ? at->known_ips : searched_ips(loop, at, error);
    if (!found)
        return error->code;
    *ips = *found;
    for (size_t i = 0; i < ips->count; i++)
        vbl_ip_set_port(&ips->at[i], vbl_ip_port(&at->ip));
    return 0;
}
