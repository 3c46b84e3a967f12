/* The calls that queue messages, and the rules that admit them to the send queue. A short message
 * with nothing before it skips the queue: it is written straight into the path's memory.
 *
 * Such a message is added to the replay log afterwards. Any other joins the queue, and
 * vbl_tx_transmit calls the framing's `transmit`. In framing/native.c, that has proto/stream.c make
 * DATA packets, and gives them to the link and so to the path.
 *
 * The peer's turn, take_turn in tasks.c, reads the link in rx.h if each packet is one whole
 * message, and otherwise in rx.c. If no data goes back, a bare acknowledgement does: at once if
 * vbl_stream_ack_is_due says so, and otherwise from send_delayed_ack. We take it in
 * vbl_stream_on_data_header or vbl_stream_take_single, which lets the log be freed. */
#include "base/units.h"
#include "conn/framing.h"

/* From this size on, a message leaves from the caller's buffer. */
#define LONG_MESSAGE (4 * VBL_KIB - VBL_PACKET_HEAD - VBL_RECORD_HEAD)
/* A device sends from where the bytes lie if there are so many. Fewer cost less to copy. */
#define MIN_IN_PLACE (8 * VBL_KIB)
#define MAX_PINNED_COPY (8 * VBL_MIB)
#define MIN_LOAN (16 * VBL_KIB)

/* Returns whether `size` more bytes fit behind the unacknowledged ones before `end`. */
static bool fits(const vbl_conn *conn, uint64_t end, size_t size)
{
    return end <= conn->stream.acked ||
           end - conn->stream.acked + size <= conn->settings.options.send_queue;
}

static bool is_writable(const vbl_conn *conn)
{
    if (conn->tx.wants_flush)
        return !vbl_conn_has_unsent(conn);
    /* What was sent since the refusal does not count, or short messages could starve a long one. A
     * quarter is to be free, so that the next few sends fit too. */
    return !vbl_conn_may_send(conn) ||
           fits(conn, VBL_MIN(conn->send.refused_at, conn->stream.queue.end),
                VBL_MAX(conn->send.refused, conn->settings.options.send_queue / 4));
}

static void set_promise(vbl_conn *conn, size_t size)
{
    conn->send.promised = size;
    conn->send.quick_limit = size ? 0 : conn->settings.options.send_queue;
}

bool vbl_send_take_writable(vbl_conn *conn)
{
    if (conn->status.disowned || !is_writable(conn))
        return false;
    set_promise(conn, conn->send.refused);
    conn->send.refused = 0;
    vbl_tx_want_flush(conn, false);
    return true;
}

/* A message that is built anew may have changed its size. If it has shrunk by more, it is refused
 * once more, and has the next promise. */
static bool take_room(vbl_conn *conn, size_t size)
{
    if (!conn->send.promised || size < conn->send.promised - conn->send.promised / 8)
        return fits(conn, conn->stream.queue.end, size);
    set_promise(conn, 0);
    conn->send.refused_at = conn->stream.queue.end + size; /* Only one goes past the limit. */
    return true;
}

static void record_refusal(vbl_conn *conn, size_t size)
{
    if (!conn->send.refused)
        conn->send.refused_at = conn->stream.queue.end;
    conn->send.refused = VBL_MAX(conn->send.refused, size);
}

static int refuse_for_now(vbl_conn *conn, size_t size)
{
    record_refusal(conn, size);
    return vbl_fail_const(-EAGAIN, "the send queue is full (wait for VBL_WRITABLE)");
}

int vbl_send_refuse(vbl_conn *conn, size_t size)
{
    if (conn->status.state == VBL_CONN_REQUESTED)
        return vbl_fail_const(-ENOTCONN, "the request has not been accepted yet");
    if (vbl_conn_has_ended(conn))
        return VBL_FAIL(-EPIPE, "the connection has ended: %s",
                        conn->status.error.code ? conn->status.error.text : "it was closed");
    if (!vbl_conn_may_send(conn))
        return vbl_fail_const(-EPIPE, "the connection has been shut down or closed");
    if (size > conn->params.max_message)
        return VBL_FAIL(-EMSGSIZE,
                        "a message of %zu bytes is over the limit of %s (raise max_message on "
                        "both ends)",
                        size, vbl_size_text(conn->params.max_message).text);
    return refuse_for_now(conn, VBL_RECORD_HEAD + size);
}

static inline bool admits_quickly(vbl_conn *conn, size_t size)
{
    conn->send.reserved = 0;
    return vbl_conn_may_send(conn) && size <= conn->params.max_message &&
           conn->stream.queue.end - conn->stream.acked + VBL_RECORD_HEAD + size <=
               conn->send.quick_limit;
}

static inline bool admits(vbl_conn *conn, size_t size)
{
    return admits_quickly(conn, size) ||
           (vbl_conn_may_send(conn) && size <= conn->params.max_message &&
            take_room(conn, VBL_RECORD_HEAD + size));
}

void vbl_send_on_loop(vbl_conn *conn)
{
    conn->send.has_helper = conn->loop->helper ? ~0 : 0;
}

int vbl_send_admit(vbl_conn *conn, size_t size)
{
    if (!admits(conn, size))
        return vbl_send_refuse(conn, size);
    if (!conn->links.active)
        conn->send.longest = VBL_MAX(conn->send.longest, size);
    return 0;
}

static inline void count(vbl_conn *conn, size_t size)
{
    conn->counters.messages_sent++;
    conn->counters.bytes_sent += size;
    if (conn->status.awaits_use)
        vbl_conn_on_use(conn);
}

/* A helper thread runs nothing that is deferred, so it sends this as it does an acknowledgement. */
static inline void hold_back(vbl_conn *conn)
{
    vbl_defer(conn->loop, &conn->tasks.after_batch);
    if (conn->send.has_helper)
        vbl_schedule_idle(conn->loop, &conn->tasks.ack);
}

static inline int queued(vbl_conn *conn, size_t size, int flags)
{
    count(conn, size);
    if (!conn->links.active)
        conn->send.longest = VBL_MAX(conn->send.longest, size);
    else if (conn->stream.queue.end >= conn->tx.flush_at || !((flags & VBL_MORE) || conn->tx.flow))
        vbl_tx_transmit(conn, false);
    else
        hold_back(conn);
    return 0;
}

static inline int commit(vbl_conn *conn, size_t size, int flags)
{
    vbl_put32(conn->stream.queue.room, (uint32_t)size);
    vbl_sendq_commit(&conn->stream.queue, VBL_RECORD_HEAD + size);
    return queued(conn, size, flags);
}

/* It leaves from the caller's buffer. Only then is what the queue still needs copied. */
static int send_long(vbl_conn *conn, const void *data, size_t size)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    if (!vbl_sendq_reserve(queue, VBL_RECORD_HEAD + size, 0, 2))
        return VBL_NO_MEMORY();
    vbl_put32(queue->room, (uint32_t)size);
    vbl_sendq_commit(queue, VBL_RECORD_HEAD);
    vbl_sendq_borrow(queue, data, size, NULL);
    count(conn, size);
    vbl_tx_transmit(conn, false);
    if (queue->head)
        vbl_sendq_own_tail(queue, conn->stream.no_replay ? queue->sent : 0);
    return 0;
}

static int check_flags(int flags, int allowed)
{
    return flags & ~allowed ? vbl_fail_const(-EINVAL, "a flag is set that this call does not take")
                            : 0;
}

VBL_NOINLINE static int send_as_part(vbl_conn *conn, const void *data, size_t size, int flags)
{
    return vbl_sendv(conn, &(struct vbl_part){data, size, flags & ~VBL_MORE}, 1, (void *)data,
                     flags & VBL_MORE);
}

/* Reserves pinned blocks for `size` bytes, if the link's device can send from those. Then the copy
 * in the log is the only one. */
static bool reserve_pinned(vbl_conn *conn, size_t size, size_t segments)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    if (size < MIN_IN_PLACE || size > MAX_PINNED_COPY || !vbl_link_has_device(conn->links.active))
        return false;
    struct vbl_path *path = conn->links.active->path;
    size_t room = vbl_sendq_pinned_room(queue);
    for (struct vbl_block *block; room < size && (block = path->direct->take_block(path));) {
        block->next = queue->stock;
        queue->stock = block;
        room += block->capacity;
        segments++;
    }
    if (room >= size && vbl_sendq_reserve_segments(queue, segments))
        return true;
    vbl_block_put_all(queue->cache, &queue->stock);
    return false;
}

/* Appends bytes that have been reserved. While a whole block is being filled, those before it
 * leave. */
static void copy(vbl_conn *conn, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        if (done && size - done >= VBL_BLOCK_SIZE && !conn->tx.flow)
            vbl_tx_transmit(conn, false);
        done += vbl_sendq_copy(&conn->stream.queue, (const uint8_t *)data + done, size - done);
    }
}

static void copy_size(vbl_conn *conn, size_t size)
{
    uint8_t word[VBL_RECORD_HEAD];
    vbl_put32(word, (uint32_t)size);
    copy(conn, word, sizeof word);
}

VBL_NOINLINE static int send_by_queue(vbl_conn *conn, const void *data, size_t size, int flags)
{
    if (size >= MIN_IN_PLACE && reserve_pinned(conn, VBL_RECORD_HEAD + size, 1)) {
        copy_size(conn, size);
        copy(conn, data, size);
        return queued(conn, size, flags);
    }
    if (size >= LONG_MESSAGE && !flags && conn->links.active && conn->framing->sends_in_place)
        return send_long(conn, data, size);
    struct vbl_sendq *queue = &conn->stream.queue;
    if (!vbl_sendq_prepare(queue, VBL_RECORD_HEAD + size, 0))
        return VBL_NO_MEMORY();
    vbl_copy(queue->room + VBL_RECORD_HEAD, data, size);
    return commit(conn, size, flags);
}

__attribute__((always_inline)) static inline bool send_claimed(vbl_conn *conn, const void *data,
                                                               size_t size)
{
    struct vbl_path *path = conn->links.claimable;
    size_t whole = VBL_PACKET_HEAD + VBL_RECORD_HEAD + size;
    uint8_t *to = path->ops->claim(path, whole);
    if (!to)
        return false;
    vbl_stream_write_single(&conn->stream, to, data, size);
    path->ops->publish(path, whole);
    return true;
}

/* The copy for the log is made while the message is on its way. */
VBL_NOINLINE static int send_logged(vbl_conn *conn, const void *data, size_t size)
{
    struct vbl_stream *stream = &conn->stream;
    if (!send_claimed(conn, data, size))
        return send_by_queue(conn, data, size, 0);
    count(conn, size);
    vbl_sendq_add_sent(&stream->queue, data, size);
    return 0;
}

VBL_NOINLINE static int send_in_new_segment(vbl_conn *conn, const void *data, size_t size)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    if (!vbl_sendq_reserve(queue, VBL_RECORD_HEAD + size, 0, 1) || !send_claimed(conn, data, size))
        return send_by_queue(conn, data, size, 0);
    count(conn, size);
    if (!queue->tail_grows)
        vbl_sendq_start_segment(queue);
    vbl_sendq_add_sent(queue, data, size);
    return 0;
}

VBL_NOINLINE static int send_unlogged(vbl_conn *conn, const void *data, size_t size)
{
    if (!send_claimed(conn, data, size))
        return send_by_queue(conn, data, size, 0);
    struct vbl_sendq *queue = &conn->stream.queue;
    queue->base = queue->sent = queue->end += VBL_RECORD_HEAD + size;
    count(conn, size);
    return 0;
}

/* Most messages of a batch only lengthen the last segment. The copy comes last, so that nothing has
 * to be kept across the call. */
VBL_NOINLINE static int send_in_batch(vbl_conn *conn, const void *data, size_t size)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    size_t whole = VBL_RECORD_HEAD + size;
    uint8_t *record = queue->room;
    if (!vbl_sendq_extends(queue, whole) || queue->end + whole >= conn->tx.flush_at ||
        conn->status.awaits_use || !conn->links.active)
        return send_by_queue(conn, data, size, VBL_MORE);
    vbl_sendq_commit(queue, whole);
    count(conn, size);
    vbl_defer(conn->loop, &conn->tasks.after_batch);
    vbl_put32(record, (uint32_t)size);
    vbl_copy(record + VBL_RECORD_HEAD, data, size);
    return 0;
}

static inline int send_admitted(vbl_conn *conn, const void *data, size_t size, int flags)
{
    if (flags) {
        hold_back(conn);
        return send_in_batch(conn, data, size);
    }
    if (!data || !conn->links.claimable ||
        !vbl_stream_can_skip_queue(&conn->stream, &conn->links.active->wire, size))
        return send_by_queue(conn, data, size, 0);
    if (conn->stream.no_replay)
        return send_unlogged(conn, data, size);
    return vbl_sendq_extends(&conn->stream.queue, VBL_RECORD_HEAD + size)
               ? send_logged(conn, data, size)
               : send_in_new_segment(conn, data, size);
}

VBL_NOINLINE static int send_or_refuse(vbl_conn *conn, const void *data, size_t size, int flags)
{
    VBL_ENTER(conn->loop);
    return admits(conn, size) ? send_admitted(conn, data, size, flags)
                              : vbl_send_refuse(conn, size);
}

VBL_NOINLINE int vbl_send(vbl_conn *conn, const void *data, size_t size, int flags)
{
    int slow = flags | conn->send.has_helper;
    if (!slow && admits_quickly(conn, size))
        return send_admitted(conn, data, size, 0);
    if (slow == VBL_MORE && admits_quickly(conn, size))
        return send_in_batch(conn, data, size);
    return (flags & ~VBL_MORE ? send_as_part : send_or_refuse)(conn, data, size, flags);
}

/* Returns a region that holds the part, of which the caller has become a user, or NULL. */
static vbl_region *region_of(vbl_conn *conn, const struct vbl_part *part)
{
    vbl_region *region = vbl_region_find(conn->loop, part->data, part->size, 0);
    if (!region || vbl_conn_rma(conn))
        return region;
    vbl_region_put(region);
    return NULL;
}

/* A loan moves the peer's window by its whole size, which has to fit a packet's 31 bits. */
static bool may_lend(const vbl_conn *conn, size_t size)
{
    const struct vbl_direct_ops *direct = vbl_direct_ops_of(conn->links.active);
    return conn->settings.options.lend && (conn->params.peer_features & VBL_TAKES_LOANS) &&
           size >= MIN_LOAN && size + conn->stream.window <= INT32_MAX - 2 * VBL_RECORD_HEAD &&
           direct && direct->hang_up && conn->links.active->path->same_user;
}

/* Borrowed bytes in a region stay where they lie, for our device, the peer's, or the peer itself.
 */
static struct vbl_segment *borrow(vbl_conn *conn, const struct vbl_part *part, size_t message_size)
{
    bool by_device = part->size >= MIN_IN_PLACE && vbl_link_has_device(conn->links.active);
    bool lends = part->size == message_size && may_lend(conn, message_size);
    vbl_region *region = by_device || lends ? region_of(conn, part) : NULL;
    struct vbl_segment *segment =
        vbl_sendq_borrow(&conn->stream.queue, part->data, part->size, lends ? NULL : region);
    if (lends && region && (region->fd < 0 || !vbl_loans_add(conn->rma, segment, region)))
        vbl_region_put(region);
    if (!lends && conn->rma && conn->links.active && (region || conn->rma->rail_count > 1))
        vbl_offers_add(conn->rma, segment, message_size);
    return segment;
}

int vbl_sendv(vbl_conn *conn, const struct vbl_part *parts, size_t count, void *token, int flags)
{
    VBL_ENTER(conn->loop);
    size_t size = 0, copied = 0, borrowed = 0;
    int code = check_flags(flags, VBL_MORE | VBL_BORROW);
    for (size_t i = 0; i < count && !code; i++) {
        code = check_flags(parts[i].flags, VBL_BORROW);
        if (__builtin_add_overflow(size, parts[i].size, &size))
            size = SIZE_MAX;
        if ((parts[i].flags | flags) & VBL_BORROW)
            borrowed++;
        else
            copied += parts[i].size;
    }
    if (code || !admits(conn, size))
        return code ? code : vbl_send_refuse(conn, size);
    if (!reserve_pinned(conn, VBL_RECORD_HEAD + copied, 2 * borrowed + 1) &&
        !vbl_sendq_reserve(&conn->stream.queue, VBL_RECORD_HEAD + copied, 0, 2 * borrowed + 1))
        return VBL_NO_MEMORY();

    copy_size(conn, size);
    for (const struct vbl_part *part = parts; part < parts + count; part++) {
        if ((part->flags | flags) & VBL_BORROW) {
            struct vbl_segment *segment = borrow(conn, part, size);
            segment->notify = --borrowed ? VBL_NONE : VBL_SENT;
            segment->token = token;
        } else {
            copy(conn, part->data, part->size);
        }
    }
    return queued(conn, size, flags);
}

int vbl_reserve(vbl_conn *conn, size_t size, void **room)
{
    VBL_ENTER(conn->loop);
    if (!admits(conn, size))
        return vbl_send_refuse(conn, size);
    /* With as much slack again, short commits cannot leave blocks mostly empty. */
    if (!vbl_sendq_prepare(&conn->stream.queue, VBL_RECORD_HEAD + size, size))
        return VBL_NO_MEMORY();
    conn->send.reserved = VBL_RECORD_HEAD + size;
    if (conn->loop->helper)
        conn->loop->helper->reserved = &conn->send.reserved;
    vbl_defer(conn->loop, &conn->tasks.after_batch);
    *room = conn->stream.queue.room + VBL_RECORD_HEAD;
    return 0;
}

int vbl_commit(vbl_conn *conn, size_t size, int flags)
{
    VBL_ENTER(conn->loop);
    if (check_flags(flags, VBL_MORE))
        return -EINVAL;
    if (!vbl_conn_may_send(conn))
        return vbl_send_refuse(conn, size);
    size_t room = (size_t)(conn->stream.queue.room_end - conn->stream.queue.room);
    if (!conn->send.reserved || size > conn->send.reserved - VBL_RECORD_HEAD ||
        room < conn->send.reserved)
        return VBL_FAIL(-EINVAL, "%zu bytes are not reserved: call vbl_reserve just before", size);
    conn->send.reserved = 0;
    return commit(conn, size, flags);
}

ssize_t vbl_write(vbl_conn *conn, const void *data, size_t size, int flags)
{
    VBL_ENTER(conn->loop);
    if (check_flags(flags, VBL_MORE))
        return -EINVAL;
    if (!size)
        return vbl_conn_may_send(conn) ? 0 : vbl_send_refuse(conn, size);
    size_t limit = conn->settings.options.send_queue, done = 0;
    /* The bytes go in records that fit a block. */
    size_t max = VBL_MIN(conn->params.max_message, VBL_BLOCK_SIZE - VBL_RECORD_HEAD);
    const char *last_error = vbl_last_error();
    int code = 0;
    while (done < size && !code) {
        size_t used = vbl_queued(conn) + VBL_RECORD_HEAD;
        if (done && used >= limit)
            break;
        size_t step = VBL_MIN(VBL_MIN(size - done, max), used < limit ? limit - used : 1);
        code = vbl_send(conn, (const char *)data + done, step, VBL_MORE);
        done += code ? 0 : step;
    }
    if (done && conn->send.promised == VBL_RECORD_HEAD + 1)
        set_promise(conn, 0);
    /* A short write is a refusal of the rest. */
    if (done && done < size) {
        record_refusal(conn, VBL_RECORD_HEAD + 1);
        vbl_fail_const(0, last_error);
    }
    if (done && !(flags & VBL_MORE))
        vbl_tx_transmit(conn, false);
    return done ? (ssize_t)done : code;
}

int vbl_send_work(vbl_conn *conn, const struct vbl_work *work)
{
    struct vbl_sendq *queue = &conn->stream.queue;
    conn->send.reserved = 0;
    if (!vbl_conn_may_send(conn))
        return vbl_send_refuse(conn, 0);
    if (!take_room(conn, VBL_RECORD_HEAD + sizeof *work))
        return refuse_for_now(conn, VBL_RECORD_HEAD + sizeof *work);
    if (!vbl_sendq_reserve(queue, VBL_RECORD_HEAD, 0, 2))
        return VBL_NO_MEMORY();
    vbl_put32(queue->room, VBL_RECORD_WORK);
    vbl_sendq_commit(queue, VBL_RECORD_HEAD);
    struct vbl_segment *segment = vbl_sendq_borrow(queue, work, sizeof *work, NULL);
    segment->notify = VBL_DONE;
    segment->token = work;
    vbl_tx_transmit(conn, false);
    return 0;
}
