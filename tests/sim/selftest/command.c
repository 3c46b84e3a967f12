/* What stands for the command's main() and its log inside the simulation. */
#include <getopt.h>

#include "bench.h"
#include "commands.h"
#include "log.h"
#include "metrics.h"
#include "result.h"

int run_command(int argc, char **argv);

void log_write(const char *text)
{
    fputs(text, stderr);
}

int metrics_start(struct session *session, metrics_source *source, void *context)
{
    (void)session, (void)source, (void)context;
    return STATUS_OK;
}

void metrics_stop(void)
{
}

/* The first word is "selftest" or "serve". */
int run_command(int argc, char **argv)
{
    struct args args;
    struct session session;
    optind = 0;
    args_parse(&args, argc, argv);
    int status = args.bad_option ? args_refuse(&args, 0) : args_check(&args);
    if (status != STATUS_OK)
        return status;
    args.address = args.word_count > 1 ? args.words[1] : NULL;
    report_never_wait();
    result_choose(args.json);
    status = session_open(&session, &args, NULL);
    if (status == STATUS_OK) {
        status = (strcmp(args.words[0], "serve") == 0 ? run_bench_serve : run_selftest)(&session);
        session_close(&session);
    }
    return status;
}
