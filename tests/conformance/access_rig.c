#include "access.h"

char *near, *far;
vbl_region *near_region, *far_region;

void open_regions(bool allocated)
{
    static char near_memory[ROOM], far_memory[ROOM];
    near = near_memory;
    far = far_memory;
    OK(vbl_region_open(client.loop, near, ROOM, VBL_LOCAL_WRITE, &near_region));
    if (allocated)
        OK(vbl_region_alloc(server.loop, ROOM, BOTH | VBL_LOCAL_WRITE, (void **)&far, &far_region));
    else
        OK(vbl_region_open(server.loop, far, ROOM, BOTH | VBL_LOCAL_WRITE, &far_region));
    memcpy(near, bytes(1, ROOM), ROOM);
    memset(far, CANARY, ROOM);
}

uint64_t grant(size_t at, size_t size, int rights)
{
    uint64_t handle, received;
    OK(vbl_grant(server.conn, far_region, far + at, size, rights, &handle));
    OK(vbl_send(server.conn, &handle, sizeof handle, 0));
    memcpy(&received, EXPECT(&client, VBL_MESSAGE)->data, sizeof received);
    CHECK(received == handle && handle);
    return handle;
}

int move(bool writing, uint64_t handle, size_t at, uint64_t offset, size_t size)
{
    struct vbl_transfer transfer = {near_region, near + at, size, handle, offset, near + at};
    return (writing ? vbl_remote_write : vbl_remote_read)(client.conn, &transfer);
}

void await_done(size_t at, int status)
{
    struct vbl_event *done = EXPECT(&client, VBL_DONE);
    CHECK(done->data == near + at);
    EQUAL(done->status, status);
}

bool untouched(size_t from, size_t to)
{
    return from == to ||
           (far[from] == CANARY && !memcmp(far + from, far + from + 1, to - from - 1));
}

bool is_direct(bool allocated)
{
    return !suite_encrypts && target.bit != ON_XRC &&
           ((target.bit & ON_VERBS) || (allocated && target.path == VBL_SHM));
}
