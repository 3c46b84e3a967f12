/* Stream sockets. socket.c has the calls and Unix sockets; tcp.c carries bytes over the cables. */
#ifndef SIM_SOCKET_H
#define SIM_SOCKET_H

#include <sys/un.h>

#include "net.h"

enum socket_state { UNUSED, LISTENING, CONNECTING, HALF_OPEN, OPEN, DEAD };

struct socket_options {
    int keepalive, keep_idle, keep_interval, keep_count;
    int longest_retry_ms;
    bool resets; /* a close does, by SO_LINGER with no time */
};

struct socket {
    struct file file;
    struct socket *next, *next_listening;
    int family, host;
    enum socket_state state;
    bool closed; /* by its process */
    int error;
    struct socket_options options;
    union address local, remote;
    struct sockaddr_un name;
    struct socket *peer;
    struct socket *listener; /* until it is accepted */

    /* What it sends lies in `ring` until the peer has read it. The end counts as one byte. */
    uint8_t *ring;
    uint64_t written, sent, acked, window_end;
    bool shut, wants_room;
    struct parcel *parcels; /* descriptors that wait to be read, the oldest first */
    uint64_t received, read, told_window_end;
    bool ended;

    struct route route;
    struct timer retry, keepalive;
    unsigned retransmits, probes, backoff;
    uint64_t last_arrival, heard_at, sent_at, reset_at;
};

/* Every socket that the seed has made, and those of them that have listened. */
extern struct socket *sockets, *listening_sockets;
extern size_t socket_buffer;

void sockets_begin(void);
int sim_socket(int family, int type);
struct socket *socket_new(int family, int host);
/* The listener's end of a new connection. */
struct socket *socket_spawn(struct socket *listener, struct socket *caller);

void tcp_connect(struct socket *socket);
void tcp_transmit(struct socket *socket);
/* The process has read some. */
void tcp_open_window(struct socket *socket);
void tcp_watch_idle(struct socket *socket);
void tcp_abort(struct socket *socket);

/* memory.c: a descriptor for a memfd that another process sent. */
int memfd_receive(const struct file *sent);

#endif
