/* listen --echo */
#include "echo.h"

#include <errno.h>

#include "commands.h"
#include "report.h"

static void send_back(const struct session *session, struct vbl_event *event)
{
    int more = session->next < session->count ? VBL_MORE : 0;
    int error = vbl_send(event->conn, event->data, event->size, more);
    if (error == -EAGAIN)
        error = vbl_pause(event->conn, event);
    if (error < 0 && error != -EPIPE) {
        fail("%s", vbl_last_error());
        vbl_abort(event->conn);
    }
}

void echo(const struct session *session, struct vbl_event *event)
{
    switch (event->type) {
    case VBL_MESSAGE:
        send_back(session, event);
        break;
    case VBL_WRITABLE:
        vbl_unpause(event->conn);
        break;
    case VBL_EOF:
        vbl_shutdown(event->conn);
        break;
    case VBL_CLOSED:
        vbl_close(event->conn);
        break;
    default:
        break;
    }
}

int run_echo(struct session *session)
{
    int status = session_listen(session);
    if (status != STATUS_OK)
        return status;
    struct vbl_event *event;
    while ((event = session_next(session, -1))) {
        if (event->type == VBL_REQUEST)
            vbl_accept(event->conn, NULL, 0);
        else if (is_news_of_path(event))
            session_say_path(session, event);
        else
            echo(session, event);
    }
    return session->broken ? STATUS_FAILED : STATUS_OK;
}
