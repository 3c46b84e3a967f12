import asyncio
import gc
import inspect
import os

import numpy
import pytest
import verbline
from helpers import MIB, Proxy, eventually, is_held, noise, program
from verbline import aio


def with_pair(test):
    """Runs a coroutine that takes two ends of a connection."""
    async def run(path, anywhere):
        async with aio.listen(anywhere, paths=path) as listener:
            ends = await aio.connect(listener.address), await listener.accept()
        assert [end.path for end in ends] == [path, path]
        try:
            await test(*ends)
        finally:
            for end in ends:
                end.abort()

    return lambda path, anywhere: asyncio.run(run(path, anywhere))


def test_it_has_the_calls_of_the_blocking_classes():
    for name in ("Connection", "Listener", "Grant", "Tracker"):
        ours, theirs = ({name: list(inspect.signature(call).parameters.values())
                         for name, call in inspect.getmembers(kind, callable) if name[0] != "_"}
                        for kind in (getattr(aio, name), getattr(verbline, name)))
        assert ours == theirs and ours


@with_pair
async def test_each_size_arrives(a, b):
    for size in [0, 1, 65535, 65536, MIB + 1, 20 * MIB]:
        await a.send(noise(size))
        assert await b.recv() == noise(size)
        await a.send(bytearray(noise(size, 1)))
        assert await b.recv_into(buffer := bytearray(size)) == size and buffer == noise(size, 1)
    await a.close()
    assert [message async for message in b] == []


@with_pair
async def test_senders_are_pushed_back_and_keep_their_order(a, b):
    messages = [noise(8, index) * (20000 if index % 3 else 1) for index in range(400)]
    sending = [asyncio.create_task(a.send(message)) for message in messages]
    await asyncio.sleep(0.1)
    assert 0 < sum(task.done() for task in sending) < 200
    sending[300].cancel()
    with pytest.raises(TimeoutError, match="took no more"):
        await a.send(b"late", timeout=0.01)
    with pytest.raises(TimeoutError) as caught:
        await a.send_many([b"late"], timeout=0)
    assert caught.value.sent == 0
    del messages[300]
    assert [await b.recv() for _ in messages] == messages
    await a.send_many([b"1", b"2"])
    a.shutdown()
    assert [message async for message in b] == [b"1", b"2"]


@with_pair
async def test_cancelled_receives_lose_nothing(a, b):
    messages = [noise(size * size % 3000017, size) for size in range(0, 6000, 100)]
    sending, got, cancels = asyncio.create_task(a.send_many(messages)), [], 0
    buffer = bytearray(4 * MIB)
    for turn in range(10**6):
        task = asyncio.create_task(b.recv_into(buffer) if turn % 2 else b.recv())
        for _ in range(turn % 7):
            await asyncio.sleep(0)
        task.cancel()
        try:
            got.append(bytes(buffer[:await task]) if turn % 2 else await task)
        except asyncio.CancelledError:
            cancels += 1
            buffer[:100000] = bytes(100000)
        if len(got) == len(messages):
            break
    await sending
    assert got == messages and cancels > 5


@with_pair
async def test_timeouts_leave_no_waiter(a, b):
    for _ in range(3):
        with pytest.raises(TimeoutError, match="no message"):
            await a.recv(0.002)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(a.recv(), 0.002)
    assert not a._driver.waiters


@with_pair
async def test_closing_wakes_the_other_tasks(a, b):
    ours, theirs = asyncio.create_task(a.recv()), asyncio.create_task(b.recv())
    await asyncio.sleep(0.01)
    a.abort()
    with pytest.raises(OSError, match="is closed"):
        await ours
    with pytest.raises(ConnectionResetError):
        await theirs


@with_pair
async def test_a_borrowed_buffer_is_held(a, b):
    tracker = await a.send(data := bytearray(noise(20 * MIB)), copy=False)
    assert is_held(data) and await b.recv() == data
    await tracker.wait()
    assert not is_held(data)


@with_pair
async def test_more_transfers_than_the_library_takes_at_once(a, b):
    theirs, ours = numpy.arange(1500), numpy.zeros(1500, int)
    async with a.grant(theirs, "rw") as grant:
        await a.send(b"granted")
        await b.recv()
        region = verbline.register(ours)
        await asyncio.gather(*(b.read(region, grant.handle, local=at, remote=at, size=8)
                               for at in range(0, ours.nbytes, 8)))
        assert (ours == theirs).all()
        await b.write(-ours, grant.handle, message=b"done")
        assert await a.recv() == b"done" and (theirs == -ours).all()


@with_pair
async def test_a_cancelled_read_no_longer_touches_its_buffer(a, b):
    handle, ours = a.grant(b"\1" * 60 * MIB).handle, bytearray(60 * MIB)
    await a.send(b"granted")
    await b.recv()
    task = asyncio.create_task(b.read(ours, handle))
    await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    ours[:] = bytes(len(ours))
    await b.read(bytearray(1), handle)
    assert ours == bytes(len(ours))


def test_a_cancellation_in_a_stalled_message_aborts():
    async def run():
        async with aio.listen("tcp://127.0.0.1:0") as listener:
            with Proxy(listener.port) as proxy:
                a, b = await aio.connect("tcp://" + proxy.address), await listener.accept()
                proxy.allowance = MIB
                await a.send(noise(2 * MIB))
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(b.recv_into(bytearray(2 * MIB)), 0.25)
                with pytest.raises(ConnectionAbortedError):
                    await b.recv()
                a.abort()
                b.abort()
    asyncio.run(run())


def test_it_serves_a_blocking_peer_also_while_the_event_loop_is_held(path, anywhere):
    async def run():
        async with await aio.listen(anywhere, paths=path) as listener:
            with program("""
                with verbline.connect(sys.argv[1]) as conn:
                    conn.write(b"!", int(conn.recv()))
                    time.sleep(0.1)
                    conn.send(b"after a rest")
            """, listener.address):
                async with await listener.accept() as conn:
                    await conn.send(b"%d" % conn.grant(flag := bytearray(1), "w").handle)
                    eventually(lambda: flag == b"!")
                    assert [message async for message in conn] == [b"after a rest"]
    asyncio.run(run())


def test_a_connect_can_be_a_task_and_fail(anywhere):
    async def run():
        async with aio.listen(anywhere) as listener:
            cancelled = asyncio.create_task(aio.connect(listener.address))
            await asyncio.sleep(0)
            cancelled.cancel()
            async with await asyncio.create_task(aio.connect(listener.address)) as conn:
                assert not conn.closed
        assert [conn async for conn in listener] == []
        with pytest.raises(ConnectionRefusedError):
            await aio.connect(listener.address)
    asyncio.run(run())


@with_pair
async def test_it_rests_when_idle(a, b):
    await a.send(b"x")
    await b.recv()
    await asyncio.sleep(0.1)
    polls, driver = [], a._driver
    driver.loop.add_reader(driver.core.fileno(), lambda: polls.append(driver.poll()))
    await asyncio.sleep(0.3)
    assert len(polls) < 20


def test_an_event_loop_takes_its_thread_and_descriptors_along(path, anywhere):
    def count():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    @with_pair
    async def use(a, b):
        await a.send(b"x")

    use(path, anywhere)
    before = count()
    for _ in range(3):
        use(path, anywhere)
    eventually(lambda: all(now <= then for now, then in zip(count(), before)))
