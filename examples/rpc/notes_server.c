/* An ordinary rpcgen server. With PLAIN_TIRPC it listens on libtirpc's TCP; only the create call
 * differs.
 *
 *   notes_server ADDRESS        notes_server_tirpc IPV4_ADDRESS */
#include <stdio.h>
#include <stdlib.h>

#include "notes.h"

#ifdef PLAIN_TIRPC
#include <arpa/inet.h>

static SVCXPRT *create(const char *host)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(host)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    SVCXPRT *transport = NULL;
    if (bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, SOMAXCONN) == 0)
        transport = svctcp_create(fd, 0, 0);
    if (transport)
        fprintf(stderr, "listening on tcp://%s:%u\n", host, transport->xp_port);
    else
        perror(host);
    return transport;
}
#else
#include <verbline/rpc.h>

static SVCXPRT *create(const char *address)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    SVCXPRT *transport = vbl_svc_create(address, NULL);
    if (transport && vbl_svc_info(transport, &info) == 0)
        fprintf(stderr, "listening on %s\n", info.address);
    else
        fprintf(stderr, "%s\n", vbl_last_error());
    return transport;
}
#endif

void notes_1(struct svc_req *request, SVCXPRT *transport);

static note kept;

receipt *put_note_1_svc(note *argp, struct svc_req *rqstp)
{
    static receipt result;
    if (rqstp->rq_cred.oa_flavor != AUTH_SYS) {
        svcerr_weakauth(rqstp->rq_xprt);
        return NULL;
    }
    /* The dispatcher frees the arguments, and so the old note. */
    note old = kept;
    kept = *argp;
    *argp = old;
    kept.author = ((struct authunix_parms *)rqstp->rq_clntcred)->aup_uid;

    result = (receipt){.size = kept.text.text_len};
    for (u_int i = 0; i < kept.text.text_len; i++)
        result.checksum = result.checksum * 1000003 + (unsigned char)kept.text.text_val[i];
    return &result;
}

note *get_note_1_svc(void *argp, struct svc_req *rqstp)
{
    static note blank = {.title = ""};
    (void)argp, (void)rqstp;
    return kept.title ? &kept : &blank;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s ADDRESS\n", argv[0]);
        return 2;
    }
    SVCXPRT *transport = create(argv[1]);
    if (!transport || !svc_reg(transport, NOTES, NOTES_1, notes_1, NULL))
        return 1;
    svc_run();
    return 1;
}
