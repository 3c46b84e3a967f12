"""How to run each program on a case, in each way that might be its best.

Every receiver gets every byte, and rates count what arrived. That rules out UCX's one-sided tests.
verbline's receivers copy each message to a buffer of their own, or from BORROW_FROM on receive into
it. Without VBL_MORE a message leaves at once, unless the path is backed up."""

import json
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from machines import Failed, Machines, Output

BORROW_FROM = 16384  # as the peers do, verbline leaves a long message in the caller's buffer
WARM_UP = 0.2  # seconds of it in `verbline bench`, at most


@dataclass(frozen=True)
class Case:
    path: str  # shm, tcp or rdma
    measure: str  # latency, stream, read or write
    size: int = 64
    batch: bool = False
    sleep: bool = False
    encrypt: bool = False
    lend: bool = False
    ranges: int = 0  # in a batch of reads or writes, each of `size`


@dataclass
class Sample:
    rate: float  # messages or ranges a second; in a ping-pong each way counts as one
    moved: float = 0  # messages in the whole process, with its warm-up
    cpu_seconds: float = 0
    p50: float | None = None
    p99: float | None = None


@dataclass(frozen=True)
class Length:
    """Of a run. Some programs take a time, and the others a count."""
    seconds: float
    count: int
    percentile: int = 50  # for a program that gives one at a time


@dataclass(frozen=True)
class Entrant:
    program: str
    setting: str
    case: Case
    run: Callable[[Length], Sample]


def find(pattern: str, output: Output) -> list[float]:
    found = re.search(pattern, output.text, re.MULTILINE)
    if not found:
        raise Failed(f"no figure in: {output.text.strip()[-300:]}")
    return [float(group) for group in found.groups()]


@dataclass
class Programs:
    machines: Machines
    build: Path
    prefix: Path | None  # of conda-forge's UCX and libfabric; Debian's are used without it
    interface: str = "lo"
    device: str = ""  # the RDMA device

    @property
    def is_emulated(self) -> bool:
        return self.device.startswith(("rxe", "siw"))

    def ucx_program(self, name: str) -> str:
        return str(self.prefix / "bin" / name) if self.prefix else name

    def with_libfabric(self, *command: str) -> list[str]:
        """conda-forge has no programs for it, so Debian's run on its library."""
        return ["env", *([f"LD_LIBRARY_PATH={self.prefix}/lib"] if self.prefix else []), *command]

    def versions(self) -> str:
        def ask(pattern: str, command: list[str]) -> str:
            return str(re.findall(pattern, subprocess.check_output(command, text=True))[0])
        ucx = ask(r"version[:=] ?([\d.]+)", [self.ucx_program("ucx_info"), "-v"])
        fabric = ask(r"libfabric: ([\d.]+)", self.with_libfabric("fi_info", "--version"))
        return f"UCX {ucx} and libfabric {fabric}"

    def verbline(self, case: Case) -> Entrant:
        return Entrant("verbline", "", case, partial(self.run_verbline, case))

    def run_verbline(self, case: Case, length: Length) -> Sample:
        port = self.machines.next_port()
        host = f"bench-{port}" if case.path == "shm" else f"{self.machines.address}:{port}"
        command = ["env", *(["VERBLINE_SPIN_US=0"] if case.sleep else []),
                   str(self.build / "verbline"), "bench"]
        common = [f"{case.path}://{host}"]
        if case.encrypt:
            common += ["--key-file", str(self.build / "bench.key"), "--encrypt"]
        test = "bandwidth" if case.size >= BORROW_FROM else "rate"
        test = test if case.measure == "stream" else case.measure
        flags = ["--batch"] * case.batch + ["--lend"] * case.lend
        flags += ["--ranges", str(case.ranges)] if case.ranges else []
        output = self.machines.run(
            [*command, "serve", *common],
            [*command, test, *common, "--size", str(case.size), "--json", "--time",
             f"{max(1, round(length.seconds * 1000))}ms", *flags],
            "listening on")
        result = json.loads(output.text[output.text.index("{"):output.text.rindex("}") + 1])
        if result["path"] != case.path:
            raise Failed(f"verbline ran on {result['path']}, not on {case.path}")
        if case.lend and not result["lent"]:
            raise Failed("verbline copied the messages that it was to lend")
        rate = (1e6 / result["half_rtt_us"] if test == "latency" else
                result["transfers_per_s"] * case.ranges if case.ranges else
                result["messages_per_s"])
        return Sample(rate, rate * (result["seconds"] + min(length.seconds, WARM_UP)),
                      output.cpu_seconds, result.get("p50_us"), result.get("p99_us"))

    def peers(self, case: Case) -> list[Entrant]:
        case = replace(case, batch=False, encrypt=False)
        return self.ucx(case) + self.libfabric(case)

    def ucx(self, case: Case) -> list[Entrant]:
        """Only tests in which the receiver gets the bytes: -y copies an active message out."""
        kind = "lat" if case.measure == "latency" else "bw"
        tests = [f"tag_{kind}", f"ucp_am_{kind} -y"]
        tests += [] if case.sleep else [f"stream_{kind}"]  # which hang when they sleep
        transports = {"shm": ["sm", "posix"] if case.size >= BORROW_FROM else ["sm"],
                      "rdma": ["rc_verbs,ud_verbs" if self.is_emulated else "rc"],
                      "tcp": ["tcp"]}[case.path]
        return [Entrant("UCX", f"{test}, {tls}", case, partial(self.run_ucx, case, test, tls))
                for test in tests for tls in transports]

    def run_ucx(self, case: Case, test: str, tls: str, length: Length) -> Sample:
        device = f"{self.device}:1" if case.path == "rdma" else self.interface
        # The default hooks take 0.4 s to install, which would keep paired runs apart.
        command = ["env", f"UCX_TLS={tls}", f"UCX_NET_DEVICES={device}",
                   "UCX_MEM_MMAP_HOOK_MODE=reloc", "stdbuf", "-oL",
                   self.ucx_program("ucx_perftest"), "-p", str(self.machines.next_port())]
        ways = 2 if case.measure == "latency" else 1
        count = length.count // ways + 1
        output = self.machines.run(
            command,
            [*command, self.machines.address, "-t", *test.split(), "-s", str(case.size), "-n",
             str(count), "-w", str(count // 4 + 1), "-R", str(length.percentile), "-f", "-v",
             *(["-I", "-E", "sleep"] if case.sleep else [])],
            "Waiting for connection")
        part, rate = find(r"^ *\d+,([\d.]+),.*,([\d.]+)$", output)
        sample = Sample(rate, ways * count * 1.25, output.cpu_seconds)
        if ways == 2:
            sample.p50, sample.p99 = (part, None) if length.percentile == 50 else (None, part)
        return sample

    def libfabric(self, case: Case) -> list[Entrant]:
        """fi_pingpong cannot sleep, and has no stream: its ping-pong stands for one, which
        understates its rates. It is given no warm-up."""
        providers = {"shm": ["shm -e rdm", "sm2 -e rdm"], "tcp": ["tcp -e msg", "tcp -e rdm"],
                     "rdma": ["verbs -e msg"]}[case.path]
        return [Entrant("libfabric", provider, case, partial(self.run_libfabric, case, provider))
                for provider in providers if not case.sleep]

    def run_libfabric(self, case: Case, provider: str, length: Length) -> Sample:
        port, count = self.machines.next_port(), length.count // 2 + 1
        name = self.device if case.path == "rdma" else self.interface
        domain = [] if case.path == "shm" else ["-d", name]
        command = self.with_libfabric("fi_pingpong", "-p", *provider.split(), *domain,
                                      "-S", str(case.size), "-I", str(count))
        output = self.machines.run([*command, "-B", str(port)],
                                   [*command, "-P", str(port), self.machines.address], port)
        megabytes, microseconds = find(r"\ds +([\d.]+) +([\d.]+) +[\d.]+$", output)
        # Both have two decimals, so the greater is the more exact.
        rate = megabytes * 1e6 / case.size if megabytes > microseconds else 1e6 / microseconds
        return Sample(rate, 2 * count, output.cpu_seconds)

    def floor(self, case: Case) -> list[Entrant]:
        """It runs on one machine only."""
        if self.machines.shell:
            return []
        return [Entrant("floor", "", case, partial(self.run_floor, case))]

    def run_floor(self, case: Case, length: Length) -> Sample:
        count = length.count // (2 if case.measure == "latency" else 1)
        output = self.machines.run_alone(
            [str(self.build / "bench/floor"), case.path, case.measure, str(case.size), str(count)])
        return Sample(find(r"^([\d.]+)$", output)[0], length.count * 1.1, output.cpu_seconds)

    def cipher_floor(self, case: Case) -> list[Entrant]:
        return [Entrant("floor", "with openssl speed", case, partial(self.run_cipher_floor, case))
                for _ in self.floor(case)]

    def run_cipher_floor(self, case: Case, length: Length) -> Sample:
        """One core takes the time of the bare socket, and then that of TLS's cipher."""
        plain = self.run_floor(case, length)
        output = self.machines.run_alone(
            ["openssl", "speed", "-mr", "-seconds", "1", "-bytes", "16384", "-evp", "aes-128-gcm"])
        cipher = find(r"^\+F:.*:([\d.]+)$", output)[0] / case.size
        return Sample(1 / (1 / plain.rate + 1 / cipher))
