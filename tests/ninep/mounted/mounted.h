/* Checks that run on a kernel's mount. Each exits with a reason if it fails. */
#ifndef MOUNTED_H
#define MOUNTED_H

__attribute__((noreturn, format(printf, 1, 2))) void die(const char *format, ...);

/* Does the same random operations in two empty directories, and compares every result. */
void compare_operations(const char *mounted, const char *local, unsigned seed, int steps);

#endif
