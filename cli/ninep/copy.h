/* get and put are one copy between two sides: this host's files, and the server's. Functions that
 * return int return 0 or a negative errno. */
#ifndef CLI_NINEP_COPY_H
#define CLI_NINEP_COPY_H

#include <limits.h>
#include <sys/stat.h>

#include "remote.h"

#define TEMPORARY_SIZE 32

/* One that was found or made. A side's release may be called whether or not that worked. */
struct file {
    bool held;   /* it has a descriptor or a fid */
    bool opened; /* for its contents */
    bool stream; /* a pipe or a descriptor, whose contents are meant */
    int fd;      /* on this host, and so are the next two */
    int parent;  /* it must stay open */
    const char *name;
    uint32_t fid; /* on the server */
    struct stat status;
};

/* A name is one step from a directory, and no link is followed. Flags are O_RDONLY, O_WRONLY and
 * O_TRUNC. */
struct side {
    /* A path from the command line. A target may be a link to a directory, if the side allows. */
    int (*find_path)(struct remote *, const char *path, bool is_target, struct file *);
    int (*find)(struct remote *, const struct file *in, const char *name, struct file *);
    int (*release)(struct remote *, struct file *);
    int (*list)(struct remote *, const struct file *, struct names *);
    int (*read_link)(struct remote *, const struct file *, char text[PATH_MAX]);

    int (*open)(struct remote *, struct file *, int flags);
    /* A new, private, open file. With a NULL name it has none until it is linked. */
    int (*create)(struct remote *, const struct file *in, const char *name, struct file *);
    /* To read or to write, until the file is released. -EAGAIN if another is in the way. */
    int (*lock)(struct remote *, const struct file *, int flags);
    int (*sync)(struct remote *, const struct file *);
    int (*resize)(struct remote *, const struct file *, uint64_t size);
    /* The times, and the mode if it is not 0 and the file system keeps modes. */
    int (*set_attributes)(struct remote *, const struct file *, const struct stat *times, mode_t);

    /* A directory, a pipe, a socket, or a link with this text. */
    int (*make)(struct remote *, const struct file *in, const char *name, mode_t, const char *text);
    int (*link)(struct remote *, const struct file *, const struct file *in, const char *name);
    int (*rename)(struct remote *, const struct file *, const struct file *in, const char *name);
    int (*remove)(struct remote *, struct file *);
};

extern const struct side local_side, server_side;

/* The open descriptor that a name such as /dev/stdin stands for, or -1. */
int descriptor_named(const char *path);

struct copy {
    struct remote remote;
    const struct side *from, *to;
    mode_t umask;
    struct file root;       /* the directory that the operands go into */
    size_t root_size;       /* of its path, at the start of every target's */
    const struct file *top; /* the directory that this operand has become */
    void *links;
    struct cleaner *cleaner;
};

struct source {
    const char *path;
    struct file file;
};

struct target {
    const char *path;
    const struct file *in;
    const char *name; /* "" for `in` itself */
    bool exists;
    struct file old;
};

/* The functions below say what went wrong themselves. */

/* copy.c */
void copy_entry(struct copy *copy, struct source *from, struct target *to, int depth);

/* store.c */
mode_t mode_for(const struct copy *copy, const struct source *from);
int store_file(struct copy *copy, struct source *from, struct target *to);
int store_node(struct copy *copy, const struct source *from, const struct target *to);
int store_link(struct copy *copy, const struct file *file, const struct target *to);
int store_attributes(struct copy *copy, const struct source *from, const struct target *to,
                     const struct file *file, bool with_mode);

/* Silently removes a temporary file, or returns -EAGAIN if a copy is still writing it. No other
 * copy can be using a name that is unique. */
int remove_abandoned(struct copy *copy, const struct file *in, const char *name, bool is_unique);
void say_left(const char *target, const char *name);

/* cleaner.c: start it before the connection, and finish it after that is closed. It stays armed if
 * the server was lost. A copy that cannot start one goes on without. */
void cleaner_start(struct copy *copy, const struct session *session);
void cleaner_arm(struct copy *copy, const struct target *to, const char *name, bool is_unique);
void cleaner_disarm(struct copy *copy);
void cleaner_finish(struct copy *copy);

/* links.c: false if the file has no earlier copy that the target could be linked to. */
bool link_to_earlier_copy(struct copy *copy, const struct source *from, const struct target *to);
void note_copy(struct copy *copy, const struct source *from, const struct target *to);
void forget_copies(struct copy *copy);

static inline bool is_same_inode(const struct stat *a, const struct stat *b)
{
    return a->st_ino == b->st_ino && a->st_dev == b->st_dev;
}

static inline bool is_same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

#endif
