/* The dialler's end of a connection: the addresses that it knows, and its attempts on them. */
#ifndef VBL_DIAL_H
#define VBL_DIAL_H

#include "conn/conn.h"

/* How long a better path, or the next address, is waited for. */
#define VBL_HEAD_START (250 * VBL_MS)

struct vbl_candidate {
    struct vbl_dialler *dialler;
    enum vbl_path_kind kind;
    union vbl_ip ip;
    struct vbl_link *attempt;
    bool tried;
};

struct vbl_dialler {
    vbl_conn *conn;
    struct vbl_address address;
    struct vbl_lookup *lookup;
    struct vbl_block *data; /* for the hello */

    /* Those of the address first, then the listener's offers. */
    struct vbl_candidate candidates[1 + 2 * VBL_MAX_IPS];
    size_t count;
    struct vbl_task step;
    struct vbl_alarm alarm;
    uint64_t next_start;
    struct vbl_error error; /* the most telling one so far */
    enum vbl_path_kind error_kind;

    /* From the welcome on. */
    struct vbl_link *first;
    uint64_t welcomed_at, listener_loop;
    unsigned paths; /* those that both ends allow */
    char shm_name[VBL_SHM_NAME_MAX + 1];
};

void vbl_dialler_free(struct vbl_dialler *dialler);

/* dial.c */
void vbl_dial_say_hello(struct vbl_dialler *dialler, struct vbl_link *link);
/* Takes the link that the welcome came on, and may end the connection. */
void vbl_dial_welcomed(struct vbl_dialler *dialler, struct vbl_link *link,
                       const struct vbl_control *welcome);
void vbl_dial_refused(struct vbl_dialler *dialler, const struct vbl_control *bye);
void vbl_dial_fail_for_paths(vbl_conn *conn);

/* seek.c */
void vbl_seek_init(struct vbl_dialler *dialler);
void vbl_seek_add(struct vbl_dialler *dialler, enum vbl_path_kind kind, const union vbl_ip *ip);
void vbl_seek_stop(struct vbl_dialler *dialler);

#endif
