/* The record that names a queue pair: what is taken is just what would be written, case aside. */
#include <strings.h>

#include "fuzz.h"
#include "path/verbs/oob/oob.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vbl_oob_record record;
    char again[VBL_OOB_RECORD_SIZE];
    if (size < sizeof again)
        return 0;
    char *text = (char *)exact_copy((struct vbl_span){data, sizeof again});
    if (vbl_oob_record_read(text, &record)) {
        HOLDS(record.qpn > 1 && (record.qpn | record.psn | record.peer_qpn) >> 24 == 0);
        vbl_oob_record_write(&record, again);
        HOLDS(!strcasecmp(again, text));
    }
    free(text);

    /* And any good record is taken. */
    memcpy(&record, data, sizeof record);
    record.lid &= 0xffff;
    record.qpn = (record.qpn & 0xffffff) | 2;
    record.psn &= 0xffffff;
    record.peer_qpn &= 0xffffff;
    struct vbl_oob_record read;
    vbl_oob_record_write(&record, again);
    HOLDS(vbl_oob_record_read(again, &read) && !memcmp(&read, &record, sizeof read));
    return 0;
}
