#!/usr/bin/env python3
"""A 9P server whose names try to lead `9p get` out of its target. Serves one client.

hostile.py OUTSIDE_DIRECTORY
"""
import socket
import struct
import sys

outside = sys.argv[1].encode()
DIRECTORY, FILE, LINK = 0o40755, 0o104777, 0o120777
NAMES = [b"../escaped", outside + b"/escaped", b"a/../../escaped", b"", b"good", b"\033[2Jodd",
         b"twice", b"twice", b"over", b"over", b"planted", b"planted-file"]
# What each walk to a name finds, in turn.
kinds = {b"twice": [LINK, DIRECTORY], b"over": [LINK, FILE], b"planted": [DIRECTORY]}
fids = {}


def text(value):
    return struct.pack("<H", len(value)) + value


def qid(mode):
    return struct.pack("<BIQ", {DIRECTORY: 0x80, LINK: 2, FILE: 0}[mode], 0, 1)


def answer(kind, body):
    if kind == 100:
        return struct.pack("<I", 8192) + text(b"9P2000.L")
    fid, = struct.unpack_from("<I", body)
    if kind == 104:
        fids[fid] = (DIRECTORY, None)
        return qid(DIRECTORY)
    mode, name = fids[fid]
    if kind == 110:
        new, count = struct.unpack_from("<IH", body, 4)
        if count:
            name = body[12:]
            mode = (kinds.get(name) or [FILE]).pop(0)
        fids[new] = (mode, name)
        return struct.pack("<H", count) + qid(mode) * count
    if kind == 24:
        return struct.pack("<Q", 0x7FF) + qid(mode) + struct.pack("<I", mode) + bytes(128)
    if kind == 12:
        return qid(mode) + bytes(4)
    if kind == 22:
        return text(outside + (b"/victim" if name == b"over" else b""))
    if kind in (40, 116):
        names = NAMES if name is None else [b"escaped"]
        data = b"".join(qid(FILE) + struct.pack("<QB", 1, 0) + text(each) for each in names)
        data = b"" if body[4:12] != bytes(8) else data if kind == 40 else b"payload"
        return struct.pack("<I", len(data)) + data
    return b""


with socket.create_server(("127.0.0.1", 0)) as listener:
    print("listening on tcp://127.0.0.1:%d" % listener.getsockname()[1], file=sys.stderr,
          flush=True)
    stream = listener.accept()[0].makefile("rwb")
    while head := stream.read(7):
        size, request, tag = struct.unpack("<IBH", head)
        reply = answer(request, stream.read(size - 7))
        stream.write(struct.pack("<IBH", 7 + len(reply), request + 1, tag) + reply)
        stream.flush()
