/* 9p ls and 9p cat. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "remote.h"

static void put_name(const char *name)
{
    static int terminal = -1;
    terminal = terminal < 0 ? isatty(STDOUT_FILENO) : terminal;
    fputs(terminal ? escaped(name) : name, stdout);
}

static void put_details(const struct vbl_9p_attr *attr)
{
    char mode[] = "?rwxrwxrwx", when[32] = "?";
    mode[0] = "?pc?d?b?-?l?s???"[attr->mode >> 12 & 15];
    for (int i = 0; i < 9; i++)
        if (!(attr->mode & 0400U >> i))
            mode[1 + i] = '-';
    for (int i = 0; i < 3; i++)
        if (attr->mode & 04000U >> i)
            mode[3 + 3 * i] = (mode[3 + 3 * i] == 'x' ? "sst" : "SST")[i];
    struct tm time;
    if (localtime_r(&(time_t){(time_t)attr->mtime.seconds}, &time))
        strftime(when, sizeof when, "%Y-%m-%d %H:%M", &time);
    printf("%s %3llu %5u %5u %11llu %s ", mode, (unsigned long long)attr->links, attr->uid,
           attr->gid, (unsigned long long)attr->size, when);
}

static void put_file(struct remote *remote, uint32_t fid, const struct vbl_9p_attr *attr,
                     const char *name)
{
    struct vbl_9p_message reply;
    if (remote->args->long_form)
        put_details(attr);
    put_name(name);
    if (remote->args->long_form && S_ISLNK(attr->mode) &&
        !remote_call(remote, REQUEST(READLINK, .fid = fid), &reply)) {
        fputs(" -> ", stdout);
        put_name(reply.text);
    }
    putchar('\n');
}

/* Each name is shown after `prefix`. */
/* NOLINTNEXTLINE(misc-no-recursion): to TREE_DEPTH_MAX */
static void list(struct remote *remote, uint32_t directory, const char *prefix, int depth)
{
    const struct args *args = remote->args;
    struct names names = {0};
    int code = depth > TREE_DEPTH_MAX ? -ELOOP : remote_list(remote, directory, &names);
    if (code)
        remote_fail(remote, code, "list", *prefix ? prefix : "the directory");
    for (size_t i = 0; !code && i < names.count && !remote_is_over(remote) && !ferror(stdout);
         i++) {
        char *path = join_path(prefix, names.at[i]);
        struct vbl_9p_attr attr = {0};
        uint32_t fid = VBL_9P_NONE;
        int error = path ? 0 : -ENOMEM;
        if (!error && (args->long_form || args->recursive))
            error = is_plain_name(names.at[i])
                        ? remote_find(remote, directory, names.at[i], &fid, &attr)
                        : -EINVAL;
        if (error)
            remote_fail(remote, error, "look at", path);
        else
            put_file(remote, fid, &attr, path);
        if (!error && args->recursive && S_ISDIR(attr.mode))
            list(remote, fid, path, depth + 1);
        if (!error && fid != VBL_9P_NONE)
            remote_clunk(remote, fid);
        free(path);
    }
    names_free(remote, &names);
}

static void show(struct remote *remote, const char *path, uint32_t fid,
                 const struct vbl_9p_attr *attr)
{
    if (S_ISDIR(attr->mode))
        list(remote, fid, remote->args->operand_count > 2 ? path : "", 0);
    else
        put_file(remote, fid, attr, path);
}

static void cat(struct remote *remote, const char *path, uint32_t fid,
                const struct vbl_9p_attr *attr)
{
    int code = S_ISDIR(attr->mode)
                   ? -EISDIR
                   : remote_call(remote, REQUEST(OPEN, .fid = fid, .flags = VBL_9P_O_RDONLY), NULL);
    if (code)
        remote_fail(remote, code, S_ISLNK(attr->mode) ? "open the symbolic link" : "open", path);
    else
        download(remote, fid, STDOUT_FILENO, &(struct extent){.size = attr->size}, path);
}

static int for_each_path(struct session *session,
                         void (*visit)(struct remote *, const char *, uint32_t,
                                       const struct vbl_9p_attr *))
{
    const struct args *args = session->args;
    struct remote remote;
    int status = remote_open(&remote, session);
    if (status != STATUS_OK)
        return status;
    for (int i = 1; i == 1 || i < args->operand_count; i++) {
        const char *path = i < args->operand_count ? args->operands[i] : "/";
        struct vbl_9p_attr attr;
        uint32_t fid;
        int code = remote_find(&remote, VBL_9P_ROOT, path, &fid, &attr);
        if (code) {
            remote_fail(&remote, code, "find", path);
            continue;
        }
        visit(&remote, path, fid, &attr);
        remote_clunk(&remote, fid);
    }
    return remote_close(&remote);
}

int run_9p_ls(struct session *session)
{
    return for_each_path(session, show);
}

int run_9p_cat(struct session *session)
{
    return for_each_path(session, cat);
}
