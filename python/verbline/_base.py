"""What the blocking classes and those for asyncio share."""

import atexit
import errno
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress

from . import _core
from ._info import Counters, Info

GRACE = 1.0  # Seconds for an interrupted call to end in good order.
FAILURES = {
    errno.EBADF: "the peer has revoked the handle, or never granted it",
    errno.ERANGE: "the bytes are outside the grant",
    errno.EACCES: "the grant does not allow that",
    errno.ECANCELED: "the connection was closed first",
    errno.EBUSY: "the connection has ended while the peer was copying, and it may finish that",
    errno.EINPROGRESS: "the transfer was stopped, but the peer has not confirmed that in time, so "
                       "a write may still land"}
LATE_SEND = "the peer took no more in time"
LATE_MESSAGE = "no message came in time"
LATE_TRANSFER = "the transfer did not finish in time, and nothing more of it lands"
LATE_CLOSE = "the peer did not acknowledge everything in time"
LATE_CLIENT = "nobody connected in time"


def late(sentence: str) -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, sentence)


def check(conn: _core.Conn, status: int, was_stopped: bool = False) -> None:
    """Raise what an operation has ended with."""
    if status == errno.ECANCELED and was_stopped:
        raise late(LATE_TRANSFER)
    if status:
        raise OSError(status, FAILURES.get(status) or conn.error or os.strerror(status))


class Closable:
    """If the program does not close it, the collector or the exit does, and delivers what was
    sent."""

    _is_open = False

    def _opened(self) -> None:
        self._pid = os.getpid()
        self._is_open = True
        left_open.add(self)
        LastAtExit.register()

    def _finalize(self) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        # Once Python is finalizing, a thread that has the loop never runs again.
        if self._is_open and not sys.is_finalizing() and self._pid == os.getpid():
            name = repr(self)
            with suppress(OSError):
                self._finalize()
            warnings.warn(f"unclosed {name}", ResourceWarning, source=self)

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


left_open: "weakref.WeakSet[Closable]" = weakref.WeakSet()


class LastAtExit:
    """atexit lets go of this after it has run all its handlers, which may still use connections."""

    is_registered = False
    drains: "weakref.WeakSet[Callable[[], object]]" = weakref.WeakSet()

    @classmethod
    def register(cls) -> None:
        if not cls.is_registered:
            cls.is_registered = True
            atexit.register(id, cls())

    def __del__(self) -> None:
        LastAtExit.is_registered = False
        ours = [each for each in left_open if each._is_open and each._pid == os.getpid()]
        if ours:
            _core.begin_exit()
        for finish in [*(each._finalize for each in ours), *self.drains]:
            with suppress(OSError):
                finish()


class BaseConnection(Closable):
    def __init__(self, conn: _core.Conn) -> None:
        self._conn = conn
        self._opened()

    def info(self) -> Info:
        """Return its addresses, its path, why that is not a better one, and more."""
        return Info._make(value.decode(errors="backslashreplace") if type(value) is bytes else value
                          for value in self._conn.info())

    def counters(self) -> Counters:
        """Return how much it has carried."""
        return Counters(*self._conn.counters())

    @property
    def path(self) -> str:
        """"shm", "rdma" or "tcp": the path in use, or the last one."""
        with suppress(OSError):
            self._conn.info()
        return self._conn.last_path

    @property
    def data(self) -> bytes:
        """What the peer gave as the option data."""
        return self._conn.data

    @property
    def closed(self) -> bool:
        """Whether this end has closed it."""
        return self._conn.closed

    @property
    def refused_writes(self) -> int:
        """How many of the peer's writes have met a revoked grant."""
        return self._conn.refused_writes

    def shutdown(self) -> None:
        """Send no more. The peer's recv returns None after the last message."""
        self._conn.shutdown()

    def __repr__(self) -> str:
        state = "closed" if self.closed else self._conn.last_path
        return f"<{self.__module__.removesuffix('._blocking')}.Connection {state}>"


class BaseListener(Closable):
    def __init__(self, listener: _core.Listener) -> None:
        self._listener = listener
        self._opened()

    @property
    def address(self) -> str:
        """The address as it is bound, in a form that connect takes."""
        return self._listener.address

    @property
    def port(self) -> int:
        """The port, or 0 on shm://."""
        return self._listener.port

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._listener.closed

    def __repr__(self) -> str:
        return f"<{self.__module__.removesuffix('._blocking')}.Listener {self.address!r}>"
