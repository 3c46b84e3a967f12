/* Version 1's numbers that replay.py does not reach. Peers of release 0.1.0 depend on each: if a
 * test here fails, change the library back.
 *
 * RDMA is not replayed, so its greeting, its refusal and the word of each SEND are pinned here. So
 * are the packets for reads and writes, and the peer table's greeting. Of XRC's message, only the
 * size and the first bytes are pinned. */
#include <stdlib.h>

#include "check.h"
#include "path/shm/shm.h"
#include "path/verbs/cm/cm.h"
#include "path/verbs/oob/oob.h"
#include "path/verbs/qp/qp.h"
#include "path/verbs/qp/refusal.h"
#include "path/verbs/xrc/xrc.h"
#include "proto/control.h"

#define SAME_BYTES(bytes, literal) CHECK(!memcmp(bytes, literal, sizeof(literal) - 1))
#define COUNTS_FROM(first, ...)                                                                    \
    for (int all[] = {__VA_ARGS__}, i = 0; i < (int)COUNT(all); i++)                               \
    EQUAL(all[i], (first) + i)

TEST(ring_layout)
{
    EQUAL(VBL_SHM_LAYOUT, 1);
    EQUAL(VBL_SHM_BYTES, 4333568);
    EQUAL(offsetof(struct vbl_ring, released), 0);
    EQUAL(offsetof(struct vbl_ring, reader_sleeps), 128);
    EQUAL(offsetof(struct vbl_ring, writer_sleeps), 256);
    EQUAL(offsetof(struct vbl_ring, closed), 384);
    EQUAL(offsetof(struct vbl_ring, copies), 512);
    EQUAL(offsetof(struct vbl_ring, bytes), 4096);
}

TEST(ring_record_on_a_later_lap)
{
    static struct vbl_ring ring;
    uint64_t at = 3 * 2097152 + 128, word;
    struct vbl_ring_writer writer = {.ring = &ring, .at = at, .limit = at + 4096};
    struct vbl_ring_reader reader = {.ring = &ring, .at = at};
    struct vbl_span record = {0};
    vbl_ring_publish(&writer, 57);
    memcpy(&word, ring.bytes + 128, sizeof word);
    CHECK(word == 0x8001800200000039);
    EQUAL(vbl_ring_read(&reader, &record), 1);
    CHECK(record.data == ring.bytes + 136 && record.size == 57);
    vbl_ring_release(&reader, false);
    EQUAL(ring.released, at + 128);
}

TEST(ring_record_that_skips_the_rest_of_its_lap)
{
    static struct vbl_ring ring;
    struct vbl_ring_reader reader = {.ring = &ring, .at = 128};
    struct vbl_span record = {0};
    memcpy(ring.bytes + 128, &(uint64_t){0x800000027ffc0039}, 8);
    EQUAL(vbl_ring_read(&reader, &record), 1);
    EQUAL(record.size, 57);
    EQUAL(reader.at, 2097152);
}

TEST(ring_record_with_a_gap_after_it)
{
    static struct vbl_ring ring;
    struct vbl_ring_writer writer = {.ring = &ring, .at = 128, .limit = 8192, .gap = 4096};
    uint64_t word;
    vbl_ring_publish(&writer, 57);
    memcpy(&word, ring.bytes + 128, sizeof word);
    CHECK(word == 0x8000000200400039);
    EQUAL(writer.at, 256 + 4096);
}

TEST(ring_record_may_not_skip_a_whole_lap)
{
    static struct vbl_ring ring;
    struct vbl_ring_reader reader = {.ring = &ring, .at = 128};
    struct vbl_span record = {0};
    memcpy(ring.bytes + 128, &(uint64_t){0x8000000280000039}, 8);
    EQUAL(vbl_ring_read(&reader, &record), -EPROTO);
}

TEST(ring_record_that_runs_past_the_end)
{
    static struct vbl_ring ring;
    struct vbl_ring_reader reader = {.ring = &ring, .at = 2097088};
    struct vbl_span record = {0};
    memcpy(ring.bytes + 2097088, &(uint64_t){0x80007fff0000fff8}, 8);
    EQUAL(vbl_ring_read(&reader, &record), 1);
    CHECK(record.data == ring.bytes + 2097096 && record.size == 65528);
    EQUAL(reader.at, 2097088 + 65536);
}

TEST(rdma_greeting)
{
    static const char greeting[] = "verbline\7\0\0\0\1\2\3\4\5\6\7\10\11\12\13\14\15\16\17\20";
    static struct vbl_qp qp;
    uint8_t written[VBL_QP_GREETING_SIZE];
    EQUAL(sizeof written, 28);
    CHECK(vbl_qp_read_greeting(&qp, (const uint8_t *)greeting, 28));
    EQUAL(qp.credit.available, 7);
    EQUAL(qp.path.conn_ref.loop, 0x0807060504030201);
    EQUAL(qp.path.conn_ref.id, 0x100f0e0d0c0b0a09);
    qp.rq.slots = 8;
    vbl_qp_write_greeting(&qp, written);
    SAME_BYTES(written, greeting);
    SAME_TEXT(VBL_XRC_MAGIC, "xrc");
    EQUAL(VBL_XRC_MESSAGE_SIZE, 28);
}

TEST(rdma_refusal)
{
    static const struct {
        const char *text;
        int code;
    } refusals[] = {
        {"vblMno", -ENOMEM}, {"vblDno", -ENODEV}, {"vblPno", -EPROTO}, {"vblBno", -EBUSY}};
    for (size_t i = 0; i < COUNT(refusals); i++) {
        char data[VBL_REFUSAL_SIZE];
        struct vbl_error error = {.code = refusals[i].code, .text = "no"};
        vbl_write_refusal(data, &error);
        SAME_TEXT(data, refusals[i].text);
        CHECK(vbl_read_refusal((const uint8_t *)data, 148, &error));
        EQUAL(error.code, refusals[i].code);
    }
}

TEST(rdma_send_word)
{
    EQUAL(VBL_BUFFER_SIZE, 8192);
    EQUAL(vbl_credit_mode.header_size, 4);
    EQUAL(GRANT_MASK, 0xffff);
    EQUAL(GRANT_ONLY, 0x10000);
    EQUAL(TOKEN, 0x20000);
    EQUAL(WANTS_CREDIT, 0x40000);
    EQUAL(SURPLUS, 0x80000);
}

TEST(record_of_an_exchange)
{
    char text[VBL_OOB_RECORD_SIZE];
    vbl_oob_record_write(&(struct vbl_oob_record){1, 0x12, 0xabcdef, 0x11, {0xfe, [15] = 9}}, text);
    SAME_TEXT(text, "0001:00000012:00abcdef:00000011:fe000000000000000000000000000009");
}

TEST(access_packet)
{
    struct vbl_wire wire = {0};
    struct vbl_rma_header note = {VBL_RMA_WRITE, VBL_RMA_LAST, .word = 1,
                                  .handle = 2,   .offset = 3,  .size = 4};
    vbl_wire_start_rma(&wire, &note, &(struct iovec){"data", 4}, 1);
    SAME_BYTES(wire.out_head, "\10\44\0\0verbline\6\10\0\0\1\0\0\0"
                              "\2\0\0\0\0\0\0\0\3\0\0\0\0\0\0\0\4\0\0\0\0\0\0\0");
    COUNTS_FROM(1, VBL_RMA_GRANT, VBL_RMA_READY, VBL_RMA_REVOKE, VBL_RMA_REVOKED, VBL_RMA_READ,
                VBL_RMA_WRITE, VBL_RMA_RESULT, VBL_RMA_OFFER, VBL_RMA_ANSWER);
    COUNTS_FROM(0, VBL_GOOD, VBL_BAD_HANDLE, VBL_BAD_RANGE, VBL_BAD_RIGHTS);
    COUNTS_FROM(1, VBL_REMOTE_READ, VBL_REMOTE_WRITE, VBL_RMA_RIGHTS, VBL_RMA_DIRECT);
    EQUAL(VBL_FEW_GRANTS, 4096);
    EQUAL(VBL_REQUESTS_MAX, 64);
}

TEST(reasons_for_a_bye)
{
    COUNTS_FROM(0, VBL_BYE_DONE, VBL_BYE_ABORTED, VBL_BYE_REJECTED, VBL_BYE_PROTOCOL,
                VBL_BYE_WRONG_NODE, VBL_BYE_BUSY, VBL_BYE_NO_PATH, VBL_BYE_NOT_LISTENING,
                VBL_BYE_UNKNOWN_CONNECTION, VBL_BYE_TIMED_OUT, VBL_BYE_NO_KEY, VBL_BYE_BAD_PROOF);
}

/* The tags of the offers, the reasons and what only RDMA sends. */
TEST(tags_of_a_control_packet)
{
    static const char body[] = "\14\0\10\0\1\0\0\0\0\0\0\0\15\0\10\0\2\0\0\0\0\0\0\0"
                               "\16\0\10\0\3\0\0\0\0\0\0\0\44\0\1\0a\46\0\1\0b\47\0\1\0c"
                               "\50\0\1\0d\51\0\1\0e\54\0\1\0f\55\0\1\0g"
                               "\45\0\22\0\0\0\0\0\0\0\0\0\0\0\377\377\306\63\144\1\35\57";
    struct vbl_control read;
    struct vbl_packet packet = {.size = sizeof body - 1, .body = (const uint8_t *)body};
    EQUAL(vbl_control_read(&packet, &read), 0);
    COUNTS_FROM(1, (int)read.probe_address, (int)read.probe_key, (int)read.rejoin);
    COUNTS_FROM('a', *read.offers[VBL_OFFER_SHM].data, *read.why_not[0].data, *read.why_not[1].data,
                *read.text.data, *read.offers[VBL_OFFER_TCP].data, *read.padding.data,
                *read.offers[VBL_OFFER_OOB].data);
    struct vbl_ips ips;
    vbl_ips_unpack(read.offers[VBL_OFFER_RDMA_CM], &ips);
    EQUAL(ips.count, 1);
    SAME_TEXT(vbl_ip_text(&ips.at[0]).text, "198.51.100.1:7471");
}

/* Two tables that dial each other show these as the data of the dial and of the accept. */
TEST(card_of_a_peer_table)
{
    vbl_loop *loop;
    vbl_peers *table;
    vbl_listener *listener;
    vbl_conn *conn;
    struct vbl_listener_info info = VBL_INIT(info);
    struct vbl_options ours = VBL_INIT(ours, .node = "a");
    struct vbl_options theirs =
        VBL_INIT(theirs, .node = "b", .data = "vblP\4\0\0\0\3\0\0\0", .data_size = 12);
    struct vbl_peers_options options =
        VBL_INIT(options, .connection = &ours, .version = 3, .oldest_version = 2);
    EQUAL(vbl_loop_open(&loop, NULL), 0);
    EQUAL(vbl_peers_open(loop, &options, &table), 0);
    EQUAL(vbl_peer_add(table, "b", NULL, NULL), 0);
    EQUAL(vbl_peers_listen(table, "tcp://127.0.0.1:0", &listener), 0);
    EQUAL(vbl_listener_info(listener, &info), 0);
    EQUAL(vbl_dial(loop, info.address, &theirs, &conn), 0);
    struct vbl_event event;
    EQUAL(vbl_wait(loop, &event, 1, -1), 1);
    EQUAL(event.type, VBL_CONNECTED);
    EQUAL(event.size, 12);
    SAME_BYTES(event.data, "vblP\3\0\0\0\2\0\0\0");
    vbl_loop_close(loop);
}
