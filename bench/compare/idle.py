"""idle.py COUNT makes so many connections between two processes, uses each a little, and prints as
JSON what they cost once they are idle."""

import json
import os
import re
import resource
import select
import socket
import sys
from contextlib import suppress
from pathlib import Path

ROUND_TRIPS = 100  # These go once round a lane's first pages.


def status(pid: int, *names: str) -> int:
    text = Path(f"/proc/{pid}/status").read_text()
    return sum(int(re.findall(rf"^{name}:\s*(\d+)", text, re.MULTILINE)[0]) for name in names)


def echo(listener: socket.socket) -> None:
    epoll, peers = select.epoll(), {}
    epoll.register(listener, select.EPOLLIN)
    while True:
        for fd, _ in epoll.poll():
            if fd == listener.fileno():
                peer = listener.accept()[0]
                peers[peer.fileno()] = peer
                epoll.register(peer, select.EPOLLIN)
            elif data := peers[fd].recv(4096):
                peers[fd].sendall(data)
            else:
                os._exit(0)


def free_descriptors() -> int:
    count = 0
    with suppress(OSError):
        while os.dup(0):
            count += 1
    return count


def main(count: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (count + 2000, count + 2000))
    listener = socket.create_server(("127.0.0.1", 0))
    pids = [os.getpid(), os.fork()]
    if not pids[1]:
        echo(listener)
    epoll, peers = select.epoll(), []
    for _ in range(count):
        peers.append(peer := socket.create_connection(listener.getsockname()))
        for _ in range(ROUND_TRIPS):
            peer.sendall(bytes(64))
            peer.recv(64, socket.MSG_WAITALL)
        epoll.register(peer, select.EPOLLIN)
    epoll.poll(2.5)
    before = sum(status(pid, "voluntary_ctxt_switches") for pid in pids)
    epoll.poll(2)
    wakeups = sum(status(pid, "voluntary_ctxt_switches") for pid in pids) - before
    # Both processes have the same shared pages.
    kib = (sum(status(pid, "RssAnon", "VmPTE") for pid in pids) +
           max(status(pid, "RssShmem") for pid in pids))
    promoted = Path("/proc/self/maps").read_text().count("memfd:verbline")
    print(json.dumps({"promoted": promoted, "bytes": kib * 1024, "wakeups": wakeups,
                      "descriptors": free_descriptors()}))


main(int(sys.argv[1]))
