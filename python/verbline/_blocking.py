"""Connections whose calls block. Each has a loop of its own, and any threads may share one."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

from . import _base, _core, _memory, _options
from ._base import GRACE, check, late
from ._buffers import readable, release, with_flags, writable
from ._memory import Numbers


def left_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)


class Tracker:
    """Tells when the buffer of a send with copy=False may be changed."""

    def __init__(self, conn: _core.Conn, operation: _core.Operation) -> None:
        self._conn, self._operation = conn, operation

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the peer has the message. Any error but a timeout frees the buffer too."""
        status = self._operation.wait(timeout)
        if status is NotImplemented:
            raise late(_base.LATE_SEND)
        check(self._conn, status)


class Grant:
    """The peer's access to some memory, which lasts until revoke or the connection's end."""

    def __init__(self, conn: _core.Conn, operation: _core.Operation) -> None:
        self._conn, self._operation = conn, operation
        self.handle = operation.handle

    def revoke(self) -> None:
        """Return once the peer can no longer touch the memory."""
        self._operation.stop()
        check(self._conn, self._operation.wait(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()


class Connection(_base.BaseConnection):
    """A reliable, ordered stream of messages. See connect and Listener.accept.

    A timeout is in seconds, and None is no limit. After TimeoutError or Ctrl-C the connection is
    still good, and a message that was being received is kept.

    If it is left open, the garbage collector or the interpreter's exit closes it, and waits up to
    linger_ms for the peer to acknowledge. os._exit does not.
    """

    def send(self, data: Any, timeout: float | None = None, *, copy: bool = True) -> Tracker | None:
        """Send a buffer's bytes as one message, waiting while the queue is full.

        After an error it has sent nothing, and after Ctrl-C all or nothing. With copy=False the
        bytes go from where they lie, and must stay as they are until the Tracker's wait has ended.
        An array is sent in C order.
        """
        sent = self._conn.send(data if type(data) is bytes else readable(data), timeout,
                               0 if copy else _core.BORROW)
        if sent is NotImplemented:
            raise late(_base.LATE_SEND)
        return None if copy or not sent else Tracker(self._conn, sent)

    def send_many(self, messages: Iterable[Any], timeout: float | None = None) -> None:
        """Send each as a message, with few system calls. An error's `sent` says how many went."""
        deadline = None if timeout is None else time.monotonic() + timeout
        send, sent = self._conn.send, 0
        try:
            for view, flags in with_flags(messages):
                if send(view, timeout, flags) is NotImplemented:
                    raise late(_base.LATE_SEND)
                sent += 1
                del view
                timeout = timeout and left_until(deadline)
        except BaseException as error:
            if isinstance(error, Exception):
                setattr(error, "sent", sent)
            with suppress(OSError):
                self._conn.loop.poll(False)  # The last ones are still waiting for more.
            raise

    def recv(self, timeout: float | None = None) -> bytes | None:
        """Return the next message, or None once the peer has shut down or closed."""
        message: bytes | None = self._conn.receive(timeout)
        if message is NotImplemented:
            raise late(_base.LATE_MESSAGE)
        return message

    def recv_into(self, buffer: Any, timeout: float | None = None) -> int | None:
        """Put the next message at the start of a buffer, and return its size, or None at the end.

        A message that does not fit raises EMSGSIZE, and is kept. Without a timeout a long one lands
        there with no further copy. If Ctrl-C then finds it half there, and the rest does not come
        within a second, the connection is aborted.
        """
        view = writable(buffer)
        try:
            size: int | None = self._conn.receive(timeout, view, timeout is None)
            if size is NotImplemented:
                raise late(_base.LATE_MESSAGE)
            return size
        except BaseException:
            try:
                with suppress(OSError):
                    self._conn.await_landing(view, GRACE)
            finally:
                self._conn.take_back(view)
                release(view)
            raise

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.recv, None)

    def grant(self, memory: Any, access: str = "r") -> Grant:
        """Let the peer read ("r") or write ("w", "rw") a buffer or Region. Send it the handle."""
        return Grant(self._conn,
                     self._conn.grant(_memory.region_of(memory), _memory.rights_of(access)))

    def read(self, memory: Any, handle: Numbers, *, local: Numbers = 0, remote: Numbers = 0,
             size: Numbers | None = None, timeout: float | None = None) -> None:
        """Copy ranges of the peer's grants into a buffer or Region.

        Each range has a handle, byte offsets in `memory` and in the grant, and a size. Each of
        these is an array, or one number for all. By default one range goes to the end of `memory`.

        Once a read or a write has ended, in any way, nothing touches `memory`. Stopping one can
        take two seconds. BlockingIOError then means that the peer has not confirmed the stop, so a
        write may still land.
        """
        self._transfer(_memory.batch(memory, True, handle, local, remote, size), timeout)

    def write(self, memory: Any, handle: Numbers, *, local: Numbers = 0, remote: Numbers = 0,
              size: Numbers | None = None, message: Any = None,
              timeout: float | None = None) -> None:
        """Copy ranges to the peer's grants, as read does. It gets `message` if they all land."""
        self._transfer(_memory.batch(memory, False, handle, local, remote, size, message), timeout)

    def _transfer(self, batch: Any, timeout: float | None) -> None:
        status = self._conn.transfer(batch, timeout)
        if status is NotImplemented:
            raise late(_base.LATE_TRANSFER)
        check(self._conn, status)

    def close(self, timeout: float | None = None) -> None:
        """Deliver what has been sent, drop what has not been read, and end the connection.

        It raises if the peer may lack something, unless an earlier call has said so.
        """
        try:
            self._conn.end(False)
            if self._conn.await_closed(timeout) is NotImplemented:
                raise late(_base.LATE_CLOSE)
        finally:
            self.abort()

    def abort(self) -> None:
        """End the connection at once. The peer gets ConnectionResetError."""
        self._is_open = False
        discard(self._conn)

    def _finalize(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        with suppress(OSError) if kind else suppress():
            self.close(GRACE if kind is KeyboardInterrupt else None)


def discard(conn: _core.Conn) -> None:
    conn.end(True)
    with suppress(OSError):
        if conn.await_closed(0) is NotImplemented:
            # The peer has a lent message, or the connection is still being handed over.
            return threading.Thread(target=conn.loop.close, daemon=True).start()
    conn.loop.close()


class Listener(_base.BaseListener):
    """Takes connections at an address. See listen."""

    def accept(self, timeout: float | None = None) -> Connection:
        """Return the next connection."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (conn := self._listener.accept(timeout)) is not NotImplemented:
            connection = Connection(conn)
            try:
                conn.await_connected(0)
                return connection
            except OSError:  # It has failed before it was made, which is no fault of the server's.
                connection.abort()
            timeout = left_until(deadline)
        raise late(_base.LATE_CLIENT)

    def __iter__(self) -> Iterator[Connection]:
        """Yield each connection, until the listener is closed."""
        try:
            while True:
                yield self.accept()
        except OSError:
            if not self.closed:
                raise

    def close(self) -> None:
        """Take no more connections. Those that accept has returned go on."""
        self._is_open = False
        for conn in self._listener.close():
            discard(conn)

    _finalize = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(address: _options.Address, timeout: float | None = None, **options: Any) -> Connection:
    """Connect to "HOST:PORT" by the best path, or to an address with a scheme, such as "tcp://".

    The address may also be (host, port). It gives up after `timeout` seconds, by default 5.

    The options are those of the C API, except for stream, large, large_depth, confirm_eof, log and
    the pointers. None means the default, and 0 means zero or off. A size may be a string such as
    "1GiB". key_file may be a list of files, and keyring takes a Keyring, which can be reloaded.
    """
    given = _options.read(options, timeout)
    conn = given.open_loop(False).dial(_options.address_text(address), given.conn)
    try:
        conn.await_connected(None)
        return Connection(conn)
    except BaseException:
        discard(conn)
        raise


def listen(address: _options.Address, **options: Any) -> Listener:
    """Listen at an address, where port 0 is any. The options are its connections' too.

    As with a socket, up to `backlog` clients (by default 128) can connect before accept is called,
    and more are reset. A thread of the listener's takes them. The port stays bound while the
    listener's connections last, because they resume through it.
    """
    given = _options.read(options)
    core = given.open_loop(False).listen(_options.address_text(address), given.conn)
    listener = Listener(core)
    threading.Thread(target=core.serve, name="verbline listener", daemon=True).start()
    return listener
