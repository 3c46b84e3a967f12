/* The program around the card. Its functions with libc's names take libverbline's calls. */
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "model.h"

struct counter arrived;
_Thread_local struct counter *copied;

void give_up(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(1);
}

uint8_t *make_memory(size_t size)
{
    size = size > WORKING_SET ? size : WORKING_SET;
    uint64_t *words = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (words == MAP_FAILED)
        give_up("out of memory");
    for (size_t i = 0; i < size / sizeof *words; i++)
        words[i] = i * 0x9e3779b97f4a7c15U;
    return (uint8_t *)words;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

void *memcpy(void *restrict to, const void *restrict from, size_t size)
{
    if (copied)
        add_to(copied, size);
    mempcpy(to, from, size);
    return to;
}

void *memmove(void *to, const void *from, size_t size)
{
    if (copied)
        add_to(copied, size);
    bcopy(from, to, size); /* NOLINT(clang-analyzer-security.insecureAPI.bcopy) */
    return to;
}

/* A host with a card is set up to lock any amount of memory. This card locks none. */
int getrlimit(__rlimit_resource_t resource, struct rlimit *limit)
{
    if (resource != RLIMIT_MEMLOCK)
        return prlimit(0, resource, NULL, limit);
    *limit = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return 0;
}

int getifaddrs(struct ifaddrs **list)
{
    struct {
        struct ifaddrs entry;
        struct sockaddr_in ip;
    } *all = calloc((size_t)card.count, sizeof *all);
    if (!all)
        return -1;
    for (int i = 0; i < card.count; i++) {
        all[i].ip =
            (struct sockaddr_in){AF_INET, .sin_addr.s_addr = htonl(FIRST_CARD_IP + (uint32_t)i)};
        all[i].entry =
            (struct ifaddrs){i + 1 < card.count ? &all[i + 1].entry : NULL, "model",
                             IFF_UP | IFF_RUNNING, .ifa_addr = (struct sockaddr *)&all[i].ip};
    }
    *list = &all->entry;
    return 0;
}

void freeifaddrs(struct ifaddrs *list)
{
    free(list);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
