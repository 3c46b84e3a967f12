/* The relay carries the lanes of a host's programs to other hosts. It is a process of its own, so
 * that no program gets a thread, OpenSSL or a pinned page, and so that what a program has written
 * outlives it. libverbline-run starts it, and its settings are that program's variables.
 *
 * Only a program's start starts a relay, which ends two seconds after the last program. A program
 * uses it only if it runs as root, as the program's first user, or as the key file's owner. If RDMA
 * does not reach the other host to begin with, the connection is not promoted. */
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "run/relay/server.h"

/* TCP gives up after about as long. */
#define RESUME_MS (15 * 60 * 1000)

static const char *text_of(const char *name)
{
    const char *text = getenv(name);
    return text ? text : "";
}

static int read_keys(vbl_keyring **keyring)
{
    int code = vbl_keyring_open(keyring, text_of("VERBLINE_RUN_KEY_FILE"));
    for (int number = 2; number <= VBL_KEYS_MAX && !code; number++) {
        char variable[40];
        vbl_print(variable, sizeof variable, "VERBLINE_RUN_KEY_FILE_%d", number);
        code = *text_of(variable) ? vbl_keyring_add(*keyring, text_of(variable)) : 0;
    }
    return code;
}

static struct server *signalled;

static void on_hang_up(int number)
{
    (void)number;
    /* NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): vbl_wake is made for handlers */
    vbl_wake(signalled->loop);
}

static void open_server(struct server *server)
{
    struct vbl_error error;
    const char *port = text_of("VERBLINE_RUN_PORT");
    *server = (struct server){
        .port = *port ? (int)strtol(port, NULL, 10) : RELAY_PORT,
        .options = VBL_INIT(server->options, .paths = VBL_RDMA | VBL_TCP, .rails = 1,
                            .max_message = 128 * VBL_KIB, .resume_ms = RESUME_MS,
                            .linger_ms = RESUME_MS, .networks = text_of("VERBLINE_RUN_NETWORKS"),
                            .trust_network = !strcmp(text_of("VERBLINE_RUN_TRUST_NETWORK"), "1"))};
    struct vbl_list *lists[] = {&server->bridges, &server->awake, &server->over, &server->programs};
    for (size_t i = 0; i < VBL_COUNT(lists); i++)
        vbl_list_init(lists[i]);
    if (vbl_networks_parse(server->options.networks, &server->networks, &error))
        errx(1, "%s", error.text);

    struct letter_address name = relay_address(server->port);
    server->box = letter_box(&name);
    if (server->box == -EADDRINUSE)
        _Exit(0); /* Another program has just started one. */
    if (server->box < 0 || setsockopt(server->box, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)))
        err(1, "cannot open a Unix socket");

    char address[16];
    vbl_listener *listener;
    vbl_print(address, sizeof address, ":%d", server->port);
    if (read_keys(&server->options.keyring) || vbl_loop_open(&server->loop, NULL) ||
        vbl_listen(server->loop, address, &server->options, &listener))
        errx(1, "%s; connections to other hosts stay on TCP", vbl_last_error());
}

/* Keeps nothing of the program's that would hold a pipe open or pass on a signal. Returns the
 * descriptor whose close lets the program go on. */
static int detach(void)
{
    closefrom(STDERR_FILENO + 1);
    /* Otherwise a socket of ours could take the number of a closed one. */
    for (int fd; (fd = open("/dev/null", O_RDWR)) >= 0 && (fd <= STDERR_FILENO || close(fd));)
        ;
    int ready[2];
    pid_t pid = pipe(ready) ? -1 : fork();
    if (pid < 0)
        err(1, "cannot start");
    close(ready[pid != 0]);
    if (pid)
        _Exit(read(ready[0], &(char){0}, 1) != 0);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    return ready[1];
}

int main(void)
{
    int ready = detach();
    signal(SIGPIPE, SIG_IGN);
    struct server server;
    open_server(&server);
    signalled = &server;
    signal(SIGHUP, on_hang_up);
    int null = open("/dev/null", O_RDWR);
    for (int fd = 0; fd <= (*text_of("VERBLINE_LOG") ? STDOUT_FILENO : STDERR_FILENO); fd++)
        dup2(null, fd);
    close(null);
    (void)!chdir("/");
    close(ready);
    int code = server_run(&server);
    signal(SIGHUP, SIG_IGN);
    close(server.box);
    vbl_loop_close(server.loop);
    vbl_keyring_close(server.options.keyring);
    return code != 0;
}
