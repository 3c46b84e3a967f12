#ifndef CLI_SELFTEST_REDACT_H
#define CLI_SELFTEST_REDACT_H

/* From now on this host name is taken out too, whole and by its first label. It must last. */
void redact_name(const char *name);

/* The text with "<address>" for each IP address, GID, GUID, MAC address and known host name. It
 * lasts until the next call. */
const char *redact(const char *text);

#endif
