/* Parses addresses as users write them. */
#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "common/sized.h"
#include "transport/transport.h"

static bool is_same_host(const struct vbl_address *address)
{
    return vbl_first_transport(address)->same_host;
}

/* These return what is wrong, or NULL. */

static const char *parse_scheme(char **text, struct vbl_address *address)
{
    char *end = strstr(*text, "://");
    if (!end)
        return NULL;
    *end = '\0';
    char *suffix = strchr(*text, '+');
    VBL_EACH_TRANSPORT (row) {
        vbl_print(address->scheme, sizeof address->scheme, "%s%s", row->name, suffix ? "+raw" : "");
        if (strcasecmp(*text, address->scheme) != 0 || (suffix && !row->raw))
            continue;
        address->transport = row;
        address->framing = suffix ? row->raw : VBL_FRAMING_NATIVE;
        *text = end + strlen("://");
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
            (!is_same_host(address) && strchr("/[]@", host[i])))
            return "the name has a character that cannot be part of it";
    memcpy(address->host, host, length + 1);
    return NULL;
}

static const char *parse(char *text, int default_port, struct vbl_address *address)
{
    const char *wrong = parse_scheme(&text, address);
    if (wrong)
        return wrong;
    size_t length = strlen(text);
    if (length && text[length - 1] == '/')
        text[--length] = '\0';
    if (is_same_host(address))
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
    if (has_port) {
        unsigned long port = strtoul(colon + 1, &end, 10);
        if (!isdigit((unsigned char)colon[1]) || *end || port > UINT16_MAX)
            return "the port is not a number up to 65535";
        address->port = (uint16_t)port;
    }
    return parse_host(strcmp(text, "*") ? text : "", sizeof address->host - 1, address);
}

static int parse_text(const char *text, int default_port, struct vbl_address *address)
{
    *address = (struct vbl_address){0};
    text = text ? text + strspn(text, " \t\n\v\f\r") : "";
    size_t length = strlen(text);
    while (length && isspace((unsigned char)text[length - 1]))
        length--;

    char copy[sizeof address->host + 32];
    vbl_print(copy, sizeof copy, "%.*s", (int)VBL_MIN(length, sizeof copy), text);
    const char *wrong =
        length < sizeof copy ? parse(copy, default_port, address) : "it is too long";
    if (!wrong)
        return 0;
    return VBL_FAIL(-EINVAL, "bad address '%.*s': %s", (int)VBL_MIN(length, 100), text, wrong);
}

int vbl_address_parse(const char *text, bool to_dial, struct vbl_address *address)
{
    int code = parse_text(text, VBL_OFF, address);
    if (code || !to_dial || is_same_host(address) || address->port)
        return code;
    return VBL_FAIL(-EINVAL, "bad address '%s': port 0 cannot be dialled", text);
}

int vbl_parse_address(const char *text, int default_port, struct vbl_address_info *info)
{
    struct vbl_address address;
    if (default_port < VBL_OFF || default_port > UINT16_MAX)
        return VBL_FAIL(-EINVAL, "the default port is neither VBL_OFF nor a number up to 65535");
    if (parse_text(text, default_port, &address))
        return -EINVAL;
    struct vbl_address_info ours = {.path = address.transport ? address.transport->kind : 0,
                                    .raw = address.framing != VBL_FRAMING_NATIVE,
                                    .port = address.port};
    const char *format = is_same_host(&address)      ? "%s"
                         : strchr(address.host, ':') ? "[%s]:%d"
                                                     : "%s:%d";
    vbl_print(ours.scheme, sizeof ours.scheme, "%s", address.scheme);
    vbl_print(ours.host, sizeof ours.host, "%s", address.host);
    vbl_print(ours.endpoint, sizeof ours.endpoint, format, address.host, ours.port);
    return vbl_sized_out(info, &ours, sizeof ours);
}
