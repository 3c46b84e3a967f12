/* Whom a thread acts as on files. */
#ifndef VBL_9P_IDENTITY_H
#define VBL_9P_IDENTITY_H

#include "common.h"

struct identity {
    uint64_t serial;
    size_t users;
    uid_t uid;
    gid_t gid;
    bool listed;  /* in the user database */
    bool claimed; /* by a client, which could as well have claimed to be root */
    int group_count;
    gid_t groups[];
};

uid_t vbl_9p_own_uid(void);

/* By number, or by name if `uid` is VBL_9P_NONE. The result is to free(), and has one user. */
int vbl_9p_identity_find(uint32_t uid, const char *name, struct identity **identity);

/* For the `user` option. Sets NULL if this thread is that user already. */
int vbl_9p_identity_choose(const char *user, struct identity **identity);

bool vbl_9p_identity_has_group(const struct identity *identity, gid_t gid);

/* The thread's own group, which new files get, is `gid`; VBL_9P_NONE is the user's. */
int vbl_9p_identity_assume(const struct identity *identity, uint32_t gid);

/* Gives this thread one more capability, or ends that. False unless it acts as a claimed user. */
bool vbl_9p_identity_grant(unsigned capability, bool on);

#endif
