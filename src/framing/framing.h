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

/* Parses an address and reads the options for it, or fails as a public call does. A dial passes
 * `data`, which gets the caller's. Afterwards the caller wipes the settings. */
static inline int vbl_read_arguments(const char *text, const struct vbl_options *options,
                                     struct vbl_address *address, struct vbl_settings *settings,
                                     struct vbl_span *data)
{
    int code = vbl_address_parse(text, data != NULL, address);
    const struct vbl_option_rules *rules = &vbl_framing_of(address->framing)->rules;
    return code ? code : vbl_settings_read(settings, options, address, rules, data);
}

#define VBL_NEEDS_RAW_RDMA "this call needs a raw RDMA connection that is up"
