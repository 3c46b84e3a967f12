"""The part for the Python package. bench/python/ has its programs.

Each is two processes of Debian's Python on one host. verbline takes shared memory, nothing is
pinned, and Dask does not compress. The comm's reader answers each array before the next is sent.
In the job, work stealing is off, and the sum and the bytes that crossed are checked. It spends most
of its time in NumPy and Python, and a round has only a few jobs, so rounds differ by more than the
protocols do. UCXX and UCX-Py are in neither Debian nor conda-forge, and are not measured."""

import re
import subprocess

from memory import RANGE_SIZE, RANGES
from paired import Program, rate_from, row
from parts import Bench
from programs import Case, Length
from text import table


def python(bench: Bench) -> str:
    folder = bench.programs.build.resolve() / "python"

    def script(name: str, *words: object, longer: int = 1) -> Program:
        return rate_from("env", f"PYTHONPATH={folder}", "/usr/bin/python3",
                         f"bench/python/{name}.py", *words, longer * bench.seconds)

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
