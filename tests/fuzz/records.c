/* The inbox against a plain reading of the same records, while the user pauses, puts messages back
 * and names buffers. Input: settings, a script for the user, then the stream. */
#include <errno.h>

#include "fuzz.h"
#include "proto/inbox.h"

#define SCRIPT_SIZE 16
#define MAX_EVENTS 8
#define MAX_MESSAGE 100000

struct rig {
    struct vbl_inbox inbox;
    struct vbl_blocks cache;
    struct vbl_batch batch;
    struct vbl_event events[MAX_EVENTS];
    struct vbl_span script;
    size_t turn;
    struct vbl_span expected; /* the records that have not been delivered */
    size_t left;              /* stream mode: of the current one */
    uint8_t *buffer;          /* the user's, for one message at a time */
    size_t skip;
};

static uint8_t choose(struct rig *rig)
{
    return rig->script.size ? rig->script.data[rig->turn++ % rig->script.size] : 0;
}

/* Returns whether a message comes next, whole or not. */
static bool next_size(const struct rig *rig, size_t *size)
{
    *size = rig->expected.size < VBL_RECORD_HEAD ? SIZE_MAX : vbl_get32(rig->expected.data);
    return *size <= MAX_MESSAGE;
}

static void expect_message(struct rig *rig, const struct vbl_event *event)
{
    size_t size, skip = event->data == rig->buffer ? rig->skip : 0;
    HOLDS(event->type == VBL_MESSAGE && next_size(rig, &size) && event->size + skip == size);
    take_bytes(&rig->expected, VBL_RECORD_HEAD + skip);
    HOLDS(same_bytes(take_bytes(&rig->expected, event->size),
                     (struct vbl_span){event->data, event->size}));
    if (event->data == rig->buffer) {
        free(rig->buffer);
        rig->buffer = NULL;
        rig->inbox.last_user_buffer = NULL;
    }
}

static void skip_words(struct rig *rig)
{
    for (size_t size; !rig->left && next_size(rig, &size); rig->left = size)
        take_bytes(&rig->expected, VBL_RECORD_HEAD);
}

static int read_stream(struct rig *rig, bool all)
{
    uint8_t bytes[4096];
    size_t size = all ? sizeof bytes : choose(rig);
    int code = vbl_inbox_read(&rig->inbox, bytes, &size);
    for (size_t i = 0; i < size; i++, rig->left--) {
        skip_words(rig);
        HOLDS(rig->left && rig->expected.size && take_byte(&rig->expected) == bytes[i]);
    }
    return code;
}

static void answer_large(struct rig *rig)
{
    struct vbl_inbox *inbox = &rig->inbox;
    size_t size;
    HOLDS(next_size(rig, &size) && size == inbox->size && size >= inbox->large);
    HOLDS(rig->expected.size >= VBL_RECORD_HEAD + VBL_HEAD_SIZE &&
          !memcmp(inbox->block->bytes, rig->expected.data + VBL_RECORD_HEAD, VBL_HEAD_SIZE));
    rig->skip = choose(rig);
    if (rig->skip % 3 == 1) {
        inbox->state = VBL_INBOX_NO_ROOM;
        return;
    }
    rig->buffer = malloc(size - rig->skip);
    HOLDS(rig->buffer);
    vbl_inbox_use_buffer(inbox, rig->buffer, rig->skip);
}

/* One vbl_wait, and what the user does with it. `calm` turns never pause. */
static int take_turn(struct rig *rig, struct vbl_span *bytes, bool calm)
{
    struct vbl_inbox *inbox = &rig->inbox;
    rig->batch = (struct vbl_batch){.events = rig->events, .max = 1 + choose(rig) % MAX_EVENTS};
    inbox->paused = !calm && choose(rig) % 4 == 1;
    if (inbox->state == VBL_INBOX_NO_ROOM && !inbox->paused)
        HOLDS(!vbl_inbox_assemble(inbox));
    int code = 0;
    if (vbl_inbox_stalled(inbox))
        code = vbl_inbox_spill(inbox, bytes);
    else
        code = inbox->backlog ? vbl_inbox_deliver_backlog(inbox) : vbl_inbox_feed(inbox, bytes);
    if (inbox->byte_mode)
        code = read_stream(rig, calm);

    size_t count = (size_t)rig->batch.count, kept = calm || code ? count : choose(rig) % 16U;
    if (kept < count)
        HOLDS(!vbl_inbox_put_back(inbox, rig->events + kept, count - kept));
    for (size_t i = 0; i < VBL_MIN(kept, count); i++)
        expect_message(rig, &rig->events[i]);
    if (inbox->state == VBL_INBOX_LARGE && !inbox->put_back.head)
        answer_large(rig);
    vbl_inbox_release(inbox);
    return code;
}

/* What is left must be the marks, a message cut short, or the reason for the error. */
static void check_rest(struct rig *rig, int code)
{
    bool ended = false, closed = false;
    int expected = 0;
    size_t size;
    if (rig->inbox.byte_mode)
        skip_words(rig);
    HOLDS(!rig->left || !rig->expected.size);
    while (!expected && rig->expected.size >= VBL_RECORD_HEAD) {
        bool message = next_size(rig, &size);
        take_bytes(&rig->expected, VBL_RECORD_HEAD);
        if (message && !ended && !closed) {
            HOLDS(size > rig->expected.size);
            break;
        }
        if (size == VBL_RECORD_END && !ended && !closed)
            ended = true;
        else if (size == VBL_RECORD_CLOSE && !closed)
            closed = true;
        else
            expected = size <= VBL_MESSAGE_MAX && !ended && !closed ? -EMSGSIZE : -EPROTO;
    }
    HOLDS(code == expected && rig->inbox.ended == ended && rig->inbox.closed == closed);
}

static bool has_work(const struct vbl_inbox *inbox)
{
    return inbox->backlog ||
           (!inbox->byte_mode && inbox->state != VBL_INBOX_BETWEEN && !inbox->left);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct vbl_span input = {data, size};
    uint8_t flags = take_byte(&input);
    size_t piece_size = (take_byte(&input) + 1U) << (flags >> 5);
    struct rig rig = {.script = take_bytes(&input, SCRIPT_SIZE)};
    rig.expected = input;
    rig.inbox = (struct vbl_inbox){.byte_mode = flags & 1,
                                   .large = flags & 2 ? VBL_HEAD_SIZE : SIZE_MAX,
                                   .large_depth = 1,
                                   .max_message = MAX_MESSAGE,
                                   .cache = &rig.cache,
                                   .batch = &rig.batch};
    int code = 0;
    while (input.size && !code) {
        struct vbl_span piece = take_bytes(&input, piece_size);
        uint8_t *copy = exact_copy(piece);
        piece.data = copy;
        for (int turns = 0; piece.size && !code; turns++)
            code = take_turn(&rig, &piece, turns % 8 == 7);
        free(copy);
    }
    while (!code && has_work(&rig.inbox))
        code = take_turn(&rig, &input, true);
    check_rest(&rig, code);

    vbl_inbox_discard(&rig.inbox);
    vbl_inbox_truncate(&rig.inbox);
    vbl_inbox_release(&rig.inbox);
    HOLDS(!rig.inbox.backlog);
    vbl_blocks_free(&rig.cache);
    free(rig.buffer);
    return 0;
}
