"""Measures verbline, and writes each part's table to docs/reference/figures.md. The status is 1 if
a target was missed. docs/reference/performance.md has the method."""

import argparse
import os
import platform
import re
import shlex
import socket
import subprocess
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import calls
import from_python
import memory
import parts
import rdma
import stored
import unchanged
from machines import CANNOT_RUN_HERE, Failed, Machines, Skipped
from programs import Programs
from text import write_section


@dataclass(frozen=True)
class Part:
    heading: str  # Its figures are found on the page by this, and other pages link to it.
    measure: Callable[[parts.Bench], str]
    rounds: int = 0
    seconds: float = 0  # of one run
    needs: str = ""


PAGE = Path("docs/reference/figures.md")
LAB = "the lab"
PARTS = {
    "targets": Part("Messages", parts.targets, 15, 0.2),
    "sweep": Part("Every size", parts.sweep, 5, 0.1),
    "modes": Part("Percentiles, sleeping and encryption", parts.modes, 5, 0.4),
    "memory": Part("Batches and loans", memory.memory, 5, 0.5),
    "run": Part("Unchanged programs", unchanged.unchanged, 7, 1),
    "python": Part("Python", from_python.python, 7, 1),
    "calls": Part("Calls", calls.calls, 9, 0.4),
    "9p": Part("9P", partial(stored.script, name="9p"), 5, 0.2),
    "rpc": Part("ONC RPC", partial(stored.script, name="rpc"), 5, 0.5),
    "resume": Part("Resuming", partial(stored.script, name="resume"), 5, needs="root"),
    "scale": Part("Idle connections", partial(stored.script, name="scale"), 5, 3),
    "rdma": Part("RDMA, emulated", rdma.rdma, 5, 0.5, LAB),
    "links": Part("Two links, emulated", memory.links, 3, 1, LAB),
    "scale-rdma": Part("Idle connections, emulated",
                       partial(stored.script, name="scale", in_lab="rdma"), 3, 3, LAB),
    "connect": Part("Connecting, emulated",
                    partial(stored.script, name="scale", in_lab="connect"), 3, 3, LAB),
    "model": Part("RDMA, modelled", stored.model, 5, 0.06),
    "counts": Part("The verbs path, counted", stored.counts),
    "xrc": Part("XRC, simulated", stored.xrc)}
BESIDE_UCX = ("targets", "sweep", "modes", "memory", "rdma")  # Only these run with --peer.
WITH_ROWS = (*BESIDE_UCX, "run", "python", "calls")  # --only chooses among their rows.


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all")
    add("--peer", metavar="HOST", help="run the servers on that machine, which needs the same "
        "folders. This prints the figures, and leaves the page alone")
    add("--shell", default="ssh", help="what runs a command there: SHELL HOST COMMAND (ssh)")
    add("--address", metavar="IP", help="run the part rdma at this address of this machine, "
        "and not in the lab")
    add("--only", default="", metavar="REGEX", help="print just these rows, as "
        "'shm rate 4096$', and leave the page alone")
    add("--rounds", type=int, help="just so many, even where a ratio is near its target")
    add("--seconds", type=float, help="of one run")
    add("--build", type=Path, default=Path("build"), metavar="FOLDER")
    add("--prefix", type=Path, metavar="FOLDER", help="of conda-forge's UCX and libfabric")
    args = parser.parse_args()
    if set(args.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    return args


def make_key(programs: Programs) -> None:
    key = programs.build / "bench.key"
    if not key.exists():
        subprocess.run([programs.build / "verbline", "keygen", key], check=True)
    if programs.machines.shell:
        subprocess.run(programs.machines.on_server(f"umask 77; cat >{shlex.quote(str(key))}"),
                       input=key.read_bytes(), check=True)


def interface_to(address: str) -> str:
    route = subprocess.check_output(["ip", "route", "get", address], text=True)
    return str(re.findall(r" dev (\S+)", route)[0])


def device_on(interface: str) -> str:
    """Its RDMA device, or nothing."""
    for card in Path("/sys/class/net", interface, "device/infiniband").glob("*"):
        return card.name
    links = subprocess.run(["rdma", "link"], capture_output=True, text=True, check=False).stdout
    return "".join(re.findall(rf"link (\S+)/\d+ .* netdev {re.escape(interface)}\s", links)[:1])


def interface_with(address: str) -> str:
    lines = subprocess.check_output(["ip", "-br", "address", "show", "to", address], text=True)
    if not lines:
        raise Failed(f"{address} is not an address of this machine")
    return re.split(r"[@ ]", lines)[0]


def run_in_lab(args: argparse.Namespace) -> bool:
    """Runs the part rdma. Returns whether it met its targets."""
    options = [f"--{name}={value}" for name in ("only", "rounds", "seconds", "build", "prefix")
               if (value := getattr(args, name))]
    status = subprocess.call(
        ["tools/lab", "python3", "bench/compare", "rdma", "--address", rdma.LAB_ADDRESS, *options],
        env={"LAB_TIMEOUT": "900", **os.environ})
    if status == CANNOT_RUN_HERE:
        raise Skipped
    if status == 124:
        raise Failed("the lab's guest did not finish (LAB_TIMEOUT gives it more seconds)")
    return not status


def conditions(bench: parts.Bench, name: str) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    rounds = f"{bench.rounds}{f' to {bench.most_rounds}' * (bench.most_rounds > bench.rounds)}"
    peers = f", with {bench.programs.versions()}" if name in BESIDE_UCX else ""
    return (f"{bench.method or f'{rounds} rounds of {bench.seconds:g} s{peers}.'} On "
            f"{os.cpu_count()} cores ({processor[0] if processor else platform.machine()}) and "
            f"Linux {re.split(r'[-+]', platform.release())[0]}.")


def section(name: str, tables: str, its_conditions: str) -> str:
    needs = PARTS[name].needs
    command = f"`./dev bench {name}`{f', which needs {needs}' if needs else ''}."
    return f"{tables}\n\n{textwrap.fill(f'{command} {its_conditions}', 100)}"


def store(name: str, text: str) -> None:
    write_section(PAGE, [part.heading for part in PARTS.values()], PARTS[name].heading, text)


def main() -> int:
    args = arguments()
    programs = Programs(Machines(), args.build, args.prefix)
    paths = ["shm", "tcp"]
    if args.peer:
        programs.machines = Machines(socket.gethostbyname(args.peer),
                                     (*shlex.split(args.shell), args.peer))
        programs.interface = interface_to(programs.machines.address)
        paths = ["tcp"]
    elif args.address:
        programs.machines = Machines(args.address)
        programs.interface = interface_with(args.address)
    programs.device = device_on(programs.interface)
    make_key(programs)
    in_lab = Path("/run/lab/boot").exists()
    writes, missed = not (args.peer or args.only or (args.address and not in_lab)), []
    for name in args.parts or (["rdma"] if args.address else PARTS):
        part = PARTS[name]
        if name == "rdma" and args.peer and not (args.parts or programs.device):
            print(f"no RDMA figures: {programs.interface} has no device", file=sys.stderr)
            continue
        if args.peer and name not in BESIDE_UCX:
            print(f"skipped {name}: it runs on one machine only", file=sys.stderr)
            continue
        if name not in WITH_ROWS and not args.parts and args.only:
            continue
        bench = parts.Bench(programs, paths, args.rounds or part.rounds,
                            args.seconds or part.seconds, not args.rounds, args.only,
                            PAGE.parent / "plots" if writes else None)
        try:
            if name == "rdma" and not (args.peer or args.address):
                missed += [] if run_in_lab(args) else ["rdma"]
                continue
            text = section(name, part.measure(bench), conditions(bench, name))
        except Skipped:
            print(f"skipped {name}: it needs {part.needs}", file=sys.stderr)
            continue
        print(f"{text}\n", flush=True)
        if writes:
            store(name, text)
        missed += bench.missed
    if missed:
        print("missed:", *missed, sep="\n  ", file=sys.stderr)
    return bool(missed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failed as failure:
        sys.exit(f"bench: {failure}")
