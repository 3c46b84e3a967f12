/* What a service gets from systemd, and tells it. */
#pragma once

#include "base/address.h"

/* Returns a copy of the listening socket that it has passed for this address, or -1. */
int vbl_service_socket(const union vbl_ip *ip);
