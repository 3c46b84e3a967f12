#include "rpc/record.h"

static const char *take(struct bytes *input, size_t size)
{
    input->data += size;
    input->size -= size;
    return input->data - size;
}

int vbl_rpc_records_next(struct records *records, struct bytes *input, size_t most,
                         struct bytes *message)
{
    struct buffer *gathered = &records->message;
    if (records->whole)
        buffer_free(gathered);
    records->whole = false;
    while (input->size) {
        if (records->mark_size < sizeof records->mark) {
            records->mark[records->mark_size++] = *take(input, 1);
            if (records->mark_size < sizeof records->mark)
                continue;
            records->left = word_at(records->mark, 0) & ~LAST_FRAGMENT;
            if (records->left > most - gathered->size)
                return -EMSGSIZE;
        }
        size_t size = MIN(records->left, input->size);
        *message = (struct bytes){take(input, size), size};
        records->left -= size;
        if (!records->left)
            records->mark_size = 0;
        records->whole = !records->left && (word_at(records->mark, 0) & LAST_FRAGMENT);
        if (records->whole && !gathered->size)
            return 1;
        /* Memory grows with what has come, not with what a mark promises. */
        if (!vbl_rpc_append(gathered, message->data, size))
            return -ENOMEM;
        *message = (struct bytes){gathered->bytes, gathered->size};
        if (records->whole)
            return 1;
    }
    return 0;
}
