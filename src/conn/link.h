/* A path that speaks verbline's packets. It is passed from owner to owner: the dialler or the
 * listener greets on it, a connection uses it, and at last it is dismissed. */
#ifndef VBL_LINK_H
#define VBL_LINK_H

#include "conn/hub.h"
#include "path/path.h"
#include "proto/control.h"

struct vbl_link {
    struct vbl_path *path;
    struct vbl_wire wire;

    /* The owner's. */
    struct vbl_list node;
    struct vbl_task task;
    struct vbl_alarm alarm;
    void *owner;
    uint64_t since;
    bool asked; /* the dialler has said HELLO or JOIN */

    struct vbl_link **holder; /* while leaving: who wants to know when it has gone */
    uint64_t deadline;
};

/* Takes the path, and closes it on failure. `run` gets a first turn. */
struct vbl_link *vbl_link_open(struct vbl_path *path, void (*run)(struct vbl_task *), void *owner);
/* Takes it from its owner. News of the path goes to `task`, which may be NULL. */
void vbl_link_hand_over(struct vbl_link *link, struct vbl_task *task);
void vbl_link_close(struct vbl_link *link);

/* Queues a control packet. A failure is the path's. */
void vbl_link_say(struct vbl_link *link, enum vbl_packet_type type,
                  const struct vbl_control *control);
/* Sends what it can of those. Only for a link that carries no stream. */
void vbl_link_flush(struct vbl_link *link);

/* Flushes, then reads a control packet: returns its type, 0 if none has come, or the path's error.
 * The packet's spans last until the next one. */
int vbl_link_hear(struct vbl_link *link, struct vbl_control *control);

/* Closes the link once what it has said is on its way, or after `patience`. If `holder` is not
 * NULL, *holder is the link until then and NULL after, and link->owner is a task to schedule. */
void vbl_link_dismiss(struct vbl_link *link, uint64_t patience, struct vbl_link **holder);
/* Says BYE, and dismisses it. */
void vbl_link_refuse(struct vbl_link *link, enum vbl_bye reason, const char *text,
                     struct vbl_span data);

#define VBL_BRIEF_PATIENCE (500 * VBL_MS)

#endif
