"""The client of verbline.call. A thread turns its outcomes into those of futures."""

import asyncio
import errno
import itertools
import math
import os
import select
import socket
import threading
import time
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self

from . import _base, _buffers, _core, _driver, _options
from ._blocking import left_until

LOOK_EVERY = 0.02


def failure(number: int, sentence: str, answered: bool, may_have_run: bool) -> OSError:
    error = OSError(number, sentence or os.strerror(number))
    vars(error).update(answered=answered, may_have_run=may_have_run)
    return error


def settle(future: Future[bytes], outcome: bytes | OSError) -> None:
    with suppress(InvalidStateError):  # It has been cancelled.
        if isinstance(outcome, OSError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def printable(text: bytes) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1]
                   for each in text[:1024].decode(errors="backslashreplace"))


class Calls:
    """The thread has this and not the client, so that the collector can close that."""

    def __init__(self, core: _core.Client) -> None:
        self.core = core
        self.pending: dict[int, Future[bytes]] = {}
        self.tokens = itertools.count()
        self.room: Future[None] = Future()
        self.fd = core.fileno()
        self.stop, self.stopped = socket.socketpair()
        self.is_stopping = False

    def run(self) -> None:
        ready = select.poll()
        ready.register(self.fd, select.POLLIN)
        ready.register(self.stopped, select.POLLIN)
        try:
            while not self.is_stopping:
                if not self.dispatch():
                    ready.poll()
        finally:
            self.core.close()
            self.room.set_result(None)
            for token in list(self.pending):
                if future := self.pending.pop(token, None):
                    settle(future, failure(errno.ECANCELED, "the client was closed", False, True))

    def dispatch(self) -> bool:
        outcomes = self.core.poll()
        for token, number, answered, may_have_run, body in outcomes:
            if future := self.pending.pop(token, None):
                settle(future, failure(number, printable(body), bool(answered), bool(may_have_run))
                       if number else body)
        if outcomes:
            room, self.room = self.room, Future()
            room.set_result(None)
        return bool(outcomes)


def deadline_in(timeout: float | None) -> float | None:
    return None if timeout in (None, math.inf) else time.monotonic() + _driver.seconds(timeout or 0)


def pause_until(deadline: float | None) -> float:
    """Room also comes when calls are sent, and nothing tells of that."""
    return min(LOOK_EVERY, math.inf if deadline is None else left_until(deadline) or 0)


class Client(_base.Closable):
    """Calls a server, and dials again whenever it has to. No call is ever sent twice.

    Any threads and event loops may share it. A call that fails raises an OSError with two more
    attributes: `answered` if the error is the server's, and `may_have_run` unless the server has
    not seen the call and never will. The other options are those of connect.
    """

    def __init__(self, address: _options.Address, *, max_calls: int = 0, max_queued: int = 0,
                 **options: Any) -> None:
        given = _options.read(options)
        loop = dict(given.loop)
        self._calls = Calls(_core.open_client(
            _options.address_text(address), given.conn, loop, bool(loop.pop("no_helper", False)),
            max_calls, max_queued))
        self._thread = threading.Thread(target=self._calls.run, name="verbline client", daemon=True)
        self._thread.start()
        self._opened()

    def start(self, data: Any, timeout: float | None = None) -> Future[bytes]:
        """Start a call with any buffer, which is copied, and return a future for its reply.

        Cancelling that cancels the call. It raises BlockingIOError past max_calls or max_queued.
        """
        calls, token = self._calls, next(self._calls.tokens)
        timeout_ms = -1 if timeout is None else math.ceil(
            min(_driver.seconds(timeout) * 1000, 2**31 - 1))
        future = calls.pending[token] = Future[bytes]()
        try:
            number = calls.core.start(_buffers.readable(data), timeout_ms, token)
        except BaseException:
            calls.pending.pop(token, None)
            raise

        def on_done(done: Future[bytes]) -> None:
            if done.cancelled():
                calls.core.cancel(number)
                done.set_running_or_notify_cancel()

        future.add_done_callback(on_done)
        return future

    def _try_start(self, data: Any, deadline: float | None) -> Future[bytes] | None:
        try:
            return self.start(data, left_until(deadline))
        except BlockingIOError:
            if left_until(deadline) != 0:
                return None
        raise failure(errno.ETIMEDOUT, "earlier calls left no room in time", False, False)

    def call(self, data: Any, timeout: float | None = None) -> bytes:
        """Make a call, and return its reply. Ctrl-C cancels it."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a future's callback cannot wait for a call")
        deadline, room = deadline_in(timeout), self._calls.room
        while not (future := self._try_start(data, deadline)):
            futures.wait([room], pause_until(deadline))
            room = self._calls.room
        try:
            return future.result()
        finally:
            future.cancel()

    async def acall(self, data: Any, timeout: float | None = None) -> bytes:
        """The same for asyncio. Cancelling the task cancels the call."""
        deadline, room = deadline_in(timeout), self._calls.room
        while not (future := self._try_start(data, deadline)):
            await asyncio.wait([asyncio.wrap_future(room)], timeout=pause_until(deadline))
            room = self._calls.room
        # wrap_future would make a new TimeoutError, without the attributes.
        ended, loop = asyncio.Event(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(ended.set))
        try:
            await ended.wait()
            return future.result()
        finally:
            future.cancel()

    @property
    def path(self) -> str:
        """"shm", "rdma" or "tcp" for the connection that takes new calls, or "none"."""
        return self._calls.core.path

    def close(self) -> None:
        """End its connections. Unfinished calls raise ECANCELED."""
        if not self._is_open or self._pid != os.getpid():
            return
        self._is_open = False
        self._calls.is_stopping = True
        self._calls.stop.send(b".")
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._calls.stop.close()
        self._calls.stopped.close()

    _finalize = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
