/* The client: a slot for each tag, and a loop that runs while a caller waits. */
#include <stdatomic.h>
#include <unistd.h>

#include "address.h"
#include "framer.h"

#define DEPTH_MAX 1024
#define RDMA_MSIZE (128 * KIB + VBL_9P_IO_HEAD_SIZE)
#define CLOSE_MS 1000

struct slot {
    struct vbl_list node; /* among the free or the arrived */
    bool used, answered, borrowed;
    bool unwanted; /* its caller has given up, and does not know the tag */
    int flushes;   /* that name this tag, which must not be used again before they are answered */
    uint8_t type;
    uint16_t old_tag;
    uint32_t count;
    struct buffer *bytes;
    struct vbl_9p_message reply;
};

struct vbl_9p_client {
    vbl_loop *loop;
    vbl_conn *conn;
    struct buffers buffers;
    struct framer framer;
    struct buffer *lent;
    uint8_t *head; /* where requests are encoded */
    size_t msize;
    uint32_t last_fid;
    atomic_bool interrupted;
    bool connected, closed;
    int error;
    struct vbl_saved_error why;

    int depth, in_flight;
    struct vbl_list free, arrived;
    struct slot slots[];
};

/* ---- Replies ---- */

/* The first reason stands, and every later call reports it. */
static int break_off(vbl_9p_client *client, int code)
{
    if (!client->error) {
        client->error = code;
        vbl_save_error(&client->why);
        vbl_abort(client->conn);
    }
    return FAIL(client->error, "%s", client->why.text);
}

static bool has_arrived(const struct slot *slot)
{
    return slot->answered && !slot->borrowed;
}

static void free_if_idle(vbl_9p_client *client, struct slot *slot)
{
    if (!slot->used && !slot->flushes)
        vbl_list_append(client->free.next, &slot->node);
}

static void note_progress(vbl_9p_client *client, struct slot *slot)
{
    if (slot->unwanted) {
        vbl_9p_buffer_put(&client->buffers, slot->bytes);
        slot->bytes = NULL;
        slot->used = slot->unwanted = false;
        free_if_idle(client, slot);
    } else if (has_arrived(slot)) {
        vbl_list_append(&client->arrived, &slot->node);
    }
}

static void end_flush(vbl_9p_client *client, struct slot *old)
{
    if (old->used && !old->answered) {
        old->reply = (struct vbl_9p_message){
            .type = VBL_9P_ERROR, .tag = (uint16_t)(old - client->slots), .error = EINTR};
        old->answered = true;
        note_progress(client, old);
    }
    old->flushes--;
    free_if_idle(client, old);
}

static bool fits(const struct slot *slot, const struct vbl_9p_message *reply)
{
    if (reply->type == VBL_9P_ERROR)
        return reply->error && reply->error < 4096;
    bool counted = slot->type == VBL_9P_READ || slot->type == VBL_9P_READDIR ||
                   slot->type == VBL_9P_WRITE || slot->type == VBL_9P_WALK;
    return reply->type == slot->type + 1 && (!counted || reply->count <= slot->count);
}

static int take_reply(vbl_9p_client *client, struct buffer *bytes)
{
    unsigned tag = bytes->bytes[5] | (unsigned)bytes->bytes[6] << 8;
    struct slot *slot = tag < (unsigned)client->depth ? &client->slots[tag] : NULL;
    if (tag == NO_TAG && client->slots[0].type == VBL_9P_VERSION)
        slot = &client->slots[0];
    if (!slot || !slot->used || slot->answered ||
        vbl_9p_decode(bytes->bytes, bytes->size, &slot->reply) || !fits(slot, &slot->reply)) {
        vbl_9p_buffer_put(&client->buffers, bytes);
        return -EPROTO;
    }
    slot->bytes = bytes;
    slot->answered = true;
    if (slot->old_tag != NO_TAG)
        end_flush(client, &client->slots[slot->old_tag]);
    note_progress(client, slot);
    return 0;
}

static void hear(vbl_9p_client *client, struct vbl_event piece)
{
    while (piece.size && !client->error) {
        struct buffer *bytes;
        int got = vbl_9p_frame(&client->framer, &piece, &bytes);
        if (got > 0)
            got = take_reply(client, bytes);
        if (got == -ENOMEM)
            break_off(client, NO_MEMORY());
        else if (got < 0)
            break_off(client, FAIL(got, "the server sent a malformed reply, or does not speak 9P "
                                        "(check the scheme and the port)"));
    }
}

/* The server's words end up on a terminal. */
static const char *printable(const struct vbl_event *event, char *words, size_t room)
{
    const char *from = event->data;
    size_t size = MIN(event->size, room - 1);
    for (size_t i = 0; i < size; i++)
        words[i] = (char)(from[i] >= ' ' && from[i] <= '~' ? from[i] : '?');
    words[size] = '\0';
    return words;
}

static void hear_end(vbl_9p_client *client, const struct vbl_event *event)
{
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(client->conn, &info);
    client->closed = event->type == VBL_CLOSED;
    int code = event->status ? event->status : -ECONNRESET;
    char words[TEXT_MAX / 2 + 1];
    if (code == -EACCES && event->size && !client->framer.whole)
        vbl_fail(code, "%s: %s", info.error, printable(event, words, sizeof words));
    else if (code == -EPROTO || (code == -ETIMEDOUT && !client->connected))
        vbl_fail(code, "%s (a standard 9P server takes tcp:// or rdma://)", info.error);
    else
        vbl_fail(code, "%s", event->status ? info.error : "the server closed the connection");
    break_off(client, code);
}

static void turn(vbl_9p_client *client, int timeout_ms)
{
    struct vbl_event events[64];
    int count = vbl_wait(client->loop, events, (int)COUNT(events), timeout_ms);
    if (count < 0) {
        client->closed = true;
        break_off(client, count);
    }
    for (int i = 0; i < count; i++) {
        if (events[i].type == VBL_MESSAGE) {
            hear(client, events[i]);
        } else if (events[i].type == VBL_SENT) {
            struct slot *slot = (struct slot *)events[i].data;
            slot->borrowed = false;
            note_progress(client, slot);
        } else if (events[i].type == VBL_CONNECTED) {
            client->connected = true;
        } else if (events[i].type == VBL_EOF || events[i].type == VBL_CLOSED) {
            hear_end(client, &events[i]);
        }
    }
}

static int await(vbl_9p_client *client, const struct slot *slot, int timeout_ms)
{
    uint64_t deadline = timeout_ms < 0 ? 0 : vbl_9p_clock() + (uint64_t)timeout_ms * MS;
    for (bool late = false; slot ? !has_arrived(slot) : vbl_list_empty(&client->arrived);) {
        /* Not before the end, when borrowed data is free. */
        if (client->closed)
            return break_off(client, client->error);
        if (atomic_load(&client->interrupted) && atomic_exchange(&client->interrupted, false))
            return FAIL(-EINTR, "interrupted");
        if (late)
            return FAIL(-ETIMEDOUT, "the server did not answer within %d ms", timeout_ms);
        uint64_t now = deadline ? vbl_9p_clock() : 0;
        late = deadline && now >= deadline;
        turn(client, !deadline ? -1 : late ? 0 : (int)((deadline - now + MS - 1) / MS));
    }
    return 0;
}

int vbl_9p_recv(vbl_9p_client *client, int tag, struct vbl_9p_message *reply, int timeout_ms)
{
    struct slot *slot = tag >= 0 && tag < client->depth ? &client->slots[tag] : NULL;
    if (slot ? !slot->used || slot->unwanted : tag != VBL_9P_ANY || !client->in_flight)
        return FAIL(-EINVAL, "no such request is in flight");
    vbl_9p_buffer_put(&client->buffers, client->lent);
    client->lent = NULL;
    int code = await(client, slot, timeout_ms);
    if (code)
        return code;
    slot = slot ? slot : VBL_FIRST(struct slot, &client->arrived, node);
    vbl_list_unlink(&slot->node);
    if (reply)
        *reply = slot->reply;
    client->lent = slot->bytes;
    slot->bytes = NULL;
    slot->used = false;
    client->in_flight--;
    free_if_idle(client, slot);
    return (int)(slot - client->slots);
}

/* ---- Requests ---- */

int vbl_9p_send(vbl_9p_client *client, const struct vbl_9p_message *request, int flags)
{
    struct slot *slot = VBL_FIRST(struct slot, &client->free, node);
    if (client->error)
        return break_off(client, client->error);
    if (!vbl_9p_is_request(request->type) || (flags & ~(VBL_MORE | VBL_BORROW)) ||
        (request->type == VBL_9P_VERSION && client->connected))
        return FAIL(-EINVAL, "the type is not a request's that may be sent, or a flag is unknown");
    if (!slot && client->in_flight < client->depth) {
        turn(client, 0); /* for replies that nobody waits for */
        if (client->error)
            return break_off(client, client->error);
        slot = VBL_FIRST(struct slot, &client->free, node);
    }
    if (!slot)
        return FAIL(-EAGAIN, "all %d tags are in use (receive a reply first)", client->depth);

    int tag = (int)(slot - client->slots);
    struct vbl_9p_message tagged = *request;
    tagged.tag = request->type == VBL_9P_VERSION ? NO_TAG : (uint16_t)tag;
    size_t size = vbl_9p_encode(&tagged, client->head, client->msize),
           data = vbl_9p_data_size(request);
    if (!size || size + data > client->msize)
        return FAIL(-EMSGSIZE, "the request is longer than the msize of %zu, or has too many names",
                    client->msize);
    struct vbl_part parts[] = {{client->head, size, 0},
                               {request->data, data, data ? flags & VBL_BORROW : 0}};
    int code = vbl_sendv(client->conn, parts, data ? 2 : 1, slot, flags & VBL_MORE);
    while (code == -EPIPE && !client->closed) /* the last event has the reason */
        turn(client, -1);
    if (code)
        return break_off(client, code);

    vbl_list_unlink(&slot->node);
    slot->old_tag = NO_TAG;
    if (request->type == VBL_9P_FLUSH && request->old_tag < client->depth &&
        client->slots[request->old_tag].used)
        client->slots[slot->old_tag = request->old_tag].flushes++;
    slot->used = true;
    slot->answered = false;
    slot->borrowed = parts[1].flags;
    slot->type = request->type;
    slot->count = request->count;
    client->in_flight++;
    return tag;
}

int vbl_9p_request(vbl_9p_client *client, const struct vbl_9p_message *request,
                   struct vbl_9p_message *reply, int timeout_ms)
{
    int tag = vbl_9p_send(client, request, 0);
    if (tag < 0)
        return tag;
    struct slot *slot = &client->slots[tag];
    int code = vbl_9p_recv(client, tag, reply, timeout_ms);
    if (code < 0) {
        slot->unwanted = true;
        client->in_flight--;
        return code;
    }
    int error = (int)slot->reply.error;
    return error ? FAIL(-error, "%s", strerror(error)) : 0;
}

uint32_t vbl_9p_new_fid(vbl_9p_client *client)
{
    client->last_fid = client->last_fid % (VBL_9P_NONE - 1) + 1;
    return client->last_fid;
}

/* A short reply has no reason, so walk the names that did work: the next then fails first. */
static int walk_names(vbl_9p_client *client, struct vbl_9p_message *walk, int timeout_ms)
{
    struct vbl_9p_message reply;
    int code;
    while (!(code = vbl_9p_request(client, walk, &reply, timeout_ms)) &&
           reply.count < walk->count) {
        if (!reply.count)
            return FAIL(-ENOENT, "%s", strerror(ENOENT));
        walk->count = reply.count;
    }
    return code;
}

int vbl_9p_walk(vbl_9p_client *client, uint32_t from, const char *path, uint32_t *fid,
                int timeout_ms)
{
    char *copy = strdup(path), *rest = copy;
    if (!copy)
        return NO_MEMORY();
    struct vbl_9p_message walk = {.type = VBL_9P_WALK, .fid = from, .fid2 = vbl_9p_new_fid(client)};
    uint32_t count = 0;
    int code;
    do {
        for (char *name; count < VBL_9P_WALK_MAX && (name = strsep(&rest, "/"));)
            if (*name && strcmp(name, ".") != 0)
                walk.names[count++] = name;
        walk.count = count;
        if ((code = walk_names(client, &walk, timeout_ms)))
            break;
        walk.fid = walk.fid2;
        count -= walk.count;
        memmove(walk.names, walk.names + walk.count, count * sizeof *walk.names);
    } while (count || (rest && *rest));
    free(copy);
    if (!code) {
        *fid = walk.fid2;
        return 0;
    }
    struct vbl_saved_error why;
    vbl_save_error(&why);
    struct vbl_9p_message clunk = {.type = VBL_9P_CLUNK, .fid = walk.fid2};
    bool gave_up = code == -EINTR || code == -ETIMEDOUT;
    if (gave_up || walk.fid == walk.fid2)
        (void)vbl_9p_request(client, &clunk, NULL, gave_up ? 0 : timeout_ms);
    return FAIL(code, "%s", why.text);
}

/* ---- Opening and closing ---- */

static int greet(vbl_9p_client *client, const struct vbl_9p_client_options *options, int timeout_ms)
{
    struct vbl_9p_message reply = {.type = VBL_9P_ERROR};
    struct vbl_9p_message version = {
        .type = VBL_9P_VERSION, .count = (uint32_t)client->msize, .text = VERSION_TEXT};
    int tag = vbl_9p_send(client, &version, 0);
    while (tag >= 0 && !client->connected && !client->closed)
        turn(client, -1);
    if (tag < 0 || (tag = vbl_9p_recv(client, tag, &reply, timeout_ms)) < 0)
        return tag;
    if (reply.type == VBL_9P_ERROR || strcmp(reply.text, VERSION_TEXT) != 0 ||
        reply.count < VBL_9P_MSIZE_MIN || reply.count > client->msize)
        return FAIL(-EPROTO, "the server does not agree to " VERSION_TEXT " with a usable msize");
    client->framer.most = client->msize = reply.count;

    struct vbl_9p_message attach = {.type = VBL_9P_ATTACH,
                                    .fid = VBL_9P_ROOT,
                                    .fid2 = VBL_9P_NONE,
                                    .name = options->aname ? options->aname : "",
                                    .uid = options->uid == VBL_OFF ? 0
                                           : options->uid          ? (uint32_t)options->uid
                                                                   : geteuid()};
    int code = vbl_9p_request(client, &attach, NULL, timeout_ms);
    if (code && !client->error && code != -ETIMEDOUT)
        return FAIL(code, "cannot attach '%s': %s (the aname may have to be the exported path)",
                    attach.name, vbl_last_error());
    return code;
}

static int dial(vbl_9p_client *client, const struct address *address, struct vbl_options *options)
{
    options->stream = false;
    options->large = 0;
    options->max_message = VBL_9P_MSIZE_MAX;
    options->send_queue = SIZE_MAX / 2; /* the depth bounds it */
    options->timeout_ms = options->timeout_ms ? options->timeout_ms : 5000;
    options->linger_ms = options->linger_ms ? options->linger_ms : CLOSE_MS;
    if (address->wire != WIRE_VERBLINE && !options->liveness_ms)
        options->liveness_ms = STANDARD_LIVENESS_MS;
    if (address->wire == WIRE_RDMA) {
        /* A request may leave before the receive that made room for it is posted again. */
        options->rdma_recv_depth = 2 * client->depth;
        options->rdma_recv_size = options->max_message = client->msize;
        options->rdma_read_depth = options->rdma_responder_depth = VBL_OFF;
    }
    int code = vbl_loop_open(&client->loop, NULL);
    return code ? code : vbl_dial(client->loop, address->text, options, &client->conn);
}

int vbl_9p_client_open(vbl_9p_client **client, const char *address,
                       const struct vbl_9p_client_options *options)
{
    struct vbl_9p_client_options ours;
    struct vbl_options connection;
    struct address where;
    if (vbl_sized_in(&ours, sizeof ours, options) ||
        vbl_sized_in(&connection, sizeof connection, ours.connection) ||
        vbl_9p_read_address(address, &where))
        return -EINVAL;
    bool rdma = where.wire == WIRE_RDMA;
    int depth = ours.depth ? ours.depth : 16, most = rdma ? KERNEL_DEPTH : DEPTH_MAX;
    size_t msize = ours.msize ? ours.msize : rdma ? RDMA_MSIZE : (size_t)VBL_9P_MSIZE_MAX;
    if (depth < 1 || depth > most)
        return FAIL(-EINVAL, "the depth must be from 1 to %d", most);
    if (msize < VBL_9P_MSIZE_MIN || msize > VBL_9P_MSIZE_MAX)
        return FAIL(-EINVAL, "msize must be from 4 KiB to 1 MiB");

    vbl_9p_client *made = calloc(1, sizeof *made + (size_t)depth * sizeof *made->slots);
    if (!made)
        return NO_MEMORY();
    made->framer = (struct framer){.cache = &made->buffers, .whole = rdma, .most = msize};
    made->msize = msize;
    made->depth = depth;
    vbl_list_init(&made->free);
    vbl_list_init(&made->arrived);
    for (int i = 0; i < depth; i++)
        vbl_list_append(&made->free, &made->slots[i].node);
    int code = (made->head = malloc(msize)) ? dial(made, &where, &connection) : NO_MEMORY();
    if (code || (code = greet(made, &ours, connection.timeout_ms))) {
        struct vbl_saved_error why;
        vbl_save_error(&why);
        vbl_9p_client_close(made);
        return FAIL(code, "%s", why.text);
    }
    *client = made;
    return 0;
}

void vbl_9p_client_close(vbl_9p_client *client)
{
    if (!client)
        return;
    if (client->conn && !client->in_flight)
        vbl_close(client->conn);
    if (client->loop)
        vbl_loop_close(client->loop);
    for (int i = 0; i < client->depth; i++)
        free(client->slots[i].bytes);
    free(client->framer.buffer);
    free(client->lent);
    free(client->head);
    vbl_9p_buffers_free(&client->buffers);
    free(client);
}

int vbl_9p_client_info(const vbl_9p_client *client, struct vbl_9p_client_info *info)
{
    struct vbl_9p_client_info ours = {
        .msize = client->msize, .depth = client->depth, .conn = client->conn};
    return vbl_sized_out(info, &ours, sizeof ours);
}

void vbl_9p_client_interrupt(vbl_9p_client *client)
{
    atomic_store(&client->interrupted, true);
    vbl_wake(client->loop);
}
