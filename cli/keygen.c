#include "commands.h"
#include "report.h"

int run_keygen(struct session *session)
{
    return vbl_keygen(session->args->address) < 0 ? fail("%s", vbl_last_error()) : STATUS_OK;
}
