#include "base/network.h"

#include <arpa/inet.h>
#include <stdlib.h>

static bool parse_one(char *text, struct vbl_network *network)
{
    char *bits = strchr(text, '/');
    if (bits)
        *bits++ = '\0';
    size_t length = strlen(text);
    if (length > 2 && text[0] == '[' && text[length - 1] == ']')
        text++ [length - 1] = '\0';
    network->v6 = strchr(text, ':') != NULL;
    long max = network->v6 ? 128 : 32, value = max;
    if (bits && (!*bits || bits[strspn(bits, "0123456789")]))
        return false;
    if (bits)
        value = strtol(bits, NULL, 10);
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
        if (length == sizeof one || !parse_one(one, &networks->at[networks->count++]))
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
    for (const struct vbl_network *each = networks->at; each < networks->at + networks->count;
         each++) {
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
