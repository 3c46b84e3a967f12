#include "proto/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>

#include "proto/wire.h"

#define MAX_HELLO 2048
#define NAME_END ".listener.verbline"
#define RECORD_OVERHEAD 512 /* This exceeds what TLS adds to a record, plus an alert. */

static const uint8_t IDENTITY[] = "verbline";
static const uint8_t AES_128_GCM_SHA256[] = {0x13, 0x01};
/* ALPN negotiates whether to encrypt, and the key protects that negotiation. */
static const uint8_t PROTOCOLS[] = "\012verbline-c\012verbline-e";
#define PROTOCOL_SIZE 11
#define ENCRYPTED (PROTOCOLS + PROTOCOL_SIZE)

static SSL_CTX *context;
static BIO_METHOD *bio_method;

static int bio_read(BIO *bio, char *to, size_t size, size_t *done)
{
    struct vbl_tls *tls = BIO_get_data(bio);
    struct vbl_span peek = tls->in;
    vbl_span_fill(&peek, tls->start, &tls->start_size, sizeof tls->start);
    *done = 0;
    bool replays = tls->replay.size;
    vbl_span_fill(replays ? &tls->replay : &tls->in, (uint8_t *)to, done, size);
    if (tls->hello && !replays)
        vbl_span_fill(&(struct vbl_span){(uint8_t *)to, *done}, tls->hello->bytes,
                      &tls->hello->span.size, MAX_HELLO);
    BIO_clear_retry_flags(bio);
    if (!*done)
        BIO_set_retry_read(bio);
    return *done > 0;
}

static int bio_write(BIO *bio, const char *data, size_t size, size_t *done)
{
    struct vbl_tls *tls = BIO_get_data(bio);
    if (!tls->out)
        tls->out = vbl_block_get(tls->cache, VBL_BLOCK_SIZE);
    if (!tls->out || vbl_block_room(tls->out) < size)
        return 0;
    memcpy(vbl_block_end(tls->out), data, size);
    tls->out->span.size += *done = size;
    return 1;
}

static long bio_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static SSL_SESSION *session_for_key(SSL *ssl)
{
    const struct vbl_tls *tls = SSL_get_app_data(ssl);
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && SSL_SESSION_set1_master_key(session, tls->keys.at->bytes, tls->keys.at->size) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, AES_128_GCM_SHA256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const uint8_t **identity, size_t *size,
                     SSL_SESSION **session)
{
    (void)digest;
    *identity = IDENTITY;
    *size = sizeof IDENTITY - 1;
    *session = session_for_key(ssl);
    return *session != NULL;
}

static int find_key(SSL *ssl, const uint8_t *identity, size_t size, SSL_SESSION **session)
{
    bool ours = size == sizeof IDENTITY - 1 && !memcmp(identity, IDENTITY, size);
    *session = ours ? session_for_key(ssl) : NULL;
    return *session != NULL;
}

/* Returns the protocols that this end accepts, best first. */
static struct vbl_span protocols(const struct vbl_tls *tls)
{
    return tls->encrypt ? (struct vbl_span){ENCRYPTED, PROTOCOL_SIZE}
                        : (struct vbl_span){PROTOCOLS, sizeof PROTOCOLS - 1};
}

static int choose_protocol(SSL *ssl, const uint8_t **chosen, uint8_t *size, const uint8_t *offered,
                           unsigned offered_size, void *unused)
{
    (void)unused;
    struct vbl_span ours = protocols(SSL_get_app_data(ssl));
    return SSL_select_next_proto((uint8_t **)chosen, size, ours.data, (unsigned)ours.size, offered,
                                 offered_size) == OPENSSL_NPN_NEGOTIATED
               ? SSL_TLSEXT_ERR_OK
               : SSL_TLSEXT_ERR_ALERT_FATAL;
}

static void set_up(void)
{
    SSL_CTX *made = SSL_CTX_new(TLS_method());
    bio_method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "verbline");
    if (!made || !bio_method || !BIO_meth_set_read_ex(bio_method, bio_read) ||
        !BIO_meth_set_write_ex(bio_method, bio_write) ||
        !BIO_meth_set_ctrl(bio_method, bio_control) ||
        !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") ||
        !SSL_CTX_set1_groups_list(made, "X25519") || !SSL_CTX_set_num_tickets(made, 0)) {
        SSL_CTX_free(made);
        return;
    }
    SSL_CTX_clear_options(made, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(made, offer_key);
    SSL_CTX_set_psk_find_session_callback(made, find_key);
    SSL_CTX_set_alpn_select_cb(made, choose_protocol, NULL);
    context = made;
}

int vbl_tls_prepare(struct vbl_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    if (context)
        return 0;
    return vbl_error_set(
        error, -ENOTSUP,
        "OpenSSL cannot do TLS 1.3 with X25519 and AES-GCM (check its configuration)");
}

static bool start_session(struct vbl_tls *tls, bool dialler)
{
    struct vbl_span offer = protocols(tls);
    SSL_free(tls->ssl);
    tls->ssl = SSL_new(context);
    BIO *bio = tls->ssl ? BIO_new(bio_method) : NULL;
    if (!bio)
        return false;
    BIO_set_data(bio, tls);
    BIO_set_init(bio, 1);
    SSL_set_bio(tls->ssl, bio, bio);
    /* No certificate is trusted, so none can stand in for the key. */
    if (dialler)
        SSL_set_verify(tls->ssl, SSL_VERIFY_PEER, NULL);
    (dialler ? SSL_set_connect_state : SSL_set_accept_state)(tls->ssl);
    return SSL_set_app_data(tls->ssl, tls) &&
           !SSL_set_alpn_protos(tls->ssl, offer.data, (unsigned)offer.size);
}

struct vbl_tls *vbl_tls_open(const struct vbl_keys *keys, bool encrypt, bool dialler,
                             struct vbl_blocks *cache)
{
    struct vbl_tls *tls = malloc(sizeof *tls);
    if (!tls)
        return NULL;
    *tls = (struct vbl_tls){.cache = cache, .encrypt = encrypt};
    tls->keys = *keys; /* This avoids a copy of them on the stack. */
    if ((dialler || keys->count == 1 || (tls->hello = vbl_block_new(MAX_HELLO))) &&
        start_session(tls, dialler))
        return tls;
    vbl_tls_close(tls);
    return NULL;
}

static void forget_keys(struct vbl_tls *tls)
{
    vbl_keys_wipe(&tls->keys);
    free(tls->hello);
    tls->hello = NULL;
}

void vbl_tls_close(struct vbl_tls *tls)
{
    if (!tls)
        return;
    SSL_free(tls->ssl);
    vbl_block_put_all(tls->cache, &tls->out);
    forget_keys(tls);
    free(tls);
}

void vbl_tls_name_listener(struct vbl_tls *tls, uint32_t tag)
{
    char name[8 + sizeof NAME_END];
    vbl_print(name, sizeof name, "%08x" NAME_END, tag);
    SSL_set_tlsext_host_name(tls->ssl, name);
}

bool vbl_tls_find_listener(struct vbl_span hello, uint32_t *tag)
{
    const uint8_t *end = memmem(hello.data, hello.size, NAME_END, sizeof NAME_END - 1);
    char digits[9] = "";
    if (!end || end - hello.data < 8)
        return false;
    *tag = (uint32_t)strtoul(memcpy(digits, end - 8, 8), NULL, 16);
    return true;
}

/* Empties the thread's error queue, which the program may use too, and returns the first reason. */
static int take_reason(void)
{
    int reason = ERR_GET_REASON(ERR_peek_error());
    ERR_clear_error();
    return reason;
}

static int handshake_error(const struct vbl_tls *tls)
{
    int reason = take_reason();
    if (tls->start_size < sizeof tls->start)
        return -ENOMEM;
    if (!vbl_is_tls(tls->start))
        return tls->start[0] == VBL_PACKET_HELLO || tls->start[0] == VBL_PACKET_JOIN ||
                       tls->start[0] == VBL_PACKET_BYE
                   ? -ENOKEY
                   : -EPROTO;
    /* OpenSSL's releases differ in the alert that they send for a wrong key. */
    return reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR ||
                   reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER
               ? -EKEYREJECTED
               : -EPROTO;
}

/* Every key has the same identity, so only a trial tells which one the peer has. */
static bool try_next_key(struct vbl_tls *tls)
{
    if (!tls->hello || tls->keys.count == 1 ||
        ERR_GET_REASON(ERR_peek_error()) != SSL_R_BINDER_DOES_NOT_VERIFY)
        return false;
    *tls->keys.at = tls->keys.at[--tls->keys.count];
    vbl_block_put_all(tls->cache, &tls->out); /* This is the alert. */
    tls->replay = tls->hello->span;
    return true;
}

int vbl_tls_handshake(struct vbl_tls *tls, uint8_t exporter[VBL_SECRET_SIZE])
{
    static const char label[] = "EXPORTER-verbline";
    ERR_clear_error();
    for (int result; (result = SSL_do_handshake(tls->ssl)) != 1; ERR_clear_error()) {
        if (SSL_get_error(tls->ssl, result) == SSL_ERROR_WANT_READ)
            return 0;
        if (!try_next_key(tls))
            return handshake_error(tls);
        if (!start_session(tls, false))
            return -ENOMEM;
    }
    forget_keys(tls);

    const uint8_t *protocol;
    unsigned size;
    SSL_get0_alpn_selected(tls->ssl, &protocol, &size);
    bool encrypt = size == PROTOCOL_SIZE - 1 && !memcmp(protocol, ENCRYPTED + 1, size);
    if (!SSL_session_reused(tls->ssl) || !size || (tls->encrypt && !encrypt))
        return -EPROTO;
    if (SSL_export_keying_material(tls->ssl, exporter, VBL_SECRET_SIZE, label, sizeof label - 1,
                                   NULL, 0, 0) != 1)
        return -ENOMEM;
    tls->encrypt = encrypt;
    tls->done = true;
    return 0;
}

bool vbl_tls_has_room(const struct vbl_tls *tls)
{
    return !tls->out || vbl_block_room(tls->out) >= VBL_TLS_RECORD + RECORD_OVERHEAD;
}

int vbl_tls_seal(struct vbl_tls *tls, const void *data, size_t size)
{
    /* AES-GCM is good for about 2^24 records under one key. */
    if (++tls->records % (1U << 23) == 0)
        SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    if (SSL_write_ex(tls->ssl, data, size, &size))
        return 0;
    take_reason();
    return -ENOMEM;
}

void vbl_tls_sent(struct vbl_tls *tls, size_t size)
{
    vbl_span_skip(&tls->out->span, size);
    if (!tls->out->span.size)
        vbl_block_put_all(tls->cache, &tls->out);
}

int vbl_tls_unseal(struct vbl_tls *tls, struct vbl_block *block)
{
    /* Only whole records are read, so that OpenSSL buffers no plaintext. */
    size_t size;
    ERR_clear_error();
    while (vbl_block_room(block) >= VBL_TLS_RECORD) {
        if (SSL_read_ex(tls->ssl, vbl_block_end(block), VBL_TLS_RECORD, &size))
            block->span.size += size;
        else if (SSL_want_read(tls->ssl) && !tls->in.size && !ERR_peek_error())
            break;
        else
            return take_reason() >= SSL_AD_REASON_OFFSET ? -ECONNABORTED : -EBADMSG;
    }
    return 0;
}
