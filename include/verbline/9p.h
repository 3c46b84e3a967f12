/* libverbline-9p: a 9P2000.L server and client.
 *
 * Addresses.  tcp://HOST[:PORT] and rdma://HOST[:PORT] are the standard wires that Linux mounts,
 * with ports 564 and 5640 by default. Any other address is verbline's own, as in verbline.h.
 *
 * The rules of verbline.h for errors and structs hold here too: a call that fails returns a
 * negative errno, and vbl_last_error() has the sentence. A struct without a size mirrors 9P2000.L,
 * and so never grows. */
#ifndef VERBLINE_9P_H
#define VERBLINE_9P_H

#include <verbline/verbline.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define VBL_9P_MSIZE_MIN 4096
#define VBL_9P_MSIZE_MAX (1024 * 1024)
#define VBL_9P_IO_HEAD_SIZE 24  /* a read or write carries at most msize less this */
#define VBL_9P_WALK_MAX 16      /* names in one walk */
#define VBL_9P_NONE 0xffffffffU /* no fid, uid or gid */

typedef struct vbl_9p_server vbl_9p_server;
typedef struct vbl_9p_directory vbl_9p_directory;
typedef struct vbl_9p_listing vbl_9p_listing;
typedef struct vbl_9p_client vbl_9p_client;

/* Whether the address names a standard wire, which takes no key. */
bool vbl_9p_is_standard(const char *address);

/* ---- What both ends say about files ---- */

enum { VBL_9P_QID_FILE = 0, VBL_9P_QID_SYMLINK = 0x02, VBL_9P_QID_DIRECTORY = 0x80 };

struct vbl_9p_qid {
    uint8_t type;
    uint32_t version; /* changes with the contents; Linux does not cache a file that has 0 */
    uint64_t path;    /* unique in the tree */
};

struct vbl_9p_time {
    uint64_t seconds, nanoseconds;
};

#define VBL_9P_GET_BASIC 0x7ff /* all of stat(2) */

/* For setattr. A time without its _GIVEN bit means now. */
enum {
    VBL_9P_SET_MODE = 0x1,
    VBL_9P_SET_UID = 0x2,
    VBL_9P_SET_GID = 0x4,
    VBL_9P_SET_SIZE = 0x8,
    VBL_9P_SET_ATIME = 0x10,
    VBL_9P_SET_MTIME = 0x20,
    VBL_9P_SET_CTIME = 0x40,
    VBL_9P_SET_ATIME_GIVEN = 0x80,
    VBL_9P_SET_MTIME_GIVEN = 0x100,
};

struct vbl_9p_attr {
    uint64_t valid;
    struct vbl_9p_qid qid;
    uint32_t mode, uid, gid;
    uint64_t links, device, size, block_size, blocks;
    struct vbl_9p_time atime, mtime, ctime, btime;
    uint64_t generation, data_version;
};

struct vbl_9p_statfs {
    uint32_t type, block_size;
    uint64_t blocks, free_blocks, available_blocks, files, free_files, id;
    uint32_t name_max;
};

enum { VBL_9P_READ_LOCK, VBL_9P_WRITE_LOCK, VBL_9P_UNLOCK };
enum { VBL_9P_LOCK_DONE, VBL_9P_LOCK_BLOCKED };

/* Its owner is a process of a host, on one connection. */
struct vbl_9p_lock {
    uint8_t type;
    uint64_t start, length; /* 0 is to the end */
    uint32_t process;
    const char *host;
};

struct vbl_9p_entry {
    struct vbl_9p_qid qid;
    uint64_t next; /* the offset at which a listing goes on after this entry */
    uint8_t type;  /* DT_REG and the like */
    const char *name;
};

/* ---- Serving a tree ---- */

/* What an operation is told. It lasts until the operation returns. */
struct vbl_9p_call {
    size_t size;
    void *tree;      /* from the server's options */
    uint64_t client; /* differs for each connection */
    uint32_t uid;    /* whom the thread acts as */
    bool read_only;
    /* In an open or a create, the client's VBL_9P_O_ flags. With CREAT, an open may make a name
     * that has gone. */
    uint64_t open_flags;
};

/* What to make, by the type in `mode`. */
struct vbl_9p_node {
    uint32_t mode;
    uint32_t major, minor; /* of a device */
    const char *target;    /* of a symbolic link */
};

/* Each returns 0, a count, or a negative errno for the client. Any but attach may be NULL, which
 * is -EOPNOTSUPP; open, fsync and release then just succeed.
 *
 * They may block, and run on several threads at once. A `file` is the tree's own pointer for one
 * fid; open, readdir, remove and release have it to themselves. The server has checked that a name
 * is not empty and has no slash, that only walk gets "." or "..", that a file is open as the
 * operation needs, and that a read-only server is not asked to change anything. */
struct vbl_9p_operations {
    size_t size;
    int (*attach)(struct vbl_9p_call *call, const char *name, void **file, struct vbl_9p_qid *qid);
    /* Makes a new file that is not open. A NULL name stands for `from` itself. */
    int (*walk)(struct vbl_9p_call *call, void *from, const char *name, void **file,
                struct vbl_9p_qid *qid);
    /* The end of every file, even if it fails. */
    int (*release)(struct vbl_9p_call *call, void *file);

    /* `flags` are those of open(2). create makes a new file that is open. */
    int (*open)(struct vbl_9p_call *call, void *file, int flags, struct vbl_9p_qid *qid);
    int (*create)(struct vbl_9p_call *call, void *directory, const char *name, int flags,
                  uint32_t mode, void **file, struct vbl_9p_qid *qid);
    ssize_t (*read)(struct vbl_9p_call *call, void *file, void *to, size_t size, uint64_t offset);
    ssize_t (*write)(struct vbl_9p_call *call, void *file, const void *data, size_t size,
                     uint64_t offset);
    int (*fsync)(struct vbl_9p_call *call, void *file, bool data_only);
    /* Calls vbl_9p_listing_add for the entries from `offset` on, until that returns false. */
    int (*readdir)(struct vbl_9p_call *call, void *file, uint64_t offset, vbl_9p_listing *listing);

    int (*getattr)(struct vbl_9p_call *call, void *file, struct vbl_9p_attr *attr);
    int (*setattr)(struct vbl_9p_call *call, void *file, const struct vbl_9p_attr *attr);
    int (*statfs)(struct vbl_9p_call *call, void *file, struct vbl_9p_statfs *statfs);
    ssize_t (*readlink)(struct vbl_9p_call *call, void *file, char *to, size_t size);

    int (*make)(struct vbl_9p_call *call, void *directory, const char *name,
                const struct vbl_9p_node *what, struct vbl_9p_qid *qid);
    int (*link)(struct vbl_9p_call *call, void *file, void *directory, const char *name);
    /* For these two, a NULL `name` means that `from` is the file itself, not its directory. */
    int (*rename)(struct vbl_9p_call *call, void *from, const char *name, void *directory,
                  const char *new_name);
    int (*remove)(struct vbl_9p_call *call, void *from, const char *name, bool is_directory);

    /* Never waits: -EAGAIN if another owner is in the way. */
    int (*lock)(struct vbl_9p_call *call, void *file, const struct vbl_9p_lock *lock);
    /* Changes `lock` to one that is in its way, or its type to VBL_9P_UNLOCK. */
    int (*getlock)(struct vbl_9p_call *call, void *file, struct vbl_9p_lock *lock);

    /* An empty name lists the names. A NULL value removes. `flags` are those of setxattr(2). */
    ssize_t (*getxattr)(struct vbl_9p_call *call, void *file, const char *name, void *to,
                        size_t size);
    int (*setxattr)(struct vbl_9p_call *call, void *file, const char *name, const void *value,
                    size_t size, int flags);

    /* For a tree whose operations wait for something: vbl_9p_interrupted has become true for a
     * call, so wake it, and let it return -EINTR. This must not block. */
    void (*interrupt)(void *tree);
};

/* For an operation that waits: whether the client has flushed its request or gone, or the server is
 * shutting down. `call` is the pointer that the operation got. */
bool vbl_9p_interrupted(const struct vbl_9p_call *call);

/* For readdir: copies an entry into the reply. False if there is no room for it. */
bool vbl_9p_listing_add(vbl_9p_listing *listing, const struct vbl_9p_entry *entry);

/* Opens a directory as a tree: give it to a server as `tree`, with vbl_9p_directory_operations. It
 * needs /proc, and is of no use in a child of fork(). */
int vbl_9p_directory_open(vbl_9p_directory **directory, const char *path);

/* Frees it, once its server is closed. NULL is ignored. */
void vbl_9p_directory_close(vbl_9p_directory *directory);

/* The operations of an exported directory. A tree may copy the table and replace some of them. */
const struct vbl_9p_operations *vbl_9p_directory_operations(void);

/* The table and the strings are copied. */
struct vbl_9p_server_options {
    size_t size;
    const struct vbl_9p_operations *operations;
    void *tree; /* passed to the operations; it must outlive the server */
    bool read_only;
    const char *user;  /* name or number to act as; the process's own, or "nobody" for root */
    bool multi_user;   /* root only: act as each attaching user instead */
    const char *allow; /* networks that clients may come from: "10.0.0.0/8, fd00::/8"; any */
    int threads;       /* slow operations at a time, of which one client gets half; 64 */
    int max_clients;   /* 1024 */
    int max_fids;      /* for each client; a quarter of the limit on descriptors, up to 2^20 */
    size_t msize;      /* the most to agree to; VBL_9P_MSIZE_MAX */
    /* Its log is called on the server's threads, one at a time, and gets the server's lines too. */
    const struct vbl_loop_options *loop;
    /* O_APPEND holds for files that are open for reading too. Set it only if no client mounts with
     * a write-back cache, whose pages would be appended as well. */
    bool atomic_append;
};

/* Makes this thread, and those that it starts, act on files as `user` (NULL as above) for good. It
 * keeps only the rights to bind low ports and to pin memory.
 *
 * Linux lets no thread use RDMA once it has changed its user. So an RDMA server that has to do that
 * hands every request to a second thread. To avoid the cost, call this before any use of RDMA. */
int vbl_9p_become(const char *user);

/* Makes a server that has no address yet. -EINVAL for a bad option; -EPERM if the user is unknown,
 * or if acting as that user takes root. */
int vbl_9p_server_open(vbl_9p_server **server, const struct vbl_9p_server_options *options);

/* Adds an address, as vbl_listen does; -EBUSY after the start. The server sets the options for
 * sizes and depths itself, and liveness_ms is 60 s on the standard wires. `info` may be NULL; its
 * strings last until the server shuts down. */
int vbl_9p_server_listen(vbl_9p_server *server, const char *address,
                         const struct vbl_options *options, struct vbl_listener_info *info);

/* Serves on threads of its own, which block every signal, and returns at once. Where unshare(2) is
 * forbidden, they share the process's umask, which should then be 0. */
int vbl_9p_server_start(vbl_9p_server *server);

/* Stops listening, waits for the operations that have begun, answers them, and releases every
 * file. It must not be called from an operation. */
void vbl_9p_server_shutdown(vbl_9p_server *server);

/* Shuts the server down, if need be, and frees it. NULL is ignored. */
void vbl_9p_server_close(vbl_9p_server *server);

struct vbl_9p_server_info {
    size_t size;
    uint64_t clients, fids; /* now */
    uint64_t requests;      /* taken since the start */
    uint64_t errors;        /* replies that were refusals */
};

/* Counts what the server has and has done. Once it has all its addresses, this is safe from any
 * thread, but not from its log. -ESHUTDOWN after vbl_9p_server_shutdown. */
int vbl_9p_server_info(vbl_9p_server *server, struct vbl_9p_server_info *info);

/* As vbl_metrics_add, for the server's loop, and on the same terms as vbl_9p_server_info. */
int vbl_9p_server_metrics(vbl_9p_server *server, vbl_metrics *metrics);

/* ---- The client ---- */

/* A reply's type is its request's plus one. */
enum vbl_9p_type {
    /*                         request                      reply */
    VBL_9P_ERROR = 7,        /*                             error */
    VBL_9P_STATFS = 8,       /* fid                         statfs */
    VBL_9P_OPEN = 12,        /* fid flags                   qid count */
    VBL_9P_CREATE = 14,      /* fid name flags mode gid     qid count */
    VBL_9P_SYMLINK = 16,     /* fid name text gid           qid */
    VBL_9P_MKNOD = 18,       /* fid name mode major minor gid  qid */
    VBL_9P_RENAME = 20,      /* fid fid2 name */
    VBL_9P_READLINK = 22,    /* fid                         text */
    VBL_9P_GETATTR = 24,     /* fid attr.valid              attr */
    VBL_9P_SETATTR = 26,     /* fid attr */
    VBL_9P_XATTRWALK = 30,   /* fid fid2 name               offset (the size) */
    VBL_9P_XATTRCREATE = 32, /* fid name offset (the size) flags */
    VBL_9P_READDIR = 40,     /* fid offset count            count data */
    VBL_9P_FSYNC = 50,       /* fid flags */
    VBL_9P_LOCK = 52,        /* fid lock flags              status */
    VBL_9P_GETLOCK = 54,     /* fid lock                    lock */
    VBL_9P_LINK = 70,        /* fid (a directory) fid2 name */
    VBL_9P_MKDIR = 72,       /* fid name mode gid           qid */
    VBL_9P_RENAMEAT = 74,    /* fid name fid2 text */
    VBL_9P_UNLINKAT = 76,    /* fid name flags */
    VBL_9P_VERSION = 100,    /* count text                  count text */
    VBL_9P_AUTH = 102,       /* fid text name uid           qid */
    VBL_9P_ATTACH = 104,     /* fid fid2 text (a user) name uid  qid */
    VBL_9P_FLUSH = 108,      /* old_tag */
    VBL_9P_WALK = 110,       /* fid fid2 count names        count qids */
    VBL_9P_READ = 116,       /* fid offset count            count data */
    VBL_9P_WRITE = 118,      /* fid offset count data       count */
    VBL_9P_CLUNK = 120,      /* fid */
    VBL_9P_REMOVE = 122,     /* fid */
};

/* The flags of open and create, as on the wire. */
enum {
    VBL_9P_O_RDONLY = 0,
    VBL_9P_O_WRONLY = 1,
    VBL_9P_O_RDWR = 2,
    VBL_9P_O_CREAT = 0100,
    VBL_9P_O_EXCL = 0200,
    VBL_9P_O_TRUNC = 01000,
    VBL_9P_O_APPEND = 02000,
    VBL_9P_O_NONBLOCK = 04000,
    VBL_9P_O_DSYNC = 010000,
    VBL_9P_O_DIRECTORY = 0200000,
    VBL_9P_O_SYNC = 04000000,
};

#define VBL_9P_REMOVE_DIRECTORY 0x200 /* the flag of unlinkat */

/* Any request or reply. A NULL string is sent as an empty one. */
struct vbl_9p_message {
    uint8_t type, status;
    uint16_t tag, old_tag;
    uint32_t fid, fid2, count, flags, mode, uid, gid, major, minor, error;
    uint64_t offset;
    const char *name, *text;
    const void *data;
    struct vbl_9p_qid qid;
    union {
        struct vbl_9p_attr attr;
        struct vbl_9p_statfs statfs;
        struct vbl_9p_lock lock;
        const char *names[VBL_9P_WALK_MAX];
        struct vbl_9p_qid qids[VBL_9P_WALK_MAX];
    };
};

#define VBL_9P_ROOT 0   /* the fid that a new client has attached */
#define VBL_9P_ANY (-1) /* tag */

struct vbl_9p_client_options {
    size_t size;
    const char *aname; /* the tree to attach; "" */
    int uid;           /* to attach as; the process's. VBL_OFF is root */
    size_t msize;      /* the most to ask for; VBL_9P_MSIZE_MAX, or 128 KiB on rdma:// */
    int depth;         /* requests in flight; 16. At most 1024, or 32 on rdma:// */
    const struct vbl_options *connection; /* its timeout_ms covers the attach too */
};

struct vbl_9p_client_info {
    size_t size;
    size_t msize;
    int depth;
    const vbl_conn *conn; /* for vbl_conn_info */
};

/* Connects, agrees on a version and attaches. It fails as a dial does (see vbl_dial), with -EPROTO
 * if the server does not speak 9P2000.L, or with the server's refusal. A client belongs to one
 * thread at a time, and its connection runs only inside its calls. Once that has ended, each call
 * fails with the reason. */
int vbl_9p_client_open(vbl_9p_client **client, const char *address,
                       const struct vbl_9p_client_options *options);

/* Hangs up and frees the client. Requests that are still in flight may or may not be carried out.
 * NULL is ignored. */
void vbl_9p_client_close(vbl_9p_client *client);

/* What was agreed with the server. `conn` lasts as long as the client. */
int vbl_9p_client_info(const vbl_9p_client *client, struct vbl_9p_client_info *info);

/* Makes the present or the next wait fail with -EINTR. Safe from any thread and from a signal
 * handler. */
void vbl_9p_client_interrupt(vbl_9p_client *client);

/* Returns a number for a new fid. They count up from 1, and come round after 2^32 - 2 calls. */
uint32_t vbl_9p_new_fid(vbl_9p_client *client);

/* Starts a request and returns its tag, which is below `depth`. Requests that are in flight
 * together may be carried out in any order. With VBL_MORE it may wait for the next send or receive.
 * With VBL_BORROW a write's data is not copied: leave it alone until the reply.
 *   -EAGAIN    `depth` requests are in flight; receive one first
 *   -EMSGSIZE  it is longer than the msize
 *   -EINVAL    its type is not a request's */
int vbl_9p_send(vbl_9p_client *client, const struct vbl_9p_message *request, int flags);

/* Waits for the reply with this tag, or with VBL_9P_ANY for any, and returns its tag. A refusal is
 * a reply too, of type VBL_9P_ERROR; a request that was flushed before it was answered gets one
 * with EINTR. Its strings and data are lent until the next call that waits. timeout_ms is -1 for no
 * limit. After -ETIMEDOUT and -EINTR the request is still in flight. */
int vbl_9p_recv(vbl_9p_client *client, int tag, struct vbl_9p_message *reply, int timeout_ms);

/* Sends a request and waits for its reply, which may be NULL. A refusal is a negative errno. After
 * -ETIMEDOUT and -EINTR the server may still carry it out; that reply is dropped. */
int vbl_9p_request(vbl_9p_client *client, const struct vbl_9p_message *request,
                   struct vbl_9p_message *reply, int timeout_ms);

/* Makes a new fid for a path of any length below `from`. Symbolic links are not followed.
 * timeout_ms is for each of its requests. */
int vbl_9p_walk(vbl_9p_client *client, uint32_t from, const char *path, uint32_t *fid,
                int timeout_ms);

/* Takes the first entry off a reply to readdir: 1, 0 if there are no more, or -EPROTO. It rewrites
 * the reply's data, so each entry can be taken only once. */
int vbl_9p_next_entry(struct vbl_9p_message *reply, struct vbl_9p_entry *entry);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
