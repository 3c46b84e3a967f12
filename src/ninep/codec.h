/* 9P2000.L messages, to and from bytes. */
#ifndef VBL_9P_CODEC_H
#define VBL_9P_CODEC_H

#include "common.h"

#define VERSION_TEXT "9P2000.L"
#define NO_TAG 0xffff
#define HEAD_SIZE 7       /* size, type and tag */
#define DATA_HEAD_SIZE 11 /* before the data of a reply to read or readdir */

bool vbl_9p_is_request(uint8_t type);

/* Takes one whole message, and turns its strings into C strings where they lie. -EPROTO if it is
 * malformed; -EOPNOTSUPP, with the type and tag set, if the type is not 9P2000.L's. */
int vbl_9p_decode(uint8_t *bytes, size_t size, struct vbl_9p_message *message);

/* Writes all but the `count` bytes of `data`, which are to follow, and returns how much that is.
 * 0 if the room is too small or the message cannot be expressed. */
size_t vbl_9p_encode(const struct vbl_9p_message *message, uint8_t *to, size_t room);

/* How many bytes of `data` follow. */
static inline size_t vbl_9p_data_size(const struct vbl_9p_message *message)
{
    bool has_data = message->type == VBL_9P_WRITE || message->type == VBL_9P_READ + 1 ||
                    message->type == VBL_9P_READDIR + 1;
    return has_data ? message->count : 0;
}

struct vbl_9p_listing {
    uint8_t *at, *end;
    bool full;
};

#endif
