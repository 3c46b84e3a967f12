#include "forward_metrics.h"

static void count_traffic(struct side_counts *counts, const vbl_conn *conn)
{
    struct vbl_counters counters = VBL_INIT(counters);
    vbl_conn_counters(conn, &counters);
    counts->made++;
    counts->sent += counters.bytes_sent;
    counts->received += counters.bytes_received;
}

void side_count_open(struct side_counts *counts, const vbl_conn *conn)
{
    if (!conn)
        return;
    count_traffic(counts, conn);
    counts->open++;
    counts->queued += vbl_queued(conn);
}

void side_count_closed(struct side_counts *counts, const vbl_conn *conn, bool failed)
{
    count_traffic(counts, conn);
    counts->failed += failed;
}

void side_put(const struct side_counts *counts, const char *labels, vbl_metrics *page)
{
    const struct {
        const char *name, *type, *help;
        uint64_t value;
    } series[] = {
        {"verbline_forward_connections", "gauge", "Connections now.", counts->open},
        {"verbline_forward_opened_total", "counter", "Connections that were begun.", counts->made},
        {"verbline_forward_errors_total", "counter", "Connections that failed.", counts->failed},
        {"verbline_forward_sent_bytes_total", "counter", "Payload sent.", counts->sent},
        {"verbline_forward_received_bytes_total", "counter", "Payload received.", counts->received},
        {"verbline_forward_queued_bytes", "gauge", "Bytes not yet acknowledged.", counts->queued}};
    for (size_t i = 0; i < sizeof series / sizeof *series; i++)
        vbl_metrics_put(page, series[i].name, series[i].type, series[i].help, labels,
                        (double)series[i].value);
}
