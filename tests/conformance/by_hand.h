/* Writes the protocol by hand, from docs/internals/protocol.md and the headers in src/proto/. */
#ifndef BY_HAND_H
#define BY_HAND_H

#include "rig.h"

enum { DATA, HELLO, WELCOME, JOIN, JOINED, USE, NOTE, BYE, ACCESS };
enum {
    VERSION = 1,
    OLDEST,
    MAX_MESSAGE,
    WINDOW,
    PATHS,
    LOOP,
    ID,
    EPOCH,
    OFFSET,
    SECRET = 32,
    NODE
};
enum { NONCE = 42, PROOF };
enum { LIMIT = 1000, SPAN = 8192 }; /* the longest message and the window that we offer */

extern struct out {
    uint8_t bytes[20000];
    size_t size, start;
} out;

void put(uint64_t value, size_t size);
void put_bytes(const void *data, size_t size);
/* Writes the packet's size, so far, into its head. */
void seal(void);
void control(unsigned type);
void field(unsigned tag, const void *data, size_t size);
void number(unsigned tag, uint64_t value);
/* A DATA packet with one record, whose first word need not tell the truth. */
void data(uint32_t ack, uint32_t word, size_t size);
void hello(unsigned type);
void use(uint64_t offset);
int flush(int fd);
/* Connects to the library's listener, or lets its dialler connect. Returns our socket. */
int meet(struct end *end, const struct vbl_options *options);
int shake_hands(struct end *end);

#endif
