/* The server's threads. One leads: it runs the loop, and does jobs itself. Another watches, and
 * takes the lead when a job has lasted a millisecond or two. So a quick job pays for no hand-off,
 * a slow one holds nobody up, and nobody has to know in advance which it will be. */
#ifndef VBL_9P_CREW_H
#define VBL_9P_CREW_H

#include <pthread.h>
#include <stdatomic.h>

#include "common.h"

struct job {
    struct vbl_list node;
};

struct crew {
    /* Returns true when the work is over, or false after vbl_9p_crew_do has. `left` is the job
     * that the last leader is stuck in, or NULL. */
    bool (*lead)(struct crew *crew, struct job *left);
    void (*run)(struct job *job);
    vbl_loop *loop; /* is woken when a job is done by a thread that does not lead */
    int size;       /* how many such jobs there may be, which the leader must see to */

    pthread_mutex_t lock;
    pthread_cond_t work, alarm;
    struct vbl_list waiting, done;
    bool begun, over, has_leader, has_watcher;
    struct job *current;
    atomic_uint turn; /* odd while the leader is in a job */
    atomic_bool dozing;
    pthread_t *threads;
    int count;
};

/* Set the first four fields before. */
int vbl_9p_crew_start(struct crew *crew);
/* Waits until the leader has said that the work is over. */
void vbl_9p_crew_join(struct crew *crew);

/* The rest is for the leader. */

/* Does the job here. False if this thread has lost the lead meanwhile: it must touch nothing more,
 * and the job will be among those done. */
bool vbl_9p_crew_do(struct crew *crew, struct job *job);
void vbl_9p_crew_hand_off(struct crew *crew, struct job *job);
void vbl_9p_crew_collect(struct crew *crew, struct vbl_list *done);

#endif
