/* The local users that a connection may share memory with, besides its own. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

#define VBL_MAX_USERS 16

struct vbl_users {
    bool any;
    uint8_t count;
    uid_t at[VBL_MAX_USERS];
};

/* "alice, 1001" or "any". Fails with -EINVAL. */
int vbl_users_parse(const char *text, struct vbl_users *users, struct vbl_error *error);
bool vbl_users_have(const struct vbl_users *users, uid_t user);

/* False for the id that stands for every user whom this user namespace does not map. */
bool vbl_user_is_mapped(uid_t user);
