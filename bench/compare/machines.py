"""Runs a server and its client, here or on two machines, each pinned to a core."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

LIMIT = 120  # seconds for one program
CANNOT_RUN_HERE = 125  # the status with which tools/lab and bench/resume.sh say so
CLIENT_CORE = "1" if os.cpu_count() != 1 else "0"  # one is enough if the server is elsewhere

# The server ends when its input does, which works through ssh too. `times` gives its CPU time.
SERVER = "{} </dev/null & p=$!; (read -r _; kill $p) <&0 2>/dev/null & wait $p; echo; times"
CLIENT = "timeout {} {} && echo && times"


class Failed(Exception):
    """A program did not give a figure."""


class Skipped(Exception):
    """This machine lacks what a part needs."""


@dataclass
class Output:
    text: str
    cpu_seconds: float


def cpu_seconds(text: str) -> float:
    """Reads the last line of `times`."""
    return sum(60 * int(m) + float(s) for m, s in re.findall(r"(\d+)m([\d.]+)s", text)[-2:])


@dataclass
class Machines:
    address: str = "127.0.0.1"  # the server's
    shell: tuple[str, ...] = ()  # runs a command line on the server's machine; empty if it is this
    port: int = 19000

    def next_port(self) -> int:
        """One that no recent run has left waiting."""
        self.port = 19000 + (self.port + 1) % 1000
        return self.port

    def on_server(self, script: str) -> list[str]:
        command = ["bash", "-c", script]
        if not self.shell:
            return command
        return [*self.shell, f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join(command)}"]

    def ask_server(self, script: str) -> str:
        return subprocess.run(self.on_server(script), stdout=subprocess.PIPE, text=True,
                              stdin=subprocess.DEVNULL, timeout=LIMIT, check=False).stdout

    def is_listening(self, port: int) -> bool:
        return f":{port} " in self.ask_server("ss -Hltn; rdma resource show cm_id 2>/dev/null")

    def run_alone(self, command: list[str]) -> Output:
        done = subprocess.run(["bash", "-c", CLIENT.format(LIMIT, shlex.join(command))], text=True,
                              stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        if done.returncode:
            raise Failed(f"{shlex.join(command)}: {done.stdout.strip()[-300:]}")
        return Output(done.stdout, cpu_seconds(done.stdout))

    def run(self, server: list[str], client: list[str], ready: str | int) -> Output:
        """`ready` is what the server prints once it listens, or its port."""
        script = SERVER.format(shlex.join(["taskset", "-c", "0", *server]))
        with tempfile.NamedTemporaryFile("a") as log:
            said = Path(log.name).read_text
            with subprocess.Popen(self.on_server(script), stdin=subprocess.PIPE, stdout=log,
                                  stderr=log) as process:
                deadline = time.monotonic() + LIMIT
                while not (ready in said() if isinstance(ready, str) else self.is_listening(ready)):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise Failed(f"{shlex.join(server)}: {said().strip()[-300:]}")
                    time.sleep(0.005)
                output = self.run_alone(["taskset", "-c", CLIENT_CORE, *client])
            return Output(output.text, output.cpu_seconds + cpu_seconds(said()))
