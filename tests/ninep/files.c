/* What the directory export does with files. Tests of the faults that are common in 9P servers are
 * named for their kind: speed, flush, identity, walk, readdir, xattrs and locks. */
#include <pthread.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include "rig.h"

#define RW VBL_9P_O_RDWR

TEST(speed_messages_of_a_mebibyte_keep_every_byte)
{
    enum { SIZE = VBL_9P_MSIZE_MAX - VBL_9P_IO_HEAD_SIZE, PIECES = 24 };
    static uint8_t bytes[SIZE + PIECES];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (uint8_t)(i * 7 + (i >> 9));
    SERVE();
    put_file("f", "");
    uint32_t fid = open_path("f", RW);
    int tags[PIECES];
    for (size_t i = 0; i < PIECES; i++)
        tags[i] = vbl_9p_send(
            client,
            REQUEST(WRITE, .fid = fid, .offset = i * SIZE, .count = SIZE, .data = bytes + i),
            i % 2 ? VBL_BORROW : 0);
    for (size_t i = 0; i < PIECES; i++)
        CHECK(!receive(tags[i]) && reply.count == SIZE);
    for (size_t i = 0; i < PIECES; i++)
        tags[i] = SEND(READ, .fid = fid, .offset = i * SIZE, .count = SIZE);
    for (size_t i = PIECES; i--;)
        CHECK(!receive(tags[i]) && reply.count == SIZE && !memcmp(reply.data, bytes + i, SIZE));
    DO(READ, .fid = fid, .count = UINT32_MAX);
    EQUAL(reply.count, VBL_9P_MSIZE_MAX - 11);
}

TEST(every_kind_of_file_is_made_changed_and_removed)
{
    SERVE();
    struct stat s;
    uint32_t fid = walk_to("");
    DO(CREATE, .fid = fid, .name = "f", .flags = RW, .mode = 0666);
    DO(WRITE, .fid = fid, .count = 5, .data = "hello");
    DO(FSYNC, .fid = fid);
    DO(MKDIR, .name = "d", .mode = 01777);
    DO(SYMLINK, .name = "l", .text = "/no/where");
    DO(MKNOD, .name = "p", .mode = S_IFIFO | 0640);
    DO(LINK, .fid = walk_to("d"), .fid2 = fid, .name = "same");
    SAME_TEXT(text_of("d/same"), "hello");
    CHECK(!stat("d", &s) && s.st_mode == (S_IFDIR | 01777));
    CHECK(!stat("p", &s) && s.st_mode == (S_IFIFO | 0640));
    DO(READLINK, .fid = walk_to("l"));
    SAME_TEXT(reply.text, "/no/where");

    DO(SETATTR, .fid = fid,
       .attr = {.valid =
                    VBL_9P_SET_MODE | VBL_9P_SET_SIZE | VBL_9P_SET_MTIME | VBL_9P_SET_MTIME_GIVEN,
                .mode = 0604,
                .size = 2,
                .mtime = {1234, 5678}});
    DO(GETATTR, .fid = fid);
    CHECK(!stat("f", &s) && s.st_mtim.tv_nsec == 5678 && reply.attr.qid.path == s.st_ino);
    CHECK(reply.attr.mode == (S_IFREG | 0604) && reply.attr.size == 2 && reply.attr.links == 2);
    DO(STATFS, .fid = fid);
    CHECK(reply.statfs.blocks && reply.statfs.name_max == 255);

    EQUAL(CALL(CREATE, .fid = walk_to(""), .name = "f", .flags = RW | VBL_9P_O_EXCL), -EEXIST);
    DO(CREATE, .fid = walk_to(""), .name = "f", .flags = RW | VBL_9P_O_TRUNC);
    SAME_TEXT(text_of("f"), "");
    DO(RENAMEAT, .name = "f", .fid2 = walk_to("d"), .text = "g");
    EQUAL(CALL(UNLINKAT, .name = "d", .flags = VBL_9P_REMOVE_DIRECTORY), -ENOTEMPTY);
    DO(UNLINKAT, .name = "l");
    DO(REMOVE, .fid = walk_to("d/g"));
    CHECK(lstat("l", &s) && lstat("d/g", &s) && lstat("f", &s));
    if (mknod("probe", S_IFCHR, makedev(1, 3)) == 0) {
        DO(MKNOD, .name = "null", .mode = S_IFCHR | 0666, .major = 1, .minor = 3);
        CHECK(!stat("null", &s) && s.st_rdev == makedev(1, 3));
        EQUAL(CALL(OPEN, .fid = walk_to("null")), -EACCES);
    }
}

TEST_ON(ON_TCP, anames_that_attach)
{
    SERVE();
    CHECK(!mkdir("sub", 0777));
    put_file("f", "");
    const char *const forms[] = {"%.0s", "/%.0s", "%s/export", "%s/export/", "%s/export/sub/../.."};
    char name[400];
    for (size_t i = 0; i < COUNT(forms); i++) {
        snprintf(name, sizeof name, forms[i], top);
        DO(ATTACH, .fid = 100, .fid2 = VBL_9P_NONE, .name = name);
        DO(WALK, .fid = 100, .fid2 = 100, .count = 1, .names = {"f"});
        DO(CLUNK, .fid = 100);
    }
    snprintf(name, sizeof name, "%s/exported", top);
    EQUAL(CALL(ATTACH, .fid = 100, .fid2 = VBL_9P_NONE, .name = name), -ENOENT);
    EQUAL(CALL(ATTACH, .fid = 100, .fid2 = VBL_9P_NONE, .name = top), -ENOENT);
    EQUAL(CALL(AUTH, .fid = 100), -ENOENT);
}

TEST_ON(ON_TCP, identity_of_a_file_survives_rename_and_unlink)
{
    SERVE();
    CHECK(!mkdir("d", 0777));
    put_file("d/f", "the first");
    uint32_t open = open_path("d/f", RW), closed = walk_to("d/f"), d = walk_to("d");
    CHECK(!rename("d", "e"));
    DO(RENAME, .fid = closed, .fid2 = d, .name = "g");
    SAME_TEXT(text_of("e/g"), "the first");

    DO(UNLINKAT, .fid = d, .name = "g");
    put_file("e/g", "the second");
    put_file("e/g (deleted)", "a decoy");
    DO(SETATTR, .fid = open, .attr = {.valid = VBL_9P_SET_SIZE, .size = 3});
    SAME_TEXT(read_text(open), "the");
    DO(GETATTR, .fid = closed);
    CHECK(reply.attr.size == 3 && reply.attr.links == 0);
    EQUAL(CALL(REMOVE, .fid = closed), -ENOENT);
    EQUAL(CALL(CLUNK, .fid = closed), -EBADF);
    SAME_TEXT(text_of("e/g"), "the second");
    SAME_TEXT(text_of("e/g (deleted)"), "a decoy");
}

/* Two clients open a log, and each writes a line where it last saw the end. */
static const char *log_after_two_lines(uint32_t access)
{
    put_file("log", "");
    uint32_t first = open_path("log", access | VBL_9P_O_APPEND), second = walk_to("");
    DO(CREATE, .fid = second, .name = "log", .flags = access | VBL_9P_O_APPEND);
    DO(WRITE, .fid = first, .count = 4, .data = "one\n");
    DO(WRITE, .fid = second, .count = 4, .data = "two\n");
    return text_of("log");
}

TEST_ON(ON_TCP, appending_leaves_room_for_a_write_back_by_default)
{
    SERVE();
    SAME_TEXT(log_after_two_lines(VBL_9P_O_WRONLY), "one\ntwo\n");
    SAME_TEXT(log_after_two_lines(RW), "two\n");
}

TEST_ON(ON_TCP, appending_is_atomic_for_readers_too_if_the_export_says_so)
{
    SERVE(.atomic_append = true);
    SAME_TEXT(log_after_two_lines(RW), "one\ntwo\n");
    open_path("log", RW | VBL_9P_O_APPEND);
    EQUAL(reply.qid.version, 0);
}

/* ---- Staying inside ---- */

TEST_ON(ON_TCP, walk_stops_at_the_root_and_takes_one_name_at_a_time)
{
    SERVE();
    put_file("../secret", "secret");
    CHECK(!mkdir("d", 0777));
    DO(GETATTR, .fid = VBL_9P_ROOT);
    uint64_t root = reply.attr.qid.path;
    DO(WALK, .fid2 = 99, .count = 5, .names = {"d", "..", "..", "..", "secret"});
    CHECK(reply.count == 4 && reply.qids[3].path == root);
    EQUAL(CALL(GETATTR, .fid = 99), -EBADF);
    EQUAL(CALL(WALK, .fid2 = 99, .count = 1, .names = {"../secret"}), -EINVAL);
    EQUAL(CALL(WALK, .fid2 = 99, .count = 1, .names = {top}), -EINVAL);
    EQUAL(CALL(WALK, .fid2 = 99, .count = 1, .names = {""}), -ENOENT);
    const char *const names[] = {"../x", "..", "d/x"};
    for (size_t i = 0; i < COUNT(names); i++) {
        const char *name = names[i];
        EQUAL(CALL(CREATE, .fid = walk_to(""), .name = name, .flags = RW), -EINVAL);
        EQUAL(CALL(MKDIR, .name = name), -EINVAL);
        EQUAL(CALL(UNLINKAT, .name = name), -EINVAL);
        EQUAL(CALL(LINK, .fid2 = walk_to("d"), .name = name), -EINVAL);
        EQUAL(CALL(RENAME, .fid = walk_to("d"), .name = name), -EINVAL);
        EQUAL(CALL(RENAMEAT, .name = name, .text = "y"), -EINVAL);
        EQUAL(CALL(RENAMEAT, .name = "d", .text = name), -EINVAL);
    }
    DO(WALK, .fid = open_path("", 0), .fid2 = 99, .count = 1, .names = {"d"});
    EQUAL(CALL(WALK, .fid2 = 99), -EBADF);
}

TEST_ON(ON_TCP, walk_follows_no_link_and_opens_no_pipe)
{
    SERVE();
    put_file("../secret", "secret");
    CHECK(!symlink("..", "up") && !symlink("../secret", "l") && !mkfifo("p", 0666));
    uint32_t fid, link = walk_to("l");
    EQUAL(vbl_9p_walk(client, VBL_9P_ROOT, "up/secret", &fid, -1), -ENOTDIR);
    EQUAL(CALL(OPEN, .fid = link), -ELOOP);
    EQUAL(CALL(OPEN, .fid = walk_to("p")), -EACCES);
    EQUAL(CALL(CREATE, .fid = walk_to(""), .name = "l", .flags = RW | VBL_9P_O_TRUNC), -ELOOP);
    EQUAL(CALL(MKDIR, .fid = walk_to("up"), .name = "x"), -ENOTDIR);
    CHECK(CALL(SETATTR, .fid = link, .attr.valid = VBL_9P_SET_SIZE) < 0);
    CHECK(CALL(SETATTR, .fid = link, .attr.valid = VBL_9P_SET_MODE) < 0);
    DO(SETATTR, .fid = link, .attr.valid = VBL_9P_SET_MTIME | VBL_9P_SET_MTIME_GIVEN);
    DO(LINK, .fid2 = link, .name = "again");
    DO(XATTRCREATE, .fid = link, .name = "user.x");
    CHECK(CALL(CLUNK, .fid = link) < 0);
    struct stat s;
    CHECK(!stat("../secret", &s) && s.st_size == 6 && (s.st_mode & 0777) == 0666);
    CHECK(s.st_mtime && s.st_nlink == 1 && getxattr("../secret", "user.x", NULL, 0) < 0);
}

TEST_ON(ON_TCP, walk_from_a_directory_that_was_moved_out_is_stale)
{
    SERVE();
    CHECK(!mkdir("d", 0777));
    put_file("d/f", "mine");
    uint32_t d = walk_to("d"), closed = walk_to("d/f"), open = open_path("d/f", RW);
    CHECK(!rename("d", "../exported") && !symlink("../exported", "d"));
    EQUAL(CALL(WALK, .fid = d, .fid2 = 99, .count = 1, .names = {".."}), -ESTALE);
    EQUAL(CALL(WALK, .fid = d, .fid2 = 99, .count = 1, .names = {"f"}), -ESTALE);
    EQUAL(CALL(MKDIR, .fid = d, .name = "x"), -ESTALE);
    EQUAL(CALL(UNLINKAT, .fid = d, .name = "f"), -ESTALE);
    EQUAL(CALL(RENAMEAT, .fid = d, .name = "f", .text = "back"), -ESTALE);
    EQUAL(CALL(LINK, .fid2 = closed, .name = "back"), -ESTALE);
    EQUAL(CALL(OPEN, .fid = closed), -ESTALE);
    EQUAL(CALL(REMOVE, .fid = closed), -ESTALE);
    SAME_TEXT(read_text(open), "mine");
}

static atomic_bool race_is_over;

static void *swap_and_move(void *unused)
{
    while (!race_is_over) {
        renameat2(AT_FDCWD, "d", AT_FDCWD, "l", RENAME_EXCHANGE);
        if (rename("m", "../m") == 0)
            rename("../m", "m");
    }
    return unused;
}

TEST_ON(ON_TCP, walk_wins_no_race_with_renames)
{
    SERVE();
    put_file("../secret", "secret");
    CHECK(!mkdir("d", 0777) && !mkdir("m", 0777) && !symlink("..", "l"));
    uint32_t moved = walk_to("m");
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, swap_and_move, NULL));
    for (int i = 0; i < 500; i++) {
        int first = SEND(WALK, .fid2 = 98, .count = 2, .names = {"d", "secret"});
        int second = SEND(WALK, .fid = moved, .fid2 = 99, .count = 2, .names = {"..", "secret"});
        CHECK(!receive(first) && reply.count == 1);
        CHECK(receive(second) == ESTALE || reply.count == 1);
    }
    race_is_over = true;
    pthread_join(thread, NULL);
}

static void *make_and_remove(void *unused)
{
    while (!race_is_over) {
        mknod("f", S_IFREG | 0666, 0);
        unlink("f");
    }
    return unused;
}

TEST_ON(ON_TCP, create_succeeds_while_the_name_comes_and_goes)
{
    SERVE();
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, make_and_remove, NULL));
    for (int i = 0; i < 1000; i++) {
        DO(WALK, .fid2 = 99);
        DO(CREATE, .fid = 99, .name = "f", .flags = RW, .mode = 0666);
        DO(CLUNK, .fid = 99);
    }
    race_is_over = true;
    pthread_join(thread, NULL);
}

TEST_ON(ON_TCP, read_only_refuses_every_change)
{
    SERVE(.read_only = true);
    put_file("f", "kept");
    uint32_t f = walk_to("f"), open = open_path("f", 0);
    const struct vbl_9p_message *changes[] = {
        REQUEST(OPEN, .fid = f, .flags = VBL_9P_O_WRONLY),
        REQUEST(OPEN, .fid = f, .flags = RW),
        REQUEST(OPEN, .fid = f, .flags = VBL_9P_O_TRUNC),
        REQUEST(CREATE, .name = "x"),
        REQUEST(WRITE, .fid = open, .count = 1, .data = "x"),
        REQUEST(SETATTR, .fid = f, .attr.valid = VBL_9P_SET_SIZE),
        REQUEST(XATTRCREATE, .fid = f, .name = "user.x"),
        REQUEST(SYMLINK, .name = "x", .text = "y"),
        REQUEST(MKNOD, .name = "x", .mode = S_IFIFO),
        REQUEST(MKDIR, .name = "x"),
        REQUEST(LINK, .fid2 = f, .name = "x"),
        REQUEST(RENAME, .fid = f, .name = "x"),
        REQUEST(RENAMEAT, .name = "f", .text = "x"),
        REQUEST(UNLINKAT, .name = "f"),
        REQUEST(LOCK, .fid = open, .lock.type = VBL_9P_WRITE_LOCK),
        REQUEST(REMOVE, .fid = f),
    };
    for (size_t i = 0; i < COUNT(changes); i++) {
        note("change %zu", i);
        EQUAL(vbl_9p_request(client, changes[i], NULL, -1), -EROFS);
    }
    SAME_TEXT(read_text(open), "kept");
    CHECK(!unlink("f") && !rmdir("../export"));
}

/* ---- Listings, attributes and locks ---- */

TEST_ON(ON_TCP, readdir_goes_on_from_any_offset_with_small_buffers)
{
    enum { FILES = 10000 };
    static int seen[FILES], order[FILES + 2];
    static uint64_t offsets[FILES + 3];
    SERVE();
    put_file("0", "");
    for (int i = 1; i < FILES; i++) {
        char name[64];
        snprintf(name, sizeof name, "%0*d", 1 + i % 40, i);
        CHECK(!link("0", name));
    }
    uint32_t fid = open_path("", 0);
    struct vbl_9p_entry entry;
    int count = 0;
    do {
        DO(READDIR, .fid = fid, .offset = offsets[count], .count = 64 + (uint32_t)count % 900);
        for (struct vbl_9p_message rest = reply; vbl_9p_next_entry(&rest, &entry) > 0; count++) {
            CHECK(count < FILES + 2);
            order[count] = *entry.name == '.' ? -1 : (int)strtol(entry.name, NULL, 10);
            offsets[count + 1] = entry.next;
            CHECK(order[count] < 0 || !seen[order[count]]++);
        }
    } while (reply.count);
    EQUAL(count, FILES + 2);
    for (int i = FILES; i > 0; i -= 997) {
        DO(READDIR, .fid = fid, .offset = offsets[i], .count = 100);
        EQUAL(vbl_9p_next_entry(&reply, &entry), 1);
        EQUAL(*entry.name == '.' ? -1 : strtol(entry.name, NULL, 10), order[i]);
    }
    EQUAL(CALL(READDIR, .fid = fid, .count = 10), -EINVAL);
}

static int set_xattr(const char *name, const char *value, uint64_t size, uint32_t flags)
{
    uint32_t fid = walk_to("f");
    DO(XATTRCREATE, .fid = fid, .name = name, .offset = size, .flags = flags);
    for (size_t i = 0; value[i]; i++)
        DO(WRITE, .fid = fid, .offset = i, .count = 1, .data = value + i);
    return CALL(CLUNK, .fid = fid);
}

TEST_ON(ON_TCP, xattrs_are_set_listed_and_removed_with_the_right_errors)
{
    SERVE();
    put_file("f", "");
    if (setxattr("f", "user.a", "", 0, 0))
        skip("the temporary folder has no extended attributes");
    uint32_t f = walk_to("f");
    EQUAL(set_xattr("user.a", "value", 5, 0), 0);
    EQUAL(set_xattr("user.a", "x", 1, XATTR_CREATE), -EEXIST);
    EQUAL(set_xattr("user.a", "short", 6, 0), -EINVAL);
    DO(XATTRWALK, .fid = f, .fid2 = 100, .name = "user.a");
    EQUAL(reply.offset, 5);
    SAME_TEXT(read_text(100), "value");
    EQUAL(CALL(GETATTR, .fid = 100), -EBADF);
    DO(XATTRWALK, .fid = f, .fid2 = 101);
    DO(READ, .fid = 101, .count = 1000);
    CHECK(memmem(reply.data, reply.count, "user.a", 7));
    EQUAL(CALL(XATTRWALK, .fid = f, .fid2 = 102, .name = "odd.a"), -EOPNOTSUPP);
    EQUAL(CALL(XATTRCREATE, .fid = f, .name = "user.a", .offset = 65537), -E2BIG);
    EQUAL(set_xattr("user.a", "", 0, XATTR_REPLACE), 0);
    EQUAL(CALL(XATTRWALK, .fid = f, .fid2 = 102, .name = "user.a"), -ENODATA);

    uint32_t next = 102;
    while (!CALL(XATTRWALK, .fid = f, .fid2 = next))
        next++;
    CHECK(reply.error == ENOMEM && next == 100 + 128);
    DO(CLUNK, .fid = 100);
    DO(XATTRWALK, .fid = f, .fid2 = next);
}

TEST_ON(ON_TCP, xattrs_of_a_tree_without_them_are_not_supported)
{
    operations.getxattr = NULL;
    operations.setxattr = NULL;
    SERVE();
    EQUAL(CALL(XATTRWALK, .fid2 = 100, .name = "security.selinux"), -EOPNOTSUPP);
    EQUAL(CALL(XATTRCREATE, .name = "user.a"), -EOPNOTSUPP);
}

static bool locks(uint32_t fid, uint32_t process, uint8_t type, uint64_t start, uint64_t length)
{
    DO(LOCK, .fid = fid, .lock = {type, start, length, process, "host"});
    return reply.status == VBL_9P_LOCK_DONE;
}

TEST(locks_belong_to_their_owner_and_cover_only_their_range)
{
    SERVE();
    put_file("f", "");
    uint32_t a = open_path("f", 0), b = open_path("f", RW);
    CHECK(locks(a, 1, VBL_9P_READ_LOCK, 10, 10));
    CHECK(locks(b, 1, VBL_9P_WRITE_LOCK, 10, 10));
    CHECK(!locks(b, 2, VBL_9P_READ_LOCK, 19, 5));
    CHECK(locks(b, 2, VBL_9P_WRITE_LOCK, 20, 0));
    CHECK(locks(b, 3, VBL_9P_UNLOCK, 0, 0));
    DO(GETLOCK, .fid = b, .lock = {VBL_9P_READ_LOCK, 0, 15, 2, "host"});
    CHECK(reply.lock.type == VBL_9P_WRITE_LOCK && reply.lock.start == 10 &&
          reply.lock.length == 10);
    int local = open("f", O_RDWR);
    CHECK(fcntl(local, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = 15, .l_len = 1}));

    vbl_9p_client *first = client;
    client = connect_again();
    uint32_t c = open_path("f", RW);
    CHECK(!locks(c, 1, VBL_9P_WRITE_LOCK, 10, 10));
    CHECK(locks(c, 1, VBL_9P_WRITE_LOCK, 0, 10));
    vbl_9p_client_close(first);
    EVENTUALLY(locks(c, 1, VBL_9P_WRITE_LOCK, 0, 0));
}

TEST_ON(ON_TCP, locks_have_a_limit_on_owners)
{
    SERVE();
    put_file("f", "");
    uint32_t fid = open_path("f", RW), owners = 0;
    while (!CALL(LOCK, .fid = fid, .lock.process = owners))
        owners++;
    EQUAL(reply.error, ENOLCK);
    AT_MOST(owners, 1024);
    CHECK(locks(fid, 0, VBL_9P_UNLOCK, 0, 0) && owners > 900);
    DO(LOCK, .fid = fid, .lock = {.type = VBL_9P_UNLOCK});
    DO(LOCK, .fid = fid, .lock.process = owners);
}

TEST_ON(ON_TCP, locks_that_are_undone_in_parts_leave_no_owner)
{
    SERVE();
    put_file("f", "");
    uint32_t a = open_path("f", RW), b = open_path("f", RW);
    int before = descriptors();
    for (uint32_t process = 0; process < 1100; process++) {
        CHECK(locks(a, process, VBL_9P_WRITE_LOCK, 10, 30));
        CHECK(locks(b, process, VBL_9P_UNLOCK, 20, 10) && locks(b, process, VBL_9P_UNLOCK, 5, 15));
        CHECK(process || !locks(a, 9999, VBL_9P_READ_LOCK, 39, 1));
        CHECK(locks(b, process, VBL_9P_UNLOCK, 30, 10));
    }
    EQUAL(descriptors(), before);
}

TEST_ON(ON_TCP, locks_for_reading_do_not_open_the_file_for_writing)
{
    SERVE();
    put_file("f", "");
    uint32_t fid = open_path("f", 0);
    CHECK(locks(fid, 1, VBL_9P_READ_LOCK, 0, 10) && locks(fid, 1, VBL_9P_READ_LOCK, 100, 0));
    /* Like running a program, a lease is refused while anyone has the file open for writing. */
    int local = open("f", O_RDONLY);
    CHECK(!fcntl(local, F_SETLEASE, F_RDLCK) && !close(local));

    CHECK(locks(fid, 1, VBL_9P_WRITE_LOCK, 5, 10));
    CHECK(!locks(fid, 2, VBL_9P_WRITE_LOCK, 0, 1) && !locks(fid, 2, VBL_9P_WRITE_LOCK, 9999, 1));
    CHECK(locks(fid, 2, VBL_9P_READ_LOCK, 4, 1) && !locks(fid, 2, VBL_9P_READ_LOCK, 5, 1));
    CHECK(locks(fid, 2, VBL_9P_WRITE_LOCK, 15, 85));
}

TEST_ON(ON_TCP, locks_have_a_limit_on_ranges)
{
    SERVE();
    uint32_t fid = 0, ranges = 0;
    do {
        char name[16];
        snprintf(name, sizeof name, "%u", ranges / 128);
        if (ranges % 128 == 0) {
            put_file(name, "");
            fid = open_path(name, RW);
        }
    } while (!CALL(LOCK, .fid = fid, .lock = {.start = ranges * 2UL, .length = 1}) &&
             ++ranges < 20000);
    CHECK(reply.error == ENOLCK && ranges == 16384);
    DO(LOCK, .fid = fid - 1, .lock.type = VBL_9P_UNLOCK);
    DO(LOCK, .fid = fid);
}

/* ---- Users ---- */

static void need_root(void)
{
    if (getuid())
        skip("it needs root");
}

TEST(root_is_squashed_by_default)
{
    need_root();
    SERVE(.user = "");
    put_file("private", "");
    CHECK(!chmod("private", 0660));
    EQUAL(CALL(OPEN, .fid = walk_to("private")), -EACCES);
    CHECK(!chmod("private", 0711));
    EQUAL(CALL(OPEN, .fid = walk_to("private")), -EACCES);
    EQUAL(CALL(MKNOD, .name = "null", .mode = S_IFCHR, .major = 1, .minor = 3), -EPERM);
    DO(CREATE, .fid = walk_to(""), .name = "f", .mode = 0666, .gid = 0);
    struct stat s;
    CHECK(!stat("f", &s) && s.st_uid == 65534 && s.st_gid);
    EQUAL(set_xattr("trusted.x", "x", 1, 0), -EPERM);
    EQUAL(CALL(SETATTR, .fid = walk_to("f"), .attr.valid = VBL_9P_SET_UID), -EPERM);
    SAME_TEXT(text_of("private"), "");
}

TEST_ON(ON_TCP, a_user_database_that_cannot_be_read_is_an_error)
{
    struct rlimit limit, none;
    struct vbl_9p_server_options options =
        VBL_INIT(options, .operations = &operations, .user = "1");
    CHECK(!getrlimit(RLIMIT_NOFILE, &limit));
    none = (struct rlimit){0, limit.rlim_max};
    CHECK(!setrlimit(RLIMIT_NOFILE, &none));
    int code = vbl_9p_server_open(&server, &options);
    CHECK(!setrlimit(RLIMIT_NOFILE, &limit) && code < 0);
    MENTIONS(vbl_last_error(), "the user database");
}

TEST(multi_user_acts_as_each_attaching_user)
{
    need_root();
    SERVE(.multi_user = true);
    DO(ATTACH, .fid = 100, .fid2 = VBL_9P_NONE, .uid = 4001);
    DO(ATTACH, .fid = 200, .fid2 = VBL_9P_NONE, .uid = VBL_9P_NONE, .text = "nobody");
    EQUAL(CALL(ATTACH, .fid = 300, .fid2 = VBL_9P_NONE, .uid = VBL_9P_NONE, .text = "?"), -EPERM);
    DO(MKDIR, .fid = 100, .name = "a", .mode = 0700, .gid = 4002);
    DO(MKDIR, .fid = 200, .name = "b", .mode = 0700, .gid = 0);
    DO(WALK, .fid = 200, .fid2 = 201, .count = 1, .names = {"a"});
    EQUAL(CALL(MKDIR, .fid = 201, .name = "x"), -EACCES);
    DO(MKDIR, .fid = walk_to("a"), .name = "x");
    struct stat s;
    CHECK(!stat("a", &s) && s.st_uid == 4001 && s.st_gid == 4002);
    CHECK(!stat("b", &s) && s.st_uid == 65534 && s.st_gid);
    CHECK(!stat("a/x", &s) && s.st_uid == 0);
}

/* Gives the root of the export to a user, as fid 100. */
static void attach_as(uint32_t uid)
{
    DO(ATTACH, .fid = 100, .fid2 = VBL_9P_NONE, .uid = uid);
}

static uint32_t walk_as_user(const char *path)
{
    uint32_t fid;
    EQUAL(vbl_9p_walk(client, 100, path, &fid, -1), 0);
    return fid;
}

static void make_directory(const char *path, gid_t gid, mode_t mode)
{
    CHECK(!mkdir(path, 0) && !chown(path, 0, gid) && !chmod(path, mode));
}

/* Linux sends the directory's group there, whether the user is in it or not. */
TEST_ON(ON_TCP, multi_user_gets_no_rights_from_a_set_gid_directory)
{
    need_root();
    SERVE(.multi_user = true);
    make_directory("team", 4002, 02775);
    make_directory("open", 4002, 02777);
    attach_as(4001);
    EQUAL(CALL(MKDIR, .fid = walk_as_user("team"), .name = "d", .gid = 4002), -EACCES);
    DO(MKDIR, .fid = walk_as_user("open"), .name = "d", .mode = 02755, .gid = 4002);
    DO(CREATE, .fid = walk_as_user("open"), .name = "f", .mode = 02755, .gid = 4002);
    struct stat s;
    CHECK(!stat("open/d", &s) && s.st_gid == 4002 && s.st_mode == (S_IFDIR | 02755));
    CHECK(!stat("open/f", &s) && s.st_gid == 4002 && s.st_mode == (S_IFREG | 0755));
}

TEST_ON(ON_TCP, multi_user_lets_an_owner_use_the_groups_of_the_client)
{
    need_root();
    SERVE(.multi_user = true);
    make_directory("team", 4003, 0775);
    put_file("theirs", "kept");
    CHECK(!chown("theirs", 0, 4002) && !chmod("theirs", 0664));
    const uint32_t users[] = {4001, 65534};
    for (size_t i = 0; i < COUNT(users); i++) {
        note("user %u", users[i]);
        struct stat s;
        attach_as(users[i]);
        DO(MKDIR, .fid = 100, .name = "d", .mode = 0775, .gid = 4002);
        uint32_t d = walk_as_user("d");
        DO(SETATTR, .fid = d, .attr = {.valid = VBL_9P_SET_MODE, .mode = 02775});
        CHECK(!stat("d", &s) && s.st_gid == 4002 && s.st_mode == (S_IFDIR | 02775));
        DO(SETATTR, .fid = d, .attr = {.valid = VBL_9P_SET_GID, .gid = 4003});
        CHECK(!stat("d", &s) && s.st_gid == 4003);
        EQUAL(CALL(SETATTR, .fid = d, .attr = {.valid = VBL_9P_SET_GID, .gid = 0}), -EPERM);
        EQUAL(CALL(SETATTR, .fid = walk_as_user("theirs"),
                   .attr = {.valid = VBL_9P_SET_MODE | VBL_9P_SET_SIZE, .mode = 02664}),
              -EACCES);
        DO(REMOVE, .fid = d);
        DO(CLUNK, .fid = 100);
    }
    attach_as(65534);
    EQUAL(CALL(MKDIR, .fid = walk_as_user("team"), .name = "d", .gid = 4003), -EACCES);
}

static int chmod_as_user(const char *path, uint32_t mode)
{
    return CALL(SETATTR, .fid = walk_as_user(path),
                .attr = {.valid = VBL_9P_SET_MODE, .mode = mode});
}

TEST_ON(ON_TCP, multi_user_lets_a_writer_clear_set_id_bits_and_no_more)
{
    need_root();
    SERVE(.multi_user = true);
    put_file("open", "");
    put_file("closed", "");
    CHECK(!chmod("open", 06776) && !chmod("closed", 06755));
    attach_as(4001);
    EQUAL(chmod_as_user("closed", 0755), -EPERM);
    EQUAL(chmod_as_user("open", 0777), -EPERM);
    EQUAL(chmod_as_user("open", 0776), 0);
    struct stat status;
    CHECK(!stat("open", &status));
    EQUAL(status.st_mode, S_IFREG | 0776);
    EQUAL(chmod_as_user("open", 04776), -EPERM);
}

TEST_ON(ON_TCP, multi_user_searches_and_runs_what_it_may_not_read)
{
    need_root();
    SERVE(.multi_user = true);
    make_directory("d", 0, 0711);
    put_file("d/program", "code");
    put_file("d/private", "");
    CHECK(!chmod("d/program", 0711) && !chmod("d/private", 0710));
    attach_as(4001);
    EQUAL(CALL(OPEN, .fid = walk_as_user("d")), -EACCES);
    EQUAL(CALL(OPEN, .fid = walk_as_user("d/program"), .flags = RW), -EACCES);
    uint32_t program = walk_as_user("d/program");
    DO(OPEN, .fid = program);
    SAME_TEXT(read_text(program), "code");
    EQUAL(CALL(OPEN, .fid = walk_as_user("d/private")), -EACCES);
}
