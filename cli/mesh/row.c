#include <stdlib.h>
#include <string.h>

#include "mesh.h"

static size_t texts_at(unsigned ranks)
{
    return sizeof(struct row) + ranks * sizeof(struct figures);
}

struct row *row_new(unsigned ranks)
{
    struct row *row = calloc(1, texts_at(ranks) + 1);
    if (!row)
        return NULL;
    row->size = texts_at(ranks) + 1;
    for (unsigned to = 0; to < ranks; to++)
        row->to[to].reason_at = (uint32_t)texts_at(ranks);
    return row;
}

bool row_set(struct row **row, unsigned ranks, unsigned to, struct figures figures,
             const char *reason)
{
    size_t at = texts_at(ranks), size = strlen(reason) + 1;
    while (at < (*row)->size && strcmp((char *)*row + at, reason) != 0)
        at += strlen((char *)*row + at) + 1;
    if (at == (*row)->size) {
        struct row *longer = realloc(*row, at + size);
        if (!longer)
            return false;
        memcpy((char *)longer + at, reason, size);
        longer->size += size;
        *row = longer;
    }
    figures.reason_at = (uint32_t)at;
    (*row)->to[to] = figures;
    return true;
}

bool row_is_sound(const struct row *row, size_t size, unsigned ranks)
{
    if (size <= texts_at(ranks) || row->size != size || ((const char *)row)[size - 1])
        return false;
    for (unsigned to = 0; to < ranks; to++)
        if (row->to[to].reason_at >= size || row->to[to].path > VBL_TCP)
            return false;
    return true;
}
