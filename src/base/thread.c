#include "base/thread.h"

#include <signal.h>

static int start_thread(pthread_t *thread, void *(*run)(void *context), void *context,
                        void (*instead)(void))
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, context);
    if (failure && instead)
        instead();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

int vbl_thread_start(pthread_t *thread, void *(*run)(void *context), void *context)
{
    return start_thread(thread, run, context, NULL);
}

int vbl_spawn(void *(*run)(void *unused), void (*instead)(void))
{
    pthread_t thread;
    int failure = start_thread(&thread, run, NULL, instead);
    if (!failure)
        pthread_detach(thread);
    return failure;
}
