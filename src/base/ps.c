#include "base/ps.h"

#include "base/loop.h"

const _Atomic uint32_t vbl_ps_no_level;
static struct vbl_ps_file file;
static int fd;
static size_t loops;

static void reset_in_child(void)
{
    file.table = NULL;
    loops = 0;
}

VBL_GLOBAL(guard, reset_in_child);

const _Atomic uint32_t *vbl_ps_join(void)
{
    pthread_mutex_lock(&guard.lock);
    loops++;
    if (!file.table && (fd = vbl_ps_file_open(&file)) >= 0)
        vbl_own(fd);
    const _Atomic uint32_t *level = file.table ? &file.table->head.log_level : &vbl_ps_no_level;
    pthread_mutex_unlock(&guard.lock);
    return level;
}

void vbl_ps_leave(void)
{
    pthread_mutex_lock(&guard.lock);
    if (!--loops && file.table) {
        vbl_ps_file_close(&file);
        vbl_close_fd(&fd);
    }
    pthread_mutex_unlock(&guard.lock);
}

struct vbl_ps_row *vbl_ps_take(void)
{
    pthread_mutex_lock(&guard.lock);
    struct vbl_ps_row *row = vbl_ps_file_take(&file, fd);
    pthread_mutex_unlock(&guard.lock);
    return row;
}

void vbl_ps_give(struct vbl_ps_row *row)
{
    if (!row)
        return;
    pthread_mutex_lock(&guard.lock);
    vbl_ps_file_give(&file, row);
    pthread_mutex_unlock(&guard.lock);
}
