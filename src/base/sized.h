/* Structs that start with their own size, so that either side of the API may be the newer. */
#ifndef VBL_SIZED_H
#define VBL_SIZED_H

#include <stddef.h>

/* Fills ours from the caller's, which may be NULL. Fields that we do not know must be zero. */
int vbl_sized_in(void *ours, size_t our_size, const void *theirs);

/* Fills the caller's from ours, and zeroes the fields that we do not know. */
int vbl_sized_out(void *theirs, const void *ours, size_t our_size);

#endif
