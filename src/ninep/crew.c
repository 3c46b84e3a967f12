#include "crew.h"

#include <sched.h>
#include <signal.h>
#include <sys/stat.h>
#include <time.h>

#define TICK MS
#define IDLE_TICKS 20

static void hand_back(struct crew *crew, struct job *job)
{
    if (vbl_list_empty(&crew->done))
        vbl_wake(crew->loop);
    vbl_list_append(&crew->done, &job->node);
}

bool vbl_9p_crew_do(struct crew *crew, struct job *job)
{
    crew->current = job;
    unsigned turn = atomic_fetch_add(&crew->turn, 1) + 1;
    if (atomic_load(&crew->dozing)) {
        pthread_mutex_lock(&crew->lock);
        atomic_store(&crew->dozing, false);
        pthread_cond_signal(&crew->alarm);
        pthread_mutex_unlock(&crew->lock);
    }
    crew->run(job);
    if (atomic_compare_exchange_strong(&crew->turn, &turn, turn + 1))
        return true;
    pthread_mutex_lock(&crew->lock);
    hand_back(crew, job);
    pthread_mutex_unlock(&crew->lock);
    return false;
}

void vbl_9p_crew_hand_off(struct crew *crew, struct job *job)
{
    pthread_mutex_lock(&crew->lock);
    vbl_list_append(&crew->waiting, &job->node);
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_signal(&crew->work);
}

void vbl_9p_crew_collect(struct crew *crew, struct vbl_list *done)
{
    vbl_list_init(done);
    pthread_mutex_lock(&crew->lock);
    VBL_EACH (job, struct job, &crew->done, node)
        vbl_list_move(done, &job->node);
    pthread_mutex_unlock(&crew->lock);
}

/* ---- The parts that a thread plays. Each is called with the lock held. ---- */

static void end(struct crew *crew)
{
    crew->over = true;
    pthread_cond_broadcast(&crew->work);
    pthread_cond_broadcast(&crew->alarm);
}

static void lead(struct crew *crew, struct job *left)
{
    pthread_cond_signal(&crew->work); /* for the next watcher */
    pthread_mutex_unlock(&crew->lock);
    bool over = crew->lead(crew, left);
    pthread_mutex_lock(&crew->lock);
    if (over)
        end(crew);
}

static void wait_a_tick(struct crew *crew)
{
    uint64_t then = vbl_9p_clock() + TICK;
    struct timespec time = {(time_t)(then / (1000 * MS)), (long)(then % (1000 * MS))};
    while (!crew->over &&
           pthread_cond_clockwait(&crew->alarm, &crew->lock, CLOCK_MONOTONIC, &time) == 0)
        ;
}

/* An idle server has no ticks: the leader's next job ends the doze. */
static void doze(struct crew *crew, unsigned turn)
{
    atomic_store(&crew->dozing, true);
    while (!crew->over && atomic_load(&crew->dozing) && atomic_load(&crew->turn) == turn)
        pthread_cond_wait(&crew->alarm, &crew->lock);
    atomic_store(&crew->dozing, false);
}

static void watch(struct crew *crew)
{
    crew->has_watcher = true;
    /* The signal that woke this thread may have been a job's. */
    if (!vbl_list_empty(&crew->waiting))
        pthread_cond_signal(&crew->work);
    for (int idle = 0; !crew->over;) {
        unsigned turn = atomic_load(&crew->turn);
        wait_a_tick(crew);
        if (turn % 2 == 0) {
            idle = atomic_load(&crew->turn) == turn ? idle + 1 : 0;
            if (idle >= IDLE_TICKS)
                doze(crew, turn);
        } else if (atomic_compare_exchange_strong(&crew->turn, &turn, turn + 1)) {
            crew->has_watcher = false;
            lead(crew, crew->current);
            return;
        }
    }
}

static void work(struct crew *crew)
{
    struct job *job = VBL_POP(struct job, &crew->waiting, node);
    pthread_mutex_unlock(&crew->lock);
    crew->run(job);
    pthread_mutex_lock(&crew->lock);
    hand_back(crew, job);
}

static void *serve(void *argument)
{
    struct crew *crew = argument;
    /* The modes that clients send have had their own umask applied. */
    if (unshare(CLONE_FS) == 0)
        umask(0);
    pthread_mutex_lock(&crew->lock);
    while (!crew->over) {
        if (crew->begun && !crew->has_leader) {
            crew->has_leader = true;
            lead(crew, NULL);
        } else if (crew->begun && !crew->has_watcher) {
            watch(crew);
        } else if (!vbl_list_empty(&crew->waiting)) {
            work(crew);
        } else {
            pthread_cond_wait(&crew->work, &crew->lock);
        }
    }
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

int vbl_9p_crew_start(struct crew *crew)
{
    int wanted = crew->size + 2, error = 0;
    if (!(crew->threads = calloc((size_t)wanted, sizeof *crew->threads)))
        return NO_MEMORY();
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->work, NULL);
    pthread_cond_init(&crew->alarm, NULL);
    vbl_list_init(&crew->waiting);
    vbl_list_init(&crew->done);
    crew->over = false;

    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (crew->count = 0; crew->count < wanted && !error; crew->count += !error)
        error = pthread_create(&crew->threads[crew->count], NULL, serve, crew);
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    pthread_mutex_lock(&crew->lock);
    crew->begun = !error;
    if (error)
        end(crew);
    pthread_cond_signal(&crew->work);
    pthread_mutex_unlock(&crew->lock);
    if (!error)
        return 0;
    vbl_9p_crew_join(crew);
    return FAIL(-error, "cannot start %d threads: %s (ask for fewer, or raise ulimit -u)", wanted,
                strerror(error));
}

void vbl_9p_crew_join(struct crew *crew)
{
    while (crew->count)
        pthread_join(crew->threads[--crew->count], NULL);
    free(crew->threads);
    crew->threads = NULL;
    pthread_cond_destroy(&crew->alarm);
    pthread_cond_destroy(&crew->work);
    pthread_mutex_destroy(&crew->lock);
}
