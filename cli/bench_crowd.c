#include "bench_crowd.h"

#include <stdlib.h>

#include "bench.h"
#include "result.h"

#define AT_ONCE 32

/* Each makes one round trip first, so that it holds what a connection that was used would. */
int crowd_open(struct crowd *crowd, struct session *session, size_t count)
{
    static const char message[64];
    if (count && !(crowd->conns = calloc(count, sizeof(vbl_conn *))))
        return fail("out of memory");
    session->options.data = BENCH_ECHO;
    session->options.data_size = strlen(BENCH_ECHO);
    for (size_t ready = 0; ready < count;) {
        for (; crowd->count < count && crowd->count - ready < AT_ONCE; crowd->count++) {
            int status = session_dial(session, &crowd->conns[crowd->count]);
            if (status != STATUS_OK)
                return status;
        }
        const struct vbl_event *event = session_next(session, -1);
        if (!event)
            return session_cut_short(session);
        if (event->type == VBL_CLOSED) {
            say("%zu of %zu idle connections were made", ready, count);
            return fail_closed(event);
        }
        if (event->type == VBL_RESUMING)
            session_say_path(session, event);
        if (event->type == VBL_CONNECTED && !carries(event, BENCH_ECHO))
            return fail(BENCH_STRANGER);
        if (event->type == VBL_CONNECTED && vbl_send(event->conn, message, sizeof message, 0) < 0)
            return fail("%s", vbl_last_error());
        if (event->type == VBL_MESSAGE && ++ready % 100 == 0)
            progress("%zu of %zu idle connections", ready, count);
    }
    return STATUS_OK;
}

void crowd_show(const struct crowd *crowd, const vbl_conn *busy)
{
    size_t alike = 0;
    for (size_t i = 0; i < crowd->count; i++)
        alike += strcmp(path_of(crowd->conns[i]), path_of(busy)) == 0;
    text("beside %zu idle connections, %zu of them via %s", crowd->count, alike, path_of(busy));
    json_count("idle", crowd->count);
    json_count("idle_on_path", alike);
}

void crowd_close(struct crowd *crowd, bool gently)
{
    for (size_t i = 0; i < crowd->count; i++)
        (gently ? vbl_close : vbl_abort)(crowd->conns[i]);
    free(crowd->conns);
}
