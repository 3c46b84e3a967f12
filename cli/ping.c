/* ping: round trips, with every echoed byte checked. */
#include <stdlib.h>
#include <string.h>

#include "commands.h"
#include "result.h"

struct ping {
    struct session *session;
    vbl_conn *conn;
    unsigned char *message;
    int replies;
    double min_us, max_us, total_us;
};

/* Different at every offset and in every round, so that a stale or shifted echo shows. */
static void fill(unsigned char *message, size_t size, int round)
{
    uint32_t state = (uint32_t)round * 2654435761U;
    for (size_t i = 0; i < size; i++) {
        state = state * 1664525 + 1013904223;
        message[i] = (unsigned char)(state >> 24);
    }
}

static bool rest(struct session *session)
{
    uint64_t end = now_ns() + (uint64_t)session->args->interval_ms * 1000000;
    for (uint64_t now; (now = now_ns()) < end && !session->stopped && !session->broken;)
        if (session_await(session, VBL_MESSAGE, (int)((end - now + 999999) / 1000000))) {
            fail("the peer sent a message that echoes nothing");
            session->broken = true;
        }
    return !session->stopped && !session->broken;
}

/* STATUS_OK with no new reply if the session has ended. */
static int round_trip(struct ping *ping)
{
    struct session *session = ping->session;
    size_t size = session->args->size;
    fill(ping->message, size, ping->replies);

    uint64_t start = now_ns();
    if (!session_send(session, ping->conn, ping->message, size, 0))
        return STATUS_OK;
    const struct vbl_event *reply = session_await(session, VBL_MESSAGE, session->args->timeout_ms);
    double us = (double)(now_ns() - start) / 1e3;
    if (!reply && (session->stopped || session->broken))
        return STATUS_OK;
    if (!reply)
        return fail("no echo within %d ms (is the peer `verbline listen --echo`?)",
                    session->args->timeout_ms);
    if (reply->size != size || memcmp(reply->data, ping->message, size) != 0)
        return fail("the reply differs from what was sent (is the peer `verbline listen --echo`?)");

    if (!ping->replies++ || us < ping->min_us)
        ping->min_us = us;
    if (us > ping->max_us)
        ping->max_us = us;
    ping->total_us += us;
    text("%zu bytes via %s: seq=%d time=%.1f us", size, path_of(ping->conn), ping->replies, us);
    return STATUS_OK;
}

static void summarise(const struct ping *ping)
{
    double mean_us = ping->total_us / ping->replies;
    text("%d round trips: min %.1f us, mean %.1f us, max %.1f us", ping->replies, ping->min_us,
         mean_us, ping->max_us);
    json_open(NULL, '{');
    json_string("path", path_of(ping->conn));
    json_count("size", ping->session->args->size);
    json_count("round_trips", (uint64_t)ping->replies);
    json_number("min_rtt_us", ping->min_us);
    json_number("mean_rtt_us", mean_us);
    json_number("max_rtt_us", ping->max_us);
    json_number("half_rtt_us", mean_us / 2);
    json_close('}');
}

int run_ping(struct session *session)
{
    struct ping ping = {.session = session};
    int status = session_dial(session, &ping.conn);
    if (status != STATUS_OK)
        return status;
    const struct vbl_event *connected = session_await(session, VBL_CONNECTED, -1);
    if (!connected)
        return session_cut_short(session);
    session_say_path(session, connected);
    ping.message = message_for(ping.conn, session->args->size);
    if (!ping.message)
        return STATUS_FAILED;

    do
        status = round_trip(&ping);
    while (status == STATUS_OK && ping.replies < session->args->count && !ferror(stdout) &&
           rest(session));
    free(ping.message);

    if (status != STATUS_OK)
        return status;
    if (session->broken || !ping.replies)
        return session_cut_short(session);
    session_say_late_reason(session, ping.conn);
    summarise(&ping);
    return session->stopped ? STATUS_OK : session_hang_up(session, ping.conn);
}
