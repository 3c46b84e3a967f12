/* one_sided serve ADDRESS grants each caller a page, and prints what it finds there when told to.
 * one_sided write ADDRESS TEXT writes TEXT into that page. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbline/verbline.h>

enum { PAGE = 4096 };

struct page {
    char *text;
    vbl_region *region;
    uint64_t handle;
};

static vbl_loop *loop;

static void must(int result)
{
    if (result >= 0)
        return;
    fprintf(stderr, "one_sided: %s\n", vbl_last_error());
    exit(1);
}

static void grant_a_page(vbl_conn *conn)
{
    struct page *page = calloc(1, sizeof *page);
    vbl_set_user(conn, page);
    if (!page || vbl_accept(conn, NULL, 0) < 0 ||
        vbl_region_alloc(loop, PAGE, VBL_REMOTE_WRITE, (void **)&page->text, &page->region) < 0 ||
        vbl_grant(conn, page->region, page->text, PAGE, VBL_REMOTE_WRITE, &page->handle) < 0 ||
        vbl_send(conn, &page->handle, sizeof page->handle, 0) < 0)
        vbl_abort(conn);
}

static int serve(const char *address)
{
    vbl_listener *listener;
    struct vbl_listener_info info = VBL_INIT(info);
    must(vbl_listen(loop, address, NULL, &listener));
    must(vbl_listener_info(listener, &info));
    fprintf(stderr, "listening on %s\n", info.address);
    for (struct vbl_event event; vbl_wait(loop, &event, 1, -1) == 1;) {
        struct page *page = event.user;
        if (event.type == VBL_REQUEST) {
            grant_a_page(event.conn);
        } else if (event.type == VBL_MESSAGE) {
            /* The write has landed. Once the grant is gone, the text cannot change under us. */
            vbl_revoke(event.conn, page->handle);
        } else if (event.type == VBL_REVOKED) {
            printf("%.*s\n", PAGE, page->text);
            fflush(stdout);
            vbl_close(event.conn);
        } else if (event.type == VBL_CLOSED) {
            vbl_close(event.conn);
            vbl_region_close(page ? page->region : NULL);
            free(page);
        }
    }
    return 1;
}

static int write_text(const char *address, char *text)
{
    vbl_conn *conn;
    struct vbl_transfer transfer = {.local = text, .size = strlen(text) + 1};
    must(vbl_region_open(loop, text, transfer.size, 0, &transfer.region));
    must(vbl_dial(loop, address, NULL, &conn));
    struct vbl_event event;
    while (vbl_wait(loop, &event, 1, -1) == 1 && event.type != VBL_CLOSED) {
        if (event.type != VBL_MESSAGE || event.size != sizeof transfer.handle)
            continue;
        memcpy(&transfer.handle, event.data, event.size);
        must(vbl_remote_write(conn, &transfer));
        must(vbl_send(conn, "done", 4, 0));
    }
    struct vbl_conn_info info = VBL_INIT(info);
    must(vbl_conn_info(conn, &info));
    if (event.status)
        fprintf(stderr, "one_sided: %s\n", info.error);
    vbl_loop_close(loop);
    return event.status != 0;
}

int main(int argc, char **argv)
{
    must(vbl_loop_open(&loop, NULL));
    if (argc == 3 && !strcmp(argv[1], "serve"))
        return serve(argv[2]);
    if (argc == 4 && !strcmp(argv[1], "write"))
        return write_text(argv[2], argv[3]);
    fputs("usage: one_sided serve ADDRESS | one_sided write ADDRESS TEXT\n", stderr);
    return 2;
}
