/* Addresses, networks, sizes and times as users write them. They must survive being written out
 * again, and agree with other arithmetic. */
#include <ctype.h>
#include <inttypes.h>
#include <limits.h>

#include "base/address.h"
#include "base/allow.h"
#include "base/units.h"
#include "fuzz.h"
#include "proto/control.h"

#define TEXT_MOST 400

static bool same_address(const char *text, const struct vbl_address_info *address)
{
    struct vbl_address_info again = VBL_INIT(again);
    return !vbl_parse_address(text, VBL_OFF, &again) && !strcmp(again.scheme, address->scheme) &&
           again.port == address->port && !strcmp(again.host, address->host) &&
           !strcmp(again.endpoint, address->endpoint);
}

static void check_address(const char *text)
{
    struct vbl_address_info address = VBL_INIT(address), other = VBL_INIT(other);
    int code = vbl_parse_address(text, VBL_OFF, &address);
    /* A default port lets no other kind of address through, and changes none. */
    if (!vbl_parse_address(text, 564, &other))
        HOLDS(code ? other.port == 564 : same_address(text, &other));
    if (code) {
        HOLDS(code == -EINVAL && !strncmp(vbl_last_error(), "bad address", 11));
        return;
    }
    const char *host = address.host, *scheme_end = strstr(text, "://");
    HOLDS(strstr(text, host) && !*address.scheme == !scheme_end);
    for (const char *each = host; *each; each++)
        HOLDS(!isspace((unsigned char)*each) && !iscntrl((unsigned char)*each));

    /* Written out plainly, with the scheme in the other case, it is the same address. */
    char again[2 * TEXT_MOST] = " ", *end = again + 1;
    for (const char *each = text; scheme_end && each < scheme_end + 3; each++)
        *end++ = (char)(isupper((unsigned char)*each) ? tolower(*each) : toupper(*each));
    if (address.path == VBL_SHM) {
        HOLDS(*host && strlen(host) <= VBL_SHM_NAME_MAX);
        snprintf(end, TEXT_MOST, "%s/\n", host);
    } else {
        HOLDS(strtoul(strrchr(text, ':') + 1, NULL, 10) == (unsigned)address.port);
        snprintf(end, TEXT_MOST, strchr(host, ':') ? "[%s]:%d/\n" : "%s:%d/\n", host, address.port);
    }
    HOLDS(same_address(again, &address));
}

/* Changing a bit of a network's own address takes it out just if the prefix covers that bit. */
static void check_network(const struct vbl_network *network)
{
    struct vbl_networks one = {1, {*network}};
    struct vbl_error error;
    unsigned width = network->v6 ? 128 : 32;
    HOLDS(network->bits <= width);
    for (unsigned bit = VBL_MAX(network->bits, 1) - 1U; bit <= network->bits && bit < width;
         bit++) {
        union vbl_ip ip = {.v6.sin6_family = network->v6 ? AF_INET6 : AF_INET};
        uint8_t *bytes = network->v6 ? ip.v6.sin6_addr.s6_addr : (uint8_t *)&ip.v4.sin_addr;
        memcpy(bytes, network->bytes, width / 8);
        HOLDS(!vbl_networks_check(&one, &ip, &error));
        bytes[bit / 8] ^= 0x80 >> bit % 8;
        HOLDS(vbl_networks_check(&one, &ip, &error) == (bit < network->bits ? -EPERM : 0));
    }
}

static void check_networks(const char *text)
{
    static const char separators[] = ",; \t\r\n";
    struct vbl_networks networks;
    struct vbl_error error;
    if (vbl_networks_parse(text, &networks, &error))
        return;
    /* Each word is one network, with the prefix that it states. */
    for (size_t i = 0; i < networks.count; i++) {
        text += strspn(text, separators);
        size_t length = strcspn(text, separators);
        const char *slash = memchr(text, '/', length);
        HOLDS(length && (!slash || strtoul(slash + 1, NULL, 10) == networks.at[i].bits));
        check_network(&networks.at[i]);
        text += length;
    }
    HOLDS(!text[strspn(text, separators)]);
}

/* Whether `value` is the number in the text times one of the scales, by other arithmetic. */
static bool is_scaled(const char *text, uint64_t value, const long double scales[4])
{
    char digits[TEXT_MOST + 1];
    text += strspn(text, " \t\n\v\f\r");
    snprintf(digits, sizeof digits, "%.*s", (int)strspn(text, "0123456789."), text);
    for (size_t i = 0; i < 4; i++) {
        long double difference = strtold(digits, NULL) * scales[i] - (long double)value;
        if (VBL_MAX(difference, -difference) <= (long double)value / 1e15L)
            return strpbrk(digits, "0123456789") != NULL;
    }
    return false;
}

/* Adds up a time's parts by other arithmetic. Their first letters tell units apart. */
static bool is_sum(const char *text, int ms)
{
    long double sum = 0;
    while (*(text += strcspn(text, "0123456789."))) {
        char digits[TEXT_MOST + 1];
        text += snprintf(digits, sizeof digits, "%.*s", (int)strspn(text, "0123456789."), text);
        text += strspn(text, " \t\n\v\f\r");
        sum +=
            strtold(digits, NULL) * (!strncasecmp(text, "ms", 2) || !strncasecmp(text, "mil", 3) ? 1
                                     : !strncasecmp(text, "m", 1) ? 6e4
                                     : !strncasecmp(text, "h", 1) ? 36e5
                                                                  : 1e3);
    }
    return VBL_MAX(sum - ms, ms - sum) < 1e-3;
}

static void check_units(const char *text)
{
    size_t bytes;
    int ms, again;
    if (!vbl_parse_size(text, &bytes)) {
        HOLDS(is_scaled(text, bytes, (long double[]){1, 0x1p10, 0x1p20, 0x1p30}));
        HOLDS(strpbrk(text, "kKmMgG") || is_scaled(text, bytes, (long double[]){1, 1, 1, 1}));
    }
    if (!vbl_parse_time(text, &ms)) {
        HOLDS(ms >= 0 && is_sum(text, ms));
        HOLDS(!vbl_parse_time(vbl_time_text(ms).text, &again) && again == ms);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = strndup(size ? (const char *)data : "", VBL_MIN(size, TEXT_MOST));
    HOLDS(text);
    check_address(text);
    check_networks(text);
    check_units(text);
    free(text);
    return 0;
}
