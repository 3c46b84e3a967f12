import os
import random
import signal
import socket
import struct
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def in_thread(function, *arguments, **keywords):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function, *arguments, **keywords)
    finally:
        pool.shutdown(wait=False)


def eventually(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.002)


def is_held(array):
    """Whether anything has a view of a bytearray."""
    try:
        array.append(0)
    except BufferError:
        return True
    array.pop()
    return False


@contextmanager
def program(source, *arguments):
    """Another Python, which has imported the usual modules."""
    source = "import asyncio, gc, os, sys, threading, time, verbline\n" + textwrap.dedent(source)
    # From 3.12 on, Python warns of any fork with threads.
    python = [sys.executable, "-W", "ignore:This process"]
    with subprocess.Popen([*python, "-c", source, *map(str, arguments)], text=True,
                          stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def ends_quietly(process):
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    return output


@contextmanager
def ctrl_c(after):
    timer = threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, before)


class Proxy:
    """Forwards TCP to a port of this host. It resets a connection after `budget` bytes, and holds
    back what goes to the port while `allowance` is used up."""

    def __init__(self, port, budget=float("inf")):
        self.port, self.budget, self.allowance, self.resets = port, budget, float("inf"), 0
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.address = "127.0.0.1:%d" % self.socket.getsockname()[1]
        self.is_open = True
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with suppress(OSError), self.socket:
            while True:
                near = self.socket.accept()[0]
                threading.Thread(target=self.join, args=[near], daemon=True).start()

    def join(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = in_thread(self.copy, far, near, False)
            self.copy(near, far, True)
            back.result()

    def copy(self, source, sink, is_limited):
        moved = 0
        with suppress(OSError):
            while moved < self.budget and (data := source.recv(65536)):
                while is_limited and self.allowance < len(data) and self.is_open:
                    time.sleep(0.002)
                self.allowance -= len(data) * is_limited
                sink.sendall(data)
                moved += len(data)
            if moved < self.budget:
                return sink.shutdown(socket.SHUT_WR)
            self.resets += 1
        for end in (source, sink):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)
            end.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.is_open = False
        self.socket.shutdown(socket.SHUT_RD)
