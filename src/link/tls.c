/* A link with a key: the TLS handshake, and the encryption if either end wants it. */
#include "link/link.h"

#define SPANS_PER_CALL 64

void vbl_secure_flush(struct vbl_link *link)
{
    const struct vbl_block *out = link->tls->out;
    if (out)
        vbl_tls_sent(link->tls,
                     link->path->ops->send(
                         link->path, &(struct iovec){(void *)out->span.data, out->span.size}, 1));
}

/* Returns as recv does. OpenSSL copies what it takes, so used bytes go back at once. */
static int refill(struct vbl_link *link)
{
    if (link->tls->in.size)
        return 1;
    link->path->ops->release(link->path, false);
    return link->path->ops->recv(link->path, &link->tls->in);
}

/* What TLS has yet to send, or has not read, goes to the wire as it is. */
static void drop_tls(struct vbl_link *link)
{
    const struct vbl_block *out = link->tls->out;
    uint8_t *to = out ? vbl_wire_append(&link->wire, out->span.size) : NULL;
    if (to)
        memcpy(to, out->span.data, out->span.size);
    else if (out)
        vbl_path_fail(link->path, -ENOMEM, "out of memory");
    link->wire.in = link->tls->in;
    vbl_tls_close(link->tls);
    link->tls = NULL;
}

static int fail_handshake(struct vbl_link *link, int code)
{
    /* An alert would mean nothing to a peer without TLS. */
    if (code == -ENOKEY)
        vbl_block_put_all(link->tls->cache, &link->tls->out);
    drop_tls(link);
    if (code == -ENOMEM)
        return vbl_error_set(&link->error, code, "out of memory");
    return vbl_error_set(
        &link->error, code, "the peer at %s %s", link->path->info.remote,
        code == -ENOKEY ? "has no key, and this end has one (give both the same key file)"
        : code == -EKEYREJECTED
            ? "has a different key (give both ends the same key file)"
            : "does not speak verbline, or its handshake was tampered with (check the port)");
}

int vbl_link_ready(struct vbl_link *link)
{
    struct vbl_tls *tls = link->tls;
    if (link->error.code || !vbl_path_is_up(link->path))
        return vbl_link_error(link)->code;
    for (int i = 0; tls && !tls->done; i++) {
        int code = vbl_tls_handshake(tls, link->challenge.exporter);
        if (code)
            return fail_handshake(link, code);
        vbl_secure_flush(link);
        if (tls->done && !tls->encrypt) {
            drop_tls(link);
            break;
        }
        if (i == SPANS_PER_CALL) {
            vbl_path_notify(link->path);
            return 0;
        }
        if (!tls->done && (code = refill(link)) <= 0)
            return code;
    }
    return 1;
}

static int seal_record(struct vbl_tls *tls, struct vbl_gather *gather)
{
    uint8_t record[VBL_TLS_RECORD];
    size_t size = VBL_MIN(gather->left, sizeof record);
    struct vbl_span first = vbl_gather_next(gather, size);
    if (first.size == size)
        return vbl_tls_seal(tls, first.data, size);
    vbl_copy(record, first.data, first.size);
    vbl_gather_copy(gather, record + first.size, size - first.size);
    return vbl_tls_seal(tls, record, size);
}

size_t vbl_secure_send(struct vbl_link *link, const struct iovec *parts, size_t count)
{
    struct vbl_tls *tls = link->tls;
    struct vbl_gather gather = vbl_gather_start(parts, count);
    size_t total = gather.left;
    vbl_secure_flush(link);
    while (gather.left && !tls->out && !vbl_link_error(link)->code) {
        while (gather.left && vbl_tls_has_room(tls) && !link->path->error.code)
            if (seal_record(tls, &gather))
                vbl_path_fail(link->path, -ENOMEM, "out of memory");
        vbl_secure_flush(link);
    }
    return total - gather.left;
}

static void unseal(struct vbl_link *link, struct vbl_block *block)
{
    int code = vbl_tls_unseal(link->tls, block);
    if (!code)
        return;
    vbl_error_set(&link->error, -EBADMSG,
                  "encrypted data %s %s was changed on the way, and was refused",
                  code == -EBADMSG ? "from" : "for", link->path->info.remote);
    vbl_secure_flush(link); /* This sends the alert. */
}

int vbl_secure_recv(struct vbl_link *link)
{
    struct vbl_blocks *cache = &link->path->loop->blocks;
    for (int i = 0; i < SPANS_PER_CALL; i++) {
        int got = link->error.code ? link->error.code : refill(link);
        if (got <= 0)
            return got;
        struct vbl_block *block = vbl_block_get(cache, VBL_BLOCK_SIZE);
        if (!block) {
            vbl_path_fail(link->path, -ENOMEM, "out of memory");
            return link->path->error.code;
        }
        unseal(link, block);
        if (block->span.size) {
            block->next = link->plaintext;
            link->plaintext = block;
            link->wire.in = block->span;
            return 1;
        }
        vbl_block_put(cache, block);
    }
    vbl_path_notify(link->path);
    return 0;
}

void vbl_secure_release(struct vbl_link *link, bool keep_last)
{
    if (link->plaintext)
        vbl_block_put_all(&link->path->loop->blocks,
                          keep_last ? &link->plaintext->next : &link->plaintext);
    link->path->ops->release(link->path, link->tls->in.size > 0);
}
