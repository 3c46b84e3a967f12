/* Keys and users, at the first dial and at later ones. */
#include <fcntl.h>

#include "rig.h"

static char folder[] = "/tmp/verbline-rpc-XXXXXX", key[64];

static void make_key(void)
{
    CHECK(mkdtemp(folder));
    snprintf(key, sizeof key, "%s/key", folder);
    OK(vbl_keygen(key));
    connection.key_file = key;
}

static void remove_key(void)
{
    CHECK(unlink(key) == 0 && rmdir(folder) == 0);
}

static bool is_encrypted(CLIENT *client)
{
    struct vbl_conn_info about = VBL_INIT(about);
    vbl_conn_info(info_of(client).conn, &about);
    EQUAL(about.path, target.path);
    return about.encrypted;
}

static void dial_again(CLIENT *client)
{
    uint64_t before = info_of(client).connections;
    EQUAL(ping(client, HANG_UP), RPC_CANTRECV);
    swap(client, SWAP_PLAIN, 5, 5);
    EQUAL(info_of(client).connections, before + 1);
}

TEST_ON(ON_NATIVE_TCP, a_key_admits_and_encrypts)
{
    make_key();
    start_service(NULL);
    CLIENT *client = dial();
    remove_key();
    swap(client, SWAP_PLAIN, 100000, 100000);
    CHECK(is_encrypted(client));
    CHECK(!vbl_clnt_create(service.address, PROBE, PROBE_2, NULL));
    EQUAL(rpc_createerr.cf_error.re_errno, ENOKEY);
    clnt_destroy(client);
}

TEST_ON(ON_NATIVE_TCP, a_key_does_not_encrypt_if_both_ends_trust_the_network)
{
    make_key();
    connection.trust_network = true;
    start_service(NULL);
    CLIENT *trusting = dial();
    connection.trust_network = false;
    CLIENT *wary = dial();
    remove_key();
    dial_again(trusting);
    CHECK(!is_encrypted(trusting) && is_encrypted(wary));
    clnt_destroy(trusting);
    clnt_destroy(wary);
}

TEST_ON(ON_NATIVE_TCP, a_key_outlasts_a_change_of_directory)
{
    make_key();
    start_service(NULL);
    EQUAL(chdir(folder), 0);
    connection.key_file = "key";
    CLIENT *client = dial();
    EQUAL(chdir("/"), 0);
    dial_again(client);
    remove_key();
    clnt_destroy(client);
}

TEST_ON(ON_NATIVE_TCP, a_key_may_come_from_a_pipe)
{
    char text[200], name[32];
    int ends[2];
    make_key();
    start_service(NULL);
    ssize_t size = read(open(key, O_RDONLY), text, sizeof text);
    remove_key();
    CHECK(size > 0 && !pipe(ends) && write(ends[1], text, (size_t)size) == size && !close(ends[1]));
    snprintf(name, sizeof name, "/dev/fd/%d", ends[0]);
    connection.key_file = name;
    CLIENT *client = dial();
    dial_again(client);
    clnt_destroy(client);
}

TEST_ON(ON_NATIVE_TCP, a_key_that_has_changed_is_picked_up)
{
    make_key();
    CLIENT *client = dial_own_port();
    kill_service();
    EQUAL(unlink(key), 0);
    OK(vbl_keygen(key));
    start_service_again(client);
    swap(client, SWAP_PLAIN, 5, 5);
    remove_key();
    clnt_destroy(client);
}

TEST_ON(ON_NATIVE_TCP, a_keyring_of_the_programs_serves_both_ends)
{
    make_key();
    OK(vbl_keyring_open(&connection.keyring, key));
    CHECK(!vbl_clnt_create("127.0.0.1:1", PROBE, PROBE_2, &options));
    MENTIONS(vbl_last_error(), "both set");
    connection.key_file = NULL;
    remove_key();
    CHECK(!vbl_svc_create("tcp://127.0.0.1:0", &options));
    MENTIONS(vbl_last_error(), "have no keys");
    start_service(NULL);
    CLIENT *client = dial();
    dial_again(client);
    CHECK(is_encrypted(client));
    clnt_destroy(client);
    vbl_keyring_close(connection.keyring);
}

TEST_ON(ON_NATIVE_OTHER, the_users_option_is_copied)
{
    if (target.bits & ON_IP || geteuid())
        skip("it needs root and shm://");
    char users[] = "65533";
    connection.users = "0";
    EQUAL(seteuid(65533), 0);
    start_service(NULL);
    EQUAL(seteuid(0), 0);
    connection.users = NULL;
    CHECK(!vbl_clnt_create(service.address, PROBE, PROBE_2, &options));
    EQUAL(rpc_createerr.cf_error.re_errno, EPERM);
    connection.users = users;
    CLIENT *client = dial();
    users[0] = '1';
    dial_again(client);
    clnt_destroy(client);
}
