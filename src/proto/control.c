#include "proto/control.h"

#define FIELD_HEAD 4
#define NUMBER(name) offsetof(struct vbl_control, name), 0
#define BYTES(name, max) offsetof(struct vbl_control, name), (max)

static const struct field {
    uint16_t tag;
    size_t offset;
    size_t max; /* It is 0 for a number. */
} fields[] = {
    {1, NUMBER(version)},
    {2, NUMBER(oldest_version)},
    {3, NUMBER(max_message)},
    {4, NUMBER(window)},
    {5, NUMBER(paths)},
    {6, NUMBER(loop)},
    {7, NUMBER(id)},
    {8, NUMBER(epoch)},
    {9, NUMBER(offset)},
    {10, NUMBER(reason)},
    {11, NUMBER(resume_ms)},
    {12, NUMBER(probe_address)},
    {13, NUMBER(probe_key)},
    {14, NUMBER(rejoin)},
    {15, NUMBER(features)},
    {16, NUMBER(confirmed)},
    {17, NUMBER(host)},
    {18, NUMBER(pid)},
    {19, NUMBER(rails)},
    {20, NUMBER(rail)},
    {32, BYTES(secret, VBL_SECRET_SIZE)},
    {33, BYTES(node, VBL_NODE_MAX)},
    {34, BYTES(peer_node, VBL_NODE_MAX)},
    {35, BYTES(data, VBL_DATA_MAX)},
    {36, BYTES(offers[VBL_OFFER_SHM], VBL_SHM_NAME_MAX)},
    {37, BYTES(offers[VBL_OFFER_RDMA_CM], VBL_CONTROL_MAX)},
    {38, BYTES(why_not[VBL_KIND_INDEX(VBL_SHM)], VBL_CONTROL_MAX)},
    {39, BYTES(why_not[VBL_KIND_INDEX(VBL_RDMA)], VBL_CONTROL_MAX)},
    {40, BYTES(text, VBL_CONTROL_MAX)},
    {41, BYTES(offers[VBL_OFFER_TCP], VBL_CONTROL_MAX)},
    {42, BYTES(nonce, VBL_NONCE_SIZE)},
    {43, BYTES(proof, VBL_PROOF_SIZE)},
    {44, BYTES(padding, VBL_CONTROL_MAX)},
    {45, BYTES(offers[VBL_OFFER_OOB], VBL_CONTROL_MAX)},
    {46, BYTES(ends, VBL_CONTROL_MAX)},
};

/* Returns the size, and writes unless `to` is NULL. */
static size_t encode(const struct vbl_control *control, uint8_t *to)
{
    size_t size = 0;
    for (const struct field *field = fields; field < fields + VBL_COUNT(fields); field++) {
        const void *member = (const char *)control + field->offset;
        uint64_t number = field->max ? 0 : htole64(*(const uint64_t *)member);
        struct vbl_span value = {(const uint8_t *)&number, number ? sizeof number : 0};
        if (field->max)
            value = *(const struct vbl_span *)member;
        if (!value.size)
            continue;
        if (to) {
            vbl_put32(to + size, (uint32_t)value.size << 16 | field->tag);
            memcpy(to + size + FIELD_HEAD, value.data, value.size);
        }
        size += FIELD_HEAD + value.size;
    }
    return size;
}

int vbl_control_write(struct vbl_wire *wire, enum vbl_packet_type type,
                      const struct vbl_control *control)
{
    size_t size = encode(control, NULL);
    uint8_t *head = vbl_wire_append(wire, VBL_PACKET_HEAD + size);
    if (!head)
        return -ENOMEM;
    vbl_control_head(head, type, size);
    encode(control, head + VBL_PACKET_HEAD);
    return 0;
}

static int read_field(uint16_t tag, struct vbl_span value, struct vbl_control *control)
{
    for (const struct field *field = fields; field < fields + VBL_COUNT(fields); field++) {
        if (field->tag != tag)
            continue;
        void *member = (char *)control + field->offset;
        if (field->max ? value.size > field->max : value.size != sizeof(uint64_t))
            return -EPROTO;
        if (field->max)
            *(struct vbl_span *)member = value;
        else
            *(uint64_t *)member = vbl_get64(value.data);
    }
    return 0;
}

int vbl_control_read(const struct vbl_packet *packet, struct vbl_control *control)
{
    *control = (struct vbl_control){0};
    struct vbl_span rest = {packet->body, packet->size};
    while (rest.size >= FIELD_HEAD) {
        uint32_t head = vbl_get32(rest.data);
        vbl_span_skip(&rest, FIELD_HEAD);
        struct vbl_span value = {rest.data, head >> 16};
        if (value.size > rest.size || read_field((uint16_t)head, value, control))
            return -EPROTO;
        vbl_span_skip(&rest, value.size);
    }
    return rest.size ? -EPROTO : 0;
}

int vbl_bye_errno(uint64_t reason)
{
    static const int numbers[] = {
        [VBL_BYE_REJECTED] = EACCES,       [VBL_BYE_PROTOCOL] = EPROTO,
        [VBL_BYE_WRONG_NODE] = ESTALE,     [VBL_BYE_BUSY] = EBUSY,
        [VBL_BYE_NO_PATH] = ENOPROTOOPT,   [VBL_BYE_NOT_LISTENING] = ECONNREFUSED,
        [VBL_BYE_TIMED_OUT] = ETIMEDOUT,   [VBL_BYE_NO_KEY] = ENOKEY,
        [VBL_BYE_BAD_PROOF] = EKEYREJECTED};
    return reason < VBL_COUNT(numbers) && numbers[reason] ? -numbers[reason] : -ECONNRESET;
}

void vbl_span_text(struct vbl_span span, char *to, size_t size)
{
    size = VBL_MIN(span.size, size - 1);
    vbl_copy(to, span.data, size);
    to[size] = '\0';
    vbl_make_printable(to);
}

/* Each is an IPv6 or IPv4-mapped address and a port, both in network order. */
struct vbl_span vbl_ips_pack(const struct vbl_ips *ips, uint8_t to[VBL_MAX_IPS * VBL_PACKED_IP])
{
    for (size_t i = 0; i < ips->count; i++) {
        const union vbl_ip *ip = &ips->at[i];
        struct in6_addr address = vbl_ip_as_v6(ip);
        memcpy(to + i * VBL_PACKED_IP, &address, sizeof address);
        memcpy(to + i * VBL_PACKED_IP + sizeof address, &ip->v4.sin_port, sizeof(in_port_t));
    }
    return (struct vbl_span){to, ips->count * VBL_PACKED_IP};
}

void vbl_ips_unpack(struct vbl_span packed, struct vbl_ips *ips)
{
    ips->count = 0;
    for (; packed.size >= VBL_PACKED_IP; vbl_span_skip(&packed, VBL_PACKED_IP)) {
        union vbl_ip mapped = {.v6.sin6_family = AF_INET6};
        memcpy(&mapped.v6.sin6_addr, packed.data, sizeof mapped.v6.sin6_addr);
        memcpy(&mapped.v6.sin6_port, packed.data + sizeof mapped.v6.sin6_addr, sizeof(in_port_t));
        union vbl_ip ip = vbl_ip_from(&mapped.any);
        vbl_ips_add(ips, &ip);
    }
}
