#include "fids.h"

#include <sys/random.h>

static struct fid **bucket(const struct fids *fids, uint32_t number)
{
    return &fids->buckets[(number * fids->factor >> 32) & (fids->size - 1)];
}

struct fid *vbl_9p_fid_find(const struct fids *fids, uint32_t number)
{
    struct fid *fid = fids->size ? *bucket(fids, number) : NULL;
    while (fid && fid->number != number)
        fid = fid->next;
    return fid;
}

static void insert(struct fids *fids, struct fid *fid)
{
    struct fid **at = bucket(fids, fid->number);
    fid->next = *at;
    *at = fid;
    fids->count++;
}

static bool grow(struct fids *fids)
{
    struct fids larger = {.size = MAX(2 * fids->size, 64)};
    if (getrandom(&larger.factor, sizeof larger.factor, GRND_NONBLOCK) < 0)
        larger.factor = vbl_9p_clock() * 0x9e3779b97f4a7c15U;
    if (!(larger.buckets = calloc(larger.size, sizeof(struct fid *))))
        return false;
    for (size_t i = 0; i < fids->size; i++)
        for (struct fid *fid; (fid = fids->buckets[i]); insert(&larger, fid))
            fids->buckets[i] = fid->next;
    free(fids->buckets);
    *fids = larger;
    return true;
}

struct fid *vbl_9p_fid_add(struct fids *fids, uint32_t number)
{
    struct fid *fid = fids->count < fids->size || grow(fids) ? calloc(1, sizeof *fid) : NULL;
    if (fid) {
        fid->number = number;
        insert(fids, fid);
    }
    return fid;
}

void vbl_9p_fid_take(struct fids *fids, struct fid *fid)
{
    struct fid **at = bucket(fids, fid->number);
    while (*at != fid)
        at = &(*at)->next;
    *at = fid->next;
    fids->count--;
}

struct fid *vbl_9p_fids_take_idle(struct fids *fids)
{
    struct fid *taken = NULL;
    for (size_t i = 0; i < fids->size; i++) {
        for (struct fid **at = &fids->buckets[i], *fid; (fid = *at);) {
            if (fid->users) {
                at = &fid->next;
                continue;
            }
            *at = fid->next;
            fid->next = taken;
            taken = fid;
            fids->count--;
        }
    }
    return taken;
}

bool vbl_9p_fids_have_locked(const struct fids *fids)
{
    for (size_t i = 0; i < fids->size; i++)
        for (const struct fid *fid = fids->buckets[i]; fid; fid = fid->next)
            if (fid->has_locked)
                return true;
    return false;
}

void vbl_9p_fid_free(struct fid *fid)
{
    if (fid->identity && !--fid->identity->users)
        free(fid->identity);
    free(fid->xattr);
    free(fid);
}
