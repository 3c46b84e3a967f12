#include "rig.h"

#include <stdarg.h>
#include <sys/mman.h>

const char *text(const char *format, ...)
{
    static char buffers[8][512];
    static size_t next;
    char *buffer = buffers[next++ % COUNT(buffers)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(buffer, sizeof buffers[0], format, arguments);
    va_end(arguments);
    return buffer;
}

const char *address_of(const char *ip, int port)
{
    return text("%s%s:%d", target.scheme, ip, port);
}

const char *fresh_address(void)
{
    static int count;
    return target.bit == ON_SHM ? text("shm://test-%d-%d", getpid(), count++) : address_of(host, 0);
}

struct vbl_options for_target(const struct vbl_options *options)
{
    struct vbl_options result = options ? *options : *OPTIONS();
    if (!result.paths)
        result.paths = target.paths;
    /* A handshake that is merely slow must not fail. */
    if (!result.timeout_ms)
        result.timeout_ms = SCALED(15000, 30000);
    if (!result.key_file && suite_key) {
        result.key_file = suite_key;
        result.encrypt = suite_encrypts;
        result.trust_network = !suite_encrypts;
    }
    return result;
}

void listen_at(const char *address, const struct vbl_options *options)
{
    struct vbl_options full = for_target(options);
    start(&server, NULL);
    OK(vbl_listen(server.loop, address, &full, &server.listener));
    snprintf(server.address, sizeof server.address, "%s", listener_info().address);
}

void listen_with(const struct vbl_options *options)
{
    listen_at(fresh_address(), options);
}

void dial_to(const char *address, const struct vbl_options *options)
{
    struct vbl_options full = for_target(options);
    start(&client, NULL);
    OK(vbl_dial(client.loop, address, &full, &client.conn));
}

void dial_with(const struct vbl_options *options)
{
    dial_to(server.address, options);
}

void accept_request(void)
{
    UNTIL(server.first || client.first);
    if (!server.first)
        fail("the client got %s before any request", describe(&client.first->event));
    server.conn = expect(&server, VBL_REQUEST)->conn;
    OK(vbl_accept(server.conn, NULL, 0));
}

void await_path(vbl_conn *conn, enum vbl_path_kind path)
{
    for (int64_t deadline = patience(); info_of(conn).path != path; pump(5)) {
        struct vbl_conn_info info = info_of(conn);
        if (now_ms() > deadline || info.error[0])
            fail("the path is %s, not %s (shm: %s; rdma: %s) %s", vbl_path_name(info.path),
                 vbl_path_name(path), info.why_not_shm, info.why_not_rdma, info.error);
    }
    bool oob = target.bit == ON_OOB || strstr(server.address, "rdma-oob");
    if (path == VBL_RDMA && (target.bit & ON_NAMED_RDMA))
        check_text("the manager", info_of(conn).manager,
                   oob                    ? "oob"
                   : target.bit == ON_XRC ? "xrc"
                                          : "rdma-cm",
                   true);
}

void await_connected(enum vbl_path_kind path)
{
    CHECK(expect(&client, VBL_CONNECTED)->conn == client.conn);
    await_path(client.conn, path);
    if (server.conn) {
        CHECK(expect(&server, VBL_CONNECTED)->conn == server.conn);
        await_path(server.conn, path);
    }
}

void establish(void)
{
    accept_request();
    await_connected(target.path);
}

void connect_with(const struct vbl_options *dialling, const struct vbl_options *listening)
{
    listen_with(listening);
    dial_with(dialling);
    establish();
}

void hang_up(void)
{
    vbl_close(client.conn);
    if (server.conn) {
        expect_closed(&server, 0);
        vbl_close(server.conn);
    }
    expect_closed(&client, 0);
    client.conn = server.conn = NULL;
}

struct vbl_conn_info info_of(const vbl_conn *conn)
{
    struct vbl_conn_info info = VBL_INIT(info);
    OK(vbl_conn_info(conn, &info));
    CHECK(info.local && info.remote && info.device && info.peer_node && info.why_not_shm &&
          info.why_not_rdma && info.stage && info.error);
    return info;
}

static void look_for(void *wanted, const struct vbl_port_info *port)
{
    const char **name = wanted;
    if (!*name || strcmp(port->device, info_of(client.conn).device) != 0)
        return;
    bool has = strcmp(port->driver, *name) == 0;
    for (size_t i = 0; i < port->feature_count; i++)
        has |= port->features[i].amount && strcmp(port->features[i].name, *name) == 0;
    *name = has ? NULL : *name;
}

bool device_has(const char *name)
{
    vbl_survey(look_for, &name);
    return !name;
}

struct vbl_listener_info listener_info(void)
{
    struct vbl_listener_info info = VBL_INIT(info);
    OK(vbl_listener_info(server.listener, &info));
    return info;
}

struct vbl_counters counters_of(const vbl_conn *conn)
{
    struct vbl_counters counters = VBL_INIT(counters);
    OK(vbl_conn_counters(conn, &counters));
    return counters;
}

struct vbl_counters totals_of(const struct end *end)
{
    struct vbl_counters counters = VBL_INIT(counters);
    OK(vbl_loop_counters(end->loop, &counters));
    return counters;
}

uint64_t next_random(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    uint64_t mixed = (*state ^ *state >> 32) * 0xd6e8feb86659fd93U;
    return mixed ^ mixed >> 32;
}

/* Slices of one random pool: cheap to make, and a shifted or repeated piece never matches. */
const char *bytes(size_t seed, size_t size)
{
    static uint64_t *pool, state;
    static size_t words;
    if (!pool)
        pool = mmap(NULL, 66 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pool != MAP_FAILED && size <= 65 * MIB);
    size_t offset = seed * 131 % 65521;
    while (words * 8 < offset + size)
        pool[words++] = next_random(&state);
    return (const char *)pool + offset;
}

void check_bytes(const struct vbl_event *event, size_t seed, size_t size)
{
    const char *got = event->data, *wanted = bytes(seed, size);
    EQUAL(event->size, size);
    if (size == 0 || memcmp(got, wanted, size) == 0)
        return;
    size_t at = 0;
    while (at < size && got[at] == wanted[at])
        at++;
    fail("message %zu differs at byte %zu of %zu", seed, at, size);
}

void send_bytes(struct end *end, size_t seed, size_t size)
{
    int result;
    for (int64_t deadline = patience();
         (result = vbl_send(end->conn, bytes(seed, size), size, 0)) == -EAGAIN;) {
        CHECK(end->handler == ignore_writable);
        pump_before(deadline, "room to send");
    }
    check_ok("vbl_send", result);
}

size_t send_until_full(struct end *end, size_t size)
{
    size_t sent = 0, before;
    do {
        before = sent;
        int result;
        while ((result = vbl_send(end->conn, bytes(sent, size), size, 0)) == 0)
            AT_MOST(++sent * size, 64 * MIB);
        EQUAL(result, -EAGAIN);
        run_for(SCALED(100, 400));
    } while (sent > before);
    return sent;
}

void exchange(size_t size)
{
    SEND(&client, 1, size);
    if (server.conn) {
        RECEIVE(&server, 1, size);
        SEND(&server, 1, size);
    }
    RECEIVE(&client, 1, size);
}

bool echo(struct end *end, struct vbl_event *event)
{
    (void)end;
    if (event->type == VBL_REQUEST)
        vbl_accept(event->conn, NULL, 0); /* it may have gone already */
    else if (event->type == VBL_WRITABLE)
        vbl_unpause(event->conn);
    else if (event->type == VBL_EOF || event->type == VBL_CLOSED)
        vbl_close(event->conn);
    else if (event->type == VBL_MESSAGE &&
             vbl_send(event->conn, event->data, event->size, VBL_MORE) == -EAGAIN)
        OK(vbl_pause(event->conn, event));
    return true;
}

bool ignore_writable(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type == VBL_WRITABLE;
}

struct vbl_event *receive_and_leave(struct end *end)
{
    end->stopped = true;
    UNTIL(vbl_wait(end->loop, end->events, 1, 0) && end->events->type == VBL_MESSAGE);
    return end->events;
}
