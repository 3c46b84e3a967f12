/* Units, errors and the clock. */
#ifndef VBL_9P_COMMON_H
#define VBL_9P_COMMON_H

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <verbline/9p.h>

#include "common/last_error.h"
#include "common/list.h"
#include "common/sized.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define US ((uint64_t)1000)
#define MS (1000 * US)
#define COUNT(array) (sizeof(array) / sizeof(__typeof__(*(array))))
#define TEXT_MAX 512

/* vbl_fail, with a result that the compiler can see. */
#define FAIL(code, ...) (vbl_fail(code, __VA_ARGS__), (code))
#define NO_MEMORY() FAIL(-ENOMEM, "out of memory")

/* In nanoseconds. */
uint64_t vbl_9p_clock(void);

#endif
