/* The pages of help. Bash completion and packaging/manual.py read them too. */
#include <ctype.h>
#include <string.h>

#include "main.h"
#include "report.h"
#include "spelling.h"

#define WIDTH 80
#define DEFAULT "(default: " /* No line ends with it. */

static const char top_examples[] = "  verbline help connect\n"
                                   "  verbline listen :7471 --echo\n";

static const char addresses[] =
    "  HOST:PORT            the best path: shared memory, then RDMA, then TCP\n"
    "  rdma://HOST:PORT     that path only; likewise tcp://HOST:PORT and shm://NAME\n"
    "  tcp+raw://HOST:PORT  plain TCP, for a peer that is not verbline\n"
    "  HOST is a name, an IPv4 address or [an IPv6 address]. A listener without one\n"
    "  takes every address, and port 0 picks a free port.\n";

/* The text starts in column `indent`, and so do its later lines. A newline starts a paragraph. */
static void wrap(FILE *out, const char *text, int indent)
{
    for (int column = indent; *text;) {
        int kept = strncmp(text, DEFAULT, strlen(DEFAULT)) ? 0 : (int)strlen(DEFAULT);
        int length = kept + (int)strcspn(text + kept, " \n");
        if (column > indent && column + 1 + length >= WIDTH)
            column = fprintf(out, "\n%*s", indent, "") - 1;
        column += fprintf(out, "%s%.*s", column > indent ? " " : "", length, text);
        text += length;
        if (*text == '\n')
            column = fprintf(out, "\n\n%*s", indent, "") - 2;
        text += *text != 0;
    }
    fputc('\n', out);
}

static void describe(FILE *out, const struct command *command)
{
    fprintf(out, "\n%c%s.\n", toupper((unsigned char)*command->summary), command->summary + 1);
    if (command->details) {
        fputc('\n', out);
        wrap(out, command->details, 0);
    }
}

static void list_commands(FILE *out, const struct command *group)
{
    if (group) {
        fprintf(out, "Usage: verbline %s COMMAND [OPTION...] [OPERAND...]\n", group->name);
        describe(out, group);
    } else {
        fputs("Usage: verbline COMMAND [OPTION...] [OPERAND...]\n"
              "       verbline help [COMMAND]\n       verbline --version\n",
              out);
    }
    fputs("\nCommands:\n", out);
    for (const struct command *row = all_commands(); row->name; row++)
        if (is_member(row, group))
            fprintf(out, "  %-11s%s\n", group ? strchr(row->name, ' ') + 1 : row->name,
                    row->summary);
}

static void list_options(FILE *out, const struct command *command)
{
    fprintf(out, "Usage: verbline %s [OPTION...] %s\n", command->name, command->operands->usage);
    describe(out, command);
    fputs("\nOptions:\n", out);
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        if ((command->options | COMMON_OPTIONS) & (option_set)1 << id)
            wrap(out, args_meaning(id, command->name), args_show(out, id));
    if ((command->options & LINK_OPTIONS) == LINK_OPTIONS)
        fprintf(out, "\nAddresses:\n%s", addresses);
}

void show_help(FILE *out, const struct command *command)
{
    if (command && command->run)
        list_options(out, command);
    else
        list_commands(out, command);
    fprintf(out, "\nExamples:\n%s", command ? command->examples : top_examples);
}

int unknown_command(const struct command *group, const char *word)
{
    struct guess guess = {.typed = word, .length = strlen(word)};
    if (!group) {
        guess_consider(&guess, "help", "help");
        guess_consider(&guess, "version", "--version");
    }
    for (const struct command *row = all_commands(); row->name; row++) {
        const char *space = strchr(row->name, ' ');
        if (!group || is_member(row, group))
            guess_consider(&guess, space ? space + 1 : row->name, row->name);
    }
    return misuse("unknown command '%s%s%s'%s", group ? group->name : "", group ? " " : "", word,
                  guess_text(&guess, ""));
}
