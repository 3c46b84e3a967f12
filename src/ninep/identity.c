#include "identity.h"

#include <grp.h>
#include <linux/capability.h>
#include <pwd.h>
#include <stdatomic.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define NOBODY 65534
#define GROUPS_MAX 1024
#define KEPT_RIGHTS (1U << CAP_NET_BIND_SERVICE | 1U << CAP_IPC_LOCK)

#ifdef SYS_setgroups32
#define SET_GROUPS SYS_setgroups32
#else
#define SET_GROUPS SYS_setgroups
#endif

static _Thread_local struct {
    uint64_t serial;
    gid_t gid;
    bool limited_claim; /* it is a client's user, and not root */
} assumed;

uid_t vbl_9p_own_uid(void)
{
    return (uid_t)setfsuid((uid_t)-1);
}

/* Other errors are ways of saying that there is no such user, who would get no groups. */
static bool is_outage(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == EIO ||
           error == EAGAIN || error == ERANGE;
}

int vbl_9p_identity_find(uint32_t uid, const char *name, struct identity **identity)
{
    static atomic_uint_least64_t serials;
    char room[16 * KIB];
    struct passwd entry, *found = NULL;
    int error = uid == VBL_9P_NONE ? getpwnam_r(name, &entry, room, sizeof room, &found)
                                   : getpwuid_r(uid, &entry, room, sizeof room, &found);
    if (is_outage(error))
        return FAIL(-error, "cannot read the user database: %s", strerror(error));
    if (!found && uid == VBL_9P_NONE && strcmp(name, "nobody") != 0)
        return FAIL(-EPERM, "there is no user '%s' (give a name that id(1) knows, or a number)",
                    name);

    gid_t groups[GROUPS_MAX];
    int count = found ? GROUPS_MAX : 0;
    if (found && getgrouplist(found->pw_name, found->pw_gid, groups, &count) < 0)
        count = MIN(count, GROUPS_MAX);
    struct identity *made = malloc(sizeof *made + (size_t)count * sizeof *groups);
    if (!made)
        return NO_MEMORY();
    *made = (struct identity){.serial = ++serials,
                              .users = 1,
                              .uid = uid == VBL_9P_NONE ? NOBODY : uid,
                              .gid = found ? found->pw_gid : NOBODY,
                              .listed = found,
                              .group_count = count};
    if (found)
        made->uid = found->pw_uid;
    memcpy(made->groups, groups, (size_t)count * sizeof *groups);
    *identity = made;
    return 0;
}

int vbl_9p_identity_choose(const char *user, struct identity **identity)
{
    uid_t own = vbl_9p_own_uid();
    *identity = NULL;
    if (!user && own)
        return 0;
    user = user ? user : "nobody";
    char *end;
    unsigned long long number = strtoull(user, &end, 10);
    bool numeric = *user && !*end && number < VBL_9P_NONE;
    struct identity *found;
    int code = vbl_9p_identity_find(numeric ? (uint32_t)number : VBL_9P_NONE, user, &found);
    if (code)
        return code;
    if (found->uid != own && !own) {
        *identity = found;
        return 0;
    }
    code = found->uid == own ? 0 : FAIL(-EPERM, "only root can act as the user '%s'", user);
    free(found);
    return code;
}

/* A change of the file-system user alone would leave rights such as those to set file capabilities
 * and to exceed a quota. */
static int set_rights(uint64_t rights, bool for_good)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    if (syscall(SYS_capget, &header, sets))
        return -1;
    for (size_t i = 0; i < COUNT(sets); i++) {
        sets[i].effective = sets[i].permitted & (uint32_t)(rights >> 32 * i);
        if (for_good)
            sets[i].permitted = sets[i].effective;
    }
    return (int)syscall(SYS_capset, &header, sets);
}

/* By system call, because the C library would change every thread. */
static int change(const struct identity *identity, gid_t gid, bool for_good)
{
    if (set_rights(UINT64_MAX, false) ||
        syscall(SET_GROUPS, identity->group_count, identity->groups))
        return -EPERM;
    setfsgid(gid);
    setfsuid(identity->uid);
    if ((gid_t)setfsgid((gid_t)-1) != gid || vbl_9p_own_uid() != identity->uid)
        return -EPERM;
    return set_rights(identity->uid ? KEPT_RIGHTS : UINT64_MAX, for_good) ? -EPERM : 0;
}

bool vbl_9p_identity_has_group(const struct identity *identity, gid_t gid)
{
    for (int i = 0; i < identity->group_count; i++)
        if (identity->groups[i] == gid)
            return true;
    return gid == identity->gid;
}

int vbl_9p_identity_assume(const struct identity *identity, uint32_t gid)
{
    if (gid == VBL_9P_NONE)
        gid = identity->gid;
    if (assumed.serial == identity->serial && assumed.gid == gid)
        return 0;
    int code = change(identity, gid, false);
    assumed.serial = code ? 0 : identity->serial;
    assumed.gid = gid;
    assumed.limited_claim = !code && identity->claimed && identity->uid;
    return code;
}

bool vbl_9p_identity_grant(unsigned capability, bool on)
{
    if (!assumed.limited_claim)
        return false;
    bool set = !set_rights(KEPT_RIGHTS | (on ? 1U << capability : 0), false);
    if (!set)
        assumed.serial = 0; /* The next request starts afresh. */
    return set;
}

int vbl_9p_become(const char *user)
{
    struct identity *identity;
    int code = vbl_9p_identity_choose(user, &identity);
    if (!code && identity && change(identity, identity->gid, true))
        code = FAIL(-EPERM,
                    "cannot act as user %u: that takes CAP_SETUID, CAP_SETGID and a mapping for it "
                    "(or name root as the user)",
                    identity->uid);
    free(identity);
    return code;
}
