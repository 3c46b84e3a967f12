/* stdio calls the kernel without going through libc's public names. So a socket that it may use
 * stays on TCP. If such a socket has unread bytes, the function with which stdio reads is replaced
 * in libc's tables, by one that knows of them. */
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "run/preload/sock.h"

#define TABLE_SLOTS 21

static ssize_t (*libc_read)(FILE *, void *, ssize_t);

static ssize_t read_stream(FILE *file, void *to, ssize_t size)
{
    int fd = fileno_unlocked(file);
    return table_get(fd, TABLE_SOCKET) ? read(fd, to, (size_t)size) : libc_read(file, to, size);
}

static bool patch(const char *table_name)
{
    void **slot = dlsym(RTLD_NEXT, table_name);
    uintptr_t page = (uintptr_t)getpagesize();
    for (int i = 0; slot && i < TABLE_SLOTS; i++, slot++) {
        if (*slot == (void *)libc_read &&
            !mprotect((void *)((uintptr_t)slot / page * page), page, PROT_READ | PROT_WRITE))
            *slot = (void *)read_stream;
        if (*slot == (void *)read_stream)
            return true;
    }
    return false;
}

void stdio_may_use(struct sock *sock)
{
    sock_demote(sock, WHY_STDIO);
    if (!unread_size(sock))
        return;
    libc_read = (__typeof__(libc_read))dlsym(RTLD_NEXT, "_IO_file_read");
    if (!libc_read || !patch("_IO_file_jumps") || !patch("_IO_wfile_jumps"))
        sock_reset(sock);
}
