#include <stdlib.h>

#include "rma/rma.h"

void *vbl_slot_get(const struct vbl_slots *slots, uint64_t number)
{
    size_t slot = number % VBL_GRANTS_MAX;
    return slot < slots->size ? slots->at[slot] : NULL;
}

bool vbl_slot_set(struct vbl_slots *slots, uint64_t number, void *item)
{
    size_t slot = number % VBL_GRANTS_MAX;
    if (slot >= slots->size) {
        size_t size = VBL_MIN(2 * slot + 8, VBL_GRANTS_MAX);
        void **at = realloc(slots->at, size * sizeof *at);
        if (!at)
            return false;
        memset(at + slots->size, 0, (size - slots->size) * sizeof *at);
        *slots = (struct vbl_slots){at, size};
    }
    slots->at[slot] = item;
    return true;
}

void vbl_slots_free(struct vbl_slots *slots)
{
    for (size_t i = 0; i < slots->size; i++)
        free(slots->at[i]);
    free(slots->at);
}
