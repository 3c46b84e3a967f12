#include "api/families.h"

#include <stdlib.h>

#define NUMBER_MAX 48

/* A family has its comments as its text, and its series as its children. */
struct line {
    struct vbl_list node, children;
    double value;
    char text[];
};

/* Returns the line that has this text, which may be new, or NULL. */
static struct line *line_for(struct vbl_families *families, struct vbl_list *lines,
                             const char *text)
{
    VBL_EACH (line, struct line, lines, node) {
        if (!strcmp(line->text, text))
            return line;
    }
    size_t size = strlen(text) + 1;
    struct line *line = calloc(1, sizeof *line + size);
    if (!line)
        return NULL;
    memcpy(line->text, text, size);
    vbl_list_init(&line->children);
    vbl_list_append(lines, &line->node);
    families->text_size += size + NUMBER_MAX;
    return line;
}

void vbl_families_put(struct vbl_families *families, const char *name, const char *type,
                      const char *help, const char *series, double value)
{
    char comments[1024], text[1024];
    bool fits = (size_t)snprintf(comments, sizeof comments, "# HELP %s %s\n# TYPE %s %s\n", name,
                                 help, name, type) < sizeof comments &&
                (size_t)snprintf(text, sizeof text, "%s%s", name, series) < sizeof text;
    struct line *family = fits ? line_for(families, &families->all, comments) : NULL;
    struct line *line = family ? line_for(families, &family->children, text) : NULL;
    if (line)
        line->value += value;
    families->has_failed |= !line;
}

/* The program's locale may have a decimal comma, so a fraction goes as a power of ten. */
void vbl_families_print(const struct vbl_families *families, char *to, size_t size)
{
    const char *end = to + size;
    VBL_EACH (family, struct line, &families->all, node) {
        vbl_print(to, (size_t)(end - to), "%s", family->text);
        to += strlen(to);
        VBL_EACH (line, struct line, &family->children, node) {
            bool whole = !(line->value > -1e18 && line->value < 1e18) ||
                         line->value == (double)(int64_t)line->value;
            vbl_print(to, (size_t)(end - to), whole ? "%s %.0f\n" : "%s %.0fe-9\n", line->text,
                      whole ? line->value : line->value * 1e9);
            to += strlen(to);
        }
    }
}

void vbl_families_free(struct vbl_families *families)
{
    VBL_EACH (family, struct line, &families->all, node) {
        VBL_EACH (line, struct line, &family->children, node)
            free(line);
        free(family);
    }
}
