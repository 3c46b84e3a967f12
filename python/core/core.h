/* verbline._core: the part of the Python package that owns the library's handles, and the buffers
 * that it uses. Whatever Python does with these objects, no memory is freed too early.
 *
 * The GIL guards every field. A loop belongs to one thread at a time, between loop_enter and
 * loop_leave. No Python code may run there, because a finalizer could want the same loop. So in
 * between, no reference is dropped, no exception is raised, and nothing that the collector tracks
 * is made. */
#pragma once

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/call.h>

#include "common/list.h"

#define BATCH 64               /* events for each wait */
#define QUEUE_SIZE (4 * BATCH) /* Half is enough, but for messages that are put back. */
#define LONG_BYTES (1 << 16)   /* From here on, a copy is made without the GIL, and only once. */

extern PyTypeObject *loop_type, *conn_type, *listener_type, *operation_type, *region_type;
extern PyType_Spec loop_spec, conn_spec, listener_spec, operation_spec, region_spec;
extern PyTypeObject *keyring_type, *client_type, *server_type, *request_type;
extern PyType_Spec keyring_spec, client_spec, server_spec, request_spec;
extern unsigned long exiting_thread; /* It is closing what the program has left open. */
extern unsigned forks;               /* An object with another count is the parent's. */

#define TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)
#define METHOD(name, function, flags)                                                              \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))(function), flags, NULL                                 \
    }
#define GETTER(name, function)                                                                     \
    {                                                                                              \
        name, (getter)(void (*)(void))(function), NULL, NULL, NULL                                 \
    }

struct loop {
    PyObject base;
    vbl_loop *loop; /* It is NULL once it is closed. */
    struct vbl_loop_options options;
    unsigned forks;
    bool is_polled; /* asyncio drives it, so no call waits. */
    bool is_draining, takes_loans;
    vbl_timer *timer;
    bool timer_runs;

    bool is_busy;
    unsigned wanted, sleepers; /* These threads wait to enter, and for `turn` to change. */
    uint32_t turn;

    struct vbl_list conns, listeners;
    struct vbl_list spent; /* Their references are dropped by loop_leave. */
    struct item *news;     /* These have changed since the last poll. */
    struct vbl_event events[BATCH];
};

/* Something that can be waited for. While `node` is in a list, that has a reference. */
struct item {
    PyObject base;
    struct loop *loop;
    struct vbl_list node;
    struct item *next_news;
    bool is_news;
};

/* The library's use of some memory: a borrowed send, a long receive, a transfer or a grant. */
struct operation {
    struct item item;
    struct conn *conn; /* It is NULL once the library has let go. */
    Py_buffer view;
    PyObject *holds;
    bool is_done, is_landing, is_revoking;
    int status;
    const void *memory;
    size_t size;
    uint64_t handle;
};

struct conn {
    struct item item;
    vbl_conn *conn; /* It is NULL before its first event on a new loop, and once it is freed. */
    struct listener *listener;
    enum { IN_USE, CLOSING, ABORTING } fate;
    bool is_connected, is_paused, has_eof, has_ended, has_lost_bytes, grants_have_ended;
    int status;
    char error[512];
    enum vbl_path_kind path;
    PyObject *data;
    unsigned long refused_writes;
    unsigned long changes; /* A refused call is worth repeating once this has moved on. */
    struct vbl_list operations, revoking;

    /* Messages are taken in this order. */
    struct operation *landing;
    PyObject *queue[QUEUE_SIZE];
    unsigned first, count;
    size_t queued_bytes;
    size_t announced; /* A long message of this size waits for a buffer. */
};

struct listener {
    struct item item;
    vbl_listener *listener;
    PyObject *address, *queue;
    Py_ssize_t backlog, connecting;
    int port;
    size_t users; /* These are itself while it is open, and its connections. */
};

struct region {
    PyObject base;
    vbl_region *region;
    struct region *whole; /* This is the shared region that it is a part of, or NULL. */
    Py_buffer view;       /* A shared region has none. */
    uint8_t *memory;
    size_t size;
    struct vbl_list node;
    unsigned forks;
};

struct keyring {
    PyObject base;
    vbl_keyring *keyring;
};

/* ---- objects.c ---- */

/* Raises the OSError for a negative errno, and returns NULL. */
PyObject *fail(int code, const char *sentence);
/* Returns None, or fails with the library's last error. */
PyObject *outcome(int code);
PyObject *text(const char *string);
/* These two return NULL without memory, and raise nothing. */
void *object_new(PyTypeObject *type);
void *item_new(PyTypeObject *type, struct loop *loop);
void object_free(void *object);
void item_free(struct item *item);
/* Notes it for the next poll, which loop_leave or loop_wake brings about. */
void item_changed(struct item *item);
/* Puts it in a list, and takes it out. */
void item_keep(struct item *item, struct vbl_list *list);
void item_spend(struct item *item);

/* ---- options.c: strings stay the dict's ---- */

bool read_options(PyObject *dict, struct vbl_options *options);
bool read_loop_options(PyObject *dict, struct vbl_loop_options *options);

/* ---- turns.c ---- */

/* Returns false, with an exception, in a forked child. It may release the GIL. */
bool loop_enter(struct loop *loop);
/* It may run any Python code, but only if something has been spent. */
void loop_leave(struct loop *loop);
/* Waits for another thread to leave, for at most so long if that is not negative. */
void loop_follow(struct loop *loop, int timeout_ms);
void loop_wake(const struct loop *loop);
bool loop_is_ours(const struct loop *loop);

/* ---- operation.c ---- */

/* Returns a new one that is not in use yet, or NULL with an exception. `buffer` may be NULL. */
struct operation *operation_new(struct conn *conn, PyObject *buffer, int flags);
void operation_start(struct operation *operation, struct conn *conn);
/* Cancels or revokes it. It returns false as loop_enter does. */
bool operation_stop(struct operation *operation);
void operation_finish(struct operation *operation, int status);

/* ---- events.c ---- */

/* Handles one wait's events. Returns how many there were. */
int loop_run(struct loop *loop, int timeout_ms);
/* The library has no more use for it, or for its buffers. */
void conn_forget(struct conn *conn);
void conn_apply_fate(struct conn *conn);
void conn_give_up(struct conn *conn, int status, const char *sentence);

/* ---- wait.c ---- */

/* An attempt returns a result, NULL, or NOT_YET. It must not release the GIL after deciding so. */
#define NOT_YET Py_NewRef(Py_NotImplemented)
typedef PyObject *attempt_fn(void *context);
/* Repeats it until `timeout`, which is in seconds or None. */
PyObject *await(struct loop *loop, PyObject *timeout, attempt_fn *attempt, void *context);
/* Waits for an operation that has been stopped, which no signal cuts short. */
void await_stop(const struct operation *operation);

/* ---- The types' methods ---- */

/* Returns a negative errno, and raises nothing. */
int loop_open(const struct vbl_loop_options *options, struct loop **made);
PyObject *loop_new(PyObject *module, PyObject *args);
PyObject *loop_dial(struct loop *loop, PyObject *args);
PyObject *loop_listen(struct loop *loop, PyObject *args);
PyObject *loop_close(struct loop *loop, PyObject *unused);

struct conn *conn_new(struct loop *loop, const void *data, size_t size);
/* Raises why it cannot be used. */
PyObject *conn_fail(struct conn *conn);
/* Enters its loop if it has a handle. Otherwise it returns false, with what an attempt returns. */
bool conn_enter(struct conn *conn, PyObject **result);
PyObject *conn_info(struct conn *conn, PyObject *unused);
PyObject *conn_counters(struct conn *conn, PyObject *unused);
PyObject *conn_send(struct conn *conn, PyObject *const *args, Py_ssize_t count);
PyObject *conn_receive(struct conn *conn, PyObject *const *args, Py_ssize_t count);
PyObject *conn_await_landing(struct conn *conn, PyObject *args);
PyObject *conn_take_back(struct conn *conn, PyObject *buffer);
PyObject *conn_grant(struct conn *conn, PyObject *args);
PyObject *conn_transfer(struct conn *conn, PyObject *args);

void listener_on_request(struct loop *loop, const struct vbl_event *event);
void listener_on_outcome(struct conn *conn);
/* With no loop entered. After its last user, it closes a loop that was the listener's alone. */
void listener_let_go(struct listener *listener);

PyObject *region_register(PyObject *module, PyObject *buffer);
PyObject *region_allocate(PyObject *module, PyObject *size);

PyObject *keyring_open(PyObject *module, PyObject *args);
PyObject *client_open(PyObject *module, PyObject *args);
PyObject *server_open(PyObject *module, PyObject *args);
