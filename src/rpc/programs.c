/* The asynchronous server: a handler for each version of a program. */
#include "rpc/server.h"

struct program {
    rpcprog_t number;
    rpcvers_t version;
    vbl_rpc_handler *handler;
    void *context;
};

/* Sets the range of versions that it passed over. */
static const struct program *find(const vbl_rpc_server *server, rpcprog_t number, rpcvers_t version,
                                  struct accepted_reply *refusal)
{
    *refusal = (struct accepted_reply){.ar_stat = PROG_UNAVAIL, .ar_vers = {UINT32_MAX, 0}};
    const struct program *programs = (struct program *)server->programs.bytes;
    for (size_t i = 0; i < server->programs.size / sizeof *programs; i++) {
        if (programs[i].number != number)
            continue;
        if (programs[i].version == version)
            return &programs[i];
        refusal->ar_stat = PROG_MISMATCH;
        refusal->ar_vers.low = MIN(refusal->ar_vers.low, programs[i].version);
        refusal->ar_vers.high = MAX(refusal->ar_vers.high, programs[i].version);
    }
    return NULL;
}

static bool read_credential(const struct opaque_auth *credential, struct authunix_parms *sys)
{
    XDR xdr;
    xdrmem_create(&xdr, credential->oa_base, credential->oa_length, XDR_DECODE);
    return xdr_authunix_parms(&xdr, sys);
}

static void serve(struct request *request, const struct rpc_msg *call)
{
    struct vbl_rpc_request *public = &request->public;
    const struct opaque_auth *credential = &call->rm_call.cb_cred;
    char machine[MAX_MACHINE_NAME + 1];
    gid_t groups[NGRPS];
    struct authunix_parms sys = {.aup_machname = machine, .aup_gids = groups};
    struct rpc_msg refusal = {0};
    const struct program *program =
        find(request->caller->server, public->program, public->version, &refusal.acpted_rply);
    if (credential->oa_flavor != AUTH_NONE && credential->oa_flavor != AUTH_SYS) {
        vbl_rpc_deny(public, AUTH_REJECTEDCRED);
    } else if (credential->oa_flavor == AUTH_SYS && !read_credential(credential, &sys)) {
        vbl_rpc_deny(public, AUTH_BADCRED);
    } else if (!program) {
        vbl_rpc_answer(request, &refusal, NULL);
    } else {
        public->sys = credential->oa_flavor == AUTH_SYS ? &sys : NULL;
        program->handler(program->context, public);
    }
}

int vbl_rpc_listen(vbl_rpc *rpc, const char *address, const struct vbl_rpc_options *options,
                   vbl_rpc_server **server)
{
    int code = vbl_rpc_server_open(rpc, address, options, server);
    if (!code)
        (*server)->serve = serve;
    return code;
}

int vbl_rpc_register(vbl_rpc_server *server, rpcprog_t program, rpcvers_t version,
                     vbl_rpc_handler *handler, void *context)
{
    if (!handler)
        return vbl_fail(-EINVAL, "a program needs a handler");
    if (find(server, program, version, &(struct accepted_reply){0}))
        return vbl_fail(-EEXIST, "version %u of program %u has a handler already", version,
                        program);
    struct program entry = {program, version, handler, context};
    return vbl_rpc_append(&server->programs, &entry, sizeof entry) ? 0 : no_memory();
}

int vbl_rpc_arguments(struct vbl_rpc_request *request, xdrproc_t decode, void *arguments)
{
    XDR *xdr = ((struct request *)request)->arguments;
    if (!xdr)
        return vbl_fail(-EINVAL, "the arguments are gone: decode them inside the handler");
    if (decode && !decode(xdr, arguments))
        return vbl_fail(-EBADMSG, "the XDR routine cannot decode the arguments");
    return 0;
}

int vbl_rpc_reply(struct vbl_rpc_request *request, xdrproc_t encode, void *results)
{
    struct rpc_msg reply = {.acpted_rply.ar_results = {results, encode}};
    return vbl_rpc_answer((struct request *)request, &reply, NULL);
}
