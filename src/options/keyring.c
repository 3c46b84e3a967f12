/* A keyring has the keys of some files, and outlives its handle while anything else has it. */
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "options/settings.h"

struct vbl_keyring {
    atomic_size_t users;
    pthread_mutex_t lock;      /* It guards the rest. */
    struct vbl_keys accepted;  /* Only a reload changes these, so that it is all or nothing. */
    struct vbl_key dialled;    /* This is the first file's, as it last was. */
    char *files[VBL_KEYS_MAX]; /* They are absolute, and NULL for a pipe, which has been used up. */
};

static bool is_file(const char *name)
{
    struct stat status;
    return !stat(name, &status) && S_ISREG(status.st_mode);
}

/* Its links stay links, since they may change. */
static int make_absolute(const char *file, char **absolute)
{
    char folder[PATH_MAX] = "", name[2 * PATH_MAX];
    if (*file != '/' && !getcwd(folder, sizeof folder))
        return vbl_error_errno(vbl_thread_error(), "find the folder of the key file %s", file);
    vbl_print(name, sizeof name, "%s%s%s", folder, *folder ? "/" : "", file);
    return (*absolute = strdup(name)) ? 0 : VBL_NO_MEMORY();
}

static int add(vbl_keyring *keyring, const char *file, const struct vbl_key *key)
{
    char *absolute = NULL;
    int code = is_file(file) ? make_absolute(file, &absolute) : 0;
    if (code)
        return code;
    pthread_mutex_lock(&keyring->lock);
    struct vbl_keys *keys = &keyring->accepted;
    if (keys->count == VBL_KEYS_MAX) {
        code = VBL_FAIL(-ENOSPC, "a keyring takes at most %d keys", VBL_KEYS_MAX);
        free(absolute);
    } else {
        keyring->files[keys->count] = absolute;
        keys->at[keys->count++] = *key;
        keyring->dialled = *keys->at;
    }
    pthread_mutex_unlock(&keyring->lock);
    return code;
}

int vbl_keyring_of(const char *file, const struct vbl_key *key, vbl_keyring **keyring)
{
    vbl_keyring *made = calloc(1, sizeof *made);
    if (!made)
        return VBL_NO_MEMORY();
    made->users = 1;
    pthread_mutex_init(&made->lock, NULL);
    int code = add(made, file, key);
    if (code)
        vbl_keyring_close(made);
    else
        *keyring = made;
    return code;
}

static int read_named(const char *file, struct vbl_key *key)
{
    return file ? vbl_key_read(file, key, vbl_thread_error())
                : VBL_FAIL(-EINVAL, "a keyring takes the name of a key file");
}

int vbl_keyring_add(vbl_keyring *keyring, const char *file)
{
    VBL_WIPED_KEYS struct vbl_keys read;
    int code = read_named(file, read.at);
    return code ? code : add(keyring, file, read.at);
}

int vbl_keyring_open(vbl_keyring **keyring, const char *file)
{
    VBL_WIPED_KEYS struct vbl_keys read;
    int code = read_named(file, read.at);
    return code ? code : vbl_keyring_of(file, read.at, keyring);
}

vbl_keyring *vbl_keyring_share(vbl_keyring *keyring)
{
    if (keyring)
        keyring->users++;
    return keyring;
}

void vbl_keyring_close(vbl_keyring *keyring)
{
    if (!keyring || --keyring->users)
        return;
    for (size_t i = 0; i < keyring->accepted.count; i++)
        free(keyring->files[i]);
    pthread_mutex_destroy(&keyring->lock);
    explicit_bzero(keyring, sizeof *keyring);
    free(keyring);
}

void vbl_keyring_keys(vbl_keyring *keyring, struct vbl_keys *keys)
{
    pthread_mutex_lock(&keyring->lock);
    *keys = keyring->accepted;
    pthread_mutex_unlock(&keyring->lock);
}

/* Opening a pipe that has taken a file's place could block. */
static int read_again(const char *file, struct vbl_key *key, struct vbl_error *error)
{
    struct stat status;
    if (file && !stat(file, &status) && !S_ISREG(status.st_mode))
        return vbl_error_set(error, -EINVAL, "the key file %s is no longer a plain file", file);
    return file ? vbl_key_read(file, key, error) : 0;
}

/* The files are read without the lock, so that a slow disk holds up no handshake. */
int vbl_keyring_refresh(vbl_keyring *keyring, struct vbl_error *error)
{
    VBL_WIPED_KEYS struct vbl_keys keys;
    vbl_keyring_keys(keyring, &keys);
    for (size_t i = 0; i < keys.count; i++)
        if (read_again(keyring->files[i], &keys.at[i], error))
            return error->code;
    pthread_mutex_lock(&keyring->lock);
    memcpy(keyring->accepted.at, keys.at, keys.count * sizeof *keys.at);
    keyring->dialled = *keys.at;
    pthread_mutex_unlock(&keyring->lock);
    return 0;
}

int vbl_keyring_reload(vbl_keyring *keyring)
{
    struct vbl_error error;
    return vbl_keyring_refresh(keyring, &error)
               ? VBL_FAIL(error.code, "%s; the old keys stay in force", error.text)
               : 0;
}

void vbl_keyring_read(vbl_keyring *keyring, struct vbl_key *key)
{
    bool fresh = *keyring->files && !read_again(*keyring->files, key, &(struct vbl_error){0});
    pthread_mutex_lock(&keyring->lock);
    if (fresh)
        keyring->dialled = *key;
    else
        *key = keyring->dialled;
    pthread_mutex_unlock(&keyring->lock);
}
