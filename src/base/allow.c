#include "base/allow.h"

#include <arpa/inet.h>
#include <limits.h>
#include <pthread.h>
#include <pwd.h>
#include <stdlib.h>

#include "base/system.h"

static bool parse_network(char *text, struct vbl_network *network)
{
    char *bits = strchr(text, '/');
    if (bits)
        *bits++ = '\0';
    size_t length = strlen(text);
    if (length > 2 && text[0] == '[' && text[length - 1] == ']')
        text++ [length - 1] = '\0';
    network->v6 = strchr(text, ':') != NULL;
    if (bits && (!*bits || bits[strspn(bits, "0123456789")]))
        return false;
    long max = network->v6 ? 128 : 32, value = bits ? strtol(bits, NULL, 10) : max;
    network->bits = (uint8_t)value;
    return value <= max && inet_pton(network->v6 ? AF_INET6 : AF_INET, text, network->bytes) == 1;
}

int vbl_networks_parse(const char *text, struct vbl_networks *networks, struct vbl_error *error)
{
    static const char separators[] = ",; \t\r\n";
    networks->count = 0;
    while (*(text += strspn(text, separators))) {
        char one[64];
        int length = (int)VBL_MIN(strcspn(text, separators), sizeof one);
        vbl_print(one, sizeof one, "%.*s", length, text);
        if (networks->count == VBL_MAX_NETWORKS)
            return vbl_error_set(error, -EINVAL, "there are more than %d networks",
                                 VBL_MAX_NETWORKS);
        if (length == sizeof one || !parse_network(one, &networks->at[networks->count++]))
            return vbl_error_set(error, -EINVAL,
                                 "'%.*s' is not a network: write it like 10.0.0.0/8 or fd00::/8",
                                 length, text);
        text += length;
    }
    return 0;
}

int vbl_networks_check(const struct vbl_networks *networks, const union vbl_ip *ip,
                       struct vbl_error *error)
{
    if (!networks->count || !ip->any.sa_family)
        return 0;
    bool v6 = ip->any.sa_family == AF_INET6;
    const uint8_t *bytes = v6 ? ip->v6.sin6_addr.s6_addr : (const uint8_t *)&ip->v4.sin_addr;
    for (size_t i = 0; i < networks->count; i++) {
        const struct vbl_network *each = &networks->at[i];
        size_t whole = each->bits / 8, rest = each->bits % 8;
        if (each->v6 == v6 && !memcmp(bytes, each->bytes, whole) &&
            (!rest || !((bytes[whole] ^ each->bytes[whole]) >> (8 - rest))))
            return 0;
    }
    return vbl_error_set(
        error, -EPERM,
        "%s is outside the allowed networks (see the networks option and VERBLINE_NETWORKS)",
        vbl_ip_host_text(ip).text);
}

static bool find_user(const char *name, uid_t *user)
{
    char *end, buffer[4096];
    struct passwd entry, *found = NULL;
    unsigned long long number = strtoull(name, &end, 10);
    bool numeric = !*end && *name != '-' && number < (uid_t)-1;
    if (!numeric && (getpwnam_r(name, &entry, buffer, sizeof buffer, &found) || !found))
        return false;
    *user = numeric ? (uid_t)number : found->pw_uid;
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
