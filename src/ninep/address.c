#include "address.h"

#include <stdio.h>

#define TCP_PORT 564
#define RDMA_PORT 5640

int vbl_9p_read_address(const char *text, struct address *address)
{
    struct vbl_address_info info = VBL_INIT(info);
    if (vbl_parse_address(text, TCP_PORT, &info))
        return -EINVAL;
    if (info.path == VBL_TCP) {
        address->wire = WIRE_TCP;
        (void)snprintf(address->text, sizeof address->text, "tcp+raw://%s", info.endpoint);
    } else if (strcmp(info.scheme, "rdma") == 0 || strcmp(info.scheme, "rdma+raw") == 0) {
        address->wire = WIRE_RDMA;
        (void)vbl_parse_address(text, RDMA_PORT, &info);
        (void)snprintf(address->text, sizeof address->text, "rdma+raw://%s", info.endpoint);
    } else {
        /* The text stays as it is, because verbline's own addresses have no default port. */
        address->wire = WIRE_VERBLINE;
        (void)snprintf(address->text, sizeof address->text, "%s", text ? text : "");
    }
    return 0;
}

bool vbl_9p_is_standard(const char *address)
{
    struct address read;
    struct vbl_saved_error before;
    vbl_save_error(&before);
    bool standard = !vbl_9p_read_address(address, &read) && read.wire != WIRE_VERBLINE;
    vbl_restore_error(&before);
    return standard;
}
