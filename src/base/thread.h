/* The library's own threads have all signals blocked, because those belong to the program. */
#pragma once

#include <pthread.h>

/* Returns an errno. */
int vbl_thread_start(pthread_t *thread, void *(*run)(void *context), void *context);
/* Starts a detached one. If that fails, it calls `instead`, which may be NULL, with the signals
 * blocked too. */
int vbl_spawn(void *(*run)(void *unused), void (*instead)(void));
