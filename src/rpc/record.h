/* Record marking (RFC 5531): finds the messages in a stream of bytes. */
#ifndef VBL_RPC_RECORD_H
#define VBL_RPC_RECORD_H

#include "rpc/util.h"

#define LAST_FRAGMENT 0x80000000U

struct bytes {
    const char *data;
    size_t size;
};

struct records {
    char mark[4];
    size_t mark_size, left; /* of the current fragment */
    bool whole;
    struct buffer message;
};

/* Takes from `input` until a message is whole, and returns 1; the message lasts as long as the
 * input, and until the next call. Otherwise 0, -EMSGSIZE or -ENOMEM. */
int vbl_rpc_records_next(struct records *records, struct bytes *input, size_t most,
                         struct bytes *message);

#endif
