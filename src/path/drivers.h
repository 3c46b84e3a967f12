/* The entry points of the folders beside this file, for the table in transport/transport.c. */
#pragma once

#include "path/path.h"

vbl_dial_fn vbl_tcp_dial, vbl_shm_dial, vbl_rdma_dial, vbl_oob_dial, vbl_xrc_dial;
vbl_listen_fn vbl_tcp_listen, vbl_shm_listen, vbl_rdma_listen, vbl_xrc_listen;
vbl_addresses_fn vbl_tcp_addresses, vbl_rdma_addresses, vbl_oob_addresses, vbl_xrc_addresses;
vbl_adopt_fn vbl_tcp_adopt;
vbl_take_over_fn vbl_oob_take_over;
/* Takes the socket away from a TCP path, which can then only be closed. */
int vbl_tcp_detach(struct vbl_path *path);

/* A TCP stream that starts with this byte asks for an exchange of queue pairs. */
#define VBL_OOB_FIRST_BYTE 'v'
