/* Which of a client's requests may start. Those on one fid share it, unless one changes the fid
 * itself; then they take turns in the order that they came, and requests on other fids go past. */
#include "server.h"

static bool is_alone(const struct request *request, const struct fid *fid)
{
    unsigned flags = request->rule->flags;
    return (flags & ALONE) || fid->xattr ||
           ((flags & MAKES_FID2) && request->in.fid == request->in.fid2);
}

static bool is_free(const struct session *session, const struct fid *fid)
{
    return !fid || (!fid->alone && fid->passed != session->searches);
}

/* Finds the request's fids, and returns whether it can have them and its memory now. */
static bool find_fids(struct request *request)
{
    struct session *session = request->session;
    unsigned flags = request->rule->flags;
    struct fid *fid = request->fid = vbl_9p_fid_find(&session->fids, request->in.fid);
    struct fid *fid2 = request->fid2 =
        flags & (USES_FID2 | MAKES_FID2) ? vbl_9p_fid_find(&session->fids, request->in.fid2) : NULL;
    if (is_free(session, fid) && is_free(session, fid2) &&
        !(fid && fid->users && is_alone(request, fid)) &&
        !((flags & HAS_DATA) && session->reply_bytes >= REPLY_BYTES_MAX))
        return true;
    if (fid)
        fid->passed = session->searches;
    if (fid2)
        fid2->passed = session->searches;
    return false;
}

static int check(const struct request *request)
{
    const struct session *session = request->session;
    const struct fid *fid = request->fid, *fid2 = request->fid2;
    unsigned flags = request->rule->flags;
    bool in_place = request->in.type == VBL_9P_WALK && fid2 == fid;
    if (((flags & USES_FID) && (!fid || (fid->xattr && !(flags & ON_XATTR)))) ||
        ((flags & USES_FID2) && (!fid2 || fid2->xattr)) || ((flags & MAKES_FID) && fid) ||
        ((flags & MAKES_FID2) && fid2 && !in_place))
        return -EBADF;
    if ((flags & CHANGES) && session->server->options.read_only)
        return -EROFS;
    if ((flags & (MAKES_FID | MAKES_FID2)) && !fid2 &&
        session->fids.count >= (size_t)session->server->options.max_fids)
        return -EMFILE;
    bool xattr = request->in.type == VBL_9P_XATTRWALK || request->in.type == VBL_9P_XATTRCREATE;
    return xattr && session->xattrs >= XATTRS_MAX ? -ENOMEM : 0;
}

static int make_room(struct request *request)
{
    struct session *session = request->session;
    size_t size = request->in.type == VBL_9P_READLINK
                      ? PATH_MAX
                      : MIN(request->in.count, session->msize - DATA_HEAD_SIZE);
    if (!(request->room = vbl_9p_buffer_get(&session->server->buffers, size)))
        return -ENOMEM;
    session->reply_bytes += request->room->capacity;
    return 0;
}

static int start(struct request *request)
{
    struct session *session = request->session;
    unsigned flags = request->rule->flags;
    int code = check(request);
    if (code || ((flags & HAS_DATA) && (code = make_room(request))))
        return code;
    if ((flags & MAKES_FID) && !(request->fid = vbl_9p_fid_add(&session->fids, request->in.fid)))
        return -ENOMEM;
    struct fid *fid = request->fid;
    if ((flags & MAKES_FID2) && !request->fid2) {
        if (!(request->fid2 = vbl_9p_fid_add(&session->fids, request->in.fid2)))
            return -ENOMEM;
        request->fid2->alone = true;
        if ((request->fid2->identity = fid->identity))
            fid->identity->users++;
    }
    fid->alone = is_alone(request, fid);
    fid->users++;
    if (request->fid2)
        request->fid2->users++;
    request->state = RUNNING;
    session->waiting--;
    session->running++;
    return 0;
}

/* A program that was killed in a stuck read must be able to close its file. */
static bool clunk_early(struct request *request)
{
    struct session *session = request->session;
    struct fid *fid =
        request->in.type == VBL_9P_CLUNK ? vbl_9p_fid_find(&session->fids, request->in.fid) : NULL;
    if (!fid || !fid->users || fid->users != fid->forsaken || fid->passed == session->searches)
        return false;
    vbl_9p_fid_take(&session->fids, fid);
    fid->orphan = true;
    return true;
}

static struct request *start_waiting(struct session *session)
{
    if (session->aside >= MAX(session->server->options.threads / 2, 1))
        return NULL;
    session->searches++;
    struct vbl_list *next = session->open.next;
    while (next != &session->open && vbl_list_empty(&session->unsent)) {
        struct request *request = CONTAINER_OF(next, struct request, node);
        next = next->next;
        if (request->state != WAITING)
            continue;
        if (request->in.type != VBL_9P_VERSION && !clunk_early(request)) {
            if (!find_fids(request))
                continue;
            int code = start(request);
            if (!code)
                return request;
            vbl_9p_refuse(request, code);
        }
        /* Its flushes go with it, and one of them may be `next`. */
        bool flushed = request->flushed;
        vbl_9p_conclude(request);
        if (flushed)
            next = session->open.next;
    }
    return NULL;
}

/* Idle fids go at once, so that a request that is stuck keeps no other file's locks. */
static struct request *start_sweep(struct session *session)
{
    struct request *sweep = &session->sweep;
    if (sweep->state == RUNNING)
        return NULL;
    sweep->fid = session->orphans ? session->orphans : vbl_9p_fids_take_idle(&session->fids);
    session->orphans = NULL;
    if (!sweep->fid)
        return NULL;
    sweep->state = RUNNING;
    session->running++;
    return sweep;
}

struct request *vbl_9p_next_request(struct session *session)
{
    if (session->orphans && session->sweep.state != RUNNING)
        return start_sweep(session);
    if (session->resetting) {
        struct request *sweep = start_sweep(session);
        if (sweep || session->running)
            return sweep;
        session->resetting = false;
        if (session->ending && session->conn)
            vbl_close(session->conn);
    }
    struct request *request = session->waiting ? start_waiting(session) : NULL;
    if (!request && session->at_eof && !session->waiting && vbl_list_empty(&session->unsent))
        vbl_9p_end_session(session, true);
    return request;
}

static void let_go(struct session *session, struct fid *fid)
{
    if (--fid->users || !(fid->alone || fid->orphan))
        return;
    if (fid->orphan) {
        fid->next = session->orphans;
        session->orphans = fid;
        return;
    }
    fid->alone = false;
    session->xattrs -= fid->has_xattr;
    fid->has_xattr = fid->xattr;
    session->xattrs += fid->has_xattr;
    if (!fid->has_file && !fid->xattr) {
        vbl_9p_fid_take(&session->fids, fid);
        vbl_9p_fid_free(fid);
    }
}

void vbl_9p_finish(struct request *request)
{
    struct session *session = request->session;
    session->running--;
    if (request == &session->sweep) {
        for (struct fid *fid; (fid = request->fid); vbl_9p_fid_free(fid)) {
            request->fid = fid->next;
            session->xattrs -= fid->has_xattr;
        }
        request->state = WAITING;
        return;
    }
    if (request->out.type == VBL_9P_ERROR &&
        (request->out.error == EMFILE || request->out.error == ENFILE))
        vbl_9p_doubt_all(session->server);
    if (request->fid2)
        let_go(session, request->fid2);
    request->fid->forsaken -= request->forsakes;
    let_go(session, request->fid);
    vbl_9p_conclude(request);
}
