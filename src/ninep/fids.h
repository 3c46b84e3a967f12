/* One client's fids. */
#ifndef VBL_9P_FIDS_H
#define VBL_9P_FIDS_H

#include <stdatomic.h>

#include "identity.h"

/* A value that a fid reads, or gathers until it is clunked. */
struct xattr {
    const char *name; /* to set; NULL if it is being read */
    int flags;
    size_t size, have;
    uint8_t bytes[];
};

struct fid {
    /* The leader's. */
    struct fid *next;
    uint32_t number;
    int users;
    int forsaken;    /* those of them that were flushed and answered for, but still run */
    bool orphan;     /* clunked meanwhile, and no longer in the table */
    bool alone;      /* its one user may change the rest */
    bool has_xattr;  /* as counted against the limit */
    uint64_t passed; /* the search in which a request for it last had to wait */

    struct identity *identity; /* with multi_user */
    void *file;
    bool has_file, is_directory, reads, writes;
    atomic_bool has_locked;
    struct xattr *xattr;
};

struct fids {
    struct fid **buckets;
    size_t size, count;
    uint64_t factor; /* secret, so that a client cannot choose numbers that collide */
};

struct fid *vbl_9p_fid_find(const struct fids *fids, uint32_t number);
/* NULL if there is no memory. */
struct fid *vbl_9p_fid_add(struct fids *fids, uint32_t number);
void vbl_9p_fid_take(struct fids *fids, struct fid *fid);
/* Takes those that no request is using, as a list. */
struct fid *vbl_9p_fids_take_idle(struct fids *fids);
bool vbl_9p_fids_have_locked(const struct fids *fids);
void vbl_9p_fid_free(struct fid *fid);

#endif
