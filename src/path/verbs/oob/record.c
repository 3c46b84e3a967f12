#include "path/verbs/oob/oob.h"

#include <ctype.h>

#define GID_AT 32
#define MAX_24_BITS 0xffffffU

void vbl_oob_record_write(const struct vbl_oob_record *record, char text[VBL_OOB_RECORD_SIZE])
{
    vbl_print(text, GID_AT + 1, "%04x:%08x:%08x:%08x:", record->lid, record->qpn, record->psn,
              record->peer_qpn);
    for (size_t i = 0; i < sizeof record->gid; i++)
        vbl_print(text + GID_AT + 2 * i, 3, "%02x", record->gid[i]);
}

static uint32_t hex(const char *text, size_t digits)
{
    uint32_t value = 0;
    for (size_t i = 0; i < digits; i++)
        value =
            value << 4 | (uint32_t)(text[i] <= '9' ? text[i] - '0' : (text[i] | 0x20) - 'a' + 10);
    return value;
}

bool vbl_oob_record_read(const char text[VBL_OOB_RECORD_SIZE], struct vbl_oob_record *record)
{
    for (size_t i = 0; i < VBL_OOB_RECORD_SIZE - 1; i++)
        if (i < GID_AT && i % 9 == 4 ? text[i] != ':' : !isxdigit((unsigned char)text[i]))
            return false;
    *record = (struct vbl_oob_record){.lid = hex(text, 4),
                                      .qpn = hex(text + 5, 8),
                                      .psn = hex(text + 14, 8),
                                      .peer_qpn = hex(text + 23, 8)};
    for (size_t i = 0; i < sizeof record->gid; i++)
        record->gid[i] = (uint8_t)hex(text + GID_AT + 2 * i, 2);
    /* Queue pairs 0 and 1 are the fabric's own. */
    return !text[VBL_OOB_RECORD_SIZE - 1] && record->qpn > 1 &&
           (record->qpn | record->psn | record->peer_qpn) <= MAX_24_BITS;
}
