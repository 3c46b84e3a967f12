/* kv_server ADDRESS FOLDER [KEY_FILE...] keeps each value in a file. Start a second to replace the
 * first. A request is 'G' or 'P', a name with its NUL, and for a put the value. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <verbline/call.h>

static int queue[2]; /* a pipe of requests, from the server's threads to the worker */

static int put(const char *name, const char *value, size_t size)
{
    char temporary[] = ".XXXXXX";
    int fd = mkstemp(temporary);
    if (fd < 0)
        return -errno;
    errno = ENOSPC; /* for a short write */
    int failed = write(fd, value, size) != (ssize_t)size || fsync(fd) || rename(temporary, name);
    int status = failed ? -errno : 0;
    if (failed)
        unlink(temporary);
    close(fd);
    return status;
}

static int get(const char *name, struct vbl_body *value)
{
    struct stat file = {0};
    void *memory = NULL; /* the reply is sent from here, with no copy */
    int fd = open(name, O_RDONLY), status = fd < 0 || fstat(fd, &file) ? -errno : 0;
    if (!status && !(status = vbl_body_alloc(value, (size_t)file.st_size, 0, &memory)))
        status = read(fd, memory, value->size) == file.st_size ? 0 : -EIO;
    close(fd);
    return status;
}

static void *work(void *unused)
{
    for (vbl_request *request; read(queue[0], &request, sizeof(void *)) > 0;) {
        const char *bytes = request->body.data, *name = bytes + 1;
        size_t size = request->body.size, head = strnlen(bytes, size) + 1;
        struct vbl_body value = {0};
        int status = head < 3 || head > size || *name == '.' || strchr(name, '/') ? -EINVAL
                     : size - head > (4 << 20)                                    ? -EFBIG
                     : *bytes == 'P' ? put(name, bytes + head, size - head)
                     : *bytes == 'G' ? get(name, &value)
                                     : -EINVAL;
        vbl_reply(request, status, status ? VBL_BODY(NULL, 0) : value);
        vbl_body_free(&value);
    }
    return unused;
}

static void handle(void *pipe, vbl_request *request)
{
    if (write(*(int *)pipe, &request, sizeof(void *)) < 0)
        vbl_reply(request, -errno, VBL_BODY(NULL, 0));
}

int main(int argc, char **argv)
{
    struct vbl_options connection = VBL_INIT(connection, .restartable = true);
    struct vbl_server_options options =
        VBL_INIT(options, .handler = handle, .context = &queue[1], .threads = 2, .max_requests = 16,
                 .connection = &connection);
    vbl_server *server;
    pthread_t worker;
    int code = 0;
    if (argc < 3)
        errx(2, "usage: kv_server ADDRESS FOLDER [KEY_FILE...]");
    for (int i = 3; i < argc && !code; i++)
        code = i == 3 ? vbl_keyring_open(&connection.keyring, argv[i])
                      : vbl_keyring_add(connection.keyring, argv[i]);
    if (chdir(argv[2]) || pipe(queue) || (errno = pthread_create(&worker, NULL, work, NULL)))
        err(1, "cannot serve %s", argv[2]);
    if (code || vbl_server_open(&server, argv[1], &options))
        errx(1, "%s", vbl_last_error());
    fprintf(stderr, "listening on %s\n", vbl_server_address(server));
    while ((code = vbl_server_run(server)) > 0) /* a reload of the keys has failed */
        warnx("%s", vbl_last_error());
    vbl_server_close(server);
    vbl_keyring_close(connection.keyring);
    return code != 0;
}
