/* The table of framings. conn/framing.h says what a row has. */
#pragma once

#include "conn/framing.h"

extern const struct vbl_framing vbl_native_framing, vbl_raw_stream_framing, vbl_raw_rdma_framing;

static inline const struct vbl_framing *vbl_framing_of(enum vbl_framing_id id)
{
    static const struct vbl_framing *const table[] = {
        [VBL_FRAMING_NATIVE] = &vbl_native_framing,
        [VBL_FRAMING_RAW_STREAM] = &vbl_raw_stream_framing,
        [VBL_FRAMING_RAW_RDMA] = &vbl_raw_rdma_framing,
    };
    return table[id];
}

#define VBL_NEEDS_RAW_RDMA "this call needs a raw RDMA connection that is up"
