#include "args.h"

#include <getopt.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

#include "report.h"

enum kind {
    FLAG,
    NUMBER,
    SIZE,
    TIME,
    FILE_NAME,
    FILE_NAMES,
    NAME,
    USERS,
    ADDRESS,
    ADDRESSES,
    NETWORKS
};

static const struct {
    const char *placeholder, *expected;
} kinds[] = {
    [FLAG] = {"", "no value"},
    [NUMBER] = {" N", "a whole number"},
    [SIZE] = {" N", "a size such as 64, 4k or 1MiB"},
    [TIME] = {" T", "a time such as 500ms or 2s"},
    [FILE_NAME] = {" F", "the name of a file"},
    [FILE_NAMES] = {" F", "the name of a file, and may be given up to 4 times"},
    [NAME] = {" NAME", "a name"},
    [USERS] = {" LIST", "user names or ids such as alice,1001, or any"},
    [ADDRESS] = {" ADDR", "an address such as localhost:9471"},
    [ADDRESSES] = {" ADDR", "an address, and may be given up to 32 times"},
    [NETWORKS] = {" NET", "a network such as 10.0.0.0/8, and may be given up to 32 times"},
};

#define FIELD(name) offsetof(struct args, name)

static const struct spec {
    const char *name;
    char letter;
    bool positive;
    enum kind kind;
    size_t field;
    const char *help;
} options[OPTION_COUNT] = {
    [OPT_ECHO] = {"echo", 0, false, FLAG, FIELD(echo),
                  "serve many connections, and send back what each sends"},
    [OPT_THREADS] = {"threads", 0, true, NUMBER, FIELD(threads),
                     "listen: threads to echo on; 9p: slow operations at a time (64)"},
    [OPT_COUNT] = {"count", 'c', true, NUMBER, FIELD(count),
                   "round trips (ping: 5); bench: how many at a time"},
    [OPT_INTERVAL] = {"interval", 'i', false, TIME, FIELD(interval_ms),
                      "pause between round trips (none)"},
    [OPT_SIZE] = {"size", 0, true, SIZE, FIELD(size),
                  "bytes in a message (64; bandwidth, read, write: 1MiB)"},
    [OPT_TIME] = {"time", 0, true, TIME, FIELD(time_ms),
                  "how long to measure (2s; selftest: 45s; mesh: 100ms)"},
    [OPT_BATCH] = {"batch", 0, false, FLAG, FIELD(batch), "let messages share a transfer"},
    [OPT_RANGES] = {"ranges", 0, true, NUMBER, FIELD(ranges),
                    "move batches of N scattered ranges, each of --size"},
    [OPT_LEND] = {"lend", 0, false, FLAG, FIELD(lend),
                  "on shared memory, lend messages where they lie"},
    [OPT_RAILS] = {"rails", 0, true, NUMBER, FIELD(rails),
                   "spread over up to N cards, or N TCP connections"},
    [OPT_IDLE] = {"idle", 0, false, NUMBER, FIELD(idle), "first open N connections that stay idle"},
    [OPT_CPU] = {"cpu", 0, false, NUMBER, FIELD(cpu), "run on this processor only"},
    [OPT_JSON] = {"json", 0, false, FLAG, FIELD(json), "print the result as one JSON object"},
    [OPT_LISTEN] = {"listen", 0, false, ADDRESSES, FIELD(listen),
                    "where to serve; tcp:// and rdma:// are 9P's standard wires"},
    [OPT_READ_ONLY] = {"read-only", 0, false, FLAG, FIELD(read_only), "refuse every change"},
    [OPT_USER] = {"user", 0, false, NAME, FIELD(user),
                  "act as this user (yourself; a root server: nobody)"},
    [OPT_MULTI_USER] = {"multi-user", 0, false, FLAG, FIELD(multi_user),
                        "act as the user that each client claims to be (root only)"},
    [OPT_ATOMIC_APPEND] = {"atomic-append", 0, false, FLAG, FIELD(atomic_append),
                           "every O_APPEND is atomic; no mount may have a cache"},
    [OPT_ALLOW] = {"allow", 0, false, NETWORKS, FIELD(allow),
                   "take clients from this network only"},
    [OPT_ANAME] = {"aname", 0, false, NAME, FIELD(aname),
                   "the tree to attach; diod needs its export's path"},
    [OPT_MSIZE] = {"msize", 0, true, SIZE, FIELD(msize), "the longest 9P message (1MiB)"},
    [OPT_LONG] = {"long", 'l', false, FLAG, FIELD(long_form),
                  "show modes, owners, sizes and times"},
    [OPT_RECURSIVE] = {"recursive", 'r', false, FLAG, FIELD(recursive),
                       "go into directories, as get and put always do"},
    [OPT_REPORT] = {"report", 0, false, FILE_NAME, FIELD(report),
                    "append a line of JSON for each process as it ends"},
    [OPT_PROMOTE] = {"promote", 0, false, NAME, FIELD(promote),
                     "when to leave TCP: late, or for tests now or random"},
    [OPT_SEED] = {"seed", 0, false, NUMBER, FIELD(seed), "for --promote random (0)"},
    [OPT_NETWORKS] = {"networks", 0, false, NETWORKS, FIELD(networks),
                      "use RDMA with hosts there; needs --key-file"},
    [OPT_PORT] = {"port", 0, true, NUMBER, FIELD(port), "where the hosts' relays meet (7470)"},
    [OPT_TIMEOUT] = {"timeout", 0, true, TIME, FIELD(timeout_ms),
                     "how long connecting may take (5s)"},
    [OPT_KEY_FILE] = {"key-file", 0, false, FILE_NAMES, FIELD(key_files),
                      "require this key and encrypt; repeat to accept more"},
    [OPT_ENCRYPT] = {"encrypt", 0, false, FLAG, FIELD(encrypt),
                     "with --key-file: encrypt shared memory too"},
    [OPT_TRUST_NETWORK] = {"trust-network", 0, false, FLAG, FIELD(trust_network),
                           "with --key-file: no encryption, if both ends say so"},
    [OPT_USERS] = {"users", 0, false, USERS, FIELD(users),
                   "other local users to share memory with, or any"},
    [OPT_LIVENESS] = {"liveness", 0, false, TIME, FIELD(liveness_ms),
                      "silence after which a path is lost (5s; 0: never)"},
    [OPT_RESUME] = {"resume", 0, false, TIME, FIELD(resume_ms),
                    "time to find another path (30s; 0: do not resume)"},
    [OPT_ACK_DEADLINE] = {"ack-deadline", 0, false, TIME, FIELD(ack_deadline_ms),
                          "give up on a peer that takes nothing for so long (never)"},
    [OPT_RESTARTABLE] = {"restartable", 0, false, FLAG, FIELD(restartable),
                         "take over from a running one, which then drains"},
    [OPT_METRICS] = {"metrics", 0, false, ADDRESS, FIELD(metrics),
                     "serve counters for Prometheus at HOST:PORT"},
    [OPT_VERBOSE] = {"verbose", 'v', false, FLAG, FIELD(verbose), "log every step"},
    [OPT_HELP] = {"help", 'h', false, FLAG, FIELD(help), "show help with examples"},
    [OPT_VERSION] = {"version", 0, false, FLAG, FIELD(version), "show the version"},
};

/* Where the meaning or the default depends on the command. The first match holds. */
static const struct {
    enum option_id id;
    const char *command; /* the start of its name */
    const char *help;
} meanings[] = {
    {OPT_THREADS, "listen", "with --echo: threads to serve on"},
    {OPT_THREADS, "9p", "slow operations at a time (64)"},
    {OPT_COUNT, "ping", "round trips to make (5)"},
    {OPT_COUNT, "top", "stop after so many screens"},
    {OPT_INTERVAL, "top", "time between screens (1s)"},
    {OPT_INTERVAL, "ps", "how long to watch for progress (250ms)"},
    {OPT_JSON, "ps", "print a JSON list"},
    {OPT_JSON, "top", "print a JSON list for each screen"},
    {OPT_COUNT, "rpc", "calls to make (1)"},
    {OPT_COUNT, "bench connect", "connections under way at a time (32)"},
    {OPT_COUNT, "bench", "transfers at a time (16, or 1 batch; at most 1024)"},
    {OPT_SIZE, "bench bandwidth", "bytes in a message (1MiB)"},
    {OPT_SIZE, "bench read", "bytes in a transfer or a range (1MiB)"},
    {OPT_SIZE, "bench write", "bytes in a transfer or a range (1MiB)"},
    {OPT_SIZE, "", "bytes in a message (64)"},
    {OPT_TIME, "bench", "how long to measure (2s)"},
    {OPT_TIME, "selftest", "time for all the timed steps together (45s or less)"},
    {OPT_TIMEOUT, "selftest", "how long connecting, or any one exchange, may take (20s)"},
    {OPT_VERBOSE, "run", "say which way each connection goes, and why"},
    {OPT_TIME, "mesh", "how long to measure each pair (100ms)"},
};

static bool parse_number(const char *text, int *number)
{
    char *end;
    long long value = strtoll(text, &end, 10);
    *number = (int)value;
    return end != text && !*end && value >= 0 && value <= INT_MAX;
}

static bool store(struct args *args, const struct spec *option, const char *text)
{
    void *field = (char *)args + option->field;
    if (option->kind == FLAG) {
        *(bool *)field = true;
        return !text;
    }
    if (!text)
        return false;
    if (option->kind == FILE_NAME || option->kind == NAME || option->kind == USERS ||
        option->kind == ADDRESS) {
        *(const char **)field = text;
        return *text || option->kind == NAME;
    }
    if (option->kind == ADDRESSES || option->kind == NETWORKS || option->kind == FILE_NAMES) {
        struct values *values = field;
        if (values->count == (option->kind == FILE_NAMES
                                  ? VBL_KEYS_MAX
                                  : (int)(sizeof values->at / sizeof *values->at)))
            return false;
        values->at[values->count++] = text;
        return *text;
    }
    if (option->kind == SIZE)
        return vbl_parse_size(text, field) == 0 && (*(size_t *)field || !option->positive);
    bool valid =
        option->kind == TIME ? vbl_parse_time(text, field) == 0 : parse_number(text, field);
    return valid && (*(int *)field || !option->positive);
}

/* What getopt_long returns. With '-' before the letters it returns operands too, in their order and
 * whatever POSIXLY_CORRECT says. */
enum { OPERAND = 1, FIRST_NAME = UCHAR_MAX + 1 };

/* A flag has an optional value, so that --json=1 and -vx reach store(), which refuses them. */
static void describe_options(struct option *names, char *letters)
{
    for (enum option_id id = 0; id < OPTION_COUNT; id++) {
        bool flag = options[id].kind == FLAG;
        names[id] = (struct option){options[id].name, flag ? optional_argument : required_argument,
                                    NULL, FIRST_NAME + (int)id};
        if (options[id].letter)
            letters += sprintf(letters, flag ? "%c::" : "%c:", options[id].letter);
    }
}

/* Abbreviations are refused, since any new option could make one ambiguous. */
static const struct spec *find(int code, const char *word)
{
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        if (code == options[id].letter ||
            (code == FIRST_NAME + (int)id && strcspn(word + 2, "=") == strlen(options[id].name)))
            return &options[id];
    return NULL;
}

int args_parse(struct args *args, int argc, char **argv)
{
    *args = (struct args){
        .words = argv + 1, .count = 5, .size = 64, .time_ms = 2000, .timeout_ms = 5000};
    struct option names[OPTION_COUNT + 1] = {0};
    char letters[3 * OPTION_COUNT + 3] = "-:";
    describe_options(names, letters + 2);
    for (int at = 1, code; (code = getopt_long(argc, argv, letters, names, NULL)) != -1;
         at = optind) {
        if (code == OPERAND) {
            args->words[args->word_count++] = optarg;
            if (args->word_count == 2 && !strcmp(args->words[0], "run"))
                break;
            continue;
        }
        bool lacks_value = code == ':';
        const struct spec *option = find(lacks_value ? optopt : code, argv[at]);
        if (!option)
            return misuse("unknown option '%s'", argv[at]);
        if (!store(args, option, lacks_value ? NULL : optarg))
            return misuse("--%s takes %s%s", option->name, kinds[option->kind].expected,
                          option->positive ? ", above zero" : "");
        args->given |= (option_set)1 << (option - options);
    }
    while (optind < argc)
        args->words[args->word_count++] = argv[optind++];
    args->key_file = *args->key_files.at;
    if (args->rails > VBL_RAILS_MAX)
        return misuse("--rails takes at most %d", VBL_RAILS_MAX);
    if (args->encrypt && args->trust_network)
        return misuse("--encrypt and --trust-network exclude each other");
    if ((args->encrypt || args->trust_network) && !args->key_file)
        return misuse("--%s needs --key-file (make a key with verbline keygen)",
                      args->encrypt ? "encrypt" : "trust-network");
    return STATUS_OK;
}

const char *args_name(option_set set)
{
    return options[__builtin_ctzll(set)].name;
}

static const char *help_for(enum option_id id, const char *command)
{
    for (size_t i = 0; command && i < sizeof meanings / sizeof *meanings; i++)
        if (meanings[i].id == id &&
            strncmp(command, meanings[i].command, strlen(meanings[i].command)) == 0)
            return meanings[i].help;
    return options[id].help;
}

void args_help(FILE *out, option_set set, const char *command)
{
    for (enum option_id id = 0; id < OPTION_COUNT; id++) {
        const struct spec *option = &options[id];
        if (!(set & (option_set)1 << id))
            continue;
        char letter[] = {'-', option->letter, ',', 0};
        fprintf(out, "  %3s --%s%-*s%s\n", option->letter ? letter : "", option->name,
                15 - (int)strlen(option->name), kinds[option->kind].placeholder,
                help_for(id, command));
    }
}
