"""Connections that carry messages over shared memory, RDMA or TCP, whichever is best.

    with verbline.connect("server:7471") as conn:
        conn.send(array)
        reply = conn.recv(timeout=5)

verbline.aio is the same for asyncio.
"""

from . import _core, aio
from ._blocking import Connection, Grant, Listener, Tracker, connect, listen
from ._info import Counters, Info
from ._memory import Region, empty, register
from ._options import keygen

__version__ = _core.VERSION
__all__ = ["Connection", "Counters", "Grant", "Info", "Listener", "Region", "Tracker", "aio",
           "connect", "empty", "keygen", "listen", "register"]
