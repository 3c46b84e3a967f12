#include "rpc/engine.h"

#include <pthread.h>

#include "rpc/settings.h"

#define BATCH 64

unsigned vbl_rpc_forks;

static void count_fork(void)
{
    vbl_rpc_forks++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

int vbl_rpc_check_process(const vbl_rpc *rpc)
{
    if (!is_inherited(rpc))
        return 0;
    return vbl_fail(-ECHILD, "the handle belongs to the parent process (create it after the fork)");
}

static void expire(vbl_rpc *rpc)
{
    uint64_t now = vbl_now();
    vbl_deadlines_reset(&rpc->deadlines);
    VBL_EACH (member, struct member, &rpc->members, node) {
        if (member->expire)
            vbl_deadlines_add(&rpc->deadlines, member->expire(member, now));
    }
}

void vbl_rpc_schedule(vbl_rpc *rpc, struct task *task)
{
    if (vbl_listed(&task->node))
        return;
    vbl_list_append(&rpc->tasks, &task->node);
    if (!rpc->handling)
        vbl_deadlines_add(&rpc->deadlines, 0);
}

static void hear_request(vbl_rpc *rpc, const struct vbl_event *event)
{
    VBL_EACH (member, struct member, &rpc->members, node) {
        if (member->key == event->user) {
            member->hear_request(member, event);
            return;
        }
    }
    vbl_close(event->conn);
}

void vbl_rpc_handle(vbl_rpc *rpc, struct vbl_event *events, int count)
{
    bool rang = false;
    rpc->handling = true;
    vbl_save_error(&rpc->error);
    /* A callback may fork, and return in the child too. */
    for (int i = 0; i < count && !is_inherited(rpc); i++) {
        struct vbl_event *event = &events[i];
        rpc->next = event + 1;
        rpc->end = events + count;
        if (event->type == VBL_NONE ||
            (event->conn ? vbl_event_owner(rpc->loop, event) : event->user) != rpc)
            continue;
        struct owner *owner = event->user;
        if (event->type == VBL_REQUEST)
            hear_request(rpc, event);
        else if (event->conn && !is_key(event->user))
            owner->hear(owner, event);
        rang |= event->type == VBL_TIMER;
        event->type = VBL_NONE;
    }
    rpc->next = rpc->end = NULL;
    /* After the batch, which may hold the replies. */
    if (rang && !is_inherited(rpc))
        expire(rpc);
    struct task *task;
    while (!is_inherited(rpc) && (task = VBL_POP(struct task, &rpc->tasks, node)))
        task->run(task);
    rpc->handling = false;
    vbl_restore_error(&rpc->error);
}

int vbl_rpc_turn(vbl_rpc *rpc, int timeout_ms)
{
    struct vbl_event events[BATCH];
    int count = vbl_wait(rpc->loop, events, BATCH, timeout_ms);
    if (count < 0)
        return count;
    vbl_rpc_handle(rpc, events, count);
    return count;
}

int vbl_rpc_open(vbl_loop *loop, vbl_rpc **rpc)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    vbl_rpc *made = calloc(1, sizeof *made);
    if (!made)
        return no_memory();
    int code = vbl_deadlines_open(&made->deadlines, loop, made);
    if (code) {
        free(made);
        return code;
    }
    made->loop = loop;
    made->forks = vbl_rpc_forks;
    vbl_list_init(&made->members);
    vbl_list_init(&made->tasks);
    *rpc = made;
    return 0;
}

void vbl_rpc_close(vbl_rpc *rpc)
{
    if (!rpc || is_inherited(rpc))
        return;
    /* A callback may add a member, which VBL_EACH could miss. */
    for (struct vbl_list *node = rpc->members.next; node != &rpc->members; node = node->next) {
        struct member *member = CONTAINER_OF(node, struct member, node);
        member->close(member);
    }
    vbl_rpc_handle(rpc, NULL, 0);
    while (rpc->links && vbl_rpc_turn(rpc, -1) >= 0)
        ;
    for (struct member *member; (member = VBL_POP(struct member, &rpc->members, node));)
        member->destroy(member);
    vbl_timer_close(rpc->deadlines.timer);
    buffer_free(&rpc->outgoing);
    buffer_free(&rpc->incoming);
    free(rpc);
}

int vbl_rpc_open_alone(const char *address, const struct vbl_rpc_options *options, vbl_rpc **rpc)
{
    struct vbl_rpc_options given;
    if (vbl_sized_in(&given, sizeof given, options))
        return -EINVAL;
    struct vbl_loop_options own = VBL_INIT(own, .log = given.log, .log_context = given.log_context,
                                           .log_level = given.log_level);
    own.flags = vbl_rpc_wants_helper(address, given.connection) ? VBL_HELPER : 0;
    vbl_loop *loop;
    int code = vbl_loop_open(&loop, &own);
    if (!code && (code = vbl_rpc_open(loop, rpc)))
        vbl_loop_close(loop);
    return code;
}

void vbl_rpc_close_alone(vbl_rpc *rpc)
{
    vbl_loop *loop = rpc->loop;
    vbl_rpc_close(rpc);
    vbl_loop_close(loop);
}
