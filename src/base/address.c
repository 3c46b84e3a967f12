#include "base/address.h"

#include <ctype.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <strings.h>

#include "common/sized.h"

const char *vbl_path_name(enum vbl_path_kind path)
{
    return path == VBL_SHM ? "shm" : path == VBL_RDMA ? "rdma" : path == VBL_TCP ? "tcp" : "none";
}

static const struct {
    const char *text;
    enum vbl_path_kind path;
    unsigned flavour;
} schemes[] = {
    {"shm://", VBL_SHM, 0},
    {"tcp://", VBL_TCP, 0},
    {"tcp+raw://", VBL_TCP, VBL_RAW},
    {"rdma://", VBL_RDMA, 0},
    {"rdma+raw://", VBL_RDMA, VBL_RAW},
    {"rdma-oob://", VBL_RDMA, VBL_OOB},
    {"rdma-oob+raw://", VBL_RDMA, VBL_OOB | VBL_RAW},
    {"rdma-xrc://", VBL_RDMA, VBL_XRC},
};

const char *vbl_scheme_text(const struct vbl_address *address)
{
    for (size_t i = 0; i < VBL_COUNT(schemes); i++)
        if (schemes[i].path == address->scheme && schemes[i].flavour == address->flavour)
            return schemes[i].text;
    return "";
}

/* These return what is wrong, or NULL. */

static const char *parse_scheme(char **text, struct vbl_address *address)
{
    if (!strstr(*text, "://"))
        return NULL;
    for (size_t i = 0; i < VBL_COUNT(schemes); i++) {
        if (strncasecmp(*text, schemes[i].text, strlen(schemes[i].text)) != 0)
            continue;
        address->scheme = schemes[i].path;
        address->flavour = schemes[i].flavour;
        *text += strlen(schemes[i].text);
        return NULL;
    }
    return "the scheme is not one of rdma://, rdma-oob://, rdma-xrc://, tcp:// and shm://, or a "
           "+raw one";
}

static const char *parse_host(const char *host, size_t max, struct vbl_address *address)
{
    size_t length = strlen(host);
    if (length > max)
        return "the name is too long";
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)host[i] <= ' ' || host[i] == 0x7f ||
            (address->scheme != VBL_SHM && strchr("/[]@", host[i])))
            return "the name has a character that cannot be part of it";
    memcpy(address->host, host, length + 1);
    return NULL;
}

static const char *parse_port(const char *text, uint16_t *port)
{
    unsigned value = 0;
    const char *digit = text;
    for (; isdigit((unsigned char)*digit) && value <= UINT16_MAX; digit++)
        value = value * 10 + (unsigned)(*digit - '0');
    *port = (uint16_t)value;
    return digit == text || *digit || value > UINT16_MAX ? "the port is not a number up to 65535"
                                                         : NULL;
}

static const char *parse(char *text, int default_port, struct vbl_address *address)
{
    const char *wrong = parse_scheme(&text, address);
    if (wrong)
        return wrong;
    size_t length = strlen(text);
    if (length && text[length - 1] == '/')
        text[--length] = '\0';
    if (address->scheme == VBL_SHM)
        return length ? parse_host(text, VBL_SHM_NAME_MAX, address) : "write shm://NAME";

    char *colon = strrchr(text, ':');
    bool has_port = colon && !strchr(colon, ']');
    if (!has_port && default_port < 0)
        return "it has no port; write HOST:PORT";
    char *end = has_port ? colon : text + length;
    *end = '\0';
    if (*text == '[' && end[-1] == ']') {
        end[-1] = '\0';
        if (!strchr(++text, ':'))
            return "only an IPv6 address goes in brackets";
    } else if (strchr(text, ':')) {
        return "an IPv6 address goes in brackets, as in [::1]:7471";
    }
    address->port = (uint16_t)default_port;
    wrong = has_port ? parse_port(colon + 1, &address->port) : NULL;
    return wrong ? wrong
                 : parse_host(strcmp(text, "*") ? text : "", sizeof address->host - 1, address);
}

static int parse_text(const char *text, int default_port, struct vbl_address *address,
                      struct vbl_error *error)
{
    *address = (struct vbl_address){0};
    text = text ? text : "";
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;

    char copy[sizeof address->host + 32];
    const char *wrong = "it is too long";
    if (length < sizeof copy) {
        memcpy(copy, text, length);
        copy[length] = '\0';
        wrong = parse(copy, default_port, address);
    }
    if (!wrong)
        return 0;
    return vbl_error_set(error, -EINVAL, "bad address '%.*s': %s", (int)VBL_MIN(length, 100), text,
                         wrong);
}

int vbl_address_parse(const char *text, struct vbl_address *address, struct vbl_error *error)
{
    return parse_text(text, VBL_OFF, address, error);
}

int vbl_parse_address(const char *text, int default_port, struct vbl_address_info *info)
{
    struct vbl_address address;
    if (default_port < VBL_OFF || default_port > UINT16_MAX)
        return VBL_FAIL(-EINVAL, "the default port is neither VBL_OFF nor a number up to 65535");
    if (parse_text(text, default_port, &address, vbl_thread_error()))
        return -EINVAL;
    struct vbl_address_info ours = {
        .path = address.scheme, .raw = address.flavour & VBL_RAW, .port = address.port};
    const char *scheme = vbl_scheme_text(&address);
    vbl_print(ours.scheme, sizeof ours.scheme, "%.*s", (int)strcspn(scheme, ":"), scheme);
    vbl_print(ours.host, sizeof ours.host, "%s", address.host);
    vbl_print(ours.endpoint, sizeof ours.endpoint,
              address.scheme == VBL_SHM   ? "%s"
              : strchr(address.host, ':') ? "[%s]:%d"
                                          : "%s:%d",
              address.host, ours.port);
    return vbl_sized_out(info, &ours, sizeof ours);
}

int vbl_address_parse_remote(const char *text, struct vbl_address *address, struct vbl_error *error)
{
    int code = vbl_address_parse(text, address, error);
    if (code || address->scheme == VBL_SHM || address->port)
        return code;
    return vbl_error_set(error, -EINVAL, "bad address '%s': port 0 cannot be dialled", text);
}

int vbl_resolve(const char *host, uint16_t port, bool numeric, struct vbl_ips *ips,
                struct vbl_error *error)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = numeric ? AI_NUMERICHOST : 0};
    struct addrinfo *found;
    ips->count = 0;
    int failure = getaddrinfo(host, NULL, &hints, &found);
    /* A minimal system has no /etc/hosts. */
    if (failure && !numeric && !strcasecmp(host, "localhost"))
        failure = getaddrinfo("127.0.0.1", NULL, &hints, &found);
    if (failure)
        return vbl_error_set(error, -ENXIO,
                             "cannot look up '%s': %s (check the name, or give an IP address)",
                             host, failure == EAI_SYSTEM ? strerror(errno) : gai_strerror(failure));
    for (const struct addrinfo *each = found; each; each = each->ai_next) {
        union vbl_ip ip = vbl_ip_from(each->ai_addr);
        vbl_ip_set_port(&ip, port);
        vbl_ips_add(ips, &ip);
    }
    freeaddrinfo(found);
    return 0;
}

union vbl_ip vbl_ip_from(const struct sockaddr *address)
{
    union vbl_ip ip;
    memset(&ip, 0, sizeof ip);
    if (address->sa_family == AF_INET)
        memcpy(&ip.v4, address, sizeof ip.v4);
    if (address->sa_family != AF_INET6)
        return ip;
    struct sockaddr_in6 v6;
    memcpy(&v6, address, sizeof v6);
    if (IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr)) {
        ip.v4.sin_family = AF_INET;
        ip.v4.sin_port = v6.sin6_port;
        memcpy(&ip.v4.sin_addr, &v6.sin6_addr.s6_addr[12], sizeof ip.v4.sin_addr);
    } else {
        ip.v6 = v6;
    }
    return ip;
}

static bool is_v6(const union vbl_ip *ip)
{
    return ip->any.sa_family == AF_INET6;
}

socklen_t vbl_ip_size(const union vbl_ip *ip)
{
    return is_v6(ip) ? sizeof ip->v6 : sizeof ip->v4;
}

/* Both families keep the port in the same place. */
uint16_t vbl_ip_port(const union vbl_ip *ip)
{
    return ntohs(ip->v4.sin_port);
}

void vbl_ip_set_port(union vbl_ip *ip, uint16_t port)
{
    ip->v4.sin_port = htons(port);
}

bool vbl_ip_same_host(const union vbl_ip *a, const union vbl_ip *b)
{
    return a->any.sa_family == b->any.sa_family &&
           (is_v6(a) ? IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr)
                     : a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr);
}

bool vbl_ip_is_wildcard(const union vbl_ip *ip)
{
    return is_v6(ip) ? IN6_IS_ADDR_UNSPECIFIED(&ip->v6.sin6_addr) : !ip->v4.sin_addr.s_addr;
}

bool vbl_ip_is_loopback(const union vbl_ip *ip)
{
    return is_v6(ip) ? IN6_IS_ADDR_LOOPBACK(&ip->v6.sin6_addr)
                     : ntohl(ip->v4.sin_addr.s_addr) >> 24 == 127;
}

bool vbl_ip_is_link_local(const union vbl_ip *ip)
{
    return is_v6(ip) && IN6_IS_ADDR_LINKLOCAL(&ip->v6.sin6_addr);
}

bool vbl_ips_have(const struct vbl_ips *ips, const union vbl_ip *ip)
{
    for (size_t i = 0; i < ips->count; i++)
        if (vbl_ip_same_host(&ips->at[i], ip))
            return true;
    return false;
}

void vbl_ips_add(struct vbl_ips *ips, const union vbl_ip *ip)
{
    if (ip->any.sa_family && ips->count < VBL_MAX_IPS && !vbl_ips_have(ips, ip))
        ips->at[ips->count++] = *ip;
}

void vbl_local_ips(const union vbl_ip *bound, bool (*keep)(void *context, union vbl_ip ip),
                   void *context, struct vbl_ips *ips)
{
    struct ifaddrs *all;
    ips->count = 0;
    if (!vbl_ip_is_wildcard(bound)) {
        vbl_ips_add(ips, bound);
        return;
    }
    if (getifaddrs(&all))
        return;
    /* Link-local addresses come last: they are of use only to a peer that has dialled one. */
    for (int link_local = 0; link_local <= 1; link_local++) {
        for (const struct ifaddrs *each = all; each; each = each->ifa_next) {
            if (!each->ifa_addr || (each->ifa_flags & IFF_LOOPBACK))
                continue;
            union vbl_ip ip = vbl_ip_from(each->ifa_addr);
            bool covered = ip.any.sa_family == AF_INET || (is_v6(&ip) && is_v6(bound));
            if (covered && vbl_ip_is_link_local(&ip) == link_local &&
                (!keep || keep(context, ip))) {
                vbl_ip_set_port(&ip, vbl_ip_port(bound));
                vbl_ips_add(ips, &ip);
            }
        }
    }
    freeifaddrs(all);
}

struct in6_addr vbl_ip_as_v6(const union vbl_ip *ip)
{
    struct in6_addr mapped = {.s6_addr = {[10] = 0xff, [11] = 0xff}};
    memcpy(&mapped.s6_addr[12], &ip->v4.sin_addr, sizeof ip->v4.sin_addr);
    return is_v6(ip) ? ip->v6.sin6_addr : mapped;
}

struct vbl_ip_text vbl_ip_host_text(const union vbl_ip *ip)
{
    struct vbl_ip_text host;
    if (getnameinfo(&ip->any, vbl_ip_size(ip), host.text, sizeof host.text, NULL, 0,
                    NI_NUMERICHOST))
        host.text[0] = '\0';
    return host;
}

struct vbl_ip_text vbl_ip_text(const union vbl_ip *ip)
{
    struct vbl_ip_text both = {""};
    if (ip->any.sa_family)
        vbl_print(both.text, sizeof both.text, is_v6(ip) ? "[%s]:%u" : "%s:%u",
                  vbl_ip_host_text(ip).text, vbl_ip_port(ip));
    return both;
}
