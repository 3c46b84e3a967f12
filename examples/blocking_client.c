/* Sends one message and prints the answer.
 *
 *     verbline listen :7471 --echo &
 *     blocking_client localhost:7471
 */
#include <stdio.h>
#include <verbline/verbline.h>

static int fail(const char *why)
{
    fprintf(stderr, "%s\n", why);
    return 1;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return fail("usage: blocking_client ADDRESS");
    vbl_sock *sock;
    if (vbl_sock_dial(&sock, argv[1], NULL) < 0)
        return fail(vbl_last_error());

    const void *answer;
    size_t size;
    int sent = vbl_sock_send(sock, "hello", 5, 5000);
    int got = sent < 0 ? -1 : vbl_sock_recv(sock, &answer, &size, 5000);
    if (got > 0)
        printf("%.*s\n", (int)size, (const char *)answer);
    else
        fail(got < 0 ? vbl_last_error() : "the server hung up");
    return vbl_sock_close(sock) < 0 || got <= 0;
}
