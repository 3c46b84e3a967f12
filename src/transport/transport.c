#include "transport/transport.h"

#include "path/drivers.h"

/* clang-format off */
const struct vbl_transport vbl_transports[] = {
    {"shm", VBL_SHM, VBL_OFFER_SHM, .automatic = true, .same_host = true, .no_replay = true,
     .dial = vbl_shm_dial, .listen = vbl_shm_listen},
    /* Its private data is InfiniBand's, which has the least room. */
    {"rdma", VBL_RDMA, VBL_OFFER_RDMA_CM, VBL_FRAMING_RAW_RDMA, {56, 196, 148},
     .automatic = true, .needs_device = true,
     .dial = vbl_rdma_dial, .listen = vbl_rdma_listen, .addresses = vbl_rdma_addresses},
    {"rdma-oob", VBL_RDMA, VBL_OFFER_OOB, VBL_FRAMING_RAW_RDMA,
     .automatic = true, .needs_device = true, .fallback_for = "rdma",
     .dial = vbl_oob_dial, .addresses = vbl_oob_addresses,
     .carrier = VBL_TCP, .first_byte = VBL_OOB_FIRST_BYTE, .take_over = vbl_oob_take_over},
    {"rdma-xrc", VBL_RDMA, VBL_OFFER_RDMA_CM, .needs_device = true,
     .dial = vbl_xrc_dial, .listen = vbl_xrc_listen, .addresses = vbl_xrc_addresses},
    {"tcp", VBL_TCP, VBL_OFFER_TCP, VBL_FRAMING_RAW_STREAM, .automatic = true,
     .dial = vbl_tcp_dial, .listen = vbl_tcp_listen, .addresses = vbl_tcp_addresses,
     .adopt = vbl_tcp_adopt, .detach = vbl_tcp_detach},
    {0},
};
/* clang-format on */

const struct vbl_transport *vbl_transport_of(enum vbl_path_kind kind)
{
    const struct vbl_transport *row = vbl_transports;
    while (row->name && row->kind != kind)
        row++;
    return row;
}

unsigned vbl_rank(enum vbl_path_kind kind)
{
    unsigned rank = 0;
    for (const struct vbl_transport *row = vbl_transports; row->name && row->kind != kind; row++)
        rank += row->kind != row[1].kind;
    return rank;
}

enum vbl_path_kind vbl_kind_at(unsigned rank)
{
    const struct vbl_transport *row = vbl_transports;
    for (; rank; row++)
        rank -= row->kind != row[1].kind;
    return row->kind;
}

const char *vbl_path_name(enum vbl_path_kind path)
{
    const char *name = vbl_transport_of(path)->name;
    return name ? name : "none";
}
