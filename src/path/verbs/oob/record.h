/* One end names its queue pair in a record, as Ceph writes it: 64 characters and a NUL. */
#pragma once

#include "base/util.h"

#define VBL_OOB_RECORD_SIZE 65

struct vbl_oob_record {
    uint32_t lid, qpn, psn, peer_qpn;
    uint8_t gid[16];
};

void vbl_oob_record_write(const struct vbl_oob_record *record, char text[VBL_OOB_RECORD_SIZE]);
/* Returns whether it is well formed. */
bool vbl_oob_record_read(const char text[VBL_OOB_RECORD_SIZE], struct vbl_oob_record *record);
