/* For tests in which the client reads and writes the server's memory. */
#ifndef ACCESS_H
#define ACCESS_H

#include "rig.h"

enum { ROOM = 3 << 20, CANARY = 0x5a, BOTH = VBL_REMOTE_READ | VBL_REMOTE_WRITE };

extern char *near, *far;
extern vbl_region *near_region, *far_region;

/* `near` has bytes(1, ROOM), and `far` is all CANARY. */
void open_regions(bool allocated);
/* Runs its body on a new connection, with the user's memory and with the library's. */
#define EACH_KIND(allocated)                                                                       \
    for (int(allocated) = 0; (allocated) < 2 && (set_up(allocated), true); (allocated)++)
void set_up(bool allocated);
/* Grants, and sends the handle. */
uint64_t grant(size_t at, size_t size, int rights);
/* Between `near + at`, which is the token, and this offset in the grant. */
int move(bool writing, uint64_t handle, size_t at, uint64_t offset, size_t size);
void await_done(size_t at, int status);
bool untouched(size_t from, size_t to);
/* Whether the target moves such memory without the peer's loop. */
bool is_direct(bool allocated);
/* Whether it may do so with some reads of the user's memory. */
bool may_peek(void);

bool ignore_revoked(struct end *end, struct vbl_event *event);

#define BATCH(...) (&(struct vbl_batch_options)VBL_INIT(struct vbl_batch_options, __VA_ARGS__))
/* Returns `count` ranges of `size` bytes. They fill the start of `near` in order, and lie in the
 * start of the grant in a random one. They last until the next call. */
struct vbl_range *scatter(uint64_t handle, size_t count, size_t size);
/* Its token is `near`. */
int move_all(bool writing, const struct vbl_range *ranges, size_t count);
/* Whether each range has the same bytes at both ends, for a grant that starts at `far`. */
bool all_match(const struct vbl_range *ranges, size_t count);

#endif
