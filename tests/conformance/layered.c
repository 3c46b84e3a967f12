/* What a library on top of verbline needs: posted functions, and its own events. */
#include "rig.h"

#include <pthread.h>

static struct {
    int count;
    pthread_t thread;
    vbl_timer *timer;
} posted;

static void count_in_order(void *number)
{
    EQUAL((intptr_t)number, posted.count++);
    CHECK(pthread_equal(pthread_self(), posted.thread));
}

/* The checks are for one thread, so a post that fails shows in the count instead. */
static void *post_many(void *loop)
{
    for (intptr_t i = 0; i < 3000 && !vbl_loop_post(loop, count_in_order, (void *)i); i++)
        continue;
    vbl_wake(loop);
    return NULL;
}

TEST_ON(ONCE, threads_post_functions_that_run_in_order_on_the_loop)
{
    pthread_t thread;
    start(&client, NULL);
    posted.thread = pthread_self();
    FAILS(vbl_loop_post(client.loop, NULL, NULL), EINVAL);
    EQUAL(pthread_create(&thread, NULL, post_many, client.loop), 0);
    EQUAL(turn(&client, -1), 1);
    EXPECT(&client, VBL_WAKE);
    EQUAL(posted.count, 3000);
    pthread_join(thread, NULL);
}

TEST_ON(ONCE, wake_comes_after_the_functions_posted_before_it)
{
    start(&client, NULL);
    posted.thread = pthread_self();
    post_many(client.loop);
    EQUAL(turn(&client, -1), 1);
    EXPECT(&client, VBL_WAKE);
    EQUAL(posted.count, 3000);
}

static void send_one(void *conn)
{
    struct vbl_event event;
    FAILS(vbl_wait(client.loop, &event, 1, 0), EDEADLK);
    OK(vbl_send(conn, bytes(1, 100), 100, VBL_MORE));
}

TEST(posted_function_may_send_but_not_wait)
{
    connect_with(NULL, NULL);
    OK(vbl_loop_post(client.loop, send_one, client.conn));
    RECEIVE(&server, 1, 100);
}

static void post_again(void *loop)
{
    posted.count++;
    int code = vbl_loop_post(loop, post_again, loop);
    if (code) {
        EQUAL(code, -ESHUTDOWN);
        vbl_timer_close(posted.timer);
        posted.timer = NULL;
    }
}

TEST_ON(ONCE, posted_functions_starve_nothing_and_all_run_by_the_close)
{
    start(&client, NULL);
    OK(vbl_timer_open(client.loop, NULL, &posted.timer));
    vbl_timer_set(posted.timer, 5, 0);
    OK(vbl_loop_post(client.loop, post_again, client.loop));
    EQUAL(turn(&client, -1), 1);
    EXPECT(&client, VBL_TIMER);
    int before = posted.count;
    finish(&client);
    CHECK(posted.count > before && !posted.timer);
}

/* Waits for the server's next batch, which must start with a message. */
static int next_messages(struct vbl_event *events, int max)
{
    int count = 0;
    for (int64_t deadline = patience(); !count && now_ms() < deadline;) {
        turn(&client, 0);
        count = vbl_wait(server.loop, events, max, 1);
    }
    CHECK(count > 0 && events[0].type == VBL_MESSAGE);
    return count;
}

TEST(set_user_reaches_the_messages_in_the_batch)
{
    struct vbl_event events[8];
    connect_with(NULL, NULL);
    for (int i = 0; i < 3; i++)
        OK(vbl_send(client.conn, "abc", 3, i < 2 ? VBL_MORE : 0));
    EQUAL(next_messages(events, 8), 3);
    vbl_set_user(server.conn, &posted);
    for (int i = 0; i < 3; i++)
        CHECK(events[i].user == &posted);
}

static void set_user(void *conn)
{
    vbl_set_user(conn, &posted);
    posted.count++;
}

TEST(function_that_the_close_runs_leaves_the_last_array_alone)
{
    struct vbl_event events[8];
    connect_with(NULL, NULL);
    OK(vbl_send(client.conn, "abc", 3, 0));
    EQUAL(next_messages(events, 8), 1);
    OK(vbl_loop_post(server.loop, set_user, server.conn));
    finish(&server);
    CHECK(posted.count == 1 && !events[0].user);
}

TEST(set_user_leaves_an_array_alone_that_has_none_of_its_events)
{
    struct vbl_event events[8];
    vbl_timer *timer;
    connect_with(NULL, NULL);
    QUIET(&server);
    OK(vbl_timer_open(server.loop, NULL, &timer));
    vbl_timer_set(timer, 0, 0);
    EQUAL(vbl_wait(server.loop, events, 8, -1), 1);
    /* The program has put the memory to another use. */
    events[0].conn = server.conn;
    vbl_set_user(server.conn, &posted);
    CHECK(!events[0].user);
}

TEST(set_user_reaches_a_request_and_the_owner_comes_from_the_listener)
{
    listen_with(OPTIONS(.owner = &server));
    dial_with(OPTIONS(.owner = &client));
    struct vbl_event events[8];
    int count = 0;
    for (int64_t deadline = patience(); !count && now_ms() < deadline;) {
        turn(&client, 0);
        count = vbl_wait(server.loop, events, 8, 1);
    }
    CHECK(count == 1 && events[0].type == VBL_REQUEST);
    server.conn = events[0].conn;
    vbl_set_user(server.conn, &posted);
    CHECK(events[0].user == &posted);
    CHECK(vbl_event_owner(server.loop, &events[0]) == &server);
    /* As for a request that has been handed to another loop. */
    CHECK(!vbl_event_owner(client.loop, &events[0]));
    CHECK(!vbl_event_owner(server.loop, &(struct vbl_event){.type = VBL_TIMER}));
    OK(vbl_accept(server.conn, NULL, 0));
    CHECK(vbl_event_owner(client.loop, EXPECT(&client, VBL_CONNECTED)) == &client);
    CHECK(vbl_event_owner(server.loop, EXPECT(&server, VBL_CONNECTED)) == &server);
}
