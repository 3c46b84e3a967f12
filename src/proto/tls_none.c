/* In place of tls.c in a build without OpenSSL. No key gets past vbl_tls_prepare, so there is never
 * a session for the other functions. */
#include "proto/tls.h"

int vbl_tls_prepare(struct vbl_error *error)
{
    return vbl_error_set(error, -ENOTSUP,
                         "this verbline was built without OpenSSL, so it cannot use a key (build "
                         "it with -DVERBLINE_OPENSSL=ON)");
}

struct vbl_tls *vbl_tls_open(const struct vbl_key *key, bool encrypt, bool dialler,
                             struct vbl_blocks *cache)
{
    (void)key, (void)encrypt, (void)dialler, (void)cache;
    return NULL;
}

void vbl_tls_close(struct vbl_tls *tls)
{
    (void)tls;
}

int vbl_tls_shake(struct vbl_tls *tls, uint8_t bond[VBL_SECRET_SIZE])
{
    (void)tls, (void)bond;
    return -ENOTSUP;
}

bool vbl_tls_has_room(const struct vbl_tls *tls)
{
    (void)tls;
    return false;
}

int vbl_tls_seal(struct vbl_tls *tls, const void *data, size_t size)
{
    (void)tls, (void)data, (void)size;
    return -ENOTSUP;
}

void vbl_tls_sent(struct vbl_tls *tls, size_t size)
{
    (void)tls, (void)size;
}

int vbl_tls_unseal(struct vbl_tls *tls, struct vbl_block *block)
{
    (void)tls, (void)block;
    return -ENOTSUP;
}
