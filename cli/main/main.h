/* The parts of the way from a command line to a command. */
#ifndef CLI_MAIN_H
#define CLI_MAIN_H

#include "commands.h"

/* table.c: all the commands and groups, and then an empty row. */
const struct command *all_commands(void);

/* The command that the first words name, or else the group, or else NULL. */
const struct command *find_command(char **words, int count);

/* Whether it is one of the group's commands. Without a group, whether its name is one word. */
bool is_member(const struct command *command, const struct command *group);

/* help.c: shows the page of a command or a group, or with NULL the top page. */
void show_help(FILE *out, const struct command *command);

/* Says that the group, or the top if that is NULL, has no such command. Returns STATUS_MISUSE. */
int unknown_command(const struct command *group, const char *word);

/* variables.c: warns of each VERBLINE_ variable that means nothing. */
void check_variables(void);

#endif
