"""The parts that a script or a program measures by itself. Its opening comment has the method."""

import os
import re
import shlex
import subprocess
import sys

from machines import CANNOT_RUN_HERE, Failed, Skipped
from parts import Bench
from rdma import LAB_ADDRESS
from text import table


def output_of(*command: object) -> str:
    words = list(map(str, command))
    print(shlex.join(words), file=sys.stderr)
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False,
                          env={"LAB_TIMEOUT": "600", **os.environ})
    if done.returncode == CANNOT_RUN_HERE:
        raise Skipped
    if done.returncode:
        raise Failed(f"{shlex.join(words)} ended with status {done.returncode}:\n{done.stdout}")
    return done.stdout


def tables_of(bench: Bench, *command: object) -> str:
    """Returns the Markdown tables that it prints, unpadded. Any other text is its conditions."""
    text = re.sub(" +", " ", re.sub("---+", "---", output_of(*command)))
    tables = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)
    if not tables:
        raise Failed(f"no table in: {text}")
    bench.method = " ".join(re.findall(r"^[^|\n].*", text, re.MULTILINE))
    bench.missed += [line for line in text.splitlines() if ", missed" in line]
    return "\n".join(tables).strip()


def script(bench: Bench, name: str, in_lab: str = "") -> str:
    """Runs bench/NAME.sh here, or with the argument `in_lab` in a guest."""
    time = f"{round(1000 * bench.seconds)}ms" if bench.seconds % 1 else f"{bench.seconds:g}s"
    start = ["tools/lab", "env", f"RDMA_IP={LAB_ADDRESS}"] if in_lab else ["env"]
    return tables_of(bench, *start, f"ROUNDS={bench.rounds}", f"SECONDS_EACH={bench.seconds:g}",
                     f"TIME_EACH={time}", f"bench/{name}.sh", bench.programs.build,
                     *in_lab.split())


def model(bench: Bench) -> str:
    return tables_of(bench, bench.programs.build / "bench/model/model", "--rounds", bench.rounds,
                     "--seconds", bench.seconds)


def counts(bench: Bench) -> str:
    """The suite has the targets, and a miss fails it."""
    lines = re.findall(r"^(\S+), per message: (.*)",
                       output_of("tests/counts/suite", bench.programs.build), re.MULTILINE)
    if not lines:
        raise Failed("tests/counts/suite printed no counts")
    columns = [cell.split(" ", 1)[1] for cell in lines[0][1].split(", ")]
    compiler = output_of(os.environ.get("CC", "cc"), "--version").splitlines()[0]
    bench.method = f"65,536 messages of 64 bytes on {os.uname().machine}, built by {compiler}."
    return table(["per message", *columns],
                 [[name, *re.findall(r"[\d.]+", figures)] for name, figures in lines])


def xrc(bench: Bench) -> str:
    """sim_cluster fails unless every host has as many queue pairs as the formula says."""
    lines = []
    for kind in ("rc", "xrc"):
        text = output_of(bench.programs.build / "tests/sim/cluster/sim_cluster", kind, 1)
        found = re.search(r"per host: (\d+) RC, (\d+) initiators, (\d+) targets; up to (\d+)", text)
        if not found:
            raise Failed(f"no count of queue pairs in: {text}")
        lines.append([kind.upper(), str(sum(map(int, found.groups()[:3]))), found[4]])
    bench.method = "8 simulated hosts of 8 processes, which all dial each other at once."
    return table(["queue pairs on a host", "once connected", "most while connecting"], lines)
