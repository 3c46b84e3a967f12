/* Two ends meet on a Unix socket that is named after their connection, in four steps:
 *
 *   1. The first to come binds the name: it offers.
 *   2. The second asks, with a socket for the answer and a proof for that socket.
 *   3. The first answers with the lanes, and a proof for them.
 *   4. The second maps them.
 *
 * Neither waits for the other, and neither keeps a descriptor afterwards. A relay stands for an end
 * on another host, and is always the first.
 *
 * While a process's connections mostly end soon after their promotion, later ones wait longer for
 * it, up to 1024 calls. An end that has not answered within a second counts as no_peer. */
#include <unistd.h>

#include "run/preload/options.h"
#include "run/preload/ps.h"

#define LAST_FIRST_CALL 1024 /* The wait grows to this while meetings do not pay. */
#define PAYS_AFTER 64        /* A meeting costs about what this many calls save. */
#define MAX_MEETINGS 128     /* Each takes a descriptor. */
#define MEETING (1000 * VBL_MS)
#define FIRST_GAP (50 * VBL_US)
#define TEST_WAIT (10 * VBL_MS)
#define MAX_LETTERS 8 /* One step reads no more of what strangers have sent. */

static _Atomic unsigned wasted;
static _Atomic uint64_t first_call = MEET_FIRST_CALL;
static _Atomic enum why never; /* It is WHY_SHORT while connections may be promoted. */

static void bar(struct sock *sock)
{
    sock_demote(sock, never);
}

void meet_never(enum why why)
{
    if (atomic_exchange(&never, why) == WHY_SHORT)
        report_say_why(-1, why);
    sock_each(bar);
}

void meet_learn(const struct sock *sock)
{
    if (!sock->meeting.first_call)
        return;
    if (sock->tally.promoted && sock->calls >= sock->meeting.first_call + PAYS_AFTER) {
        first_call = MEET_FIRST_CALL;
        wasted = 0;
    } else if (++wasted % 8 == 0) {
        first_call = VBL_MIN(2 * first_call, LAST_FIRST_CALL);
    }
}

static void set_step(struct sock *sock, unsigned step)
{
    meet_set_step(sock, step);
    sock->meeting.gap = FIRST_GAP;
    if (step != MEET_NONE)
        chore_at(sock, CHORE_MEET, vbl_clock() + FIRST_GAP, meet_step);
}

static void fail(struct sock *sock, enum why why)
{
    if (sock->tally.why != why && why < WHY_EXEC && !sock->link.lanes)
        report_say_why(sock->fd, why);
    set_step(sock, MEET_NONE);
    /* Each try costs the relays a connection. */
    sock->meeting.failures += why == WHY_NO_RDMA ? MEET_DOUBLINGS : 0;
    if (!sock->link.lanes)
        meet_later(sock);
    sock_demote(sock, why);
    ps_write_path(sock);
}

/* ---- Beginning ---- */

/* Returns 0 or a negative errno. */
static int ask(struct sock *sock, const struct letter_address *address, void *data, size_t size)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair))
        return -errno;
    struct letter letter = {data, size, .fds = {pair[1], proof_make(sock->fd, pair[1])}};
    setsockopt(pair[0], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int));
    int code = -EMFILE;
    if (own_adopt(&sock->meeting.socket, pair[0], &sock->lock) && letter.fds[1] >= 0)
        code = letter_post(address, &letter);
    letter_close(&letter);
    if (code)
        own_close(&sock->meeting.socket);
    return code;
}

static void begin_here(struct sock *sock)
{
    const struct ends *ends = &sock->meeting.ends;
    struct letter_address address = letter_address(
        "verbline-run/1/%s/%s", vbl_ip_text(sock->dialled ? &ends->local : &ends->remote).text,
        vbl_ip_text(sock->dialled ? &ends->remote : &ends->local).text);
    int box = letter_box(&address);
    if (own_adopt(&sock->meeting.socket, box, &sock->lock))
        set_step(sock, MEET_OFFERED);
    else if (box == -EADDRINUSE && !ask(sock, &address, NULL, 0))
        set_step(sock, MEET_ASKED);
    else
        fail(sock, box == -EADDRINUSE ? WHY_NO_PEER : WHY_RESOURCES);
}

static void begin_with_relay(struct sock *sock)
{
    struct relay_request request = {sock->meeting.ends, sock->dialled,
                                    settings.promotion != PROMOTE_LATE, ""};
    memcpy(request.networks, settings.networks, sizeof request.networks);
    struct letter_address address = relay_address(settings.port);
    int code = ask(sock, &address, &request, sizeof request);
    if (code)
        fail(sock, code == -ECONNREFUSED ? WHY_NO_RELAY : WHY_RESOURCES);
    else
        set_step(sock, MEET_ASKED_RELAY);
}

static bool is_on_this_host(const struct ends *ends)
{
    struct ends far = ends_reversed(ends);
    return vbl_ip_same_host(&ends->local, &ends->remote) || vbl_ip_is_loopback(&ends->remote) ||
           ends_find(&far) >= 0;
}

static void begin(struct sock *sock)
{
    struct meeting *meeting = &sock->meeting;
    if (never) {
        bar(sock);
    } else if (!family_is_alone(sock)) {
        sock->next_call = sock->barred ? UINT64_MAX : sock->calls + 1;
    } else if (sock->active || !ends_read(sock->fd, &meeting->ends)) {
        sock->next_call = sock->calls + (settings.promotion ? 1 : MEET_FIRST_CALL);
    } else if (meeting_count >= VBL_MIN(MAX_MEETINGS, (unsigned)table_limit() / 8)) {
        sock->tally.why = WHY_RESOURCES;
    } else if (!meeting->first_call && options_need_tcp(sock->fd)) {
        sock_demote(sock, WHY_OPTION);
    } else {
        meeting->began = vbl_clock();
        meeting->first_call = meeting->first_call ? meeting->first_call : sock->calls + 1;
        ps_add(sock);
        if (!settings.relays_all && is_on_this_host(&meeting->ends))
            begin_here(sock);
        else if (*settings.networks)
            begin_with_relay(sock);
        else
            sock_demote(sock, WHY_OTHER_HOST);
        if (meeting->step && sock->tally.why != WHY_NO_RDMA)
            sock->tally.why = WHY_NO_PEER;
    }
}

/* ---- The later steps ---- */

static bool attach(struct sock *sock, int memory)
{
    bool relayed = sock->meeting.step == MEET_ASKED_RELAY;
    if (!link_attach(sock, memory, relayed)) {
        fail(sock, WHY_RESOURCES);
        return false;
    }
    if (relayed) {
        sock->link.bell = sock->meeting.socket;
        sock->meeting.socket.fd = 0;
        table_set(sock->link.bell.fd, TABLE_OWN, &sock->link.bell);
    }
    set_step(sock, MEET_LINKED);
    return true;
}

static void answer(struct sock *sock, int asker)
{
    struct letter letter = {"", 1, .fds = {lanes_create(), -1}};
    if (letter.fds[0] >= 0)
        letter.fds[1] = proof_make(sock->fd, letter.fds[0]);
    if (letter.fds[1] < 0)
        fail(sock, WHY_RESOURCES);
    else if (attach(sock, letter.fds[0]) && letter_send(asker, &letter))
        fail(sock, WHY_NO_PEER);
    letter_close(&letter);
}

static void hear_askers(struct sock *sock)
{
    struct ends far = ends_reversed(&sock->meeting.ends);
    for (int i = 0; i < MAX_LETTERS && sock->meeting.step == MEET_OFFERED; i++) {
        struct letter letter = {0};
        if (letter_receive(sock->meeting.socket.fd, &letter, 0))
            return;
        if (proof_holds(letter.fds[1], &far, letter.fds[0]))
            answer(sock, letter.fds[0]);
        else
            sock->tally.why = WHY_UNPROVED;
        letter_close(&letter);
    }
}

static bool is_trusted(struct ucred relay)
{
    return !relay.uid || relay.uid == settings.relay_users[0] ||
           relay.uid == settings.relay_users[1];
}

static void hear_answer(struct sock *sock)
{
    static const enum why refusals[] = {[RELAY_LINKED] = WHY_NO_RELAY,
                                        [RELAY_OUTSIDE] = WHY_OTHER_HOST,
                                        [RELAY_NO_PEER] = WHY_NO_PEER,
                                        [RELAY_NO_RDMA] = WHY_NO_RDMA,
                                        [RELAY_BUSY] = WHY_RESOURCES};
    struct ends far = ends_reversed(&sock->meeting.ends);
    uint8_t code = RELAY_NO_PEER;
    struct letter letter = {.data = &code, .size = 1};
    if (letter_receive(sock->meeting.socket.fd, &letter, 0) == -EAGAIN)
        return;
    bool relayed = sock->meeting.step == MEET_ASKED_RELAY;
    if (!letter.size)
        fail(sock, WHY_NO_PEER);
    else if (relayed && (!is_trusted(letter.sender) || code >= VBL_COUNT(refusals)))
        fail(sock, WHY_NO_RELAY);
    else if (relayed && code != RELAY_LINKED)
        fail(sock, refusals[code]);
    else if (!relayed && !proof_holds(letter.fds[1], &far, letter.fds[0]))
        fail(sock, WHY_UNPROVED);
    else
        attach(sock, letter.fds[0]);
    letter_close(&letter);
}

static bool peer_has_lanes(const struct link *link)
{
    return link->lanes && (link->in.lane->gate & (LANE_STARTED | LANE_FINISHED));
}

void meet_step(struct sock *sock)
{
    struct meeting *meeting = &sock->meeting;
    const struct link *link = &sock->link;
    if (meeting->step == MEET_OFFERED)
        hear_askers(sock);
    else if (meeting->step == MEET_ASKED || meeting->step == MEET_ASKED_RELAY)
        hear_answer(sock);
    link_advance(sock);
    if (meeting->step == MEET_NONE)
        return;
    uint64_t now = vbl_clock();
    bool is_far = meeting->step == MEET_ASKED_RELAY || link->relayed;
    bool is_late = now - meeting->began > (is_far ? 2 * RELAY_MEETING : MEETING);
    if ((link->input != FLOW_WAITING && link->output != FLOW_WAITING) ||
        (is_late && peer_has_lanes(link))) {
        set_step(sock, MEET_NONE);
        meeting->failures /= 2;
        sock->miscounted &= link->input == FLOW_WAITING || link->output == FLOW_WAITING;
        sock->next_call = UINT64_MAX;
    } else if (is_late) {
        meeting->failures += 2;
        fail(sock, sock->tally.why == WHY_UNPROVED ? WHY_UNPROVED : WHY_NO_PEER);
    } else if (now >= sock->chores[CHORE_MEET].due || !sock->chores[CHORE_MEET].listed) {
        chore_at(sock, CHORE_MEET, now + (meeting->gap *= 2), meet_step);
    }
}

void meet_on_call(struct sock *sock)
{
    if (settings.promotion == PROMOTE_LATE && sock->calls < first_call && !sock->meeting.began) {
        sock->next_call = first_call;
        return;
    }
    if (sock->meeting.step)
        meet_step(sock);
    else
        begin(sock);
    /* The other end is likely to come soon or never, so each look waits longer than the last. */
    if (sock->meeting.step && settings.promotion == PROMOTE_LATE)
        sock->next_call = sock->calls + 1 + sock->meeting.looks++ / 4;
    else if (!sock->meeting.step)
        sock->meeting.looks = 0;
}

bool meet_wait(struct sock *sock)
{
    sock->meeting.has_waited = true;
    const struct link *link = &sock->link;
    unsigned generation = sock->generation;
    uint64_t end = vbl_clock() + (sock->meeting.step == MEET_ASKED_RELAY ? 50 : 1) * TEST_WAIT;
    while ((sock->meeting.step ||
            (link->output == FLOW_OPEN && !(link->out.lane->gate & (LANE_OPEN | LANE_SHUT)))) &&
           vbl_clock() < end) {
        sock_unlock(sock);
        /* The other end may be in this process. */
        enter();
        chores_run();
        nanosleep(&(struct timespec){.tv_nsec = FIRST_GAP}, NULL);
        leave();
        if (!sock_relock(sock, generation))
            return false;
        meet_step(sock);
    }
    return true;
}
