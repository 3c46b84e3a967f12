/* The second connection manager exchanges queue pairs over TCP, out of band. */
#pragma once

#include "base/job.h"
#include "path/verbs/qp/qp.h"
#include "path/verbs/qp/refusal.h"

/* One end names its queue pair in a record, as Ceph writes it: 64 characters and a NUL. The five
 * fields are in zero-padded, lower-case hexadecimal:
 *
 *   0000:00000012:00abcdef:00000011:00000000000000000000ffffc6336401
 *   LID  QPN      PSN      peer QPN GID, its 16 bytes in order
 *
 * The LID is 0 on RoCE. The PSN is 24 random bits. */
#define VBL_OOB_RECORD_SIZE 65

struct vbl_oob_record {
    uint32_t lid, qpn, psn, peer_qpn;
    uint8_t gid[16];
};

void vbl_oob_record_write(const struct vbl_oob_record *record, char text[VBL_OOB_RECORD_SIZE]);
/* Returns whether it is well formed. */
bool vbl_oob_record_read(const char text[VBL_OOB_RECORD_SIZE], struct vbl_oob_record *record);

struct vbl_oob_port {
    char device[IBV_SYSFS_NAME_MAX];
    struct ibv_gid_entry entry;
    uint16_t lid, pkey_index;
    uint8_t traffic_class, service_level;
    enum ibv_mtu mtu;
};

struct vbl_oob_query {
    union vbl_ip ip;
    bool listens;                    /* It is for a listener's addresses, and not for a port. */
    char device[IBV_SYSFS_NAME_MAX]; /* This and the rest are as in the options. */
    int port, gid_index, tos;
};

struct vbl_oob_search {
    struct vbl_oob_query query;
    struct vbl_error error;
    struct vbl_oob_port port;
    struct vbl_ips ips;
};

struct vbl_oob {
    struct vbl_qp qp;
    struct vbl_io io;
    struct vbl_task task;
    struct vbl_alarm deadline;
    enum {
        VBL_OOB_CONNECTING,
        VBL_OOB_AWAITS_SYN,
        VBL_OOB_AWAITS_PORT,
        VBL_OOB_AWAITS_REPLY,
        VBL_OOB_BUSY, /* It waits for the owner's answer, or is on the way to RTS. */
        VBL_OOB_AWAITS_ACK,
        VBL_OOB_DONE,
    } step;
    bool dialler;
    char device[IBV_SYSFS_NAME_MAX]; /* It is "" unless one is forced. */
    struct vbl_oob_port port;
    struct vbl_list waiting; /* It is on a search's list until that has ended. */
    struct vbl_networks networks;
    enum ibv_mtu peer_mtu;
    struct vbl_oob_record ours, theirs;
    unsigned duplicates;
    uint8_t in[VBL_REFUSAL_SIZE];
    size_t in_size;
    struct vbl_block *early; /* These bytes were read before the socket was ours. */

    struct vbl_job job;
    bool in_job;
    int rtr_errno;
};

/* port.c */
/* Fails if an exchange could work on none of the host's devices. */
int vbl_oob_check_devices(struct vbl_error *error);
/* Answers the query. It blocks. */
void vbl_oob_search(struct vbl_oob_search *search);
/* Makes the queue pair on the port that was found. */
int vbl_oob_open_qp(struct vbl_oob *oob);

/* lookup.c */
/* Sets the port for the socket's local address, or the path's error, and schedules the task. */
void vbl_oob_find_port(struct vbl_oob *oob);

/* Returns the largest MTU that fits. */
static inline enum ibv_mtu vbl_mtu_within(uint32_t bytes)
{
    enum ibv_mtu mtu = IBV_MTU_4096;
    while (mtu > IBV_MTU_256 && (uint32_t)vbl_mtu_bytes(mtu) > bytes)
        mtu--;
    return mtu;
}
