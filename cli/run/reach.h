/* Which programs a preloaded library cannot reach. */
#ifndef CLI_RUN_REACH_H
#define CLI_RUN_REACH_H

/* Returns what keeps it from the program that execvp would run, as in "it is ...", or NULL. */
const char *out_of_reach(const char *name);

#endif
