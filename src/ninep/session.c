/* One client's requests coming in, and its replies going out. */
#include <stdarg.h>
#include <stdio.h>

#include "server.h"

#define BORROW_FROM (4 * KIB) /* less data is cheaper to copy */

void vbl_9p_log(const struct session *session, enum vbl_log_level level, const char *format, ...)
{
    const struct vbl_loop_options *options = &session->server->loop_options;
    if (!options->log || level > options->log_level || !session->conn)
        return;
    struct vbl_conn_info info = VBL_INIT(info);
    vbl_conn_info(session->conn, &info);
    char text[TEXT_MAX], line[TEXT_MAX + 2 * VBL_ADDRESS_MAX];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    (void)snprintf(line, sizeof line, "the 9P client at %s %s", info.remote, text);
    options->log(options->log_context, level, line);
}

void vbl_9p_make_ready(struct session *session)
{
    vbl_list_add(&session->server->ready, &session->ready_node);
}

void vbl_9p_doubt_all(vbl_9p_server *server)
{
    VBL_EACH (session, struct session, &server->sessions, node)
        session->doubted = true;
}

static bool is_full(const struct session *session)
{
    return session->requests >= REQUESTS_MAX || session->request_bytes >= REQUEST_BYTES_MAX;
}

void vbl_9p_return_room(struct session *session, struct buffer *room)
{
    session->reply_bytes -= room->capacity;
    vbl_9p_buffer_put(&session->server->buffers, room);
    if (session->waiting)
        vbl_9p_make_ready(session);
}

static void free_request(struct request *request)
{
    struct session *session = request->session;
    struct buffers *cache = &session->server->buffers;
    if (request->room)
        vbl_9p_return_room(session, request->room);
    session->requests--;
    session->request_bytes -= request->bytes->capacity;
    vbl_9p_buffer_put(cache, request->bytes);
    vbl_9p_buffer_put(cache, CONTAINER_OF(request, struct buffer, bytes));
    if (session->paused && session->conn && !is_full(session)) {
        session->paused = false;
        vbl_unpause(session->conn);
    }
}

static void take_off(struct request *request)
{
    request->session->waiting -= request->state == WAITING;
    vbl_list_unlink(&request->node);
}

static void drop(struct request *request)
{
    take_off(request);
    free_request(request);
}

/* ---- Replies ---- */

/* False if the connection has no room just now. */
static bool try_send(struct request *request)
{
    struct session *session = request->session;
    if (!session->conn)
        return true;
    uint8_t head[PATH_MAX + 64];
    size_t room = MIN(sizeof head, session->framer.most),
           size = vbl_9p_encode(&request->out, head, room);
    if (!size) { /* the target of a link, with the least msize */
        vbl_9p_refuse(request, -ENAMETOOLONG);
        size = vbl_9p_encode(&request->out, head, room);
    }
    size_t data = vbl_9p_data_size(&request->out);
    struct vbl_part parts[] = {{head, size, 0},
                               {request->out.data, data, data < BORROW_FROM ? 0 : VBL_BORROW}};
    int code = vbl_sendv(session->conn, parts, data ? 2 : 1, request->room, VBL_MORE);
    if (!code && parts[1].flags)
        request->room = NULL; /* until VBL_SENT */
    if (code && code != -EAGAIN && code != -EPIPE) {
        vbl_9p_log(session, VBL_LOG_WARNING, "is dropped: %s", vbl_last_error());
        vbl_abort(session->conn);
    }
    return code != -EAGAIN;
}

void vbl_9p_answer(struct request *request)
{
    struct vbl_list *unsent = &request->session->unsent;
    take_off(request);
    vbl_9p_server *server = request->session->server;
    bool failed = request->out.type == VBL_9P_ERROR;
    server->errors += failed;
    vbl_9p_tally(&server->tallies, request->in.type, failed, vbl_9p_clock() - request->arrived_at);
    if (vbl_list_empty(unsent) && try_send(request))
        free_request(request);
    else
        vbl_list_append(unsent, &request->node);
}

void vbl_9p_send_unsent(struct session *session)
{
    VBL_EACH (request, struct request, &session->unsent, node) {
        if (!try_send(request))
            return;
        vbl_list_unlink(&request->node);
        free_request(request);
    }
    vbl_9p_make_ready(session);
}

void vbl_9p_conclude(struct request *request)
{
    struct session *session = request->session;
    bool flushed = request->flushed;
    if (flushed) {
        VBL_EACH (flush, struct request, &session->open, node) {
            if (flush->target == request)
                flush->target = NULL;
        }
    }
    /* What did happen is reported, flushed or not. */
    if (request->abandoned ||
        (flushed && request->out.type == VBL_9P_ERROR && request->out.error == EINTR))
        drop(request);
    else
        vbl_9p_answer(request);
    if (flushed) {
        VBL_EACH (flush, struct request, &session->open, node) {
            if (flush->state == FLUSHING && !flush->target)
                vbl_9p_answer(flush);
        }
    }
}

/* ---- Flushing, starting afresh and ending ---- */

static void interrupt(struct request *request)
{
    const vbl_9p_server *server = request->session->server;
    if (!atomic_exchange(&request->interrupted, true) && request->state == RUNNING &&
        server->operations.interrupt)
        server->operations.interrupt(server->options.tree);
}

bool vbl_9p_interrupted(const struct vbl_9p_call *call)
{
    return atomic_load(&CONTAINER_OF(call, struct request, call)->interrupted);
}

static struct request *find_tag(const struct session *session, uint16_t tag)
{
    VBL_EACH (request, struct request, &session->open, node) {
        if (request->in.tag == tag && !request->abandoned)
            return request;
    }
    return NULL;
}

/* Linux uses the fid's number again even if it has flushed such a request. */
static bool frees_fid(const struct request *request)
{
    return request->in.type == VBL_9P_CLUNK || request->in.type == VBL_9P_REMOVE;
}

/* The fid that a running request will make, if any. */
static struct fid *new_fid(const struct request *request)
{
    unsigned flags = request->rule->flags;
    if (flags & MAKES_FID)
        return request->fid;
    return (flags & MAKES_FID2) && request->fid2 != request->fid ? request->fid2 : NULL;
}

/* It runs on, but leaves no trace. The number of its new fid is free at once, because Linux may not
 * wait for the outcome, and gives that number to its next fid. */
static void forsake(struct request *request)
{
    struct fid *made = new_fid(request);
    if (made) {
        vbl_9p_fid_take(&request->session->fids, made);
        made->orphan = true;
    }
    request->abandoned = request->forsakes = true;
    request->fid->forsaken++;
    interrupt(request);
}

static void flush(struct request *request)
{
    struct session *session = request->session;
    struct request *old = find_tag(session, request->in.old_tag);
    if (old && old->state == FLUSHING)
        old = old->target;
    if (!old || old == request) {
        vbl_9p_answer(request);
    } else if (old->state == WAITING && !frees_fid(old)) {
        drop(old);
        vbl_9p_answer(request);
    } else if (old->fid && (new_fid(old) || ((old->rule->flags & HARMLESS) &&
                                             !session->server->operations.interrupt))) {
        forsake(old);
        vbl_9p_answer(request);
    } else {
        session->waiting--;
        request->state = FLUSHING;
        request->target = old;
        old->flushed = true;
        interrupt(old);
    }
}

static void reset(struct session *session, bool abandon, const struct request *except)
{
    VBL_EACH (request, struct request, &session->open, node) {
        if (request->state == RUNNING) {
            request->abandoned |= abandon;
            interrupt(request);
        } else if (request != except) {
            drop(request);
        }
    }
    session->resetting = true;
    vbl_9p_make_ready(session);
}

void vbl_9p_end_session(struct session *session, bool gracefully)
{
    if (session->ending && gracefully)
        return;
    session->ending = true;
    reset(session, !gracefully, NULL);
    if (!gracefully && session->conn)
        vbl_abort(session->conn);
    if (!session->conn)
        vbl_9p_send_unsent(session);
}

/* The client may be dead, or may still read the replies to what it has sent. */
void vbl_9p_hear_eof(struct session *session)
{
    session->at_eof = true;
    VBL_EACH (request, struct request, &session->open, node) {
        interrupt(request);
    }
    vbl_9p_make_ready(session);
}

/* Returns the most that can be had, or 0. Receives that are posted keep their size, so a second
 * version cannot raise it. */
static size_t post_receives(struct session *session, size_t wanted)
{
    if (session->receive_size)
        return MIN(wanted, session->receive_size);
    size_t size = wanted;
    struct vbl_saved_error why;
    while (vbl_resize_receives(session->conn, size, RECEIVES) < 0) {
        if (size == wanted) {
            vbl_save_error(&why);
            vbl_9p_doubt_all(session->server);
        }
        if (size == VBL_9P_MSIZE_MIN)
            return 0;
        size = MAX(size / 2, VBL_9P_MSIZE_MIN);
    }
    if (size < wanted)
        vbl_9p_log(session, VBL_LOG_WARNING, "gets an msize of %zu, not %zu: %s", size, wanted,
                   why.text);
    return session->receive_size = size;
}

/* The reply waits its turn, which comes when the old fids are gone. */
static const char *negotiate(struct request *request)
{
    struct session *session = request->session;
    size_t msize = MIN(request->in.count, session->server->options.msize);
    bool known = strcmp(request->in.text, VERSION_TEXT) == 0;
    reset(session, true, request);
    session->msize = 0;
    if (msize < VBL_9P_MSIZE_MIN) {
        vbl_9p_refuse(request, -EINVAL);
        return NULL;
    }
    if (known && session->door->wire == WIRE_RDMA && !(msize = post_receives(session, msize)))
        return vbl_last_error();
    request->out.count = (uint32_t)msize;
    request->out.text = known ? VERSION_TEXT : "unknown";
    if (known)
        session->framer.most = session->msize = msize;
    return NULL;
}

/* ---- Requests ---- */

/* These return why the connection must end, or NULL. */

static const char *take_request(struct session *session, struct buffer *bytes)
{
    struct buffers *cache = &session->server->buffers;
    struct buffer *own = vbl_9p_buffer_get(cache, sizeof(struct request));
    if (!own) {
        vbl_9p_buffer_put(cache, bytes);
        return "the server is out of memory";
    }
    struct request *request = (struct request *)own->bytes;
    *request = (struct request){.session = session, .bytes = bytes, .arrived_at = vbl_9p_clock()};
    int code = vbl_9p_decode(bytes->bytes, bytes->size, &request->in);
    uint8_t type = request->in.type;
    bool repeated = find_tag(session, request->in.tag);
    request->rule = vbl_9p_rule(type);
    request->out.type = (uint8_t)(type + 1);
    request->out.tag = request->in.tag;
    vbl_list_append(&session->open, &request->node);
    session->server->requests++;
    session->requests++;
    session->waiting++;
    session->request_bytes += bytes->capacity;

    if (code == -EPROTO || type % 2)
        return "it sent a malformed message";
    if (type == VBL_9P_VERSION)
        return negotiate(request);
    if (!session->msize)
        return "it has not agreed on the version " VERSION_TEXT;
    if (repeated)
        return "it used one tag for two requests";
    if (type == VBL_9P_FLUSH) {
        flush(request);
    } else if (!request->rule) {
        /* To diod's clients, ENOENT means that they need no authentication. */
        vbl_9p_refuse(request, type == VBL_9P_AUTH ? -ENOENT : -EOPNOTSUPP);
        vbl_9p_answer(request);
    }
    return NULL;
}

static const char *take_piece(struct session *session, struct vbl_event *event)
{
    struct vbl_event piece = {.data = (const uint8_t *)event->data + session->taken,
                              .size = event->size - session->taken};
    session->taken = 0;
    while (piece.size) {
        if (is_full(session)) {
            session->taken = event->size - piece.size;
            session->paused = true;
            return vbl_pause(session->conn, event) < 0 ? vbl_last_error() : NULL;
        }
        struct buffer *bytes;
        int got = vbl_9p_frame(&session->framer, &piece, &bytes);
        if (got < 0)
            return got == -ENOMEM ? "the server is out of memory"
                                  : "it sent a message of a wrong size, or does not speak 9P";
        const char *why = got ? take_request(session, bytes) : NULL;
        if (why)
            return why;
    }
    return NULL;
}

void vbl_9p_hear(struct session *session, struct vbl_event *event)
{
    if (session->ending)
        return;
    if (session->door->wire == WIRE_RDMA) {
        session->arrivals = session->batch == session->server->batch ? session->arrivals + 1 : 1;
        session->batch = session->server->batch;
    }
    const char *why = take_piece(session, event);
    if (why) {
        vbl_9p_log(session, VBL_LOG_WARNING, "is dropped: %s", why);
        vbl_9p_end_session(session, false);
    }
    if (session->msize) {
        session->quiet_s = 0;
        session->doubted = false;
    }
    vbl_9p_make_ready(session);
}
