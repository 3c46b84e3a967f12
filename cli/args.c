#include "args.h"

#include <getopt.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

#include "report.h"
#include "spelling.h"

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
    [SIZE] = {" SIZE", "a size such as 64, 4k or 1MiB"},
    [TIME] = {" TIME", "a time such as 500ms, 2s or 1m30s"},
    [FILE_NAME] = {" FILE", "the name of a file"},
    [FILE_NAMES] = {" FILE", "the name of a file, and may be given up to 4 times"},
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
    [OPT_THREADS] = {"threads", 0, true, NUMBER, FIELD(threads), "with --echo, serve on N threads"},
    [OPT_COUNT] = {"count", 'c', true, NUMBER, FIELD(count), "round trips to make (default: 5)"},
    [OPT_INTERVAL] = {"interval", 'i', false, TIME, FIELD(interval_ms),
                      "pause between round trips (default: none)"},
    [OPT_SIZE] = {"size", 0, true, SIZE, FIELD(size), "bytes in a message (default: 64)"},
    [OPT_TIME] = {"time", 0, true, TIME, FIELD(time_ms), "how long to measure (default: 2s)"},
    [OPT_BATCH] = {"batch", 0, false, FLAG, FIELD(batch),
                   "send with VBL_MORE, so that messages share a transfer"},
    [OPT_RANGES] = {"ranges", 0, true, NUMBER, FIELD(ranges),
                    "move batches of N scattered ranges, each of --size"},
    [OPT_LEND] = {"lend", 0, false, FLAG, FIELD(lend),
                  "on shared memory, lend messages instead of copying them"},
    [OPT_RAILS] = {"rails", 0, true, NUMBER, FIELD(rails),
                   "spread over up to N cards, or N TCP connections"},
    [OPT_IDLE] = {"idle", 0, false, NUMBER, FIELD(idle), "first open N connections that stay idle"},
    [OPT_CPU] = {"cpu", 0, false, NUMBER, FIELD(cpu), "run on this processor only"},
    [OPT_JSON] = {"json", 0, false, FLAG, FIELD(json), "print the result as one JSON object"},
    [OPT_LISTEN] = {"listen", 0, false, ADDRESSES, FIELD(listen),
                    "where to serve; may be repeated"},
    [OPT_READ_ONLY] = {"read-only", 0, false, FLAG, FIELD(read_only), "refuse every change"},
    [OPT_USER] = {"user", 0, false, NAME, FIELD(user),
                  "act as this user (default: yourself, or nobody if you are root)"},
    [OPT_MULTI_USER] = {"multi-user", 0, false, FLAG, FIELD(multi_user),
                        "act as the user that each client claims to be (root only)"},
    [OPT_ATOMIC_APPEND] = {"atomic-append", 0, false, FLAG, FIELD(atomic_append),
                           "make every O_APPEND atomic; no mount may have a cache"},
    [OPT_ALLOW] = {"allow", 0, false, NETWORKS, FIELD(allow),
                   "take clients only from this network or address; may be repeated"},
    [OPT_ANAME] = {"aname", 0, false, NAME, FIELD(aname),
                   "the tree to attach; diod needs its export's path"},
    [OPT_MSIZE] = {"msize", 0, true, SIZE, FIELD(msize),
                   "the longest 9P message, from 4KiB to 1MiB (default: 1MiB)"},
    [OPT_LONG] = {"long", 'l', false, FLAG, FIELD(long_form),
                  "show modes, owners, sizes and times"},
    [OPT_RECURSIVE] = {"recursive", 'r', false, FLAG, FIELD(recursive),
                       "go into directories, as get and put always do"},
    [OPT_REPORT] = {"report", 0, false, FILE_NAME, FIELD(report),
                    "append a line of JSON for each process as it ends"},
    [OPT_PROMOTE] = {"promote", 0, false, NAME, FIELD(promote),
                     "when to leave TCP: late (the default), or for tests now or random"},
    [OPT_SEED] = {"seed", 0, false, NUMBER, FIELD(seed),
                  "the seed for --promote random (default: 0)"},
    [OPT_NETWORKS] = {"networks", 0, false, NETWORKS, FIELD(networks),
                      "use RDMA with hosts on this network; needs --key-file, and may be repeated"},
    [OPT_PORT] = {"port", 0, true, NUMBER, FIELD(port),
                  "the port of each host's relay (default: 7470)"},
    [OPT_TIMEOUT] = {"timeout", 0, true, TIME, FIELD(timeout_ms),
                     "how long connecting may take (default: 5s)"},
    [OPT_KEY_FILE] = {"key-file", 0, false, FILE_NAMES, FIELD(key_files),
                      "require this key, and encrypt TCP and RDMA; repeat it to accept more keys"},
    [OPT_ENCRYPT] = {"encrypt", 0, false, FLAG, FIELD(encrypt),
                     "with a key, encrypt shared memory too"},
    [OPT_TRUST_NETWORK] = {"trust-network", 0, false, FLAG, FIELD(trust_network),
                           "with a key, do not encrypt, if both ends say so"},
    [OPT_USERS] = {"users", 0, false, USERS, FIELD(users),
                   "other local users to share memory with, such as alice,1001 or any; each end "
                   "names the other"},
    [OPT_LIVENESS] = {"liveness", 0, false, TIME, FIELD(liveness_ms),
                      "silence after which a path is lost, or off (default: 5s)"},
    [OPT_RESUME] = {"resume", 0, false, TIME, FIELD(resume_ms),
                    "how long to look for another path, or off (default: 30s)"},
    [OPT_ACK_DEADLINE] = {"ack-deadline", 0, false, TIME, FIELD(ack_deadline_ms),
                          "give up on a peer that acknowledges nothing for so long (default: off)"},
    [OPT_RESTARTABLE] =
        {"restartable", 0, false, FLAG, FIELD(restartable),
         "take the address over from a running forwarder that has this flag, which then drains"},
    [OPT_METRICS] = {"metrics", 0, false, ADDRESS, FIELD(metrics),
                     "serve counters for Prometheus at HOST:PORT"},
    [OPT_VERBOSE] = {"verbose", 'v', false, FLAG, FIELD(verbose), "log every step"},
    [OPT_HELP] = {"help", 'h', false, FLAG, FIELD(help), "show this help"},
    [OPT_VERSION] = {"version", 0, false, FLAG, FIELD(version), "show the version"},
};

/* Where the meaning or the default depends on the command. The first match holds. */
static const struct {
    enum option_id id;
    const char *command; /* the start of its name */
    const char *help;
} meanings[] = {
    {OPT_THREADS, "9p", "slow operations at a time (default: 64)"},
    {OPT_COUNT, "top", "stop after so many screens"},
    {OPT_INTERVAL, "top", "time between screens (default: 1s)"},
    {OPT_INTERVAL, "ps", "how long to watch for progress (default: 250ms)"},
    {OPT_JSON, "ps", "print a JSON list"},
    {OPT_JSON, "top", "print a JSON list for each screen"},
    {OPT_COUNT, "rpc", "calls to make (default: 1)"},
    {OPT_COUNT, "bench connect", "connections under way at a time (default: 32)"},
    {OPT_COUNT, "bench", "transfers at a time, at most 1024 (default: 16, or 1 batch)"},
    {OPT_SIZE, "bench bandwidth", "bytes in a message (default: 1MiB)"},
    {OPT_SIZE, "bench read", "bytes in a transfer or a range (default: 1MiB)"},
    {OPT_SIZE, "bench write", "bytes in a transfer or a range (default: 1MiB)"},
    {OPT_TIME, "selftest",
     "time for all the timed steps together (default: 45s, and at most 2s a step)"},
    {OPT_TIMEOUT, "selftest", "how long connecting, or any one exchange, may take (default: 20s)"},
    {OPT_LIVENESS, "9p serve",
     "silence after which a path is lost, or off (default: 5s, or 60s on tcp:// and rdma://)"},
    {OPT_VERBOSE, "run", "say which way each connection goes, and why"},
    {OPT_TIME, "mesh", "how long to measure each pair (default: 100ms)"},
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

void args_parse(struct args *args, int argc, char **argv)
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
        if (!option || !store(args, option, lacks_value ? NULL : optarg)) {
            args->bad_option = argv[at];
            args->bad_value_of = option ? (enum option_id)(option - options) : OPTION_COUNT;
            return;
        }
        args->given |= (option_set)1 << (option - options);
    }
    while (optind < argc)
        args->words[args->word_count++] = argv[optind++];
    args->key_file = *args->key_files.at;
}

int args_refuse(const struct args *args, option_set possible)
{
    if (args->bad_value_of != OPTION_COUNT) {
        const struct spec *option = &options[args->bad_value_of];
        return misuse("--%s takes %s%s", option->name, kinds[option->kind].expected,
                      option->positive ? ", above zero" : "");
    }
    const char *typed = args->bad_option + strspn(args->bad_option, "-");
    struct guess guess = {.typed = typed, .length = strcspn(typed, "=")};
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        if (possible & (option_set)1 << id)
            guess_consider(&guess, options[id].name, options[id].name);
    return misuse("unknown option '%s'%s", args->bad_option, guess_text(&guess, "--"));
}

int args_check(const struct args *args)
{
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

int args_show(FILE *out, enum option_id id)
{
    const struct spec *option = &options[id];
    char letter[] = {'-', option->letter, ',', 0};
    return fprintf(out, "  %3s --%s%-*s", option->letter ? letter : "", option->name,
                   19 - (int)strlen(option->name), kinds[option->kind].placeholder);
}

const char *args_meaning(enum option_id id, const char *command)
{
    for (size_t i = 0; i < sizeof meanings / sizeof *meanings; i++)
        if (meanings[i].id == id &&
            strncmp(command, meanings[i].command, strlen(meanings[i].command)) == 0)
            return meanings[i].help;
    return options[id].help;
}
