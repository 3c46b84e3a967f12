/* Empty files, which processes open for the sake of their identity. */
#include "sim.h"

struct inode {
    struct inode *next;
    int host;
    char name[128];
};

struct opened {
    struct file file;
    const struct inode *inode;
};

static const struct file_kind inode_kind = {.name = "file"};
static struct inode *inodes;

void inodes_begin(void)
{
    inodes = NULL;
}

int inode_open(const char *name)
{
    struct inode *inode = inodes;
    while (inode && (inode->host != self->host || strcmp(inode->name, name) != 0))
        inode = inode->next;
    if (!inode) {
        REQUIRE(strlen(name) < sizeof inode->name, "a file's name is too long");
        inode = NEW(struct inode);
        inode->next = inodes;
        inode->host = self->host;
        memcpy(inode->name, name, strlen(name));
        inodes = inode;
    }
    struct opened *opened = NEW(struct opened);
    opened->inode = inode;
    return file_install(&opened->file, &inode_kind, false);
}

bool is_inode(int fd)
{
    return file_get(fd, NULL)->kind == &inode_kind;
}

const void *inode_of(int fd)
{
    return ((struct opened *)file_get(fd, &inode_kind))->inode;
}
