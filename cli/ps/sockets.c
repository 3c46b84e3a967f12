/* The kernel's queues, from the tables of TCP sockets in each network namespace. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

#include "ps.h"

#define WINDOW_PROBE 4 /* This timer runs while the peer's window is shut. */

struct key {
    ino_t network;
    const char *local, *remote;
    struct entry *entry;
};

static int compare(const void *one, const void *other)
{
    const struct key *a = one, *b = other;
    if (a->network != b->network)
        return a->network < b->network ? -1 : 1;
    int order = strcmp(a->local, b->local);
    return order ? order : strcmp(a->remote, b->remote);
}

/* Turns "0100007F:1D2F" into "127.0.0.1:7471". The words are in the processor's order. */
static void address_text(const char *hex, char text[VBL_ADDRESS_MAX])
{
    struct in6_addr ip = {0};
    size_t words = 0;
    for (char word[9]; words < 4 && *hex && *hex != ':'; hex += strlen(word)) {
        snprintf(word, sizeof word, "%.8s", hex);
        ip.s6_addr32[words++] = (uint32_t)strtoul(word, NULL, 16);
    }
    bool v6 = words == 4 && !IN6_IS_ADDR_V4MAPPED(&ip);
    char host[INET6_ADDRSTRLEN];
    inet_ntop(v6 ? AF_INET6 : AF_INET, &ip.s6_addr32[v6 || !words ? 0 : words - 1], host,
              sizeof host);
    snprintf(text, VBL_ADDRESS_MAX, v6 ? "[%s]:%lu" : "%s:%lu", host,
             strtoul(hex + !!*hex, NULL, 16));
}

static void take_line(const char *line, const struct key *keys, size_t count)
{
    char ends[2][40], local[VBL_ADDRESS_MAX], remote[VBL_ADDRESS_MAX], queues[20], timer[20], *rest;
    if (sscanf(line, "%*s %39s %39s %*s %19s %19s", ends[0], ends[1], queues, timer) != 4)
        return;
    address_text(ends[0], local);
    address_text(ends[1], remote);
    uint64_t unsent = strtoul(queues, &rest, 16), unread = strtoul(rest + !!*rest, NULL, 16);
    const struct key *own = bsearch(&(struct key){keys->network, local, remote, NULL}, keys, count,
                                    sizeof *keys, compare);
    const struct key *facing = bsearch(&(struct key){keys->network, remote, local, NULL}, keys,
                                       count, sizeof *keys, compare);
    if (own) {
        own->entry->kernel.unsent = unsent;
        own->entry->kernel.unread = unread;
        own->entry->kernel.window_is_shut = strtoul(timer, NULL, 16) == WINDOW_PROBE;
    }
    if (facing)
        facing->entry->kernel.peer_unread = unread;
}

static void read_network(const struct key *keys, size_t count)
{
    for (int v6 = 0; v6 < 2; v6++) {
        char path[40], line[256];
        snprintf(path, sizeof path, "/proc/%d/net/tcp%s", keys->entry->pid, v6 ? "6" : "");
        FILE *table = fopen(path, "re");
        while (table && fgets(line, sizeof line, table))
            take_line(line, keys, count);
        if (table)
            fclose(table);
    }
}

bool sockets_add(struct sample *sample)
{
    struct key *keys = calloc(sample->count + 1, sizeof *keys);
    size_t count = 0;
    if (!keys)
        return false;
    for (struct entry *entry = sample->entries; entry != sample->entries + sample->count; entry++)
        if (entry->row.path == VBL_TCP || (entry->row.flags & VBL_PS_RUN))
            keys[count++] =
                (struct key){entry->network, entry->row.local, entry->row.remote, entry};
    qsort(keys, count, sizeof *keys, compare);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && keys[end].network == keys[first].network)
            end++;
        read_network(keys + first, end - first);
    }
    free(keys);
    return true;
}
