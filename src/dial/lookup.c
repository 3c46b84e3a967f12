/* Turns the address that was dialled into candidates. A name is looked up on a worker thread. */
#include <stdlib.h>

#include "base/job.h"
#include "dial/dialler.h"

struct vbl_lookup {
    struct vbl_job job;
    struct vbl_dialler *dialler; /* It is NULL once the dialler has gone. */
    struct vbl_address address;
    struct vbl_ips ips;
    struct vbl_error error;
};

static void look_up(struct vbl_job *job)
{
    struct vbl_lookup *lookup = (struct vbl_lookup *)job;
    vbl_resolve(lookup->address.host, lookup->address.port, false, &lookup->ips, &lookup->error);
}

static void looked_up(struct vbl_job *job)
{
    struct vbl_lookup *lookup = (struct vbl_lookup *)job;
    struct vbl_dialler *dialler = lookup->dialler;
    if (dialler) {
        dialler->lookup = NULL;
        vbl_conn_log(dialler->conn, VBL_LOG_DEBUG, "looked up %s: %zu found", lookup->address.host,
                     lookup->ips.count);
        if (!dialler->count && lookup->error.code)
            dialler->error = lookup->error;
        dialler->looked_up_at = vbl_clock();
        if (lookup->ips.count)
            vbl_candidates_resolve(dialler, &lookup->ips);
        vbl_dialler_schedule(dialler);
    }
    free(lookup);
}

/* Fails with -1 and errno. */
static int start_lookup(struct vbl_dialler *dialler)
{
    struct vbl_lookup *lookup = malloc(sizeof *lookup);
    if (!lookup)
        return -1;
    *lookup = (struct vbl_lookup){.job = {.work = look_up, .done = looked_up},
                                  .dialler = dialler,
                                  .address = dialler->address};
    if (vbl_job_start(dialler->conn->loop, &lookup->job)) {
        free(lookup);
        return -1;
    }
    dialler->lookup = lookup;
    return 0;
}

int vbl_lookup_start(struct vbl_dialler *dialler)
{
    struct vbl_address *address = &dialler->address;
    struct vbl_ips ips;
    struct vbl_error not_numeric;
    if (vbl_first_transport(address)->same_host) {
        memcpy(dialler->socket_name, address->host, sizeof dialler->socket_name);
        vbl_candidates_add(dialler, address->transport, &(union vbl_ip){.v6.sin6_family = 0});
        return 0;
    }
    if (!vbl_resolve(*address->host ? address->host : "127.0.0.1", address->port, true, &ips,
                     &not_numeric)) {
        vbl_candidates_resolve(dialler, &ips);
        return 0;
    }
    vbl_conn_set_stage(dialler->conn, VBL_STAGE_LOOK_UP_NAME);
    dialler->has_name = true;
    return start_lookup(dialler) ? vbl_error_errno(vbl_thread_error(), "start to look up the name")
                                 : 0;
}

void vbl_lookup_again(struct vbl_dialler *dialler)
{
    if (dialler->has_name && !dialler->lookup && start_lookup(dialler))
        dialler->looked_up_at = vbl_clock();
}

void vbl_lookup_cancel(struct vbl_dialler *dialler)
{
    if (dialler->lookup)
        dialler->lookup->dialler = NULL;
}
