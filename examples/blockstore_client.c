/* Puts standard input, padded with zeros, into a block of blockstore.c, or gets one. A put that
 * fails may still take effect, then or later. */
#include "blockstore.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

#define TIMEOUT_MS 30000

static int fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    return 1;
}

int main(int argc, char **argv)
{
    char *end = NULL;
    unsigned long long block = argc == 4 ? strtoull(argv[3], &end, 10) : 0;
    if (!end || end == argv[3] || *end || block > UINT32_MAX ||
        (strcmp(argv[1], "put") != 0 && strcmp(argv[1], "get") != 0))
        return fail("usage: blockstore_client put|get ADDRESS BLOCK_NUMBER");
    bool put = strcmp(argv[1], "put") == 0;
    struct message message = {.kind = put ? PUT : GET, .block = (uint32_t)block};
    if (put && fread(message.copy.data, 1, BLOCK_SIZE, stdin) == BLOCK_SIZE && getchar() != EOF)
        return fail("the input is longer than a block");
    if (ferror(stdin))
        return fail("cannot read the input");

    vbl_sock *sock;
    const void *reply;
    size_t size = 0;
    if (vbl_sock_dial(&sock, argv[2], NULL) < 0 ||
        vbl_sock_send(sock, &message, sizeof message, TIMEOUT_MS) < 0 ||
        vbl_sock_recv(sock, &reply, &size, TIMEOUT_MS) < 0)
        return fail(vbl_last_error());
    if (size != sizeof message)
        return fail("the node did not answer");
    memcpy(&message, reply, size);
    vbl_sock_close(sock);
    if (!put && (fwrite(message.copy.data, BLOCK_SIZE, 1, stdout) != 1 || fflush(stdout) != 0))
        return fail("cannot write the output");
    return 0;
}
