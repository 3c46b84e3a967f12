/* The relay pairs its programs' requests with those that come from other hosts, and runs the
 * bridges. */
#pragma once

#include "base/allow.h"
#include "run/relay.h"

struct server {
    vbl_loop *loop;
    struct vbl_options options;
    struct vbl_networks networks;
    int port, box;
    struct vbl_list bridges, awake, over, programs;
    size_t bridge_count, program_count;
    uint64_t active_at;
};

/* Returns once no program needs it, with 0 or a negative errno. */
int server_run(struct server *server);
