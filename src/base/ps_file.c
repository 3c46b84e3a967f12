#include "base/ps_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/system.h"

#define MAX_ROWS (1U << 17) /* Further connections are not listed. */
#define FIRST_ROWS 6U
#define FIRST_FD 3 /* A daemon may still print to a lower one that it has closed. */

static size_t size_for(uint32_t rows)
{
    return sizeof(struct vbl_ps_table) + rows * sizeof(struct vbl_ps_row);
}

static bool grow(struct vbl_ps_file *file, int fd)
{
    uint32_t room = VBL_MIN(VBL_MAX(2 * file->room, FIRST_ROWS), MAX_ROWS);
    /* The program may have closed the descriptor, and have another file there. */
    if (room == file->room || fcntl(fd, F_GET_SEALS) != file->seals ||
        vbl_check_file_size("", size_for(room), &(struct vbl_error){0}) ||
        ftruncate(fd, (off_t)size_for(room)))
        return false;
    file->room = room;
    return true;
}

/* It is mapped at its largest size, so that rows never move. */
int vbl_ps_file_open(struct vbl_ps_file *file)
{
    *file = (struct vbl_ps_file){0};
    int fd = memfd_create(VBL_PS_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && fd < FIRST_FD)
        fd = vbl_close_failed(fd, fcntl(fd, F_DUPFD_CLOEXEC, FIRST_FD));
    bool is_sealed = fd >= 0 && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);
    file->seals = is_sealed ? fcntl(fd, F_GET_SEALS) : 0;
    void *table = is_sealed && grow(file, fd)
                      ? mmap(NULL, size_for(MAX_ROWS), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                      : MAP_FAILED;
    if (table == MAP_FAILED)
        return vbl_close_failed(fd, -1);
    madvise(table, size_for(MAX_ROWS), MADV_DONTDUMP);
    file->table = table;
    file->table->head = (struct vbl_ps_head){.version = VBL_PS_VERSION, .pid = (uint32_t)getpid()};
    return fd;
}

void vbl_ps_file_close(struct vbl_ps_file *file)
{
    if (file->table)
        munmap(file->table, size_for(MAX_ROWS));
    file->table = NULL;
}

struct vbl_ps_row *vbl_ps_file_take(struct vbl_ps_file *file, int fd)
{
    if (!file->table || (!file->free && file->used == file->room && !grow(file, fd)))
        return NULL;
    struct vbl_ps_row *row = &file->table->rows[file->free ? file->free - 1 : file->used++];
    /* Another process can write here. */
    uint32_t next = *(volatile uint32_t *)&row->number;
    file->free = file->free && next <= file->used ? next : 0;
    file->table->head.rows = file->used;
    return memset(row, 0, sizeof *row);
}

void vbl_ps_file_give(struct vbl_ps_file *file, struct vbl_ps_row *row)
{
    row->state = VBL_PS_FREE;
    row->number = file->free;
    file->free = (uint32_t)(row - file->table->rows) + 1;
}
