"""The parts for batches of ranges, lent messages, and two links in the lab.

A batch's ranges fill a buffer at each end, and come in a random order. Rates in millions count
ranges. Each range starts with misses of the cache and the TLB at both ends, the more so where
shared memory has no huge pages. 100,000 ranges of 256 bytes mostly stay in a cache of 32 MiB, and a
million do not. On shared memory most of the time is in the copy. On TCP the largest cost of short
ranges is the owner's first touch of each.

The receiver of a lent message reads only its first and last bytes, so that figure is the cost of
handing it over."""

import json
import os
import re
import shlex
import subprocess
from dataclasses import replace
from functools import partial

from machines import CANNOT_RUN_HERE, Failed, Skipped
from parts import BULK, Bench, Row
from programs import Case, Entrant, Length, Programs, Sample, find
from race import Result, Runner
from text import figure, spread, table

RANGES, RANGE_SIZE = 20000, 16384
LINK_MBIT = 40


def run_ucx(programs: Programs, case: Case, way: str, window: int, length: Length) -> Sample:
    output = programs.machines.run_alone(
        ["env", f"UCX_TLS={way}", "UCX_NET_DEVICES=lo",
         "UCX_MEM_MMAP_HOOK_MODE=reloc", str(programs.build / "bench/ucx_ranges"), case.measure,
         str(case.size), str(case.ranges), str(window), str(length.seconds)])
    return Sample(find(r"^([\d.]+)$", output)[0])


def ucx(programs: Programs, case: Case) -> list[Entrant]:
    """It runs on one machine only. On shared memory each request is over as it is made."""
    name = "ucp_get" if case.measure == "read" else "ucp_put"
    tries = [("tcp", 16), ("tcp", 256)] if case.path == "tcp" else [("posix", 1), ("sysv", 1)]
    return [Entrant("UCX", f"{name}, {way}" + f", {window} at a time" * (window > 1), case,
                    partial(run_ucx, programs, case, way, window))
            for way, window in tries if not programs.machines.shell]


def memory(bench: Bench) -> str:
    programs, rows = bench.programs, []

    def ours(setting: str, case: Case) -> list[Entrant]:
        return [replace(programs.verbline(case), setting=setting)]

    for path, lead in [("shm", 1.0), ("tcp", 1.3)]:
        for way in ["read", "write"]:
            case = Case(path, way, RANGE_SIZE, ranges=RANGES)
            whole = replace(case, size=RANGES * RANGE_SIZE, ranges=1)
            many = replace(case, size=256, ranges=1000000)
            rows += [Row(f"{way} 20,000 × 16 KiB", case, ours("one range", whole), 0.9),
                     Row(f"{way} 20,000 × 16 KiB", case, ucx(programs, case), lead),
                     Row(f"{way} 1,000,000 × 256 B", many,
                         ours("100,000 ranges", replace(many, ranges=100000)), 1)]
    copied = Case("shm", "latency", 4 * BULK)
    rows.append(Row("latency of 4 MiB, lent", replace(copied, lend=True), ours("copied", copied),
                    0.02))
    return bench.compare(rows)


def links(bench: Bench) -> str:
    """Runs on the host, and boots the two guests."""
    def guest(name: str) -> str:
        return shlex.join(["bench/links.sh", str(bench.programs.build), name, f"{LINK_MBIT}mbit",
                           str(bench.rounds)])

    done = subprocess.run(["tools/lab", "--pair", guest("a"), guest("b")], text=True, check=False,
                          stdout=subprocess.PIPE, env={"LAB_TIMEOUT": "300", **os.environ})
    if done.returncode == CANNOT_RUN_HERE:
        raise Skipped
    results = [json.loads(text) for text in re.findall(r"{.*?}", done.stdout, re.DOTALL)]
    if done.returncode or [result["rails"] for result in results] != [1, 2] * bench.rounds:
        raise Failed(f"the runs on two links did not all get their rails: {done.stdout[-300:]}")
    row = Row("two links", Case("rdma", "read", RANGE_SIZE), [], 1.7)
    one, two = (Runner(bench.programs.verbline(row.case),
                       [Sample(result["transfers_per_s"] * result["ranges"])
                        for result in results[first::2]]) for first in (0, 1))
    result = Result(two, [one])
    return table(["measure, emulated", "two links", "one link", "ratio", "target"],
                 [[f"read 512 × 16 KiB, at {LINK_MBIT} Mb/s a link", figure(two), figure(one),
                   spread(result.ratios()), bench.verdict(row, result)]])
