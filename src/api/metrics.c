/* Counters as text, in Prometheus's format. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/families.h"
#include "conn/conn.h"

#define MAX_PEERS 256 /* Peers choose their own names, so there could be any number. */
/* A byte of a label takes at most 5 in the text. */
#define LABELS_MAX (64 + 5 * (VBL_ADDRESS_MAX + VBL_NODE_MAX + VBL_TEXT_MAX))
#define LINE_EXTRA 64   /* A peer's line takes this beyond its labels. */
#define FIXED_TEXT 4096 /* All the other lines fit in this. */

/* The open connections that have the same labels. */
struct group {
    uint64_t connections, queued;
    char labels[];
};

struct vbl_metrics {
    struct vbl_counters sum;
    uint64_t by_rank[VBL_KINDS + 1]; /* The last is for those that are resuming. */
    uint64_t unlisted;
    size_t count;
    uint32_t hashes[MAX_PEERS];
    struct group *groups[MAX_PEERS];
    struct vbl_families extra;
    char *text;
};

#define FIELD(name) #name, offsetof(struct vbl_counters, name)

static const struct family {
    const char *name;
    size_t offset;
    bool gauge;
    const char *help;
} families[] = {
    {FIELD(messages_sent), false, "Messages sent."},
    {FIELD(messages_received), false, "Messages received."},
    {"sent_bytes", offsetof(struct vbl_counters, bytes_sent), false, "Payload sent."},
    {"received_bytes", offsetof(struct vbl_counters, bytes_received), false, "Payload received."},
    {FIELD(doorbells), false, "Transfers handed to a device, a socket or a ring."},
    {FIELD(credit_stalls), false, "Times that data had to wait for the peer's credit."},
    {FIELD(handshake_errors), false, "Paths that failed to come up or were turned away."},
    {FIELD(transfers), false, "Reads and writes of a peer's memory that succeeded."},
    {FIELD(direct_bytes), false, "Bytes moved without the path's buffers."},
    {FIELD(lent_bytes), false, "Bytes of messages that were lent where they lay."},
    {FIELD(rail_bytes), false, "Bytes read or written on extra rails."},
    {FIELD(rails_lost), false, "Extra rails that were lost."},
    {FIELD(extra_rails), true, "Rails beside the main paths."},
    {FIELD(queue_pairs), true, "Queue pairs; on XRC, paths."},
    {FIELD(connections), true, "Connections, at any stage."},
    {FIELD(pinned_bytes), true, "Memory that is registered with RDMA devices."},
};

static uint64_t *value_in(struct vbl_counters *counters, const struct family *family)
{
    return (uint64_t *)((char *)counters + family->offset);
}

/* ---- Gathering ---- */

int vbl_metrics_open(vbl_metrics **metrics)
{
    *metrics = calloc(1, sizeof **metrics);
    if (!*metrics)
        return VBL_NO_MEMORY();
    vbl_list_init(&(*metrics)->extra.all);
    return 0;
}

void vbl_metrics_close(vbl_metrics *metrics)
{
    if (!metrics)
        return;
    for (size_t i = 0; i < metrics->count; i++)
        free(metrics->groups[i]);
    vbl_families_free(&metrics->extra);
    free(metrics->text);
    free(metrics);
}

/* The format wants UTF-8, which a peer's bytes need not be: all but printable ASCII reads \xNN. */
static char *put_label(char *to, const char *before, struct vbl_span value)
{
    to += snprintf(to, strlen(before) + 2, "%s\"", before);
    for (size_t i = 0; i < value.size; i++) {
        uint8_t byte = value.data[i];
        if (byte == '\\' || byte == '"')
            *to++ = '\\';
        if (byte < ' ' || byte > '~')
            to += snprintf(to, 6, "\\\\x%02x", byte);
        else
            *to++ = (char)byte;
    }
    *to++ = '"';
    *to = 0;
    return to;
}

/* Returns NULL if there is no room for another. */
static struct group *group_for(vbl_metrics *metrics, const char *labels)
{
    uint32_t hash = 0;
    for (const char *c = labels; *c; c++)
        hash = hash * 31 + (uint8_t)*c;
    for (size_t i = 0; i < metrics->count; i++)
        if (metrics->hashes[i] == hash && !strcmp(metrics->groups[i]->labels, labels))
            return metrics->groups[i];
    size_t size = strlen(labels) + 1;
    struct group *group = metrics->count < MAX_PEERS ? calloc(1, sizeof *group + size) : NULL;
    if (!group)
        return NULL;
    memcpy(group->labels, labels, size);
    metrics->hashes[metrics->count] = hash;
    return metrics->groups[metrics->count++] = group;
}

static void add_conn(vbl_metrics *metrics, const vbl_conn *conn)
{
    enum vbl_path_kind path = conn->links.active ? conn->diag.path.kind : 0;
    metrics->by_rank[vbl_rank(path)]++;
    /* The port is left out, since it differs for each connection. */
    const char *remote = conn->diag.path.remote;
    const char *colon = strstr(remote, "://") ? NULL : strrchr(remote, ':');
    struct vbl_span host = {(const uint8_t *)remote,
                            colon ? (size_t)(colon - remote) : strlen(remote)};
    char labels[LABELS_MAX], *to = put_label(labels, "host=", host);
    to = put_label(to, ",node=", vbl_span_of(conn->params.peer_node));
    to = put_label(to, ",path=", vbl_span_of(vbl_path_name(path)));
    bool missed = path && vbl_is_better(VBL_RDMA, path);
    const char *why_not = missed ? conn->diag.why_not[vbl_rank(VBL_RDMA)] : "";
    put_label(to, ",why_not_rdma=", vbl_span_of(why_not));
    struct group *group = group_for(metrics, labels);
    metrics->unlisted += !group;
    if (group) {
        group->connections++;
        group->queued += vbl_queued(conn);
    }
}

void vbl_metrics_add(vbl_metrics *metrics, const vbl_loop *loop)
{
    VBL_ENTER(loop);
    struct vbl_counters counters = {.size = sizeof counters};
    vbl_loop_counters(loop, &counters);
    for (const struct family *family = families; family < families + VBL_COUNT(families); family++)
        *value_in(&metrics->sum, family) += *value_in(&counters, family);
    VBL_EACH (conn, vbl_conn, &vbl_conn_loop_of(loop)->conns, node)
        if (conn->status.state == VBL_CONN_OPEN || conn->status.state == VBL_CONN_RESUMING)
            add_conn(metrics, conn);
}

void vbl_metrics_put(vbl_metrics *metrics, const char *name, const char *type, const char *help,
                     const char *series, double value)
{
    vbl_families_put(&metrics->extra, name, type, help, series, value);
}

/* ---- The text ---- */

struct page {
    char *at, *end;
    char name[64]; /* This family is being written. */
};

static void put_head(struct page *page, const char *name, bool gauge, const char *help)
{
    vbl_print(page->name, sizeof page->name, "verbline_%s%s", name, gauge ? "" : "_total");
    vbl_print(page->at, (size_t)(page->end - page->at), "# HELP %s %s\n# TYPE %s %s\n", page->name,
              help, page->name, gauge ? "gauge" : "counter");
    page->at += strlen(page->at);
}

static void put_value(struct page *page, const char *labels, uint64_t value)
{
    vbl_print(page->at, (size_t)(page->end - page->at), "%s%s%s%s %" PRIu64 "\n", page->name,
              *labels ? "{" : "", labels, *labels ? "}" : "", value);
    page->at += strlen(page->at);
}

int vbl_metrics_text(vbl_metrics *metrics, const char **text)
{
    if (metrics->extra.has_failed)
        return VBL_FAIL(-ENOMEM, "a metric was over 1 KiB long, or memory ran out");
    size_t size = FIXED_TEXT + metrics->extra.text_size;
    for (size_t i = 0; i < metrics->count; i++)
        size += 2 * (strlen(metrics->groups[i]->labels) + LINE_EXTRA);
    free(metrics->text);
    metrics->text = malloc(size);
    if (!metrics->text)
        return VBL_NO_MEMORY();
    struct page page = {.at = metrics->text, .end = metrics->text + size};
    for (size_t i = 0; i < VBL_COUNT(families); i++) {
        put_head(&page, families[i].name, families[i].gauge, families[i].help);
        put_value(&page, "", *value_in(&metrics->sum, &families[i]));
    }
    put_head(&page, "path_connections", true, "Open connections by path; none while resuming.");
    for (unsigned rank = 0; rank <= VBL_KINDS; rank++) {
        char label[16];
        put_label(label, "path=", vbl_span_of(vbl_path_name(vbl_kind_at(rank))));
        put_value(&page, label, metrics->by_rank[rank]);
    }
    put_head(&page, "peer_connections", true, "Open connections by peer and path.");
    for (size_t i = 0; i < metrics->count; i++)
        put_value(&page, metrics->groups[i]->labels, metrics->groups[i]->connections);
    put_head(&page, "peer_queued_bytes", true, "Bytes that those peers have yet to acknowledge.");
    for (size_t i = 0; i < metrics->count; i++)
        put_value(&page, metrics->groups[i]->labels, metrics->groups[i]->queued);
    put_head(&page, "unlisted_connections", true, "Open connections that are not listed by peer.");
    put_value(&page, "", metrics->unlisted);
    vbl_families_print(&metrics->extra, page.at, (size_t)(page.end - page.at));
    *text = metrics->text;
    return 0;
}
