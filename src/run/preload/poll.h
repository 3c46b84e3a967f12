/* poll and select, for sets that may have socks. Both return a count or a negative errno. */
#pragma once

#include <poll.h>
#include <sys/select.h>

#include "run/preload/guard.h"

/* These say whether the kernel can do the call alone. */
bool poll_is_plain(struct pollfd *fds, nfds_t count);
bool select_is_plain(int count, fd_set *sets[3]);

/* `deadline` is 0 for no wait, or VBL_NEVER. */
int poll_await(struct pollfd *fds, nfds_t count, uint64_t deadline, const sigset_t *mask);
int select_await(int count, fd_set *sets[3], uint64_t deadline, const sigset_t *mask);

/* Whether a wait for this descriptor needs us. */
bool poll_minds(int fd);

/* Memory for one call, which is on the stack if that is enough. */
struct scratch {
    void *mapped;
    size_t size;
    _Alignas(16) char room[2048];
};

void *scratch_get(struct scratch *scratch, size_t size);
void scratch_put(struct scratch *scratch);
