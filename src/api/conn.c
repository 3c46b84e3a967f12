/* The public calls that start and close a connection. conn/send.c and conn/rx.c have those for
 * messages, and listen/accepted.c has the answers to a request. */
#include "dial/dialler.h"
#include "framing/framing.h"
#include "listen/listener.h"

int vbl_dial(vbl_loop *loop, const char *address, const struct vbl_options *options,
             vbl_conn **conn)
{
    VBL_ENTER(loop);
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    struct vbl_span data;
    int code = vbl_read_arguments(address, options, &parsed, &settings, &data);
    /* The file may have another key by the time that the connection has to resume. */
    vbl_keyring *own = NULL;
    if (!code && settings.key.size && !settings.keyring &&
        !(code = vbl_keyring_of(options->key_file, &settings.key, &own)))
        settings.keyring = own;
    if (!code && !(code = vbl_dialler_start(loop, &parsed, &settings,
                                            vbl_framing_of(parsed.framing), data, conn)))
        vbl_conn_log(*conn, VBL_LOG_DEBUG, "dialling %s", address);
    vbl_keyring_close(own);
    return code;
}

int vbl_listen(vbl_loop *loop, const char *address, const struct vbl_options *options,
               vbl_listener **listener)
{
    VBL_ENTER(loop);
    struct vbl_address parsed;
    VBL_WIPED struct vbl_settings settings;
    int code = vbl_read_arguments(address, options, &parsed, &settings, NULL);
    if (code)
        return code;
    if (settings.keyring)
        vbl_keyring_refresh(settings.keyring, &(struct vbl_error){0});
    vbl_listener *made = vbl_listener_new(loop, &settings, vbl_framing_of(parsed.framing));
    code = made ? vbl_listener_open(made, &parsed) : VBL_NO_MEMORY();
    if (code)
        vbl_listener_close(made);
    else
        *listener = made;
    return code;
}

void vbl_close(vbl_conn *conn)
{
    if (!conn)
        return;
    VBL_ENTER(conn->loop);
    if (conn->status.state == VBL_CONN_REQUESTED)
        vbl_reject(conn, NULL, 0);
    else if (!conn->status.disowned)
        vbl_close_start(conn);
}
