/* A card that gets one byte wrong, and reports no error. No seed draws this, since the library
 * trusts its devices; it is what `verbline selftest` has to find. */
#include "rdma.h"

struct corruption corruption;

void maybe_corrupt(const struct work *work, uint8_t *landed)
{
    if (corruption.countdown && work->opcode == corruption.opcode &&
        work->part.length >= corruption.least && !--corruption.countdown)
        landed[work->part.length / 2] ^= 0x10;
}
