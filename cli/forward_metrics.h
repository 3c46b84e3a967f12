/* forward --metrics counts its two sides apart. */
#ifndef CLI_FORWARD_METRICS_H
#define CLI_FORWARD_METRICS_H

#include <verbline/verbline.h>

/* What the connections of one side have done. */
struct side_counts {
    uint64_t made, failed, sent, received, open, queued;
};

void side_count_open(struct side_counts *counts, const vbl_conn *conn);
void side_count_closed(struct side_counts *counts, const vbl_conn *conn, bool failed);
void side_put(const struct side_counts *counts, const char *labels, vbl_metrics *page);

#endif
