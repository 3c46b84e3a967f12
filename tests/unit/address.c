/* Addresses as users write them. */
#include "check.h"

#include <errno.h>
#include <string.h>

#include "base/address.h"

TEST(good_addresses_are_taken_apart)
{
    static const struct {
        const char *text, *scheme;
        enum vbl_path_kind path;
        const char *host;
        int port;
        const char *endpoint;
    } cases[] = {
        {"node-1.example:7471", "", 0, "node-1.example", 7471, "node-1.example:7471"},
        {"127.0.0.1:0", "", 0, "127.0.0.1", 0, "127.0.0.1:0"},
        {"[::1]:65535", "", 0, "::1", 65535, "[::1]:65535"},
        {"[fe80::1%lab0]:1", "", 0, "fe80::1%lab0", 1, "[fe80::1%lab0]:1"},
        {"*:7471", "", 0, "", 7471, ":7471"},
        {":7471", "", 0, "", 7471, ":7471"},
        {"tcp://a:1", "tcp", VBL_TCP, "a", 1, "a:1"},
        {" RDMA://[::]:2/\r\n", "rdma", VBL_RDMA, "::", 2, "[::]:2"},
        {"rdma-XRC://a:3", "rdma-xrc", VBL_RDMA, "a", 3, "a:3"},
        {"RDMA-oob+Raw://a:3", "rdma-oob+raw", VBL_RDMA, "a", 3, "a:3"},
        {"Shm://Name:1/", "shm", VBL_SHM, "Name:1", 0, "Name:1"},
        {"tcp+raw://a/", "tcp+raw", VBL_TCP, "a", 564, "a:564"},
        {"rdma://[::1]", "rdma", VBL_RDMA, "::1", 564, "[::1]:564"},
        {"tcp://", "tcp", VBL_TCP, "", 564, ":564"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct vbl_address_info info = VBL_INIT(info);
        note("%s", cases[i].text);
        EQUAL(vbl_parse_address(cases[i].text, 564, &info), 0);
        SAME_TEXT(info.scheme, cases[i].scheme);
        EQUAL(info.path, cases[i].path);
        EQUAL(info.raw, strchr(cases[i].scheme, '+') != NULL);
        SAME_TEXT(info.host, cases[i].host);
        EQUAL(info.port, cases[i].port);
        SAME_TEXT(info.endpoint, cases[i].endpoint);
        EQUAL(vbl_parse_address(cases[i].text, VBL_OFF, &info), info.port == 564 ? -EINVAL : 0);
    }
}

TEST(bad_addresses_say_what_is_wrong)
{
    static const char *const cases[][2] = {
        {NULL, "no port"},        {"host", "no port"},       {"[::1]", "no port"},
        {"host:", "65535"},       {"host:65536", "65535"},   {"host:4294967297", "65535"},
        {"host:+1", "65535"},     {"::1:80", "brackets"},    {"[host]:80", "brackets"},
        {"[:80", "character"},    {"a b:80", "character"},   {"udp://host:80", "scheme"},
        {"://host:80", "scheme"}, {"shm:///", "shm://NAME"}, {"rdma-xrc+raw://a:1", "scheme"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct vbl_address_info info = VBL_INIT(info);
        note("case %zu", i);
        EQUAL(vbl_parse_address(cases[i][0], VBL_OFF, &info), -EINVAL);
        MENTIONS(vbl_last_error(), cases[i][1]);
    }
}

TEST(long_names_are_refused_not_cut)
{
    char text[600] = "shm://";
    for (size_t length = 1; length < 500; length++) {
        struct vbl_address_info info = VBL_INIT(info);
        memset(text + 6, 'a', length);
        text[6 + length] = '\0';
        EQUAL(vbl_parse_address(text, VBL_OFF, &info), length <= 90 ? 0 : -EINVAL);
        memcpy(text + 6 + length, ":1", 3);
        EQUAL(vbl_parse_address(text + 6, VBL_OFF, &info), length <= 255 ? 0 : -EINVAL);
    }
}

TEST(numeric_addresses_come_back_as_text)
{
    static const char *const cases[][2] = {{"127.0.0.1", "127.0.0.1:80"},
                                           {"::ffff:127.0.0.1", "127.0.0.1:80"},
                                           {"2001:DB8:0::1", "[2001:db8::1]:80"},
                                           {"fe80::1%lo", "[fe80::1%lo]:80"}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct vbl_ips ips;
        struct vbl_error error;
        EQUAL(vbl_resolve(cases[i][0], 80, true, &ips, &error), 0);
        EQUAL(ips.count, 1);
        SAME_TEXT(vbl_ip_text(&ips.at[0]).text, cases[i][1]);
    }
}
