/* What mpirun or srun does for its ranks: it numbers them, and passes data between them. */
#ifndef CLI_MESH_LAUNCHER_H
#define CLI_MESH_LAUNCHER_H

#include <verbline/verbline.h>

/* Functions that return bool or a pointer have said what went wrong. */
struct launcher {
    unsigned rank, ranks;
    bool on_one_host;

    /* The others can get it after the next fence that shares. */
    bool (*put)(const char *key, const void *data, size_t size);
    /* To free(). */
    void *(*get)(unsigned rank, const char *key, size_t *size);
    /* Wakes the loop once every rank has come this far. */
    bool (*start_fence)(vbl_loop *loop, bool share);
    /* 1 once they have, 0 before, and -1 if the fence failed. */
    int (*fence_state)(void);
    /* Asks for every rank to be ended, this one too. */
    void (*end_job)(void);
    /* After this, the loop is woken no more. */
    void (*leave)(void);
};

bool launcher_join(struct launcher *launcher);

#endif
