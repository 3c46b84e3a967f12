/* A server in the test's own process, on a new directory that is also the current one. */
#ifndef NINEP_RIG_H
#define NINEP_RIG_H

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <verbline/9p.h>

#include "check.h"

enum { ON_TCP = 1, ON_SHM = 2 };

#define REQUEST(kind, ...) (&(struct vbl_9p_message){.type = VBL_9P_##kind, __VA_ARGS__})
/* These use `client`, and leave the answer in `reply`. */
#define CALL(kind, ...) vbl_9p_request(client, REQUEST(kind, __VA_ARGS__), &reply, -1)
#define DO(kind, ...) EQUAL(CALL(kind, __VA_ARGS__), 0)
#define SEND(kind, ...) HERE(send_request(REQUEST(kind, __VA_ARGS__)))
#define SERVE(...) HERE(serve((struct vbl_9p_server_options){__VA_ARGS__}))
#define EVENTUALLY(condition)                                                                      \
    for (mark(__FILE__, __LINE__); !(condition);)                                                  \
    usleep(1000)

extern vbl_9p_server *server;
extern vbl_9p_client *client;
extern struct vbl_9p_message reply;
extern char top[], address[]; /* the export is `top`/export */
extern int port;
extern struct vbl_9p_operations operations; /* may be changed before SERVE */

/* Reads and writes at this offset wait while the gate is shut. */
#define SLOW 7777
extern atomic_bool gate_is_open;
extern atomic_int at_gate, files_alive;

/* Acts as the test's own user unless told otherwise; "" is the library's default. Sets `client`,
 * unless `allow` is given. */
void serve(struct vbl_9p_server_options options);
vbl_9p_client *connect_with(struct vbl_9p_client_options options);
vbl_9p_client *connect_again(void);

int send_request(const struct vbl_9p_message *request);
/* Returns the reply's error. */
int receive(int tag);
uint32_t walk_to(const char *path);
uint32_t open_path(const char *path, uint32_t flags);
void put_file(const char *path, const char *text);
const char *text_of(const char *path);
const char *read_text(uint32_t fid);
int descriptors(void);

/* A plain socket that has agreed on a version and attached fid 0, unless `bare`. */
int raw_open(bool bare);
void raw_send(int fd, const struct vbl_9p_message *request);
/* Into `reply`. False if the connection has ended. */
bool raw_receive(int fd);

#endif
