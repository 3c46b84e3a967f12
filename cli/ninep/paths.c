/* Taking paths apart, joining them, and showing them. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#include "remote.h"

bool is_plain_name(const char *name)
{
    return *name && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

bool must_be_directory(const char *path)
{
    const char *slash = strrchr(path, '/');
    return !is_plain_name(slash ? slash + 1 : path);
}

char *join_path(const char *directory, const char *name)
{
    char *path;
    bool joined = !*directory || directory[strlen(directory) - 1] == '/';
    return asprintf(&path, "%s%s%s", directory, joined ? "" : "/", name) < 0 ? NULL : path;
}

static const char *last_step(const char *path)
{
    size_t end = strlen(path);
    while (end && path[end - 1] == '/')
        end--;
    const char *slash = memrchr(path, '/', end);
    return slash ? slash + 1 : path;
}

char *last_name(const char *path)
{
    char *name = strndup(last_step(path), strcspn(last_step(path), "/"));
    if (name && !is_plain_name(name))
        *name = 0;
    return name;
}

char *path_above(const char *path)
{
    return strndup(path, (size_t)(last_step(path) - path));
}

const char *escaped(const char *name)
{
    static char text[4 * PATH_MAX + 16];
    char *to = text;
    for (size_t left = strnlen(name, PATH_MAX), size; left; name += size, left -= size) {
        wchar_t letter;
        size = mbrtowc(&letter, name, left, &(mbstate_t){0});
        /* The marks of writing direction count as printable, but can disguise a name. */
        bool plain = size <= left && iswprint((wint_t)letter) && letter != '\\' &&
                     (letter < 0x202a || letter > 0x202e) && (letter < 0x2066 || letter > 0x2069);
        size = plain ? size : 1;
        to = plain ? mempcpy(to, name, size) : to + sprintf(to, "\\%03o", (unsigned char)*name);
    }
    *to = 0;
    return text;
}
