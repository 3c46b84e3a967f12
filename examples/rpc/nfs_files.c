#include "nfs_files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct file files[MOST_FILES];
uint64_t bytes_used, files_used;

static uint64_t generation;
static size_t slots_used; /* none after these has ever held a file */

nfs3_time time_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (nfs3_time){(u_int)now.tv_sec, (u_int)now.tv_nsec};
}

void file_touch(struct file *file)
{
    file->attributes.modified = file->attributes.changed = time_now();
}

void files_init(void)
{
    struct file *root;
    /* So that the handles of an earlier run are stale. */
    generation = (uint64_t)time_now().seconds << 16;
    file_make(files, "", NFS3_FOLDER, &root);
    files->attributes.mode = 01777;
}

/* A handle is the file's id, which is never used again and tells its slot. */
struct file *file_by_handle(const nfs3_handle *handle)
{
    uint64_t id = 0;
    if (handle->nfs3_handle_len == sizeof id)
        memcpy(&id, handle->nfs3_handle_val, sizeof id);
    struct file *file = &files[id % MOST_FILES];
    return id && file->attributes.id == id ? file : NULL;
}

struct file *file_next(const struct file *folder, uint64_t after)
{
    for (uint64_t slot = after; slot < slots_used - 1; slot++)
        if (files[slot + 1].folder == folder)
            return &files[slot + 1];
    return NULL;
}

nfs3_status file_find(const nfs3_place *place, struct file **folder, struct file **file)
{
    *file = NULL;
    if (!(*folder = file_by_handle(&place->folder)))
        return NFS3ERR_STALE;
    if ((*folder)->attributes.type != NFS3_FOLDER)
        return NFS3ERR_NOTDIR;
    if (strlen(place->name) > NFS3_NAME_MAX)
        return NFS3ERR_NAMETOOLONG;
    if (!*place->name || strchr(place->name, '/'))
        return NFS3ERR_INVAL;
    if (strcmp(place->name, ".") == 0 || strcmp(place->name, "..") == 0) {
        *file = place->name[1] ? (*folder)->folder : *folder;
        return NFS3_OK;
    }
    for (*file = files; (*file = file_next(*folder, (uint64_t)(*file - files)));)
        if (strcmp((*file)->name, place->name) == 0)
            return NFS3_OK;
    return NFS3ERR_NOENT;
}

void file_move(struct file *file, struct file *folder, const char *name)
{
    if (file->folder)
        file_touch(file->folder);
    file_touch(folder);
    file->folder = folder;
    snprintf(file->name, sizeof file->name, "%s", name);
}

nfs3_status file_make(struct file *folder, const char *name, nfs3_type type, struct file **file)
{
    size_t slot = 0;
    while (slot < MOST_FILES && files[slot].attributes.id)
        slot++;
    if (slot == MOST_FILES)
        return NFS3ERR_NOSPC;
    slots_used += slot == slots_used;
    files_used++;
    struct file *made = *file = &files[slot];
    *made = (struct file){.attributes = {.type = type,
                                         .mode = type == NFS3_FOLDER ? 0755 : 0644,
                                         .links = 1,
                                         .id = ++generation * MOST_FILES + slot,
                                         .accessed = time_now()},
                          .handle = {sizeof made->attributes.id, (char *)&made->attributes.id}};
    file_touch(made);
    file_move(made, folder, name);
    return NFS3_OK;
}

nfs3_status file_remove(struct file *file, nfs3_type type)
{
    if (file->attributes.type != type)
        return type == NFS3_FOLDER ? NFS3ERR_NOTDIR : NFS3ERR_ISDIR;
    if (file == files || file_next(file, 0))
        return NFS3ERR_NOTEMPTY;
    file_touch(file->folder);
    bytes_used -= file->attributes.size;
    files_used--;
    free(file->data);
    *file = (struct file){0};
    return NFS3_OK;
}

nfs3_status file_resize(struct file *file, uint64_t size)
{
    uint64_t old = file->attributes.size;
    if (file->attributes.type != NFS3_FILE)
        return NFS3ERR_ISDIR;
    if (size > MOST_BYTES)
        return NFS3ERR_FBIG;
    char *data = bytes_used - old + size <= MOST_BYTES ? realloc(file->data, size + 1) : NULL;
    if (!data)
        return NFS3ERR_NOSPC;
    if (size > old)
        memset(data + old, 0, size - old);
    file->data = data;
    file->attributes.size = file->attributes.used = size;
    bytes_used += size - old;
    file_touch(file);
    return NFS3_OK;
}

static void set_time(nfs3_time *time, const nfs3_new_time *given)
{
    if (given->source != NFS3_KEEP_TIME)
        *time = given->source == NFS3_CLIENT_TIME ? given->nfs3_new_time_u.time : time_now();
}

nfs3_status file_set(struct file *file, const nfs3_settings *settings)
{
    nfs3_attributes *attributes = &file->attributes;
    nfs3_status status = settings->size ? file_resize(file, *settings->size) : NFS3_OK;
    if (status != NFS3_OK)
        return status;
    attributes->mode = settings->mode ? *settings->mode & 07777 : attributes->mode;
    attributes->uid = settings->uid ? *settings->uid : attributes->uid;
    attributes->gid = settings->gid ? *settings->gid : attributes->gid;
    set_time(&attributes->accessed, &settings->accessed);
    set_time(&attributes->modified, &settings->modified);
    attributes->changed = time_now();
    return NFS3_OK;
}
