"""Threads, forks, the collector and the exit."""

import gc
import os
import random
import resource
import signal
import threading
from contextlib import suppress

import numpy
import pytest
import verbline
from helpers import MIB, ends_quietly, eventually, in_thread, noise, program


def test_threads_send_and_receive_on_one_connection(pair):
    a, b = pair
    messages = [[bytes([thread]) + noise(size * size % 150001, size) for size in range(0, 3000, 50)]
                for thread in range(3)]

    def take_into():
        buffer = bytearray(MIB)
        return [bytes(buffer[:size]) for size in iter(lambda: a.recv_into(buffer), None)]

    echoing = in_thread(lambda: ([b.send(message) for message in b], b.shutdown()))
    taking = [in_thread(list, a), in_thread(take_into), in_thread(take_into)]
    for sending in [in_thread(lambda own=own: [a.send(each) for each in own]) for own in messages]:
        sending.result()
    a.shutdown()
    echoing.result()
    assert sorted(sum((each.result() for each in taking), [])) == sorted(sum(messages, []))


@pytest.mark.parametrize("end", ["close", "abort"])
def test_closing_wakes_the_other_threads(pair, end):
    a, _ = pair
    waiting = [in_thread(a.recv) for _ in range(3)]
    getattr(a, end)()
    for each in waiting:
        with pytest.raises(OSError, match="is closed"):
            each.result()


def test_a_wait_lets_other_threads_run(pair):
    a, b = pair
    timer = threading.Timer(0.02, b.send, [b"from Python"])
    timer.start()
    assert a.recv(30) == b"from Python"


def test_the_collector_delivers_and_warns(listener):
    with pytest.warns(ResourceWarning, match="unclosed <verbline.Connection"):
        verbline.connect(listener.address).send(b"not lost")
    with listener.accept() as conn:
        assert list(conn) == [b"not lost"]


def test_a_finalizer_may_use_the_connection_that_frees_it(pair):
    a, b = pair

    class Talkative(bytearray):
        def __del__(self):
            a.send(b"freed")
            a.close()

    with suppress(OSError):
        a.send(Talkative(b"borrowed"), copy=False).wait()
    assert list(b) == [b"borrowed", b"freed"]


def test_nothing_is_left_behind(anywhere, path):
    def count():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def use():
        with verbline.listen(anywhere, paths=path) as listener:
            with verbline.connect(listener.address) as a, listener.accept() as b:
                a.grant(verbline.empty(9))
                a.send(bytes(MIB))
                b.recv()
                with suppress(OSError), verbline.connect(listener.address):
                    listener.close()
        return listener, a, b

    use()
    before = count()
    closed = [use() for _ in range(5)]
    eventually(lambda: all(now <= then for now, then in zip(count(), before)))
    assert all(each.closed for ends in closed for each in ends)


@pytest.mark.parametrize("source", [
    "conn = verbline.connect(sys.argv[1]); conn.send(bytearray(20 << 20))",
    """
    async def main():
        global conn
        conn = await verbline.aio.connect(sys.argv[1])
        await conn.send(bytes(20 << 20))
    asyncio.run(main())
    """, """
    async def main():
        await (await verbline.aio.connect(sys.argv[1])).send(bytes(20 << 20))
    asyncio.run(main())
    """, """
    async def main():
        cycle = [await verbline.aio.connect(sys.argv[1])]
        cycle.append(cycle)
        await cycle[0].send(bytes(20 << 20))
    asyncio.run(main())
    gc.collect()
    """, """
    __import__("atexit").register(lambda: conn.send(bytes(20 << 20)))
    conn = verbline.connect(sys.argv[1])
    """, """
    conn, other = verbline.connect(sys.argv[1]), verbline.listen("127.0.0.1:0")
    for wait in (conn.recv, other.accept):
        threading.Thread(target=wait, daemon=True).start()
    conn.send(bytes(20 << 20))
    """], ids=["blocking", "kept", "dropped", "cycle", "handler", "daemons"])
def test_the_exit_delivers(listener, source):
    with program(source, listener.address) as process, listener.accept() as conn:
        assert list(conn) == [bytes(20 << 20)]
        ends_quietly(process)


def test_ctrl_c_ends_the_wait_at_the_exit(listener):
    with program("""
        async def main():
            global conn
            conn = await verbline.aio.connect(sys.argv[1], linger_ms=600000)
            await conn.send(bytes(20 << 20))
        __import__("signal").signal(2, __import__("signal").default_int_handler)
        asyncio.run(main())
        print(flush=True)
    """, listener.address) as process, listener.accept() as conn:
        process.stdout.readline()
        eventually(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        conn.abort()


def test_refused_senders_sleep(pair):
    a, b = pair
    a.send(bytes(30 * MIB))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for sending in [in_thread(a.send, b"x", 0.3) for _ in range(2)]:
        assert isinstance(sending.exception(), TimeoutError)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before < 1000


def test_the_collector_may_run_in_any_call(anywhere):
    with program("""
        async def main():
            async with verbline.aio.listen(sys.argv[1], node=b"caf\\xe9") as listener:
                conn = await verbline.aio.connect(listener.address)
                for threshold in range(1, 30):
                    gc.disable()
                    cycle = [await verbline.aio.connect(listener.address)]
                    gc.collect()
                    cycle = [cycle.pop()]
                    cycle.append(cycle)
                    del cycle
                    gc.set_threshold(gc.get_count()[0] + threshold)
                    gc.enable()
                    name = conn.info().peer_node
                print(ascii(name))
        asyncio.run(main())
    """, anywhere) as process:
        assert "caf" in ends_quietly(process)


def test_a_child_leaves_its_parents_connections_alone(listener):
    with program("""
        conn, shared = verbline.connect(sys.argv[1]), verbline.empty(1 << 20, "u1")
        grant = conn.grant(shared)
        reader = threading.Thread(target=lambda: print(conn.recv()))
        reader.start()
        if not os.fork():
            shared[:] = 5
            for call in (conn.recv, lambda: conn.send(b"wrong"), conn.info, grant.revoke):
                try:
                    call()
                except ChildProcessError as error:
                    print(error)
            conn.close()
            with verbline.connect(sys.argv[1]) as own:
                own.grant(shared).revoke()
                own.send(shared[:1])
            del conn, grant, shared
            gc.collect()
            sys.exit()
        assert not os.wait()[1]
        conn.send(shared[-1:])
        reader.join()
    """, listener.address) as process, listener.accept() as parent, listener.accept() as child:
        assert list(child) == [b"\5"] and parent.recv() == b"\5"
        parent.send(b"reply")
        output = ends_quietly(process)
    assert output.count("belongs to the parent") == 4 and "reply" in output


def test_a_child_does_not_keep_the_port():
    with program("""
        listener, (wait, go) = verbline.listen("127.0.0.1:0"), os.pipe()
        ready = os.pipe()
        if not os.fork():
            os.close(go), os.write(ready[1], b"."), os.read(wait, 1), os._exit(0)
        os.read(ready[0], 1)
        listener.close()
        verbline.listen(listener.address).close()
    """) as process:
        ends_quietly(process)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("seed", range(int(os.getenv("SEEDS", 6))))
def test_random_calls_in_threads_give_whole_messages(anywhere, path, seed):
    """Each message is one byte, repeated. Any call may fail, but only with an OSError."""
    sizes, handles, got = [1, 3000, 70000, 600000], [0], []
    listener = verbline.listen(anywhere, paths=path, linger_ms=50)
    ends, dialling = [], threading.Lock()

    def dial():
        with dialling:
            ends[:] = verbline.connect(listener.address, linger_ms=50), listener.accept()

    def check(message):
        if message is not None:
            assert len(message) in sizes and message.count(message[:1]) == len(message)
            got.append(len(message))

    def act(draw):
        conn, size, choice = draw.choice(ends), draw.choice(sizes), draw.randrange(100)
        memory = draw.choice([verbline.empty, numpy.empty])(size, "u1")
        memory[:] = draw.randrange(256)
        if choice < 35:
            conn.send(draw.choice([memory, memory.tobytes()]), 0.002, copy=choice < 20)
        elif choice < 50:
            check(conn.recv(0.002))
        elif choice < 65 and (size := conn.recv_into(memory, 0.002)) is not None:
            check(memory[:size].tobytes())
        elif 65 <= choice < 77:
            handles.append((grant := conn.grant(memory, "rw")).handle)
            if choice < 70:
                grant.revoke()
        elif 77 <= choice < 94:
            draw.choice([conn.read, conn.write])(memory, draw.choice(handles[-3:]),
                                                 timeout=draw.choice([0, 0.001, 1]))
        elif choice == 94:
            gc.collect()
        elif choice > 97:
            try:
                draw.choice([conn.close, conn.abort, conn.shutdown, int])()
            finally:
                dial()

    def run(draw):
        for _ in range(150):
            with suppress(OSError):
                act(draw)

    dial()
    for thread in [in_thread(run, random.Random(seed * 4 + index)) for index in range(4)]:
        thread.result()
    for end in ends:
        end.abort()
    listener.close()
    assert len(got) > 5
