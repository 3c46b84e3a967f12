#include "allow.h"

#include <arpa/inet.h>
#include <stdio.h>

/* Returns how many bits the address has, or 0. */
static unsigned parse_ip(const char *text, size_t length, uint8_t *bytes)
{
    char ip[INET6_ADDRSTRLEN];
    if (length > 2 && text[0] == '[' && text[length - 1] == ']') {
        text++;
        length -= 2;
    }
    if (length >= sizeof ip)
        return 0;
    (void)snprintf(ip, sizeof ip, "%.*s", (int)length, text);
    ip[strcspn(ip, "%")] = 0;
    if (inet_pton(AF_INET6, ip, bytes) == 1)
        return 128;
    memset(bytes, 0, 10);
    bytes[10] = bytes[11] = 0xff;
    return inet_pton(AF_INET, ip, bytes + 12) == 1 ? 32 : 0;
}

static bool parse_network(const char *text, size_t length, struct network *network)
{
    size_t before = MIN(strcspn(text, "/"), length), digits = length - before - 1;
    unsigned long width = parse_ip(text, before, network->bytes), bits = width;
    if (before < length) {
        if (!digits || strspn(text + before + 1, "0123456789") != digits)
            return false;
        bits = strtoul(text + before + 1, NULL, 10);
    }
    network->bits = (unsigned)(128 - width + bits);
    return width && bits <= width;
}

int vbl_9p_allow_parse(const char *text, struct allowed *allowed)
{
    static const char separators[] = ",; \t\r\n";
    while (*(text += strspn(text, separators))) {
        size_t length = strcspn(text, separators);
        if (allowed->count == COUNT(allowed->networks))
            return FAIL(-EINVAL, "more than %zu networks are allowed", allowed->count);
        if (!parse_network(text, length, &allowed->networks[allowed->count++]))
            return FAIL(-EINVAL, "'%.*s' is not a network: write it like 10.0.0.0/8 or fd00::/8",
                        (int)MIN(length, 64), text);
        text += length;
    }
    return allowed->count ? 0 : FAIL(-EINVAL, "the list of allowed networks is empty");
}

bool vbl_9p_allows(const struct allowed *allowed, const char *remote)
{
    if (!allowed->count)
        return true;
    struct vbl_address_info from = VBL_INIT(from);
    if (vbl_parse_address(remote, VBL_OFF, &from))
        return false;
    const char *host = from.path == VBL_SHM ? "127.0.0.1" : from.host;
    uint8_t bytes[16];
    if (!parse_ip(host, strlen(host), bytes))
        return false;
    for (size_t i = 0; i < allowed->count; i++) {
        const struct network *network = &allowed->networks[i];
        size_t whole = network->bits / 8, rest = network->bits % 8;
        if (memcmp(bytes, network->bytes, whole) == 0 &&
            (!rest || !((bytes[whole] ^ network->bytes[whole]) >> (8 - rest))))
            return true;
    }
    return false;
}
