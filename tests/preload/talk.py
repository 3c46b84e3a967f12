"""talk.py serve PORT echoes until SIGINT.

talk.py HOST PORT ROUNDS... makes a connection for each number of round trips, or time such as 2s.
"""
import os
import signal
import socket
import sys
import time


def serve(port):
    signal.signal(signal.SIGINT, lambda *_: sys.exit())
    listener = socket.create_server(("", port))
    while True:
        with listener.accept()[0] as peer:
            try:
                while data := peer.recv(65536):
                    peer.sendall(data)
            except ConnectionError:
                pass


def talk(address, length):
    timed = length.endswith("s")
    end = time.monotonic() + int(length[:-1]) if timed else 0
    rounds = 0 if timed else int(length)
    with socket.create_connection(address) as peer:
        while (rounds := rounds - 1) >= 0 or time.monotonic() < end:
            data = os.urandom(1000)
            peer.sendall(data)
            got = b""
            while len(got) < len(data):
                got += peer.recv(len(data)) or sys.exit("a clean end, too early")
            assert got == data


if sys.argv[1] == "serve":
    serve(int(sys.argv[2]))
for word in sys.argv[3:]:
    talk((sys.argv[1], int(sys.argv[2])), word)
