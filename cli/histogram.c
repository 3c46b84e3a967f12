#include "histogram.h"

#define STEPS (1U << HISTOGRAM_BITS)

/* A bucket is a value's top HISTOGRAM_BITS + 1 bits, and how far down they were shifted. */
void histogram_add(struct histogram *histogram, uint64_t value)
{
    unsigned shift = (unsigned)(63 - HISTOGRAM_BITS - __builtin_clzll(value | STEPS));
    histogram->buckets[(uint64_t)shift * STEPS + (value >> shift)]++;
    histogram->count++;
}

double histogram_percentile(const struct histogram *histogram, unsigned percent)
{
    uint64_t rank = (histogram->count * percent + 99) / 100;
    unsigned bucket = 0;
    for (uint64_t seen = histogram->buckets[0]; seen < rank;)
        seen += histogram->buckets[++bucket];
    unsigned shift = bucket < STEPS ? 0 : bucket / STEPS - 1;
    double width = (double)(1ULL << shift);
    return (bucket - shift * STEPS) * width + (width - 1) / 2;
}
