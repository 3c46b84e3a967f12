/* What a fid means after its name has changed. Linux keeps a name's fid for as long as any process
 * has the file open, and clones it for everyone else who asks for that name. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "rig.h"

#define RW VBL_9P_O_RDWR

static uint32_t clone_of(uint32_t fid)
{
    uint32_t clone = vbl_9p_new_fid(client);
    DO(WALK, .fid = fid, .fid2 = clone);
    return clone;
}

static uint32_t open_clone(uint32_t fid, uint32_t flags)
{
    uint32_t clone = clone_of(fid);
    DO(OPEN, .fid = clone, .flags = flags);
    return clone;
}

static struct vbl_9p_attr attr_of(uint32_t fid)
{
    DO(GETATTR, .fid = fid);
    return reply.attr;
}

static void replace(const char *path, const char *text)
{
    put_file("new", text);
    CHECK(!rename("new", path));
}

TEST_ON(ON_TCP, names_mean_the_file_that_has_replaced_another)
{
    SERVE();
    put_file("f", "old");
    uint32_t name = walk_to("f"), held = open_clone(name, RW), early = clone_of(name);
    replace("f", "newer");
    DO(WRITE, .fid = open_clone(name, RW), .count = 1, .data = "N");
    SAME_TEXT(text_of("f"), "Newer");
    DO(OPEN, .fid = early);
    SAME_TEXT(read_text(early), "Newer");

    replace("f", "the third");
    EQUAL(attr_of(name).size, 9);
    replace("f", "the fourth");
    DO(SETATTR, .fid = name, .attr = {.valid = VBL_9P_SET_SIZE, .size = 8});
    SAME_TEXT(text_of("f"), "the four");
    replace("f", "the fifth");
    DO(LINK, .fid2 = name, .name = "again");
    SAME_TEXT(text_of("again"), "the fifth");

    SAME_TEXT(read_text(held), "old");
    SAME_TEXT(read_text(open_clone(held, 0)), "old");
    EQUAL(attr_of(held).size, 3);

    CHECK(!symlink("one", "l"));
    uint32_t link = walk_to("l");
    CHECK(!unlink("l") && !symlink("two", "l"));
    DO(READLINK, .fid = link);
    SAME_TEXT(reply.text, "two");
}

static void replace_a_directory(void)
{
    SERVE();
    CHECK(!mkdir("d", 0777) && !mkdir("d/e", 0777));
    put_file("d/e/f", "old");
    uint32_t e = walk_to("d/e"), f = walk_to("d/e/f"), held = open_clone(e, 0), fid;
    CHECK(!rename("d", "old") && !mkdir("d", 0777) && !mkdir("d/e", 0777));
    put_file("d/e/f", "new");
    SAME_TEXT(read_text(open_clone(f, 0)), "new");
    DO(CREATE, .fid = clone_of(e), .name = "g", .flags = RW, .mode = 0666);
    SAME_TEXT(text_of("d/e/g"), "");
    EQUAL(vbl_9p_walk(client, held, "f", &fid, -1), 0);
    SAME_TEXT(read_text(open_clone(fid, 0)), "old");

    CHECK(!mkdir("../outside", 0777) && !mkdir("../outside/e", 0777));
    put_file("../outside/e/f", "secret");
    CHECK(!rename("d", "second") && !symlink("../outside", "d"));
    SAME_TEXT(read_text(open_clone(f, 0)), "new");
}

TEST_ON(ON_TCP, names_follow_a_replaced_directory_but_no_link)
{
    replace_a_directory();
}

TEST_ON(ON_TCP, names_are_followed_on_a_kernel_without_openat2)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat2, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(steps), steps}))
        skip("there is no seccomp");
    replace_a_directory();
}

TEST_ON(ON_TCP, names_that_are_gone_open_nothing_unless_they_create)
{
    SERVE();
    CHECK(!mkdir("archive", 0777));
    put_file("log", "old");
    CHECK(!chmod("log", 0640));
    uint32_t name = walk_to("log");
    CHECK(!rename("log", "archive/log"));
    EQUAL(CALL(OPEN, .fid = clone_of(name), .flags = RW), -ENOENT);
    EQUAL(CALL(SETATTR, .fid = name, .attr.valid = VBL_9P_SET_SIZE), -ENOENT);
    EQUAL(attr_of(name).size, 3); /* which is how Linux sends fstat(2) */

    DO(WRITE, .fid = open_clone(name, RW | VBL_9P_O_CREAT), .count = 5, .data = "fresh");
    SAME_TEXT(text_of("log"), "fresh");
    SAME_TEXT(text_of("archive/log"), "old");
    EQUAL(attr_of(name).mode, S_IFREG | 0600);

    CHECK(!unlink("log") && !mkfifo("log", 0666));
    EQUAL(CALL(OPEN, .fid = clone_of(name), .flags = RW | VBL_9P_O_CREAT), -ESTALE);
}

/* Linux takes the offset from the name's size. */
TEST_ON(ON_TCP, names_that_are_rotated_do_not_mislead_an_appender)
{
    SERVE();
    put_file("log", "one\ntwo\n");
    uint32_t name = walk_to("log"), log = open_clone(name, RW | VBL_9P_O_APPEND);
    CHECK(!rename("log", "log.1"));
    put_file("log", "");
    uint64_t size = attr_of(name).size;
    EQUAL(size, 0);
    DO(WRITE, .fid = log, .offset = size, .count = 6, .data = "three\n");
    SAME_TEXT(text_of("log.1"), "one\ntwo\nthree\n");
    SAME_TEXT(text_of("log"), "");
}

TEST_ON(ON_TCP, names_are_not_created_again_on_a_read_only_export)
{
    SERVE(.read_only = true);
    put_file("f", "");
    uint32_t name = walk_to("f");
    CHECK(!unlink("f"));
    EQUAL(CALL(OPEN, .fid = name, .flags = VBL_9P_O_CREAT), -ENOENT);
    SAME_TEXT(text_of("f"), "(missing)");
}

TEST_ON(ON_TCP, names_in_a_renamed_directory_still_serve_whoever_works_there)
{
    SERVE();
    CHECK(!mkdir("d", 0777));
    put_file("d/f", "text");
    uint32_t d = walk_to("d"), f = walk_to("d/f");
    CHECK(!rename("d", "e"));
    SAME_TEXT(read_text(open_clone(f, 0)), "text");
    DO(MKDIR, .fid = d, .name = "made", .mode = 0777);
    CHECK(!rmdir("e/made") && !unlink("e/f"));
    EQUAL(CALL(OPEN, .fid = f), -ENOENT);
}

TEST_ON(ON_TCP, names_move_with_the_clients_own_renames)
{
    SERVE();
    CHECK(!mkdir("d", 0777));
    put_file("d/a", "moved");
    put_file("d/b", "overwritten");
    uint32_t d = walk_to("d"), a = walk_to("d/a"), b = walk_to("d/b");
    DO(RENAMEAT, .fid = d, .name = "a", .fid2 = d, .text = "b");
    DO(RENAME, .fid = clone_of(d), .name = "e");
    CHECK(!mkdir("d", 0777));
    put_file("d/b", "a decoy");
    put_file("e/a", "a decoy");
    SAME_TEXT(read_text(open_clone(a, 0)), "moved");
    SAME_TEXT(read_text(open_clone(b, 0)), "overwritten");
    EQUAL(CALL(RENAMEAT, .fid = d, .name = "b", .text = "d"), -EISDIR);
    replace("e/b", "replaced");
    SAME_TEXT(read_text(open_clone(a, 0)), "replaced");
}

TEST_ON(ON_TCP, names_form_no_cycle_after_renames_at_both_ends)
{
    SERVE();
    CHECK(!mkdir("a", 0777) && !mkdir("a/b", 0777));
    uint32_t a = walk_to("a"), b = walk_to("a/b");
    CHECK(!rename("a/b", "b"));
    DO(RENAMEAT, .name = "a", .fid2 = b, .text = "a");
    DO(MKDIR, .fid = a, .name = "x", .mode = 0777);
    CHECK(!rmdir("b/a/x"));
}

/* ---- Versions. A caching Linux takes two names for one file only if their versions agree. ---- */

TEST_ON(ON_TCP, versions_of_hard_links_agree_while_the_client_holds_one)
{
    SERVE();
    put_file("a", "one");
    uint32_t a = walk_to("a"), first = attr_of(a).qid.version;
    put_file("a", "changed");
    CHECK(attr_of(a).qid.version != first && !link("a", "b"));
    uint32_t b = walk_to("b");
    EQUAL(attr_of(b).qid.version, first);
    DO(CLUNK, .fid = a);
    DO(CLUNK, .fid = b);
    CHECK(attr_of(walk_to("b")).qid.version != first);
}

TEST_ON(ON_TCP, versions_change_even_if_size_and_time_are_put_back)
{
    SERVE();
    struct stat before, after;
    put_file("f", "one");
    uint32_t fid = walk_to("f"), first = attr_of(fid).qid.version;
    CHECK(!stat("f", &before));
    do {
        put_file("f", "two");
        CHECK(!utimensat(AT_FDCWD, "f", (struct timespec[]){before.st_atim, before.st_mtim}, 0));
        CHECK(!stat("f", &after));
    } while (after.st_ctim.tv_nsec == before.st_ctim.tv_nsec);
    CHECK(attr_of(fid).qid.version != first);
}
