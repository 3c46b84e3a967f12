/* NFS over RDMA (RFC 8267): the data of READ and WRITE is placed directly. For both ends. */
#ifndef NFS3_BINDINGS_H
#define NFS3_BINDINGS_H

#include <verbline/rpc.h>

#include "nfs3.h"

static const struct vbl_rpc_binding nfs3_bindings[] = {
    VBL_INIT(struct vbl_rpc_binding, NFS, NFS_3, NFS_READ,
             .result = VBL_RPC_MARK(nfs3_read_result, nfs3_read_result_u.ok.data.data_val),
             .result_count = VBL_RPC_MARK(nfs3_range, count), .max_results = 128),
    VBL_INIT(struct vbl_rpc_binding, NFS, NFS_3, NFS_WRITE,
             .argument = VBL_RPC_MARK(nfs3_write, data.data_val), .max_results = 160),
};

#define NFS3_BINDING_COUNT (sizeof nfs3_bindings / sizeof *nfs3_bindings)

#endif
