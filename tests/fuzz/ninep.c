/* A stream of 9P messages, in pieces whose size is the first byte: whatever is decoded is encoded
 * to the same bytes again. */
#include "fuzz.h"
#include "ninep/framer.h"

static void check_entries(struct vbl_9p_message *reply, const uint8_t *original)
{
    uint8_t *again = malloc(reply->count + 1);
    vbl_9p_listing listing = {again, again + reply->count, false};
    struct vbl_9p_entry entry;
    while (vbl_9p_next_entry(reply, &entry) > 0)
        HOLDS(vbl_9p_listing_add(&listing, &entry));
    HOLDS(!memcmp(again, original, (size_t)(listing.at - again)));
    free(again);
}

static void check_message(struct vbl_span original)
{
    uint8_t *bytes = exact_copy(original), *again = malloc(original.size + 4);
    struct vbl_9p_message message;
    if (vbl_9p_decode(bytes, original.size, &message) == 0) {
        size_t head = vbl_9p_encode(&message, again, original.size + 4),
               data = vbl_9p_data_size(&message);
        bool short_fsync = message.type == VBL_9P_FSYNC && original.size == HEAD_SIZE + 4;
        HOLDS(head + data == original.size + (short_fsync ? 4 : 0));
        HOLDS(short_fsync || !memcmp(again, original.data, head));
        HOLDS(!data || !memcmp(message.data, original.data + head, data));
        HOLDS(!vbl_9p_encode(&message, again, head - 1));
        if (message.type == VBL_9P_READDIR + 1)
            check_entries(&message, original.data + head);
    }
    free(bytes);
    free(again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vbl_span input = {data, size};
    size_t step = take_byte(&input) + 1U;
    const uint8_t *next = input.data;
    struct buffers cache = {0};
    struct framer framer = {.cache = &cache, .whole = step == 256, .most = 8192};
    check_message(input);
    for (int got = 0; input.size && got >= 0;) {
        struct vbl_span bytes = take_bytes(&input, step);
        struct vbl_event piece = {.data = bytes.data, .size = bytes.size};
        struct buffer *message;
        while ((got = vbl_9p_frame(&framer, &piece, &message)) > 0) {
            HOLDS(!memcmp(message->bytes, next, message->size));
            check_message((struct vbl_span){next, message->size});
            next += message->size;
            vbl_9p_buffer_put(&cache, message);
        }
    }
    free(framer.buffer);
    vbl_9p_buffers_free(&cache);
    return 0;
}
