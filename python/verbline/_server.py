"""The server of verbline.call."""

import asyncio
import errno
import inspect
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from . import _base, _buffers, _core, _options

log = logging.getLogger("verbline.call")
LOOK_EVERY = 0.02


class Request:
    """A call, which lasts until it is answered. One that is dropped is answered with EIO."""

    def __init__(self, core: _core.Request, data: bytes, remote: str, peer_node: str) -> None:
        self._core = core
        self.data = data
        self.remote = remote
        self.peer_node = peer_node

    def _answer(self, number: int, body: bytes | memoryview) -> None:
        if not self._core.reply(number, body):
            raise RuntimeError("the request has been answered already")

    def reply(self, data: Any = b"") -> None:
        """Answer with any buffer, from any thread."""
        self._answer(0, _buffers.readable(data))

    def fail(self, number: int, sentence: str = "") -> None:
        """Have the client raise OSError(number, sentence)."""
        self._answer(number or errno.EIO, sentence.encode(errors="backslashreplace"))

    @property
    def abandoned(self) -> bool:
        """Whether its client is known to have gone, timed out or cancelled."""
        return self._core.abandoned


@contextmanager
def answering_errors(request: Request) -> Iterator[None]:
    """Only an OSError is meant for the client. Any other may tell what a client should not know."""
    try:
        yield
    except OSError as error:
        number = error.errno if type(error.errno) is int and 0 < error.errno < 4096 else 0
        with suppress(RuntimeError):
            request.fail(number, str(error.strerror if number else error))
    except BaseException as error:
        with suppress(RuntimeError):
            request.fail(errno.EIO, f"the handler raised {type(error).__name__}")
        if isinstance(error, asyncio.CancelledError | GeneratorExit):
            raise
        log.exception("the handler failed")


def handle(handler: Callable[[Request], Any], request: Request) -> None:
    with answering_errors(request):
        if (reply := handler(request)) is not None:
            request.reply(reply)


async def handle_async(handler: Callable[[Request], Any], request: Request) -> None:
    with answering_errors(request):
        if (reply := await handler(request)) is not None:
            request.reply(reply)


def on_loop(handler: Callable[[Request], Any]) -> Callable[[Request], None]:
    loop, tasks = asyncio.get_running_loop(), set()

    def start(request: Request) -> None:
        tasks.add(task := loop.create_task(handle_async(handler, request)))
        task.add_done_callback(tasks.discard)

    def hand_over(request: Request) -> None:
        loop.call_soon_threadsafe(start, request)
    return hand_over


def work(core: _core.Server, handler: Callable[[Request], Any]) -> None:
    while True:
        with suppress(MemoryError):
            if not (taken := core.take()):
                return
            handle(handler, Request(*taken))
            del taken  # If the handler has dropped it, it is answered now.


class Server(_base.Closable):
    """Listens, and gives each request to `handler` on one of `threads` threads.

    The handler returns its reply, or raises an OSError for the client, or returns None and answers
    later. A coroutine function runs as a task of the event loop that is running now. The limits are
    those of the C API, and the other options those of listen.
    """

    def __init__(self, address: _options.Address, handler: Callable[[Request], Any], *,
                 threads: int = 1, max_clients: int = 0, max_requests: int = 0, max_bytes: int = 0,
                 drain_ms: int = 0, **options: Any) -> None:
        if not callable(handler) or threads < 1:
            raise ValueError("a server takes a handler, and one thread or more")
        if inspect.iscoroutinefunction(handler):
            handler = on_loop(handler)
        if isinstance(options.get("key_file"), str | os.PathLike):
            options["key_file"] = [options["key_file"]]
        given = _options.read(options)
        loop = {name: value for name, value in given.loop if name != "no_helper"}
        self._keyring = given.conn.get("keyring")
        self._core = _core.open_server(_options.address_text(address), given.conn, loop,
                                       max_clients, max_requests, max_bytes, drain_ms)
        self.address = self._core.address
        self._opened()
        for _ in range(threads):
            threading.Thread(target=work, args=(self._core, handler), name="verbline server",
                             daemon=True).start()

    def drain(self) -> None:
        """Stop listening, and send clients on. Calls that they have sent are served."""
        self._core.drain()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether it has drained, or been closed, within `timeout` seconds."""
        began = time.monotonic()
        while not self._core.drained and (timeout is None or time.monotonic() - began < timeout):
            time.sleep(LOOK_EVERY)
        return self._core.drained

    def _reload(self, *_: object) -> None:
        try:
            if isinstance(self._keyring, _core.Keyring):
                self._keyring.reload()
        except OSError as error:
            log.error("%s", error.strerror)

    @contextmanager
    def _as_daemon(self) -> Iterator[None]:
        before = {number: signal.signal(number, lambda *_: self.drain())
                  for number in (signal.SIGTERM, signal.SIGINT)}
        before[signal.SIGHUP] = signal.signal(signal.SIGHUP, self._reload)
        try:
            _core.notify("READY=1")
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(self) -> None:
        """On the main thread: tell systemd that it is ready, and return once it has drained.

        Meanwhile SIGTERM and SIGINT drain it, and SIGHUP reloads its keys.
        """
        with self._as_daemon():
            self.wait()

    async def arun(self) -> None:
        """The same for asyncio."""
        with self._as_daemon():
            while not self._core.drained:
                await asyncio.sleep(LOOK_EVERY)

    def close(self) -> None:
        """End the connections that are left. Handlers that are running go on."""
        self._is_open = False
        self._core.close()

    _finalize = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
