"""SVG plots against message size, by gnuplot."""

import subprocess
from pathlib import Path

from race import Result
from text import size_name

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"]


def draw(file: Path, title: str, unit: str, lines: dict[str, dict[int, float]],
         more: str = "") -> None:
    ticks = ", ".join(f"'{size_name(size)}' {size}" for size in [8, *(64 << i for i in
                                                                      range(0, 17, 2))])
    script = [f"set terminal svg size 720,380 font 'sans-serif,12' background 'white'\n"
              f"set output '{file}'\nset title '{title}'\nset ylabel '{unit}'\n"
              f"set xlabel 'message size'\nset logscale xy\nset xrange [6:6e6]\nset grid\n"
              f"set xtics ({ticks})\nunset mxtics\nset key below\n{more}",
              "plot " + ", ".join(f"'-' with linespoints lw 2 pt 7 ps 0.5 lc '{colour}' "
                                  f"title '{name}'" for name, colour in zip(lines, COLOURS))]
    for points in lines.values():
        script += [*(f"{size} {value}" for size, value in points.items()), "e"]
    file.parent.mkdir(exist_ok=True)
    subprocess.run(["gnuplot"], input="\n".join(script), text=True, check=True)


def figures(file: Path, title: str, results: dict[int, Result]) -> None:
    latency = all(result.is_latency for result in results.values())
    lines: dict[str, dict[int, float]] = {"verbline": {}, "UCX": {}, "libfabric": {}}
    for size, result in results.items():
        for runner in [result.ours, *result.rivals]:
            value = 1e6 / runner.rate if latency else runner.rate * size / (1 << 20)
            lines[runner.entrant.program][size] = value
    draw(file, title, "half a round trip, microseconds" if latency else "MiB/s",
         {name: points for name, points in lines.items() if points})


def leads(file: Path, lines: dict[str, dict[int, float]]) -> None:
    values = [1, *(value for points in lines.values() for value in points.values())]
    draw(file, "verbline beside the faster of UCX and libfabric, unbatched",
         "times as fast (above 1, verbline leads)", lines,
         "set ytics (0.2, 0.5, 0.7, 1, 1.5, 2, 3, 5, 10)\n"
         f"set yrange [{min(values) * 0.85}:{max(values) * 1.2}]\n"
         "set arrow from graph 0, first 1 to graph 1, first 1 nohead")
