/* The allow-list of networks. Every address that is dialled here is this machine's. */
#include "peers.h"

/* A second local address, on another network if the lab has one. */
static const char *second_ip(void)
{
    if (in_lab && strcmp(host, "198.51.100.1") == 0)
        return "203.0.113.1";
    if (strcmp(host, "127.0.0.1") != 0)
        skip("it needs a second local address");
    return "127.0.0.2";
}

static const char *only(const char *ip)
{
    return text("%s/32", ip);
}

/* A forbidden dial may fail in the call or after it. */
static void dial_is_forbidden(const char *address, const struct vbl_options *options)
{
    struct vbl_options full = for_target(options);
    start(&client, NULL);
    int result = vbl_dial(client.loop, address, &full, &client.conn);
    if (result == 0)
        result = EXPECT(&client, VBL_CLOSED)->status;
    else
        client.conn = NULL;
    EQUAL(result, -EPERM);
    MENTIONS(client.conn ? info_of(client.conn).error : vbl_last_error(), "networks");
    QUIET(&server);
}

TEST_ON(ONCE, networks_must_be_well_formed)
{
    static const char *const bad[] = {"10.0.0.0/33", "fd00::/129", "10.0.0/8",   "10.0.0.0/",
                                      "10.0.0.0/-1", "localhost",  "10.0.0.0/8x"};
    listen_with(NULL);
    for (size_t i = 0; i < COUNT(bad); i++) {
        note("%s", bad[i]);
        struct vbl_options *options = OPTIONS(.networks = bad[i]);
        FAILS(vbl_dial(server.loop, server.address, options, &client.conn), EINVAL);
        FAILS(vbl_listen(server.loop, fresh_address(), options, &client.listener), EINVAL);
    }
}

TEST_ON(ON_IP, networks_let_listed_addresses_through)
{
    second_ip();
    const char *lists[] = {"0.0.0.0/0", "%s/32", "10.0.0.0/8, fd00::/8,%s/9"};
    for (size_t i = 0; i < COUNT(lists); i++) {
        char list[64];
        snprintf(list, sizeof list, lists[i], host);
        note("%s", list);
        connect_with(OPTIONS(.networks = list), OPTIONS(.networks = list));
        exchange(1000);
        hang_up();
    }
}

TEST_ON(ON_IP, networks_limit_what_is_dialled)
{
    listen_with(NULL);
    dial_is_forbidden(server.address, OPTIONS(.networks = only(second_ip())));
    dial_is_forbidden(server.address, OPTIONS(.networks = "::/0"));
    setenv("VERBLINE_NETWORKS", only(second_ip()), 1);
    dial_is_forbidden(server.address, OPTIONS(.networks = only(host)));
    EQUAL(totals_of(&server).handshake_errors, 0);
}

TEST_ON(ON_TCP, networks_limit_what_a_name_resolves_to)
{
    listen_at("tcp://127.0.0.1:0", NULL);
    int port = listener_info().port;
    dial_is_forbidden(address_of("localhost", port), OPTIONS(.networks = "10.0.0.0/8"));
    dial_to(address_of("localhost", port), OPTIONS(.networks = "127.0.0.0/8"));
    establish();
}

TEST_ON(ON_IP, networks_limit_the_address_that_is_dialled_from)
{
    listen_with(NULL);
    dial_is_forbidden(server.address, OPTIONS(.networks = only(host), .source = second_ip()));
}

TEST_ON(ON_IP, networks_limit_what_is_listened_on)
{
    struct vbl_options options = for_target(OPTIONS(.networks = only(second_ip())));
    start(&server, NULL);
    FAILS(vbl_listen(server.loop, fresh_address(), &options, &server.listener), EPERM);
    MENTIONS(vbl_last_error(), "networks");
}

static void is_turned_away(const char *address, const char *source)
{
    uint64_t before = totals_of(&server).handshake_errors;
    dial_to(address, OPTIONS(.source = source));
    CHECK(EXPECT(&client, VBL_CLOSED)->status < 0);
    UNTIL(totals_of(&server).handshake_errors > before);
    QUIET(&server);
}

TEST_ON(ON_TCP_PORT, networks_limit_who_may_dial_in_and_where)
{
    listen_at(address_of("0.0.0.0", 0), OPTIONS(.networks = only(host)));
    int port = listener_info().port;
    is_turned_away(address_of(host, port), second_ip());
    is_turned_away(address_of(second_ip(), port), host);
    dial_to(address_of(host, port), NULL);
    establish();
    exchange(1000);
}

TEST_ON(ON_RDMA, networks_limit_who_may_dial_in_over_rdma)
{
    listen_at(address_of("0.0.0.0", 0), OPTIONS(.networks = only(host)));
    int port = listener_info().port;
    is_turned_away(address_of(second_ip(), port), NULL);
    dial_to(address_of(host, port), NULL);
    establish();
}

TEST_ON(ONCE, networks_limit_raw_and_adopted_sockets)
{
    int port, front = plain_listen(&port);
    listen_at("tcp+raw://0.0.0.0:0", OPTIONS(.networks = only(second_ip())));
    int direct = plain_dial(listener_info().port), adopted = plain_dial(port);
    int fd = plain_accept(front);
    if (vbl_adopt(server.listener, fd, NULL, 0) < 0)
        close(fd);
    UNTIL(hung_up(direct) && hung_up(adopted));
    QUIET(&server);
}

TEST_ON(ON_IP, networks_make_a_peer_table_skip_addresses)
{
    struct node outside;
    struct peer from_outside;
    open_pair(TABLE(.connection = OPTIONS(.networks = only(host))), NULL);
    open_node(&outside, &server, "b", NULL);
    listen_node(&outside, address_of(second_ip(), 0));
    add_peer(&outside, &from_outside, "a");
    ADDRESSES(&to_b, outside.address, node_b.address);
    OK(try_next(&to_b));
    converse(&to_b, &to_a);
    EQUAL(to_b.downs + from_outside.ups, 0);
}

/* The budget has room for one slab. A dial that fails for that makes the idle device free its own.
 */
TEST_ON(ON_RDMA, idle_device_gives_up_its_pinned_memory_to_another)
{
    start(&client, LOOP_OPTIONS(.pinned_budget = 255 * KIB));
    listen_at(address_of("0.0.0.0", 0), NULL);
    int port = listener_info().port;
    const char *second = strdupa(address_of(second_ip(), port));
    dial_to(address_of(host, port), NULL);
    establish();
    hang_up();
    run_for(1000); /* until its queue pair has gone */
    dial_to(second, NULL);
    CLOSED(&client, -ENOMEM);
    dial_to(second, NULL);
    establish();
    exchange(100000);
}
