/* Percentiles of any number of samples in fixed memory, to within 0.4%. */
#ifndef CLI_HISTOGRAM_H
#define CLI_HISTOGRAM_H

#include <stdint.h>

#define HISTOGRAM_BITS 7 /* 128 buckets for each power of two */

struct histogram {
    uint64_t count;
    uint64_t buckets[(65 - HISTOGRAM_BITS) << HISTOGRAM_BITS];
};

void histogram_add(struct histogram *histogram, uint64_t value);
double histogram_percentile(const struct histogram *histogram, unsigned percent);

#endif
