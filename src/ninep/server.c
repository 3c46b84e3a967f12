#include "server.h"

#include <semaphore.h>
#include <sys/resource.h>

#define THREADS_MAX 4096
#define FIDS_MAX (1 << 20)
#define LINGER_MS 2000

static int usual_max_fids(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    return (int)MAX(MIN(limit.rlim_cur / 4, FIDS_MAX), 1);
}

static int read_options(vbl_9p_server *server, const struct vbl_9p_server_options *given)
{
    struct vbl_9p_server_options *o = &server->options;
    if (vbl_sized_in(o, sizeof *o, given) ||
        vbl_sized_in(&server->operations, sizeof server->operations, o->operations) ||
        vbl_sized_in(&server->loop_options, sizeof server->loop_options, o->loop) ||
        (o->allow && vbl_9p_allow_parse(o->allow, &server->allowed)))
        return -EINVAL;
    if (!server->operations.attach)
        return FAIL(-EINVAL, "a server needs a table of operations that has attach");
    if (o->threads < 0 || o->threads > THREADS_MAX)
        return FAIL(-EINVAL, "a server takes from 1 to %d threads", THREADS_MAX);
    if (o->max_clients < 0 || o->max_fids < 0)
        return FAIL(-EINVAL, "max_clients and max_fids cannot be negative");
    if (o->msize && (o->msize < VBL_9P_MSIZE_MIN || o->msize > VBL_9P_MSIZE_MAX))
        return FAIL(-EINVAL, "msize must be from 4 KiB to 1 MiB");
    o->threads = o->threads ? o->threads : 64;
    o->max_clients = o->max_clients ? o->max_clients : 1024;
    o->max_fids = o->max_fids ? o->max_fids : usual_max_fids();
    o->msize = o->msize ? o->msize : (size_t)VBL_9P_MSIZE_MAX;
    if (!server->loop_options.log_level)
        server->loop_options.log_level = VBL_LOG_INFO;

    server->uid = vbl_9p_own_uid();
    if (!o->multi_user)
        return vbl_9p_identity_choose(o->user, &server->identity);
    if (o->user)
        return FAIL(-EINVAL, "a server acts as one user or as each client's, not both");
    return server->uid ? FAIL(-EPERM, "only root can act as each client's user") : 0;
}

int vbl_9p_server_open(vbl_9p_server **server, const struct vbl_9p_server_options *options)
{
    vbl_9p_server *made = calloc(1, sizeof *made);
    if (!made)
        return NO_MEMORY();
    vbl_list_init(&made->sessions);
    vbl_list_init(&made->ready);
    pthread_mutex_init(&made->asking, NULL);
    int code = read_options(made, options);
    if (!code)
        code = vbl_loop_open(&made->loop, &made->loop_options);
    if (!code)
        code = vbl_timer_open(made->loop, NULL, &made->timer);
    if (code)
        vbl_9p_server_close(made);
    else
        *server = made;
    return code;
}

/* The device tries a probe seven times, 4.096 us << timeout apart. Together they last as long as
 * the liveness, within limits that suit a lost reply too: from 8 to 60 s. */
static int ack_timeout_for(int liveness_ms)
{
    int timeout = 18;
    while (timeout < 21 && (UINT64_C(7) * 4096 << timeout) < (uint64_t)liveness_ms * MS)
        timeout++;
    return timeout;
}

static void suit(struct vbl_options *options, struct door *door, size_t msize)
{
    options->user = door;
    options->stream = false;
    options->framed = true;
    options->large = 0;
    options->max_message = door->wire == WIRE_RDMA ? msize : (size_t)VBL_9P_MSIZE_MAX;
    options->linger_ms = options->linger_ms ? options->linger_ms : LINGER_MS;
    if (door->wire != WIRE_VERBLINE && !options->liveness_ms)
        options->liveness_ms = STANDARD_LIVENESS_MS;
    door->liveness_ms = options->liveness_ms;
    if (door->wire != WIRE_RDMA)
        return;
    options->liveness_ms = VBL_OFF; /* clients.c decides whom to probe */
    if (door->liveness_ms > 0 && !options->rdma_ack_timeout)
        options->rdma_ack_timeout = ack_timeout_for(door->liveness_ms);
    options->rdma_recv_size = msize;
    options->rdma_recv_depth = RECEIVES;
    options->rdma_read_depth = options->rdma_responder_depth = VBL_OFF;
}

int vbl_9p_server_listen(vbl_9p_server *server, const char *address,
                         const struct vbl_options *options, struct vbl_listener_info *info)
{
    struct vbl_options ours;
    struct address where;
    if (server->started || server->stopped)
        return FAIL(-EBUSY, "a server takes its addresses before it starts");
    if (vbl_sized_in(&ours, sizeof ours, options) || vbl_9p_read_address(address, &where))
        return -EINVAL;
    struct door *door = calloc(1, sizeof *door);
    if (!door)
        return NO_MEMORY();
    door->wire = where.wire;
    suit(&ours, door, server->options.msize);

    int code = vbl_listen(server->loop, where.text, &ours, &door->listener);
    if (!code && info && (code = vbl_listener_info(door->listener, info)))
        vbl_listener_close(door->listener);
    if (code) {
        free(door);
        return code;
    }
    door->next = server->doors;
    server->doors = door;
    struct vbl_listener_info offer = VBL_INIT(offer);
    vbl_listener_info(door->listener, &offer);
    if (server->identity || server->options.multi_user)
        server->leader_abstains |= (offer.paths & VBL_RDMA) != 0;
    return 0;
}

int vbl_9p_server_start(vbl_9p_server *server)
{
    if (server->started || server->stopped)
        return FAIL(-EALREADY, "a server starts only once");
    if (!server->doors)
        return FAIL(-EINVAL, "the server has no address: call vbl_9p_server_listen first");
    server->crew.lead = vbl_9p_lead;
    server->crew.run = vbl_9p_perform;
    server->crew.loop = server->loop;
    server->crew.size = server->options.threads;
    pthread_mutex_lock(&server->asking);
    int code = vbl_9p_crew_start(&server->crew);
    server->started = !code;
    pthread_mutex_unlock(&server->asking);
    return code;
}

void vbl_9p_server_shutdown(vbl_9p_server *server)
{
    if (server->stopped)
        return;
    pthread_mutex_lock(&server->asking);
    server->stopped = true;
    pthread_mutex_unlock(&server->asking);
    if (server->started) {
        atomic_store(&server->stopping, true);
        vbl_wake(server->loop);
        vbl_9p_crew_join(&server->crew);
    }
    if (server->loop)
        vbl_loop_close(server->loop);
}

void vbl_9p_server_close(vbl_9p_server *server)
{
    if (!server)
        return;
    vbl_9p_server_shutdown(server);
    for (struct door *door; (door = server->doors); free(door))
        server->doors = door->next;
    vbl_9p_buffers_free(&server->buffers);
    pthread_mutex_destroy(&server->asking);
    free(server->identity);
    free(server);
}

/* ---- Asking from another thread ---- */

struct question {
    const vbl_9p_server *server;
    void (*answer)(const vbl_9p_server *server, void *result);
    void *result;
    sem_t answered;
};

static void answer_question(void *context)
{
    struct question *question = context;
    question->answer(question->server, question->result);
    sem_post(&question->answered);
}

/* The leader is never stuck for long, and cannot go while `asking` is held. */
static int ask(vbl_9p_server *server, void (*answer)(const vbl_9p_server *, void *), void *result)
{
    struct question question = {.server = server, .answer = answer, .result = result};
    int code = 0;
    sem_init(&question.answered, 0, 0);
    pthread_mutex_lock(&server->asking);
    if (server->stopped)
        code = FAIL(-ESHUTDOWN, "the server has been shut down");
    else if (server->started)
        code = vbl_loop_post(server->loop, answer_question, &question);
    else
        answer_question(&question);
    while (!code && sem_wait(&question.answered))
        ;
    pthread_mutex_unlock(&server->asking);
    sem_destroy(&question.answered);
    return code;
}

static void take_counts(const vbl_9p_server *server, void *result)
{
    struct vbl_9p_server_info *info = result;
    *info = (struct vbl_9p_server_info){.clients = (uint64_t)server->session_count,
                                        .requests = server->requests,
                                        .errors = server->errors};
    VBL_EACH (session, struct session, &server->sessions, node)
        info->fids += session->fids.count;
}

int vbl_9p_server_info(vbl_9p_server *server, struct vbl_9p_server_info *info)
{
    struct vbl_9p_server_info ours;
    int code = ask(server, take_counts, &ours);
    return code ? code : vbl_sized_out(info, &ours, sizeof ours);
}

static void add_metrics(const vbl_9p_server *server, void *metrics)
{
    vbl_metrics_add(metrics, server->loop);
    vbl_9p_tallies_put(&server->tallies, metrics);
}

int vbl_9p_server_metrics(vbl_9p_server *server, vbl_metrics *metrics)
{
    return ask(server, add_metrics, metrics);
}
