/* The names and versions by which a client knows its files. A client moves its fids along with its
 * own renames and removals, so those change its names here too. Anyone else's leave them. */
#include <search.h>
#include <unistd.h>

#include "directory.h"

#define NAME_BYTES_MAX (128 * MIB) /* for each client */

/* ---- Clients ---- */

static struct client *find_client(const vbl_9p_directory *directory, uint64_t id)
{
    VBL_EACH (client, struct client, &directory->clients, node) {
        if (client->id == id)
            return client;
    }
    return NULL;
}

struct client *vbl_9p_directory_client_get(vbl_9p_directory *directory, uint64_t id)
{
    pthread_mutex_lock(&directory->lock);
    struct client *client = find_client(directory, id);
    if (!client && (client = calloc(1, sizeof *client))) {
        client->id = id;
        client->root.users = 1;
        vbl_list_init(&client->owners);
        pthread_mutex_init(&client->lock, NULL);
        pthread_mutex_init(&client->locking, NULL);
        vbl_list_append(directory->clients.next, &client->node);
    }
    if (client)
        client->files++;
    pthread_mutex_unlock(&directory->lock);
    return client;
}

void vbl_9p_directory_client_share(vbl_9p_directory *directory, struct client *client)
{
    pthread_mutex_lock(&directory->lock);
    client->files++;
    pthread_mutex_unlock(&directory->lock);
}

void vbl_9p_directory_client_put(vbl_9p_directory *directory, struct client *client)
{
    pthread_mutex_lock(&directory->lock);
    if (!--client->files) {
        vbl_list_unlink(&client->node);
        pthread_mutex_destroy(&client->lock);
        pthread_mutex_destroy(&client->locking);
        free(client);
    }
    pthread_mutex_unlock(&directory->lock);
}

/* ---- Names ---- */

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare_names(const void *first, const void *second)
{
    const struct name *a = first, *b = second;
    int order = ORDER((uintptr_t)a->parent, (uintptr_t)b->parent);
    return order ? order : strcmp(a->text, b->text);
}

static size_t bytes_of(const char *text)
{
    return sizeof(struct name) + strlen(text) + 1;
}

static void put_name(struct client *client, struct name *name)
{
    while (name && !--name->users) {
        struct name *parent = name->parent;
        if (parent)
            tdelete(name, &client->names, compare_names);
        client->name_bytes -= bytes_of(name->text);
        free(name->text);
        free(name);
        name = parent;
    }
}

static struct name *find_or_add(struct client *client, struct name *parent, const char *text)
{
    struct name key = {.parent = parent, .text = (char *)text};
    struct name **found = tfind(&key, &client->names, compare_names);
    if (found || client->name_bytes + bytes_of(text) > NAME_BYTES_MAX)
        return found ? *found : NULL;
    struct name *name = malloc(sizeof *name);
    if (!name)
        return NULL;
    *name = (struct name){.parent = parent, .text = strdup(text)};
    if (!name->text || !tsearch(name, &client->names, compare_names)) {
        free(name->text);
        free(name);
        return NULL;
    }
    parent->users++;
    client->name_bytes += bytes_of(text);
    return name;
}

int vbl_9p_name_get(struct client *client, struct name *from, const char *step, struct name **name)
{
    int code = 0;
    pthread_mutex_lock(&client->lock);
    if (!from || !step || strcmp(step, ".") == 0)
        *name = from;
    else if (strcmp(step, "..") == 0)
        *name = from->parent;
    else if (!(*name = find_or_add(client, from, step)))
        code = -ENOMEM;
    if (*name)
        (*name)->users++;
    pthread_mutex_unlock(&client->lock);
    return code;
}

static bool write_path(const struct file *file, char *path)
{
    size_t at = PATH_MAX;
    for (const struct name *name = file->name; name != &file->client->root; name = name->parent) {
        size_t length = name ? strlen(name->text) : 0;
        if (!name || name->changing || length >= at)
            return false;
        path[--at] = '/';
        memcpy(path + (at -= length), name->text, length);
    }
    size_t length = at < PATH_MAX ? PATH_MAX - at - 1 : 0;
    memmove(path, path + at, length);
    path[length] = 0;
    return true;
}

bool vbl_9p_name_path(const struct file *file, char *path)
{
    pthread_mutex_lock(&file->client->lock);
    bool written = write_path(file, path);
    pthread_mutex_unlock(&file->client->lock);
    return written;
}

int vbl_9p_name_begin(struct client *client, struct name *in, const char *text, struct name **name)
{
    int code = vbl_9p_name_get(client, in, text, name);
    pthread_mutex_lock(&client->lock);
    if (*name)
        (*name)->changing++;
    pthread_mutex_unlock(&client->lock);
    return code;
}

static void remove_name(struct client *client, struct name *name)
{
    if (!name || !name->parent)
        return;
    tdelete(name, &client->names, compare_names);
    put_name(client, name->parent);
    name->parent = NULL;
}

static void move_name(struct client *client, struct name *from, struct name *to)
{
    /* After someone else's renames, the names may have a directory going into itself. */
    const struct name *above = to;
    while (above && above != from)
        above = above->parent;
    struct name *parent = from && to && !above ? to->parent : NULL;
    if (parent)
        parent->users++;
    remove_name(client, from);
    remove_name(client, to);
    if (!parent)
        return;
    char *text = from->text;
    from->text = to->text;
    to->text = text;
    from->parent = parent;
    if (!tsearch(from, &client->names, compare_names)) {
        from->parent = NULL;
        put_name(client, parent);
    }
}

void vbl_9p_name_end(struct client *client, struct name *from, struct name *to, bool happened)
{
    struct name *both[] = {from, to};
    pthread_mutex_lock(&client->lock);
    if (happened && from != to)
        move_name(client, from, to);
    for (size_t i = 0; i < COUNT(both); i++) {
        if (both[i])
            both[i]->changing--;
        put_name(client, both[i]);
    }
    pthread_mutex_unlock(&client->lock);
}

/* ---- Versions ---- */

/* A caching Linux takes two names for one file only if the second has the version that the first
 * had when it was looked up. Otherwise each gets a cache of its own, and one overwrites the other.
 * So a file with hard links keeps its version for as long as the client has a fid for it. */
struct known_inode {
    dev_t device;
    ino_t inode;
    size_t users;
    uint32_t version;
    bool linked;
};

static int compare_inodes(const void *first, const void *second)
{
    const struct known_inode *a = first, *b = second;
    return a->inode == b->inode ? ORDER(a->device, b->device) : ORDER(a->inode, b->inode);
}

/* Programs can set the modification time back, but not the time of the last change. */
static uint32_t version_now(const struct stat *s)
{
    const int64_t parts[] = {s->st_ctim.tv_sec, s->st_ctim.tv_nsec, s->st_mtim.tv_sec,
                             s->st_mtim.tv_nsec, s->st_size};
    uint64_t hash = 0;
    for (size_t i = 0; i < COUNT(parts); i++)
        hash = (hash ^ hash >> 32 ^ (uint64_t)parts[i]) * 0x9e3779b97f4a7c15U;
    return MAX((uint32_t)(hash >> 32), 1);
}

uint32_t vbl_9p_version(const struct file *file, const struct stat *status)
{
    if (!file || S_ISDIR(status->st_mode))
        return version_now(status);
    pthread_mutex_lock(&file->client->lock);
    file->known->linked |= status->st_nlink > 1;
    uint32_t version = file->known->linked ? file->known->version : version_now(status);
    pthread_mutex_unlock(&file->client->lock);
    return version;
}

static struct known_inode *get_inode(struct client *client, const struct stat *status)
{
    struct known_inode *made = malloc(sizeof *made), **found = NULL;
    if (made) {
        *made = (struct known_inode){
            .device = status->st_dev, .inode = status->st_ino, .version = version_now(status)};
        found = tsearch(made, &client->inodes, compare_inodes);
    }
    if (!found || *found != made)
        free(made);
    if (!found)
        return NULL;
    (*found)->users++;
    return *found;
}

static void put_inode(struct client *client, struct known_inode *known)
{
    if (known && !--known->users) {
        tdelete(known, &client->inodes, compare_inodes);
        free(known);
    }
}

static int set_inode(struct file *file, const struct stat *status, int fd)
{
    struct known_inode *known = get_inode(file->client, status);
    if (!known)
        return -ENOMEM;
    /* The number stays, because other requests may be using it. */
    int code = fd >= 0 && dup3(fd, file->path, O_CLOEXEC) < 0 ? vbl_9p_failure() : 0;
    put_inode(file->client, code ? known : file->known);
    if (!code) {
        file->known = known;
        file->device = status->st_dev;
        file->inode = status->st_ino;
        if (file->name)
            file->name->inode = status->st_ino;
    }
    return code;
}

int vbl_9p_file_set(struct file *file, const struct stat *status, const char *path, int fd)
{
    char now[PATH_MAX];
    /* The last close of a deleted file may take long, so it is left until after the lock. */
    int old = fd < 0 ? -1 : fcntl(file->path, F_DUPFD_CLOEXEC, 0);
    pthread_mutex_lock(&file->client->lock);
    bool moved = path && (!write_path(file, now) || strcmp(now, path) != 0);
    int code = moved ? -EBUSY : set_inode(file, status, fd);
    pthread_mutex_unlock(&file->client->lock);
    if (old >= 0)
        close(old);
    return code;
}

void vbl_9p_file_unset(struct file *file)
{
    pthread_mutex_lock(&file->client->lock);
    put_inode(file->client, file->known);
    put_name(file->client, file->name);
    pthread_mutex_unlock(&file->client->lock);
}
