#!/usr/bin/env python3
"""Plays version 1 of the wire against the library: replay.py BUILD_DIR [--record FOLDER]

v1/ has what each end of talker.c sent in release 0.1.0, and a key file. It never changes: a new
version of the protocol gets a folder of its own. This file shares no code with the library; its
numbers are those of docs/internals/protocol.md, src/proto/control.h and src/proto/wire.h.

The recording has the hello, seven messages from 0 to 70,000 bytes, a half-close and a close. The
key is public, and protects nothing. Each end is played over TCP, and the dialler also through
shared memory, on a second path, and in TLS under that key. The tests check what the library
delivers, and that its stream is the recorded one.
"""
import fcntl
import hmac
import mmap
import os
import select
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

V1 = Path(__file__).parent / "v1"
TALKER = Path(sys.argv[1]) / "tests/compat/talker"
PATIENCE = 60
DATA, HELLO, WELCOME, JOIN, JOINED, USE, NOTE, BYE = range(8)
LOOP, ID, EPOCH, OFFSET, SECRET, NONCE, PROOF = 6, 7, 8, 9, 32, 42, 43
# The oldest version, longest message, node, peer node, data, epoch, offset and reason.
STEADY_TAGS = (2, 3, 33, 34, 35, 8, 9, 10)
HEARD = "0 right\n1 right\n64 right\n255 right\n5000 right\n70000 right\n3 right\nend\nclosed 0\n"
children = []


class Packets:
    """What one end has sent so far."""

    def __init__(self, data=b""):
        self.rest, self.stream, self.all, self.controls = b"", b"", [], {}
        self.feed(data)

    def feed(self, data):
        self.rest += data
        while len(self.rest) >= 12:
            word, ack = struct.unpack_from("<II", self.rest)
            kind, end = word & 255, 12 + (word >> 8)
            if len(self.rest) < end:
                return
            whole, self.rest = self.rest[:end], self.rest[end:]
            if kind == DATA:
                self.stream += whole[12:]
            else:
                assert whole[4:12] == b"verbline", whole[:12]
                self.controls[kind] = fields_of(whole[12:])
                ack = int.from_bytes(self.controls[kind].get(OFFSET, b""), "little")
            self.all.append((kind, ack, whole))


def fields_of(body):
    fields = {}
    while body:
        tag, size = struct.unpack_from("<HH", body)
        fields[tag], body = body[4:4 + size], body[4 + size:]
    return fields


def control(kind, fields):
    body = b"".join(struct.pack("<HH", tag, len(value)) + value for tag, value in fields.items())
    return struct.pack("<I", len(body) << 8 | kind) + b"verbline" + body


def recorded(end):
    return Packets((V1 / f"{end}.bin").read_bytes())


def start(*command, stderr=None):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("VERBLINE_")}
    children.append(subprocess.Popen(list(map(str, command)), env=environment, bufsize=0,
                                     stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr))
    return children[-1]


def listen(address, *key_file):
    talker = start(TALKER, "listen", address, *key_file)
    return talker, int(talker.stdout.readline())


class Pipe:
    """A path that is two descriptors, or one socket."""

    def __init__(self, reader, writer=None):
        self.reader, self.writer, self.live = reader, writer or reader, Packets()

    def send(self, data):
        while data:
            data = data[os.write(self.writer.fileno(), data):]

    def receive(self):
        if not select.select([self.reader], [], [], 0.1)[0]:
            return b""
        data = os.read(self.reader.fileno(), 1 << 20)
        assert data, "the library hung up"
        return data

    def until(self, what, holds):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            assert time.monotonic() < deadline, f"no {what} came"
            self.live.feed(self.receive())

    def hear(self, kind):
        self.until(f"packet of type {kind}", lambda: kind in self.live.controls)
        return self.live.controls[kind]


class Rings(Pipe):
    """The dialler's end of shared memory. Its first record ends the lap, and the rest fit one."""

    RELEASED, READER_SLEEPS, WRITER_SLEEPS, RECORDS = 0, 128, 256, 4096
    LAP, RECORD_MAX = 2 << 20, 64 << 10
    SIZE = RECORDS + LAP + RECORD_MAX

    def __init__(self, name):
        super().__init__(socket.socket(socket.AF_UNIX))
        memory = os.memfd_create("rings", os.MFD_ALLOW_SEALING)
        os.ftruncate(memory, 2 * self.SIZE)
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.bytes = mmap.mmap(memory, 0)
        self.words = memoryview(self.bytes).cast("Q")
        self.written = self.read = 0
        self.reader.connect(f"\0verbline/{name}")
        socket.send_fds(self.reader, [b"\1"], [memory])

    def wake(self):
        for word in self.READER_SLEEPS // 8, (self.SIZE + self.WRITER_SLEEPS) // 8:
            if self.words[word]:
                self.words[word] = 0
                self.reader.send(b"\0")

    def after(self, position, word):
        skipped, size = divmod(word, 1 << 16)
        return position + ((8 + size + 63) // 64 + skipped) * 64

    def send(self, data):
        for piece in (data[i:i + 30000] for i in range(0, len(data), 30000)):
            self.until("room", lambda: self.words[self.RELEASED // 8] + self.LAP > self.written)
            at = self.RECORDS + self.written % self.LAP
            word = len(piece)
            if not self.written:
                word |= (self.LAP - self.after(0, word)) // 64 << 16
            self.bytes[at + 8:at + 8 + len(piece)] = piece
            time.sleep(0.001)  # Python has no fence
            self.words[at // 8] = (self.written // 64 | 1 << 31) << 32 | word
            self.written = self.after(self.written, word)

    def receive(self):
        at = self.SIZE + self.RECORDS + self.read % self.LAP
        tag, word = divmod(self.words[at // 8], 1 << 32)
        time.sleep(0.001)
        if tag != self.read // 64 | 1 << 31:
            try:
                self.wake()
            except OSError:  # it has ended, and its last record is there by now
                pass
            return b""
        size = word % (1 << 16)
        assert 0 < size <= self.RECORD_MAX - 8, f"a record of {size} bytes"
        data = self.bytes[at + 8:at + 8 + size]
        self.read = self.words[(self.SIZE + self.RELEASED) // 8] = self.after(self.read, word)
        return data


def play(path, packets, after):
    """Sends each packet once the library has sent what that one answers or acknowledges."""
    for kind, ack, whole in packets:
        if kind in after:
            path.hear(after[kind])
        path.until(f"offset {ack}", lambda: len(path.live.stream) >= ack)
        try:
            path.send(whole)
        except (BrokenPipeError, ConnectionResetError):
            assert kind == BYE, "the library hung up"


def check(talker, path, end, greeting):
    """The library got the recorded messages, and sent what the recorded peer needs."""
    wanted = recorded(end)
    path.until("whole stream", lambda: len(path.live.stream) >= len(wanted.stream))
    if end == "dialler":  # it need not answer the listener's
        wanted.controls.pop(BYE, None)
    else:
        path.hear(BYE)
    said = talker.communicate(timeout=PATIENCE)[0].decode()
    assert said == f"{greeting}, up to 90000\n{HEARD}", said
    assert path.live.stream == wanted.stream, "its stream differs from the recorded one"
    for kind, fields in wanted.controls.items():
        for tag in STEADY_TAGS:
            assert path.live.controls[kind].get(tag) == fields.get(tag), f"type {kind}, tag {tag}"


def as_dialler(talker, path):
    play(path, recorded("dialler").all, {USE: WELCOME, BYE: BYE})
    check(talker, path, "listener", "dialler says hello")


def dial(port):
    return Pipe(socket.create_connection(("127.0.0.1", port)))


def listener_takes_the_recording():
    talker, port = listen("127.0.0.1:0")
    as_dialler(talker, dial(port))


def dialler_takes_the_recording():
    door = socket.create_server(("127.0.0.1", 0))
    door.settimeout(PATIENCE)
    talker = start(TALKER, "dial", f"127.0.0.1:{door.getsockname()[1]}")
    path = Pipe(door.accept()[0])
    play(path, recorded("listener").all, {WELCOME: HELLO, USE: USE})
    check(talker, path, "dialler", "listener says welcome")


def listener_takes_it_in_shared_memory():
    name = f"verbline-replay-{os.getpid()}"
    as_dialler(listen(f"shm://{name}")[0], Rings(name))


def listener_takes_it_under_the_key_file():
    talker, port = listen("tcp://127.0.0.1:0", V1 / "key")
    tls = start("openssl", "s_client", "-quiet", "-nocommands", "-tls1_3", "-groups", "X25519",
                "-ciphersuites", "TLS_AES_128_GCM_SHA256", "-alpn", "verbline-e",
                "-psk_identity", "verbline", "-psk", (V1 / "key").read_text().strip(),
                "-connect", f"127.0.0.1:{port}", stderr=subprocess.DEVNULL)
    as_dialler(talker, Pipe(tls.stdout, tls.stdin))


def listener_takes_it_on_a_second_path():
    talker, port = listen("tcp://127.0.0.1:0")
    (_, _, hello), _, *rest = recorded("dialler").all
    first, second, ours = dial(port), dial(port), bytes(range(16))
    first.send(hello)
    welcome = second.live.controls[WELCOME] = first.hear(WELCOME)

    def proof(kind, theirs):
        return hmac.digest(welcome[SECRET], bytes([kind]) + ours + theirs + bytes(32), "sha256")

    second.send(control(JOIN, {LOOP: welcome[LOOP], ID: welcome[ID], NONCE: ours,
                               PROOF: proof(JOIN, bytes(16))}))
    joined = second.hear(JOINED)
    assert joined[PROOF] == proof(JOINED, joined[NONCE]), "the listener's proof differs"
    # With a packet and a field from some later version, which are to be skipped.
    second.send(control(USE, {EPOCH: struct.pack("<Q", 1), PROOF: proof(USE, joined[NONCE]),
                              999: b"later"}) + control(99, {1: b"later"}))
    play(second, rest, {BYE: BYE})
    check(talker, second, "listener", "dialler says hello")


def record(folder):
    _, port = listen("tcp://127.0.0.1:0")
    door = socket.create_server(("127.0.0.1", 0))
    start(TALKER, "dial", f"127.0.0.1:{door.getsockname()[1]}")
    ends = [door.accept()[0], socket.create_connection(("127.0.0.1", port))]
    sent, talking = {end: b"" for end in ends}, list(ends)
    while talking:
        end = select.select(talking, [], [])[0][0]
        other, data = ends[end is ends[0]], end.recv(1 << 20)
        sent[end] += data
        other.sendall(data)
        if not data:
            talking.remove(end)
            other.shutdown(socket.SHUT_WR)
    for name, end in zip(("dialler", "listener"), ends):
        (folder / f"{name}.bin").write_bytes(sent[end])


def run(test):
    try:
        test()
        print("ok", test.__name__)
        return True
    except (AssertionError, KeyError, OSError, ValueError, subprocess.TimeoutExpired) as error:
        print(f"FAIL {test.__name__}: {error!r}")
        return False
    finally:
        for child in children:
            child.kill()
            child.wait()


if sys.argv[2:3] == ["--record"]:
    record(Path(sys.argv[3]))
else:
    sys.exit(not all([run(test) for test in (
        listener_takes_the_recording, dialler_takes_the_recording,
        listener_takes_it_in_shared_memory, listener_takes_it_under_the_key_file,
        listener_takes_it_on_a_second_path)]))
