#include "options/settings.h"

#include <limits.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/units.h"
#include "common/sized.h"
#include "proto/stream.h"
#include "proto/tls.h"

#define MAX_LARGE_DEPTH 64

struct number {
    const char *name, *variable;
    int *value;
    int fallback, min, max;
};

/* An empty variable counts as unset, and a set-user-id program ignores them all. */
static const char *variable(const char *name)
{
    const char *text = name ? secure_getenv(name) : NULL;
    return text && text[strspn(text, " \t\r\n")] ? text : NULL;
}

static int read_numbers(const struct number *numbers, size_t count)
{
    for (const struct number *number = numbers; number < numbers + count; number++) {
        long value = *number->value == VBL_OFF ? 0
                     : *number->value          ? *number->value
                                               : number->fallback;
        const char *text = variable(number->variable);
        if (text && vbl_is_word(text, "off")) {
            value = VBL_MIN(number->min, 0); /* A range that starts at -1 has that for "none". */
        } else if (text) {
            char *end;
            value = strtol(text, &end, strpbrk(text, "xX") ? 16 : 10);
            if (end == text || end[strspn(end, " \t\r\n")])
                value = LONG_MIN;
        }
        if ((text || *number->value) && (value < number->min || value > number->max))
            return VBL_FAIL(-EINVAL, "%s must be a number from %d to %d",
                            text ? number->variable : number->name, number->min, number->max);
        *number->value = (int)value;
    }
    return 0;
}

static int read_size(const char *name, size_t *value, size_t fallback, size_t min, size_t max)
{
    *value = *value ? *value : fallback;
    if (*value >= min && *value <= max)
        return 0;
    return VBL_FAIL(-EINVAL, "%s must be from %s to %s", name, vbl_size_text(min).text,
                    vbl_size_text(max).text);
}

static int read_paths(struct vbl_settings *settings)
{
    unsigned *paths = &settings->options.paths;
    unsigned all = 0, named = settings->transport ? settings->transport->kind : 0;
    VBL_EACH_TRANSPORT (row)
        all |= row->kind;
    if (*paths & ~all)
        return VBL_FAIL(-EINVAL, "paths takes VBL_SHM, VBL_RDMA and VBL_TCP only");
    settings->program_paths = *paths = *paths ? *paths : all;

    static const char separators[] = ", \t\r\n";
    const char *text = variable("VERBLINE_PATHS");
    unsigned listed = text ? 0 : all;
    while (text && *(text += strspn(text, separators))) {
        size_t length = strcspn(text, separators);
        unsigned path = 0;
        VBL_EACH_TRANSPORT (row) {
            const char *name = vbl_path_name(row->kind);
            path |= strlen(name) == length && !strncasecmp(text, name, length) ? row->kind : 0;
        }
        if (!path)
            return VBL_FAIL(-EINVAL, "VERBLINE_PATHS has '%.*s': it takes shm, rdma and tcp",
                            (int)length, text);
        listed |= path;
        text += length;
    }
    *paths &= listed & (named ? named : all);
    if (*paths)
        return 0;
    if (named)
        return VBL_FAIL(-EPERM, "%s:// cannot be used: %s", vbl_path_name(named),
                        vbl_settings_why_not(settings, named));
    return VBL_FAIL(-EPERM, "VERBLINE_PATHS leaves none of the paths that the program allows");
}

const char *vbl_settings_why_not(const struct vbl_settings *settings, enum vbl_path_kind path)
{
    if (settings->transport && settings->transport->kind != path)
        return "the address names another path";
    return settings->program_paths & path ? "VERBLINE_PATHS leaves it out"
                                          : "the paths option leaves it out";
}

static int read_node(const char *name, const char *text, char *to)
{
    if (text && strlen(text) > VBL_NODE_MAX)
        return VBL_FAIL(-EINVAL, "%s is longer than %d bytes", name, VBL_NODE_MAX);
    vbl_print(to, VBL_NODE_MAX + 1, "%s", text ? text : "");
    return 0;
}

static int read_source(struct vbl_settings *settings)
{
    const char *text = variable("VERBLINE_SOURCE");
    const char *name = text ? "VERBLINE_SOURCE" : "source";
    text = text ? text : settings->options.source;
    if (!text || !*text)
        return 0;
    char host[80];
    const char *start = text + strspn(text, " \t[");
    vbl_print(host, sizeof host, "%.*s", (int)strcspn(start, " \t\r\n]"), start);
    struct vbl_ips ips;
    if (vbl_resolve(host, 0, true, &ips, vbl_thread_error()))
        return VBL_FAIL(-EINVAL, "%s is '%s', which is not an IP address", name, text);
    settings->source = ips.at[0];
    return 0;
}

static int read_time(const char *name, int *ms)
{
    const char *text = variable(name);
    if (text && vbl_parse_time(text, ms))
        return VBL_FAIL(-EINVAL, "%s: %s", name, vbl_last_error());
    if (text && !*ms)
        *ms = VBL_OFF;
    return 0;
}

static int read_key(struct vbl_settings *settings)
{
    const char *file = settings->options.key_file;
    vbl_keyring *keyring = settings->options.keyring;
    bool keyed = file || keyring;
    settings->options.key_file = NULL;
    settings->options.keyring = NULL;
    if (file && keyring)
        return VBL_FAIL(-EINVAL, "key_file and keyring are both set: give one");
    if (settings->options.encrypt && settings->options.trust_network)
        return VBL_FAIL(-EINVAL, "encrypt and trust_network contradict each other: give one");
    if (!settings->rules->has_hello && (keyed || settings->options.encrypt || *settings->peer_node))
        return VBL_FAIL(-EINVAL, "a raw address has no hello: no key, encryption or peer_node");
    if (!keyed && settings->options.encrypt)
        return VBL_FAIL(-EINVAL, "encryption needs a key file (make one with verbline keygen)");
    if (settings->rules->has_hello) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, vbl_proof_warm_up);
    }
    if ((settings->keyring = keyring))
        vbl_keyring_read(keyring, &settings->key);
    int code = file ? vbl_key_read(file, &settings->key, vbl_thread_error()) : 0;
    return code || !keyed ? code : vbl_tls_prepare(vbl_thread_error());
}

static int read_texts(struct vbl_settings *settings)
{
    const struct vbl_options *o = &settings->options;
    const char *device = variable("VERBLINE_RDMA_DEVICE"),
               *networks = variable("VERBLINE_NETWORKS"), *users = variable("VERBLINE_USERS");
    device = device ? device : o->rdma_device;
    networks = networks ? networks : o->networks;
    users = users ? users : o->users;
    vbl_print(settings->device, sizeof settings->device, "%s", device ? device : "");
    if (users && vbl_users_parse(users, &settings->users, vbl_thread_error()))
        return -EINVAL;
    return networks ? vbl_networks_parse(networks, &settings->networks, vbl_thread_error()) : 0;
}

int vbl_check_data(const struct vbl_settings *settings, enum vbl_data_use use, const void *data,
                   size_t size)
{
    size_t max = settings->rules->has_hello ? VBL_DATA_MAX : settings->transport->private_data[use];
    if (size > max)
        return VBL_FAIL(
            -EINVAL,
            "%zu bytes of data are too many: on this kind of address there is room for %zu", size,
            max);
    return size && !data ? VBL_FAIL(-EINVAL, "the data is NULL, but its size is not 0") : 0;
}

struct vbl_endpoint vbl_settings_endpoint(const struct vbl_settings *settings)
{
    return (struct vbl_endpoint){.named = settings->transport != NULL,
                                 .keyed = settings->key.size > 0,
                                 .users = &settings->users,
                                 .source = settings->source,
                                 .raw = settings->framing != VBL_FRAMING_NATIVE,
                                 .device = settings->device,
                                 .networks = &settings->networks,
                                 .options = &settings->options};
}

int vbl_settings_read(struct vbl_settings *settings, const struct vbl_options *given,
                      const struct vbl_address *address, const struct vbl_option_rules *rules,
                      struct vbl_span *data)
{
    *settings = (struct vbl_settings){
        .transport = address->transport, .framing = address->framing, .rules = rules};
    struct vbl_options *o = &settings->options;
    bool names_a_card = data && address->transport && address->transport->needs_device;
    const struct number numbers[] = {
        {"timeout_ms", NULL, &o->timeout_ms, 5000, 1, INT_MAX},
        {"linger_ms", NULL, &o->linger_ms, 30000, 0, INT_MAX},
        {"liveness_ms", NULL, &o->liveness_ms, 5000, 0, INT_MAX},
        {"resume_ms", NULL, &o->resume_ms, 30000, 0, INT_MAX},
        {"ack_deadline_ms", NULL, &o->ack_deadline_ms, 0, 0, INT_MAX},
        {"backlog", NULL, &o->backlog, 1024, 1, INT_MAX},
        {"max_pending", NULL, &o->max_pending, 256, 1, INT_MAX},
        {"tos", "VERBLINE_TOS", &o->tos, 0, 0, UINT8_MAX},
        {"rdma_ack_timeout", "VERBLINE_RDMA_ACK_TIMEOUT", &o->rdma_ack_timeout, 0, 0, 31},
        {"rdma_retries", "VERBLINE_RDMA_RETRIES", &o->rdma_retries, rules->rdma_retries, 0, 7},
        {"rdma_rnr_retries", "VERBLINE_RDMA_RNR_RETRIES", &o->rdma_rnr_retries, 7, 0, 7},
        {"rdma_send_depth", "VERBLINE_RDMA_SEND_DEPTH", &o->rdma_send_depth, rules->rdma_send_depth,
         2, INT_MAX},
        {"rdma_recv_depth", "VERBLINE_RDMA_RECV_DEPTH", &o->rdma_recv_depth, rules->rdma_recv_depth,
         rules->min_recv_depth, INT_MAX},
        {"rdma_read_depth", NULL, &o->rdma_read_depth, rules->rdma_read_depth, rules->has_hello,
         UINT8_MAX},
        {"rdma_responder_depth", NULL, &o->rdma_responder_depth, rules->rdma_read_depth,
         rules->has_hello, UINT8_MAX},
        {"rdma_device_port", "VERBLINE_RDMA_DEVICE_PORT", &o->rdma_device_port, 0, 0, UINT8_MAX},
        {"rdma_gid_index", "VERBLINE_RDMA_GID_INDEX", &o->rdma_gid_index, -1, -1, UINT8_MAX},
        {"rdma_service_level", "VERBLINE_RDMA_SERVICE_LEVEL", &o->rdma_service_level, 0, 0, 15},
        {"rdma_mtu", "VERBLINE_RDMA_MTU", &o->rdma_mtu, 0, 0, 4096},
        {"rails", "VERBLINE_RAILS", &o->rails, names_a_card ? 1 : VBL_RAILS_MAX, 1, VBL_RAILS_MAX},
        {"tcp_rails", "VERBLINE_TCP_RAILS", &o->tcp_rails, 1, 1, VBL_RAILS_MAX},
    };
    if (vbl_sized_in(o, sizeof *o, given) || read_time("VERBLINE_LIVENESS", &o->liveness_ms) ||
        read_time("VERBLINE_RESUME", &o->resume_ms) || read_numbers(numbers, VBL_COUNT(numbers)) ||
        read_size("rdma_recv_size", &o->rdma_recv_size, 128 * VBL_KIB, 1, VBL_MESSAGE_MAX) ||
        read_size("max_message", &o->max_message,
                  rules->max_message ? rules->max_message : o->rdma_recv_size, 1,
                  VBL_MESSAGE_MAX) ||
        read_size("window", &o->window, 4 * VBL_MIB, VBL_WINDOW_MIN, VBL_WINDOW_MAX) ||
        read_node("node", o->node, settings->node) ||
        read_node("peer_node", o->peer_node, settings->peer_node) || read_source(settings) ||
        read_texts(settings) || vbl_check_data(settings, VBL_DATA_DIAL, o->data, o->data_size))
        return -EINVAL;
    if (o->rdma_mtu && (o->rdma_mtu < 256 || (o->rdma_mtu & (o->rdma_mtu - 1))))
        return VBL_FAIL(-EINVAL,
                        "rdma_mtu (VERBLINE_RDMA_MTU) must be 256, 512, 1024, 2048 or 4096");
    if (o->large_depth > MAX_LARGE_DEPTH)
        return VBL_FAIL(-EINVAL, "large_depth must be from 1 to %d", MAX_LARGE_DEPTH);
    o->large_depth = VBL_MAX(o->large_depth, 1);
    o->send_queue = o->send_queue ? o->send_queue : 4 * VBL_MIB;
    o->large = o->large && rules->has_hello ? VBL_MAX(o->large, VBL_HEAD_SIZE) : SIZE_MAX;
    o->resume_ms = rules->has_hello ? o->resume_ms : 0;
    if (data)
        *data = (struct vbl_span){o->data, o->data_size};
    o->data = o->node = o->peer_node = o->source = o->rdma_device = o->networks = o->users = NULL;
    int code = read_paths(settings);
    return code ? code : read_key(settings);
}

int vbl_loop_settings_read(struct vbl_loop_options *o, const struct vbl_loop_options *given,
                           enum vbl_log_level *shown)
{
    /* With one CPU, spinning only keeps the peer from running. */
    int spin_us = sysconf(_SC_NPROCESSORS_ONLN) > 1 ? 50 : 0;
    const struct number numbers[] = {
        {"reassembly_timeout_ms", NULL, &o->reassembly_timeout_ms, 30000, 0, INT_MAX},
        {"spin_us", "VERBLINE_SPIN_US", &o->spin_us, spin_us, 0, INT_MAX},
    };
    if (vbl_sized_in(o, sizeof *o, given) || read_numbers(numbers, VBL_COUNT(numbers)))
        return -EINVAL;
    if (o->flags & ~(uint64_t)(VBL_INTERRUPTIBLE | VBL_HELPER))
        return VBL_FAIL(-EINVAL, "a loop takes no flags but VBL_INTERRUPTIBLE and VBL_HELPER");
    const char *wish = variable("VERBLINE_HELPER");
    int helper = o->flags & VBL_HELPER ? 1 : 0;
    if (wish && vbl_is_word(wish, "on"))
        helper = 1;
    else if (read_numbers(&(struct number){"", "VERBLINE_HELPER", &helper, 0, 0, 1}, 1))
        return -EINVAL;
    o->flags = (o->flags & ~(uint64_t)VBL_HELPER) | (helper ? VBL_HELPER : 0);
    o->reassembly_budget = o->reassembly_budget ? o->reassembly_budget : 256 * VBL_MIB;
    o->pinned_budget = o->pinned_budget ? o->pinned_budget : 256 * VBL_MIB;
    o->log_level = o->log_level ? o->log_level : VBL_LOG_INFO;
    const char *budget = variable("VERBLINE_PINNED_BUDGET");
    if (budget && vbl_parse_size(budget, &o->pinned_budget))
        return VBL_FAIL(-EINVAL, "VERBLINE_PINNED_BUDGET: %s", vbl_last_error());

    const char *text = variable("VERBLINE_LOG");
    for (*shown = 0; *shown <= VBL_LOG_DEBUG; ++*shown)
        if (vbl_is_word(text ? text : "off", vbl_log_levels[*shown]))
            return 0;
    return VBL_FAIL(-EINVAL, "VERBLINE_LOG is '%s': it takes off, error, warning, info or debug",
                    text);
}
