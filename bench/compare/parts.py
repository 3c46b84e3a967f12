"""What is measured: each part fills one section of docs/reference/figures.md."""

import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import plot
from programs import Case, Entrant, Programs
from race import Result, Runner, race
from text import PATH_NAMES, figure, number, size_name, spread, table

BULK = 1 << 20
SIZES = [8, 64, 256] + [1024 << i for i in range(9)] + [BULK, 4 * BULK]
LEAST = 0.9  # of the peer's speed, at any size


@dataclass
class Row:
    label: str
    case: Case
    rivals: list[Entrant]
    target: float | None = None
    yardstick: str = ""  # the program that the target is set against, if not the fastest

    def is_open(self, result: Result) -> bool:
        """Whether more rounds might put the ratio on the other side of the target."""
        rivals = [rival for rival in result.rivals if self.yardstick in ("", rival.entrant.program)]
        return bool(self.target and rivals and
                    not Result(result.ours, rivals).is_clear_of(self.target))


@dataclass
class Bench:
    programs: Programs
    paths: list[str]
    rounds: int
    seconds: float
    extends: bool  # a race goes on past `rounds` while it is open
    only: str = ""
    plots: Path | None = None
    missed: list[str] = field(default_factory=list)
    most_rounds: int = 0
    method: str = ""  # the conditions, from a part that states its own

    def wants(self, row: Row) -> bool:
        return (row.case.path in self.paths and bool(row.rivals) and
                bool(re.search(self.only, f"{row.case.path} {row.label}")))

    def measure(self, row: Row) -> Result:
        result = race(self.programs.verbline(row.case), row.rivals, self.rounds, self.seconds,
                      lambda result: self.extends and row.is_open(result))
        rounds = len(result.ours.samples)
        self.most_rounds = max(self.most_rounds, rounds)
        others = "; ".join(f"{rival.name} {figure(rival)}" for rival in result.rivals)
        print(f"{row.case.path} {row.label}: {spread(result.ratios())} in {rounds} rounds:",
              figure(result.ours), "against", others, file=sys.stderr)
        return result

    def verdict(self, row: Row, result: Result) -> str:
        if row.target is None:
            return ""
        met = result.ratio <= row.target if result.is_latency else result.ratio >= row.target
        if not met:
            self.missed.append(f"{row.case.path} {row.label}")
        return f"{'≤' if result.is_latency else '≥'} {row.target:.3g}{'' if met else ', missed'}"

    def compare(self, rows: list[Row]) -> str:
        lines = []
        for row in filter(self.wants, rows):
            result = self.measure(row)
            rival = result.rivals[0]
            lines.append([PATH_NAMES[row.case.path], row.label, figure(result.ours), rival.name,
                          figure(rival), spread(result.ratios()), self.verdict(row, result)])
        return table(["path", "measure", "verbline", "beside", "its figure", "ratio", "target"],
                     lines)


def targets(bench: Bench) -> str:
    """TCP's batched rate is compared, in bytes, with the floor's bulk.

    On shared memory the ratios depend on whether the two cores share a cache. If they do, the floor
    copies 64 bytes inline in less time than a call takes with its limits and counters, both
    latencies are near the floor's, and the floor's bulk is itself barely ahead of UCX's. If not,
    verbline's batched rate is above the floor's and its bulk well above UCX's. At 16 KiB the
    receiver is the limit: it copies, and waits once for each VBL_LARGE, so one that does not set
    `large` is faster there.

    On TCP the sender's kernel copies long messages into new pages. libfabric's ping-pong keeps
    those pages in the cache, and a stream does not. With encryption, about half of each end's time
    goes to the cipher, and most of the rest to the kernel and OpenSSL's own copies."""
    peers, floor = bench.programs.peers, bench.programs.floor
    rows = []
    for path, rate_target, latency_target in [("shm", 1.3, 1.0), ("tcp", 1.0, 0.9)]:
        latency, rate, shm = Case(path, "latency"), Case(path, "stream"), path == "shm"
        batched, bulk = replace(rate, batch=True), replace(rate, size=BULK)
        rows += [Row("latency", latency, peers(latency), latency_target),
                 Row("rate", rate, peers(rate), rate_target),
                 Row("rate, batched", batched, floor(rate if shm else bulk), 0.9 if shm else 1 / 3),
                 Row("bulk", bulk, peers(bulk), 1.15 if shm else None),
                 Row("bulk", bulk, floor(bulk), None if shm else 0.95)]
    for path, size in [("shm", 4096), ("shm", 16384), ("tcp", 262144)]:
        case = Case(path, "stream", size)
        rows.append(Row(f"rate, {size_name(size)}", case, peers(case), 1.0))
    hidden = Case("tcp", "stream", BULK, encrypt=True)
    rows.append(Row("bulk, encrypted", hidden, bench.programs.cipher_floor(hidden), 0.9))
    return bench.compare(sorted(rows, key=lambda row: row.case.path))


def modes(bench: Bench) -> str:
    """Sleeping is VERBLINE_SPIN_US=0, beside UCX's `-E sleep`. On shared memory UCX's mean can be
    less than a wake-up takes, so it seems to find many replies before it sleeps. The peers do not
    encrypt, so that ratio is to verbline in the clear. CPU time is that of both ends for one
    message, less the cost of starting."""
    def line(row: Row, runner: Runner) -> list[str]:
        return [PATH_NAMES[row.case.path], row.label, runner.name, figure(runner),
                number(runner.percentile("p50")), number(runner.percentile("p99")),
                number(runner.cpu_us())]

    lines = []
    for path in bench.paths:
        for name, case in [("latency", Case(path, "latency")), ("rate", Case(path, "stream")),
                           ("bulk", Case(path, "stream", BULK))]:
            asleep, hidden = replace(case, sleep=True), replace(case, encrypt=True)
            plain = bench.programs.verbline(case)
            for row in filter(bench.wants, [
                    Row(name, case, bench.programs.peers(case)),
                    Row(f"{name}, sleeping", asleep, bench.programs.peers(asleep)),
                    Row(f"{name}, encrypted", hidden, [plain])]):
                result = bench.measure(row)
                lines.append(line(row, result.ours) + [spread(result.ratios())])
                if not row.case.encrypt:
                    lines.append(["", "", *line(row, result.rivals[0])[2:], ""])
    return table(["path", "measure", "program", "mean", "p50, µs", "p99, µs", "CPU, µs", "ratio"],
                 lines)


def sweep(bench: Bench) -> str:
    """With so few rounds one entry says little. The misses that come back from run to run are
    shared memory's rate at 16 KiB and sometimes at 4 KiB, and TCP's from 64 to 256 KiB."""
    columns: dict[str, dict[int, str]] = {}
    leads: dict[str, dict[int, float]] = {}
    for path in bench.paths:
        for measure, name, target in [("latency", "latency", 1 / LEAST), ("stream", "rate", LEAST)]:
            title, results = f"{PATH_NAMES[path]}, {name}", {}
            for size in SIZES:
                case = Case(path, measure, size)
                row = Row(f"{name} {size}", case, bench.programs.peers(case), target)
                if not bench.wants(row):
                    continue
                result = results[size] = bench.measure(row)
                missed = bench.verdict(row, result).endswith("missed")
                cell = spread(result.ratios()) + ", missed" * missed
                columns.setdefault(title, {})[size] = cell
                leads.setdefault(title, {})[size] = result.ratio ** (-1 if result.is_latency else 1)
            if bench.plots and results:
                plot.figures(bench.plots / f"{path}-{name}.svg", title, results)
    if bench.plots:
        plot.leads(bench.plots / "sweep.svg", leads)
    return table(["size", *columns],
                 [[size_name(size), *(column.get(size, "") for column in columns.values())]
                  for size in SIZES if any(size in column for column in columns.values())])
