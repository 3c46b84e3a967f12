"""round_trip.py WAY SECONDS prints the round trips a second of 64 bytes between two processes."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import verbline

MESSAGE, LAST, TURNS = bytes(64), b"\1" * 64, 200
way, seconds = sys.argv[1], float(sys.argv[2])
with socket.create_server(("127.0.0.1", 0)) as probe:
    address = probe.getsockname()
ready, say_ready = os.pipe()
serves = not os.fork()


def meet() -> None:
    if serves:
        os.write(say_ready, b".")
    else:
        os.read(ready, 1)


def talk(send: Callable[[bytes], object], receive: Callable[[], Any]) -> None:
    if serves:
        while (message := receive()) != LAST:
            send(message)
        return
    for length in (seconds / 5, seconds):
        began, count = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < length:
            for _ in range(TURNS):
                send(MESSAGE)
                reply = receive()
            count += TURNS
    assert reply == MESSAGE
    send(LAST)
    print(count / took)


async def talk_async(send: Callable[[bytes], Awaitable[object]],
                     receive: Callable[[], Awaitable[Any]]) -> None:
    if serves:
        while (message := await receive()) != LAST:
            await send(message)
        return
    for length in (seconds / 5, seconds):
        began, count = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < length:
            for _ in range(TURNS):
                await send(MESSAGE)
                reply = await receive()
            count += TURNS
    assert reply == MESSAGE
    await send(LAST)
    print(count / took)


def tcp() -> socket.socket:
    listener = socket.create_server(address) if serves else None
    meet()
    end = listener.accept()[0] if listener else socket.create_connection(address)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return end


def with_socket() -> None:
    end = tcp()
    talk(end.sendall, lambda: end.recv(64))


def with_pyzmq() -> None:
    import zmq
    end = zmq.Context().socket(zmq.PAIR)
    name = ("ipc://@%s-%d" if way == "pyzmq-ipc" else "tcp://%s:%d") % address
    (end.bind if serves else end.connect)(name)
    talk(end.send, end.recv)
    end.context.destroy()


def with_verbline() -> None:
    listener = verbline.listen(address) if serves else None
    meet()
    with listener.accept() if listener else verbline.connect(address) as conn:
        assert conn.path == "shm"
        talk(conn.send, conn.recv)


async def with_streams() -> None:
    reader, writer = await asyncio.open_connection(sock=tcp())

    def send(message: bytes) -> Awaitable[None]:
        writer.write(message)
        return writer.drain()
    await talk_async(send, lambda: reader.readexactly(64))


async def with_aio() -> None:
    listener = verbline.aio.listen(address) if serves else None
    meet()
    async with await (listener.accept() if listener else verbline.aio.connect(address)) as conn:
        assert conn.path == "shm"
        await talk_async(conn.send, conn.recv)


if way in ("streams", "aio"):
    asyncio.run(with_streams() if way == "streams" else with_aio())
else:
    {"socket": with_socket, "verbline": with_verbline}.get(way, with_pyzmq)()
if not serves:
    os.wait()
