#!/usr/bin/env python3
"""Relays one connection at a time to a loopback port, and cuts each after so many bytes.

relay.py PORT BYTES
"""
import select
import socket
import sys

with socket.create_server(("127.0.0.1", 0)) as listener:
    print("listening on 127.0.0.1:%d" % listener.getsockname()[1], file=sys.stderr, flush=True)
    while True:
        with listener.accept()[0] as client, socket.create_connection(
                ("127.0.0.1", int(sys.argv[1]))) as server:
            left = int(sys.argv[2])
            try:
                while left > 0:
                    source = select.select([client, server], [], [])[0][0]
                    if not (data := source.recv(65536)):
                        break
                    (server if source is client else client).sendall(data)
                    left -= len(data)
            except ConnectionError:
                pass
            if left <= 0:
                print("cut", file=sys.stderr, flush=True)
