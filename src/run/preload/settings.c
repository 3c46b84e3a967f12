#include "run/preload/settings.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "run/preload/report.h"

#define USUAL_SPIN_US 100

struct settings settings;

static void complain(const char *name, const char *wanted)
{
    char line[200];
    vbl_print(line, sizeof line, "verbline run: %s is ignored, because it must be %s\n", name,
              wanted);
    (void)!write(STDERR_FILENO, line, strlen(line));
}

static const char *text_of(const char *name)
{
    const char *text = secure_getenv(name);
    return text ? text : "";
}

static uint64_t number_of(const char *name, uint64_t most, uint64_t usual)
{
    const char *text = text_of(name);
    if (!strcasecmp(text, "off"))
        return 0;
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    if (*text && (*end || value > most)) {
        char wanted[64];
        vbl_print(wanted, sizeof wanted, "a number from 0 to %ju", (uintmax_t)most);
        complain(name, wanted);
    }
    return !*text || *end || value > most ? usual : value;
}

void settings_read(void)
{
    const char *promote = text_of("VERBLINE_RUN_PROMOTE");
    settings.promotion = !strcmp(promote, "now")      ? PROMOTE_NOW
                         : !strcmp(promote, "random") ? PROMOTE_RANDOM
                                                      : PROMOTE_LATE;
    if (*promote && !settings.promotion && strcmp(promote, "late") != 0)
        complain("VERBLINE_RUN_PROMOTE", "late, now or random");
    settings.verbose = number_of("VERBLINE_RUN_VERBOSE", 1, 0);
    settings.relays_all = number_of("VERBLINE_RUN_RELAY_ALL", 1, 0);
    settings.seed = number_of("VERBLINE_RUN_SEED", INT_MAX, 0) << 32;
    settings.spin = number_of("VERBLINE_SPIN_US", 1000000, USUAL_SPIN_US) * VBL_US;
    settings.port = (int)number_of("VERBLINE_RUN_PORT", UINT16_MAX, RELAY_PORT);

    const char *networks = text_of("VERBLINE_RUN_NETWORKS");
    const char *key_file = text_of("VERBLINE_RUN_KEY_FILE");
    if (*networks && !*key_file)
        complain("VERBLINE_RUN_NETWORKS", "given with VERBLINE_RUN_KEY_FILE");
    else if (strlen(networks) >= sizeof settings.networks)
        complain("VERBLINE_RUN_NETWORKS", "shorter");
    else
        vbl_print(settings.networks, sizeof settings.networks, "%s", networks);
    struct stat key;
    settings.relay_users[0] = geteuid();
    settings.relay_users[1] = *key_file && !stat(key_file, &key) ? key.st_uid : 0;

    Dl_info library;
    settings.library = dladdr(&settings, &library) ? library.dli_fname : "";
    report_open(text_of("VERBLINE_RUN_REPORT"));
}
