/* The asynchronous client and server, and a raw peer, on one loop. */
#include "rig.h"

struct rig rig;
struct raw raw;

static void keep_line(void *context, enum vbl_log_level level, const char *line)
{
    EQUAL(level, VBL_LOG_WARNING);
    (void)context;
    snprintf(rig.log, sizeof rig.log, "%s", line);
}

static int answer(struct vbl_rpc_request *request, blob *arguments)
{
    blob results = answer_to(arguments);
    int code = vbl_rpc_reply(request, (xdrproc_t)xdr_blob, &results);
    free_blob(&results);
    free_blob(arguments);
    return code;
}

static void serve(void *user, struct vbl_rpc_request *request)
{
    CHECK(user == &rig);
    blob arguments = {0};
    rig.served++;
    if (request->procedure == NULLPROC) {
        OK(vbl_rpc_reply(request, NULL, NULL));
    } else if (request->procedure == LOOK) {
        u_int uid = request->sys ? request->sys->aup_uid : 0;
        if (request->sys)
            OK(vbl_rpc_reply(request, (xdrproc_t)xdr_u_int, &uid));
        else
            vbl_rpc_deny(request, AUTH_TOOWEAK);
    } else if (request->procedure > TALLY) {
        vbl_rpc_refuse(request, PROC_UNAVAIL);
    } else if (vbl_rpc_arguments(request, (xdrproc_t)xdr_blob, &arguments) < 0) {
        free_blob(&arguments);
        vbl_rpc_refuse(request, GARBAGE_ARGS);
    } else if (request->procedure == TALLY) {
        free_blob(&arguments);
        vbl_rpc_drop(request);
    } else if (rig.holds) {
        CHECK(rig.held_count < MOST_HELD);
        rig.held[rig.held_count++] = (struct held){request, arguments};
    } else {
        answer(request, &arguments);
    }
}

int release(size_t index)
{
    return answer(rig.held[index].request, &rig.held[index].arguments);
}

void open_rig(void)
{
    if (rig.loop)
        return;
    OK(vbl_loop_open(&rig.loop, NULL));
    OK(vbl_rpc_open(rig.loop, &rig.rpc));
}

void close_rig(void)
{
    if (raw.conn && !raw.closed)
        vbl_abort(raw.conn);
    vbl_rpc_close(rig.rpc);
    if (rig.loop)
        vbl_loop_close(rig.loop);
    rig.rpc = NULL;
    rig.loop = NULL;
}

void open_server(void)
{
    open_rig();
    struct vbl_rpc_options given = options;
    given.log = keep_line;
    OK(vbl_rpc_listen(rig.rpc, listen_address(), &given, &rig.server));
    OK(vbl_rpc_register(rig.server, PROBE, PROBE_2, serve, &rig));
}

void open_client(const char *address)
{
    open_rig();
    OK(vbl_rpc_dial(rig.rpc, address, PROBE, PROBE_2, &options, &rig.client));
}

void open_pair(void)
{
    open_server();
    open_client(server_info().address);
    struct flight first = {.arguments = make_blob(1, 0, 0)};
    launch(&first, SWAP_MARKED, 0);
    land(&first);
    struct vbl_conn_info about = VBL_INIT(about);
    UNTIL(!vbl_conn_info(client_info().conn, &about) && about.path == target.path);
    rig.served = rig.finished = 0;
}

static int turn_once(int timeout_ms)
{
    struct vbl_event events[32];
    int count = vbl_wait(rig.loop, events, COUNT(events), timeout_ms);
    OK(count);
    vbl_rpc_handle(rig.rpc, events, count);
    for (int i = 0; i < count; i++) {
        if (events[i].type == VBL_NONE)
            continue;
        if (!rig.other)
            fail("an event of type %d was left over", events[i].type);
        rig.other(&events[i]);
    }
    return count;
}

void turn(int timeout_ms)
{
    turn_once(timeout_ms);
}

void settle(void)
{
    while (turn_once(SCALED(30, 100)))
        ;
}

static void done(void *user, const struct rpc_err *outcome)
{
    struct flight *flight = user;
    EQUAL(flight->order, 0);
    flight->outcome = *outcome;
    flight->order = ++rig.finished;
}

void launch(struct flight *flight, rpcproc_t procedure, int timeout_ms)
{
    struct vbl_rpc_call call = VBL_INIT(
        call, .procedure = procedure, .encode = (xdrproc_t)xdr_blob,
        .arguments = &flight->arguments, .decode = (xdrproc_t)xdr_blob, .results = &flight->results,
        .timeout_ms = timeout_ms ? timeout_ms : VBL_OFF, .done = done, .context = flight);
    OK(vbl_rpc_start(rig.client, &call));
}

void land(struct flight *flight)
{
    UNTIL(flight->order);
    if (flight->outcome.re_status != RPC_SUCCESS)
        fail("%s: %s; %s", clnt_sperrno(flight->outcome.re_status), vbl_last_error(), rig.log);
    check_answer(&flight->results, flight->arguments.seed, flight->arguments.count);
    free_blob(&flight->arguments);
}

void ended_with(struct flight *flight, enum clnt_stat status)
{
    UNTIL(flight->order);
    EQUAL(flight->outcome.re_status, status);
    free_blob(&flight->arguments);
}

struct vbl_rpc_info client_info(void)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    OK(vbl_rpc_client_info(rig.client, &info));
    return info;
}

struct vbl_rpc_info server_info(void)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    OK(vbl_rpc_server_info(rig.server, &info));
    return info;
}

void cut(void)
{
    for (int fd = 3; fd < 256; fd++) {
        struct sockaddr_in6 peer = {0};
        if (!getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}) &&
            peer.sin6_family != AF_UNIX)
            (void)connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    }
}

/* ---- The raw peer ---- */

static struct vbl_part raw_greeting;

static void hear_raw(const struct vbl_event *event)
{
    CHECK(event->user == &raw);
    if (event->type == VBL_REQUEST) {
        raw = (struct raw){.conn = event->conn};
        OK(vbl_accept(event->conn, raw_greeting.data, raw_greeting.size));
    }
    if (event->conn != raw.conn)
        return;
    raw.up |= event->type == VBL_CONNECTED;
    raw.closed |= event->type == VBL_CLOSED || event->type == VBL_EOF;
    raw.transfers += event->type == VBL_DONE;
    if (event->type != VBL_MESSAGE && event->type != VBL_CONNECTED && event->type != VBL_REQUEST)
        return;
    if (!event->size)
        return;
    size_t at = target.bits & ON_CHUNKS ? 0 : raw.size;
    size_t size = event->size < sizeof raw.bytes - at ? event->size : sizeof raw.bytes - at;
    memcpy(raw.bytes + at, event->data, size);
    raw.size = at + size;
    raw.total += event->size;
    raw.messages += event->type == VBL_MESSAGE;
}

static struct vbl_options raw_options(void)
{
    open_rig();
    rig.other = hear_raw;
    return (struct vbl_options){.size = sizeof(struct vbl_options),
                                .user = &raw,
                                .timeout_ms = connection.timeout_ms,
                                .max_message = sizeof raw.bytes,
                                .rdma_recv_size = sizeof raw.bytes};
}

void raw_dial(const void *greeting, size_t size)
{
    struct vbl_options given = raw_options();
    given.data = greeting;
    given.data_size = size;
    char address[VBL_ADDRESS_MAX];
    snprintf(address, sizeof address, "%s+raw%s", target.name, strchr(server_info().address, ':'));
    raw = (struct raw){0};
    OK(vbl_dial(rig.loop, address, &given, &raw.conn));
    UNTIL(raw.up || raw.closed);
}

const char *raw_listen(const void *greeting, size_t size)
{
    static char address[VBL_ADDRESS_MAX];
    struct vbl_options given = raw_options();
    struct vbl_listener_info info = VBL_INIT(info);
    vbl_listener *listener;
    raw_greeting = (struct vbl_part){greeting, size, 0};
    snprintf(address, sizeof address, "%s+raw://%s:0", target.name, host);
    OK(vbl_listen(rig.loop, address, &given, &listener));
    vbl_listener_info(listener, &info);
    snprintf(address, sizeof address, "%s%s:%d", target.scheme, host,
             info.rdma_port ? info.rdma_port : info.port);
    return address;
}

uint32_t raw_word(size_t index)
{
    uint32_t word;
    AT_MOST(4 * index + 4, raw.size);
    memcpy(&word, raw.bytes + 4 * index, sizeof word);
    return ntohl(word);
}

void put_bytes(struct words *to, const void *bytes, size_t size)
{
    AT_MOST(to->size + size, sizeof to->bytes);
    memcpy(to->bytes + to->size, bytes, size);
    to->size += size;
}

void put_words(struct words *to, const uint32_t *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        put_bytes(to, &(uint32_t){htonl(words[i])}, 4);
}

void put_call_head(struct words *to, uint32_t xid, rpcproc_t procedure)
{
    PUT(to, xid, CALL, 2, PROBE, PROBE_2, procedure, AUTH_NONE, 0, AUTH_NONE, 0);
}

void put_blob(struct words *to, blob *given)
{
    PUT(to, given->seed, given->count, given->data.data_len);
    put_bytes(to, given->data.data_val, given->data.data_len);
    put_bytes(to, "\0\0\0", -given->data.data_len % 4);
    PUT(to, given->tail);
    free_blob(given);
}

void raw_send(const struct words *words)
{
    OK(vbl_send(raw.conn, words->bytes, words->size, 0));
}
