#ifndef CLI_ECHO_H
#define CLI_ECHO_H

#include "session.h"

/* Does what an echo server does with any event but VBL_REQUEST. */
void echo(const struct session *session, struct vbl_event *event);

#endif
