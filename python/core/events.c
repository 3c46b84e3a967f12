/* Turns the library's events into the state of the objects. */
#include "core.h"

#define QUEUE_BYTES (1 << 20) /* Delivery pauses past this, or past a batch of messages. */

static void note_state(struct conn *conn)
{
    struct vbl_conn_info info = VBL_INIT(info, );
    vbl_conn_info(conn->conn, &info);
    conn->path = info.path;
    if (!*conn->error)
        snprintf(conn->error, sizeof conn->error, "%s", info.error);
}

static void finish_operations(struct conn *conn)
{
    VBL_EACH (operation, struct operation, &conn->operations, item.node)
        operation_finish(operation, operation->handle ? 0 : conn->status ? conn->status : -EPIPE);
    VBL_EACH (operation, struct operation, &conn->revoking, item.node)
        operation_finish(operation, 0);
}

void conn_forget(struct conn *conn)
{
    conn->conn = NULL;
    conn->changes++;
    conn->has_ended = true;
    conn->announced = 0;
    finish_operations(conn);
    item_spend(&conn->item);
}

void conn_apply_fate(struct conn *conn)
{
    if (!conn->conn || !conn->fate)
        return;
    (conn->fate == CLOSING ? vbl_close : vbl_abort)(conn->conn);
    if (conn->has_ended)
        conn_forget(conn);
}

void conn_give_up(struct conn *conn, int status, const char *sentence)
{
    conn->status = status;
    snprintf(conn->error, sizeof conn->error, "%s", sentence);
    conn->fate = ABORTING;
    conn_apply_fate(conn);
}

static void on_connected(struct conn *conn, const struct vbl_event *event)
{
    conn->is_connected = true;
    note_state(conn);
    if (!conn->data && !(conn->data = PyBytes_FromStringAndSize(event->data, (long)event->size)))
        PyErr_Clear();
    listener_on_outcome(conn);
    conn_apply_fate(conn);
}

static void on_message(struct conn *conn, const struct vbl_event *event)
{
    if (conn->landing && !conn->landing->is_done) {
        operation_finish(conn->landing, 0);
        return;
    }
    if (conn->fate)
        return;
    PyObject *message = PyBytes_FromStringAndSize(event->data, (Py_ssize_t)event->size);
    if (!message) {
        PyErr_Clear();
        conn_give_up(conn, -ENOMEM, "out of memory for an incoming message");
        return;
    }
    conn->queue[(conn->first + conn->count++) % QUEUE_SIZE] = message;
    conn->queued_bytes += event->size;
    if (conn->count > BATCH || conn->queued_bytes > QUEUE_BYTES)
        conn->is_paused = !vbl_pause(conn->conn, NULL);
}

/* The event names the memory and not the grant. So those with the same memory end together. */
static void on_revoked(struct conn *conn, const struct vbl_event *event)
{
    unsigned waiting = 0;
    VBL_EACH (grant, struct operation, &conn->revoking, item.node)
        if (grant->memory == event->data && grant->size == event->size && grant->is_revoking &&
            !waiting++)
            grant->is_revoking = false;
    conn->grants_have_ended |= !waiting;
    VBL_EACH (grant, struct operation, &conn->revoking, item.node)
        if (waiting == 1 && grant->memory == event->data && grant->size == event->size)
            operation_finish(grant, event->status);
}

static void on_closed(struct conn *conn, const struct vbl_event *event)
{
    note_state(conn);
    conn->status = conn->status ? conn->status : event->status;
    conn->has_lost_bytes = event->status && vbl_queued(conn->conn);
    conn->has_ended = true;
    conn->announced = 0;
    finish_operations(conn);
    if (!conn->is_connected)
        listener_on_outcome(conn);
    conn_apply_fate(conn);
}

static void handle(struct conn *conn, const struct vbl_event *event)
{
    conn->conn = event->conn;
    conn->changes++;
    item_changed(&conn->item);
    switch (event->type) {
    case VBL_CONNECTED:
        on_connected(conn, event);
        break;
    case VBL_MESSAGE:
        on_message(conn, event);
        break;
    case VBL_LARGE:
        conn->announced = event->size;
        conn->is_paused = !vbl_pause(conn->conn, NULL);
        break;
    case VBL_EOF:
        conn->has_eof = true;
        break;
    case VBL_SENT:
    case VBL_DONE:
        if (event->status)
            note_state(conn);
        operation_finish((struct operation *)event->data, event->status);
        break;
    case VBL_REVOKED:
        on_revoked(conn, event);
        break;
    case VBL_REFUSED:
        conn->refused_writes++;
        break;
    case VBL_CLOSED:
        on_closed(conn, event);
        break;
    default:
        break;
    }
}

static int run_once(struct loop *loop, int timeout_ms, bool *had_message)
{
    PyThreadState *state = PyEval_SaveThread();
    int count = vbl_wait(loop->loop, loop->events, BATCH, timeout_ms);
    PyEval_RestoreThread(state);
    for (const struct vbl_event *event = loop->events; event - loop->events < count; event++) {
        *had_message |= event->type == VBL_MESSAGE;
        if (event->type == VBL_REQUEST)
            listener_on_request(loop, event);
        else if (event->type == VBL_TIMER)
            loop->timer_runs = false;
        else if (event->conn && event->user)
            handle(event->user, event);
    }
    return count < 0 ? 0 : count;
}

int loop_run(struct loop *loop, int timeout_ms)
{
    int count = 0;
    /* A lent message goes back at the next wait, which the program may not make for long. */
    for (bool again = loop->loop; again; timeout_ms = 0) {
        bool had_message = false;
        count += run_once(loop, timeout_ms, &had_message);
        again = had_message && loop->takes_loans;
    }
    return count;
}
