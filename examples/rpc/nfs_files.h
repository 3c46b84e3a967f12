/* The example NFS server's files, which live in memory. */
#ifndef NFS_FILES_H
#define NFS_FILES_H

#include <stdbool.h>

#include "nfs3.h"

#define MOST_FILES 4096
#define MOST_BYTES ((uint64_t)1 << 30)

struct file {
    nfs3_attributes attributes; /* an id of 0 is a free slot */
    nfs3_handle handle;
    struct file *folder;
    char name[NFS3_NAME_MAX + 1];
    char *data;
    uint64_t verifier; /* of an exclusive create */
};

/* The first is the root. A file keeps its slot, which is its place in a listing. */
extern struct file files[MOST_FILES];
extern uint64_t bytes_used, files_used;

void files_init(void);
nfs3_time time_now(void);

/* NULL if the handle is stale. */
struct file *file_by_handle(const nfs3_handle *handle);

/* Sets `folder` if it is one, and `file` if the name is in it. */
nfs3_status file_find(const nfs3_place *place, struct file **folder, struct file **file);

/* The next file in a folder after the slot `after`, or NULL. */
struct file *file_next(const struct file *folder, uint64_t after);

nfs3_status file_make(struct file *folder, const char *name, nfs3_type type, struct file **file);
void file_move(struct file *file, struct file *folder, const char *name);
nfs3_status file_remove(struct file *file, nfs3_type type);
nfs3_status file_resize(struct file *file, uint64_t size);
nfs3_status file_set(struct file *file, const nfs3_settings *settings);
void file_touch(struct file *file);

#endif
