/* A TCP proxy between the rig's two ends that can record, damage and reset what passes. */
#ifndef PROXY_H
#define PROXY_H

#include "rig.h"

enum way { UP, DOWN }; /* from the dialler, and to it */

struct tape {
    char *bytes;
    size_t size;
};

extern struct proxy {
    int port, target_port;
    int listener;
    bool deaf;              /* takes new connections, and passes nothing on */
    bool records;           /* set it before dialling */
    size_t connections;     /* passed on so far */
    size_t resets;          /* made so far */
    size_t until_reset;     /* bytes, of both ways together; 0 for never */
    bool only_newest;       /* a cut leaves the other connections alone */
    size_t (*gap)(void);    /* if set, gives the next until_reset */
    size_t until_flip[2];   /* the byte of each way, from 1, that has a bit changed */
    struct tape tape[4][2]; /* of the first few connections */
} proxy;

/* Stands in front of the server's listener, and returns the address to dial. */
const char *start_proxy(void);
void connect_through_proxy(const struct vbl_options *dialling, const struct vbl_options *listening);
/* Resets every connection, on both sides. */
void cut(void);
/* Cuts, and waits until both ends have a new path. */
void cut_and_resume(void);
/* Cuts, and refuses connections for so long. Call `isolate` first, to keep the port free. */
void stop_proxy_for(int ms);

#endif
