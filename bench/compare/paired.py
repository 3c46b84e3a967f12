"""A row of two programs that take turns, each of which prints its rate."""

import subprocess
import sys
from collections.abc import Callable
from statistics import median

from machines import Failed
from parts import Bench
from text import number, spread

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
    cells = [label, shown[0], name, shown[1], spread(ratios),
             f"{'≤' if is_time else '≥'} {target:g}{'' if met else ', missed'}"]
    print(*cells, sep=" | ", file=sys.stderr)
    return cells


def rate_from(*command: object) -> Program:
    def run() -> float:
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode:
            raise Failed(f"{command}: {done.stderr[-500:]}")
        return float(done.stdout)
    return run
