/* The key file, and OpenSSL, which is the real one: only what it leaves behind needs care. */
#include <fcntl.h>
#include <openssl/ssl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sim.h"

struct key_file {
    struct file file;
    char text[256];
    size_t done, size;
};

struct session {
    struct session *next;
    SSL *ssl;
};

static const char key[] = "00112233445566778899aabbccddeeff00112233445566778899AABBCCDDEEFF\n";
static const struct file_kind key_kind = {.name = "key file"};

int sim_open(const char *name, int flags)
{
    if (flags & O_CREAT)
        return FAILS(EMFILE) ? -1 : inode_open(name);
    REQUIRE(flags == (O_RDONLY | O_CLOEXEC), "%s is opened for more than reading", name);
    if (FAILS(EMFILE))
        return -1;
    const char *known = proc_text(name); /* It lasts only until another process runs. */
    int real = real_environment && !known ? open(name, flags) : 0;
    if (real < 0)
        return -1;
    struct key_file *file = NEW(struct key_file);
    file->size = strlen(known ? known : key);
    memcpy(file->text, known ? known : key, file->size);
    if (real_environment && !known) {
        ssize_t got = read(real, file->text, sizeof file->text);
        file->size = (size_t)MOST(got, 0);
        close(real);
    }
    return file_install(&file->file, &key_kind, false);
}

ssize_t sim_read(int fd, void *to, size_t size)
{
    if (FAILS(EIO))
        return -1;
    struct key_file *file = (struct key_file *)file_get(fd, &key_kind);
    size_t most = spread(1, size);
    size = LEAST(most, file->size - file->done);
    memcpy(to, file->text + file->done, size);
    file->done += size;
    return (ssize_t)size;
}

int sim_stat(const char *name, struct stat *status)
{
    *status = (struct stat){.st_mode = S_IFREG, .st_ino = 1};
    if (FAILS(ENOMEM))
        return -1;
    return real_environment && !proc_text(name) ? stat(name, status) : 0;
}

char *sim_getcwd(char *to, size_t size)
{
    return real_environment ? getcwd(to, size) : memcpy(to, "/home", sizeof "/home");
}

NOT_SIMULATED(getpwnam_r)

/* Only vbl_keygen calls these. */
NOT_SIMULATED(write)
NOT_SIMULATED(fsync)
NOT_SIMULATED(unlink)

/* A process makes these two once and keeps them, so all can share one. */
SSL_CTX *sim_SSL_CTX_new(const SSL_METHOD *method)
{
    static SSL_CTX *context;
    return context = context ? context : SSL_CTX_new(method);
}

BIO_METHOD *sim_BIO_meth_new(int type, const char *name)
{
    static BIO_METHOD *method;
    return method = method ? method : BIO_meth_new(type, name);
}

SSL *sim_SSL_new(SSL_CTX *context)
{
    if (FAILS(ENOMEM))
        return NULL;
    struct session *session = NEW(struct session);
    *session = (struct session){self->sessions, SSL_new(context)};
    self->sessions = session;
    return session->ssl;
}

void sim_SSL_free(SSL *ssl)
{
    for (struct session **link = &self->sessions; *link; link = &(*link)->next) {
        if ((*link)->ssl == ssl) {
            *link = (*link)->next;
            break;
        }
    }
    SSL_free(ssl);
}

/* ---- Secrets ---- */

#define SECRET_SIZE 32

struct secret {
    struct secret *next;
    uint8_t bytes[SECRET_SIZE];
};

int sim_SSL_export_keying_material(SSL *ssl, uint8_t *to, size_t size, const char *label,
                                   size_t label_size)
{
    int result = SSL_export_keying_material(ssl, to, size, label, label_size, NULL, 0, 0);
    struct secret *secret = NEW(struct secret);
    memcpy(secret->bytes, to, SECRET_SIZE);
    secret->next = self->secrets;
    self->secrets = secret;
    return result;
}

void check_wiped(const void *bytes, size_t size)
{
    static const char half_key[] =
        "\x00\x11\x22\x33\x44\x55\x66\x77\x88\x99\xaa\xbb\xcc\xdd\xee\xff";
    if (!self->secrets)
        return;
    REQUIRE(!memmem(bytes, size, half_key, sizeof half_key - 1), "freed memory holds the key");
    for (const struct secret *each = self->secrets; each; each = each->next)
        REQUIRE(!memmem(bytes, size, each->bytes, SECRET_SIZE), "freed memory holds a secret");
}

void sessions_release(struct process *process)
{
    REQUIRE(process->killed || !process->sessions, "%s leaks a TLS session", process->name);
    for (; process->sessions; process->sessions = process->sessions->next)
        SSL_free(process->sessions->ssl);
}
