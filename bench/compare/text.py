"""Figures as text, and the sections of the page that hold them."""

import re
from pathlib import Path

from race import Result, Runner

PATH_NAMES = {"shm": "shared memory", "tcp": "TCP", "rdma": "RDMA"}


def number(value: float | None) -> str:
    return "" if value is None else f"{float(f'{value:.3g}'):,.10g}"


def size_name(size: int) -> str:
    for unit, name in [(1 << 20, "MiB"), (1 << 10, "KiB")]:
        if size >= unit:
            return f"{size // unit} {name}"
    return f"{size} B"


def figure(runner: Runner) -> str:
    case, rate = runner.entrant.case, runner.rate
    if case.measure == "latency":
        return f"{number(1e6 / rate)} µs"
    if case.size > 1024:
        return f"{number(rate * case.size / (1 << 20))} MiB/s"
    return f"{number(rate / 1e6)} million/s" if rate >= 1e6 else f"{number(rate)}/s"


def spread(result: Result) -> str:
    return f"{result.ratio:.2f} ({min(result.ratios()):.2f} to {max(result.ratios()):.2f})"


def table(heads: list[str], lines: list[list[str]]) -> str:
    rows = [f"| {' | '.join(line)} |" for line in [heads, *lines]]
    return "\n".join([rows[0], "|---" * len(heads) + "|", *rows[1:]])


def write_section(page: Path, name: str, text: str) -> None:
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    new, count = re.subn(f"{start}.*{end}", lambda _: f"{start}\n{text}\n{end}",
                         page.read_text(encoding="utf-8"), flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"bench: {page} lacks the lines {start} and {end}")
    page.write_text(new, encoding="utf-8")
