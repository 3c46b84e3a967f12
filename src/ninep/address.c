#include "address.h"

#include <ctype.h>
#include <stdio.h>
#include <strings.h>

static const struct {
    const char *scheme, *raw, *port;
} wires[] = {
    [WIRE_TCP] = {"tcp://", "tcp+raw://", ":564"},
    [WIRE_RDMA] = {"rdma://", "rdma+raw://", ":5640"},
};

static const char *after(const char *text, const char *start)
{
    return strncasecmp(text, start, strlen(start)) ? NULL : text + strlen(start);
}

void vbl_9p_read_address(const char *text, struct address *address)
{
    text = text ? text : "";
    while (isspace((unsigned char)*text))
        text++;
    address->wire = WIRE_VERBLINE;
    (void)snprintf(address->text, sizeof address->text, "%s", text);
    for (enum wire wire = WIRE_TCP; wire <= WIRE_RDMA; wire++) {
        const char *host = after(text, wires[wire].scheme);
        if (!host && !(host = after(text, wires[wire].raw)))
            continue;
        size_t length = strlen(host);
        while (length && (isspace((unsigned char)host[length - 1]) || host[length - 1] == '/'))
            length--;
        bool has_port = memchr(host, ':', length) && host[length - 1] != ']';
        address->wire = wire;
        (void)snprintf(address->text, sizeof address->text, "%s%.*s%s", wires[wire].raw,
                       (int)length, host, has_port ? "" : wires[wire].port);
    }
}

bool vbl_9p_is_standard(const char *address)
{
    struct address read;
    vbl_9p_read_address(address, &read);
    return read.wire != WIRE_VERBLINE;
}
