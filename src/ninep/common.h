/* Errors, option structs and the clock. */
#ifndef VBL_9P_COMMON_H
#define VBL_9P_COMMON_H

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <verbline/9p.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define US ((uint64_t)1000)
#define MS (1000 * US)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define TEXT_MAX 512

/* Sets what vbl_9p_last_error reports. The arguments may point into that. */
__attribute__((format(printf, 1, 2))) void vbl_9p_explain(const char *format, ...);

#define FAIL(code, ...) (vbl_9p_explain(__VA_ARGS__), (code))
#define NO_MEMORY() FAIL(-ENOMEM, "out of memory")

/* Passes on the result of a call to the core, with its sentence. */
int vbl_9p_from_core(int code);

/* Between a caller's struct, which starts with its size, and ours. NULL comes in as zeros. */
int vbl_9p_sized_in(void *ours, size_t our_size, const void *theirs);
int vbl_9p_sized_out(void *theirs, const void *ours, size_t our_size);

/* In nanoseconds. */
uint64_t vbl_9p_clock(void);

#endif
