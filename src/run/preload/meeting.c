/* A meeting's state, and giving one up. meet.c has its steps. */
#include "run/preload/sock.h"

_Atomic unsigned meeting_count;

uint64_t meet_random(void)
{
    static _Atomic uint64_t draws;
    uint64_t value = (settings.seed + ++draws) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    return value ^ value >> 32;
}

void meet_later(struct sock *sock)
{
    unsigned failures = sock->meeting.failures++;
    if (sock->barred)
        return;
    if (settings.promotion == PROMOTE_LATE)
        sock->next_call =
            sock->calls + ((uint64_t)MEET_FIRST_CALL << VBL_MIN(failures, MEET_DOUBLINGS));
    else
        sock->next_call = sock->calls + (settings.promotion == PROMOTE_NOW ? 0 : meet_random() % 4);
}

void meet_set_step(struct sock *sock, unsigned step)
{
    struct meeting *meeting = &sock->meeting;
    meeting_count -= meeting->step != MEET_NONE && meeting->step != MEET_LINKED;
    meeting->step = step;
    meeting_count += step != MEET_NONE && step != MEET_LINKED;
    if (step == MEET_NONE || step == MEET_LINKED)
        own_close(&meeting->socket);
}

void meet_cancel(struct sock *sock)
{
    struct meeting *meeting = &sock->meeting;
    struct letter letter = {0};
    /* Lanes that have been sent are ended, so that the other end does not wait. */
    if (meeting->step == MEET_ASKED && !shutdown(meeting->socket.fd, SHUT_RDWR) &&
        !letter_receive(meeting->socket.fd, &letter, 0)) {
        struct lane_writer out;
        struct lane_reader in;
        struct lanes *lanes = lanes_map(letter.fds[0], sock->dialled, &out, &in);
        if (lanes)
            lanes_leave(lanes, &out, &in);
        letter_close(&letter);
    }
    meet_set_step(sock, MEET_NONE);
}
