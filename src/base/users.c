#include "base/users.h"

#include <limits.h>
#include <pthread.h>
#include <pwd.h>
#include <stdlib.h>
#include <strings.h>

#include "base/system.h"

static bool find_user(const char *name, uid_t *user)
{
    char *end, buffer[4096];
    struct passwd entry, *found = NULL;
    unsigned long long number = strtoull(name, &end, 10);
    if (!*end && *name != '-' && number < (uid_t)-1) {
        *user = (uid_t)number;
        return true;
    }
    if (getpwnam_r(name, &entry, buffer, sizeof buffer, &found) || !found)
        return false;
    *user = found->pw_uid;
    return true;
}

int vbl_users_parse(const char *text, struct vbl_users *users, struct vbl_error *error)
{
    static const char separators[] = ", \t\r\n";
    *users = (struct vbl_users){0};
    for (size_t length; *(text += strspn(text, separators)); text += length) {
        char name[LOGIN_NAME_MAX];
        length = strcspn(text, separators);
        vbl_print(name, sizeof name, "%.*s", (int)length, text);
        if (!strcasecmp(name, "any"))
            users->any = true;
        else if (users->count == VBL_MAX_USERS)
            return vbl_error_set(error, -EINVAL, "at most %d users can be named (or say any)",
                                 VBL_MAX_USERS);
        else if (!find_user(name, &users->at[users->count++]))
            return vbl_error_set(error, -EINVAL,
                                 "there is no user '%s' here (give names, numbers, or any)", name);
    }
    return 0;
}

bool vbl_users_have(const struct vbl_users *users, uid_t user)
{
    for (size_t i = 0; i < users->count; i++)
        if (users->at[i] == user && vbl_user_is_mapped(user))
            return true;
    return users->any;
}

static uid_t overflow_user = 65534;

static void read_overflow_user(void)
{
    char text[16] = "";
    if (vbl_read_file("/proc/sys/kernel/overflowuid", text, sizeof text - 1) > 0)
        overflow_user = (uid_t)strtoul(text, NULL, 10);
}

bool vbl_user_is_mapped(uid_t user)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_overflow_user);
    if (user != overflow_user)
        return true;
    /* It is a real user only in a namespace that maps every id. */
    char map[64] = "";
    return vbl_read_file("/proc/self/uid_map", map, sizeof map - 1) > 0 &&
           strstr(map, " 4294967295\n");
}
