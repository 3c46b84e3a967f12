/* An ordinary rpcgen client: stores a note of each size, reads it back and prints the receipt. With
 * PLAIN_TIRPC it dials with libtirpc's TCP; only the create call differs.
 *
 *   notes_client ADDRESS SIZE...        notes_client_tirpc tcp://IPV4_ADDRESS:PORT SIZE... */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "notes.h"

#ifdef PLAIN_TIRPC
#include <arpa/inet.h>

static CLIENT *create(const char *text)
{
    char host[16] = "", port[6] = "";
    sscanf(text, "tcp://%15[0-9.]:%5[0-9]", host, port);
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)strtoul(port, NULL, 10)),
                                  .sin_addr.s_addr = inet_addr(host)};
    int fd = RPC_ANYSOCK;
    rpc_createerr.cf_stat = RPC_UNKNOWNADDR;
    return address.sin_port ? clnttcp_create(&address, NOTES, NOTES_1, &fd, 0, 0) : NULL;
}
#else
#include <verbline/rpc.h>

static CLIENT *create(const char *address)
{
    struct vbl_rpc_info info = VBL_INIT(info);
    struct vbl_conn_info about = VBL_INIT(about);
    CLIENT *client = vbl_clnt_create(address, NOTES, NOTES_1, NULL);
    if (client && vbl_clnt_info(client, &info) == 0 && vbl_conn_info(info.conn, &about) == 0)
        fprintf(stderr, "connected via %s\n", vbl_path_name(about.path));
    else
        fprintf(stderr, "%s\n", vbl_last_error());
    return client;
}
#endif

static int round_trip(CLIENT *client, note *sent)
{
    receipt *stored = put_note_1(sent, client);
    note *back = stored ? get_note_1(NULL, client) : NULL;
    if (!back) {
        clnt_perror(client, "notes");
        return 1;
    }
    u_int size = sent->text.text_len;
    int differs = back->text.text_len != size || strcmp(back->title, sent->title) != 0 ||
                  (size && memcmp(back->text.text_val, sent->text.text_val, size) != 0);
    printf("%u bytes by %u, checksum %016llx: %s\n", stored->size, back->author,
           (unsigned long long)stored->checksum, differs ? "DIFFERENT" : "same");
    clnt_freeres(client, (xdrproc_t)xdr_note, (char *)back);
    return differs;
}

int main(int argc, char **argv)
{
    if (argc < 3) {
        fprintf(stderr, "usage: %s ADDRESS SIZE...\n", argv[0]);
        return 2;
    }
    CLIENT *client = create(argv[1]);
    if (!client) {
        clnt_pcreateerror(argv[1]);
        return 1;
    }
    client->cl_auth = authunix_create("example", 1234, 100, 0, NULL);
    int status = 0;
    for (int i = 2; i < argc && !status; i++) {
        u_int size = (u_int)strtoul(argv[i], NULL, 10), state = size;
        note sent = {.title = "shopping", .text = {size, malloc((size_t)size + 1)}};
        for (u_int at = 0; at < size && sent.text.text_val; at++) {
            state = state * 1664525 + 1013904223;
            sent.text.text_val[at] = (char)(state >> 24);
        }
        status = !sent.text.text_val || round_trip(client, &sent);
        free(sent.text.text_val);
    }
    auth_destroy(client->cl_auth);
    clnt_destroy(client);
    return status;
}
