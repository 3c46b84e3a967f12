/* Everything that goes to standard output. A command gives its result both ways, and only the
 * way that the user chose is printed. */
#ifndef CLI_RESULT_H
#define CLI_RESULT_H

#include <stdint.h>

#include "report.h"

void result_choose(bool json);

/* One line for people. */
PRINTF_LIKE(1) void text(const char *format, ...);

/* `key` is NULL at the top and in an array. `bracket` is one of {[ or }]. */
void json_open(const char *key, char bracket);
void json_close(char bracket);
void json_string(const char *key, const char *value);
void json_count(const char *key, uint64_t value);
void json_number(const char *key, double value);
void json_bool(const char *key, bool value);
void json_null(const char *key);

#endif
