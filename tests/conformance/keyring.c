/* Keys for those who dial again and again. */
#include "peers.h"

#include <fcntl.h>

static void write_key(int fd, char digit)
{
    char digits[64];
    EQUAL(write(fd, memset(digits, digit, sizeof digits), sizeof digits), sizeof digits);
    close(fd);
}

/* As the shell's <(...) makes it. */
static const char *piped_key(char digit)
{
    int fds[2];
    EQUAL(pipe(fds), 0);
    write_key(fds[1], digit);
    return text("/dev/fd/%d", fds[0]);
}

static void check_key(vbl_keyring *keyring, char digit)
{
    connect_with(OPTIONS(.keyring = keyring), OPTIONS(.key_file = key_of(digit)));
    CHECK(info_of(client.conn).encrypted);
    hang_up();
}

TEST_ON(ONCE, keyring_follows_its_file)
{
    vbl_keyring *keyring;
    char folder[] = "/tmp/keys-XXXXXX";
    CHECK(mkdtemp(folder) && !chdir(folder));
    int at = open(".", O_RDONLY);
    write_key(creat("first", 0600), '1');
    write_key(creat("second", 0600), '2');
    EQUAL(symlink("first", "key"), 0);
    OK(vbl_keyring_open(&keyring, "key"));
    EQUAL(chdir("/"), 0);
    check_key(keyring, '1');

    CHECK(!unlinkat(at, "key", 0) && !symlinkat("second", at, "key"));
    check_key(keyring, '2');
    write_key(openat(at, "second", O_WRONLY), '3');
    check_key(keyring, '3');
    write_key(openat(at, "second", O_WRONLY), 'x');
    check_key(keyring, '3');
    CHECK(!unlinkat(at, "key", 0) && !unlinkat(at, "first", 0) && !unlinkat(at, "second", 0));
    EQUAL(rmdir(folder), 0);
    check_key(keyring, '3');
    vbl_keyring_close(keyring);
}

TEST_ON(ONCE, keyring_reads_a_pipe_once)
{
    vbl_keyring *keyring;
    OK(vbl_keyring_open(&keyring, piped_key('1')));
    check_key(keyring, '1');
    check_key(keyring, '1');
    FAILS(vbl_dial(client.loop, server.address,
                   OPTIONS(.keyring = keyring, .key_file = key_of('1')), &client.conn),
          EINVAL);
    vbl_keyring_close(keyring);
    FAILS(vbl_keyring_open(&keyring, "/no/key"), ENOENT);
    FAILS(vbl_keyring_open(&keyring, key_of('x')), EINVAL);
}

TEST_ON(ONCE, peers_take_a_key_from_a_pipe)
{
    open_pair(TABLE(.connection = OPTIONS(.key_file = piped_key('1'))),
              TABLE(.connection = OPTIONS(.key_file = key_of('1'))));
    ADDRESSES(&to_b, node_b.address);
    vbl_peer_dial(to_b.handle);
    converse(&to_b, &to_a);
    CHECK(info_of(to_b.conn).encrypted);
}

TEST_ON(ONCE, key_file_of_a_dial_is_read_again_to_resume)
{
    vbl_keyring *keyring;
    const char *file = key_of('1');
    paths_may_fail = true;
    OK(vbl_keyring_open(&keyring, file));
    connect_with(OPTIONS(.key_file = file), OPTIONS(.keyring = keyring));
    write_key(open(file, O_WRONLY), '2');
    OK(vbl_keyring_reload(keyring));
    vbl_keyring_close(keyring);
    OK(vbl_drop_path(client.conn));
    exchange(100);
    EQUAL(info_of(client.conn).epoch, 2);
}
