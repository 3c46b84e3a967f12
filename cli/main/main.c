/* The way from a command line to a command. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "log.h"
#include "main.h"
#include "result.h"

static int prepare_process(void)
{
    /* A socket must not take the number of a closed standard descriptor. Read-only, so that input
     * is empty and output fails rather than vanishes. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            return fail("cannot open /dev/null: %s", strerror(errno));
    /* A write then fails, and we can say why and tell the peer. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* Without this, rdma-core keeps its memory for the objects of a card that has been reset. */
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 0);
    return STATUS_OK;
}

static int run(struct args *args)
{
    if (args->word_count && !strcmp(*args->words, "help")) {
        args->help = true;
        args->words++;
        args->word_count--;
    }
    const struct command *command = find_command(args->words, args->word_count);
    if (command)
        report_name_command(command->name);
    if (args->bad_option)
        return args_refuse(args, command && command->run ? command->options | COMMON_OPTIONS
                                                         : ~(option_set)0);
    /* Another program must get the process as it was started. */
    bool execs = command && !strcmp(command->name, "run");
    if (!execs && prepare_process() != STATUS_OK)
        return STATUS_FAILED;
    if (args->version) {
        printf("verbline %s\n", vbl_version());
        return STATUS_OK;
    }
    int used = !command ? 0 : strchr(command->name, ' ') ? 2 : 1;
    bool is_whole = command && command->run;
    if (!is_whole && args->word_count > used)
        return unknown_command(command, args->words[used]);
    if (!is_whole || args->help) {
        show_help(args->help ? stdout : stderr, command);
        return args->help ? STATUS_OK : STATUS_MISUSE;
    }

    option_set foreign = args->given & ~(command->options | COMMON_OPTIONS);
    if (foreign)
        return misuse("%s has no option --%s", command->name, args_name(foreign));
    if (args_check(args) != STATUS_OK)
        return STATUS_MISUSE;
    const struct operands *operands = command->operands;
    int count = args->word_count - used;
    if (count > operands->most)
        return misuse("%s takes %s; '%s' is extra", command->name, operands->usage,
                      args->words[used + operands->most]);
    if (count < operands->least)
        return misuse("%s needs %s", command->name, operands->in_words);
    args->address = count > 0 ? args->words[used] : NULL;
    args->target = count > 1 ? args->words[used + 1] : NULL;
    args->operands = args->words + used;
    args->operand_count = count;

    /* The commands that have metrics are the servers. */
    if ((command->options & OPT(METRICS)) || command->run == run_connect)
        report_never_wait();
    check_variables();
    if (execs)
        return command->run(&(struct session){.args = args});
    result_choose(args->json);
    struct session session;
    int status = session_open(&session, args, command->run == run_doctor ? doctor_step : NULL);
    if (status == STATUS_OK) {
        status = command->run(&session);
        session_close(&session);
    }
    return status;
}

int main(int argc, char **argv)
{
    struct args args;
    args_parse(&args, argc, argv);
    int status = run(&args);
    if (fflush(stdout) != 0 || ferror(stdout))
        status = fail("cannot write to standard output");
    log_finish();
    /* It was caught only to tell the peers and to tidy up. */
    if (caught_signal() == SIGHUP) {
        signal(SIGHUP, SIG_DFL);
        raise(SIGHUP);
    }
    return status;
}
