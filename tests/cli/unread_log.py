#!/usr/bin/env python3
"""Runs a server whose standard error is full: unread_log.py pipe|socket|terminal TEST COMMAND...

It must go on serving. In the test `stops` it must then obey SIGTERM. In `counts` the log is read
again, and must say how many lines it lacks.
"""
import contextlib
import fcntl
import os
import re
import select
import socket
import struct
import subprocess
import sys

PATIENCE = 30


def packet(kind: int, *fields: tuple[int, int]) -> bytes:
    body = b"".join(struct.pack("<HHQ", tag, 8, value) for tag, value in fields)
    return struct.pack("<I", len(body) << 8 | kind) + b"verbline" + body


def visit(port: int) -> None:
    """Connects over TCP and says goodbye, which puts the same number of lines in the log."""
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer:
        peer.sendall(packet(1, (1, 1), (3, 100), (4, 4096), (5, 4)))
        if not peer.recv(4096):
            sys.exit("the server hung up")
        peer.sendall(packet(5, (8, 1)) + packet(7))
        with contextlib.suppress(ConnectionResetError):  # a FIN would mean that it has died
            while peer.recv(4096):
                pass


def read_until(fd: int, pattern: bytes) -> re.Match[bytes]:
    text = b""
    while not (match := re.search(pattern, text)):
        if not select.select([fd], [], [], PATIENCE)[0] or not (more := os.read(fd, 1 << 20)):
            sys.exit(f"the log lacks {pattern!r}: {text[-300:]!r}")
        text += more
    return match


def main() -> None:
    kind, test, *command = sys.argv[1:]
    if kind == "socket":
        reader, log = (end.detach() for end in socket.socketpair())
    else:
        reader, log = os.pipe() if kind == "pipe" else os.openpty()
    flags = fcntl.fcntl(log, fcntl.F_GETFL)
    server = subprocess.Popen(command, stderr=log)
    port = int(read_until(reader, rb"(?m)^listening on \S*:(\d+)\s")[1])

    for _ in range(20000):
        if not select.select([], [log], [], 0.2)[1]:
            break
        visit(port)
    else:
        sys.exit("the log never filled")
    for _ in range(2000 if test == "counts" else 200):
        visit(port)
    if fcntl.fcntl(log, fcntl.F_GETFL) != flags:
        sys.exit("the flags of standard error have changed")

    if test == "stops":
        server.terminate()
        sys.exit(server.wait(PATIENCE))
    note = read_until(reader, rb"dropped (\d+) lines that standard error did not take")
    kept = note.string[:note.start()]
    if len(kept) > 512 << 10 or kept.count(b"\n") + int(note[1]) < 2 * 2000:
        sys.exit(f"it kept {len(kept)} bytes, and then: {note[0]!r}")
    visit(port)
    read_until(reader, rb"request from")


main()
