/* vbl_server_run: what systemd and an operator's signals ask of a server. */
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>

#include "base/fork.h"
#include "call/server.h"

static const int signals[] = {SIGTERM, SIGINT, SIGHUP};

/* The handler touches nothing that could be freed, so the descriptor stays open. */
static struct {
    vbl_server *_Atomic server;
    struct sigaction before[VBL_COUNT(signals)];
    atomic_bool must_drain, must_reload;
    int fd;
} caught = {.fd = -1};

static void on_signal(int number)
{
    int saved = errno;
    *(number == SIGHUP ? &caught.must_reload : &caught.must_drain) = true;
    eventfd_write(caught.fd, 1);
    errno = saved;
}

static void give_signals_back(void)
{
    for (size_t i = 0; i < VBL_COUNT(signals); i++)
        sigaction(signals[i], &caught.before[i], NULL);
    caught.server = NULL;
}

static void reset_in_child(void)
{
    if (caught.server)
        give_signals_back();
    caught.fd = -1; /* It is the parent's too, and the child may have closed it. */
}

VBL_GLOBAL(forks, reset_in_child);

static int take_signals(vbl_server *server)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    if (!atomic_compare_exchange_strong(&caught.server, &(vbl_server *){NULL}, server))
        return VBL_FAIL(-EBUSY, "another server of this process has the signals");
    if (caught.fd < 0 && (caught.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) {
        caught.server = NULL;
        return vbl_error_errno(vbl_thread_error(), "catch signals");
    }
    caught.must_drain = caught.must_reload = false;
    for (size_t i = 0; i < VBL_COUNT(signals); i++)
        sigaction(signals[i], &action, &caught.before[i]);
    server->on_close = give_signals_back;
    vbl_notify("READY=1");
    return 0;
}

int vbl_server_run(vbl_server *server)
{
    vbl_keyring *keyring = server->settings.connection.keyring;
    int code = caught.server == server ? 0 : take_signals(server);
    while (!code) {
        struct pollfd fds[] = {{server->drained_fd, POLLIN, 0}, {caught.fd, POLLIN, 0}};
        if (poll(fds, 2, -1) > 0 && fds[0].revents)
            break;
        eventfd_read(caught.fd, &(eventfd_t){0});
        if (atomic_exchange(&caught.must_drain, false)) {
            vbl_notify("STOPPING=1");
            vbl_server_drain(server);
        }
        if (atomic_exchange(&caught.must_reload, false) && keyring && vbl_keyring_reload(keyring))
            return 1;
    }
    return code;
}
