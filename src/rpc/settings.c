#include "rpc/settings.h"

#include <stdio.h>

#define SPACE " \t\r\n"
#define READ_DEPTH 16

static void *keep(struct settings *settings, void *memory)
{
    return settings->copies[settings->copy_count++] = memory;
}

static enum wire wire_of(const struct vbl_address_info *info)
{
    bool rdma = strcmp(info->scheme, "rdma") == 0 || strcmp(info->scheme, "rdma+raw") == 0;
    return rdma ? WIRE_CHUNKS : info->path == VBL_TCP ? WIRE_RECORDS : WIRE_NATIVE;
}

/* The standard wires neither acknowledge nor resume, so a helper would have nothing to do. */
bool vbl_rpc_wants_helper(const char *address, const struct vbl_options *connection)
{
    struct vbl_address_info info = VBL_INIT(info);
    struct vbl_options given;
    return address && !vbl_parse_address(address, VBL_OFF, &info) &&
           wire_of(&info) == WIRE_NATIVE && !vbl_sized_in(&given, sizeof given, connection) &&
           !given.no_helper;
}

static int read_address(struct settings *settings, const char *address)
{
    struct vbl_address_info info = VBL_INIT(info);
    settings->address = address = address ? address + strspn(address, SPACE) : "";
    if (vbl_parse_address(address, VBL_OFF, &info))
        return -EINVAL;
    settings->wire = wire_of(&info);
    if (settings->wire == WIRE_NATIVE && info.raw)
        return vbl_fail(-EINVAL,
                        "bad address '%.100s': RPC has no standard wire there (use "
                        "rdma://, tcp://, or an address without +raw)",
                        address);
    char text[sizeof info.scheme + sizeof info.endpoint];
    (void)snprintf(text, sizeof text, "%s+raw://%s", settings->wire == WIRE_CHUNKS ? "rdma" : "tcp",
                   info.endpoint);
    settings->core_address = keep(settings, strdup(settings->wire == WIRE_NATIVE ? address : text));
    return settings->core_address ? 0 : no_memory();
}

static int read_limits(struct vbl_rpc_options *o)
{
    if (vbl_option_count("credits", &o->credits, 32, 1024) ||
        vbl_option_count("max_connections", &o->max_connections, 1024, INT_MAX) ||
        vbl_option_size("max_message", &o->max_message, 16 * RPC_MIB, 4 * RPC_KIB,
                        1024 * RPC_MIB) ||
        vbl_option_size("max_results", &o->max_results, 4 * RPC_MIB + 64 * RPC_KIB, 1,
                        1024 * RPC_MIB) ||
        vbl_option_size("send_size", &o->send_size, 4 * RPC_KIB, INLINE_LEAST, INLINE_MOST) ||
        vbl_option_size("recv_size", &o->recv_size, 4 * RPC_KIB, INLINE_LEAST, INLINE_MOST))
        return -EINVAL;
    if ((o->send_size | o->recv_size) % RPC_KIB)
        return vbl_fail(-EINVAL, "send_size and recv_size must be multiples of 1024");
    return 0;
}

/* The caller's entries may be shorter or longer than ours. */
static int read_bindings(struct settings *settings)
{
    struct vbl_rpc_options *o = &settings->options;
    const char *theirs = (const char *)o->bindings;
    if (o->binding_count > UINT16_MAX || (o->binding_count && !theirs))
        return vbl_fail(-EINVAL, "binding_count must be the length of the array `bindings`");
    struct vbl_rpc_binding *ours = keep(settings, calloc(o->binding_count + 1, sizeof *ours));
    if (!ours)
        return no_memory();
    for (size_t i = 0; i < o->binding_count; i++)
        if (vbl_sized_in(&ours[i], sizeof *ours, theirs + i * o->bindings->size))
            return vbl_fail(-EINVAL, "bindings[%zu]: %s", i, vbl_last_error());
    o->bindings = ours;
    return 0;
}

static void suit_chunks(struct settings *settings, bool server)
{
    struct vbl_options *core = &settings->core;
    size_t credits = (size_t)settings->options.credits;
    core->max_message = settings->options.send_size;
    core->rdma_recv_size = settings->options.recv_size;
    /* An answer frees a credit at once, but its receive is posted again only at the next wait. */
    core->rdma_recv_depth = (int)(2 * credits + 1);
    /* Room for all that a peer within its credits can cause, at 1 KiB for each of its segments. */
    core->send_queue = 2 * (credits + 1) * (core->max_message + MOST_SEGMENTS * RPC_KIB);
    int *depth = server ? &core->rdma_read_depth : &core->rdma_responder_depth;
    *depth = *depth > 0 ? *depth : READ_DEPTH;
    vbl_rpc_greeting_write(our_sizes(settings), settings->greeting);
    core->data = server ? NULL : settings->greeting;
    core->data_size = server ? 0 : sizeof settings->greeting;
}

int vbl_rpc_settings_read(struct settings *settings, const char *address,
                          const struct vbl_rpc_options *options, bool server)
{
    struct vbl_rpc_options *o = &settings->options;
    struct vbl_options *core = &settings->core;
    int code;
    if ((code = vbl_sized_in(o, sizeof *o, options)) ||
        (code = vbl_sized_in(core, sizeof *core, o->connection)) || (code = read_limits(o)) ||
        (code = read_bindings(settings)) || (code = read_address(settings, address)))
        return code;
    if (settings->wire != WIRE_NATIVE && (core->key_file || core->keyring || core->encrypt))
        return vbl_fail(-EINVAL, "tcp:// and rdma:// are RPC's standard wires, which have no keys "
                                 "(use HOST:PORT at both ends)");
    if ((code = vbl_options_keep(&settings->kept, core, !server)))
        return code;
    if (!(settings->address = keep(settings, strdup(settings->address))))
        return no_memory();
    o->connection = NULL;
    o->log_level = o->log_level ? o->log_level : VBL_LOG_INFO;
    core->stream = core->confirm_eof = false;
    core->framed = true;
    core->large = 0;
    core->max_message =
        MIN(o->max_message + (settings->wire == WIRE_RECORDS ? 4 : 0), 1024 * RPC_MIB);
    if (settings->wire == WIRE_CHUNKS)
        suit_chunks(settings, server);
    return 0;
}

void vbl_rpc_settings_free(struct settings *settings)
{
    vbl_options_let_go(&settings->kept);
    while (settings->copy_count)
        free(settings->copies[--settings->copy_count]);
}

const struct vbl_rpc_binding *vbl_rpc_binding_of(const struct settings *settings, rpcprog_t program,
                                                 rpcvers_t version, rpcproc_t procedure)
{
    static const struct vbl_rpc_binding none;
    for (size_t i = 0; i < settings->options.binding_count; i++) {
        const struct vbl_rpc_binding *binding = &settings->options.bindings[i];
        if (binding->procedure == procedure && binding->program == program &&
            binding->version == version)
            return binding;
    }
    return &none;
}

void vbl_rpc_address_out(const char *text, char *to, size_t size)
{
    const char *raw = strstr(text, "+raw://");
    (void)snprintf(to, size, "%.*s%s", raw ? (int)(raw - text) : 0, text,
                   raw ? raw + strlen("+raw") : text);
}

int vbl_rpc_error_out(int code)
{
    if (!code)
        return 0;
    char text[RPC_TEXT_MAX];
    vbl_rpc_address_out(vbl_last_error(), text, sizeof text);
    vbl_fail(code, "%s", text);
    return code;
}
