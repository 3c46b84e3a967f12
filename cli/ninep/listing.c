/* The names in a directory, within a limit on memory. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "remote.h"

#define LISTED_MAX ((size_t)256 << 20)
#define NAME_COST 32 /* in memory, besides its bytes */

int names_reserve(struct remote *remote, size_t size)
{
    if (remote->listed > LISTED_MAX)
        return -EOVERFLOW;
    remote->listed += size + NAME_COST;
    return 0;
}

int names_add(struct remote *remote, struct names *names, const char *name)
{
    if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return 0;
    int code = names_reserve(remote, strlen(name));
    if (code)
        return code;
    if (names->count == names->room) {
        char **more = reallocarray(names->at, 2 * names->room + 64, sizeof *more);
        if (!more)
            return -ENOMEM;
        names->at = more;
        names->room = 2 * names->room + 64;
    }
    if (!(names->at[names->count] = strdup(name)))
        return -ENOMEM;
    names->count++;
    return 0;
}

void names_free(struct remote *remote, struct names *names)
{
    for (size_t i = 0; i < names->count; i++) {
        remote->listed -= strlen(names->at[i]) + NAME_COST;
        free(names->at[i]);
    }
    free(names->at);
}

static int by_bytes(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static int read_names(struct remote *remote, uint32_t fid, struct names *names)
{
    struct vbl_9p_message reply;
    struct vbl_9p_entry entry = {0};
    int code = remote_call(remote, REQUEST(OPEN, .fid = fid, .flags = VBL_9P_O_RDONLY), NULL);
    for (int fruitless = 0; !code;) {
        size_t before = names->count;
        code = remote_call(
            remote,
            REQUEST(READDIR, .fid = fid, .offset = entry.next, .count = (uint32_t)remote->chunk),
            &reply);
        if (code || !reply.count)
            break;
        while (!code && (code = vbl_9p_next_entry(&reply, &entry)) > 0)
            code = names_add(remote, names, entry.name);
        /* Only "." and ".." can make a batch with no name. */
        if ((fruitless += names->count == before) > 2)
            code = -EPROTO;
        if (remote_is_over(remote))
            code = -EINTR;
    }
    return code;
}

int remote_list(struct remote *remote, uint32_t directory, struct names *names)
{
    uint32_t fid;
    int code = remote_walk(remote, directory, "", &fid);
    if (code)
        return code;
    code = read_names(remote, fid, names);
    remote_clunk(remote, fid);
    if (!code && names->count)
        qsort(names->at, names->count, sizeof *names->at, by_bytes);
    return code;
}
