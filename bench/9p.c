/* The client of bench/9p.sh. Keeps DEPTH requests in flight on the file "data", and prints
 * requests per second for getattr, or MiB per second, and the path that it had. Reads and
 * writes are as long as the msize that the server agrees to allows.
 *
 *   9p_load ADDRESS ANAME getattr|read|write MSIZE DEPTH TIME */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <verbline/9p.h>

static vbl_9p_client *client;

static int must(int code)
{
    if (code < 0) {
        fprintf(stderr, "9p_load: %s\n", vbl_last_error());
        exit(1);
    }
    return code;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void take(const struct vbl_9p_message *request)
{
    struct vbl_9p_message reply;
    must(vbl_9p_recv(client, VBL_9P_ANY, &reply, 10000));
    if (reply.type != request->type + 1 || reply.count != request->count) {
        fprintf(stderr, "9p_load: a reply has error %u and count %u\n", reply.error, reply.count);
        exit(1);
    }
}

/* Returns requests per second. Each request leaves by itself, as a kernel's would. */
static double run(struct vbl_9p_message *request, uint64_t file_size, int depth, double seconds)
{
    double began = now();
    long sent = 0;
    for (; sent % 16 || now() - began < seconds; sent++) {
        if (sent >= depth)
            take(request);
        must(vbl_9p_send(client, request, VBL_BORROW));
        request->offset += request->count;
        if (request->offset + request->count > file_size)
            request->offset = 0;
    }
    for (long i = 0; i < depth && i < sent; i++)
        take(request);
    return (double)sent / (now() - began);
}

int main(int argc, char **argv)
{
    size_t msize, depth;
    int ms;
    if (argc != 7 || vbl_parse_size(argv[4], &msize) || vbl_parse_size(argv[5], &depth) ||
        vbl_parse_time(argv[6], &ms)) {
        fprintf(stderr, "usage: 9p_load ADDRESS ANAME getattr|read|write MSIZE DEPTH TIME\n");
        return 2;
    }
    struct vbl_9p_client_options options =
        VBL_INIT(options, .aname = argv[2], .depth = (int)depth, .msize = msize);
    struct vbl_9p_client_info info = VBL_INIT(info);
    must(vbl_9p_client_open(&client, argv[1], &options));
    must(vbl_9p_client_info(client, &info));

    static char data[VBL_9P_MSIZE_MAX];
    memset(data, 'v', sizeof data);
    struct vbl_9p_message reply, request = {.type = VBL_9P_OPEN, .flags = VBL_9P_O_RDWR};
    must(vbl_9p_walk(client, VBL_9P_ROOT, "data", &request.fid, -1));
    must(vbl_9p_request(client, &request, NULL, -1));
    request.type = VBL_9P_GETATTR;
    request.attr.valid = VBL_9P_GET_BASIC;
    must(vbl_9p_request(client, &request, &reply, -1));
    if (strcmp(argv[3], "getattr") != 0) {
        request.type = strcmp(argv[3], "read") == 0 ? VBL_9P_READ : VBL_9P_WRITE;
        request.count = (uint32_t)(info.msize - VBL_9P_IO_HEAD_SIZE);
        request.data = data;
    }
    run(&request, reply.attr.size, (int)depth, ms / 5e3);
    double rate = run(&request, reply.attr.size, (int)depth, ms / 1e3);

    struct vbl_conn_info conn = VBL_INIT(conn);
    vbl_conn_info(info.conn, &conn);
    printf("%.1f %s\n", request.count ? rate * request.count / (1 << 20) : rate,
           vbl_path_name(conn.path));
    vbl_9p_client_close(client);
    return 0;
}
