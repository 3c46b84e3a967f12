/* This list names the other local users with whom a connection may share memory. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

#define VBL_MAX_USERS 16

struct vbl_users {
    bool any;
    uint8_t count;
    uid_t at[VBL_MAX_USERS];
};

/* Parses text such as "alice, 1001" or "any". Fails with -EINVAL. */
int vbl_users_parse(const char *text, struct vbl_users *users, struct vbl_error *error);
bool vbl_users_have(const struct vbl_users *users, uid_t user);

/* Returns false for the overflow uid, which stands for every user unmapped in this namespace. */
bool vbl_user_is_mapped(uid_t user);
