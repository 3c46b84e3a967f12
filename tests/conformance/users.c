/* Who may share memory with whom, and what a limit on files does to it. */
#include "rig.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define NAMED (ON_SHM & UNKEYED)
#define NOBODY 65534

static struct {
    void (*become)(void);
    struct vbl_options options;
    int error;
    const char *words;
    bool encrypted;
} other;

static void become_nobody(void)
{
    EQUAL(setuid(NOBODY), 0);
}

/* Where nobody is mapped, every user has the same id. */
static void become_unmapped(void)
{
    become_nobody();
    EQUAL(unshare(CLONE_NEWUSER), 0);
}

static void need_user_namespaces(void)
{
    int status;
    pid_t child = fork();
    if (!child)
        _exit(setuid(NOBODY) || unshare(CLONE_NEWUSER));
    EQUAL(waitpid(child, &status, 0), child);
    if (status)
        skip("it takes root, and a second user who can make a user namespace");
}

static void dial_as_other(void)
{
    /* A process that has changed its user cannot open its own descriptors again. */
    if (other.options.key_file)
        OK(vbl_keyring_open(&other.options.keyring, other.options.key_file));
    other.options.key_file = NULL;
    other.become();
    dial_with(&other.options);
    if (other.error) {
        CLOSED(&client, other.error);
        MENTIONS(info_of(client.conn).error, other.words);
        MENTIONS(info_of(client.conn).error, "--users");
        return;
    }
    await_connected(VBL_SHM);
    EQUAL(info_of(client.conn).encrypted, other.encrypted);
    exchange(100);
    hang_up();
}

/* We listen as root. With `words`, the dial must fail with them. */
static void meet(void (*become)(void), const struct vbl_options *dialling,
                 const struct vbl_options *listening, const char *words)
{
    if (geteuid() != 0)
        skip("it takes root to be two users");
    other.become = become;
    other.options = *dialling;
    other.error = words ? -EPERM : 0;
    other.words = words;
    server.handler = words ? NULL : echo;
    await_exit(spawn_client(dial_as_other, listening));
    QUIET(&server);
    finish(&server);
}

TEST_ON(NAMED, shm_listener_takes_only_its_own_user)
{
    meet(become_nobody, OPTIONS(.users = "root"), NULL, "it must allow ours");
    meet(become_nobody, OPTIONS(.users = "root"), OPTIONS(.users = "1, 2"), "it must allow ours");
}

TEST_ON(NAMED, shm_dialler_takes_only_its_own_user)
{
    meet(become_nobody, OPTIONS(), OPTIONS(.users = "any"), "whose id is 0");
}

TEST_ON(NAMED | (ON_BEST_SHM & UNKEYED), shm_takes_the_users_that_are_named)
{
    meet(become_nobody, OPTIONS(.users = "root"), OPTIONS(.users = " 7,nobody\r\n"), NULL);
    setenv("VERBLINE_USERS", "Any", 1);
    meet(become_nobody, OPTIONS(), NULL, NULL);
}

TEST_ON(NAMED, shm_takes_another_user_with_a_key_and_encrypts)
{
    const struct vbl_options *keyed = OPTIONS(.key_file = key_of('1'), .trust_network = true);
    other.encrypted = true;
    meet(become_nobody, keyed, keyed, NULL);
}

TEST_ON(NAMED, shm_takes_no_unmapped_user_for_its_own)
{
    need_user_namespaces();
    meet(become_unmapped, OPTIONS(), OPTIONS(.users = "any"), "unknown in this user namespace");
    meet(become_unmapped, OPTIONS(.users = "nobody"), OPTIONS(.users = "any"), "unknown in this");
}

TEST_ON(NAMED, shm_takes_nobody_for_a_user_like_any_other)
{
    if (geteuid() != 0)
        skip("it takes root to change user");
    become_nobody();
    connect_with(NULL, NULL);
    exchange(100);
}

TEST_ON(ONCE, users_are_checked_at_once)
{
    const char *cases[][2] = {{"root, no such", "there is no user 'no'"},
                              {"-1", "there is no user '-1'"},
                              {"4294967296", "there is no user"},
                              {"1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17", "at most 16 users"}};
    start(&client, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        FAILS(vbl_dial(client.loop, "shm://x", OPTIONS(.users = cases[i][0]), &client.conn),
              EINVAL);
        MENTIONS(vbl_last_error(), cases[i][1]);
    }
}

TEST_ON(ON_SHM | ON_BEST_SHM, limit_on_file_size_raises_no_signal)
{
    struct rlimit before, low;
    EQUAL(getrlimit(RLIMIT_FSIZE, &before), 0);
    low = (struct rlimit){1000 * KIB, before.rlim_max};
    EQUAL(setrlimit(RLIMIT_FSIZE, &low), 0);
    listen_with(OPTIONS(.paths = VBL_SHM | VBL_TCP));
    dial_with(NULL);
    if (target.bit == ON_SHM) {
        CLOSED(&client, -EFBIG);
        MENTIONS(info_of(client.conn).error, "ulimit -f");
    } else {
        accept_request();
        await_connected(VBL_TCP);
        UNTIL(strstr(info_of(server.conn).why_not_shm, "ulimit -f"));
        exchange(100);
    }
    void *memory;
    vbl_region *region;
    FAILS(vbl_region_alloc(client.loop, MIB, 0, &memory, &region), EFBIG);
    low.rlim_cur = 0;
    EQUAL(setrlimit(RLIMIT_FSIZE, &low), 0);
    int made = vbl_keygen(text("/tmp/key-%d", getpid()));
    EQUAL(setrlimit(RLIMIT_FSIZE, &before), 0);
    EQUAL(made, -EFBIG);
}
