import errno
import gc
import os
import signal
import time
import weakref
from contextlib import suppress

import numpy
import pytest
import verbline
from helpers import MIB, ctrl_c, in_thread, is_held, noise, program


@pytest.fixture(params=["shared", "plain"])
def make(request):
    return verbline.empty if request.param == "shared" else numpy.empty


def test_a_batch_scatters_and_gathers(pair, make, path):
    owner, peer = pair
    theirs, ours = make((500, 64), "u4"), make((500, 64), "u4")
    theirs[:] = numpy.arange(theirs.size).reshape(theirs.shape)
    order = numpy.random.default_rng(1).permutation(500)
    ranges = {"local": numpy.arange(500) * 256, "remote": order * 256, "size": 256}
    with owner.grant(theirs, "rw") as grant, verbline.register(ours) as region:
        owner.send(b"granted")
        peer.recv()
        peer.read(region, grant.handle, **ranges)
        assert (ours == theirs[order]).all()
        ours += 1
        peer.write(region, grant.handle, **ranges, message=b"done")
        assert owner.recv() == b"done" and (ours == theirs[order]).all()
    if path == "rdma" or (path, make) == ("shm", verbline.empty):
        assert peer.counters().direct_bytes == 2 * ours.nbytes


def granted(pair, memory, access="r"):
    handle = pair[0].grant(memory, access).handle
    pair[0].send(b"granted")
    pair[1].recv()
    return handle


def test_ranges_are_numbers_lists_or_arrays(pair):
    peer, handle, other = pair[1], granted(pair, b"0123456789"), granted(pair, b"abc")
    ours = bytearray(10)
    peer.read(ours, handle)
    assert ours == b"0123456789"
    peer.read(ours, handle, local=8)
    peer.read(ours, [other, handle], local=range(0, 4, 2), remote=numpy.array([1, 9, 7], "i1")[::2],
              size=(2, 1))
    peer.read(ours, handle, local=[], remote=[], size=numpy.int64(1))
    assert ours == b"bc73456701" and not is_held(ours)


@pytest.mark.parametrize("ranges, kind, words", [
    ({"local": [0, 9], "size": 2}, OSError, "range 1: 2 bytes at 9"),
    ({"local": numpy.array([0, -1]), "size": 1}, OSError, "range 1: 1 bytes at -1"),
    ({"size": numpy.array([1, -1])}, OSError, "range 1"),
    ({"remote": [0, 1, 10], "size": 1}, OSError, "range 2"),
    ({"remote": numpy.array([-1]), "size": 2}, OSError, "range 0"),
    ({"local": -1, "size": 1}, ValueError, "local takes"),
    ({"local": [0, 1], "remote": [0, 1, 2], "size": 1}, ValueError, "2 and 3"),
    ({"local": [], "remote": [0, 1], "size": 1}, ValueError, "0 and 2"),
    ({"local": [0, 1]}, ValueError, "needs a size"),
    ({"size": numpy.array([1.0])}, TypeError, "whole numbers"),
    ({"size": 1.0}, TypeError, "whole number")])
def test_a_bad_range_moves_nothing(pair, ranges, kind, words):
    ours = bytearray(10)
    with pytest.raises(kind, match=words):
        pair[1].read(ours, granted(pair, b"0123456789"), **ranges)
    assert not any(ours)


def test_rights_are_kept(pair):
    owner, peer = pair
    shared = verbline.empty(8, "u1")
    shared.flags.writeable = False
    for constant in (b"12345678", shared):
        with pytest.raises(TypeError, match="read-only"):
            owner.grant(constant, "w")
        with pytest.raises(TypeError, match="read-only"):
            peer.read(constant, granted(pair, bytes(8)))
    with pytest.raises(PermissionError):
        peer.write(b"x", granted(pair, bytearray(1)))
    with pytest.raises(ValueError, match="'rw'"):
        owner.grant(bytearray(1), "x")


def test_a_part_of_shared_memory_is_granted_alone(pair):
    whole = verbline.empty(100, "u1")
    whole[:] = 0
    handle = granted(pair, whole[10:20], "w")
    pair[1].write(b"\1" * 10, handle)
    with pytest.raises(OSError) as caught:
        pair[1].write(b"\1" * 11, handle)
    assert caught.value.errno == errno.ERANGE
    assert whole.nonzero()[0].tolist() == list(range(10, 20))


def test_a_revoked_grant_lets_go(pair):
    owner, peer = pair
    memory = bytearray(100)
    grants = [owner.grant(memory, "w") for _ in range(2)]
    grants[0].revoke()
    assert is_held(memory)
    grants[1].revoke()
    grants[1].revoke()
    assert not is_held(memory)
    owner.send(b"revoked")
    peer.recv()
    with pytest.raises(OSError) as caught:
        peer.write(b"x", grants[0].handle)
    assert caught.value.errno == errno.EBADF and not any(memory)


def test_a_grant_outlives_every_name_for_its_memory(pair, make):
    memory = make(MIB, "u1")
    memory[:] = 7
    region, alive = verbline.register(memory), weakref.ref(memory)
    handle = granted(pair, region)
    region.close()
    with pytest.raises(OSError, match="closed"):
        pair[0].grant(region)
    del memory
    gc.collect()
    pair[1].read(ours := bytearray(MIB), handle)
    assert ours == b"\7" * MIB and alive() is not None
    pair[0].close()
    assert alive() is None


def test_revoke_returns_after_the_end(pair):
    owner, peer = pair
    grants = [owner.grant(bytearray(9)) for _ in range(100)]
    peer.abort()
    grants[0].revoke()
    with pytest.raises(ConnectionResetError):
        owner.recv()
    for grant in grants:
        grant.revoke()


OWNER = """
    conn = verbline.connect(sys.argv[1])
    conn.send(b"%d" % conn.grant(bytearray(range(256)) * 40000, "rw").handle)
    sum(range(10**12))  # It keeps the GIL.
"""


def test_reads_are_served_while_python_computes(listener):
    with program(OWNER, listener.address), listener.accept() as conn:
        conn.read(ours := bytearray(256 * 40000), int(conn.recv()), timeout=60)
        assert ours == bytes(range(256)) * 40000
        conn.abort()


def test_a_stopped_read_no_longer_touches_its_buffer():
    with verbline.listen("tcp://127.0.0.1:0") as listener:
        with program(OWNER, listener.address) as owner, listener.accept() as conn:
            handle, ours = int(conn.recv()), bytearray(256 * 40000)
            owner.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, owner.pid, os.WSTOPPED)
            with pytest.raises((TimeoutError, BlockingIOError)):
                conn.read(ours, handle, timeout=0.05)
            with pytest.raises(KeyboardInterrupt), ctrl_c(0.05):
                conn.read(ours, handle)
            ours[:] = bytes(len(ours))
            owner.send_signal(signal.SIGCONT)
            conn.read(other := bytearray(3), handle)
            assert other == b"\0\1\2" and not any(ours)
            conn.abort()


def test_threads_share_a_region(pair):
    theirs = noise(64 * 4096)
    handle, ours = granted(pair, theirs), bytearray(len(theirs))
    region = verbline.register(ours)
    for reading in [in_thread(pair[1].read, region, handle, local=at, remote=at, size=4096)
                    for at in range(0, len(ours), 4096)]:
        reading.result()
    assert ours == theirs


def test_empty_is_like_numpys():
    for shape, dtype in [(3, float), ((2, 0), "u1"), ((), "i2"), ([4, 5], "M8[s]")]:
        ours, theirs = verbline.empty(shape, dtype), numpy.empty(shape, dtype)
        assert (ours.shape, ours.dtype, ours.flags.writeable) == (theirs.shape, theirs.dtype, True)
    for shape, dtype, kind in [(-1, "u1", ValueError), (1.5, "u1", TypeError), (1, "O", TypeError),
                               ((2**40, 2**40), "u1", OverflowError), (2**62, "u1", OSError)]:
        with pytest.raises(kind):
            verbline.empty(shape, dtype)


def test_a_lent_message_arrives():
    data = verbline.empty(MIB, "u1")
    data[:] = numpy.frombuffer(noise(MIB), "u1")
    with verbline.listen("127.0.0.1:0", lend=True) as listener:
        with verbline.connect(listener.address, lend=True) as a, listener.accept() as b:
            a.send(data, copy=False)
            assert b.recv() == noise(MIB) and a.counters().lent_bytes == MIB
            tracker = a.send(data, copy=False)
            b.recv()
            tracker.wait(30)
            a.send(data, copy=False)
            a.abort()


def test_a_signal_as_a_read_starts_stops_it(pair):
    handle, ours = granted(pair, b"\1" * 32 * MIB), bytearray(32 * MIB)
    offsets = numpy.random.default_rng(0).permutation(len(ours) // 64) * 64
    for delay in (0.002, 0.006, 0.02):
        with suppress(KeyboardInterrupt), ctrl_c(delay):
            pair[1].read(ours, handle, local=offsets, remote=offsets, size=64)
            time.sleep(30)
        ours[:] = bytes(len(ours))
        pair[1].read(bytearray(1), handle)
        assert ours == bytes(len(ours))
