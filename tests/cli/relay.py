"""Relays TCP to a port on loopback, and prints its own address: relay.py PORT [up|down]

Each direction is recorded in a file of its name. In the one that is named, a bit is flipped.
"""
import contextlib
import socket
import sys
import threading

FLIP_AT = 1_000_000


def copy(source: socket.socket, sink: socket.socket, direction: str) -> None:
    with open(direction, "ab", buffering=0) as record, contextlib.suppress(OSError):
        while data := bytearray(source.recv(65536)):
            at = FLIP_AT - record.tell()
            if direction in sys.argv[2:] and 0 <= at < len(data):
                data[at] ^= 1
            record.write(data)
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def main() -> None:
    door = socket.create_server(("127.0.0.1", 0))
    print(f"tcp://127.0.0.1:{door.getsockname()[1]}", flush=True)
    while True:
        client = door.accept()[0]
        try:
            server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        except OSError:
            client.close()
            continue
        threading.Thread(target=copy, args=(client, server, "up")).start()
        threading.Thread(target=copy, args=(server, client, "down")).start()


main()
