/* Socket options that a link changes, or cannot honour. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

/* Whether the socket has one of those that need TCP, as it may from its listener. */
bool options_need_tcp(int fd);

/* These are setsockopt and getsockopt. */
int option_set(int fd, int level, int name, const void *value, socklen_t size);
int option_get(int fd, int level, int name, void *value, socklen_t *size);
