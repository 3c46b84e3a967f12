/* Calls and replies as messages on one connection. docs/internals/protocol.md has the format. */
#pragma once

#include "base/error.h"
#include "call/body.h"
#include "common/options.h"

#define VBL_CALL_HEAD 16
#define VBL_CALL_DEPTH 16 /* So many large bodies can be arriving at once. */

enum vbl_call_kind { VBL_KIND_CALL = 1, VBL_KIND_REPLY, VBL_KIND_CANCEL, VBL_KIND_GO_AWAY };

struct vbl_head {
    enum vbl_call_kind kind;
    int status;
    uint32_t call_size; /* A reply gives this much credit back. */
    uint64_t id;
};

/* What a client may have in flight. One call is always allowed. */
struct vbl_credit {
    size_t requests, bytes;
};

static inline bool vbl_credit_allows(struct vbl_credit limit, struct vbl_credit used, size_t size)
{
    return !used.requests ||
           (used.requests < limit.requests && (!size || used.bytes + size <= limit.bytes));
}

/* A dial, an accept and a refusal carry this. The last has no credit, and means "try again". */
struct vbl_call_greeting {
    uint8_t bytes[24];
};

struct vbl_call_greeting vbl_greeting_write(struct vbl_credit credit);
bool vbl_greeting_read(const struct vbl_event *event, struct vbl_credit *credit);

/* The options that a client and a server have in common, ready for use. */
struct vbl_call_settings {
    struct vbl_options connection;
    struct vbl_loop_options loop;
    struct vbl_kept_options kept; /* Let go of it, whatever the result. */
};

int vbl_read_call_settings(struct vbl_call_settings *settings, const char *address,
                           const struct vbl_options *connection,
                           const struct vbl_loop_options *loop);

struct vbl_wire {
    vbl_conn *conn;
    int buffer_flags;
    uint64_t announced;   /* The head of this call or reply has gone, but its body has not. */
    struct vbl_head head; /* This one has come. It has a kind while its body has not. */
    size_t padding;       /* So many bytes will follow that body. */
    struct vbl_body arriving[VBL_CALL_DEPTH];
    size_t first, count, arriving_bytes;
};

static inline bool vbl_body_goes_apart(size_t size)
{
    return size >= VBL_LARGE_BODY - VBL_CALL_HEAD;
}

/* Sends all of it, or fails as vbl_send does. Give each VBL_SENT's token to vbl_buffer_put. */
int vbl_wire_send(struct vbl_wire *wire, const struct vbl_head *head, const struct vbl_body *body,
                  int flags);

/* Takes a VBL_LARGE or a VBL_MESSAGE. Returns 1 with a head and a body, 0 if there is none yet, or
 * an error. The caller has the body's buffer. Without one, the bytes are the event's. */
int vbl_wire_receive(struct vbl_wire *wire, const struct vbl_event *event, struct vbl_head *head,
                     struct vbl_body *body);

/* Returns -EPROTO, with its sentence. */
int vbl_wire_breach(void);

/* After VBL_CLOSED. */
void vbl_wire_close(struct vbl_wire *wire);
