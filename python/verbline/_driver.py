"""Runs one of the library's loops inside an event loop of asyncio's."""

import asyncio
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from . import _base, _core, _options


class Driver:
    """The event loop's reader keeps it, and so does each connection."""

    def __init__(self, loop: asyncio.AbstractEventLoop, options: _options.Options) -> None:
        self.loop = loop
        self.core = options.open_loop(True)
        self.waiters: dict[object, list[asyncio.Future[None]]] = {}
        # Polling would hold up the callbacks in this. An event loop of another make has none.
        self.ready = getattr(loop, "_ready", ())
        self.finish = partial(finish, self.core)
        weakref.finalize(self, self.finish).atexit = False
        _base.LastAtExit.drains.add(self.finish)
        loop.add_reader(self.core.fileno(), self.poll)

    def poll(self) -> None:
        for item in self.core.poll(not self.ready):
            for future in self.waiters.pop(item, ()):
                wake(future)

    def changed(self, item: object) -> "asyncio.Future[None]":
        """Call forget if the wait for it is cut short."""
        future = self.loop.create_future()
        self.waiters.setdefault(item, []).append(future)
        return future

    def forget(self, item: object, future: "asyncio.Future[None]") -> None:
        if future in (futures := self.waiters.get(item, [])):
            futures.remove(future)
            if not futures:
                del self.waiters[item]

    async def until(self, item: object, timeout: float | None, attempt: Callable[..., Any],
                    *arguments: object) -> Any:
        """Repeat an attempt whenever `item` changes. It returns NotImplemented after `timeout`."""
        deadline = None if timeout is None else self.loop.time() + seconds(timeout)
        is_late = False
        while (result := attempt(*arguments)) is NotImplemented and not is_late:
            future = self.changed(item)
            timer = None if deadline is None else self.loop.call_at(deadline, wake, future)
            try:
                await future
            except BaseException:
                self.forget(item, future)
                raise
            finally:
                if timer:
                    timer.cancel()
            if is_late := deadline is not None and self.loop.time() >= deadline:
                self.forget(item, future)
        return result


def finish(core: _core.Loop) -> None:
    if not sys.is_finalizing():
        try:
            core.drain()
        finally:
            core.close()


def seconds(timeout: float) -> float:
    if not timeout >= 0:
        raise ValueError(f"a timeout is None or 0 or more seconds, not {timeout!r}")
    return timeout


def wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


drivers: "weakref.WeakValueDictionary[object, Driver]" = weakref.WeakValueDictionary()


def driver_for(options: _options.Options) -> Driver:
    loop = asyncio.get_running_loop()
    key = id(loop), options.loop
    return drivers.get(key) or drivers.setdefault(key, Driver(loop, options))
