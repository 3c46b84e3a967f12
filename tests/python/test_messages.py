import array
import errno
import mmap
import os
import signal
import time

import numpy
import pytest
import verbline
from helpers import MIB, Proxy, ctrl_c, eventually, in_thread, is_held, noise

SIZES = [0, 1, 64, 4096, 65535, 65536, 65537, 256 << 10, MIB + 1, 9 * MIB]


@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_each_size_arrives(pair, kind):
    a, b = pair
    for size in SIZES:
        a.send(kind(noise(size, size)))
        assert b.recv() == noise(size, size)


@pytest.mark.parametrize("timeout", [None, 30])
def test_recv_into_fills_the_start(pair, timeout):
    a, b = pair
    for size in SIZES:
        buffer = bytearray(b"x" * (size + 3))
        a.send(noise(size, size))
        assert b.recv_into(buffer, timeout) == size
        assert buffer == noise(size, size) + b"xxx" and not is_held(buffer)


@pytest.mark.parametrize("size", [100, MIB])
def test_a_message_that_does_not_fit_is_kept(pair, size):
    a, b = pair
    a.send_many([noise(size), b"next"])
    with pytest.raises(OSError, match=f"has {size} bytes") as caught:
        b.recv_into(bytearray(size - 1))
    assert caught.value.errno == errno.EMSGSIZE
    assert [b.recv(), b.recv()] == [noise(size), b"next"]


class Tensor:
    def __array__(self):
        return numpy.arange(5)

    numpy = __array__


def test_any_buffer_goes_in_c_order(pair):
    a, b = pair
    grid = numpy.arange(12, dtype="f4").reshape(3, 4)
    for data in [grid, grid.T, grid[:, ::2], numpy.float64(3), numpy.zeros((0, 3)),
                 numpy.array(["2020-01-01"], "M8[s]"), numpy.ones(2, [("One", "i4")]),
                 array.array("i", [1, 2]), memoryview(b"abcdef")[::2]]:
        a.send(data)
        assert b.recv() == data.tobytes()
    a.send(Tensor())
    assert b.recv() == numpy.arange(5).tobytes()


def test_what_is_no_plain_buffer_is_refused(pair):
    a, b = pair
    objects = numpy.array([object()])
    for data in ["text", 3, None, objects, numpy.zeros(1, [("a", "O")])]:
        with pytest.raises(TypeError):
            a.send(data)
    a.send(b"12345678")
    for buffer in [b"12345678", objects, Tensor()]:
        with pytest.raises(TypeError):
            b.recv_into(buffer)
    with pytest.raises(ValueError, match="contiguous"):
        b.recv_into(numpy.zeros(8)[::2])
    assert b.recv() == b"12345678"


def test_a_buffer_may_change_once_send_has_returned(pair):
    a, b = pair
    data = bytearray(noise(20 * MIB))
    a.send(data)
    data[:] = bytes(len(data))
    assert b.recv() == noise(20 * MIB)


def test_a_borrowed_buffer_is_held_until_the_peer_has_it(pair):
    a, b = pair
    data = bytearray(noise(20 * MIB))
    tracker = a.send(data, copy=False)
    with pytest.raises(TimeoutError):
        tracker.wait(0.05)
    assert is_held(data) and b.recv() == data
    tracker.wait()
    assert not is_held(data)


def test_a_borrowed_buffer_is_free_after_the_end(pair):
    a, b = pair
    data = bytearray(20 * MIB)
    tracker = a.send(data, copy=False)
    b.abort()
    with pytest.raises(ConnectionResetError):
        tracker.wait()
    assert not is_held(data)


def test_a_sender_that_never_waits_lets_go(pair):
    a, b = pair
    first = bytearray(1000)
    a.send(first, copy=False)
    eventually(lambda: a.send(b"", copy=False) and not is_held(first))


def test_iteration_ends_with_the_peer(pair):
    a, b = pair
    messages = [noise(size % 5000, size) for size in range(0, 300000, 97)]
    sending = in_thread(lambda: (a.send_many(iter(messages)), a.shutdown()))
    assert list(b) == messages and b.recv() is None and b.recv_into(bytearray(1)) is None
    sending.result()
    b.send(b"still open this way")
    b.close()
    assert list(a) == [b"still open this way"]


def test_a_full_queue_pushes_back_and_loses_nothing(pair):
    a, b = pair
    messages = [noise(8, index) * 4000 for index in range(2000)]
    with pytest.raises(TimeoutError) as caught:
        a.send_many(messages, timeout=0.2)
    assert 0 < caught.value.sent < 1000
    receiving = in_thread(list, b)
    a.send_many(messages[caught.value.sent:])
    a.close()
    assert receiving.result() == messages


def test_a_timeout_leaves_it_good(pair):
    a, b = pair
    for timeout in (0, 0.03):
        began = time.monotonic()
        with pytest.raises(TimeoutError, match="no message") as caught:
            b.recv(timeout=timeout)
        assert time.monotonic() - began >= timeout and caught.value.errno == errno.ETIMEDOUT
    for timeout in (-1, float("nan")):
        with pytest.raises(ValueError, match="timeout"):
            b.recv(timeout)
    a.send(b"late")
    assert b.recv(1e30) == b"late"


def test_messages_come_before_the_error(pair):
    a, b = pair
    a.send(b"last", copy=False).wait()
    a.abort()
    assert b.recv() == b"last"
    with pytest.raises(ConnectionResetError, match="abort"):
        list(b)
    with pytest.raises(BrokenPipeError):
        b.send(b"x")


def test_a_closed_connection_says_so(pair, path):
    a, _ = pair
    a.close()
    a.close()
    assert a.closed and a.path == path
    for call in (a.recv, a.info, a.shutdown, lambda: a.send(b""), lambda: a.grant(b"x")):
        with pytest.raises(OSError, match="is closed") as caught:
            call()
        assert caught.value.errno == errno.EBADF


def test_close_says_when_bytes_are_lost(pair):
    a, b = pair
    a.send(bytes(30 * MIB))
    b.abort()
    with pytest.raises(ConnectionError):
        a.close()
    assert a.closed


def test_ctrl_c_ends_each_wait(pair, listener):
    a, b = pair
    a.send(bytes(30 * MIB))
    for call in (a.recv, listener.accept, lambda: a.recv_into(bytearray(9)), lambda: a.send(b"x")):
        with pytest.raises(KeyboardInterrupt), ctrl_c(0.03):
            call()
    assert b.recv() == bytes(30 * MIB)
    a.send(bytes(30 * MIB))
    with pytest.raises(KeyboardInterrupt), ctrl_c(0.03):
        a.close()
    assert a.closed


@pytest.fixture
def half_sent():
    """A receiver, and the proxy that holds back the second half of its message."""
    with verbline.listen("tcp://127.0.0.1:0") as listener, Proxy(listener.port) as proxy:
        a, b = verbline.connect("tcp://" + proxy.address), listener.accept()
        proxy.allowance = MIB
        a.send(noise(2 * MIB))
        yield b, proxy
        a.abort()
        b.abort()


def test_a_timeout_in_the_middle_leaves_the_buffer_alone(half_sent):
    b, proxy = half_sent
    buffer = bytearray(2 * MIB)
    with pytest.raises(TimeoutError):
        b.recv_into(buffer, 0.1)
    proxy.allowance = 9 * MIB
    assert b.recv() == noise(2 * MIB) and not any(buffer)


def test_ctrl_c_in_the_middle_keeps_the_message(half_sent):
    b, proxy = half_sent
    buffer = bytearray(2 * MIB)
    in_thread(lambda: (time.sleep(0.5), setattr(proxy, "allowance", 9 * MIB)))
    with pytest.raises(KeyboardInterrupt), ctrl_c(0.25):
        b.recv_into(buffer)
    assert buffer == noise(2 * MIB)
    buffer[:] = bytes(2 * MIB)
    assert b.recv() == noise(2 * MIB) and not is_held(buffer)


def test_ctrl_c_in_a_stalled_message_aborts(half_sent):
    b, proxy = half_sent
    buffer = bytearray(2 * MIB)
    with pytest.raises(KeyboardInterrupt), ctrl_c(0.25):
        b.recv_into(buffer)
    proxy.allowance = 9 * MIB
    with pytest.raises(ConnectionAbortedError, match="middle of a message"):
        b.recv()
    b.close()
    assert not any(buffer[MIB:])


def test_it_resumes_after_its_listener_has_closed():
    with verbline.listen("tcp://127.0.0.1:0") as listener, Proxy(listener.port, MIB) as proxy:
        with verbline.connect("tcp://" + proxy.address) as a, listener.accept() as b:
            listener.close()
            messages = [noise(300000, seed) for seed in range(20)]
            sending = in_thread(a.send_many, messages)
            assert [b.recv(30) for _ in messages] == messages
            sending.result()
            assert b.info().epoch > 3


def test_a_generator_may_use_its_buffer_again(pair):
    def counting(buffer):
        for buffer[0] in range(3):
            yield buffer
            assert pair[1].recv(30) == buffer

    pair[0].send_many(counting(bytearray(1)))
    assert pair[1].counters().messages_received == 3


def test_a_handler_can_grow_the_buffer(pair):
    pair[0].send(b"12")
    buffer = bytearray(1)
    try:
        pair[1].recv_into(buffer)
    except OSError:
        buffer.append(0)
    assert pair[1].recv_into(buffer) == 2


def test_a_signal_during_the_last_copy_keeps_the_message(pair):
    """The buffer's pages are new, so the copy takes long. The signal comes once it has begun."""
    def strike():
        while not buffer[0]:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    (a, b), buffer = pair, mmap.mmap(-1, 60 * MIB)
    a.send_many([b"\1" * len(buffer)])
    striking = in_thread(strike)
    with pytest.raises(KeyboardInterrupt), ctrl_c(60):
        size = None
        size = b.recv_into(buffer, 30)
        striking.result()
        time.sleep(30)
    assert (size or len(b.recv(30))) == len(buffer)
