"""Measures verbline beside UCX, libfabric and a floor. docs/reference/performance.md has the method."""

import argparse
import os
import platform
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import calls
import from_python
import memory
import parts
import rdma
import unchanged
from machines import Failed, Machines
from programs import Programs
from text import write_section

PAGE = Path("docs/reference/performance.md")
# Each with its rounds, and the seconds of one run.
PARTS = {"targets": (parts.targets, 15, 0.2), "modes": (parts.modes, 5, 0.4),
         "sweep": (parts.sweep, 5, 0.1), "memory": (memory.memory, 5, 0.5),
         "rdma": (rdma.rdma, 5, 0.5), "links": (memory.links, 3, 1),
         "run": (unchanged.unchanged, 7, 1), "python": (from_python.python, 7, 1),
         "calls": (calls.calls, 9, 0.4)}
ON_ONE_HOST = ("run", "python", "calls")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all")
    add("--peer", metavar="HOST", help="run the servers on that machine, which needs the same "
        "folders. This prints the figures, and leaves the page alone")
    add("--shell", default="ssh", help="what runs a command there: SHELL HOST COMMAND (ssh)")
    add("--address", metavar="IP", help="run the part rdma at this address of this machine, "
        "and not in the lab")
    add("--only", default="", metavar="REGEX", help="print just these rows, as 'shm rate 4096$'")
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
    return not subprocess.call(
        ["tools/lab", "python3", "bench/compare", "rdma", "--address", rdma.LAB_ADDRESS, *options],
        env={"LAB_TIMEOUT": "3600", **os.environ})


def conditions(bench: parts.Bench, has_peers: bool) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    rounds = f"{bench.rounds}{f' to {bench.most_rounds}' * (bench.most_rounds > bench.rounds)}"
    peers = f"with {bench.programs.versions()}, " if has_peers else ""
    return (f"{rounds} rounds of {bench.seconds:g} s, {peers}on "
            f"{os.cpu_count()} cores ({processor[0] if processor else platform.machine()}) and "
            f"Linux {re.split(r'[-+]', platform.release())[0]}.")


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
        if name == "rdma" and not (args.peer or args.address):
            missed += [] if run_in_lab(args) else ["rdma"]
            continue
        if name == "rdma" and not (args.parts or args.address or programs.device):
            print(f"no RDMA figures: {programs.interface} has no device", file=sys.stderr)
            continue
        if name == "links" and (args.peer or not re.search(args.only, "rdma two links")):
            continue
        if name in ON_ONE_HOST and args.peer:
            continue
        part, rounds, seconds = PARTS[name]
        bench = parts.Bench(programs, paths, args.rounds or rounds, args.seconds or seconds,
                            not args.rounds, args.only, PAGE.parent / "plots" if writes else None)
        text = f"{part(bench)}\n\n{conditions(bench, name not in ON_ONE_HOST)}"
        print(text, flush=True)
        if writes:
            write_section(PAGE, name, text)
        missed += bench.missed
    if missed:
        print(f"missed: {'; '.join(missed)}", file=sys.stderr)
    return bool(missed)


try:
    sys.exit(main())
except Failed as failure:
    sys.exit(f"bench: {failure}")
