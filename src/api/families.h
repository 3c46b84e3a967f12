/* The families that vbl_metrics_put adds to a page of metrics. */
#pragma once

#include "base/error.h"

struct vbl_families {
    struct vbl_list all;
    size_t text_size; /* Their text takes no more. */
    bool has_failed;
};

void vbl_families_put(struct vbl_families *families, const char *name, const char *type,
                      const char *help, const char *series, double value);
void vbl_families_print(const struct vbl_families *families, char *to, size_t size);
void vbl_families_free(struct vbl_families *families);
