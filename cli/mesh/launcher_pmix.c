#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-conversion"
#include <pmix.h>
#pragma GCC diagnostic pop

#include "../report.h"
#include "launcher.h"

#define LIBRARY "libpmix.so.2"
#ifndef PMIX_FOLDER
#define PMIX_FOLDER ""
#endif

#define CALLS(X) X(Init) X(Finalize) X(Abort) X(Put) X(Commit) X(Get) X(Fence_nb) X(Error_string)
#define DECLARE(name) __typeof__ (&PMIx_##name)(name);
#define FIND(name) &&(pmix.name = (__typeof__(pmix.name))dlsym(library, "PMIx_" #name))

static struct {
    CALLS(DECLARE)
} pmix;

static pmix_proc_t self;
static atomic_bool fence_over;
static pmix_status_t fence_status;

static bool load(void)
{
    /* Global, because its plug-ins take their symbols from it. */
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    if (!library)
        library = dlopen(PMIX_FOLDER LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    if (library CALLS(FIND))
        return true;
    fail("mesh needs PMIx: %s (install libpmix2)", dlerror());
    return false;
}

static bool check(pmix_status_t status, const char *doing)
{
    if (status != PMIX_SUCCESS)
        fail("cannot %s through PMIx: %s (see whether the launcher and all ranks still run)", doing,
             pmix.Error_string(status));
    return status == PMIX_SUCCESS;
}

static pmix_status_t get_value(pmix_rank_t rank, const char *key, pmix_data_type_t type,
                               pmix_value_t *value)
{
    pmix_proc_t owner = self;
    pmix_value_t *found;
    owner.rank = rank;
    pmix_status_t status = pmix.Get(&owner, key, NULL, 0, &found);
    if (status != PMIX_SUCCESS)
        return status;
    *value = *found;
    free(found);
    return value->type == type ? PMIX_SUCCESS : PMIX_ERR_TYPE_MISMATCH;
}

static bool put(const char *key, const void *data, size_t size)
{
    pmix_value_t value = {.type = PMIX_BYTE_OBJECT, .data.bo = {(char *)data, size}};
    return check(pmix.Put(PMIX_GLOBAL, key, &value), "publish data") &&
           check(pmix.Commit(), "publish data");
}

static void *get(unsigned rank, const char *key, size_t *size)
{
    pmix_value_t value;
    if (!check(get_value(rank, key, PMIX_BYTE_OBJECT, &value), "get another rank's data"))
        return NULL;
    *size = value.data.bo.size;
    return value.data.bo.bytes;
}

/* On PMIx's own thread. */
static void end_fence(pmix_status_t status, void *loop)
{
    fence_status = status;
    atomic_store(&fence_over, true);
    vbl_wake(loop);
}

static bool start_fence(vbl_loop *loop, bool share)
{
    static const pmix_info_t collect = {.key = PMIX_COLLECT_DATA,
                                        .value = {.type = PMIX_BOOL, .data.flag = true}};
    atomic_store(&fence_over, false);
    pmix_status_t status = pmix.Fence_nb(NULL, 0, share ? &collect : NULL, share, end_fence, loop);
    if (status != PMIX_OPERATION_SUCCEEDED)
        return check(status, "wait for the other ranks");
    end_fence(PMIX_SUCCESS, loop);
    return true;
}

static int fence_state(void)
{
    if (!atomic_load(&fence_over))
        return 0;
    return check(fence_status, "wait for the other ranks") ? 1 : -1;
}

static void end_job(void)
{
    pmix.Abort(STATUS_FAILED, "verbline mesh has lost a rank", NULL, 0);
}

static void leave(void)
{
    pmix.Finalize(NULL, 0);
}

bool launcher_join(struct launcher *launcher)
{
    /* Without a launcher PMIx would look for some other server, or make a job of one. */
    if (!getenv("PMIX_NAMESPACE")) {
        fail("mesh runs under a launcher that speaks PMIx (try mpirun -n 4 verbline mesh, or srun "
             "--mpi=pmix verbline mesh)");
        return false;
    }
    if (!load() || !check(pmix.Init(&self, NULL, 0), "reach the launcher"))
        return false;
    pmix_value_t all, here;
    if (!check(get_value(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE, PMIX_UINT32, &all),
               "count the ranks")) {
        leave();
        return false;
    }
    *launcher = (struct launcher){
        .rank = self.rank,
        .ranks = all.data.uint32,
        .on_one_host =
            get_value(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE, PMIX_UINT32, &here) == PMIX_SUCCESS &&
            here.data.uint32 == all.data.uint32,
        .put = put,
        .get = get,
        .start_fence = start_fence,
        .fence_state = fence_state,
        .end_job = end_job,
        .leave = leave,
    };
    return true;
}
