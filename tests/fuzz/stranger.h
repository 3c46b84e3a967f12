/* A peer that says whatever it is given. It is cut off from the machine along with the library,
 * so its calls go to the simulated fabric. */
#ifndef FUZZ_STRANGER_H
#define FUZZ_STRANGER_H

#include "base/util.h"

#define LISTENER_IP "198.51.100.1"
#define PORT 7471

struct script {
    /* Pieces, each after a byte with its size. On RDMA the first is the private data, and each
     * other is a SEND. */
    struct vbl_span pieces;
    bool lingers; /* before it hangs up */
};

/* These take a script. */
void *stranger_dials_tcp(void *script);
void *stranger_listens_tcp(void *script);
void *stranger_dials_rdma(void *script);

#endif
