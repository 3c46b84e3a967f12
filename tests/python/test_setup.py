import errno
import pickle
import socket

import pytest
import verbline
from helpers import ctrl_c, in_thread


def test_the_best_path_is_the_default():
    with verbline.listen("127.0.0.1:0", node="server") as listener:
        address = "127.0.0.1", listener.port
        with verbline.connect(address, data=b"hi") as a, listener.accept() as b:
            assert (a.path, b.path, b.data, a.info().peer_node) == ("shm", "shm", b"hi", "server")
            a.send(b"123")
            assert a.counters().bytes_sent == 3 and repr(a) == "<verbline.Connection shm>"


def test_options_reach_the_library(anywhere):
    with verbline.listen(anywhere, max_message="1KiB", resume_ms=0, tos=0, spin_us=0) as listener:
        with verbline.connect(listener.address, paths=["TCP"], window=None, no_helper=True) as a:
            assert (a.path, a.info().max_message) == ("tcp", 1024) and a.info().why_not_shm
            with pytest.raises(OSError, match="raise max_message") as caught:
                a.send(bytes(1025))
            assert caught.value.errno == errno.EMSGSIZE


@pytest.mark.parametrize("options, kind, words", [
    ({"colour": 1}, TypeError, "no option 'colour'"), ({"stream": True}, TypeError, "no option"),
    ({"paths": "udp"}, ValueError, "shm, rdma and tcp"), ({"paths": ""}, ValueError, "paths"),
    ({"window": "lots"}, ValueError, "4MiB"), ({"window": 0}, ValueError, "window"),
    ({"linger_ms": 1.5}, TypeError, "linger_ms"), ({"linger_ms": 2**40}, ValueError, "linger_ms"),
    ({"encrypt": "no"}, TypeError, "True or False"), ({"node": "a\0b"}, ValueError, "NUL"),
    ({"node": 3}, TypeError, "node"), ({"tos": 999}, OSError, "tos"),
    ({"timeout": 0}, ValueError, "timeout"), ({"spin_us": "x"}, TypeError, "spin_us"),
    ({"key_file": "/nonexistent/key"}, FileNotFoundError, "/nonexistent/key")])
def test_a_bad_option_is_named(options, kind, words):
    with verbline.listen("127.0.0.1:0") as listener, pytest.raises(kind, match=words):
        verbline.connect(listener.address, **options)


def test_errors_are_the_usual_ones():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionRefusedError, match="listening"):
            verbline.connect(bound.getsockname())
        bound.listen()
        with pytest.raises(TimeoutError):
            verbline.connect(bound.getsockname(), timeout=0.05)
        with pytest.raises(KeyboardInterrupt), ctrl_c(0.03):
            verbline.connect(bound.getsockname())
        with pytest.raises(OSError) as caught:
            verbline.listen(bound.getsockname())
        assert caught.value.errno == errno.EADDRINUSE
    with pytest.raises(OSError, match="port"):
        verbline.connect("localhost")


def test_a_key_keeps_strangers_out(tmp_path):
    verbline.keygen(key := tmp_path / "key")
    with pytest.raises(FileExistsError):
        verbline.keygen(key)
    with verbline.listen("tcp://127.0.0.1:0", key_file=key) as listener:
        with pytest.raises(OSError) as caught:
            verbline.connect(listener.address)
        assert caught.value.errno == errno.ENOKEY
        with verbline.connect(listener.address, key_file=key) as a, listener.accept() as b:
            a.send(b"secret")
            assert b.recv() == b"secret" and b.info().encrypted


def test_the_backlog_has_a_limit(anywhere):
    with verbline.listen(anywhere, backlog=2) as listener:
        with verbline.connect(listener.address) as a, verbline.connect(listener.address) as b:
            with pytest.raises(ConnectionError):
                verbline.connect(listener.address)
            a.send(b"first")
            with listener.accept() as served, verbline.connect(listener.address):
                assert served.recv() == b"first"
            listener.close()
            with pytest.raises(ConnectionResetError):
                b.recv()


def test_closing_a_listener_ends_its_iteration(listener):
    with pytest.raises(TimeoutError):
        listener.accept(0.01)
    waiting = in_thread(list, listener)
    listener.close()
    assert waiting.result() == [] and listener.closed
    with pytest.raises(OSError, match="closed"):
        listener.accept()


def test_the_port_is_free_after_close():
    with verbline.listen("127.0.0.1:0") as first:
        pass
    with verbline.listen(first.address) as second:
        assert second.port == first.port


def test_it_cannot_be_pickled(pair):
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(pair[0])
