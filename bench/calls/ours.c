/* ours call|bare tcp|shm SIZE DEPTH SECONDS prints how many bodies a child process sends back in a
 * second, with DEPTH of them under way. Bare messages go one at a time. */
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <verbline/call.h>

#define BATCH 64
#define TIMEOUT_MS 10000

static struct vbl_options options;
static struct vbl_body body;
static int depth;
static vbl_client *client;
static vbl_loop *loop;
static vbl_conn *conn;

static int must(int result)
{
    if (result < 0)
        errx(1, "%s", vbl_last_error());
    return result;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void send_back(void *context, vbl_request *request)
{
    (void)context;
    vbl_reply(request, 0, request->body);
}

static void serve_calls(int out)
{
    struct vbl_server_options serving =
        VBL_INIT(serving, .handler = send_back, .connection = &options);
    vbl_server *server;
    must(vbl_server_open(&server, "127.0.0.1:0", &serving));
    dprintf(out, "%s", vbl_server_address(server));
    vbl_server_wait(server, -1);
}

static void serve_messages(int out)
{
    struct vbl_listener_info info = VBL_INIT(info, );
    struct vbl_event events[BATCH];
    vbl_listener *listener;
    must(vbl_loop_open(&loop, NULL));
    must(vbl_listen(loop, "127.0.0.1:0", &options, &listener));
    vbl_listener_info(listener, &info);
    dprintf(out, "%s", info.address);
    for (;;) {
        for (int count = must(vbl_wait(loop, events, BATCH, -1)), i = 0; i < count; i++)
            if (events[i].type == VBL_MESSAGE)
                vbl_send(events[i].conn, events[i].data, events[i].size, 0);
            else if (events[i].type == VBL_REQUEST)
                vbl_accept(events[i].conn, NULL, 0);
    }
}

static void check(const void *data, size_t size)
{
    if (size != body.size || ((const char *)data)[size - 1] != 'v')
        errx(1, "a reply is wrong");
}

/* Each of these three returns how many came back. */

static int call_one(void)
{
    struct vbl_outcome outcome;
    must(vbl_client_call(client, body, TIMEOUT_MS, &outcome));
    check(outcome.body.data, outcome.body.size);
    return 1;
}

static int call_many(void)
{
    static int open;
    struct vbl_outcome outcomes[BATCH];
    for (; open < depth; open++)
        must(vbl_client_start(client, body, TIMEOUT_MS, NULL, VBL_MORE, NULL));
    int count = must(vbl_client_wait(client, outcomes, BATCH, -1));
    for (int i = 0; i < count; i++)
        check(outcomes[i].body.data, outcomes[i].status ? 0 : outcomes[i].body.size);
    open -= count;
    return count;
}

static int send_one(void)
{
    struct vbl_event event = {0};
    must(vbl_send(conn, body.data, body.size, 0));
    while (event.type != VBL_MESSAGE)
        if (must(vbl_wait(loop, &event, 1, -1)) && event.type == VBL_CLOSED)
            errx(1, "the connection has ended");
    check(event.data, event.size);
    return 1;
}

static double rate_of(int (*step)(void), double seconds)
{
    double began = now(), took;
    long count = 0;
    do {
        for (int i = 0; i < 32; i++)
            count += step();
    } while ((took = now() - began) < seconds);
    return (double)count / took;
}

int main(int argc, char **argv)
{
    if (argc != 6)
        errx(2, "usage: ours call|bare tcp|shm SIZE DEPTH SECONDS");
    bool bare = !strcmp(argv[1], "bare");
    char address[VBL_ADDRESS_MAX] = "";
    int ready[2];
    void *memory;
    options = (struct vbl_options)VBL_INIT(options, .paths = *argv[2] == 's' ? VBL_SHM : VBL_TCP);
    depth = (int)strtol(argv[4], NULL, 10);
    pid_t server = pipe(ready) ? -1 : fork();
    if (!server) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        (bare ? serve_messages : serve_calls)(ready[1]);
    }
    if (server < 0 || close(ready[1]) || read(ready[0], address, sizeof address - 1) <= 0)
        errx(1, "the server has not started");
    must(vbl_body_alloc(&body, strtoul(argv[3], NULL, 10), 0, &memory));
    memset(memory, 'v', body.size);
    struct vbl_client_options calling = VBL_INIT(calling, .connection = &options);
    must(bare ? vbl_loop_open(&loop, NULL) : vbl_client_open(&client, address, &calling));
    must(bare ? vbl_dial(loop, address, &options, &conn) : 0);

    int (*step)(void) = bare ? send_one : depth > 1 ? call_many : call_one;
    double seconds = strtod(argv[5], NULL);
    rate_of(step, seconds / 5);
    double rate = rate_of(step, seconds);
    struct vbl_conn_info info = VBL_INIT(info, );
    vbl_conn_info(bare ? conn : vbl_client_conn(client), &info);
    if (info.path != options.paths)
        errx(1, "it took another path");
    printf("%f\n", rate);
    kill(server, SIGKILL);
    return waitpid(server, NULL, 0) != server;
}
