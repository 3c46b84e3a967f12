/* What the docs' fragments of C take for granted. check.py pastes each into a function. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <verbline/9p.h>
#include <verbline/verbline.h>

extern vbl_loop *loop, *loops[];
extern vbl_listener *listener;
extern vbl_conn *conn;
extern vbl_peers *peers;
extern vbl_peer *peer;
extern vbl_region *region, *source;
extern struct vbl_event *event, events[64];
extern void *memory, *buffer, *data, *token, *my_state;
extern uint64_t handle, offset, address;
extern uint32_t key;
extern size_t size, length;
extern int count, fd;
extern unsigned next;
extern char first[64];

void *new_client(void);
void serve_old_client(int fd, const void *first, size_t size);

#ifdef WITH_RPC
#include <verbline/rpc.h>

#include "nfs3.h"

enum { PROGRAM = 0x20000001, NEXT = 1, NFS_PROGRAM = NFS, NFS_V3 = NFS_3 };
extern vbl_rpc *rpc;
extern vbl_rpc_server *server;
extern vbl_rpc_client *client;
extern u_int number;
extern __typeof__(((struct vbl_rpc_call *)0)->done) done;
#endif
