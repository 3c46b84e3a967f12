/* What the docs' fragments of C take for granted. check.py pastes each into a function. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <verbline/9p.h>
#include <verbline/call.h>

extern vbl_loop *loop, *loops[];
extern vbl_listener *listener;
extern vbl_conn *conn;
extern vbl_peers *peers;
extern vbl_peer *peer;
extern vbl_region *region, *source;
extern struct vbl_event *event, events[64];
extern void *memory, *buffer, *data, *token, *my_state;
extern struct vbl_range *ranges;
extern uint64_t handle, offset, offsets[], address;
extern uint32_t key;
extern size_t size, length;
extern int count, fd;
extern unsigned next;
extern char first[64];

void *new_client(void);
void serve_old_client(int fd, const void *first, size_t size);

#ifdef WITH_RPC
#include <verbline/rpc.h>

/* As much of NFS as the page uses, by the names in RFC 1813. */
typedef struct {
    u_int count;
    struct {
        u_int data_len;
        char *data_val;
    } data;
} READ3args, WRITE3args;
typedef struct {
    union {
        READ3args resok;
    } READ3res_u;
} READ3res;
enum { NFS_PROGRAM = 100003, NFS_V3 = 3, NFSPROC3_READ = 6, NFSPROC3_WRITE = 7 };

enum { PROGRAM = 0x20000001, NEXT = 1 };
extern vbl_rpc *rpc;
extern vbl_rpc_server *server;
extern vbl_rpc_client *client;
extern u_int number;
extern __typeof__(((struct vbl_rpc_call *)0)->done) done;
#endif
