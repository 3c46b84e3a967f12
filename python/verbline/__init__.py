"""Connections that carry messages over shared memory, RDMA or TCP, whichever is best.

    with verbline.connect("server:7471") as conn:
        conn.send(array)
        reply = conn.recv(timeout=5)

verbline.aio is the same for asyncio, and verbline.call has requests and replies.
"""

from . import _core, aio, call
from ._blocking import Connection, Grant, Listener, Tracker, connect, listen
from ._info import Counters, Info
from ._memory import Region, empty, register
from ._options import Keyring, keygen

__version__ = _core.VERSION
__all__ = ["Connection", "Counters", "Grant", "Info", "Keyring", "Listener", "Region", "Tracker",
           "aio", "call", "connect", "empty", "keygen", "listen", "register"]
