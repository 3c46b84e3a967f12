"""Requests and replies, for a daemon and its clients.

    with verbline.call.Server("*:7471", lambda request: request.data.upper()) as server:
        server.run()

    with verbline.call.Client("server:7471") as client:
        reply = client.call(b"hello", timeout=5)

This is the layer of verbline/call.h, and talks to C programs that use that. Requests and replies
are copied to and from bytes.
"""

from ._client import Client
from ._server import Request, Server

__all__ = ["Client", "Request", "Server"]
