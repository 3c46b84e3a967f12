"""verbline for asyncio. Its calls are those of the blocking classes, and those that wait are
coroutines.

    async with verbline.aio.connect("server:7471") as conn:
        await conn.send(b"hello")
        reply = await conn.recv()

A cancelled send has sent nothing, and a cancelled recv has lost nothing. Tasks that send keep their
order. When the event loop has nothing else to do, it polls for 50 microseconds before it sleeps,
unless the option spin_us is 0. Each event loop has one helper thread for its connections.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Generator, Iterable
from contextlib import suppress
from typing import Any, Self

from . import _base, _core, _memory, _options
from ._base import GRACE, check, late
from ._buffers import readable, release, with_flags, writable
from ._driver import Driver, driver_for, seconds
from ._memory import Numbers

__all__ = ["Connection", "Grant", "Listener", "Tracker", "connect", "listen"]


class Tracker:
    """Tells when the buffer of a send with copy=False may be changed."""

    def __init__(self, connection: "Connection", operation: _core.Operation) -> None:
        self._conn, self._driver, self._operation = connection._conn, connection._driver, operation

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until the peer has the message. Any error but a timeout frees the buffer too."""
        status = await self._driver.until(self._operation, timeout, self._operation.wait, None)
        if status is NotImplemented:
            raise late(_base.LATE_SEND)
        check(self._conn, status)


class Grant:
    """The peer's access to some memory, which lasts until revoke or the connection's end."""

    def __init__(self, connection: "Connection", operation: _core.Operation) -> None:
        self._operation, self._end = operation, Tracker(connection, operation)
        self.handle = operation.handle

    async def revoke(self) -> None:
        """Return once the peer can no longer touch the memory."""
        self._operation.stop()
        await self._end.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.revoke()


class Connection(_base.BaseConnection):
    """As verbline.Connection. It belongs to the event loop that made it."""

    def __init__(self, conn: _core.Conn, driver: Driver) -> None:
        self._driver = driver
        self._turn = asyncio.Lock()  # Senders that have to wait keep their order by this.
        self._senders = 0
        super().__init__(conn)

    async def send(self, data: Any, timeout: float | None = None, *,
                   copy: bool = True) -> Tracker | None:
        """Send a buffer's bytes as one message, waiting while the queue is full."""
        view = data if type(data) is bytes else readable(data)
        flags = 0 if copy else _core.BORROW
        sent = NotImplemented if self._senders else self._conn.send(view, timeout, flags)
        if sent is NotImplemented:
            sent = await self._send_in_turn(view, timeout, flags)
        return None if copy or not sent else Tracker(self, sent)

    async def _send_in_turn(self, view: bytes | memoryview, timeout: float | None,
                            flags: int) -> Any:
        self._senders += 1
        limit = asyncio.timeout(timeout and seconds(timeout))
        try:
            async with limit, self._turn:
                conn = self._conn
                return await self._driver.until(conn, None, conn.send, view, None, flags)
        except TimeoutError:
            raise late(_base.LATE_SEND) from None
        finally:
            self._senders -= 1
            release(view)

    async def send_many(self, messages: Iterable[Any], timeout: float | None = None) -> None:
        """Send each as a message, with few system calls. An error's `sent` says how many went."""
        clock, send, sent = self._driver.loop.time, self._conn.send, 0
        deadline = None if timeout is None else clock() + seconds(timeout)
        try:
            for view, flags in with_flags(messages):
                if self._senders or send(view, None, flags) is NotImplemented:
                    await self._send_in_turn(view, deadline and max(deadline - clock(), 0), flags)
                sent += 1
                del view
        except (Exception, asyncio.CancelledError) as error:
            setattr(error, "sent", sent)
            raise

    async def recv(self, timeout: float | None = None) -> bytes | None:
        """Return the next message, or None once the peer has shut down or closed."""
        message: bytes | None = await self._driver.until(self._conn, timeout, self._conn.receive,
                                                         None)
        if message is NotImplemented:
            raise late(_base.LATE_MESSAGE)
        return message

    async def recv_into(self, buffer: Any, timeout: float | None = None) -> int | None:
        """Put the next message at the start of a buffer, and return its size, or None at the end.

        Without a timeout a long one lands there with no further copy. If a cancellation then finds
        it half there, and the rest does not come within a second, the connection is aborted.
        """
        conn, view = self._conn, writable(buffer)
        try:
            size: int | None = await self._driver.until(conn, timeout, conn.receive, None, view,
                                                        timeout is None)
        except asyncio.CancelledError:
            await self._driver.until(conn, GRACE, conn.await_landing, view, None)
            raise
        finally:
            conn.take_back(view)
            release(view)
        if size is NotImplemented:
            raise late(_base.LATE_MESSAGE)
        return size

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        message = await self.recv()
        if message is None:
            raise StopAsyncIteration
        return message

    def grant(self, memory: Any, access: str = "r") -> Grant:
        """Let the peer read ("r") or write ("w", "rw") a buffer or Region. Send it the handle."""
        return Grant(self, self._conn.grant(_memory.region_of(memory), _memory.rights_of(access)))

    async def read(self, memory: Any, handle: Numbers, *, local: Numbers = 0, remote: Numbers = 0,
                   size: Numbers | None = None, timeout: float | None = None) -> None:
        """Copy ranges of the peer's grants into a buffer or Region, as verbline.Connection does."""
        await self._transfer(_memory.batch(memory, True, handle, local, remote, size), timeout)

    async def write(self, memory: Any, handle: Numbers, *, local: Numbers = 0, remote: Numbers = 0,
                    size: Numbers | None = None, message: Any = None,
                    timeout: float | None = None) -> None:
        """Copy ranges to the peer's grants, as read does. It gets `message` if they all land."""
        await self._transfer(_memory.batch(memory, False, handle, local, remote, size, message),
                             timeout)

    async def _transfer(self, batch: Any, timeout: float | None) -> None:
        until, clock = self._driver.until, self._driver.loop.time
        deadline = None if timeout is None else clock() + seconds(timeout)
        operation = await until(self._conn, timeout, self._conn.transfer, batch, None)
        if operation is NotImplemented:
            raise late(_base.LATE_TRANSFER)
        try:
            status = await until(operation, deadline and max(deadline - clock(), 0), operation.wait,
                                 None)
        except GeneratorExit:
            operation.stop()
            raise
        except BaseException:
            await self._stop(operation)
            raise
        is_late = status is NotImplemented
        check(self._conn, await self._stop(operation) if is_late else status, is_late)

    async def _stop(self, operation: _core.Operation) -> Any:
        """Nothing touches the memory after this, so it puts off a cancellation."""
        operation.stop()
        try:
            return await self._driver.until(operation, None, operation.wait, None)
        except asyncio.CancelledError:
            await self._stop(operation)
            raise

    async def close(self, timeout: float | None = None) -> None:
        """Deliver what has been sent, drop what has not been read, and end the connection."""
        conn = self._conn
        try:
            conn.end(False)
            if await self._driver.until(conn, timeout, conn.await_closed, None) is NotImplemented:
                raise late(_base.LATE_CLOSE)
        finally:
            self.abort()

    def abort(self) -> None:
        """End the connection at once. The peer gets ConnectionResetError."""
        self._is_open = False
        self._conn.end(True)

    def _finalize(self) -> None:
        self._is_open = False
        self._conn.end(False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is GeneratorExit:
            return self._finalize()
        with suppress(OSError) if kind else suppress():
            await self.close(GRACE if kind in (asyncio.CancelledError, KeyboardInterrupt) else None)


class Listener(_base.BaseListener):
    """As verbline.Listener. Awaiting it gives itself."""

    def __init__(self, listener: _core.Listener, driver: Driver) -> None:
        self._driver = driver
        super().__init__(listener)

    async def accept(self, timeout: float | None = None) -> Connection:
        """Return the next connection."""
        conn = await self._driver.until(self._listener, timeout, self._listener.accept, None)
        if conn is NotImplemented:
            raise late(_base.LATE_CLIENT)
        return Connection(conn, self._driver)

    async def __aiter__(self) -> AsyncIterator[Connection]:
        """Yield each connection, until the listener is closed."""
        try:
            while True:
                yield await self.accept()
        except OSError:
            if not self.closed:
                raise

    async def close(self) -> None:
        """Take no more connections. Those that accept has returned go on."""
        self._finalize()

    def _finalize(self) -> None:
        self._is_open = False
        for conn in self._listener.close():
            conn.end(True)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._finalize()


class Connecting(Coroutine[Any, Any, Connection]):
    """A coroutine that `async with` takes too."""

    def __init__(self, coroutine: Coroutine[Any, Any, Connection]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Connection]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> Connection:
        self._connection = await self._coroutine
        return self._connection

    async def __aexit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        await self._connection.__aexit__(kind, *exception)


async def dial(address: str, options: _options.Options) -> Connection:
    driver = driver_for(options)
    conn = driver.core.dial(address, options.conn)
    try:
        await driver.until(conn, None, conn.await_connected, None)
        return Connection(conn, driver)
    except BaseException:
        conn.end(True)
        raise


def connect(address: _options.Address, timeout: float | None = None, **options: Any) -> Connecting:
    """As verbline.connect, for `await` or `async with`."""
    return Connecting(dial(_options.address_text(address), _options.read(options, timeout)))


def listen(address: _options.Address, **options: Any) -> Listener:
    """As verbline.listen. An event loop must be running."""
    given = _options.read(options)
    driver = driver_for(given)
    return Listener(driver.core.listen(_options.address_text(address), given.conn), driver)
