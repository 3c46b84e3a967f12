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

void set_up(bool allocated)
{
    note("%s memory", allocated ? "the library's" : "the user's");
    connect_with(NULL, NULL);
    open_regions(allocated);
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

bool may_peek(void)
{
    return !suite_encrypts && target.path == VBL_SHM;
}

struct vbl_range *scatter(uint64_t handle, size_t count, size_t size)
{
    static struct vbl_range ranges[1000000];
    uint64_t state = count;
    CHECK(count <= COUNT(ranges) && count * size <= ROOM);
    for (size_t i = 0; i < count; i++) {
        size_t other = next_random(&state) % (i + 1);
        ranges[i] =
            (struct vbl_range){near_region, near + i * size, size, handle, ranges[other].remote};
        ranges[other].remote = i * size;
    }
    return ranges;
}

int move_all(bool writing, const struct vbl_range *ranges, size_t count)
{
    return (writing ? vbl_remote_writev : vbl_remote_readv)(client.conn, ranges, count,
                                                            BATCH(.token = near));
}

bool all_match(const struct vbl_range *ranges, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (memcmp(ranges[i].local, far + ranges[i].remote, ranges[i].size) != 0)
            return false;
    return true;
}

bool ignore_revoked(struct end *end, struct vbl_event *event)
{
    (void)end;
    return event->type == VBL_REVOKED;
}
