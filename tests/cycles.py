#!/usr/bin/env python3
"""Holds the code to its layers, by what its object files call and by what its files include.

    tests/cycles.py BUILD
"""
import json
import os
import re
import subprocess
import sys
from pathlib import Path

# From the top down. A folder uses only the rows below its own, and its own subfolders.
LAYERS = [
    ["cli"],
    ["src/ninep", "src/rpc", "src/run"],
    ["src/call"],
    ["src/api"],
    ["src/framing"],
    ["src/dial", "src/listen"],
    ["src/conn"],
    ["src/rma"],
    ["src/link", "src/options"],
    ["src/transport"],
    ["src/proto", "src/path"],
    ["src/base"],
    ["src/common"],
]
LARGEST_CYCLE = 3


def calls(build):
    """Pairs of source files, the first of which refers to a symbol of the second."""
    defined, wanted = {}, []
    tests = build.resolve() / "tests"  # Some tests compile the command's sources again.
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = os.path.relpath(entry["file"])
        output = re.search(r" -o (\S+)", entry["command"])[1]
        is_copy = "_checked.dir" in output or Path(entry["directory"], output).is_relative_to(tests)
        if not source.startswith(("src/", "cli/")) or is_copy:
            continue
        symbols = subprocess.check_output(["nm", "-gP", output], cwd=entry["directory"], text=True)
        for name, kind, *_ in map(str.split, symbols.splitlines()):
            if kind == "U":
                wanted.append((source, name))
            # The other files mean libc's functions, and not those that stand in for them.
            elif not source.startswith("src/run/calls/"):
                defined[name] = source
    return {(source, defined[name]) for source, name in wanted if name in defined}


def includes():
    found = set()
    for file in [*Path("src").rglob("*.[ch]"), *Path("cli").rglob("*.[ch]")]:
        for name in re.findall(r'^# *include *"(.*)"', file.read_text(), re.M):
            places = [os.path.normpath(Path(root, name)) for root in (file.parent, "src", "cli")]
            found.add((str(file), next(filter(os.path.exists, places))))
    return found


def cycles(edges):
    """The sets of two or more nodes that all reach each other."""
    reach = {}
    for start, end in edges:
        reach.setdefault(start, set()).add(end)
    for via in list(reach):
        for reached in reach.values():
            if via in reached:
                reached |= reach[via]
    groups = {frozenset(end for end in ends if start in reach.get(end, ()))
              for start, ends in reach.items()}
    return sorted(sorted(group) for group in groups if len(group) > 1)


def layer(file):
    return next(((row, folder) for row, folders in enumerate(LAYERS) for folder in folders
                 if file.startswith(folder + "/")), None)


def goes_up(start, end):
    return not (layer(start) and layer(end)) or (
        layer(start) != layer(end) and layer(end)[0] <= layer(start)[0])


def main():
    called, included = calls(Path(sys.argv[1])), includes()
    edges = called | included
    assert len(called) > 100 and len(included) > 100
    assert cycles([(1, 2), (2, 3), (3, 1), (3, 4)]) == [[1, 2, 3]]
    faults = {
        "each_layer_uses_only_those_below": [
            f"{start} -> {end}" for start, end in sorted(edges) if goes_up(start, end)],
        "no_cycle_between_folders": cycles(
            {(os.path.dirname(start), os.path.dirname(end)) for start, end in edges}),
        "no_call_cycle_of_more_than_three_files": [
            group for group in cycles(called) if len(group) > LARGEST_CYCLE],
        "no_cycle_of_includes": cycles(included),
    }
    for name, found in faults.items():
        print(f"FAIL {name}: {found}" if found else f"ok {name}")
    return any(faults.values())


sys.exit(main())
