/* Grants, reads and writes across lost paths, behind a proxy that resets them. */
#include "access.h"
#include "proxy.h"

TEST_ON(ON_TCP, resume_keeps_handles_and_repeats_transfers)
{
    connect_through_proxy(NULL, NULL);
    open_regions(false);
    uint64_t handle = grant(0, ROOM, BOTH);
    for (size_t cut_after = 1; cut_after < 800000; cut_after = cut_after * 3 + 7) {
        size_t resets = proxy.resets;
        memcpy(near, bytes(cut_after, 400000), 400000);
        proxy.until_reset = cut_after;
        OK(move(true, handle, 0, 0, 400000));
        OK(move(false, handle, 400000, 0, 400000));
        await_done(0, 0);
        await_done(400000, 0);
        CHECK(memcmp(near, near + 400000, 400000) == 0);
        EQUAL(proxy.resets, resets + 1);
    }
}

/* The path goes between the message's arrival and the write's result. */
TEST_ON(ON_TCP, resume_does_not_repeat_a_write_that_a_message_has_followed)
{
    connect_through_proxy(NULL, NULL);
    open_regions(false);
    uint64_t handle = grant(0, 1000, BOTH);
    for (int revoking = 0; revoking < 2; revoking++) {
        UNTIL(!vbl_queued(client.conn) && !vbl_queued(server.conn));
        client.stopped = server.stopped = true;
        OK(move(true, handle, 0, 0, 1000));
        SEND(&client, 1, 10);
        run_for(50);
        while (!server.first)
            turn(&server, 100);
        cut();
        server.stopped = false;
        RECEIVE(&server, 1, 10);
        CHECK(memcmp(far, near, 1000) == 0);
        memset(far, CANARY, 1000);
        if (revoking) {
            OK(vbl_revoke(server.conn, handle));
            EXPECT(&server, VBL_REVOKED);
        }
        client.stopped = false;
        await_done(0, 0);
        exchange(10);
        CHECK(untouched(0, 1000));
    }
}

TEST_ON(ON_TCP, resume_drops_a_handle_that_was_revoked_meanwhile)
{
    connect_through_proxy(NULL, NULL);
    open_regions(false);
    uint64_t handle = grant(0, 1000, BOTH);
    client.stopped = true;
    cut();
    UNTIL(info_of(server.conn).resuming);
    OK(vbl_revoke(server.conn, handle));
    EXPECT(&server, VBL_REVOKED);
    OK(move(true, handle, 0, 0, 1000));
    client.stopped = false;
    await_done(0, -EBADF);
    EXPECT(&server, VBL_REFUSED);
    FAILS(move(true, handle, 0, 0, 1000), EBADF);
    CHECK(untouched(0, 1000));
}
