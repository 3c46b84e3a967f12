/* libibverbs and librdmacm are loaded when they are first called, so that a host without them
 * still has the other paths. Include this file in place of their headers. */
#pragma once

#include "base/error.h"

/* A row has a function's name, its symbol's version, what it returns if it is missing, and the
 * types of its result and its parameters. Those that the headers define inline need no row. */
/* clang-format off */
#define VBL_IBVERBS_CALLS(X) \
    X(_ibv_query_gid_ex, 1.11, errno, int, struct ibv_context *, uint32_t, uint32_t, \
      struct ibv_gid_entry *, uint32_t, size_t) \
    X(_ibv_query_gid_table, 1.11, -errno, ssize_t, struct ibv_context *, struct ibv_gid_entry *, \
      size_t, uint32_t, size_t) \
    X(ibv_ack_async_event, 1.1, 0, void, struct ibv_async_event *) \
    X(ibv_ack_cq_events, 1.1, 0, void, struct ibv_cq *, unsigned) \
    X(ibv_alloc_pd, 1.1, NULL, struct ibv_pd *, struct ibv_context *) \
    X(ibv_close_device, 1.1, -1, int, struct ibv_context *) \
    X(ibv_create_comp_channel, 1.0, NULL, struct ibv_comp_channel *, struct ibv_context *) \
    X(ibv_create_cq, 1.1, NULL, struct ibv_cq *, struct ibv_context *, int, void *, \
      struct ibv_comp_channel *, int) \
    X(ibv_create_qp, 1.1, NULL, struct ibv_qp *, struct ibv_pd *, struct ibv_qp_init_attr *) \
    X(ibv_create_srq, 1.1, NULL, struct ibv_srq *, struct ibv_pd *, struct ibv_srq_init_attr *) \
    X(ibv_dealloc_pd, 1.1, errno, int, struct ibv_pd *) \
    X(ibv_dereg_mr, 1.1, errno, int, struct ibv_mr *) \
    X(ibv_destroy_comp_channel, 1.0, errno, int, struct ibv_comp_channel *) \
    X(ibv_destroy_cq, 1.1, errno, int, struct ibv_cq *) \
    X(ibv_destroy_qp, 1.1, errno, int, struct ibv_qp *) \
    X(ibv_destroy_srq, 1.1, errno, int, struct ibv_srq *) \
    X(ibv_event_type_str, 1.1, "unknown", const char *, enum ibv_event_type) \
    X(ibv_fork_init, 1.1, errno, int) \
    X(ibv_free_device_list, 1.1, 0, void, struct ibv_device **) \
    X(ibv_get_async_event, 1.1, -1, int, struct ibv_context *, struct ibv_async_event *) \
    X(ibv_get_cq_event, 1.1, -1, int, struct ibv_comp_channel *, struct ibv_cq **, void **) \
    X(ibv_get_device_list, 1.1, NULL, struct ibv_device **, int *) \
    X(ibv_get_device_name, 1.1, "unknown", const char *, struct ibv_device *) \
    X(ibv_is_fork_initialized, 1.13, IBV_FORK_DISABLED, enum ibv_fork_status) \
    X(ibv_modify_qp, 1.1, errno, int, struct ibv_qp *, struct ibv_qp_attr *, int) \
    X(ibv_open_device, 1.1, NULL, struct ibv_context *, struct ibv_device *) \
    X(ibv_port_state_str, 1.1, "unknown", const char *, enum ibv_port_state) \
    X(ibv_query_device, 1.1, errno, int, struct ibv_context *, struct ibv_device_attr *) \
    X(ibv_query_pkey, 1.1, -1, int, struct ibv_context *, uint8_t, int, __be16 *) \
    X(ibv_query_port, 1.1, errno, int, struct ibv_context *, uint8_t, \
      struct _compat_ibv_port_attr *) \
    X(ibv_query_qp, 1.1, errno, int, struct ibv_qp *, struct ibv_qp_attr *, int, \
      struct ibv_qp_init_attr *) \
    X(ibv_reg_mr, 1.1, NULL, struct ibv_mr *, struct ibv_pd *, void *, size_t, int) \
    X(ibv_reg_mr_iova2, 1.8, NULL, struct ibv_mr *, struct ibv_pd *, void *, size_t, uint64_t, \
      unsigned) \
    X(ibv_wc_status_str, 1.1, "unknown", const char *, enum ibv_wc_status)

#define VBL_RDMACM_CALLS(X) \
    X(rdma_accept, 1.0, -1, int, struct rdma_cm_id *, struct rdma_conn_param *) \
    X(rdma_ack_cm_event, 1.0, -1, int, struct rdma_cm_event *) \
    X(rdma_bind_addr, 1.0, -1, int, struct rdma_cm_id *, struct sockaddr *) \
    X(rdma_connect, 1.0, -1, int, struct rdma_cm_id *, struct rdma_conn_param *) \
    X(rdma_create_event_channel, 1.0, NULL, struct rdma_event_channel *) \
    X(rdma_create_id, 1.0, -1, int, struct rdma_event_channel *, struct rdma_cm_id **, void *, \
      enum rdma_port_space) \
    X(rdma_create_qp, 1.0, -1, int, struct rdma_cm_id *, struct ibv_pd *, \
      struct ibv_qp_init_attr *) \
    X(rdma_destroy_event_channel, 1.0, 0, void, struct rdma_event_channel *) \
    X(rdma_destroy_id, 1.0, -1, int, struct rdma_cm_id *) \
    X(rdma_destroy_qp, 1.0, 0, void, struct rdma_cm_id *) \
    X(rdma_disconnect, 1.0, -1, int, struct rdma_cm_id *) \
    X(rdma_establish, 1.2, -1, int, struct rdma_cm_id *) \
    X(rdma_event_str, 1.0, "unknown", const char *, enum rdma_cm_event_type) \
    X(rdma_free_devices, 1.0, 0, void, struct ibv_context **) \
    X(rdma_get_cm_event, 1.0, -1, int, struct rdma_event_channel *, struct rdma_cm_event **) \
    X(rdma_get_devices, 1.0, NULL, struct ibv_context **, int *) \
    X(rdma_get_src_port, 1.0, 0, __be16, struct rdma_cm_id *) \
    X(rdma_init_qp_attr, 1.2, -1, int, struct rdma_cm_id *, struct ibv_qp_attr *, int *) \
    X(rdma_listen, 1.0, -1, int, struct rdma_cm_id *, int) \
    X(rdma_migrate_id, 1.0, -1, int, struct rdma_cm_id *, struct rdma_event_channel *) \
    X(rdma_notify, 1.0, -1, int, struct rdma_cm_id *, enum ibv_event_type) \
    X(rdma_reject, 1.0, -1, int, struct rdma_cm_id *, const void *, uint8_t) \
    X(rdma_resolve_addr, 1.0, -1, int, struct rdma_cm_id *, struct sockaddr *, struct sockaddr *, \
      int) \
    X(rdma_resolve_route, 1.0, -1, int, struct rdma_cm_id *, int) \
    X(rdma_set_option, 1.0, -1, int, struct rdma_cm_id *, int, int, void *, size_t)
/* clang-format on */

/* To the linker each is vbl_call_NAME, also where the headers' inline functions call it. So a
 * program can link our static library and rdma-core's too. */
#define VBL_PRAGMA(text) _Pragma(#text)
#define VBL_RENAME(name, ...) VBL_PRAGMA(redefine_extname name vbl_call_##name)
VBL_IBVERBS_CALLS(VBL_RENAME)
VBL_RDMACM_CALLS(VBL_RENAME)

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

/* A call sets errno to ELIBACC if its library cannot be loaded, and to ENOSYS if that is too old to
 * have it. This explains the first, and names the package to install. */
int vbl_missing_library(struct vbl_error *error);
