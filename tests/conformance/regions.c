/* Regions as the process's, and those of a caller's memfd. */
#include "access.h"

#include <fcntl.h>
#include <sys/mman.h>

TEST(region_serves_any_loop_and_outlives_them)
{
    static char sink[2000];
    vbl_region *shared, *own;
    char *memory;
    OK(vbl_region_alloc(NULL, 4096, BOTH | VBL_LOCAL_WRITE, (void **)&memory, &shared));
    OK(vbl_region_open(NULL, sink, sizeof sink, VBL_LOCAL_WRITE, &own));
    for (size_t round = 0; round < 2; round++) {
        connect_with(NULL, NULL);
        memcpy(memory, bytes(round, 4096), 4096);
        struct end *ends[] = {&client, &server};
        for (size_t i = 0; i < 2; i++) {
            uint64_t handle;
            OK(vbl_grant(ends[i]->conn, shared, memory + i, 1000, BOTH, &handle));
            exchange(10);
            OK(vbl_remote_read(ends[!i]->conn,
                               &(struct vbl_transfer){own, sink, 1000, handle, 0, NULL}));
            EQUAL(EXPECT(ends[!i], VBL_DONE)->status, 0);
            CHECK(!memcmp(sink, memory + i, 1000));
            EQUAL(counters_of(ends[!i]->conn).direct_bytes, is_direct(true) ? 1000 : 0);
        }
        FAILS(vbl_region_close(shared), EBUSY);
        finish_both();
    }
    OK(vbl_region_close(shared));
    OK(vbl_region_close(own));
}

TEST(region_of_a_closed_loop_lasts_while_another_uses_it)
{
    vbl_loop *third;
    connect_with(NULL, NULL);
    open_regions(false);
    OK(vbl_loop_open(&third, NULL));
    OK(vbl_region_alloc(third, 4096, BOTH, (void **)&far, &far_region));
    memcpy(far, bytes(2, 4096), 4096);
    uint64_t handle = grant(0, 4096, BOTH);
    vbl_loop_close(third);
    OK(move(false, handle, 0, 0, 4096));
    await_done(0, 0);
    CHECK(!memcmp(near, bytes(2, 4096), 4096));
}

TEST_ON(ON_TCP | ON_SHM, region_can_be_a_sealed_memfd)
{
    char copy[100];
    connect_with(NULL, NULL);
    open_regions(false);
    int fd = memfd_create("cache", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    EQUAL(ftruncate(fd, 10000), 0);
    FAILS(vbl_region_map(server.loop, fd, 10000, BOTH, (void **)&far, &far_region), EINVAL);
    MENTIONS(vbl_last_error(), "F_SEAL_SHRINK");
    EQUAL(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
    FAILS(vbl_region_map(server.loop, fd, 10001, BOTH, (void **)&far, &far_region), EINVAL);
    FAILS(vbl_region_map(server.loop, -1, 10000, BOTH, (void **)&far, &far_region), EBADF);
    int descriptors = open_descriptors();
    OK(vbl_region_map(server.loop, fd, 10000, BOTH, (void **)&far, &far_region));
    uint64_t handle = grant(5000, 100, BOTH);
    OK(move(true, handle, 0, 0, 100));
    await_done(0, 0);
    EQUAL(counters_of(client.conn).direct_bytes, is_direct(true) ? 100 : 0);
    OK(vbl_revoke(server.conn, handle));
    EXPECT(&server, VBL_REVOKED);
    OK(vbl_region_close(far_region));
    EQUAL(open_descriptors(), descriptors);
    EQUAL(pread(fd, copy, sizeof copy, 5000), sizeof copy);
    CHECK(!memcmp(copy, near, sizeof copy));
}

TEST_ON((ON_SHM | ON_BEST_SHM) & UNKEYED, region_of_ordinary_memory_is_read_in_one_copy)
{
    set_up(false);
    uint64_t handle = grant(0, ROOM, BOTH);
    memcpy(far, bytes(2, ROOM), ROOM);
    OK(move(false, handle, 0, 0, MIB));
    await_done(0, 0);
    EQUAL(counters_of(client.conn).direct_bytes, 0);

    /* The ring is faster unless the owner sleeps. */
    run_for(20);
    server.stopped = true;
    OK(move(false, handle, 0, 5, 64 * KIB));
    await_done(0, 0);
    CHECK(!memcmp(near, far + 5, 64 * KIB));
    EQUAL(counters_of(client.conn).direct_bytes, 64 * KIB);

    server.stopped = false;
    client.stopped = true;
    OK(vbl_revoke(server.conn, handle));
    EXPECT(&server, VBL_REVOKED);
    memset(far, CANARY, ROOM);
    OK(move(false, handle, 0, 0, 64 * KIB));
    client.stopped = false;
    await_done(0, -EBADF);
    CHECK(!memcmp(near, bytes(2, ROOM) + 5, 64 * KIB));
}
