/* What the 9P commands share. Functions that return int return 0 or a negative errno. */
#ifndef CLI_NINEP_REMOTE_H
#define CLI_NINEP_REMOTE_H

#include <verbline/9p.h>

#include "../report.h"
#include "../session.h"

#define TREE_DEPTH_MAX 256
#define REQUEST(kind, ...) (&(struct vbl_9p_message){.type = VBL_9P_##kind, __VA_ARGS__})

int run_9p_serve(struct session *session);
int run_9p_ls(struct session *session);
int run_9p_cat(struct session *session);
int run_9p_get(struct session *session);
int run_9p_put(struct session *session);

/* Says where the server listens, and how a kernel mounts that. */
void announce_listener(const struct args *args, const struct vbl_listener_info *info);

struct remote {
    const struct args *args;
    vbl_9p_client *client;
    size_t chunk; /* of a read or write */
    int depth;
    int status;
    bool lost;     /* the connection, and that has been said */
    size_t listed; /* bytes of names being held */

    bool shows_progress;
    uint64_t files, bytes, began, shown;
};

/* These two return an exit status. */
int remote_open(struct remote *remote, const struct session *session);
int remote_close(struct remote *remote);

/* After a signal, or when the connection is lost. */
bool remote_is_over(const struct remote *remote);

/* Whether the server can be asked nothing more. */
bool remote_is_cut_off(const struct remote *remote);

/* Says that something could not be done to a file, and notes the failure. Returns `code`. */
int remote_fail(struct remote *remote, int code, const char *doing, const char *path);

/* Likewise, with a reason of ours. */
int remote_refuse(struct remote *remote, const char *doing, const char *path, const char *why);
void remote_refuse_copy(struct remote *remote, const char *from, const char *to, const char *why);

bool remote_is_this_host(const struct remote *remote);

/* As vbl_9p_request. After a signal it waits only briefly, which is enough to tidy up. */
int remote_call(struct remote *remote, const struct vbl_9p_message *request,
                struct vbl_9p_message *reply);
int remote_receive(struct remote *remote, int tag, struct vbl_9p_message *reply);
int remote_clunk(struct remote *remote, uint32_t fid);
int remote_walk(struct remote *remote, uint32_t from, const char *path, uint32_t *fid);

/* A new fid, with its attributes. */
int remote_find(struct remote *remote, uint32_t from, const char *path, uint32_t *fid,
                struct vbl_9p_attr *attr);

/* listing.c */
struct names {
    char **at;
    size_t count, room;
};

/* Sorted, without "." and "..". Free them even after a failure. */
int remote_list(struct remote *remote, uint32_t directory, struct names *names);
int names_add(struct remote *remote, struct names *names, const char *name);
void names_free(struct remote *remote, struct names *names);

/* Counts a name that is kept elsewhere against the same limit. */
int names_reserve(struct remote *remote, size_t size);

/* paths.c: whether it names an entry of a directory, and nothing further. */
bool is_plain_name(const char *name);

/* Whether it ends in a slash, "." or "..". */
bool must_be_directory(const char *path);

/* To free(); NULL if there is no memory. A path such as "/" or "a/.." has "" as its last name. */
char *join_path(const char *directory, const char *name);
char *last_name(const char *path);
char *path_above(const char *path);

/* With every byte that could steer a terminal as \ooo. Lasts until the next call. */
const char *escaped(const char *name);

/* transfer.c */
struct extent {
    bool sparse;      /* blocks of zeros are to be skipped */
    uint64_t size;    /* a hint at first, and then what the source had */
    uint64_t written; /* where the last write ended, which is short of a final hole */
};

/* Between an open fid and a descriptor, with many requests in flight. They say what went wrong
 * themselves. */
int download(struct remote *remote, uint32_t fid, int fd, struct extent *extent, const char *path);
int upload(struct remote *remote, int fd, uint32_t fid, struct extent *extent, const char *path);

#endif
