"""verbline.call and keyrings."""

import asyncio
import errno
import gc
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy
import pytest
import verbline
from helpers import MIB, ctrl_c, ends_quietly, eventually, in_thread, noise, program
from verbline.call import Client, Server


def echo(request):
    return request.data


def throw(error):
    raise error


@pytest.fixture
def held():
    return queue.SimpleQueue()


@pytest.fixture
def server(path, anywhere, held):
    def handle(request):
        return held.put(request) if request.data == b"hold" else request.data

    with Server(anywhere, handle, threads=2, max_requests=4, paths=path) as made:
        yield made


@pytest.fixture
def client(server, path):
    with Client(server.address, max_calls=8) as made:
        assert made.call(b"first") == b"first" and made.path == path
        yield made


@pytest.mark.parametrize("size", [0, 64, 70000, 4 * MIB])
def test_a_call_gets_its_reply(client, size):
    assert client.call(noise(size), timeout=60) == noise(size)


def test_a_call_takes_an_array(client):
    array = numpy.arange(1000).reshape(10, 100).T
    assert client.call(array) == array.tobytes()


def test_threads_and_tasks_share_a_client_beyond_its_limit(client):
    async def many():
        return await asyncio.gather(*(client.acall(b"%d" % i) for i in range(200)))

    expected = [b"%d" % i for i in range(200)]
    with ThreadPoolExecutor(20) as pool:
        replies = pool.map(client.call, expected)
        assert asyncio.run(many()) == list(replies) == expected


def test_replies_come_in_any_order_and_once(client, held):
    futures = [client.start(b"hold") for _ in range(2)]
    requests = [held.get(), held.get()]
    requests[1].reply(b"later")
    eventually(lambda: any(future.done() for future in futures))
    requests[0].fail(errno.ENOENT, "no such \x1b[2J key")
    with pytest.raises(RuntimeError, match="already"):
        requests[1].reply(b"again")
    errors = [future.exception() for future in futures if future.exception()]
    assert [(type(each), each.answered, each.strerror) for each in errors] == [
        (FileNotFoundError, True, "no such \\x1b[2J key")]


def test_a_timeout_says_whether_the_call_may_have_run(client, held):
    futures = [client.start(b"hold") for _ in range(3)]
    for may_have_run, call in [(True, client.call),
                               (False, lambda *given: asyncio.run(client.acall(*given)))]:
        with pytest.raises(TimeoutError) as caught:
            call(b"hold", 0.1)
        assert (caught.value.may_have_run, caught.value.answered) == (may_have_run, False)
    requests = [held.get() for _ in range(4)]
    eventually(lambda: sum(request.abandoned for request in requests) == 1)
    client.close()
    assert [future.exception().errno for future in futures] == [errno.ECANCELED] * 3
    with pytest.raises(OSError, match="closed"):
        client.call(b"")


@pytest.mark.parametrize("way", ["future", "task", "ctrl_c"])
def test_a_cancel_reaches_the_server(client, held, way):
    if way == "future":
        future = client.start(b"hold")
        assert future.cancel() and wait([future], 60).done
    elif way == "task":
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(client.acall(b"hold"), 0.1))
    else:
        with pytest.raises(KeyboardInterrupt), ctrl_c(0.1):
            client.call(b"hold")
    request = held.get()
    eventually(lambda: request.abandoned)
    request.reply(b"late")
    assert client.call(b"next") == b"next"


@pytest.mark.parametrize("handler, number, words", [
    (lambda request: open("/no/such/file"), errno.ENOENT, "No such file"),
    (lambda request: {}["secret"], errno.EIO, "^the handler raised KeyError$"),
    (lambda request: throw(OSError("no such key", b"k")), errno.EIO, "no such key"),
    (lambda request: "text", errno.EIO, "TypeError"),
    (lambda request: None, errno.EIO, "dropped")])
def test_a_handler_that_fails_answers(handler, number, words):
    with Server("127.0.0.1:0", handler) as server, Client(server.address) as client:
        for _ in range(2):
            with pytest.raises(OSError) as caught:
                client.call(b"", 60)
            assert caught.value.errno == number and caught.value.answered
            assert re.search(words, caught.value.strerror)


def test_a_handler_may_be_a_coroutine():
    async def handle(request):
        await (second.wait() if request.data == b"first" else asyncio.sleep(0, second.set()))
        return request.data

    async def main():
        with Server("127.0.0.1:0", handle) as server, Client(server.address) as client:
            return await asyncio.gather(client.acall(b"first"), client.acall(b"second"))

    second = asyncio.Event()
    assert asyncio.run(main()) == [b"first", b"second"]


def test_a_request_outlives_its_server_and_its_client(server, client, held):
    future, request = client.start(b"hold"), held.get()
    server.close()
    assert isinstance(future.exception(), ConnectionResetError) and future.exception().may_have_run
    assert request.abandoned and request.data == b"hold"
    request.reply(noise(MIB))


def test_a_call_gets_room_once_earlier_ones_are_sent(held):
    address = f"shm://late-{os.getpid()}"
    with Client(address, max_queued=4) as client:
        client.start(b"hold")
        calling = in_thread(client.call, b"next")
        with Server(address, lambda request: held.put(request) if request.data == b"hold"
                    else request.data):
            assert calling.result(30) == b"next"


def test_a_restart_fails_no_call():
    def call_until_new():
        return sum(1 for _ in iter(lambda: client.call(b"", 60), b"new"))

    with (Server("127.0.0.1:0", lambda _: b"old", restartable=True) as old,
          Client(old.address) as client):
        assert client.call(b"") == b"old"
        calling = in_thread(call_until_new)
        with Server(old.address, lambda _: b"new", restartable=True):
            assert old.wait(60) and calling.result() >= 0


@pytest.fixture
def keys(tmp_path):
    for name in ("old", "new"):
        verbline.keygen(tmp_path / name)
    shutil.copy(tmp_path / "old", tmp_path / "own")
    return tmp_path / "old", tmp_path / "new", tmp_path / "own"


def connects(address, key):
    try:
        verbline.connect(address, key_file=key).abort()
    except OSError as error:
        assert error.errno == errno.EKEYREJECTED
        return False
    return True


def test_a_listener_has_several_keys_and_reloads_them(keys):
    old, new, own = keys
    with verbline.listen("127.0.0.1:0", key_file=[old, new]) as listener:
        assert connects(listener.address, old) and connects(listener.address, [new, old])
    keyring = verbline.Keyring(own)
    with verbline.listen("127.0.0.1:0", keyring=keyring) as listener:
        own.write_text("nonsense")
        with pytest.raises(OSError, match="old keys stay"):
            keyring.reload()
        assert connects(listener.address, old) and not connects(listener.address, new)
        shutil.copy(new, own)
        keyring.reload()
        assert connects(listener.address, new) and not connects(listener.address, old)
    with pytest.raises(TypeError, match="Keyring"):
        verbline.listen("127.0.0.1:0", keyring=str(own))


@pytest.mark.parametrize("run", ["server.run()", "asyncio.run(server.arun())"])
def test_a_daemon_takes_signals(keys, run):
    def is_served(key):
        with Client(address, key_file=key) as client:
            return not client.start(b"", 60).exception()

    old, new, own = keys
    with program("""
            with verbline.call.Server("127.0.0.1:0", lambda _: b"", key_file=sys.argv[1]) as server:
                verbline._core.notify = lambda _: print(server.address, flush=True)
                """ + run, own) as process:
        address = process.stdout.readline().strip()
        assert is_served(old) and not is_served(new)
        shutil.copy(new, own)
        process.send_signal(signal.SIGHUP)
        eventually(lambda: is_served(new))
        process.terminate()
        ends_quietly(process)


def test_the_collector_closes_both():
    server = Server("127.0.0.1:0", echo)
    client = Client(server.address)
    assert client.call(b"x") == b"x"
    with pytest.warns(ResourceWarning):
        del client, server
        gc.collect()
    eventually(lambda: not any(each.name in ("verbline client", "verbline server")
                               for each in threading.enumerate()))


def test_a_fork_and_the_exit_are_quiet():
    with program("""
            held = []
            server = verbline.call.Server("127.0.0.1:0", lambda r: r.data or held.append(r))
            client = verbline.call.Client(server.address)
            client.start(b"")
            assert client.call(b"x") == b"x"
            if not os.fork():
                try:
                    client.call(b"child")
                except ChildProcessError:
                    held[0].reply(b"child")
                    sys.exit(0)
                sys.exit(1)
            print(os.wait()[1], client.call(b"parent"))""") as process:
        assert ends_quietly(process) == "0 b'parent'\n"


def test_ps_lists_python(client):
    command = os.path.join(os.path.dirname(verbline._core.__file__), "../../verbline")
    if not os.path.exists(command):
        pytest.skip("this build has no command")
    rows = json.loads(subprocess.check_output([command, "ps", "--json", str(os.getpid())]))
    assert [row["path"] for row in rows if row["state"] == "open"] == [client.path] * 2
