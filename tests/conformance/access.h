/* For tests in which the client reads and writes the server's memory. */
#ifndef ACCESS_H
#define ACCESS_H

#include "rig.h"

enum { ROOM = 3 << 20, CANARY = 0x5a, BOTH = VBL_REMOTE_READ | VBL_REMOTE_WRITE };

extern char *near, *far;
extern vbl_region *near_region, *far_region;

/* `near` has bytes(1, ROOM), and `far` is all CANARY. */
void open_regions(bool allocated);
/* Grants, and sends the handle. */
uint64_t grant(size_t at, size_t size, int rights);
/* Between `near + at`, which is the token, and this offset in the grant. */
int move(bool writing, uint64_t handle, size_t at, uint64_t offset, size_t size);
void await_done(size_t at, int status);
bool untouched(size_t from, size_t to);
/* Whether the target moves such memory without the peer's loop. */
bool is_direct(bool allocated);

#endif
