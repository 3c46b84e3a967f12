/* These tests know nothing of verbline but what the kernel shows. They pass on plain TCP too. */
#ifndef RIG_H
#define RIG_H

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "stream.h"

/* How the tests are being run. */
enum { PLAIN = 1, NOW = 2, RANDOM = 4, RELAYED = 8, LATE = 16 };
#define EVERYWHERE (PLAIN | NOW | RANDOM | RELAYED)
#define SAME_HOST (PLAIN | NOW | RANDOM) /* A write has arrived when it returns. */
#define PROMOTED (NOW | RELAYED)
extern unsigned mode;

#define FAILS(call, error) (EQUAL(call, -1), EQUAL(errno, error))

/* `a` has dialled. */
struct pair {
    int a, b;
};

struct pair pair_fresh(void);
/* Under --promote now, both directions have left TCP. */
struct pair pair_open(void);
/* Sends bytes across, and returns whether most of them went around TCP. */
bool is_fast(int from, int to);
/* Uses the connection until it has left TCP, where the mode promises that. */
void promote(struct pair pair);

/* Each takes the stream's bytes from `at` on, all of them. */
void put(int fd, size_t at, size_t size);
void get(int fd, size_t at, size_t size);
/* Sends, and checks that the bytes wait in a lane where the mode promises that. */
void put_unread(struct pair pair, size_t size);
void get_end(int fd);

short await(int fd, short events);
short events_now(int fd, short events);
void set_nonblocking(int fd);
/* Returns how much it has written, once writes are refused for good. */
size_t fill(int fd);

/* Runs a statement in a child. */
#define IN_CHILD(...)                                                                              \
    ({                                                                                             \
        pid_t child = fork();                                                                      \
        if (!child) {                                                                              \
            __VA_ARGS__;                                                                           \
            _exit(0);                                                                              \
        }                                                                                          \
        child;                                                                                     \
    })
int status_of(pid_t pid);

pthread_t start(void *(*function)(void *), intptr_t argument);
intptr_t join(pthread_t thread);

extern volatile sig_atomic_t signals;
/* Counts the signal in `signals`. */
void count_signal(int number, int flags);
void alarm_in(int us, bool repeats);

void pass(int channel, int fd);
int take(int channel);
size_t mappings_of_lanes(void);
size_t open_descriptors(void);

#endif
