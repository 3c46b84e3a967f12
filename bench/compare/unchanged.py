"""The part for `verbline run`: other people's programs under it, and on plain loopback TCP.

Each server is started twice, under `run` and without it, and their clients take turns. Nothing is
pinned, and every setting is the default. A row fails unless its report shows the path that it is
meant to have. The memory of idle connections includes page tables.

TCP pays for waking another core with each message, which takes about 10 µs in a virtual machine,
so the ratios are smaller where that is cheaper. A connection that is too short to be promoted costs
its client 3 to 6 µs, in bookkeeping around a dozen system calls. Cheaper locks and link-time
optimisation do not change that, because the code runs cold after each call."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from machines import Failed
from parts import Bench
from text import number, spread, table

IDLE = 10000
NGINX = """daemon off; pid {port}.pid; error_log stderr; events {{ }}
http {{
    access_log off; keepalive_requests 1000000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; return 200 "hello\\n"; }}
}}
"""
AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups " if os.getuid() == 0 else ""
SERVERS = {
    "redis": "./redis-server --bind 127.0.0.1 --port {port} --unixsocket {port}.sock",
    "nginx": "./nginx -p . -e stderr -c {port}.conf",
    "sockperf": "sockperf server --tcp -i 127.0.0.1 -p {port}",
    "iperf3": "iperf3 -s -B 127.0.0.1 -p {port}",
    "postgres": AS_NOBODY + "postgresql/postgres -D {port} -h 127.0.0.1 -p {port} -k {folder}"}


@dataclass(frozen=True)
class Client:
    server: str
    command: str  # with {port}, {seconds} or {count}, and {way} for one of the next two
    figure: str  # a pattern
    unit: str
    tcp: str = ""
    unix: str = ""


def redis(options: str) -> Client:
    return Client("redis", f"redis-benchmark {{way}} -t get --csv -n {{count}} {options}",
                  r'"GET","([\d.]+)"', "/s", "-p {port}", "-s {port}.sock")


def wrk(options: str) -> Client:
    return Client("nginx", f"wrk -t 1 -c 50 -d {{seconds}} {options} http://127.0.0.1:{{port}}/",
                  r"Requests/sec: *([\d.]+)", "/s")


@dataclass(frozen=True)
class Line:
    label: str
    client: Client
    target: float
    promotes: bool = True
    client_under: bool = True
    copies: int = 1  # of the server and the client, which all run at once
    spinners: int = 0  # processes that only compute meanwhile


def lines() -> list[Line]:
    cores = len(os.sched_getaffinity(0))
    return [
        Line("Redis GET, 50 clients", redis("-c 50"), 3),
        Line("Redis GET, one client", redis("-c 1"), 4),
        Line("nginx and `wrk`, keep-alive", wrk(""), 2),
        # Without --mps, sockperf has room to record 600,000 round trips a second, and fails beyond.
        Line("`sockperf` ping-pong, 64 bytes", Client(
            "sockperf",
            "sockperf ping-pong --tcp -i 127.0.0.1 -p {port} -m 64 -t {seconds} --mps 5000000",
            r"Summary: Latency is ([\d.]+)", " µs"), 0.2),
        Line("`iperf3`, one stream", Client(
            "iperf3", "iperf3 -c 127.0.0.1 -p {port} -t {seconds} -f g",
            r"([\d.]+) Gbits/sec +receiver", " Gb/s"), 2),
        Line("`pgbench -S`, one client", Client(
            "postgres", "postgresql/pgbench {way} -p {port} -U bench -S -T {seconds} postgres",
            r"tps = ([\d.]+)", "/s", "-h 127.0.0.1", "-h {folder}"), 1.3),
        Line("nginx, a connection for each request", wrk("-H 'Connection: close'"), 0.97, False),
        Line("Redis, clients on plain TCP", redis("-c 50"), 0.97, False, False),
        Line(f"{2 * cores} Redis servers, 50 clients each", redis("-c 50"), 0.97, copies=2 * cores),
        Line(f"{2 * cores} Redis servers, one client each", redis("-c 1"), 0.97, copies=2 * cores),
        Line(f"Redis, one client, beside {4 * cores - 2} busy processes", redis("-c 1"), 0.97,
             spinners=4 * cores - 2)]


@dataclass
class Site:
    """A folder that every user can reach, with the programs and the library."""
    folder: Path
    seconds: float

    def words(self, command: str, under: bool, **values: object) -> list[str]:
        prefix = "./verbline run --report report -- " * under
        return shlex.split((prefix + command).format(folder=self.folder, **values))

    def start(self, words: list[str]) -> "subprocess.Popen[str]":
        return subprocess.Popen(words, cwd=self.folder, text=True, stdout=subprocess.PIPE,
                                stderr=subprocess.STDOUT)

    def call(self, command: str) -> None:
        subprocess.run(command.split(), cwd=self.folder, check=True, capture_output=True)

    @contextmanager
    def running(self, words: list[str]) -> Iterator[None]:
        with subprocess.Popen(words, cwd=self.folder, stdout=subprocess.DEVNULL,
                              stderr=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.terminate()

    @contextmanager
    def server(self, name: str, under: bool) -> Iterator[int]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (self.folder / f"{port}.conf").write_text(NGINX.format(port=port))
        if name == "postgres":
            self.call(f"{AS_NOBODY}postgresql/initdb -N -A trust -U bench --no-locale {port}")
        with self.running(self.words(SERVERS[name], under, port=port)):
            for _ in range(500):
                if subprocess.check_output(["ss", "-Hltn", f"sport = {port}"]):
                    break
                time.sleep(0.02)
            if name == "postgres":
                time.sleep(0.5)
                self.call(f"postgresql/pgbench -h 127.0.0.1 -p {port} -U bench -i postgres")
            yield port

    def share_that_left_tcp(self) -> float:
        report = self.folder / "report"
        entries = [json.loads(text) for text in report.read_text().splitlines()]
        os.truncate(report, 0)
        fast, tcp = (sum(entry[key] for entry in entries) for key in ("bytes_fast", "bytes_tcp"))
        return float(fast / (fast + tcp or 1))

    def contestant(self, client: Client, way: str, under: bool,
                   ports: list[int]) -> Callable[[], float]:
        count = 20000

        def run() -> float:
            nonlocal count
            command = client.command.replace("{way}", way)
            began = time.monotonic()
            processes = [self.start(self.words(command, under, port=port, count=count,
                                               seconds=round(self.seconds))) for port in ports]
            texts = [process.communicate()[0] for process in processes]
            took = time.monotonic() - began
            found = [re.search(client.figure, text) for text in texts]
            if not all(found) or any(process.returncode for process in processes):
                raise Failed(f"no figure from {command}: {texts[0][-300:]}")
            # Clients that end at different times would each be faster for a while.
            rate = count * len(ports) / took if len(ports) > 1 else float(
                median(float(match[1]) for match in found if match))
            count = int(count * self.seconds / took) + 1000
            return rate
        if "{count}" in client.command:
            run()
        return run


def measure(site: Site, line: Line, rounds: int) -> tuple[list[list[float]], float]:
    """Returns the figures under run, on TCP and perhaps on Unix sockets, and the share of bytes."""
    client = line.client
    with ExitStack() as stack:
        ours, plain = ([stack.enter_context(site.server(client.server, under))
                        for _ in range(line.copies)] for under in (True, False))
        for _ in range(line.spinners):
            stack.enter_context(site.running(["sh", "-c", "while :; do :; done"]))
        contestants = [site.contestant(client, client.tcp, line.client_under, ours),
                       site.contestant(client, client.tcp, False, plain)]
        if client.unix and line.target > 1:
            contestants.append(site.contestant(client, client.unix, False, plain))
        figures: list[list[float]] = [[] for _ in contestants]
        for turn in range(rounds):
            for run, results in list(zip(contestants, figures))[::-1 if turn % 2 else 1]:
                results.append(run())
    return figures, site.share_that_left_tcp()


def row(bench: Bench, site: Site, line: Line) -> list[str]:
    figures, share = measure(site, line, bench.rounds)
    if bool(share) != line.promotes:
        raise Failed(f"{line.label}: {share:.0%} of the bytes left TCP")
    ratios = [ours / plain for ours, plain in zip(*figures[:2])]
    is_time = line.client.unit == " µs"
    met = median(ratios) <= line.target if is_time else median(ratios) >= line.target
    bench.missed += [] if met else [line.label]
    cells = [number(median(results)) + line.client.unit for results in figures] + [""]
    cells = [line.label, *cells[:3], f"{share:.0%}", spread(ratios),
             f"{'≤' if is_time else '≥'} {line.target:g}{'' if met else ', missed'}"]
    print(*cells, sep=" | ", file=sys.stderr)
    return cells


def idle(bench: Bench, site: Site) -> str:
    def figures(under: bool) -> dict[str, float]:
        command = f"{sys.executable} {Path(__file__).resolve().with_name('idle.py')} {IDLE}"
        return dict(json.loads(site.start(site.words(command, under)).communicate()[0]))

    plain, ours = figures(False), figures(True)
    kib = (ours["bytes"] - plain["bytes"]) / IDLE / 1024
    lost = int(plain["descriptors"] - ours["descriptors"])
    missed = ours["promoted"] < IDLE or kib > 64 or lost or ours["wakeups"] > plain["wakeups"]
    bench.missed += ["idle connections"] if missed else []
    return table(
        ["idle connections", "promoted", "KiB more for each, both ends", "wake-ups in 2 s",
         "the same on TCP", "descriptors lost", "target"],
        [[f"{IDLE:,}", f"{ours['promoted']:,.0f}", f"{kib:.0f}", f"{ours['wakeups']:.0f}",
          f"{plain['wakeups']:.0f}", str(lost),
          "all promoted, ≤ 64 KiB, no other cost" + (", missed" if missed else "")]])


def unchanged(bench: Bench) -> str:
    fetched = subprocess.check_output(["tests/preload/fetch-programs"], text=True).strip()
    with tempfile.TemporaryDirectory() as name:
        site = Site(Path(name), max(bench.seconds, 1))
        shutil.copytree(Path(fetched, "programs"), name, symlinks=True, dirs_exist_ok=True)
        for file in ("verbline", "libverbline-run.so"):
            shutil.copy(bench.programs.build / file, name)
        (site.folder / "report").touch()
        (site.folder / "report").chmod(0o666)
        site.folder.chmod(0o1777)
        rows = [row(bench, site, line) for line in lines() if re.search(bench.only, line.label)]
        text = table(["program", "under `run`", "TCP", "Unix socket", "bytes off TCP",
                      "ratio to TCP", "target"], rows)
        return f"{text}\n\n{idle(bench, site)}" if re.search(bench.only, "idle") else text
