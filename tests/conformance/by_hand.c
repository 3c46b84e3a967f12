#include "by_hand.h"

struct out out;

void put(uint64_t value, size_t size)
{
    for (size_t i = 0; i < size; i++)
        out.bytes[out.size++] = (uint8_t)(value >> 8 * i);
}

void put_bytes(const void *data, size_t size)
{
    memcpy(out.bytes + out.size, data, size);
    out.size += size;
}

void seal(void)
{
    size_t end = out.size;
    out.size = out.start + 1;
    put(end - out.start - 12, 3);
    out.size = end;
}

void control(unsigned type)
{
    out.start = out.size;
    put(type, 4);
    put_bytes("verbline", 8);
}

void field(unsigned tag, const void *data, size_t size)
{
    put(tag | size << 16, 4);
    put_bytes(data, size);
    seal();
}

void number(unsigned tag, uint64_t value)
{
    put(tag | 8 << 16, 4);
    put(value, 8);
    seal();
}

void data(uint32_t ack, uint32_t word, size_t size)
{
    out.start = out.size;
    put(DATA, 4);
    put(ack, 4);
    put(SPAN, 4);
    put(word, 4);
    put_bytes(bytes(1, size), size);
    seal();
}

void hello(unsigned type)
{
    control(type);
    number(VERSION, 1);
    number(OLDEST, 1);
    number(MAX_MESSAGE, LIMIT);
    number(WINDOW, SPAN);
    number(PATHS, VBL_TCP);
    if (type == WELCOME)
        field(SECRET, bytes(0, 32), 32);
}

void use(uint64_t offset)
{
    control(USE);
    number(EPOCH, 1);
    number(OFFSET, offset);
}

int flush(int fd)
{
    plain_send(fd, out.bytes, out.size);
    out.size = 0;
    return fd;
}

int meet(struct end *end, const struct vbl_options *options)
{
    if (end == &server) {
        listen_with(options);
        return plain_dial(listener_info().port);
    }
    int port, listener = plain_listen(&port);
    dial_to(address_of(host, port), options);
    int fd = plain_accept(listener);
    close(listener);
    return fd;
}

int shake_hands(struct end *end)
{
    int fd = meet(end, NULL);
    hello(end == &server ? HELLO : WELCOME);
    flush(fd);
    if (end == &server)
        accept_request();
    else
        EXPECT(end, VBL_CONNECTED);
    use(0);
    flush(fd);
    if (end == &server)
        EXPECT(end, VBL_CONNECTED);
    EQUAL(info_of(end->conn).path, VBL_TCP);
    return fd;
}
