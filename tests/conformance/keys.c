/* Keys keep strangers out, and encryption keeps the wire from reading or changing the data. */
#include "proxy.h"

#define ANYWHERE UNKEYED /* these tests bring their own keys */
#define PROXIED (ON_TCP & UNKEYED)

static const char secret[] = "attack at dawn";
static char server_log[8192];

static void keep_line(void *context, enum vbl_log_level level, const char *line)
{
    (void)context, (void)level;
    size_t used = strlen(server_log);
    snprintf(server_log + used, sizeof server_log - used, "%s\n", line);
}

static void log_server(void)
{
    start(&server, LOOP_OPTIONS(.log = keep_line, .log_level = VBL_LOG_WARNING));
}

static void turned_away(const char *listeners_key, const char *strangers_key, int error,
                        const char *words)
{
    log_server();
    connect_with(OPTIONS(.key_file = listeners_key), OPTIONS(.key_file = listeners_key));
    vbl_conn *good = client.conn;
    dial_with(OPTIONS(.key_file = strangers_key));
    SEND(&client, 1, 100);
    CLOSED(&client, -error);
    MENTIONS(info_of(client.conn).error, words);
    MENTIONS(info_of(client.conn).error, "the same key file");
    UNTIL(strstr(server_log, "the same key file"));
    QUIET(&server);

    client.conn = good;
    exchange(100);
    hang_up();
    dial_with(OPTIONS(.key_file = listeners_key));
    establish();
}

TEST_ON(ANYWHERE, key_that_differs_is_refused)
{
    turned_away(key_of('1'), key_of('2'), EKEYREJECTED, "has a different key");
}

TEST_ON(ANYWHERE, key_missing_at_the_dialler_is_refused)
{
    turned_away(key_of('1'), NULL, ENOKEY, "the dialler has none");
}

TEST_ON(ANYWHERE, key_missing_at_the_listener_is_refused)
{
    turned_away(NULL, key_of('1'), ENOKEY, "has no key");
}

TEST_ON(ANYWHERE, key_encrypts_the_network_unless_both_ends_trust_it)
{
    enum { DEFAULT, ENCRYPT, TRUST, WAYS };
    const char *key = key_of('1');
    for (int ways = 0; ways < WAYS * WAYS; ways++) {
        int ours = ways / WAYS, theirs = ways % WAYS;
        note("ways %d and %d", ours, theirs);
        connect_with(
            OPTIONS(.key_file = key, .encrypt = ours == ENCRYPT, .trust_network = ours == TRUST),
            OPTIONS(.key_file = key, .encrypt = theirs == ENCRYPT,
                    .trust_network = theirs == TRUST));
        bool encrypted = target.path == VBL_SHM ? ours == ENCRYPT || theirs == ENCRYPT
                                                : ours != TRUST || theirs != TRUST;
        CHECK(info_of(client.conn).keyed && info_of(server.conn).keyed);
        EQUAL(info_of(client.conn).encrypted, encrypted);
        EQUAL(info_of(server.conn).encrypted, encrypted);
        exchange(100000);
        hang_up();
    }
}

TEST_ON(ONCE, key_options_are_checked_at_once)
{
    vbl_conn *conn;
    start(&client, NULL);
    FAILS(vbl_dial(client.loop, "127.0.0.1:1", OPTIONS(.encrypt = true), &conn), EINVAL);
    MENTIONS(vbl_last_error(), "needs a key file");
    FAILS(vbl_dial(client.loop, "127.0.0.1:1",
                   OPTIONS(.key_file = key_of('1'), .encrypt = true, .trust_network = true), &conn),
          EINVAL);
    MENTIONS(vbl_last_error(), "contradict");
    FAILS(vbl_dial(client.loop, "127.0.0.1:1", OPTIONS(.key_file = "/no/key"), &conn), ENOENT);
    MENTIONS(vbl_last_error(), "/no/key");
    FAILS(vbl_dial(client.loop, "tcp+raw://127.0.0.1:1", OPTIONS(.key_file = key_of('1')), &conn),
          EINVAL);
}

/* ---- On the wire ---- */

/* How many of the recorded streams show the secret. */
static int sightings(void)
{
    int count = 0;
    for (size_t i = 0; i < COUNT(proxy.tape); i++)
        for (const struct tape *tape = proxy.tape[i]; tape <= &proxy.tape[i][DOWN]; tape++)
            count += tape->size && memmem(tape->bytes, tape->size, secret, strlen(secret));
    return count;
}

static void tell_secret(struct end *from, struct end *to)
{
    static char many[10000][sizeof secret];
    for (size_t i = 0; i < COUNT(many); i++)
        memcpy(many[i], secret, sizeof secret);
    OK(vbl_send(from->conn, secret, sizeof secret, 0));
    OK(vbl_send(from->conn, many, sizeof many, 0));
    SAME_TEXT(EXPECT(to, VBL_MESSAGE)->data, secret);
    EQUAL(EXPECT(to, VBL_MESSAGE)->size, sizeof many);
}

/* The secret goes in the hello, and both ways on the first path and on a second. */
static void record_secrets(bool trusts)
{
    const char *key = key_of('1');
    proxy.records = true;
    connect_through_proxy(OPTIONS(.key_file = key, .trust_network = trusts, .node = secret,
                                  .data = secret, .data_size = sizeof secret),
                          OPTIONS(.key_file = key, .trust_network = trusts, .node = secret));
    for (int path = 0; path < 2; path++) {
        if (path)
            cut_and_resume();
        tell_secret(&client, &server);
        tell_secret(&server, &client);
        CHECK(proxy.tape[path][UP].size > 150000 && proxy.tape[path][DOWN].size > 150000);
    }
}

TEST_ON(PROXIED, capture_shows_no_plaintext_with_a_key)
{
    record_secrets(false);
    EQUAL(sightings(), 0);
}

TEST_ON(PROXIED, capture_shows_plaintext_on_a_trusted_network)
{
    record_secrets(true);
    EQUAL(sightings(), 4);
}

TEST_ON(PROXIED, capture_shows_nothing_before_the_key_is_proven)
{
    const char *listeners[] = {key_of('2'), NULL};
    proxy.records = true;
    for (size_t i = 0; i < COUNT(listeners); i++) {
        listen_with(OPTIONS(.key_file = listeners[i], .node = secret));
        dial_to(start_proxy(), OPTIONS(.key_file = key_of('1'), .node = secret, .data = secret,
                                       .data_size = sizeof secret));
        OK(vbl_send(client.conn, secret, sizeof secret, 0));
        CLOSED(&client, listeners[i] ? -EKEYREJECTED : -ENOKEY);
        CHECK(proxy.tape[i][UP].size > 0);
    }
    QUIET(&server);
    EQUAL(sightings(), 0);
}

/* Plays all that the dialler said on one of its paths to the listener again. */
static void replay(size_t path)
{
    uint64_t errors = totals_of(&server).handshake_errors;
    int fd = plain_dial(listener_info().port);
    plain_send(fd, proxy.tape[path][UP].bytes, proxy.tape[path][UP].size);
    UNTIL(hung_up(fd));
    close(fd);
    EQUAL(totals_of(&server).handshake_errors, errors + 1);
    QUIET(&server);
    EQUAL(server.moves, 1);
}

TEST_ON(ON_TCP, replayed_resume_is_refused)
{
    log_server();
    proxy.records = true;
    connect_through_proxy(NULL, NULL);
    cut_and_resume();
    exchange(100);
    replay(1);
    MENTIONS(server_log, suite_key ? "tampered with" : "wrong, or replayed");
    exchange(100);
    if (suite_key)
        replay(0);
    cut_and_resume();
    exchange(100);
    hang_up();
}

/* Every byte of a record but the two of its length, where a change may only delay the verdict. */
TEST_ON(PROXIED, flipped_bit_ends_only_its_connection)
{
    const struct vbl_options *options = OPTIONS(.key_file = key_of('1'));
    connect_with(options, options);
    vbl_conn *good[] = {client.conn, server.conn};
    for (size_t at = 1; at <= 5 + 20 + 16; at += at == 3 ? 3 : 1) {
        for (enum way way = UP; way <= DOWN; way++) {
            struct end *from = way == UP ? &client : &server, *to = way == UP ? &server : &client;
            note("byte %zu from the %s", at, from->name);
            dial_to(start_proxy(), options);
            establish();
            proxy.until_flip[way] = at;
            SEND(from, 1, 20);
            CLOSED(to, -EBADMSG);
            MENTIONS(info_of(to->conn).error, "was changed on the way");
            CLOSED(from, -EBADMSG);
            MENTIONS(info_of(from->conn).error, "was changed on the way");
            vbl_close(from->conn);
            vbl_close(to->conn);
        }
    }
    client.conn = good[0];
    server.conn = good[1];
    exchange(100);
    hang_up();
}

/* ---- Key files ---- */

#define HALF "0123456789abcdef0123456789abcdef"
#define KEY HALF HALF

static const char *file_of(const char *contents)
{
    return file_with(contents, strlen(contents));
}

TEST_ON(ONCE, key_file_reads_the_same_however_it_was_saved)
{
    uint8_t wide[2][2 * sizeof KEY] = {{0xff, 0xfe}, {0xfe, 0xff}};
    for (size_t i = 0; i < strlen(KEY); i++)
        wide[0][2 + 2 * i] = wide[1][3 + 2 * i] = (uint8_t)KEY[i];
    const char *files[] = {
        file_of(KEY "\n"),
        file_of(KEY "\r\n"),
        file_of("\xef\xbb\xbf" KEY "\r\n"),
        file_of("0123456789ABCDEF0123456789ABCDEF" HALF),
        file_of("\n  " HALF "\n\t" HALF " \n\n"),
        file_of("# Zo\xc3\xab's cafe, added 2027\r\n" HALF " # 1 of 2\n" HALF "#dead"),
        file_with(wide[0], sizeof wide[0]),
        file_with(wide[1], sizeof wide[1]),
    };
    listen_with(OPTIONS(.key_file = file_of(KEY)));
    for (size_t i = 0; i < COUNT(files); i++) {
        note("file %zu", i);
        dial_with(OPTIONS(.key_file = files[i]));
        establish();
        hang_up();
    }
    dial_with(OPTIONS(.key_file = file_of(HALF "0123456789abcdef0123456789abcdee")));
    CLOSED(&client, -EKEYREJECTED);
}

TEST_ON(ONCE, key_file_is_refused_with_the_reason)
{
    const char *cases[][2] = {
        {"", "too short: it has 0 hexadecimal digits, and a key needs 64"},
        {HALF "\n", "too short: it has 32 hexadecimal digits"},
        {"#" KEY "\n", "too short: it has 0 hexadecimal digits"},
        {KEY "0", "odd number"},
        {HALF "g" HALF, "other than a hexadecimal digit after 32 digits"},
        {KEY KEY KEY KEY, "too long"},
    };
    start(&server, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        const char *file = file_of(cases[i][0]);
        FAILS(vbl_listen(server.loop, fresh_address(), OPTIONS(.key_file = file), &server.listener),
              EINVAL);
        MENTIONS(vbl_last_error(), cases[i][1]);
        MENTIONS(vbl_last_error(), file);
    }
}
