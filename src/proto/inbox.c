#include "proto/inbox.h"

/* Keeps a block alive until the next vbl_inbox_release. */
static void lend(struct vbl_inbox *inbox, struct vbl_block *block)
{
    if (!block)
        return;
    block->next = inbox->lent;
    inbox->lent = block;
}

static void lend_first(struct vbl_inbox *inbox, struct vbl_chain *chain)
{
    struct vbl_block *block = chain->head;
    chain->head = block->next;
    lend(inbox, block);
}

static void retire_block(struct vbl_inbox *inbox)
{
    lend(inbox, inbox->block);
    inbox->block = NULL;
}

static int read_mark(struct vbl_inbox *inbox, uint32_t word)
{
    if (inbox->closed || (word == VBL_RECORD_END && inbox->ended))
        return -EPROTO;
    if (word == VBL_RECORD_END)
        inbox->ended = true;
    else if (word == VBL_RECORD_CLOSE)
        inbox->closed = true;
    else
        return word <= VBL_MESSAGE_MAX && !inbox->ended ? -EMSGSIZE : -EPROTO;
    return 0;
}

/* Returns 1 when a message begins, with `size` and `left` set. */
static inline int read_word(struct vbl_inbox *inbox, struct vbl_span *bytes)
{
    if (!vbl_span_fill(bytes, inbox->word, &inbox->word_size, VBL_RECORD_HEAD))
        return 0;
    uint32_t word = vbl_get32(inbox->word);
    if (word > inbox->max_message && vbl_inbox_holds(inbox))
        return 0;
    inbox->word_size = 0;
    if (word > inbox->max_message || inbox->ended || inbox->closed)
        return read_mark(inbox, word);
    inbox->size = inbox->left = word;
    return 1;
}

void vbl_inbox_use_buffer(struct vbl_inbox *inbox, void *buffer, size_t skip)
{
    size_t have = inbox->size - inbox->left - skip;
    if (inbox->block)
        vbl_copy(buffer, inbox->block->bytes + skip, have);
    retire_block(inbox);
    inbox->start = buffer;
    inbox->to = inbox->start + have;
    inbox->state = VBL_INBOX_BODY;
}

static int assemble_in(struct vbl_inbox *inbox, size_t size)
{
    struct vbl_block *block = vbl_block_get(inbox->cache, size);
    if (!block)
        return -ENOMEM;
    vbl_inbox_use_buffer(inbox, block->bytes, 0);
    inbox->block = block;
    return 0;
}

int vbl_inbox_assemble(struct vbl_inbox *inbox)
{
    return assemble_in(inbox, inbox->size);
}

bool vbl_inbox_shrink(struct vbl_inbox *inbox)
{
    struct vbl_span have = {inbox->start, inbox->size - inbox->left};
    struct vbl_block *kept = vbl_block_copy(have);
    if (!kept)
        return false;
    vbl_block_put(inbox->cache, inbox->block);
    inbox->block = kept;
    inbox->state = VBL_INBOX_NO_ROOM;
    return true;
}

static int begin_message(struct vbl_inbox *inbox)
{
    inbox->state = inbox->discard ? VBL_INBOX_BODY : VBL_INBOX_NO_ROOM;
    if (inbox->discard || inbox->size < inbox->large)
        return 0;
    int code = assemble_in(inbox, VBL_HEAD_SIZE);
    inbox->state = VBL_INBOX_PREVIEW;
    return code;
}

void vbl_inbox_filled(struct vbl_inbox *inbox, size_t size)
{
    inbox->to += size;
    inbox->left -= size;
}

static void copy_body(struct vbl_inbox *inbox, struct vbl_span *bytes, size_t max)
{
    size_t size = VBL_MIN(bytes->size, max);
    if (inbox->discard) {
        inbox->left -= size;
    } else {
        vbl_copy(inbox->to, bytes->data, size);
        vbl_inbox_filled(inbox, size);
    }
    vbl_span_skip(bytes, size);
}

/* A block stands for a message in the user's buffer if its span lies elsewhere. */
static void emit_block(struct vbl_inbox *inbox, const struct vbl_block *block)
{
    vbl_inbox_emit(inbox, block->span.data, block->span.size);
    if (block->span.data == block->bytes || block->give_back)
        return;
    inbox->last_user_buffer = block->span.data;
    inbox->gave_large = true;
}

static int hold(struct vbl_inbox *inbox)
{
    struct vbl_block *block = inbox->block ? inbox->block : vbl_block_new(0);
    if (!block)
        return -ENOMEM;
    inbox->block = NULL;
    block->span = (struct vbl_span){inbox->start, (size_t)(inbox->to - inbox->start)};
    block->users = inbox->holes;
    vbl_chain_add(&inbox->held, block);
    inbox->held_count++;
    return 0;
}

void vbl_inbox_deliver_held(struct vbl_inbox *inbox)
{
    emit_block(inbox, inbox->held.head);
    lend_first(inbox, &inbox->held);
    inbox->held_count--;
}

static int finish_message(struct vbl_inbox *inbox)
{
    inbox->state = VBL_INBOX_BETWEEN;
    if (inbox->discard)
        return 0;
    if (vbl_inbox_holds(inbox))
        return hold(inbox);
    vbl_inbox_emit(inbox, inbox->start, (size_t)(inbox->to - inbox->start));
    inbox->gave_large = !inbox->block || inbox->size > VBL_BLOCK_SIZE;
    if (inbox->block)
        inbox->block->span.size = inbox->size;
    else
        inbox->last_user_buffer = inbox->start;
    retire_block(inbox);
    return 0;
}

/* Emits the complete messages at the start of `bytes` without copying them. It works on local
 * variables, since any store to an event would make the compiler reload the inbox. */
static void emit_in_place(struct vbl_inbox *inbox, struct vbl_span *bytes)
{
    struct vbl_batch *batch = inbox->batch;
    struct vbl_event *first = batch->events + batch->count, *end = batch->events + batch->max;
    struct vbl_event *event = first;
    vbl_conn *conn = inbox->conn;
    void *user = inbox->user;
    const uint8_t *record = bytes->data;
    size_t max = VBL_MIN(inbox->max_message, inbox->large - 1);
    /* `left` is signed, so that one subtraction also shows a message that is not all there. */
    for (ptrdiff_t left = (ptrdiff_t)bytes->size;
         left >= (ptrdiff_t)VBL_RECORD_HEAD && event < end;) {
        size_t size = vbl_get32(record);
        left -= (ptrdiff_t)(VBL_RECORD_HEAD + size);
        if (left < 0 || size > max)
            break;
        *event++ = (struct vbl_event){VBL_MESSAGE, 0, conn, user, record + VBL_RECORD_HEAD, size};
        record += VBL_RECORD_HEAD + size;
    }
    size_t count = (size_t)(event - first), used = (size_t)(record - bytes->data);
    batch->count += (int)count;
    inbox->messages += count;
    inbox->bytes += used - count * VBL_RECORD_HEAD;
    *bytes = (struct vbl_span){record, bytes->size - used};
}

int vbl_inbox_feed(struct vbl_inbox *inbox, struct vbl_span *bytes)
{
    while (!vbl_inbox_yields(inbox) && !vbl_inbox_waits(inbox)) {
        if (inbox->state == VBL_INBOX_BETWEEN) {
            bool lends = !inbox->discard && !vbl_inbox_holds(inbox);
            if (lends && !inbox->word_size && !inbox->ended && !inbox->closed)
                emit_in_place(inbox, bytes);
            if ((!bytes->size && !vbl_inbox_has_record(inbox)) || vbl_batch_full(inbox->batch))
                break;
            int got = read_word(inbox, bytes);
            if (got > 0 && inbox->size <= bytes->size && inbox->size < inbox->large && lends) {
                vbl_inbox_emit(inbox, bytes->data, inbox->size);
                vbl_span_skip(bytes, inbox->size);
            } else if (got < 0 || (got > 0 && (got = begin_message(inbox)))) {
                return got;
            }
        } else if (inbox->state == VBL_INBOX_PREVIEW) {
            copy_body(inbox, bytes, VBL_HEAD_SIZE - (inbox->size - inbox->left));
            if (inbox->size - inbox->left < VBL_HEAD_SIZE)
                break;
            inbox->state = VBL_INBOX_LARGE;
        } else if (inbox->state == VBL_INBOX_BODY) {
            copy_body(inbox, bytes, inbox->left);
            if (inbox->left || vbl_inbox_waits(inbox))
                break;
            if (finish_message(inbox))
                return -ENOMEM;
        } else {
            break;
        }
    }
    return 0;
}

/* Accounts for a read from the first block of the spill, which had `before` bytes. */
static void spill_consumed(struct vbl_inbox *inbox, size_t before)
{
    inbox->backlog -= before - inbox->spill.head->span.size;
    if (!inbox->spill.head->span.size)
        lend_first(inbox, &inbox->spill);
}

static void drop_first_put_back(struct vbl_inbox *inbox)
{
    inbox->backlog -= VBL_RECORD_HEAD + inbox->put_back.head->span.size;
    lend_first(inbox, &inbox->put_back);
}

void vbl_inbox_add_loan(struct vbl_inbox *inbox, struct vbl_block *loan)
{
    vbl_chain_add(&inbox->spill, loan);
    inbox->backlog += VBL_RECORD_HEAD + loan->span.size;
}

static void drop_first_spilled(struct vbl_inbox *inbox)
{
    const struct vbl_block *block = inbox->spill.head;
    inbox->backlog -= (block->give_back ? VBL_RECORD_HEAD : 0) + block->span.size;
    lend_first(inbox, &inbox->spill);
}

static int deliver_loan(struct vbl_inbox *inbox)
{
    if (vbl_inbox_has_record(inbox))
        return vbl_inbox_feed(inbox, &(struct vbl_span){inbox->word, 0});
    if (inbox->state != VBL_INBOX_BETWEEN || inbox->word_size || inbox->ended || inbox->closed)
        return -EPROTO;
    if (!inbox->discard)
        emit_block(inbox, inbox->spill.head);
    drop_first_spilled(inbox);
    return 0;
}

int vbl_inbox_deliver_backlog(struct vbl_inbox *inbox)
{
    while (inbox->put_back.head && !vbl_batch_full(inbox->batch)) {
        emit_block(inbox, inbox->put_back.head);
        drop_first_put_back(inbox);
    }
    int code = 0;
    while (!code && inbox->spill.head && !vbl_inbox_stalled(inbox) && !vbl_inbox_yields(inbox) &&
           !vbl_inbox_waits(inbox)) {
        if (inbox->spill.head->give_back) {
            code = deliver_loan(inbox);
            continue;
        }
        size_t before = inbox->spill.head->span.size;
        code = vbl_inbox_feed(inbox, &inbox->spill.head->span);
        spill_consumed(inbox, before);
    }
    return code;
}

int vbl_inbox_spill(struct vbl_inbox *inbox, struct vbl_span *bytes)
{
    while (bytes->size) {
        if (!inbox->spill.head || inbox->spill.tail->give_back ||
            !vbl_block_room(inbox->spill.tail)) {
            struct vbl_block *block = vbl_block_get(inbox->cache, VBL_BLOCK_SIZE);
            if (!block)
                return -ENOMEM;
            vbl_chain_add(&inbox->spill, block);
        }
        struct vbl_block *tail = inbox->spill.tail;
        size_t size = 0;
        vbl_span_fill(bytes, vbl_block_end(tail), &size, vbl_block_room(tail));
        tail->span.size += size;
        inbox->backlog += size;
    }
    return 0;
}

int vbl_inbox_feed_raw(struct vbl_inbox *inbox, struct vbl_span *bytes, uint32_t mark)
{
    struct vbl_span message = {bytes->data, VBL_MIN(bytes->size, inbox->max_message)};
    bytes->size -= message.size;
    bytes->data = message.size ? bytes->data + message.size : bytes->data;
    if (!mark && !vbl_inbox_stalled(inbox)) {
        if (!inbox->discard)
            vbl_inbox_emit(inbox, message.data, message.size);
        return 0;
    }
    uint8_t word[VBL_RECORD_HEAD];
    vbl_put32(word, mark ? mark : (uint32_t)message.size);
    int code = vbl_inbox_spill(inbox, &(struct vbl_span){word, sizeof word});
    return code ? code : vbl_inbox_spill(inbox, &message);
}

int vbl_inbox_read(struct vbl_inbox *inbox, uint8_t *to, size_t *size)
{
    size_t done = 0;
    int code = 0;
    size_t room = inbox->is_fenced ? inbox->before_fence : SIZE_MAX;
    while (code >= 0 && room && inbox->spill.head && (!inbox->left || done < *size)) {
        struct vbl_span *bytes = &inbox->spill.head->span;
        size_t before = bytes->size;
        if (inbox->left) {
            size_t had = done;
            vbl_span_fill(bytes, to, &done, VBL_MIN(*size, done + VBL_MIN(inbox->left, room)));
            inbox->left -= done - had;
        } else {
            code = read_word(inbox, bytes);
            inbox->messages += code > 0;
        }
        room -= VBL_MIN(room, before - bytes->size);
        spill_consumed(inbox, before);
    }
    inbox->before_fence = room;
    inbox->state = inbox->left ? VBL_INBOX_BODY : VBL_INBOX_BETWEEN;
    inbox->bytes += done;
    *size = done;
    return VBL_MIN(code, 0);
}

/* Returns a block that holds a delivered message. A large one, or a loan, is taken from `lent`
 * and not copied. */
static struct vbl_block *keep_message(struct vbl_inbox *inbox, const struct vbl_event *event)
{
    for (struct vbl_block **at = &inbox->lent; *at; at = &(*at)->next) {
        struct vbl_block *block = *at;
        if ((event->size > VBL_BLOCK_SIZE || block->give_back) && block->span.data == event->data &&
            block->span.size == event->size) {
            *at = block->next;
            return block;
        }
    }
    struct vbl_span message = {event->data, event->size};
    if (event->data != inbox->last_user_buffer)
        return vbl_block_copy(message);
    struct vbl_block *block = vbl_block_new(0);
    if (block)
        block->span = message;
    return block;
}

int vbl_inbox_copy_out(struct vbl_inbox *inbox, struct vbl_event *event)
{
    struct vbl_block *copy = vbl_block_copy((struct vbl_span){event->data, event->size});
    if (!copy)
        return -ENOMEM;
    event->data = copy->bytes;
    lend(inbox, copy);
    return 0;
}

static bool is_our_message(const struct vbl_inbox *inbox, const struct vbl_event *event)
{
    return event->conn == inbox->conn && event->type == VBL_MESSAGE;
}

int vbl_inbox_put_back(struct vbl_inbox *inbox, struct vbl_event *events, size_t count)
{
    struct vbl_chain chain = {0};
    for (size_t i = 0; i < count; i++) {
        if (!is_our_message(inbox, &events[i]))
            continue;
        struct vbl_block *block = keep_message(inbox, &events[i]);
        if (!block) {
            while (chain.head)
                lend_first(inbox, &chain);
            return -ENOMEM;
        }
        vbl_chain_add(&chain, block);
    }
    for (size_t i = 0; i < count; i++) {
        if (!is_our_message(inbox, &events[i]))
            continue;
        inbox->backlog += VBL_RECORD_HEAD + events[i].size;
        inbox->messages--;
        inbox->bytes -= events[i].size;
        events[i].type = VBL_NONE;
    }
    if (chain.head) {
        chain.tail->next = inbox->put_back.head;
        inbox->put_back.tail = inbox->put_back.head ? inbox->put_back.tail : chain.tail;
        inbox->put_back.head = chain.head;
    }
    return 0;
}

void vbl_inbox_discard(struct vbl_inbox *inbox)
{
    inbox->discard = true;
    inbox->paused = inbox->byte_mode = false;
    while (inbox->put_back.head)
        drop_first_put_back(inbox);
    for (; inbox->held_count; inbox->held_count--)
        lend_first(inbox, &inbox->held);
    retire_block(inbox);
    if (inbox->state != VBL_INBOX_BETWEEN)
        inbox->state = VBL_INBOX_BODY;
}

void vbl_inbox_truncate(struct vbl_inbox *inbox)
{
    while (inbox->spill.head)
        drop_first_spilled(inbox);
    retire_block(inbox);
    inbox->state = VBL_INBOX_BETWEEN;
    inbox->left = 0;
}

void vbl_inbox_lose(struct vbl_inbox *inbox)
{
    vbl_inbox_discard(inbox);
    vbl_inbox_truncate(inbox);
    inbox->ended = inbox->closed = false;
    inbox->word_size = 0;
}

void vbl_inbox_drop_unfilled(struct vbl_inbox *inbox)
{
    struct vbl_chain complete = {0};
    inbox->held_count = 0;
    for (struct vbl_block *block = inbox->held.head, *next; block; block = next) {
        next = block->next;
        if (block->users > inbox->holes_filled) {
            lend(inbox, block);
        } else {
            vbl_chain_add(&complete, block);
            inbox->held_count++;
        }
    }
    inbox->held = complete;
    inbox->holes = inbox->holes_filled;
    inbox->word_size = 0;
    vbl_inbox_truncate(inbox);
}
