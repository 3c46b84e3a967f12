"""Parties for operating.sh.

sink: takes connections, and reads from each unless it begins with "stall".
streams PORT COUNT: writes to that many for ever, and prints the port of the one that stalls.
systemd COMMAND...: runs it with a listening socket, whose address takes the place of ADDRESS. It
prints that address, and then each notification.
"""

import os
import socket
import subprocess
import sys
import threading
import time


def read_all(peer):
    if peer.recv(5, socket.MSG_WAITALL) == b"stall":
        time.sleep(3600)
    while peer.recv(1 << 16):
        pass


def sink():
    listener = socket.create_server(("127.0.0.1", 0))
    print("listening on tcp+raw://127.0.0.1:%d" % listener.getsockname()[1], file=sys.stderr)
    while True:
        threading.Thread(target=read_all, args=[listener.accept()[0]]).start()


def write_all(peer, word, pause):
    while True:
        peer.sendall(word * 4000)
        time.sleep(pause)


def streams(port, count):
    for i in range(int(count)):
        peer = socket.create_connection(("127.0.0.1", int(port)))
        stalls = i == int(count) // 2
        way = (b"stall", 0) if stalls else (b"flows", 0.02)
        threading.Thread(target=write_all, args=[peer, *way]).start()
        if stalls:
            print(peer.getsockname()[1], flush=True)


def systemd(*command):
    listener = socket.create_server(("127.0.0.1", 0))
    address = "127.0.0.1:%d" % listener.getsockname()[1]
    notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    notices.bind("notices")
    os.chmod("notices", 0o777)
    os.dup2(listener.fileno(), 3)
    print(address, flush=True)
    environment = dict(os.environ, LISTEN_FDS="1", NOTIFY_SOCKET=os.path.abspath("notices"))
    server = subprocess.Popen(["sh", "-c", 'LISTEN_PID=$$ exec "$@"', "-",
                               *(word.replace("ADDRESS", address) for word in command)],
                              env=environment, pass_fds=[3])
    print("pid", server.pid, flush=True)
    while True:
        print(notices.recv(100).decode(), flush=True)


globals()[sys.argv[1]](*sys.argv[2:])
