"""The part for the Python package. bench/python/ has its programs."""

import re
import subprocess
import sys
from collections.abc import Callable
from statistics import median

from machines import Failed
from memory import RANGE_SIZE, RANGES
from parts import Bench
from programs import Case, Length
from text import number, table

Program = Callable[[], float]  # It returns a rate.


def row(bench: Bench, label: str, ours: Program, name: str, theirs: Program, target: float,
        unit: str, scale: float) -> list[str]:
    is_time = "/" not in unit
    figures: dict[Program, list[float]] = {ours: [], theirs: []}
    for turn in range(bench.rounds):
        for program in list(figures)[::-1 if turn % 2 else 1]:
            figures[program].append(scale / program() if is_time else scale * program())
    ratios = [mine / other for mine, other in zip(*figures.values())]
    met = median(ratios) <= target if is_time else median(ratios) >= target
    bench.missed += [] if met else [f"{label} beside {name}"]
    shown = [f"{number(median(each))} {unit}" for each in figures.values()]
    cells = [label, shown[0], name, shown[1],
             f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
             f"{'≤' if is_time else '≥'} {target:g}{'' if met else ', missed'}"]
    print(*cells, sep=" | ", file=sys.stderr)
    return cells


def python(bench: Bench) -> str:
    folder = bench.programs.build.resolve() / "python"

    def script(name: str, *words: object, longer: int = 1) -> Program:
        def run() -> float:
            done = subprocess.run(
                ["env", f"PYTHONPATH={folder}", "/usr/bin/python3", f"bench/python/{name}.py",
                 *map(str, words), str(longer * bench.seconds)],
                capture_output=True, text=True, check=False)
            if done.returncode:
                raise Failed(f"{name}.py {words}: {done.stderr[-500:]}")
            return float(done.stdout)
        return run

    def in_c() -> float:
        case = Case("shm", "read", RANGE_SIZE, ranges=RANGES)
        return bench.programs.run_verbline(case, Length(bench.seconds, 0)).rate

    # Dask finds the package by its entry point.
    subprocess.run(["/usr/bin/python3", "setup.py", "-q", "egg_info", "--egg-base", folder],
                   check=True, capture_output=True)
    trip, blocking = "64-byte round trip", script("round_trip", "verbline")
    rows = [
        (trip, blocking, "`socket`, TCP", script("round_trip", "socket"), 0.2, "µs", 1e6),
        (trip, blocking, "pyzmq, TCP", script("round_trip", "pyzmq"), 1, "µs", 1e6),
        (trip, blocking, "pyzmq, `ipc://`", script("round_trip", "pyzmq-ipc"), 1, "µs", 1e6),
        (f"{trip}, asyncio", script("round_trip", "aio"), "its streams",
         script("round_trip", "streams"), 0.5, "µs", 1e6),
        ("read 20,000 × 16 KiB", script("batch", RANGES, RANGE_SIZE), "the same from C", in_c, 0.95,
         "GB/s", RANGE_SIZE / 1e9),
        ("Dask comm, 32 MiB arrays", script("with_dask", "comm", "verbline"), "`tcp://`",
         script("with_dask", "comm", "tcp"), 3, "GB/s", (32 << 20) / 1e9),
        ("Dask transpose and sum, 512 MiB", script("with_dask", "job", "verbline", longer=3),
         "`tcp://`", script("with_dask", "job", "tcp", longer=3), 1, "ms", 1e3)]
    return table(["measure", "verbline", "beside", "its figure", "ratio", "target"],
                 [row(bench, *each) for each in rows
                  if re.search(bench.only, f"{each[0]} {each[2]}")])
