"""What a connection says of itself."""

from typing import NamedTuple


class Info(NamedTuple):
    """A connection's state, with the names of the C API's vbl_conn_info."""

    path: str
    local: str
    remote: str
    device: str
    peer_node: str
    why_not_shm: str
    why_not_rdma: str
    error: str
    epoch: int
    max_message: int
    queued: int
    rail_count: int
    resuming: bool
    keyed: bool
    encrypted: bool


class Counters(NamedTuple):
    """What a connection has done so far, with the names of the C API's vbl_counters."""

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    transfers: int
    direct_bytes: int
    lent_bytes: int
