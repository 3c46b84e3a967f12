/* kv_client ADDRESS get|put NAME [KEY_FILE] has the value on standard output or input. */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <verbline/call.h>

int main(int argc, char **argv)
{
    static char bytes[1024 + (4 << 20) + 1];
    int puts = argc > 2 && !strcmp(argv[2], "put");
    if (argc < 4 || argc > 5 || (!puts && strcmp(argv[2], "get") != 0) || strlen(argv[3]) > 1000)
        errx(2, "usage: kv_client ADDRESS get|put NAME [KEY_FILE]");
    size_t size = (size_t)sprintf(bytes, "%c%s", puts ? 'P' : 'G', argv[3]) + 1;
    size += puts ? fread(bytes + size, 1, sizeof bytes - size, stdin) : 0;
    if (ferror(stdin))
        err(1, "cannot read the value");

    struct vbl_options connection = VBL_INIT(connection, .key_file = argv[4]);
    struct vbl_client_options options = VBL_INIT(options, .connection = &connection);
    struct vbl_outcome outcome = {0};
    vbl_client *client;
    if (vbl_client_open(&client, argv[1], &options) ||
        vbl_client_call(client, VBL_BODY(bytes, size), 5000, &outcome))
        errx(1, "%s", vbl_last_error());
    if (fwrite(outcome.body.data, 1, outcome.body.size, stdout) < outcome.body.size ||
        fclose(stdout))
        err(1, "cannot write the value");
    vbl_client_close(client);
    return 0;
}
