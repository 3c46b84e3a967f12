"""verbline:// for Dask, which finds it by the package's entry point.

A Dask message is its packed frames, cut into verbline messages. The first of those starts with the
size of the whole, in 64 little-endian bits.

The options are those under distributed.comm.verbline in Dask's configuration. If Dask requires
encryption, every path is encrypted with the key-file. As on tcp://, a write does not wait for the
reader, up to a send_queue of 1 GiB. Dask chooses the address that faces the scheduler only for its
own protocols, so a worker that has several networks and no nanny needs --host or --interface.
"""

import asyncio
import errno
import logging
import struct
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import dask.config
from distributed.comm import core, tcp
from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.protocol.utils import pack_frames_prelude, unpack_frames
from distributed.utils import ensure_memoryview

from . import aio

logger = logging.getLogger(__name__)
PREFIX = "verbline://"
SIZE = struct.Struct("<Q")
SHORT = 1 << 16  # Shorter frames are joined, and longer ones are sent from where they lie.
KEPT_FOR = 0.25  # Seconds for which a comm keeps the memory of its last messages.
# Dask expects a write not to wait for the reader. The queue only refers to the frames.
SEND_QUEUE = "1GiB"


def options_for(address: str, arguments: dict[str, Any]) -> dict[str, Any]:
    configured = dask.config.get("distributed.comm.verbline", None) or {}
    options = {"send_queue": SEND_QUEUE} | {
        name.replace("-", "_"): value for name, value in configured.items()}
    if arguments.get("require_encryption"):
        if not options.get("key_file"):
            raise RuntimeError(
                f"encryption required by Dask configuration, refusing communication from/to "
                f"{PREFIX + address!r} (make a key with `verbline keygen`, and set "
                "distributed.comm.verbline.key-file)")
        options |= {"encrypt": True, "trust_network": False}
    return options


def pieces(frames: list[memoryview], longest: int) -> Iterator[bytes | memoryview]:
    short: list[memoryview] = []
    for frame in [*frames, None]:
        if frame is not None and len(frame) < SHORT:
            short.append(frame)
            continue
        for whole in (memoryview(b"".join(short)), frame or b""):
            yield from (whole[at:at + longest] for at in range(0, len(whole), longest))
        short = []


class Buffers:
    """Zeroing new pages takes longer than the copy. So a long message gets the memory of one of the
    last two, if nothing refers to that any more."""

    def __init__(self) -> None:
        self.recent: list[Any] = []
        self.expiry: asyncio.TimerHandle | None = None

    def take(self, size: int) -> memoryview:
        if size < SHORT or not find_spec("numpy"):
            return memoryview(bytearray(size))
        import numpy  # Its memory is not zeroed a second time, and has huge pages.

        # An object that only the list has shows what the count is then.
        self.recent.append(object())
        *counts, unused = map(sys.getrefcount, self.recent)
        self.recent.pop()
        free = [index for index, count in enumerate(counts)
                if count == unused and size <= len(self.recent[index]) <= size + size // 8]
        array = self.recent.pop(free[0]) if free else numpy.empty(size, "u1")
        self.recent = [*self.recent[-1:], array]
        if self.expiry:
            self.expiry.cancel()
        self.expiry = asyncio.get_running_loop().call_later(KEPT_FOR, self.recent.clear)
        return memoryview(array)[:size]


class Comm(core.Comm):
    def __init__(self, connection: aio.Connection, deserialize: bool,
                 peer_address: str | None = None) -> None:
        super().__init__(deserialize=deserialize)
        info = connection.info()
        self.connection = connection
        self._longest = info.max_message
        self._buffers = Buffers()
        self._writing = asyncio.Lock()
        self._borrower: aio.Tracker | None = None
        self._local_addr = PREFIX + info.local.rpartition("://")[2]
        self._peer_addr = peer_address or PREFIX + info.remote.rpartition("://")[2]
        self._keyed = info.keyed

    async def _read_frames(self) -> memoryview:
        first = await self.connection.recv()
        if first is None:
            raise EOFError("the peer has closed it")
        size, filled = SIZE.unpack_from(first)[0], len(first) - SIZE.size
        frames = self._buffers.take(size)
        frames[:filled] = memoryview(first)[SIZE.size:]
        while filled < size:
            got = await self.connection.recv_into(frames[filled:])
            if got is None:
                raise EOFError("the peer has closed it in the middle of a message")
            filled += got
        return frames

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._read_frames()
        except (OSError, EOFError, ValueError, struct.error) as error:
            self.abort()
            raise core.CommClosedError(f"in {self}: {error}") from error
        except BaseException:
            self.abort()  # Part of a message may be gone.
            raise
        try:
            return await from_frames(unpack_frames(frames), deserialize=self.deserialize,
                                     deserializers=deserializers, allow_offload=self.allow_offload)
        except EOFError as error:
            self.abort()
            raise core.CommClosedError("aborted stream on truncated data") from error

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        if self.connection.closed:
            raise core.CommClosedError(f"in {self}: it is closed")
        context = {"sender": self.local_info, "recipient": self.remote_info,
                   **self.handshake_options}
        frames = await to_frames(msg, allow_offload=self.allow_offload, serializers=serializers,
                                 on_error=on_error, context=context,
                                 frame_split_size=tcp.TCP.max_shard_size)
        views = [ensure_memoryview(frame) for frame in (pack_frames_prelude(frames), *frames)]
        size = sum(map(len, views))
        try:
            async with self._writing:
                for piece in pieces([memoryview(SIZE.pack(size)), *views], self._longest):
                    tracker = await self.connection.send(piece, copy=len(piece) < SHORT)
                    self._borrower = tracker or self._borrower
        except OSError as error:
            self.abort()
            raise core.CommClosedError(f"in {self}: {error}") from error
        except BaseException:
            self.abort()
            raise
        return SIZE.size + size

    async def close(self) -> None:
        """It returns once the frames are free. Short ones are delivered after that, as on TCP."""
        async with self._writing:
            self.connection._finalize()
        if self._borrower:
            with suppress(OSError):
                await self._borrower.wait()

    def abort(self) -> None:
        if not self.connection.closed:
            self.connection.abort()

    def closed(self) -> bool:
        return self.connection._conn.at_end

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, Any]:
        return {"path": self.connection.path, "keyed": self._keyed}


class Connector(core.Connector):
    async def connect(self, address: str, deserialize: bool = True, **arguments: Any) -> Comm:
        options = options_for(address, arguments)
        try:
            connection = await aio.connect(parse_host_port(address), **options)
        except OSError as error:
            is_final = error.errno in (errno.ENOKEY, errno.EKEYREJECTED, errno.EINVAL, errno.ENOENT)
            kind = core.FatalCommClosedError if is_final else core.CommClosedError
            raise kind(f"connecting to {PREFIX}{address}: {error}") from error
        return Comm(connection, deserialize, PREFIX + address)


class Listener(core.Listener):
    prefix = PREFIX

    def __init__(self, address: str, comm_handler: Callable[[Comm], Awaitable[None] | None],
                 deserialize: bool = True, allow_offload: bool = True,
                 default_host: str | None = None, default_port: int = 0, **arguments: Any) -> None:
        backlog = int(dask.config.get("distributed.comm.socket-backlog"))
        self.options = {"backlog": backlog} | options_for(address, arguments)
        self.ip, self.port = parse_host_port(address, default_port)
        self.comm_handler, self.default_host = comm_handler, default_host
        self.deserialize, self.allow_offload = deserialize, allow_offload
        self._listener: aio.Listener | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def _spawn(self, coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def start(self) -> None:
        self._listener = aio.listen((self.ip or "*", self.port), **self.options)
        self._spawn(self._serve(self._listener))

    async def _serve(self, listener: aio.Listener) -> None:
        async for connection in listener:
            self._spawn(self._handle(connection))

    async def _handle(self, connection: aio.Connection) -> None:
        comm = Comm(connection, self.deserialize)
        comm.allow_offload = self.allow_offload
        try:
            await self.on_connection(comm)
        except core.CommClosedError:
            logger.info("Connection from %s closed before handshake completed", comm.peer_address)
            return
        if (handling := self.comm_handler(comm)) is not None:
            await handling

    def stop(self) -> None:
        if self._listener:
            self._listener._finalize()

    def get_host_port(self) -> tuple[str, int]:
        if not self._listener:
            raise ValueError("the listener has not been started")
        host = parse_host_port(self._listener.address)[0] if self.ip else "0.0.0.0"
        return host, self._listener.port

    @property
    def listen_address(self) -> str:
        return PREFIX + str(unparse_host_port(*self.get_host_port()))

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        host = ensure_concrete_host(host, default_host=self.default_host)
        return PREFIX + str(unparse_host_port(host, port))


class Backend(tcp.BaseTCPBackend):
    """Its addresses are those of tcp://."""

    def get_connector(self) -> Connector:
        return Connector()

    def get_listener(self, loc: str, handle_comm: Any, deserialize: bool,
                     **arguments: Any) -> Listener:
        return Listener(loc, handle_comm, deserialize, **arguments)
