/* libverbline-9p: a 9P2000.L server and client.
 *
 * Addresses.  tcp://HOST[:PORT] and rdma://HOST[:PORT] carry standard 9P, which Linux mounts. Their
 * default ports are 564 and 5640. Any other address uses verbline's own protocol, as in verbline.h.
 *
 * Terms.  A fid is the number by which a client refers to a file, and a qid is the server's
 * identity for a file. A tag matches a reply to its request. The msize is the length of the longest
 * message, on which the two ends agree. To flush a request is to cancel it.
 *
 * Errors and structs.  The rules of verbline.h hold here too: a call that fails returns a negative
 * errno, and vbl_last_error() describes the failure. A struct that does not start with a size
 * mirrors 9P2000.L, and so never grows. */
#ifndef VERBLINE_9P_H
#define VERBLINE_9P_H

#include <verbline/verbline.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

#define VBL_9P_MSIZE_MIN 4096
#define VBL_9P_MSIZE_MAX (1024 * 1024)
#define VBL_9P_IO_HEAD_SIZE 24  /* A read or write carries at most the msize less this. */
#define VBL_9P_WALK_MAX 16      /* The most names that one walk may have. */
#define VBL_9P_NONE 0xffffffffU /* Stands for no fid, uid or gid. */

typedef struct vbl_9p_server vbl_9p_server;
typedef struct vbl_9p_directory vbl_9p_directory;
typedef struct vbl_9p_listing vbl_9p_listing;
typedef struct vbl_9p_client vbl_9p_client;

/* Returns whether the address carries standard 9P, and so takes no key. */
bool vbl_9p_is_standard(const char *address);

/* ---- What both ends say about files ---- */

enum { VBL_9P_QID_FILE = 0, VBL_9P_QID_SYMLINK = 0x02, VBL_9P_QID_DIRECTORY = 0x80 };

struct vbl_9p_qid {
    uint8_t type;
    uint32_t version; /* Changes with the contents. Linux does not cache a file that has 0. */
    uint64_t path;    /* A number that no other file in the tree has. */
};

struct vbl_9p_time {
    uint64_t seconds, nanoseconds;
};

#define VBL_9P_GET_BASIC 0x7ff /* Asks getattr for every field of stat(2). */

/* The bits of `valid` that tell setattr what to change. A time without its _GIVEN bit is set to the
 * present time. */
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

/* A byte-range lock. Its owner is one process of one host, on one connection. */
struct vbl_9p_lock {
    uint8_t type;
    uint64_t start, length; /* A length of 0 reaches to the end of the file. */
    uint32_t process;
    const char *host;
};

struct vbl_9p_entry {
    struct vbl_9p_qid qid;
    uint64_t next; /* The offset at which the listing continues after this entry. */
    uint8_t type;  /* The file's type, such as DT_REG. */
    const char *name;
};

/* ---- Serving a tree ----
 * Open a server with a table of file operations, give it addresses, and start it. At the end, shut
 * it down and close it. The directory export is one such table, and examples/ninep/synthetic.c has
 * another.
 *
 * Limits.  These hold for each client, in addition to the server's options. They come to about
 * 64 MiB, not counting fids and pinned memory.
 *   time to agree on a version      30 s, or the client is dropped
 *   requests in flight              256, or 16 MiB; the rest wait
 *   data of unsent replies          16 MiB, and a send queue of 4 MiB
 *   extended attributes in transit  128 of 64 KiB, and then ENOMEM
 *   pinned memory on rdma://        40 times the msize, and 2 MiB
 * If that much memory cannot be pinned, the client gets a smaller msize. A malformed message ends
 * its own connection and no other.
 *
 * Flushes.  A flushed request is either answered before its flush, or never. If it changed
 * anything, it is answered. A request that is never answered makes no fid.
 *
 * Lost clients.  A client that hangs up loses its fids and locks at once. On tcp://, one whose host
 * vanishes loses them after liveness_ms. On verbline's own addresses, it keeps them for as long as
 * it may still resume.
 *
 * On rdma://, an idle client is left alone, so that its mount survives an outage. After liveness_ms
 * of silence, it is probed only if it has locked a file that is still open, if its host connects
 * again, or if the server runs short of connections, descriptors or pinned memory. It is dropped
 * when the probe's retries run out, which takes 60 s by default, and about 15 minutes on iWARP. */

/* The context of one operation. It is valid until the operation returns. */
struct vbl_9p_call {
    size_t size;
    void *tree;      /* The `tree` of the server's options. */
    uint64_t client; /* A number that differs for each connection. */
    uint32_t uid;    /* The user that the thread acts as. */
    bool read_only;
    /* In an open or a create, the client's VBL_9P_O_ flags. With VBL_9P_O_CREAT, an open may create
     * the file again if its name has been removed. */
    uint64_t open_flags;
};

/* Describes a file to make. The type bits of `mode` say which kind it is. */
struct vbl_9p_node {
    uint32_t mode;
    uint32_t major, minor; /* The numbers of a device. */
    const char *target;    /* The text of a symbolic link. */
};

/* The file operations of a tree. Each returns 0, a count, or a negative errno for the client. Any
 * but attach may be NULL. A missing open, fsync or release succeeds, and any other missing
 * operation fails with -EOPNOTSUPP.
 *
 * Operations may block, and may run on several threads at once. The thread that runs the
 * connections calls them itself, and a second thread takes the connections over if one lasts a
 * millisecond or two. While a client's operations of some type take over 100 microseconds, they go
 * straight to other threads.
 *
 * A `file` is the tree's own pointer for one fid. No other operation uses it during open, readdir,
 * remove or release. The server has checked that a name is not empty and has no slash, that only
 * walk gets "." or "..", that a file is open as the operation needs, and that a read-only server is
 * not asked to change anything. */
struct vbl_9p_operations {
    size_t size;
    int (*attach)(struct vbl_9p_call *call, const char *name, void **file, struct vbl_9p_qid *qid);
    /* Looks up `name` in `from`, and returns a new `file` that is not open. A NULL name stands for
     * `from` itself. */
    int (*walk)(struct vbl_9p_call *call, void *from, const char *name, void **file,
                struct vbl_9p_qid *qid);
    /* Frees a `file`. It is the last call for each one, even if it fails. */
    int (*release)(struct vbl_9p_call *call, void *file);

    /* `flags` are those of open(2). create returns a new `file` that is already open. */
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
    /* In rename and remove, a NULL `name` means that `from` is the file itself, and not its
     * directory. */
    int (*rename)(struct vbl_9p_call *call, void *from, const char *name, void *directory,
                  const char *new_name);
    int (*remove)(struct vbl_9p_call *call, void *from, const char *name, bool is_directory);

    /* Sets or clears a lock without waiting. Returns -EAGAIN if another owner's lock conflicts. */
    int (*lock)(struct vbl_9p_call *call, void *file, const struct vbl_9p_lock *lock);
    /* Replaces `lock` with one that conflicts with it. If there is none, sets its type to
     * VBL_9P_UNLOCK. */
    int (*getlock)(struct vbl_9p_call *call, void *file, struct vbl_9p_lock *lock);

    /* With an empty name, getxattr lists the names. With a NULL value, setxattr removes the
     * attribute. `flags` are those of setxattr(2). */
    ssize_t (*getxattr)(struct vbl_9p_call *call, void *file, const char *name, void *to,
                        size_t size);
    int (*setxattr)(struct vbl_9p_call *call, void *file, const char *name, const void *value,
                    size_t size, int flags);

    /* Called when vbl_9p_interrupted has become true for some operation. Wake the operations that
     * are waiting, so that this one can return -EINTR. It must not block. */
    void (*interrupt)(void *tree);
};

/* Returns whether an operation that waits should give up, because the client has flushed its
 * request or gone, or the server is shutting down. `call` is the pointer that the operation got. */
bool vbl_9p_interrupted(const struct vbl_9p_call *call);

/* Copies an entry into the reply to a readdir. Returns false if there is no room for it. */
bool vbl_9p_listing_add(vbl_9p_listing *listing, const struct vbl_9p_entry *entry);

/* Opens a directory for export. Give it to a server as `tree`, with vbl_9p_directory_operations. It
 * needs /proc, and cannot be used in a child of fork().
 *
 * Confinement.  Nothing outside the directory can be reached. The server follows no symbolic link,
 * ".." stops at the root, and a directory that is moved out gives ESTALE. Clients can make device
 * nodes and pipes, but only their own kernels open them. File systems that are mounted inside are
 * exported too, and an automount point is mounted when a client looks it up.
 *
 * Attaching.  An aname that is empty, "/" or the directory's own path attaches the whole export. A
 * path below that attaches a part of it.
 *
 * Writes and locks.  The server buffers no writes, so a full disk fails the write that meets it. It
 * answers an fsync after its own has returned. Locks are the kernel's byte-range locks, so they
 * also conflict with programs on the server. Only a write lock opens the file for writing there.
 *
 * Versions.  A qid's version changes with the file. The exception is a file with hard links, which
 * keeps its version while the client has a fid for it, so that a mount with cache=loose sees one
 * file.
 *
 * Names.  An open file stays the same file through any rename or unlink. A fid that is not open
 * refers to whatever has its name now, and follows its own client's renames. If someone else gives
 * the name to another file or directory, the fid refers to the new one. If someone else removes the
 * name, an open fails with ENOENT, or with O_CREAT makes a new file that only its owner may use. A
 * directory whose name is gone can still be opened. If the name now has another type of file, an
 * open fails with ESTALE until the client's last process has let go of the old one. Where the name
 * is gone or has changed its type, stat and chmod reach the old file. Linux sends fstat and fchmod
 * exactly as it sends stat and chmod.
 *
 * Limits.  A file's path on the server must be shorter than 4096 bytes. The names of a client's
 * fids may take 128 MiB, beyond which it gets ENOMEM. It may have 1024 lock owners, counted for
 * each fid, with 16,384 ranges in all, beyond which it gets ENOLCK. */
int vbl_9p_directory_open(vbl_9p_directory **directory, const char *path);

/* Frees the directory. Close its server first. NULL is ignored. */
void vbl_9p_directory_close(vbl_9p_directory *directory);

/* Returns the operations of an exported directory. A tree may copy the table and replace some of
 * them. */
const struct vbl_9p_operations *vbl_9p_directory_operations(void);

/* The options of a server. It copies the table of operations and the strings. */
struct vbl_9p_server_options {
    size_t size;
    const struct vbl_9p_operations *operations;
    void *tree;     /* Passed to the operations. It must outlive the server. */
    bool read_only; /* Refuses every change, and write locks. Default: false. */
    /* The name or number of the user to act as. Default: the process's own user, or "nobody" if
     * that is root. */
    const char *user;
    /* Acts as the user that each client names, with the groups in this host's database. It needs
     * root. The client is believed about the group of a user's own files (in a create, a chgrp or
     * the set-gid bit), unless that is root's group. As on NFS, a user who may run a program may
     * read it. Default: false. */
    bool multi_user;
    /* The networks that clients may come from, such as "10.0.0.0/8, fd00::/8". A client on shm://
     * counts as 127.0.0.1. Default: any. */
    const char *allow;
    /* How many slow operations may run at once. One client may use half of them, and its other
     * requests wait. Default: 64. */
    int threads;
    /* The most clients at once. Any more are refused. Default: 1024. */
    int max_clients;
    /* The most fids for each client, beyond which it gets EMFILE. A fid of an exported directory
     * takes one or two descriptors, so several clients together can still use them all. Default: a
     * quarter of the limit on descriptors, up to 1,048,576. */
    int max_fids;
    /* The largest msize to agree to, from 4 KiB to 1 MiB. Default: 1 MiB. */
    size_t msize;
    /* The options of the server's loop. Their log callback also gets the server's own lines. It is
     * called on the server's threads, one at a time. Default: a loop's defaults. */
    const struct vbl_loop_options *loop;
    /* Makes O_APPEND atomic for files that are open for reading too. Set it only if no client
     * mounts with a write-back cache, because its pages would be appended as well, which corrupts
     * the file. Default: false. */
    bool atomic_append;
};

/* Makes this thread, and those that it starts, access files as `user` from now on. NULL means the
 * default of the server's `user` option. The thread keeps only the capabilities to bind low ports
 * and to pin memory.
 *
 * Linux lets no thread use RDMA once it has changed its user. So an RDMA server that has to change
 * its user hands every request to a second thread, which is slower. To avoid that, call this before
 * any use of RDMA. A server with multi_user cannot avoid it. */
int vbl_9p_become(const char *user);

/* Makes a server that has no address yet. It fails with -EINVAL for a bad option, and with -EPERM
 * if the user is unknown, or if acting as that user needs root. */
int vbl_9p_server_open(vbl_9p_server **server, const struct vbl_9p_server_options *options);

/* Adds an address, as vbl_listen does. It fails with -EBUSY once the server has started. The server
 * sets the options for sizes and depths itself. On tcp:// and rdma://, the default of liveness_ms
 * is 60 s. `info` may be NULL, and its strings are valid until the server shuts down. */
int vbl_9p_server_listen(vbl_9p_server *server, const char *address,
                         const struct vbl_options *options, struct vbl_listener_info *info);

/* Starts to serve, and returns at once. The server runs on threads of its own, which block every
 * signal. Where unshare(2) is forbidden, they share the process's umask, which should then be 0. */
int vbl_9p_server_start(vbl_9p_server *server);

/* Stops listening, waits for the operations that have begun, answers them, and releases every
 * file. It must not be called from an operation. */
void vbl_9p_server_shutdown(vbl_9p_server *server);

/* Shuts the server down if it is still running, and frees it. NULL is ignored. */
void vbl_9p_server_close(vbl_9p_server *server);

struct vbl_9p_server_info {
    size_t size;
    uint64_t clients, fids; /* How many there are now. */
    uint64_t requests;      /* Requests taken since the start. */
    uint64_t errors;        /* Replies that reported an error. */
};

/* Reads the server's counters. Once the server has all its addresses, any thread may call this, but
 * its log callback may not. It fails with -ESHUTDOWN after vbl_9p_server_shutdown. */
int vbl_9p_server_info(vbl_9p_server *server, struct vbl_9p_server_info *info);

/* Adds the server's metrics to a page, as vbl_metrics_add does for a loop. It may be called
 * wherever vbl_9p_server_info may. */
int vbl_9p_server_metrics(vbl_9p_server *server, vbl_metrics *metrics);

/* ---- The client ---- */

/* The types of message. Beside each are the fields of struct vbl_9p_message that its request and
 * its reply use. A reply's type is its request's plus one. */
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

/* The flags of open and create, with the values that 9P2000.L gives them. */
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

#define VBL_9P_REMOVE_DIRECTORY 0x200 /* The flag that makes unlinkat remove a directory. */

/* Holds any request or reply. A NULL string is sent as an empty one. */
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

#define VBL_9P_ROOT 0   /* The fid of the root, which a new client has attached. */
#define VBL_9P_ANY (-1) /* Tells vbl_9p_recv to take a reply with any tag. */

struct vbl_9p_client_options {
    size_t size;
    /* The name of the tree to attach. Default: "". */
    const char *aname;
    /* The user to attach as, where VBL_OFF means root. Default: the process's own user. */
    int uid;
    /* The largest msize to ask for. Default: 1 MiB, or 128 KiB on rdma://. */
    size_t msize;
    /* How many requests may be in flight: at most 1024, or 32 on rdma://. Default: 16. */
    int depth;
    /* The connection's options. Their timeout_ms covers the attach too. Default: a dial's
     * defaults. */
    const struct vbl_options *connection;
};

struct vbl_9p_client_info {
    size_t size;
    size_t msize;
    int depth;
    const vbl_conn *conn; /* The connection, to pass to vbl_conn_info. */
};

/* Connects, agrees on a version and attaches. It fails as vbl_dial does, with -EPROTO if the server
 * does not speak 9P2000.L, or with the error that the server sends. A client belongs to one thread
 * at a time, and its connection makes progress only during calls on the client. Once the connection
 * has ended, every call fails with the reason. */
int vbl_9p_client_open(vbl_9p_client **client, const char *address,
                       const struct vbl_9p_client_options *options);

/* Hangs up and frees the client. Requests that are still in flight may or may not be carried out.
 * NULL is ignored. */
void vbl_9p_client_close(vbl_9p_client *client);

/* Reports what was agreed with the server. `conn` is valid for as long as the client is. */
int vbl_9p_client_info(const vbl_9p_client *client, struct vbl_9p_client_info *info);

/* Makes the current wait, or else the next one, fail with -EINTR. It is safe to call from any
 * thread and from a signal handler. */
void vbl_9p_client_interrupt(vbl_9p_client *client);

/* Returns a number for a new fid. The numbers count up from 1, and repeat after 2^32 - 2 calls. */
uint32_t vbl_9p_new_fid(vbl_9p_client *client);

/* Starts a request and returns its tag, which is below `depth`. Requests that are in flight
 * together may be carried out in any order. With VBL_MORE, the request may be held back until the
 * next send or receive. With VBL_BORROW, a write's data is not copied, and must stay unchanged
 * until the reply.
 *   -EAGAIN    `depth` requests are in flight, so receive a reply first
 *   -EMSGSIZE  the request is longer than the msize
 *   -EINVAL    the type is not that of a request */
int vbl_9p_send(vbl_9p_client *client, const struct vbl_9p_message *request, int flags);

/* Waits for the reply with this tag, or for any reply with VBL_9P_ANY, and returns its tag. An
 * error from the server is a reply too, of type VBL_9P_ERROR. A request that was flushed before it
 * was answered gets such a reply with EINTR. The reply's strings and data are valid until the next
 * call that waits. A timeout_ms of -1 means no limit. After -ETIMEDOUT or -EINTR, the request is
 * still in flight. */
int vbl_9p_recv(vbl_9p_client *client, int tag, struct vbl_9p_message *reply, int timeout_ms);

/* Sends a request and waits for its reply. `reply` may be NULL. An error from the server is
 * returned as a negative errno. After -ETIMEDOUT or -EINTR, the server may still carry the request
 * out, and its reply is then dropped. */
int vbl_9p_request(vbl_9p_client *client, const struct vbl_9p_message *request,
                   struct vbl_9p_message *reply, int timeout_ms);

/* Makes a new fid for a path of any length below `from`. Symbolic links are not followed. A long
 * path takes several requests, and timeout_ms applies to each. */
int vbl_9p_walk(vbl_9p_client *client, uint32_t from, const char *path, uint32_t *fid,
                int timeout_ms);

/* Takes the next entry from a reply to readdir. Returns 1 with an entry, 0 if there are no more, or
 * -EPROTO. It rewrites the reply's data, so each entry can be taken only once. */
int vbl_9p_next_entry(struct vbl_9p_message *reply, struct vbl_9p_entry *entry);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
