/* What the public calls share. */
#pragma once

#include "framing/framing.h"

/* Parses an address and reads the options for it, or fails as a public call does. A dial passes
 * `data`, which gets the caller's. Afterwards the caller wipes the settings. */
int vbl_read_arguments(const char *text, const struct vbl_options *options,
                       struct vbl_address *address, struct vbl_settings *settings,
                       struct vbl_span *data);
